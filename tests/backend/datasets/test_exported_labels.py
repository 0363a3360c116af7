"""Labels from Label Studio's exports and from COCO files."""

import json
import subprocess
import sys

import pytest

from ls_backend.annotations.results import build_imported_result
from ls_backend.datasets.loader import LabelSource
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from tests.support.studio_exports import (
    FIRST_PHOTO,
    FORMATS_WITH_CHOICES,
    SECOND_PHOTO,
    SKIP,
    THIRD_PHOTO,
    StudioExporter,
    make_choice,
    make_ellipse,
    make_polygon,
    make_rectangle,
    make_taxonomy,
)
from wsmial_core.errors import WsmialError
from wsmial_core.labels.vocabulary import Label, LabelKind, LabelVocabulary

MARKED, UNMARKED = make_choice("Tooth-marked"), make_choice("Not tooth-marked")


@pytest.fixture
def exporter(tmp_path):
    return StudioExporter.from_directory(tmp_path)


def read_labels(exporter, path, vocabulary=None, **options):
    return LabelSource(path, **options).read_labels(exporter.photos, vocabulary)


def test_label_source__imports_without_pytorch():
    code = (
        "import sys; from ls_backend.datasets.loader import LabelSource; "
        "LabelSource().read_labels(['a.jpg']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("uploaded_by_setup", [False, True])
@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__matches_sanitized_upload_names(export_format, uploaded_by_setup, exporter):
    annotations = {
        FIRST_PHOTO: [[make_rectangle(), MARKED]],
        SECOND_PHOTO: [[UNMARKED]],
        THIRD_PHOTO: [],
    }
    path = exporter.write_export(export_format, annotations, uploaded_by_setup=uploaded_by_setup)
    label_set = read_labels(exporter, path)
    assert (label_set.labels, label_set.notes) == ({FIRST_PHOTO: True, SECOND_PHOTO: False}, ())


def test_read_labels__matches_renamed_photo_by_content_key(exporter):
    path = exporter.write_export("CSV", {FIRST_PHOTO: [[MARKED]]}, uploaded_by_setup=True)
    label_set = LabelSource(path).read_labels({"new.jpg": exporter.photos[FIRST_PHOTO]})
    assert label_set.labels == {"new.jpg": True}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__rejects_export_with_only_skips(export_format, exporter):
    path = exporter.write_export(export_format, {FIRST_PHOTO: [], THIRD_PHOTO: [SKIP]})
    with pytest.raises(WsmialError, match="no submitted annotation"):
        read_labels(exporter, path)


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__takes_majority_reports_tie_and_ignores_skips(export_format, exporter):
    absent, mild, severe = (
        [make_choice(value, "q"), make_choice("yes", "cracks")] for value in ("无", "轻度", "重度")
    )
    annotations = {
        FIRST_PHOTO: [severe, severe, mild, absent],
        SECOND_PHOTO: [mild, absent, SKIP],
        THIRD_PHOTO: [SKIP],
    }
    path = exporter.write_export(export_format, annotations, case="P7")
    with pytest.raises(WsmialError, match=r"cracks.*--label-column"):
        read_labels(exporter, path)
    label_set = read_labels(exporter, path, label_column="q", patient_column="case")
    assert (label_set.labels, label_set.grades) == ({FIRST_PHOTO: True}, {FIRST_PHOTO: "重度"})
    assert (label_set.tied, label_set.patients[SECOND_PHOTO]) == ({SECOND_PHOTO}, "P7")
    assert f"tie: {SECOND_PHOTO}" in label_set.notes[-1]


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__counts_each_annotator_once(export_format, exporter):
    def make_annotations(*votes):
        return [{"completed_by": annotator, "result": [choice]} for annotator, choice in votes]

    annotations = {
        FIRST_PHOTO: make_annotations(*[(5, UNMARKED)] * 4, (6, MARKED), (7, MARKED)),
        SECOND_PHOTO: make_annotations((5, MARKED), (5, MARKED), (6, UNMARKED)),
    }
    label_set = read_labels(exporter, exporter.write_export(export_format, annotations))
    assert (label_set.labels, label_set.tied) == ({FIRST_PHOTO: True}, {SECOND_PHOTO})


def test_read_labels__ignores_copied_predictions_with_note(exporter):
    copy = {"result": [MARKED], "completed_by": 4, "updated_by": None, "parent_prediction": 9}
    annotations = {
        FIRST_PHOTO: [copy | {"updated_by": 4, "lead_time": 2.5}],
        SECOND_PHOTO: [copy],
        THIRD_PHOTO: [copy, {"result": [UNMARKED], "completed_by": 5, "updated_by": 5}],
    }
    label_set = read_labels(exporter, exporter.write_export("JSON", annotations))
    assert label_set.labels == {FIRST_PHOTO: True, THIRD_PHOTO: False}
    (note,) = label_set.notes
    assert "copies of a prediction" in note
    assert note.endswith("task 2, task 3.")
    with pytest.raises(WsmialError, match=r"has no labels.*copies of a prediction"):
        read_labels(exporter, exporter.write_export("JSON", {FIRST_PHOTO: [copy]}))


def test_read_labels__restores_imported_label_that_has_no_choice(exporter):
    schema = parse_schema(build_default_config())
    result = build_imported_result(Label(LabelKind.MARKED, "severe"), schema)
    label_set = read_labels(exporter, exporter.write_export("JSON", {FIRST_PHOTO: [result]}))
    assert label_set.grades == {FIRST_PHOTO: "severe"}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__reads_taxonomy_and_notes_unanswered_annotations(export_format, exporter):
    result = [
        make_taxonomy(["Tooth-marked", "Severe"]),
        make_rectangle("box"),
        make_rectangle("tags", labels=["Tooth mark"]),
    ]
    annotations = {FIRST_PHOTO: [result], SECOND_PHOTO: [[make_choice("yes", "cracks")]]}
    label_set = read_labels(exporter, exporter.write_export(export_format, annotations))
    assert (label_set.labels, label_set.grades) == ({FIRST_PHOTO: True}, {FIRST_PHOTO: "Severe"})
    assert "1 annotations do not answer" in label_set.notes[0]


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__reads_only_tooth_mark_branch_of_taxonomy(export_format, exporter):
    annotations = {
        FIRST_PHOTO: [[make_taxonomy(["裂纹", "无"], ["齿痕", "有"])]],
        SECOND_PHOTO: [[make_taxonomy(["裂纹", "有"], ["齿痕", "无"])]],
        THIRD_PHOTO: [[make_taxonomy(["裂纹", "有"])]],
    }
    label_set = read_labels(exporter, exporter.write_export(export_format, annotations))
    assert label_set.labels == {FIRST_PHOTO: True, SECOND_PHOTO: False}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__combines_label_and_grade_questions(export_format, exporter):
    annotations = {
        FIRST_PHOTO: [[make_choice("yes"), make_choice("mild", "grade"), make_rectangle()]],
        SECOND_PHOTO: [[make_choice("no")]],
    }
    label_set = read_labels(exporter, exporter.write_export(export_format, annotations))
    assert label_set.labels == {FIRST_PHOTO: True, SECOND_PHOTO: False}
    assert label_set.grades == {FIRST_PHOTO: "mild"}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__uses_project_choices(export_format, exporter):
    annotations = {FIRST_PHOTO: [[make_choice("B", "q")]], SECOND_PHOTO: [[make_choice("O", "q")]]}
    vocabulary = LabelVocabulary(marked=("A", "B"), unmarked=("O",))
    label_set = read_labels(exporter, exporter.write_export(export_format, annotations), vocabulary)
    assert label_set.labels == {FIRST_PHOTO: True, SECOND_PHOTO: False}
    assert label_set.grades == {FIRST_PHOTO: "B"}


def test_read_labels__does_not_assume_that_second_choice_is_unmarked(exporter):
    annotations = {FIRST_PHOTO: [[MARKED]], SECOND_PHOTO: [[make_choice("Unsure")]]}
    with pytest.raises(WsmialError, match=r"task 2.*'Unsure' is unknown"):
        read_labels(exporter, exporter.write_export("JSON", annotations))


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__uses_boxes_only_if_there_is_no_question(export_format, exporter):
    annotations = {FIRST_PHOTO: [[make_rectangle()]], SECOND_PHOTO: [[]], THIRD_PHOTO: []}
    path = exporter.write_export(export_format, annotations)
    assert read_labels(exporter, path).labels == {FIRST_PHOTO: True, SECOND_PHOTO: False}
    annotations = {FIRST_PHOTO: [[make_rectangle()]], SECOND_PHOTO: [[make_choice("A", "q")]]}
    path = exporter.write_export(export_format, annotations)
    with pytest.raises(WsmialError, match="--label-column"):
        read_labels(exporter, path)
    with pytest.raises(WsmialError, match="'A' is unknown"):
        read_labels(exporter, path, label_column="q")
    label_set = read_labels(exporter, path, label_column="marks")
    assert label_set.labels == {FIRST_PHOTO: True, SECOND_PHOTO: False}


@pytest.mark.parametrize("export_format", [*FORMATS_WITH_CHOICES, "COCO"])
def test_read_labels__requires_option_for_unknown_box_class(export_format, exporter):
    annotations = {FIRST_PHOTO: [[make_rectangle(rectanglelabels=["dent"])]]}
    path = exporter.write_export(export_format, annotations)
    with pytest.raises(WsmialError, match=r"are: 'dent'.*--box-class"):
        read_labels(exporter, path)
    assert read_labels(exporter, path, box_classes=("dent",)).labels == {FIRST_PHOTO: True}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_read_labels__takes_ellipse_and_polygon_for_marks(export_format, exporter):
    annotations = {
        FIRST_PHOTO: [[make_ellipse()]],
        SECOND_PHOTO: [[make_polygon()]],
        THIRD_PHOTO: [[make_polygon(class_name="Crack")]],
    }
    label_set = read_labels(exporter, exporter.write_export(export_format, annotations))
    assert label_set.labels == {FIRST_PHOTO: True, SECOND_PHOTO: True, THIRD_PHOTO: False}


def test_read_labels__counts_label_typed_into_csv(exporter):
    path = exporter.write_export("CSV", {FIRST_PHOTO: [[MARKED]], THIRD_PHOTO: []})
    path.write_text(path.read_text("utf-8").replace('c.jpg",""', 'c.jpg","no"'), "utf-8")
    assert read_labels(exporter, path).labels == {FIRST_PHOTO: True, THIRD_PHOTO: False}


def test_read_labels__does_not_take_task_data_for_answer(exporter):
    annotations = {FIRST_PHOTO: [[make_choice("no")]], THIRD_PHOTO: []}
    path = exporter.write_export("JSON_MIN", annotations, label="Tooth-marked")
    assert read_labels(exporter, path).labels == {FIRST_PHOTO: False}
    annotations[SECOND_PHOTO] = [[make_choice("yes", "cracks")]]
    path = exporter.write_export("JSON", annotations, label="Tooth-marked", guess="Tooth-marked")
    assert read_labels(exporter, path).labels == {FIRST_PHOTO: False}


@pytest.mark.parametrize(
    ("result", "data"),
    [([MARKED], {"guess": "Tooth-marked"}), ([make_rectangle()], {"smoker": "yes"})],
)
def test_read_labels__rejects_csv_whose_task_data_resembles_answer(result, data, exporter):
    path = exporter.write_export("CSV", {FIRST_PHOTO: [result]}, **data)
    with pytest.raises(WsmialError, match="--label-column"):
        read_labels(exporter, path)


def test_read_labels__reads_task_data_named_by_label_column(exporter):
    annotations = {FIRST_PHOTO: [[MARKED]], THIRD_PHOTO: []}
    path = exporter.write_export("JSON", annotations, diagnosis="normal")
    label_set = read_labels(exporter, path, label_column="diagnosis")
    assert label_set.labels == {FIRST_PHOTO: False, THIRD_PHOTO: False}


def test_read_labels__takes_only_photos_with_boxes_from_studio_coco(exporter):
    annotations = {FIRST_PHOTO: [[make_rectangle()]], SECOND_PHOTO: [[MARKED]]}
    label_set = read_labels(exporter, exporter.write_export("COCO", annotations))
    assert label_set.labels == {FIRST_PHOTO: True}
    assert "without a box" in label_set.notes[0]
    with pytest.raises(WsmialError, match="as JSON"):
        read_labels(exporter, exporter.write_export("COCO", annotations, uploaded_by_setup=True))


def test_read_labels__ignores_model_rows_in_wsmial_coco(exporter, tmp_path):
    images = [
        {"id": 1, "file_name": name, "label": "marked", "probability": 0.9, "source": source}
        for name, source in ((FIRST_PHOTO, "model"), (SECOND_PHOTO, "person"))
    ]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": []}))
    assert read_labels(exporter, tmp_path / "coco.json").labels == {SECOND_PHOTO: True}
