"""Stale cache files, and caches and models of other recipes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from scipy.special import logit

from tests.support.features import create_feature_store, get_weights_directory
from tests.support.releases import FIRST_RELEASE, extract_release
from wsmial_core.errors import WsmialError
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.library import add_files, predict_photos
from wsmial_core.model_files import load_model
from wsmial_core.settings import LEGACY_RECIPES, RECIPES
from wsmial_core.storage import write_cache_file

FORMAT_1_MODEL = Path(__file__).parents[2] / "stored/model-1"
LEGACY_RECIPE = LEGACY_RECIPES["dinov2"]
PREDICT_SCRIPT = """
import json, sys
from pathlib import Path
from wsmial_core.library import predict_photos
from wsmial_core.model_files import load_model
photos, *model_arguments = map(Path, sys.argv[1:])
predictions = predict_photos(load_model(*model_arguments), photos)
print(json.dumps({name: prediction.probability for name, prediction in predictions}))
"""


@pytest.mark.parametrize("missing_tensors", [("rim", "turns"), ("turns",)])
def test_add_photos__replaces_stale_cache_file(synthetic_dataset, tmp_path, missing_tensors):
    """Old releases wrote files without these tensors, and rotated photos by their XMP tags."""
    (name, key), (_, other_key), *_ = synthetic_dataset.keys.items()
    tensors = safetensors.torch.load(synthetic_dataset.store.load(other_key).to_bytes())
    for tensor_name in missing_tensors:
        del tensors[tensor_name]
    store = create_feature_store(tmp_path)
    write_cache_file(store.get_path(key), safetensors.torch.save(tensors))
    assert not store.has_valid_features(key)
    assert dict(add_files(store, {name: synthetic_dataset.files[name]})) == {name: key}
    assert store.load(key).jpeg == synthetic_dataset.store.load(key).jpeg


@pytest.mark.slow
def test_get_store_for_recipe__preserves_predictions_of_first_release(synthetic_dataset, tmp_path):
    """The old release runs here because a processor's rounding can shift the tongue's crop."""
    (photo_directory := tmp_path / "photos").mkdir()
    for path in list(synthetic_dataset.files.values())[:8]:
        shutil.copy(path, photo_directory)
    weights = get_weights_directory()
    arguments = filter(None, (photo_directory, FORMAT_1_MODEL, weights))
    output = subprocess.check_output(
        [sys.executable, "-c", PREDICT_SCRIPT, *arguments],
        cwd=extract_release(tmp_path / "release", FIRST_RELEASE),
    )
    names, probabilities = zip(*json.loads(output).items(), strict=True)
    expected_logits = logit(probabilities)

    model = load_model(FORMAT_1_MODEL, weights)
    file_predictions = dict(predict_photos(model, photo_directory))
    file_logits = logit([file_predictions[name].probability for name in names])
    assert file_logits == pytest.approx(expected_logits, abs=0.25)
    keys = [synthetic_dataset.keys[name] for name in names]
    store_predictions = model.predict(synthetic_dataset.store, keys)
    store_logits = logit([prediction.probability for prediction in store_predictions])
    assert store_logits == pytest.approx(expected_logits, abs=0.25)


@pytest.mark.slow
def test_feature_store__reuses_and_prunes_cache_of_other_recipe(synthetic_dataset, tmp_path):
    files = dict(list(synthetic_dataset.files.items())[:2])
    legacy_store = FeatureStore(tmp_path, Reader(LEGACY_RECIPE, get_weights_directory()))
    store = create_feature_store(tmp_path)
    retained_key, removed_key = dict(add_files(legacy_store, files)).values()
    list(add_files(store, files))
    derived_photo = store.get_store_for_recipe(LEGACY_RECIPE).load(retained_key)
    assert torch.equal(derived_photo.codes, legacy_store.load(retained_key).codes)
    store.retain_photos({retained_key})
    store.retain_recipes([LEGACY_RECIPE])
    assert retained_key in legacy_store
    assert removed_key not in legacy_store
    store.retain_recipes([])
    assert not legacy_store.directory.exists()
    assert retained_key in store


@pytest.mark.slow
def test_get_store_for_recipe__uses_stored_crop_if_file_has_changed(synthetic_dataset, tmp_path):
    first_path, second_path, *_ = synthetic_dataset.files.values()
    path, store = Path(shutil.copy(first_path, tmp_path)), create_feature_store(tmp_path / "cache")
    ((_, key),) = add_files(store, {path.name: path})
    shutil.copy(second_path, path)
    assert store.get_store_for_recipe(LEGACY_RECIPE).load(key).jpeg == store.load(key).jpeg


def test_get_store_for_recipe__rejects_other_backbone(tmp_path):
    with pytest.raises(WsmialError, match="another preset"):
        create_feature_store(tmp_path).get_store_for_recipe(RECIPES["resnet34"])
