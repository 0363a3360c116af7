import io
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.box_metrics import compute_average_precision, match_boxes
from tests.support.models import get_test_keys, get_true_boxes, predict_boxes
from wsmial_core.boxes import FULL_IMAGE_BOX, is_same_mark
from wsmial_core.features.transforms import compute_cell_centers
from wsmial_core.localization.anchor_search import DEFAULT_SHAPES
from wsmial_core.localization.outline import trace_outlines
from wsmial_core.localization.search import locate_marks


@pytest.fixture(scope="module")
def true_boxes(synthetic_dataset):
    return get_true_boxes(synthetic_dataset)


@pytest.fixture(scope="module")
def predicted_boxes(synthetic_dataset, trained_model, true_boxes):
    boxes = predict_boxes(trained_model.model, synthetic_dataset, true_boxes)
    return dict(zip(true_boxes, boxes, strict=True))


@pytest.fixture(scope="module")
def marked_photo(synthetic_dataset, true_boxes):
    return synthetic_dataset.store.load(next(iter(true_boxes)))


@pytest.fixture(scope="module")
def grid(synthetic_dataset):
    return synthetic_dataset.store.reader.recipe.grid


def test_locate_marks__finds_accurate_sorted_distinct_boxes_from_binary_labels(
    synthetic_dataset, true_boxes, predicted_boxes
):
    keys = [key for key in get_test_keys(synthetic_dataset) if key in true_boxes]
    actual, expected = ([boxes[key] for key in keys] for boxes in (predicted_boxes, true_boxes))
    assert compute_average_precision(actual, expected, min_iou=0.5) >= 0.6
    for boxes in actual:
        scores = [box.score for box in boxes]
        assert scores == sorted(scores, reverse=True)
        assert not any(is_same_mark(*pair) for pair in combinations(boxes, 2))


def test_locate_marks__boxes_are_tall_at_sides_and_wide_at_tip(synthetic_dataset, predicted_boxes):
    side_aspect_ratios, tip_aspect_ratios = [], []
    for key, boxes in predicted_boxes.items():
        photo = synthetic_dataset.store.load(key)
        for box in boxes:
            left, top, right, bottom = box.to_pixels(photo.size)
            box_in_crop = box.to_crop_coordinates(photo.crop_box)
            if box_in_crop.bottom < 0.5:
                side_aspect_ratios.append((right - left) / (bottom - top))
            elif box_in_crop.left < 0.5 < box_in_crop.right:
                tip_aspect_ratios.append((right - left) / (bottom - top))
    assert np.quantile(side_aspect_ratios, 0.9) < 1 < min(tip_aspect_ratios)


def test_locate_marks__separates_marks_by_pixels_when_logits_are_uniform(
    synthetic_dataset, true_boxes, grid
):
    """On real tongues, the cell logits also stay high between adjacent marks."""
    is_matched = []
    for key, expected in true_boxes.items():
        photo = synthetic_dataset.store.load(key)
        cell_logits = torch.full([len(photo.cell_indices)], 4.0)
        boxes = locate_marks(
            photo, *trace_outlines([photo]), grid, cell_logits, box_head_output=None
        )
        is_matched += match_boxes(boxes, expected, min_iou=0.5)[1]
    assert np.mean(is_matched) >= 0.6


@pytest.mark.parametrize("size", [(400, 400), (3000, 40), (40, 3000)])
@pytest.mark.parametrize("logit", [-30.0, 30.0])
def test_locate_marks__returns_valid_boxes_for_blank_photo(marked_photo, grid, size, logit):
    Image.new("RGB", (64, 64)).save(black_jpeg := io.BytesIO(), "JPEG")
    photo = replace(marked_photo, jpeg=black_jpeg.getvalue(), size=size)
    cell_logits = torch.full([len(photo.cell_indices)], logit)
    boxes = locate_marks(photo, *trace_outlines([photo]), grid, cell_logits, box_head_output=None)
    assert len(boxes) == 1 if logit < 0 else 1 < len(boxes) <= 12
    for box in boxes:
        assert box == box.clip_to_image()
        assert box.area > 0
        assert 0 <= box.score <= 1


def test_locate_marks__uses_paper_anchors_without_outline(marked_photo):
    cell_indices = torch.arange(49)
    photo = replace(marked_photo, cell_indices=cell_indices, crop_box=FULL_IMAGE_BOX)
    cell_logits = torch.where(cell_indices == 23, 9.0, -3.0)
    (box,) = locate_marks(photo, None, 7, cell_logits, box_head_output=None)
    assert (DEFAULT_SHAPES - torch.tensor([box.width, box.height])).abs().sum(1).min() < 1e-5
    x, y = compute_cell_centers(cell_indices, 7)[23]
    assert box.left < x < box.right
    assert box.top < y < box.bottom
