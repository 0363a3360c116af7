"""The status and the export report exactly what annotators and label tables stated."""

import csv
import io
import json

from PIL import ExifTags, Image

from ls_backend.label_config.defaults import build_default_config
from ls_backend.studio.records import MODEL_VERSION
from tests.support.cli import read_exported_rows
from tests.support.payloads import MARKED, UNMARKED, make_choice_result

GRADED_CONFIG = """<View><Image name="image" value="$image"/>
<Choices name="grade" toName="image">
<Choice value="无"/><Choice value="轻度"/><Choice value="重度"/><Choice value="无法判读"/></Choices>
<Choices name="cracks" toName="image"><Choice value="有裂纹"/><Choice value="无裂纹"/></Choices>
<RectangleLabels name="marks" toName="image"><Label value="齿痕"/></RectangleLabels></View>"""


def make_result(**choices_by_control):
    return [
        item
        for name, choice in choices_by_control.items()
        for item in make_choice_result(0, name, words=[choice])
    ]


def export_rows(project, output_directory):
    project.backend.run_cli("export", "--project", project.id, "--out", output_directory)
    return read_exported_rows(output_directory)


def test_export__every_annotation_of_a_graded_config_is_exported_or_reported(
    studio, backend, project_factory, synthetic_dataset, tmp_path
):
    project = project_factory(backend, "--marked", "齿痕", photo_count=50, config=GRADED_CONFIG)
    tasks, names = project.list_tasks(), list(synthetic_dataset.files)[:50]
    grades = [
        ("重度", "轻度")[index % 2] if synthetic_dataset.labels_by_name[name] else "无"
        for index, name in enumerate(names[:36])
    ]
    for task, grade in zip(tasks, [*grades, "无法判读", "无", "轻度"], strict=False):
        project.submit(task, make_result(grade=grade, cracks="有裂纹"))
    second_annotator = studio.sign_up_annotator("grader")
    project.submit(tasks[37], make_result(grade="重度"), second_annotator)
    project.submit(tasks[38], make_result(cracks="无裂纹"), second_annotator)
    project.submit(tasks[39], make_result(grade="重度"), was_cancelled=True)
    project.wait_until_idle(36, prefilling=True)
    studio.api.post(
        f"/api/dm/actions?id=predictions_to_annotations&project={project.id}",
        {
            "selectedItems": {"all": False, "included": [tasks[40]["id"]]},
            "model_version": MODEL_VERSION,
        },
    )

    status = project.wait_until_idle(36, unusable=1)
    assert "copy of a prediction" in str(status["second_look"])
    assert [entry["task"] for entry in status["unreadable_answers"]] == [tasks[38]["id"]]
    assert "Answers that cannot be read" in backend.http.get("/").text
    assert "FAIL  answers" in backend.run_cli("doctor", "--project", project.id, check=False).stdout

    rows_by_name = export_rows(project, tmp_path / "out")
    rows = [rows_by_name[name] for name in names]
    assert [row["grade"] or "无" for row in rows[:36]] == grades
    assert all((row["label"] == "unmarked") == (not row["grade"]) for row in rows[:36] + rows[40:])
    assert {row["cracks"] for row in rows[:38]} == {"有裂纹"}
    expected_notes = "Unusable", "tie", "cannot be read", "Skipped"
    for row, expected_note in zip(rows[36:40], expected_notes, strict=True):
        assert row["label"] == ""
        assert expected_note in row["note"]
    assert rows[37]["doctor: grader@example.com"] == "重度"
    assert {row["source"] for row in rows[40:]} == {"model"}


def test_label_config__renamed_choices_keep_their_labels_and_a_new_choice_stops_setup(
    studio, backend, project_factory
):
    ambiguous_config = build_default_config().replace(UNMARKED, "B").replace(MARKED, "A")
    mapping = "--marked", "A", "--unmarked", "B"
    project = project_factory(
        backend, *mapping, photo_count=40, label_count=30, config=ambiguous_config
    )
    label_counts = project.get_status()["labels"]
    config = build_default_config("zh").replace("</Choices>", '<Choice value="再看看"/></Choices>')
    studio.api.patch(f"{project.api_path}/", {"label_config": config})

    assert project.wait_until_idle(30, unreadable_answers=[])["labels"] == label_counts
    prefilled_choices = {
        prediction["result"][0]["value"]["choices"][0]
        for prediction in project.get_queue_head()
        if prediction["result"]
    }
    assert prefilled_choices
    assert prefilled_choices <= {"有齿痕", "无齿痕"}

    result = backend.run_cli("setup", "--project", project.id, check=False)
    assert f"wsmial setup --project {project.id} --marked" in result.stderr
    result = backend.run_cli("setup", "--project", project.id, "--unusable", "再看看")
    assert "再看看: unusable" in result.stderr
    assert project.wait_until_idle(30)["labels"] == label_counts


def test_setup__imports_only_the_human_labels_of_an_export_and_audits_none_of_them(
    backend, project_factory, trained_model, tmp_path
):
    first_project = project_factory(backend, photo_count=60, label_count=40)
    imported_ids = {task["id"] for task in first_project.list_tasks()[:40]}
    audit_ids = {stored["task"] for stored in first_project.get_ranking() if not stored["result"]}
    assert not imported_ids & audit_ids

    rows, table_path = export_rows(first_project, tmp_path / "out"), tmp_path / "out/labels.csv"
    corrected_row = next(row for row in rows.values() if row["source"] == "model")
    corrected_row["label"] = "marked" if corrected_row["label"] == "unmarked" else "unmarked"
    with table_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, corrected_row)
        writer.writeheader()
        writer.writerows(rows.values())
    result = backend.run_cli(
        "export", "--project", first_project.id, "--out", table_path.parent, check=False
    )
    assert "was changed after `wsmial export` wrote it" in result.stderr

    second_project = project_factory(backend, photo_count=60)
    backend.run_setup(
        "--project", second_project.id, "--labels", table_path, "--model", trained_model.directory
    )
    # The initial model was trained on these photos, so its error on them cannot be estimated.
    assert second_project.wait_until_idle(41)["finish"]["wrong_rows"] is None
    row = export_rows(second_project, tmp_path / "second")[corrected_row["file"]]
    assert (row["label"], row["source"]) == (corrected_row["label"], "person")


def test_export__reports_directory_labels_patients_replaced_files_and_rotated_uploads(
    studio, backend, synthetic_dataset, photo_factory, tmp_path
):
    photo_directory = tmp_path / "photos"
    photo_factory("有齿痕/a.jpg", seed=0)
    photo_factory("无齿痕/b.jpg", seed=1)
    upright_image, exif = Image.open(synthetic_dataset.files["drawn-0002.jpg"]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_image = upright_image.transpose(Image.Transpose.ROTATE_90)
    assert upright_image.size != rotated_image.size
    rotated_image.save(photo_directory / "imported.webp", exif=exif)
    result = backend.run_cli("setup", photo_directory, "--backend-url", backend.url)
    assert "--labels-from-folders" in result.stderr
    project = backend.run_setup(photo_directory, "--labels-from-folders")

    rotated_image.save(buffer := io.BytesIO(), "WEBP", exif=exif, quality=70)
    upload = {"file": ("uploaded.webp", buffer.getvalue())}
    studio.api.post(f"{project.api_path}/import", files=upload)
    for task in project.list_tasks()[1:3]:
        studio.api.patch(f"/api/tasks/{task['id']}/", {"data": task["data"] | {"住院号": 17}})
    photo_factory("有齿痕/a.jpg", seed=3)
    backend.run_setup(photo_directory, "--patient-column", "住院号")
    assert "Patient 17" in str(project.wait_until_idle(2, photos_read=5)["second_look"])

    rows = export_rows(project, tmp_path / "out")
    assert (rows["无齿痕/b.jpg"]["label"], rows["无齿痕/b.jpg"]["patient"]) == ("unmarked", "17")
    assert "Conflicting answers" in rows["无齿痕/b.jpg"]["note"]
    assert "replaced under the same name" in rows["有齿痕/a.jpg"]["note"]
    images = json.loads((tmp_path / "out/coco.json").read_text())["images"]
    sizes = {image["file_name"]: (image["width"], image["height"]) for image in images}
    assert sizes["imported.webp"] == upright_image.size
    assert sizes["uploaded.webp"] == rotated_image.size
