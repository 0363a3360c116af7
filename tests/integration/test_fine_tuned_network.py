"""A project whose model has a network from the idle deep training of an earlier release."""

import json
import shutil
from dataclasses import replace

from tests.support.features import get_weights_directory
from wsmial_core.model_files import load_model, save_model
from wsmial_core.networks.anchors import PAPER_ANCHORS
from wsmial_core.networks.finetuned import FineTunedNetwork

PHOTO_COUNT, LABEL_COUNT = 24, 20


def test_fine_tuned_network__serves_and_survives_a_lost_cache_until_its_labels_change(
    backend, project_factory, synthetic_dataset, read_duration_setter
):
    project = project_factory(backend, photo_count=PHOTO_COUNT, label_count=LABEL_COUNT)
    backend.stop()
    model_directory, state = project.directory / "model", project.read_state()
    model, training_labels = load_model(model_directory), list(synthetic_dataset.labels.items())[:8]
    network = FineTunedNetwork.from_pretrained(
        get_weights_directory(), model.settings.deep, dict(training_labels), PAPER_ANCHORS, seed=0
    )
    save_model(replace(model, fine_tuned=network), model_directory)
    legacy_state = state | {"tuned_at_labels": LABEL_COUNT, "kept_tuned": True}
    (project.directory / "state.json").write_text(json.dumps(legacy_state))
    shutil.rmtree(project.directory / "cache")
    (checkpoint_directory := project.directory / "cache/deep").mkdir(parents=True)
    (checkpoint_directory / "checkpoint.json").write_text("{}")

    read_duration_setter(backend.clock, seconds=0.4)  # Reading then takes several cycles.
    backend.start(WSMIAL_DEEP="true", WSMIAL_IDLE_SECONDS=0)
    status = project.wait_until_idle(LABEL_COUNT, photos_read=PHOTO_COUNT, last_error=None)

    assert status["last_round"]["deep"]
    assert load_model(model_directory).fine_tuned.name == network.name
    assert project.read_state()["audit_seed"] == state["audit_seed"]
    assert not checkpoint_directory.exists()
    assert list(project.directory.glob(f"cache/*/*.{network.cache_suffix}"))

    project.update_label(project.list_tasks()[0], marked=not training_labels[0][1])
    assert not project.wait_until_idle(LABEL_COUNT)["last_round"]["deep"]
    assert load_model(model_directory).fine_tuned is None
    assert not list(project.directory.glob(f"cache/*/*.{network.cache_suffix}"))
