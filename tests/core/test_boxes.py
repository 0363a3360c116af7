"""Box comparisons and transforms."""

import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from wsmial_core.boxes import (
    Box,
    BoxCorrections,
    apply_exif_orientation,
    compute_corner_distance,
    compute_intersection_area,
    compute_iou,
    is_same_mark,
    rotate_box,
)
from wsmial_core.features.detector import compute_mask_bounds
from wsmial_core.features.transforms import rotate_image

BOX = Box(0, 0, 0.5, 0.5)


@pytest.fixture
def mask():
    image = Image.new("L", (50, 20))
    ImageDraw.Draw(image).rectangle((5, 2, 19, 7), 255)
    return image


@pytest.mark.parametrize(
    ("other_box", "intersection_area", "iou", "corner_distance", "same_mark"),
    [
        pytest.param(BOX, 0.25, 1, 0, True, id="identical"),
        pytest.param(Box(0.25, 0, 0.75, 0.5), 0.125, 1 / 3, 0.25, True, id="shifted"),
        pytest.param(Box(0.1, 0.1, 0.2, 0.2), 0.01, 0.04, 0.3, True, id="contained"),
        pytest.param(Box(0.25, 0.25, 0.75, 0.75), 0.0625, 1 / 7, 0.25, False, id="corner"),
        pytest.param(Box(0.5, 0, 1, 0.5), 0, 0, 0.5, False, id="adjacent"),
        pytest.param(Box(0.7, 0.8, 1, 1), 0, 0, 0.8, False, id="disjoint"),
        pytest.param(Box(0.2, 0.2, 0.2, 0.4), 0, 0, 0.3, False, id="zero area"),
    ],
)
def test_box_comparisons__are_correct_and_symmetric(
    other_box, intersection_area, iou, corner_distance, same_mark
):
    for boxes in (BOX, other_box), (other_box, BOX):
        assert compute_intersection_area(*boxes) == pytest.approx(intersection_area)
        assert compute_iou(*boxes) == pytest.approx(iou)
        assert compute_corner_distance(*boxes) == pytest.approx(corner_distance)
        assert is_same_mark(*boxes) is same_mark


@pytest.mark.parametrize(("overlap", "expected"), [(0.33, False), (0.34, True)])
def test_is_same_mark__requires_one_third_of_smaller_box(overlap, expected):
    left = 0.5 - 0.1 * overlap
    assert is_same_mark(BOX, Box(left, 0, left + 0.1, 0.1)) is expected


def test_compute_iou__is_one_for_boxes_without_area():
    point = Box(0.2, 0.2, 0.2, 0.2)
    assert compute_iou(point, point) == 1


def test_box_corrections__rejected_excludes_redrawn_and_duplicate_boxes():
    redrawn, duplicate = Box(0.1, 0.1, 0.4, 0.4), Box(0.6, 0.6, 0.8, 0.8)
    false_positive, accepted = Box(0.6, 0, 0.8, 0.2), Box(0.6, 0.6, 0.9, 0.9)
    corrections = BoxCorrections(
        drawn=(BOX,), deleted=(redrawn, false_positive, duplicate), accepted=(accepted,)
    )
    assert corrections.retained == (BOX, accepted)
    assert corrections.rejected == (false_positive,)


@pytest.mark.parametrize("quarter_turns", [-1, 1, 2, 3])
def test_rotate_box__matches_rotate_image(mask, quarter_turns):
    expected = compute_mask_bounds(rotate_image(mask, quarter_turns))
    actual = rotate_box(compute_mask_bounds(mask), quarter_turns)
    assert actual.corners == pytest.approx(expected.corners)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_apply_exif_orientation__matches_pillow(mask, orientation):
    mask.getexif()[ExifTags.Base.Orientation] = orientation
    expected = compute_mask_bounds(ImageOps.exif_transpose(mask))
    actual = apply_exif_orientation(compute_mask_bounds(mask), orientation)
    assert actual.corners == pytest.approx(expected.corners)
