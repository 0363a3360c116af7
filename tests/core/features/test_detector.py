"""Tongue detection on synthetic images."""

import numpy as np
import pytest
from PIL import Image

from tests.support.features import get_weights_directory
from wsmial_core.boxes import Box, compute_iou
from wsmial_core.features.cascade import detect_with_cascade
from wsmial_core.features.detector import compute_mask_bounds, detect_tongues
from wsmial_core.features.reader import Reader
from wsmial_core.features.transforms import rotate_image
from wsmial_core.photos.synthetic import generate_tongue

PORTRAIT_SIZE = 720, 960


@pytest.fixture(scope="module")
def encoder():
    return Reader("dinov2", get_weights_directory()).load_detector_encoder()


def make_background(seed):
    """Generate a portrait without a tongue, whose mouth and shapes mislead the first pass."""
    return generate_tongue(seed, full_frame=True, has_tongue=False).image.resize(PORTRAIT_SIZE)


def make_close_up(seed):
    """Return an image with the margins of a real close-up, and the tongue's bounds."""
    tongue = generate_tongue(seed)
    bounds = compute_mask_bounds(Image.fromarray(tongue.mask))
    crop_box = bounds.expand_edges(0.07, 0.07).clip_to_image()
    image = tongue.image.crop(crop_box.to_pixels(tongue.image.size))
    return image, bounds.to_crop_coordinates(crop_box)


def make_distant_tongue(seed, width_fraction):
    """Return a portrait whose tongue spans `width_fraction` of it, and the tongue's bounds."""
    image, tongue = make_background(seed), generate_tongue(seed)
    bounds = compute_mask_bounds(Image.fromarray(tongue.mask))
    scale = width_fraction * image.width / (bounds.width * tongue.image.width)
    inset = tongue.image.resize([round(side * scale) for side in tongue.image.size])
    max_offsets = np.subtract(PORTRAIT_SIZE, inset.size)
    left, top = np.random.default_rng(seed).integers(0, max_offsets).tolist()
    image.paste(inset, (left, top))
    pixel_box = Box(left, top, left + inset.width, top + inset.height)
    inset_box = pixel_box.to_crop_coordinates(Box(0, 0, *PORTRAIT_SIZE))
    return image, bounds.to_image_coordinates(inset_box)


@pytest.mark.slow
def test_detect_tongues__locates_small_tongues(encoder):
    examples = [make_distant_tongue(seed, width_fraction=0.15) for seed in range(20)]
    images, expected_boxes = zip(*examples, strict=True)
    correct_count = sum(
        detection.is_tongue
        and detection.bounds.to_crop_coordinates(box).corners
        == pytest.approx((0, 0, 1, 1), abs=0.2)
        for detection, box in zip(detect_tongues(encoder, images), expected_boxes, strict=True)
    )
    assert correct_count >= 19


@pytest.mark.slow
def test_detect_tongues__rejects_images_without_tongue(encoder):
    detections = detect_tongues(encoder, [make_background(seed) for seed in range(20)])
    assert not any(detection.is_tongue for detection in detections)


@pytest.mark.slow
def test_detect_tongues__encodes_upright_close_up_once(encoder):
    images, batch_sizes = [generate_tongue(seed).image for seed in range(20)], []

    def encode_and_count(pixels):
        batch_sizes.append(len(pixels))
        return encoder(pixels)

    detections = detect_tongues(encode_and_count, images)
    assert all(detection.is_tongue and not detection.quarter_turns for detection in detections)
    assert sum(batch_sizes) == len(images)


@pytest.mark.parametrize("detect", [detect_tongues, detect_with_cascade])
@pytest.mark.parametrize("size", [(32, 32), (32, 4000), (4000, 32)])
def test_detect_tongues__accepts_tiny_and_narrow_images(encoder, detect, size):
    (detection,) = detect(encoder, [Image.new("RGB", size, "pink")])
    assert not detection.is_tongue


@pytest.mark.parametrize("quarter_turns", [0, 1, 2, 3])
def test_detect_with_cascade__leaves_distant_and_rotated_tongues_to_full_search(
    encoder, quarter_turns
):
    tongue = generate_tongue(3, full_frame=quarter_turns == 0)
    images = [rotate_image(tongue.image, quarter_turns)]
    (actual,), (expected,) = detect_with_cascade(encoder, images), detect_tongues(encoder, images)
    assert (actual.bounds, actual.quarter_turns) == (expected.bounds, -quarter_turns % 4)


def test_detect_with_cascade__locates_close_ups_in_coarse_pass(encoder):
    close_ups, input_sizes = [make_close_up(seed) for seed in range(8)], []

    def encode_and_record(pixels):
        input_sizes.extend([pixels.shape[-1]] * len(pixels))
        return encoder(pixels)

    detections = detect_with_cascade(encode_and_record, [image for image, _ in close_ups])
    assert input_sizes.count(112) == len(close_ups)
    assert input_sizes.count(168) <= 1
    for detection, (_, bounds) in zip(detections, close_ups, strict=True):
        assert detection.is_tongue
        assert compute_iou(detection.bounds, bounds) > 0.8


def test_detect_with_cascade__rejects_close_up_of_closed_mouth(encoder):
    (detection,) = detect_with_cascade(encoder, [generate_tongue(0, has_tongue=False).image])
    assert not detection.is_tongue
