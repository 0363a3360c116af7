from dataclasses import replace

import pytest

from benchmarks.box_metrics import compute_average_precision
from tests.support.models import get_true_boxes, predict_boxes
from wsmial_core.boxes import Box, BoxCorrections
from wsmial_core.localization.box_head import BoxHead


@pytest.fixture(scope="module")
def true_boxes(synthetic_dataset):
    return get_true_boxes(synthetic_dataset)


def add_box_head(model, dataset, corrections):
    box_head = BoxHead(model.settings.components)
    box_head.fit(dataset.store, model.refit.projection, corrections, unmarked_keys=[])
    return replace(model, box_head=box_head)


def expand_boxes(boxes, fraction):
    return tuple(box.expand_edges(fraction, fraction) for box in boxes)


def test_box_head__learns_size_of_drawn_boxes(synthetic_dataset, trained_model, true_boxes):
    corrections, test_boxes = {}, {}
    for key, boxes in true_boxes.items():
        if key in trained_model.evidence.labels:
            corrections[key] = BoxCorrections(drawn=expand_boxes(boxes, 0.3))
        else:
            test_boxes[key] = expand_boxes(boxes, 0.3)

    def measure_average_precision(model):
        boxes = predict_boxes(model, synthetic_dataset, test_boxes)
        return compute_average_precision(boxes, list(test_boxes.values()), min_iou=0.5)

    corrected_model = add_box_head(trained_model.model, synthetic_dataset, corrections)
    assert measure_average_precision(trained_model.model) < 0.3
    assert measure_average_precision(corrected_model) > 0.75


def test_box_head__ignores_deletion_of_redrawn_box(synthetic_dataset, trained_model, true_boxes):
    def predict_with(corrections):
        model = add_box_head(trained_model.model, synthetic_dataset, corrections)
        return predict_boxes(model, synthetic_dataset, true_boxes)

    drawn = {key: BoxCorrections(drawn=boxes) for key, boxes in true_boxes.items()}
    redrawn = {
        key: BoxCorrections(drawn=boxes, deleted=expand_boxes(boxes, 0.2))
        for key, boxes in true_boxes.items()
    }
    actual = predict_with(redrawn)
    assert compute_average_precision(actual, list(true_boxes.values()), min_iou=0.5) >= 0.9
    assert actual == predict_with(drawn)


def test_box_head__learns_deletions_after_many_other_corrections(
    synthetic_dataset, trained_model, true_boxes
):
    keys = list(true_boxes)[-15:]
    boxes_before = predict_boxes(trained_model.model, synthetic_dataset, keys)
    deletion_outside_rim = BoxCorrections(deleted=(Box(0, 0, 0.01, 0.01),))
    corrections = {
        key: deletion_outside_rim for key in synthetic_dataset.labels if key not in true_boxes
    }
    assert len(corrections) > 60
    for key, boxes in zip(keys, boxes_before, strict=True):
        corrections[key] = BoxCorrections(deleted=boxes)
    model = add_box_head(trained_model.model, synthetic_dataset, corrections)
    boxes_after = predict_boxes(model, synthetic_dataset, keys)
    assert sum(map(len, boxes_after)) < 0.7 * sum(map(len, boxes_before))


def test_box_corrections__reject_only_deleted_boxes_whose_mark_has_no_other_box():
    mark, neighbor = Box(0.1, 0.4, 0.2, 0.55), Box(0.17, 0.52, 0.27, 0.65)
    thin_box, large_box = Box(0.08, 0.45, 0.24, 0.5), mark.expand_edges(0.5, 0.5)
    redrawn = BoxCorrections(drawn=(mark,), deleted=(thin_box, large_box, neighbor))
    accepted = BoxCorrections(accepted=(mark,), deleted=(thin_box, neighbor))
    assert redrawn.rejected == accepted.rejected == (neighbor,)
