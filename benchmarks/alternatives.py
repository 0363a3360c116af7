"""Compares whole projects with three models: `python -m benchmarks.alternatives [MODEL[=RUNS]...]`.

Each project starts from the same random labels on Stream, and adds the least confident photos. The
figure is the label count at which the table is truly within the target, so no estimate affects it.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from benchmarks import resnet
from benchmarks.baselines import EPOCH_COUNT
from benchmarks.data import Dataset, Labels, Metrics, load_dataset, record_results
from benchmarks.finishing import summarize_runs
from wsmial_core.calibration import FloatArray
from wsmial_core.deep import can_fine_tune, deepen
from wsmial_core.evaluation.stopping import DEFAULT_MAX_WRONG
from wsmial_core.features.hardware import get_fast_dtype
from wsmial_core.networks.finetuned import FineTunedNetwork
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS

BATCH_SIZE, COMPARISON_LABEL_COUNT = 50, 450
DEEP_TRAINING_GROWTH_FACTOR = 1.25

Predictor = Callable[[Evidence], FloatArray]
"""Trains on the evidence, and returns the marked probabilities of `Evidence.unlabeled`."""


@dataclass
class RefitPredictor:
    """The default model. With `use_deep_training`, that runs again after 25% more labels."""

    dataset: Dataset
    seed: int
    use_deep_training: bool = False
    _fine_tuned: FineTunedNetwork | None = field(default=None, init=False)
    _next_label_count: float = field(default=0, init=False)

    def __call__(self, evidence: Evidence) -> FloatArray:
        arguments = self.dataset.store, evidence, PRESETS["default"]
        result = run_round(*arguments, fine_tuned=self._fine_tuned, seed=self.seed)
        is_due = len(evidence.labels) >= self._next_label_count and can_fine_tune(evidence.labels)
        if self.use_deep_training and is_due:
            result = deepen(*arguments, result, seed=self.seed)
            self._fine_tuned = result.model.fine_tuned if result.model else None
            self._next_label_count = DEEP_TRAINING_GROWTH_FACTOR * len(evidence.labels)
        return np.array([result.probabilities[key] for key in evidence.unlabeled])


def create_resnet_predictor(dataset: Dataset, seed: int) -> Predictor:
    """Create a predictor that fine-tunes a new ResNet34 on whole photos in each round."""
    pixels = dict(zip(dataset.paths, resnet.load_pixels(list(dataset.paths.values())), strict=True))
    torch.manual_seed(seed)

    def predict_probabilities(evidence: Evidence) -> FloatArray:
        network = resnet.create_network()
        resnet.fine_tune_network(
            network,
            torch.stack([pixels[key] for key in evidence.labels]),
            torch.tensor(list(evidence.labels.values())).long(),
            epoch_count=EPOCH_COUNT,
            use_bfloat16=get_fast_dtype() == torch.bfloat16,
        )
        batches = torch.stack([pixels[key] for key in evidence.unlabeled]).split(16)
        with torch.no_grad():
            logits = torch.cat([network(resnet.normalize_pixels(batch)) for batch in batches])
        return np.asarray(logits.double().softmax(1)[:, 1].cpu())

    return predict_probabilities


PREDICTORS: dict[str, Callable[[Dataset, int], Predictor]] = {
    "refit": RefitPredictor,
    "deep": lambda dataset, seed: RefitPredictor(dataset, seed, use_deep_training=True),
    "resnet34": create_resnet_predictor,
}


def measure_project(model_name: str, seed: int) -> Metrics:
    """Label photos until the table is within the target. The last batch is interpolated."""
    dataset = load_dataset("stream")
    predict, true_labels = (
        PREDICTORS[model_name](dataset, seed),
        dataset.select_labels_with_tongue(),
    )
    keys, target = sorted(true_labels), len(true_labels) * DEFAULT_MAX_WRONG / 100
    queue = np.random.default_rng(seed).permutation(keys).tolist()
    labels: Labels = {}
    wrong_counts = {0: len(keys)}
    while wrong_counts[len(labels)] > target or len(labels) < COMPARISON_LABEL_COUNT:
        labels = labels | {key: true_labels[key] for key in queue[:BATCH_SIZE]}
        evidence = Evidence(keys, labels)
        probabilities = dict(zip(evidence.unlabeled, predict(evidence), strict=True))
        wrong_counts[len(labels)] = sum(
            bool(value >= 0.5) != true_labels[key] for key, value in probabilities.items()
        )
        queue = sorted(probabilities, key=lambda key: abs(probabilities[key] - 0.5))
    count = min(count for count, wrong_count in wrong_counts.items() if wrong_count <= target)
    counts = [count, count - BATCH_SIZE]
    return {
        "labels_at_target": np.interp(target, [wrong_counts[count] for count in counts], counts),
        "wrong_part_way": wrong_counts[COMPARISON_LABEL_COUNT],
    }


if __name__ == "__main__":
    for argument in sys.argv[1:] or PREDICTORS:
        name, _, run_count = argument.partition("=")
        runs = [measure_project(name, seed) for seed in range(int(run_count or 4))]
        record_results("alternatives", {name: summarize_runs(runs)})
