"""An export agrees with what the backend serves, and stays within its own project's files."""

import json
import os
from dataclasses import replace
from unittest.mock import Mock

import pytest

from ls_backend.annotations.prefills import parse_prefill
from ls_backend.project import learner
from tests.support.cli import read_exported_rows
from tests.support.models import FAKE_KEYS, SHORT_SETTINGS
from tests.support.payloads import make_choice_result
from tests.support.photo_files import copy_photos
from wsmial_core.boxes import Box, compute_iou
from wsmial_core.model_files import load_model, save_model
from wsmial_core.settings import PRESETS
from wsmial_core.training import trainers


def export_rows(project, output_directory, *options, **environment):
    arguments = "--project", project.id, "--out", output_directory, *options
    project.backend.run_cli("export", *arguments, **environment)
    return read_exported_rows(output_directory)


def parse_boxes(row):
    return [
        Box.from_percent(box["x"], box["y"], box["width"], box["height"])
        for box in json.loads(row["boxes"])
    ]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_export_is_served(project, output_directory):
    """Compare an export with the worker's model, and with the prefills in Label Studio."""
    cycle = project.backend.service.workers[project.id].cycle
    # Recreated predictions are exact, whereas an update skips a small shift of the boxes.
    for prediction in project.get_ranking():
        if not cycle.snapshot.tasks[prediction["task"]].annotations:
            project.api.delete(f"/api/predictions/{prediction['id']}/")
    project.backend.advance_to_next_poll()
    project.wait_until_idle(prefilling=True)
    snapshot, store = cycle.snapshot, cycle.photo_cache.store
    served_model = cycle._learner.round.model
    keys, exported_model = snapshot.evidence.photos, load_model(output_directory / "model")
    assert exported_model.trained_on == served_model.trained_on
    assert exported_model.predict(store, keys) == served_model.predict(store, keys)

    rows = read_exported_rows(output_directory).values()
    model_rows = {int(row["task"]): row for row in rows if row["source"] == "model"}
    prefills = {
        prediction["task"]: parse_prefill(prediction["result"], snapshot.schema)
        for prediction in project.get_ranking()
        if prediction["result"] and prediction["task"] in model_rows
    }
    assert prefills
    for task_id, prefill in prefills.items():
        assert model_rows[task_id]["label"] == ("marked" if prefill.marked else "unmarked")
        box_pairs = zip(parse_boxes(model_rows[task_id]), prefill.boxes.values(), strict=True)
        assert all(compute_iou(*pair) > 0.99 for pair in box_pairs)


def test_export__has_the_initial_model_while_it_serves_also_after_a_restart(
    backend, project_factory, trained_model, tmp_path
):
    # A model of 7 labels would beat this underconfident one, if it counted as trusted.
    calibration = trained_model.model.calibration.model_copy(
        update={"slope": 0.1, "offset": 0, "threshold": 0.5}
    )
    training_keys = frozenset(FAKE_KEYS[:120])
    initial_model = replace(trained_model.model, calibration=calibration, trained_on=training_keys)
    save_model(initial_model, tmp_path / "initial")
    options = "--model", tmp_path / "initial"
    project = project_factory(backend, *options, photo_count=20, label_count=7)

    export_rows(project, tmp_path / "before")
    assert load_model(tmp_path / "before/model").trained_on == training_keys
    assert_export_is_served(project, tmp_path / "before")

    backend.stop()
    backend.start()
    project.wait_until_idle(7)
    export_rows(project, tmp_path / "after")
    assert_export_is_served(project, tmp_path / "after")
    assert load_model(tmp_path / "after/model").trained_on == training_keys


def test_export__knows_deleted_boxes_before_the_worker_does_and_adds_no_others(
    backend, project_factory, tmp_path
):
    project = project_factory(backend, photo_count=45, label_count=25)
    names = {
        task["id"]: task["data"]["file"] for task in project.list_tasks() if not task["is_labeled"]
    }
    prediction = next(
        prediction
        for prediction in project.get_ranking()
        if len(prediction["result"]) > 2 and prediction["task"] in names
    )
    # The prefill has a single box, whereas the model finds several.
    body = {"task": prediction["task"], "result": prediction["result"][:2]}
    project.api.patch(f"/api/predictions/{prediction['id']}/", body)
    task = {"id": prediction["task"], "predictions": [prediction]}
    project.submit(task, make_choice_result(marked=True))

    early_rows = export_rows(project, tmp_path / "early")

    row = early_rows[names[task["id"]]]
    assert (row["label"], row["source"], row["boxes"]) == ("marked", "person", "[]")
    backend.stop()
    backend.start()
    project.wait_until_idle(26)
    assert export_rows(project, tmp_path / "late") == early_rows
    assert load_model(tmp_path / "early/model").box_head
    assert_export_is_served(project, tmp_path / "early")


def test_export__restores_the_saved_round_unless_the_settings_have_changed(
    backend, project_factory, tmp_path, monkeypatch
):
    project = project_factory(backend, photo_count=45, label_count=32)
    monkeypatch.setattr(learner, "run_round", spy := Mock(wraps=learner.run_round))
    restored_rows = export_rows(project, tmp_path / "restored")
    assert spy.call_count == 0
    assert_export_is_served(project, tmp_path / "restored")

    monkeypatch.setitem(PRESETS, "default", PRESETS["default"].copy_with(strategy="random"))
    assert export_rows(project, tmp_path / "retrained") == restored_rows
    assert spy.call_count == 1


def test_export__reads_photos_again_whose_features_are_damaged(backend, project_factory, tmp_path):
    project = project_factory(backend, photo_count=30, label_count=25)
    expected_rows = export_rows(project, tmp_path / "before")
    damaged_path, missing_path, *_ = project.directory.glob("cache/*/*.features")
    damaged_path.write_bytes(damaged_path.read_bytes()[:-1])
    missing_path.unlink()
    assert export_rows(project, tmp_path / "after") == expected_rows
    assert missing_path.exists()


def test_export__has_the_served_round_of_the_paper_preset_without_its_variable(
    backend_factory, project_factory, tmp_path, monkeypatch
):
    settings = PRESETS["paper"].copy_with(
        deep=SHORT_SETTINGS.deep.copy_with(max_steps=1, min_steps=1)
    )
    monkeypatch.setitem(PRESETS, "paper", settings)
    # So few labels are fast, but would not give a trusted model.
    monkeypatch.setattr(trainers, "is_better_than_majority_class", lambda *_: True)
    backend = backend_factory(WSMIAL_PRESET="paper", WSMIAL_AUDIT="false")
    project = project_factory(backend, photo_count=10, label_count=7)
    backend.stop()
    backend.start()
    project.wait_until_idle(7)

    rows = export_rows(project, tmp_path / "out", WSMIAL_PRESET="", WSMIAL_AUDIT="")

    assert_export_is_served(project, tmp_path / "out")
    cycle = backend.service.workers[project.id].cycle
    actual = {
        cycle.snapshot.photos[int(row["task"])].key: float(row["probability"])
        for row in rows.values()
        if row["source"] == "person" and row["model_label"]
    }
    assert actual == pytest.approx(cycle._learner.round.out_of_fold, abs=1e-4)


def test_export__replaces_only_an_export_of_the_same_project(
    backend, project_factory, synthetic_dataset, tmp_path
):
    first_project, second_project = (project_factory(backend, photo_count=3) for _ in range(2))
    output_directory = tmp_path / "out"
    record_path = output_directory / ".wsmial-export.json"

    def assert_refused(project):
        expected_files = read_files(output_directory)
        arguments = "export", "--project", project.id, "--out", output_directory
        result = backend.run_cli(*arguments, check=False)
        assert f"is not known to be from project {project.id}." in result.stderr
        assert (result.exit_code, read_files(output_directory)) == (1, expected_files)

    export_rows(first_project, output_directory)
    assert_refused(second_project)
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps(record | {"project": f"{first_project.id}-1"}))
    assert_refused(first_project)  # That is the same id in another Label Studio.

    record_path.write_text(json.dumps({"format": 1, "files": record["files"]}))
    assert_refused(second_project)
    copy_photos(synthetic_dataset, first_project.photo_directory, 4, start=3)
    backend.run_setup(first_project.photo_directory, "--project", first_project.id)
    assert len(export_rows(first_project, output_directory)) == 4

    for path in output_directory.glob("[!.]*"):
        path.unlink()
    assert len(export_rows(second_project, output_directory)) == 3


def test_export__leaves_no_photo_in_the_home_directory_at_any_point(
    backend, project_factory, tmp_path, monkeypatch
):
    project = project_factory(backend, photo_count=6, label_count=6)
    (leftover_directory := project.directory / "cache/tmp0a1b2c3d").mkdir()
    next(project.photo_directory.glob("*.jpg")).copy(leftover_directory / FAKE_KEYS[0])
    visible_photos = set()

    def record_visible_photos(_):
        files = read_files(backend.home).items()
        visible_photos.update(path for path, data in files if data.startswith(b"\xff\xd8\xff"))

    # What has a name while the export is being written is what a kill would leave.
    monkeypatch.setattr(os, "fsync", record_visible_photos)
    export_rows(project, tmp_path / "out", "--yolo")

    assert len(list(tmp_path.glob("out/yolo/images/*/*.jpg"))) >= 2
    assert visible_photos == set()
