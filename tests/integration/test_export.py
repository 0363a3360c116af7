"""`wsmial export` on a live project."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from ls_backend.datasets.boxes import load_box_corrections
from tests.support.cli import read_exported_rows
from tests.support.payloads import make_choice_result
from tests.support.yolo import read_yolo_annotations, read_yolo_manifest
from wsmial_core.photos.folder import list_photos


def test_export__has_every_photo_and_a_model_that_predicts(
    backend, project_factory, synthetic_dataset, tmp_path
):
    project = project_factory(backend, photo_count=60, label_count=40)
    files, output_directory = synthetic_dataset.files, tmp_path / "out"
    files["drawn-0100.jpg"].copy(project.photo_directory / "=SUM(1) 舌.jpg")
    files["drawn-0000.jpg"].copy(project.photo_directory / "z copy.jpg")
    backend.run_setup(project.photo_directory, "--project", project.id)

    backend.run_cli("export", "--project", project.id, "--out", output_directory)

    assert (output_directory / "labels.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    rows = read_exported_rows(output_directory)
    assert len(rows) == 62
    assert rows["'=SUM(1) 舌.jpg"]["source"] == "model"
    assert sum(row["source"] == "person" for row in rows.values()) == 41
    labels = synthetic_dataset.labels_by_name
    unlabeled_names = list(labels)[40:60]
    assert sum((rows[name]["label"] == "marked") == labels[name] for name in unlabeled_names) >= 17
    coco = json.loads((output_directory / "coco.json").read_text())
    assert len(coco["annotations"]) == sum(len(json.loads(row["boxes"])) for row in rows.values())

    name, model_directory = unlabeled_names[0], output_directory / "model"
    result = backend.run_cli("predict", files[name], "--model", model_directory, "--json")
    assert json.loads(result.stdout)["label"] == rows[name]["label"]
    statuses = json.loads(backend.run_cli("status", "--project", project.id, "--json").stdout)
    assert statuses["running"]
    assert sum(statuses["projects"][0]["labels"].values()) == 40
    assert "place in the queue" in backend.run_cli("status").stdout


def test_export__yolo_set_has_upright_photos_and_the_source_of_each_box(
    backend, project_factory, synthetic_dataset, tmp_path
):
    project = project_factory(backend, photo_count=50, label_count=40)
    output_directory, yolo_directory = tmp_path / "结果", tmp_path / "结果/yolo"
    upright_image, exif = Image.open(synthetic_dataset.files["drawn-0100.jpg"]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright_image.rotate(90, expand=True).save(project.photo_directory / "侧.jpg", exif=exif)
    backend.run_setup(project.photo_directory, "--project", project.id)
    project.wait_until_idle(40, photos_read=51)
    names = {task["id"]: task["data"]["file"] for task in project.list_tasks()}
    rotated_task_id = max(names)
    prefill = next(
        prediction
        for prediction in project.get_ranking()
        if len(prediction["result"]) > 1 and prediction["task"] != rotated_task_id
    )
    project.submit({"id": prefill["task"], "predictions": [prefill]}, prefill["result"])
    value = {"x": 10, "y": 40, "width": 20, "height": 30, "rectanglelabels": ["Tooth mark"]}
    drawn_box = {**prefill["result"][-1], "id": "drawn", "origin": "manual", "value": value}
    project.submit({"id": rotated_task_id}, [*make_choice_result(marked=True), drawn_box])

    backend.run_cli("export", "--project", project.id, "--out", output_directory, "--yolo")

    manifest, rows = read_yolo_manifest(yolo_directory), read_exported_rows(output_directory)
    annotations = read_yolo_annotations(yolo_directory)
    assert manifest.keys() == rows.keys()
    for name, entry in manifest.items():
        is_marked = entry["label"] == "marked"
        assert entry["left_out"] or bool(annotations[entry["image"]].boxes) == is_marked
        assert entry["label"] == rows[name]["label"]
    assert len(annotations) > 40
    assert int(manifest[names[prefill["task"]]]["accepted_boxes"]) == len(prefill["result"]) - 1
    assert any(int(entry["model_boxes"]) for entry in manifest.values())
    image_path = manifest["侧.jpg"]["image"]
    image = Image.open(yolo_directory / image_path)
    assert np.abs(np.asarray(image, float) - np.asarray(upright_image)).mean() < 3
    (box,) = annotations[image_path].boxes
    assert np.divide(box.ltrb, image.size * 2) == pytest.approx([0.1, 0.4, 0.3, 0.7])
    photos = list_photos(project.photo_directory)
    assert list(load_box_corrections(yolo_directory, photos)) == ["侧.jpg"]

    backend.run_cli("export", "--project", project.id, "--out", output_directory)
    assert not yolo_directory.exists()
    assert not list(project.directory.glob("cache/tmp*"))
