import json
import shutil

import numpy as np
import pytest

from tests.support.models import STORED_MODELS_DIRECTORY, get_test_keys
from wsmial_core.errors import DamagedFileError, NewerFormatError, WsmialError
from wsmial_core.model_files import MANIFEST_NAME, load_model


def predict_test_photos(model, dataset):
    """Return the predictions for the test photos, and their accuracy."""
    keys = get_test_keys(dataset)
    predictions = model.predict(dataset.store, keys)
    is_correct = [
        prediction.marked == dataset.labels[key]
        for key, prediction in zip(keys, predictions, strict=True)
    ]
    return predictions, np.mean(is_correct)


@pytest.mark.slow
def test_load_model__format_1_predicts_with_box_head(synthetic_dataset):
    model = load_model(STORED_MODELS_DIRECTORY / "model-1")
    _, accuracy = predict_test_photos(model, synthetic_dataset)
    assert model.box_head
    assert accuracy >= 0.9


# Formats 1 and 2 use an earlier feature recipe, so the backbone must run again.
@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_load_model__later_formats_predict_grades(synthetic_dataset, version):
    model = load_model(STORED_MODELS_DIRECTORY / f"model-{version}")
    predictions, accuracy = predict_test_photos(model, synthetic_dataset)
    assert len(model.trained_on) == 80
    assert accuracy >= 0.9
    assert {prediction.grade for prediction in predictions} == {None, "light", "severe"}


def test_load_model__rejects_damaged_weights(trained_model, tmp_path):
    shutil.copytree(trained_model.directory, tmp_path, dirs_exist_ok=True)
    next(tmp_path.glob("*.safetensors")).write_bytes(b"x")
    with pytest.raises(DamagedFileError, match="train anew"):
        load_model(tmp_path)


def test_load_model__rejects_newer_format(tmp_path):
    (tmp_path / MANIFEST_NAME).write_text(json.dumps({"format": 99}))
    with pytest.raises(NewerFormatError, match="Upgrade"):
        load_model(tmp_path)


def test_load_model__rejects_directory_without_manifest(tmp_path):
    with pytest.raises(WsmialError, match="not a saved model"):
        load_model(tmp_path)
