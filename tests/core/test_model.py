import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from benchmarks.data import add_images
from tests.support.cli import run_cli_process
from wsmial_core.photos.synthetic import generate_tongue


@pytest.mark.slow
def test_predict__handles_full_frame_grayscale_and_missing_tongue(synthetic_dataset, trained_model):
    tongue = generate_tongue(700, marked=True)
    full_frame = ImageOps.expand(tongue.image, (500, 150, 100, 350), "gray")
    images = [
        tongue.image,
        full_frame,
        tongue.image.convert("L"),
        generate_tongue(701, has_tongue=False, full_frame=True).image,
        Image.new("RGB", (300, 300), "pink"),
    ]
    keys = add_images(synthetic_dataset.store, dict(enumerate(images)))
    predictions = trained_model.model.predict(synthetic_dataset.store, keys)
    assert [prediction.label for prediction in predictions] == ["marked"] * 3 + [None] * 2
    true_corners = np.array([mark.box.to_pixels(tongue.image.size) for mark in tongue.marks])
    best_corners = np.subtract(predictions[1].boxes[0].to_pixels(full_frame.size), [500, 150] * 2)
    assert np.abs(true_corners - best_corners).max(1).min() < 25


@pytest.mark.slow
def test_predict__gives_same_probability_on_cpu_without_bfloat16(
    synthetic_dataset, trained_model, tmp_path
):
    dataset = synthetic_dataset
    name = next(name for name in list(dataset.files)[80:] if dataset.labels_by_name[name])
    environment = {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "WSMIAL_HOME": tmp_path,
    }
    arguments = "predict", dataset.files[name], "--model", trained_model.directory, "--json"
    process = run_cli_process(*arguments, environment=environment)
    (expected,) = trained_model.model.predict(dataset.store, [dataset.keys[name]])
    actual = json.loads(process.stdout)["probability"]
    assert actual == pytest.approx(expected.probability, abs=0.03)
