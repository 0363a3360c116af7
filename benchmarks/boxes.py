"""Measures the predicted boxes: `python -m benchmarks.boxes [PART...]`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.box_metrics import (
    compare_with_reference,
    compute_average_precision,
    compute_rim_fraction,
    match_boxes,
)
from benchmarks.data import Metrics, add_images, get_feature_store, load_dataset, record_results
from benchmarks.recognition import train_split_model
from wsmial_core.boxes import Box, BoxCorrections
from wsmial_core.dataset import split_pool_and_test
from wsmial_core.evaluation.learning_curve import (
    CurveProtocol,
    average_curves,
    simulate_learning_curve,
)
from wsmial_core.photos.synthetic import generate_tongue
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS

TUNING_FOLD_COUNT = 3
"""The constants of the box search were chosen on only this many folds, the first ones."""
TRAINING_SEEDS = range(200)
TEST_SEEDS = range(5000, 5150)
PROTOCOL_SPLIT_COUNT = 10


def measure_synthetic_boxes() -> Metrics:
    """Train with true boxes on none, 30 or all of the marked synthetic tongues, and test each."""
    store = get_feature_store()
    tongues = [generate_tongue(seed) for seed in [*TRAINING_SEEDS, *TEST_SEEDS]]
    keys = add_images(store, {index: tongue.image for index, tongue in enumerate(tongues)})
    marks = {key: tongue.marks for key, tongue in zip(keys, tongues, strict=True)}
    training_keys, test_keys = keys[: len(TRAINING_SEEDS)], keys[len(TRAINING_SEEDS) :]
    labels = {key: bool(marks[key]) for key in training_keys}
    corrections = [
        (key, BoxCorrections(drawn=tuple(mark.box for mark in marks[key])))
        for key in training_keys
        if marks[key]
    ]
    true_boxes = [[mark.box for mark in marks[key]] for key in test_keys]
    test_marks = [mark for key in test_keys for mark in marks[key]]
    correction_counts = {"yes/no only": 0, "boxes on 30": 30, "boxes on all": len(corrections)}

    results = {}
    for name, correction_count in correction_counts.items():
        evidence = Evidence(training_keys, labels, dict(corrections[:correction_count]))
        model = run_round(store, evidence, PRESETS["default"]).model
        assert model
        predicted_boxes = [prediction.boxes for prediction in model.predict(store, test_keys)]
        match_mask = np.array(
            [
                is_matched
                for box_pair in zip(predicted_boxes, true_boxes, strict=True)
                for is_matched in match_boxes(*box_pair, min_iou=0.3)[1]
            ]
        )
        results[f"drawn, {name}"] = {
            "ap30": compute_average_precision(predicted_boxes, true_boxes, min_iou=0.3),
            "ap50": compute_average_precision(predicted_boxes, true_boxes, min_iou=0.5),
            "recall30": match_mask.mean(),
            "recall30_large": match_mask[[mark.is_large for mark in test_marks]].mean(),
            "recall30_tip": match_mask[[mark.is_at_tip for mark in test_marks]].mean(),
        }
    return results


def measure_real_boxes(*, fine_tune: bool) -> Metrics:
    """Measure out-of-fold boxes on Tongues against the masks and the reference statistics."""
    dataset = load_dataset("tongues")
    boxes_by_fold: list[dict[Path, tuple[Box, ...]]] = []
    for fold_index, (_, test_labels) in enumerate(dataset.iterate_folds()):
        model = train_split_model(fold_index, fine_tune=fine_tune)
        pairs = zip(test_labels, model.predict(dataset.store, list(test_labels)), strict=True)
        boxes_by_fold.append({dataset.paths[key]: prediction.boxes for key, prediction in pairs})
    subsets = {"all folds": boxes_by_fold, "unused folds": boxes_by_fold[TUNING_FOLD_COUNT:]}
    results = {}
    for name, folds in subsets.items():
        boxes_by_path = {path: boxes for fold in folds for path, boxes in fold.items()}
        results[f"real, {'deep' if fine_tune else 'refit'}, {name}"] = {
            "on_rim": compute_rim_fraction(boxes_by_path),
            **compare_with_reference(boxes_by_path),
        }
    return results


def measure_paper_protocol() -> Metrics:
    """Measure the refit with all 1,000 labels of the pool, averaged over the seeded splits."""
    dataset, protocol = load_dataset("tongues"), CurveProtocol(first_batch_size=1000)
    curves = []
    for seed in range(PROTOCOL_SPLIT_COUNT):
        pool_labels, test_labels = split_pool_and_test(dataset.labels, seed)
        points = simulate_learning_curve(
            dataset.store, pool_labels, test_labels, PRESETS["default"], protocol, seed
        )
        curves.append(list(points))
    return {"protocol, refit": average_curves(curves)[0]}


PARTS: dict[str, Callable[[], Metrics]] = {
    "synthetic": measure_synthetic_boxes,
    "protocol": measure_paper_protocol,
    "real": partial(measure_real_boxes, fine_tune=False),
    "real-deep": partial(measure_real_boxes, fine_tune=True),
}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        record_results("boxes", PARTS[part_name]())
