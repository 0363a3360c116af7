"""The export's CSV file, workbook and COCO file."""

import csv
import io
import json

import pytest
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from ls_backend.export.inputs import ExportInput
from ls_backend.export.rows import build_rows
from ls_backend.export.tables import serialize_tables
from tests.support.export_rows import (
    ANNOTATOR_NAMES,
    GRADED_SCHEMA,
    LEFT_BOX,
    MARKED_PREDICTION,
    RIGHT_BOX,
    make_vote,
)
from wsmial_core.model import Prediction


def export_and_parse(*inputs):
    """Return the CSV rows, the worksheet and the COCO document."""
    rows = build_rows(inputs, GRADED_SCHEMA, ANNOTATOR_NAMES)
    files = serialize_tables(rows, GRADED_SCHEMA, ANNOTATOR_NAMES)
    csv_file = io.StringIO(files["labels.csv"].decode("utf-8-sig"), newline="")
    sheet = load_workbook(io.BytesIO(files["labels.xlsx"])).worksheets[0]
    return list(csv.reader(csv_file)), sheet, json.loads(files["coco.json"])


def test_serialize_tables__formats_agree():
    votes = [
        make_vote(
            1,
            "marked",
            grade="轻度",
            other_answers={"grade": "thin", "=removed": "3"},
            drawn=(RIGHT_BOX,),
        ),
        make_vote(2, "marked", grade="轻度", other_answers={"grade": "thick", "=removed": "3"}),
    ]
    table, sheet, coco = export_and_parse(
        ExportInput("a.jpg", 1, (8, 4), votes, prediction=Prediction(False, 0.25)),
        ExportInput("舌.jpg", 2, (8, 4), patient="007", prediction=MARKED_PREDICTION),
    )
    fixed_header = "file,label,probability,source,boxes,task,note,grade,patient,model_label"
    variable_header = "grade (2),'=removed,doctor: Li,doctor: li (2)"
    assert ",".join(table[0]) == f"{fixed_header},{variable_header},photo_key"
    assert table[1][:4] == ["a.jpg", "marked", "0.2500", "person"]
    assert table[1][7:] == ["轻度", "", "unmarked", "Li: thin | li: thick", "3", "轻度", "轻度", ""]
    boxes = '[{"x": 0.0, "y": 50.0, "width": 25.0, "height": 25.0, "source": "model"}]'
    expected_cells = ["舌.jpg", "marked", "0.9100", "model", boxes, "2", "", "重度", "007", "重度"]
    assert table[2][:10] == expected_cells
    expected_cells[2], expected_cells[5], expected_cells[6] = 0.91, 2, None
    assert [cell.value for cell in sheet[3]][:10] == expected_cells
    assert (sheet["L1"].value, sheet["L1"].data_type) == ("=removed", "s")
    assert [(image["label"], image["grade"], image["source"]) for image in coco["images"]] == [
        ("marked", "轻度", "person"),
        ("marked", "重度", "model"),
    ]
    assert [box["bbox"] for box in coco["annotations"]] == [[6, 2, 2, 1], [0, 2, 2, 1]]


def test_serialize_tables__key_column_keeps_its_name_beside_a_question_of_that_name():
    vote = make_vote(1, "marked", other_answers={"photo_key": "x"})
    table, _, coco = export_and_parse(ExportInput("a.jpg", 1, (8, 4), [vote], photo_key="0a"))
    row = dict(zip(*table, strict=True))
    assert (row["photo_key (2)"], row["photo_key"]) == ("x", "0a")
    assert coco["images"][0]["photo_key"] == "0a"


def test_serialize_tables__attributes_accepted_box_to_model():
    vote = make_vote(1, "marked", drawn=(RIGHT_BOX,), accepted=(LEFT_BOX,))
    table, _, coco = export_and_parse(ExportInput("a.jpg", 1, (8, 4), [vote]))
    for boxes in (json.loads(table[1][4]), coco["annotations"]):
        assert [box["source"] for box in boxes] == ["person", "model"]


@pytest.mark.parametrize(
    ("text", "csv_prefix"),
    [
        *((text, "'") for text in ("=1+1", " @A1", "++", "-1+A1", "\x01=A1")),
        *((text, "") for text in ("007", "-1.5", "1e5", "#N/A", "3/4", "a\x00\x0b\r\n\uffff")),
        ("_x0041_", ""),
    ],
)
def test_serialize_tables__preserves_user_text(text, csv_prefix):
    vote = make_vote(1, "marked", other_answers={"grade": text})
    table, sheet, _ = export_and_parse(ExportInput(text, annotations=[vote]))
    assert table[1][0] == table[1][10] == csv_prefix + text
    for cell in (sheet["A2"], sheet["K2"]):
        assert (unescape(cell.value), cell.data_type) == (text, "s")


def test_serialize_tables__replaces_surrogates_and_truncates_long_workbook_cell():
    table, sheet, _ = export_and_parse(ExportInput("\udcff.jpg", patient="👅" * 20_000))
    assert (table[1][0], sheet["A2"].value, len(table[1][8])) == ("?.jpg", "?.jpg", 20_000)
    assert len(sheet["I2"].value.encode("utf-16-le")) <= 2 * 32_767
    assert sheet["I2"].value.endswith("labels.csv has it all]")
