"""The label, boxes and notes of the export's rows."""

import pytest

from ls_backend.export.inputs import ExportInput
from ls_backend.export.rows import build_rows
from tests.support.export_rows import (
    ANNOTATOR_NAMES,
    GRADED_SCHEMA,
    LEFT_BOX,
    MARKED_PREDICTION,
    RIGHT_BOX,
    make_vote,
)
from wsmial_core.boxes import BoxSource, SourcedBox
from wsmial_core.model import Prediction

MODEL_FIELDS = {"prediction": Prediction(False, 0.2), "model_boxes": (LEFT_BOX, RIGHT_BOX)}


def build_row(*annotations, **fields):
    defaults = {"file": "a.jpg", "task_id": 1, "prediction": MARKED_PREDICTION}
    export_input = ExportInput(annotations=annotations, **defaults | fields)
    return build_rows([export_input], GRADED_SCHEMA, ANNOTATOR_NAMES)[0]


@pytest.mark.parametrize(
    ("annotations", "fields", "label", "source", "note"),
    [
        ([], {"skipped": True}, None, None, "Skipped"),
        ([make_vote(1, "unmarked")], {"skipped": True}, "unmarked", "person", "Also skipped"),
        (
            [make_vote(1, "unusable")],
            {"skipped": True, "problem": "Truncated."},
            None,
            "person",
            "Unusable",
        ),
        (
            [make_vote(1, "unreadable", unreadable_reason="Reason.")],
            {},
            None,
            "person",
            "An answer cannot be read. Reason.",
        ),
        (
            [make_vote(1, "marked"), make_vote(2, "unmarked")],
            {},
            None,
            "person",
            "Doctors disagree: marked, unmarked. It is a tie",
        ),
        (
            [make_vote(1, "marked", grade="轻度"), make_vote(2, "marked", grade="重度")],
            {},
            "marked",
            "person",
            "Doctors disagree: 轻度, 重度. It is a tie of grades",
        ),
        ([make_vote(1, "copied")], {}, "marked", "model", "Its annotation is a copy of a predic"),
        ([], {"problem": "No tongue found.", "prediction": Prediction()}, None, None, "No tongue"),
        (
            [],
            {"task_id": None, "import_problem": "It is empty.", "prediction": Prediction()},
            None,
            None,
            "The file could not be imported: It is empty.",
        ),
    ],
)
def test_build_rows__explains_irregular_row_in_note(annotations, fields, label, source, note):
    row = build_row(*annotations, **fields)
    assert (row.label, row.source) == (label, source)
    assert row.note.startswith(note)
    assert label or (row.grade, list(row.boxes)) == (None, [])


def test_build_rows__retains_only_drawn_boxes_of_unmarked_photo():
    row = build_row(make_vote(1, "unmarked", drawn=(RIGHT_BOX,), accepted=(LEFT_BOX,)))
    assert (row.label, row.boxes) == ("unmarked", [SourcedBox(RIGHT_BOX, BoxSource.PERSON)])
    assert "A box was drawn" in row.note


def test_build_rows__falls_back_to_model_boxes():
    left, right = (SourcedBox(box, BoxSource.MODEL) for box in (LEFT_BOX, RIGHT_BOX))
    assert build_row(make_vote(1, "marked"), **MODEL_FIELDS).boxes == [left, right]


def test_build_rows__prefers_annotator_boxes_to_model_boxes():
    votes = make_vote(1, "marked", drawn=(RIGHT_BOX,)), make_vote(2, "marked")
    assert build_row(*votes, **MODEL_FIELDS).boxes == [SourcedBox(RIGHT_BOX, BoxSource.PERSON)]
    row = build_row(make_vote(1, "marked", accepted=(LEFT_BOX,)), **MODEL_FIELDS)
    assert row.boxes == [SourcedBox(LEFT_BOX, BoxSource.ACCEPTED)]


def test_build_rows__notes_replaced_files_and_conflicting_patients():
    marked, unmarked = [make_vote(1, "marked")], [make_vote(1, "unmarked")]
    inputs = [
        ExportInput("a.jpg", 1, annotations=marked, replaced=True),
        ExportInput("a.jpg", 2, annotations=unmarked),
        ExportInput("b.jpg", 3, annotations=marked, patient="P1"),
        ExportInput("c.jpg", 4, annotations=unmarked, patient="P1"),
        ExportInput("d.jpg", 5, annotations=unmarked, patient="P2"),
        ExportInput("e.jpg", 6, prediction=MARKED_PREDICTION, patient="P2"),
    ]
    notes = [row.note for row in build_rows(inputs, GRADED_SCHEMA, ANNOTATOR_NAMES)]
    expected_words = ["earlier", "newer", "Conflicting", "Conflicting"]
    for note, expected_word in zip(notes[:4], expected_words, strict=True):
        assert expected_word in note
    assert notes[4:] == [None, None]
