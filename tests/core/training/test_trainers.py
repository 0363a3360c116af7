import json

import pytest
import torch

from tests.support.features import get_weights_directory
from wsmial_core.features.backbones import Resnet34
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.library import add_files
from wsmial_core.model_files import MANIFEST_NAME, load_model, save_model
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS


def downgrade_to_format_1(manifest_path):
    manifest = json.loads(manifest_path.read_text()) | {"format": 1}
    settings = manifest["settings"]
    settings["deep_every_round"] = settings.pop("trainer") == "paper"
    settings["backbone"] = settings.pop("recipe")["backbone"]
    manifest_path.write_text(json.dumps(manifest))


@pytest.mark.slow
def test_paper_trainer__fine_tunes_backbone_and_loads_from_format_1(synthetic_dataset, tmp_path):
    weights = get_weights_directory()
    store = FeatureStore(tmp_path, Reader("resnet34", weights))
    keys = dict(add_files(store, dict(list(synthetic_dataset.files.items())[:14])))
    labels = {keys[name]: synthetic_dataset.labels_by_name[name] for name in list(keys)[:10]}
    settings = PRESETS["paper"].copy_with(deep=PRESETS["paper"].deep.copy_with(epochs=0.1, batch=4))
    result = run_round(store, Evidence(list(keys.values()), labels), settings, count=3)
    assert len(result.ranking) == 3
    pretrained_weight = Resnet34(weights).network.conv1.weight
    assert not torch.equal(result.model.fine_tuned.backbone.network.conv1.weight, pretrained_weight)

    save_model(result.model, tmp_path / "model")
    downgrade_to_format_1(tmp_path / "model" / MANIFEST_NAME)
    loaded_model = load_model(tmp_path / "model", weights)
    assert loaded_model.settings == settings
    assert loaded_model.predict(store, list(labels)) == result.model.predict(store, list(labels))
