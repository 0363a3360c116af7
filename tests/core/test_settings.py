"""The recipes of saved models, and the import cost of the base modules."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from wsmial_core.model_files import load_model
from wsmial_core.settings import LEGACY_RECIPES, RECIPES

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def test_settings__saved_model_records_current_recipe(trained_model):
    manifest = json.loads((trained_model.directory / "model.json").read_text())
    assert manifest["settings"]["recipe"] == RECIPES["dinov2"].model_dump()
    assert RECIPES["dinov2"] != LEGACY_RECIPES["dinov2"]


@pytest.mark.parametrize("model_format", [1, 2])
def test_settings__legacy_formats_get_legacy_recipe(model_format):
    model = load_model(STORED_DIRECTORY / f"model-{model_format}")
    assert model.settings.recipe == LEGACY_RECIPES["dinov2"]


def test_recipe__cache_names_are_stable():
    assert RECIPES["dinov2"].cache_name == "dinov2-280-20-240-240-8-1-0-True-2"
    format_3_recipe = RECIPES["dinov2"].copy_with(tokens=310, views=2, stagger=7, detector=1)
    assert format_3_recipe.cache_name == "dinov2-280-20-310-240-8-2-7-True"
    assert [recipe.cache_name for recipe in LEGACY_RECIPES.values()] == ["dinov2", "resnet34"]


def test_base_modules__do_not_import_pytorch():
    script = (
        "import sys, wsmial_core.settings, wsmial_core.photos.label_table,"
        " wsmial_core.photos.synthetic; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
