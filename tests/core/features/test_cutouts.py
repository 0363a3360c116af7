"""Reading of tongues that are segmented on a black, white or transparent background."""

import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from benchmarks.composites import make_cutout
from tests.support.features import get_weights_directory
from tests.support.photo_formats import encode_image
from wsmial_core.boxes import compute_iou
from wsmial_core.features.cutouts import segment_cutout
from wsmial_core.features.detector import compute_mask_bounds
from wsmial_core.features.reader import Reader
from wsmial_core.features.transforms import RIM_CELL_COUNT, build_views, rotate_image
from wsmial_core.photos.synthetic import generate_tongue
from wsmial_core.settings import RECIPES

RECIPE = RECIPES["dinov2"].copy_with(detector=2, depth=1, int8=False)


def generate_cutout(seed, background="black", *, has_tongue=True):
    mask = Image.fromarray(generate_tongue(seed).mask).convert("L")
    return make_cutout(generate_tongue(seed, has_tongue=has_tongue).image, mask, background)


def read_image(image, image_format="JPEG"):
    reader, data = Reader(RECIPE, get_weights_directory()), encode_image(image, image_format)
    return reader.extract_features([(data, reader.decode_photo(data))])[0]


def compute_crop_error(first_photo, second_photo):
    return (first_photo.decode_pixels().float() - second_photo.decode_pixels()).abs().mean()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("seed", range(3))
def test_reader__gives_same_crop_for_every_background_and_margin(seed, mode):
    expected = read_image(generate_cutout(seed).convert(mode))
    variants = [
        read_image(generate_cutout(seed, "white").convert(mode)),
        read_image(generate_cutout(seed, "transparent").convert(f"{mode}A"), "PNG"),
        read_image(ImageOps.expand(generate_cutout(seed), (30, 200, 300, 70)).convert(mode)),
    ]
    for photo in (expected, *variants):
        assert photo.has_tongue
        assert photo.quarter_turns == 0
        assert compute_crop_error(photo, expected) < 4


def test_reader__pads_tight_cutout_with_background():
    pixels = read_image(generate_cutout(0)).decode_pixels().float()
    margins = torch.cat([pixels[..., :16], pixels[..., -16:], pixels[:, -16:].mT], -1)
    assert margins.std((1, 2)).max() < 1


def test_reader__background_does_not_overexpose_tongue():
    crop = read_image(generate_cutout(0).convert("L")).open_crop()
    pixels, _ = build_views(RECIPE, crop, torch.arange(RIM_CELL_COUNT))
    assert pixels.max(-1).values.median() < 230


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_reader__corrects_rotation_of_cutout(quarter_turns):
    image = ImageOps.expand(generate_cutout(1), (10, 20, 90, 50))
    photo = read_image(rotate_image(image, quarter_turns))
    assert photo.quarter_turns == 4 - quarter_turns
    assert compute_crop_error(photo, read_image(image)) < 4


@pytest.mark.parametrize("seed", range(3))
def test_reader__rejects_cutout_of_other_object(seed):
    assert not read_image(generate_cutout(seed, has_tongue=False)).has_tongue


def test_reader__locates_tongue_within_segmented_face():
    tongue = generate_tongue(3, full_frame=True)
    mask = Image.new("L", tongue.image.size)
    ImageDraw.Draw(mask).ellipse((0, 0, *mask.size), 255)
    reader = Reader(RECIPE, get_weights_directory())
    (detection,) = reader.detect_tongues([make_cutout(tongue.image, mask, "black")])
    assert compute_iou(detection.bounds, compute_mask_bounds(Image.fromarray(tongue.mask))) > 0.7


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (64, 64), "black"),
        Image.new("RGB", (64, 64), "white"),
        ImageOps.expand(Image.new("RGB", (2, 2), "pink"), 40),
        ImageOps.expand(generate_tongue(0).image, 40),
        generate_tongue(0).image,
    ],
    ids=["black", "white", "speck", "bordered photo", "photo"],
)
def test_segment_cutout__ignores_other_images(image):
    assert segment_cutout(image) is None
