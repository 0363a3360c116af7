"""`LabelSource` on tables, workbooks and class directories."""

import pytest
from openpyxl import Workbook

from ls_backend.cli.options import read_required_labels
from ls_backend.datasets.loader import LabelSource
from wsmial_core.errors import WsmialError
from wsmial_core.labels.vocabulary import LabelVocabulary
from wsmial_core.photos.label_table import read_labels

PHOTOS = [f"{letter}.jpg" for letter in "abcdefgh"]
EXPORT_ROWS = [
    ["file", "label", "probability", "source", "note", "grade", "patient", "model_label", "Li"],
    ["'=a.jpg", "marked", 0.1, "person", "", "severe", "P1", "unmarked", "severe"],
    ["b.jpg", "unmarked", 0.21, "model", "", "", "P1", "unmarked", ""],
    ["c.jpg", "unmarked", 0.3, "model", "", "mild", "", "marked", ""],
    ["d.jpg", "", 0.9, "person", "Unusable photo.", "", "", "marked", ""],
    ["e.jpg", "marked", "", "", "Skipped.", "", "", "", ""],
    ["f.jpg", "", 0.4, "person", "A tie.", "", "", "marked", "none"],
    ["g.jpg", "yes", 0.9, "model", "", "mild", "", "marked", ""],
    ["h.jpg", "severe", 0.9, "model", "", "mild", "", "marked", ""],
]


def read_csv_text(directory, text, photos=PHOTOS, vocabulary=None, **options):
    (directory / "t.csv").write_text(text, "utf-8")
    return LabelSource(directory / "t.csv", **options).read_labels(photos, vocabulary)


def make_workbook(**rows_by_sheet):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


def test_label_source__lists_unknown_headers_and_accepts_column_options(tmp_path):
    text = "No\tcolour\tdents\nS1\tNA\tlight\nS2\tred\tNA\nS3\tpale\tsevere\nS4\tred\tnone\n"
    photos = [f"S{number}.jpg" for number in range(1, 5)]
    with pytest.raises(WsmialError, match=r"are: No, colour, dents\. .*--file-column.*--label-col"):
        read_csv_text(tmp_path, text, photos)
    with pytest.raises(WsmialError, match=r"for the patient\. .* No, colour, dents"):
        read_csv_text(
            tmp_path, text, photos, file_column="No", label_column="dents", patient_column="who"
        )
    label_set = read_csv_text(tmp_path, text, photos, file_column="no", label_column="Dents")
    assert label_set.labels == {"S1.jpg": True, "S3.jpg": True, "S4.jpg": False}
    assert label_set.grades == {"S1.jpg": "light", "S3.jpg": "severe"}


def test_label_source__sorts_grades_and_unifies_their_spelling(tmp_path):
    rows = [
        "file,label,grade",
        "a.jpg,1,重度",
        "b.jpg,1,Light",
        "c.jpg,1,轻",
        "d.jpg,0,none",
        "e.jpg,1,II",
        "f.jpg,0,重",
        "g.jpg,无法判读,",
        "missing.jpg,unusable,",
    ]
    label_set = read_csv_text(tmp_path, "\n".join(rows))
    assert label_set.grades == {"a.jpg": "重度", "b.jpg": "Light", "c.jpg": "Light"}
    assert label_set.grade_names == ("Light", "重度")
    assert (label_set.labels["e.jpg"], label_set.labels["f.jpg"]) == (True, False)
    assert label_set.unusable == {"g.jpg"}
    assert "unknown grades: II" in label_set.notes[0]
    assert "row 7" in label_set.notes[1]


def test_label_source__prefers_choices_of_label_config(tmp_path):
    vocabulary = LabelVocabulary(
        marked=["+", "轻度", "1"], unmarked=["-"], unusable=["NA"], aliases={"plus": "+"}
    )
    text = "file,label\na,1\nb,-\nc,NA\nd,plus\ne,mild\nf,'+\ng,marked"
    label_set = read_csv_text(tmp_path, text, vocabulary=vocabulary)
    assert label_set.grades == {"a.jpg": "1", "d.jpg": "+", "e.jpg": "轻度", "f.jpg": "+"}
    assert label_set.grade_names == ("+", "轻度", "1")
    assert (label_set.labels["b.jpg"], label_set.labels["g.jpg"]) == (False, True)
    assert label_set.unusable == {"c.jpg"}


def test_label_source__reads_patients_of_unlabeled_rows(tmp_path):
    text = "file,label,Patient ID\na,yes,007\nb,N/A,00\uff17\nc,no,NA\nmissing,,9"
    assert read_csv_text(tmp_path, text).patients == {"a.jpg": "007", "b.jpg": "007"}
    assert read_csv_text(tmp_path, text, patient_column="").patients == {}


def test_label_source__accepts_table_of_patients_unless_labels_are_required(tmp_path):
    label_set = read_csv_text(tmp_path, "file,patient,sex\na.jpg,P01,F\nb.jpg,P01,F\n")
    assert (label_set.labels, label_set.patients) == ({}, {"a.jpg": "P01", "b.jpg": "P01"})
    assert "If one of file, patient, sex holds labels" in label_set.notes[0]
    with pytest.raises(WsmialError, match="no header for the label"):
        read_required_labels(LabelSource(tmp_path / "t.csv"), PHOTOS)
    assert read_csv_text(tmp_path, "file,label,patient\na.jpg,,P01").patients == {"a.jpg": "P01"}
    with pytest.raises(WsmialError, match="has no labels"):
        read_csv_text(tmp_path, "file,patient\nmissing.jpg,P01")


def test_label_source__prefers_sheet_with_labels_to_sheet_of_patients(tmp_path):
    patients, labels = [["file", "patient"], ["a", "P1"]], [["file", "label"], ["a", 1]]
    make_workbook(patients=patients, labels=labels).save(tmp_path / "t.xlsx")
    assert LabelSource(tmp_path / "t.xlsx").read_labels(PHOTOS).labels == {"a.jpg": True}


def test_label_source__resolves_rival_columns_by_label_column(tmp_path):
    text = "file,label,tooth marks\na.jpg,0,1"
    assert read_csv_text(tmp_path, text, label_column="tooth marks").labels == {"a.jpg": True}
    assert read_csv_text(tmp_path, text, label_column="label").labels == {"a.jpg": False}


def test_label_source__reads_zero_padded_numbers_as_displayed(tmp_path):
    workbook = make_workbook(labels=[["file", "label", "patient"], [7, 1, 7], [8, 0, 12]])
    for cell in (cell for row in workbook["labels"] for cell in row):
        cell.number_format = "000"
    workbook.save(tmp_path / "t.xlsx")
    label_set = LabelSource(tmp_path / "t.xlsx").read_labels(["007.jpg", "008.jpg"])
    assert label_set.labels == {"007.jpg": True, "008.jpg": False}
    assert label_set.patients == {"007.jpg": "007", "008.jpg": "012"}


def test_label_source__reads_numeric_class_directories_inside_study_directory():
    photos = ["toothmark/0/a.jpg", "toothmark/1/b.jpg"]
    label_set = LabelSource(from_directories=True).read_labels(photos)
    assert label_set.labels == {photos[0]: False, photos[1]: True}


def test_label_source__matches_absolute_paths_and_sanitized_names(tmp_path):
    photos = ["a.jpg", "sub/舌 1.jpg", "x/same.jpg", "y/same.jpg"]
    text = "file,label\nD:\\clinic\\x\\same.jpg,yes\n舌_1.jpg,no"
    label_set = read_csv_text(tmp_path, text, photos)
    assert label_set.labels == {"x/same.jpg": True, "sub/舌 1.jpg": False}


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_label_source__reads_human_and_edited_rows_of_export(suffix, tmp_path):
    path, photos = tmp_path / f"labels.{suffix}", ["=a.jpg", *PHOTOS[1:]]
    if suffix == "csv":
        path.write_text("\n".join(",".join(map(str, row)) for row in EXPORT_ROWS), "utf-8-sig")
    else:
        make_workbook(labels=EXPORT_ROWS).save(path)
    label_set = LabelSource(path).read_labels(photos)
    assert label_set.labels == {"=a.jpg": True, "c.jpg": False, "e.jpg": True, "h.jpg": True}
    assert label_set.labels == read_labels(path, photos)
    assert label_set.grades == {"=a.jpg": "severe", "h.jpg": "severe"}
    assert label_set.unusable == {"d.jpg"}
    assert label_set.patients == {"=a.jpg": "P1", "b.jpg": "P1"}
    assert "Left out 2 rows" in label_set.notes[0]
    assert "c.jpg, e.jpg, h.jpg" in label_set.notes[1]
    annotator_label_set = LabelSource(path, label_column="Li").read_labels(photos)
    assert annotator_label_set.labels == {"=a.jpg": True, "f.jpg": False}


def test_label_source__detects_edits_by_probability_without_model_label_column(tmp_path):
    rows = ["a;marked;0,91;person", "b;unmarked;0,21;model", "c;marked;0,19;model"]
    rows += ["d;unmarked;51%;model", "e;marked;0.2000;model", "f;unmarked;0.5000;model"]
    label_set = read_csv_text(tmp_path, "\n".join(["file;label;probability;source", *rows]))
    assert label_set.labels == {"a.jpg": True, "c.jpg": True, "d.jpg": False}


def test_label_source__detects_edited_grade(tmp_path):
    rows = ["a,marked,model,severe,mild", "b,marked,model,mild,mild", "c,marked,model,,mild"]
    label_set = read_csv_text(tmp_path, "\n".join(["file,label,source,grade,model_label", *rows]))
    assert (label_set.labels, label_set.grades) == ({"a.jpg": True}, {"a.jpg": "severe"})


def test_label_source__ignores_unrelated_source_column(tmp_path):
    label_set = read_csv_text(tmp_path, "file,label,source\na.jpg,yes,ward 2\nb.jpg,no,")
    assert (label_set.labels, label_set.notes) == ({"a.jpg": True, "b.jpg": False}, ())


def test_label_source__reads_workbook_with_cover_sheet_numbers_and_merged_cells(tmp_path):
    rows = [
        ["舌象 2026"],
        [],
        [None, "文件名", "齿痕", "患者"],
        [None, 17, 1, 501],
        [None, 18, False],
        [None, 19, "#N/A", 502],
    ]
    workbook = make_workbook(cover=[["Study"]], May=rows, June=[["file", "label"]], old=rows)
    workbook["May"].merge_cells("D4:D5")
    workbook["old"].sheet_state = "hidden"
    workbook.save(path := tmp_path / "t.XLSX")
    label_set = LabelSource(path).read_labels(["17.jpg", "18.jpg", "19.jpg"])
    assert label_set.labels == {"17.jpg": True, "18.jpg": False}
    assert label_set.patients == {"17.jpg": "501", "18.jpg": "501", "19.jpg": "502"}
    assert label_set.notes == ("Read only the sheet 'May'. Copy into it any labels from: June.",)
    with pytest.raises(WsmialError, match=r"sheet 'May', row 5: '18' is not among"):
        read_labels(path, ["17.jpg"])


def test_label_source__reads_class_directories_only_if_enabled():
    photos = [
        "有齿痕/a.jpg",
        "有齿痕/2_重度/b.jpg",
        "齿痕/无齿痕/1/c.jpg",
        "不合格/d.jpg",
        "new/e.jpg",
    ]
    label_set = LabelSource(from_directories=True).read_labels(photos)
    assert label_set.labels == {photos[0]: True, photos[1]: True, photos[2]: False}
    assert (label_set.grades, label_set.unusable) == ({photos[1]: "重度"}, {photos[3]})
    assert "new/" in label_set.notes[0]
    default_label_set = LabelSource().read_labels(photos)
    assert not default_label_set.labels
    assert "--labels-from-folders" in default_label_set.notes[0]


def test_label_source__accepts_only_zero_and_one_as_numeric_class_directories():
    photos, source = ["0/a.jpg", "1/b.jpg", "2/c.jpg"], LabelSource(from_directories=True)
    assert source.read_labels(photos[:2]).labels == {"0/a.jpg": False, "1/b.jpg": True}
    assert LabelSource().read_labels(photos).notes == ()
    with pytest.raises(WsmialError, match="found: 0, 1, 2"):
        source.read_labels(photos)


def test_label_source__rejects_grade_directory_inside_unmarked_directory():
    with pytest.raises(WsmialError, match="two classes"):
        LabelSource(from_directories=True).read_labels(["unmarked/severe/a.jpg"])


def test_label_source__combines_directories_with_table_unless_labels_conflict(tmp_path):
    photos = ["yes/a.jpg", "no/b.jpg"]
    label_set = read_csv_text(tmp_path, "file,patient\na.jpg,P1", photos, from_directories=True)
    assert (len(label_set.labels), label_set.patients) == (2, {"yes/a.jpg": "P1"})
    with pytest.raises(WsmialError, match=r"folder yes/: yes/a\.jpg has the other label in row 2"):
        read_csv_text(tmp_path, "file,label\na.jpg,no", photos, from_directories=True)
