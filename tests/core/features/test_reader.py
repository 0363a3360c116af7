"""Invariance of the extracted features to a photo's rotation and file format."""

import pytest

from benchmarks.data import add_images
from tests.support.photo_formats import (
    FORMAT_ENCODERS,
    GRAYSCALE_IMAGE,
    REFERENCE_IMAGE,
    encode_16_bit_grayscale,
    encode_image,
)
from wsmial_core.boxes import is_same_mark, rotate_box
from wsmial_core.features.transforms import rotate_image
from wsmial_core.photos.synthetic import generate_tongue


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
@pytest.mark.parametrize("full_frame", [False, True])
def test_reader__corrects_rotation_and_maps_boxes_to_rotated_photo(
    synthetic_dataset, trained_model, quarter_turns, full_frame
):
    store, tongue = (
        synthetic_dataset.store,
        generate_tongue(700, marked=True, full_frame=full_frame),
    )
    keys = add_images(store, {0: tongue.image, 1: rotate_image(tongue.image, quarter_turns)})
    upright_prediction, rotated_prediction = trained_model.model.predict(store, keys)
    assert upright_prediction.marked
    assert rotated_prediction.marked
    upright_photo, rotated_photo = map(store.load, keys)
    assert rotated_photo.aspect_ratio == pytest.approx(upright_photo.aspect_ratio, rel=0.05)
    upright_pixels = upright_photo.decode_pixels().float()
    aligned_error, *misaligned_errors = (
        (upright_pixels - rotated_photo.decode_pixels().rot90(count, (1, 2))).abs().mean()
        for count in range(4)
    )
    assert aligned_error < min(misaligned_errors) / 2

    box = rotated_prediction.boxes[0]
    assert any(is_same_mark(box, rotate_box(mark.box, quarter_turns)) for mark in tongue.marks)
    # A box that an annotator draws on the rotated photo must supervise the same cells.
    expected = upright_photo.to_crop_coordinates(rotate_box(box, -quarter_turns))
    actual = rotated_photo.to_crop_coordinates(box)
    assert actual.corners == pytest.approx(expected.corners, abs=0.03)


@pytest.mark.slow
def test_reader__gives_same_prediction_for_every_file_format(synthetic_dataset, trained_model):
    sources = FORMAT_ENCODERS | {
        "50 megapixels": lambda: encode_image(REFERENCE_IMAGE.resize((7400, 6800)), "JPEG"),
        "reference": lambda: encode_image(REFERENCE_IMAGE, "PNG"),
        "grayscale": lambda: encode_image(GRAYSCALE_IMAGE, "PNG"),
        "16-bit": encode_16_bit_grayscale,
    }
    # `Image.save` stores its options on the image, so the encoders must not run concurrently.
    contents = {name: encode() for name, encode in sources.items()}
    store = synthetic_dataset.store
    keys = dict(store.add_photos({name: lambda data=data: data for name, data in contents.items()}))
    predictions = dict(
        zip(keys, trained_model.model.predict(store, list(keys.values())), strict=True)
    )
    assert predictions["16-bit"] == predictions["grayscale"]
    expected_probability = predictions["reference"].probability
    for prediction in predictions.values():
        assert prediction.marked
        assert prediction.probability == pytest.approx(expected_probability, abs=0.15)
