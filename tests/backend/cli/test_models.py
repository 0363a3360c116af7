"""`train` and `predict`."""

import json
import shutil

import pytest
from PIL import Image

from tests.support.cli import run_cli

pytestmark = pytest.mark.usefixtures("short_training")


def test_predict__uses_the_model_from_train_and_reports_bad_photos(synthetic_dataset, tmp_path):
    environment, model_directory = {"WSMIAL_HOME": synthetic_dataset.home}, tmp_path / "model"
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(synthetic_dataset.table.read_text().splitlines()[:81]))
    train_options = "--labels", table, "--out", model_directory, "--quick"
    run_cli("train", synthetic_dataset.directory, *train_options, environment=environment)
    assert {path.suffix for path in model_directory.iterdir()} == {".json", ".safetensors"}

    (photo_directory := tmp_path / "photos").mkdir()
    names = list(synthetic_dataset.files)[110:]
    for name in names:
        shutil.copy(synthetic_dataset.files[name], photo_directory)
    Image.new("RGB", (200, 200), "navy").save(photo_directory / "sky.png")
    (photo_directory / "broken.jpg").write_text("no")
    options = "--model", model_directory, "--json", "--draw", tmp_path / "overlays"
    result = run_cli("predict", photo_directory, *options, environment=environment, check=False)

    records = {record["file"]: record for record in map(json.loads, result.stdout.splitlines())}
    assert result.exit_code == 1
    assert "not a photo" in records["broken.jpg"]["error"]
    expected_record = {"file": "sky.png", "label": None, "probability": None, "boxes": []}
    assert records["sky.png"] == expected_record
    is_marked = {name: records[name]["label"] == "marked" for name in names}
    assert sum(is_marked[name] == synthetic_dataset.labels_by_name[name] for name in names) >= 9
    assert {name: bool(records[name]["boxes"]) for name in names} == is_marked
    expected_names = {*names, "sky.png.jpg", ".wsmial-predict.json"}
    assert {path.name for path in (tmp_path / "overlays").iterdir()} == expected_names


def test_train__grades_and_patients_reach_predict_and_simulate(synthetic_dataset, tmp_path):
    environment = {"WSMIAL_HOME": synthetic_dataset.home}
    photo_directory, model_directory = tmp_path / "photos", tmp_path / "model"
    names = list(synthetic_dataset.files)[:60]
    for index, name in enumerate(names):
        grade = "重度" if index % 3 == 0 else "轻度"
        directory = photo_directory / (
            grade if synthetic_dataset.labels_by_name[name] else "无齿痕"
        )
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(synthetic_dataset.files[name], directory)
    table = tmp_path / "patients.csv"
    rows = [f"{name},P{index % 23}" for index, name in enumerate(names)]
    table.write_text("\n".join(["id,who", *rows]))

    train_arguments = "train", photo_directory, "--out", model_directory, "--quick"
    result = run_cli(*train_arguments, environment=environment, check=False)
    assert result.exit_code == 2
    assert "look like classes" in result.stderr

    label_options = "--labels-from-folders", "--labels", table, "--file-column", "id"
    label_options += "--patient-column", "who"
    result = run_cli(*train_arguments, *label_options, environment=environment)
    assert "has both marked and unmarked" in result.stderr

    severe_photo = min((photo_directory / "重度").iterdir())
    predict_arguments = "predict", severe_photo, "--model", model_directory
    result = run_cli(*predict_arguments, "--json", environment=environment)
    grade = json.loads(result.stdout)["grade"]
    assert grade in ("轻度", "重度")
    assert f"marked ({grade})" in run_cli(*predict_arguments, environment=environment).stdout

    options = *label_options, "--repeats", 3, "--json"
    result = run_cli("simulate", photo_directory, *options, environment=environment)
    assert 45 < json.loads(result.stdout)["curve"][-1]["labels"] < 60
