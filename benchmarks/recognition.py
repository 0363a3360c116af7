"""Measures recognition out of fold and on Stream: `python -m benchmarks.recognition [METHOD...]`.

Fine-tuned models are saved in the cache directory, where the other benchmarks reuse them.
"""

import sys
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from benchmarks import baselines
from benchmarks.baselines import Predictions
from benchmarks.data import (
    CACHE_DIRECTORY,
    FOLD_COUNT,
    Labels,
    Metrics,
    get_feature_store,
    load_dataset,
    record_results,
)
from wsmial_core.calibration import BoolArray, FloatArray
from wsmial_core.deep import deepen
from wsmial_core.evaluation.metrics import (
    compute_calibration_error,
    compute_classification_metrics,
    compute_wilson_interval,
)
from wsmial_core.evaluation.simulation import simulate_project
from wsmial_core.model import Model
from wsmial_core.model_files import load_model, save_model
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS

Method = Callable[[int, Labels, list[str]], Predictions]
"""Takes the index of a split, its training labels and its test keys."""

METHODS_REQUIRING_MASKS = {"mi-svm", "two-branch"}
"""These are not tested on Stream, which has no masks."""


def list_splits() -> list[tuple[Labels, Labels]]:
    """List the training and test labels of each fold of Tongues, then of Tongues against Stream."""
    tongues, stream = load_dataset("tongues"), load_dataset("stream")
    return [*tongues.iterate_folds(), (tongues.labels, stream.select_labels_with_tongue())]


@cache
def train_split_model(split_index: int, *, fine_tune: bool) -> Model:
    """Train on a split as `wsmial train` does. Without `fine_tune`, this is `--quick`."""
    model_directory = CACHE_DIRECTORY / f"deep-fold{split_index}"
    if fine_tune and model_directory.exists():
        return load_model(model_directory)
    store, settings = get_feature_store(), PRESETS["default"]
    training_labels, _ = list_splits()[split_index]
    evidence = Evidence(list(training_labels), training_labels)
    result = run_round(store, evidence, settings)
    if fine_tune:
        result = deepen(store, evidence, settings, result)
    assert result.model
    if fine_tune:
        save_model(result.model, model_directory)
    return result.model


def train_in_queue_order(split_index: int, *, label_count: int) -> Model:
    """Train on the first `label_count` photos of the backend's queue, including the audit's."""
    training_labels, _ = list_splits()[split_index]
    steps = simulate_project(
        get_feature_store(),
        training_labels,
        PRESETS["default"],
        seed=split_index,
        required_label_counts=[label_count],
    )
    model = next(step.round.model for step in steps if len(step.evidence.labels) == label_count)
    assert model
    return model


def create_method(train_model: Callable[[int], Model]) -> Method:
    """Create a method from a function that trains a model on the split with a given index."""

    def predict_labels(
        split_index: int, training_labels: Labels, test_keys: list[str]
    ) -> Predictions:
        model = train_model(split_index)
        probabilities = model.predict_probabilities(get_feature_store(), test_keys)
        return probabilities, model.calibration.predict_labels(probabilities)

    return predict_labels


METHODS: dict[str, Method] = {
    "refit": create_method(partial(train_split_model, fine_tune=False)),
    "deep": create_method(partial(train_split_model, fine_tune=True)),
    "150-labels": create_method(partial(train_in_queue_order, label_count=150)),
    "200-labels": create_method(partial(train_in_queue_order, label_count=200)),
    "resnet34": baselines.predict_with_resnet34,
    "mi-svm": baselines.predict_with_mi_svm,
    "two-branch": baselines.predict_with_two_branch_detector,
}


def compute_metrics(
    labels: BoolArray, probabilities: FloatArray, predicted_labels: BoolArray
) -> Metrics:
    """Compute the classification metrics, the error count and the calibration error."""
    correct_count = int((labels == predicted_labels).sum())
    return {
        **compute_classification_metrics(labels, probabilities, predicted_labels),
        "errors": len(labels) - correct_count,
        "accuracy_interval": compute_wilson_interval(correct_count, len(labels)),
        "calibration_error": compute_calibration_error(labels, probabilities),
    }


def evaluate_method(name: str) -> Metrics:
    """Evaluate a method on the pooled folds, on each fold and, if it needs no masks, on Stream."""
    splits = list_splits()[: FOLD_COUNT if name in METHODS_REQUIRING_MASKS else None]
    outputs = []
    for split_index, (training_labels, test_labels) in enumerate(splits):
        predictions = METHODS[name](split_index, training_labels, list(test_labels))
        outputs.append((np.array(list(test_labels.values())), *predictions))
    fold_outputs, stream_outputs = outputs[:FOLD_COUNT], outputs[FOLD_COUNT:]
    pooled_arrays = (np.concatenate(arrays) for arrays in zip(*fold_outputs, strict=True))
    metrics = compute_metrics(*pooled_arrays)
    metrics["folds"] = [compute_classification_metrics(*output) for output in fold_outputs]
    stream_metrics = {f"{name}, on stream": compute_metrics(*output) for output in stream_outputs}
    return {name: metrics, **stream_metrics}


if __name__ == "__main__":
    for method_name in sys.argv[1:] or METHODS:
        record_results("recognition", evaluate_method(method_name))
