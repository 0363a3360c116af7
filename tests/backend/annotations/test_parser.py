"""Every submitted annotation is either parsed to its intended label or reported as unreadable."""

from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ls_backend.annotations.parser import parse_task
from ls_backend.annotations.results import build_prediction_result
from ls_backend.annotations.types import compute_consensus
from ls_backend.export.inputs import ExportInput
from ls_backend.export.rows import build_rows
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.parser import ConfigError
from ls_backend.label_config.schema import parse_schema
from tests.support.forms import (
    make_annotation,
    make_choice_item,
    make_choices,
    make_config,
    make_item,
    make_rectangle_item,
    make_rectangle_labels,
)
from tests.support.payloads import make_choice_result
from wsmial_core.boxes import Box
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.model import Prediction

BINARY_SCHEMA = parse_schema(build_default_config())
GRADED_SCHEMA = parse_schema(build_default_config("zh", grades=True))
BOX = Box(0.25, 0.25, 0.5, 0.75)
PREDICTION_WITH_BOX = Prediction(True, 0.9, (BOX,))
# (unmarked choice, marked choices from the mildest, unusable choice, in the built-in vocabulary)
SCALES = [
    ("Not tooth-marked", ("Tooth-marked",), "Unusable photo", True),
    ("无", ("轻", "中", "重"), "无法判读", True),
    ("none", ("light", "severe"), "ungradable", True),
    ("flat", ("wavy",), "dark", False),
    ("O", ("C", "B", "A"), "X", False),
]
KEYS = ["value", "choices", "from_name", "x", "y", "width", "height", "rectanglelabels", "rotation"]
json_values = st.recursive(
    st.none() | st.floats() | st.sampled_from(["label", "marks", "Tooth mark", "Tooth-marked"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
)


def parse_annotations(annotations_json, schema):
    return parse_task({"data": {}, "annotations": annotations_json}, schema).annotations


class ConfigCase(NamedTuple):
    xml: str
    mapping: ChoiceMapping
    is_unambiguous: bool
    question_name: str
    tag: str
    intended_labels: dict


@st.composite
def generate_config_case(draw):
    unmarked, marked, unusable, is_in_vocabulary = draw(st.sampled_from(SCALES))
    labels = {unmarked: Label(LabelKind.UNMARKED), unusable: Label(LabelKind.UNUSABLE)}
    labels |= {
        choice: Label(LabelKind.MARKED, choice if len(marked) > 1 else None) for choice in marked
    }
    choices = draw(st.permutations([*labels, *draw(st.sampled_from([[], ["unsure"]]))]))
    tag, name = draw(st.sampled_from(["Choices", "Taxonomy"])), draw(st.sampled_from(["齿痕", "q"]))
    other_controls = [
        make_rectangle_labels("r", "齿痕"),
        make_choices("cracks", "cracked", "whole"),
        make_choices("wet", "Y", "N"),
    ]
    controls = [make_choices(name, *choices, tag=tag)]
    controls += draw(st.sets(st.sampled_from(other_controls)).map(sorted))
    full_mapping = ChoiceMapping(marked, (unmarked,), (unusable,))
    partial_mappings = [ChoiceMapping(), ChoiceMapping(("齿痕",)), ChoiceMapping(marked[-1:])]
    mapping = draw(st.sampled_from([full_mapping, full_mapping, *partial_mappings]))
    is_unambiguous = mapping is full_mapping or (is_in_vocabulary and name == "齿痕")
    xml = make_config(*draw(st.permutations(controls)))
    return ConfigCase(xml, mapping, is_unambiguous, name, tag, labels)


@settings(max_examples=300)
@given(generate_config_case(), st.data())
def test_parse_task__label_is_intended_or_unreadable_and_never_the_prediction(case, data):
    try:
        schema = parse_schema(case.xml, case.mapping)
    except ConfigError as error:
        assert not case.is_unambiguous
        assert "--marked" in str(error)
        return
    assert schema.question.name == case.question_name
    prediction = Prediction(data.draw(st.booleans()), 0.5, (BOX,))
    choice = data.draw(st.sampled_from([*case.intended_labels, "unsure", "renamed", None]))
    prefill = build_prediction_result(prediction, None, schema)
    result = [item for item in prefill if item["from_name"] != case.question_name]
    if "wet" in case.xml:
        result.append(make_choice_item("wet", "Y"))
    if choice:
        value = {"choices": [choice]} if case.tag == "Choices" else {"taxonomy": [[choice]]}
        result.append(make_item(case.question_name, **value))
    skip = {"result": prefill, "was_cancelled": True}

    (annotation,) = parse_annotations([skip, {"result": result}], schema)
    export_input = ExportInput("a.jpg", 1, annotations=[annotation], prediction=prediction)
    (row,) = build_rows([export_input], schema, {})
    assert (row.source, annotation.drawn_boxes) == ("person", ())
    if annotation.kind is LabelKind.UNREADABLE:
        assert row.label is None
        assert annotation.unreadable_reason in row.note
        if choice in case.intended_labels:
            assert not case.is_unambiguous
            assert choice in [option.value for option in schema.question.unmapped]
    else:
        expected = case.intended_labels[choice]
        assert annotation.label == expected
        assert (row.label or "unusable", row.grade) == (expected.kind, expected.grade)


@given(json_values, json_values)
def test_parse_task__never_raises_on_malformed_results(result, coordinate):
    value = dict.fromkeys(["x", "y", "width", "height"], coordinate)
    rectangle = {"from_name": "marks", "value": value | {"rectanglelabels": ["Tooth mark"]}}
    annotations_json = [{"result": result}, {"result": [*make_choice_result(True), rectangle]}]
    annotations = parse_annotations(annotations_json, BINARY_SCHEMA)
    assert len(annotations) == 2
    assert annotations[-1].marked
    boxes = [box for annotation in annotations for box in annotation.drawn_boxes]
    assert all(box == box.clip_to_image() for box in boxes)


def test_parse_task__without_question_no_box_means_unmarked():
    schema = parse_schema(make_config(make_rectangle_labels("r", "dent")))
    result = build_prediction_result(PREDICTION_WITH_BOX, None, schema)
    annotations_json = [{"result": []}, {"result": result}, {"result": [], "was_cancelled": True}]
    annotations = parse_annotations(annotations_json, schema)
    assert [annotation.marked for annotation in annotations] == [False, True]


def test_parse_annotation__explains_contradictory_or_missing_choices():
    contradictory = make_annotation(GRADED_SCHEMA, make_choice_item("label", "无", "轻度"))
    assert contradictory.unreadable_reason == "The choices '无', '轻度' contradict each other."
    assert make_annotation(GRADED_SCHEMA).unreadable_reason == "No choice was made in 'label'."


def test_parse_annotation__two_grades_mean_marked_without_grade():
    annotation = make_annotation(GRADED_SCHEMA, make_choice_item("label", "轻度", "重度"))
    assert annotation.label == Label(LabelKind.MARKED)
    assert annotation.other_answers == {"label": "轻度; 重度"}


def test_parse_annotation__formats_other_answers_as_displayed():
    xml = make_config(
        make_choices("q", "Tooth-marked", "Not tooth-marked"),
        '<Choices name="coat" toName="i"><Choice value="Thin" alias="1"/></Choices>',
        make_choices("depth", "Light", "Severe", attributes='perRegion="true"'),
        '<Number name="n" toName="i"/>',
    )
    schema = parse_schema(xml)
    annotation = make_annotation(
        schema,
        make_choice_item("q", "Not tooth-marked"),
        make_choice_item("coat", "1"),
        *(make_rectangle_item("depth", choices=[choice]) for choice in ("Severe", "Light")),
        make_item("n", number=0),
        make_item("stars", rating=3),
        make_item("remark", text=["007", "again"]),
        completed_by={"id": 4},
    )
    assert (annotation.marked, annotation.annotator_id) == (False, 4)
    assert schema.other_questions == ["coat", "depth", "n"]
    expected = ["Thin", "Severe; Light", "0", "3", "007; again"]
    assert list(annotation.other_answers.values()) == expected


@pytest.mark.parametrize(
    ("fields", "expected_kind"),
    [
        ({"parent_prediction": 5}, LabelKind.COPIED),
        ({}, LabelKind.COPIED),
        ({"parent_prediction": 5, "updated_by": 1}, LabelKind.MARKED),
        ({"parent_prediction": 5, "lead_time": 2.5}, LabelKind.MARKED),
        ({"ground_truth": True}, LabelKind.MARKED),
        ({"import_id": 7}, LabelKind.MARKED),
    ],
)
def test_parse_annotation__copied_prediction_is_not_a_vote(fields, expected_kind):
    null_fields = dict.fromkeys(["updated_by", "lead_time", "import_id", "parent_prediction"])
    fields = {"completed_by": 1, "ground_truth": False} | null_fields | fields
    result = build_prediction_result(PREDICTION_WITH_BOX, None, BINARY_SCHEMA)
    annotation = make_annotation(BINARY_SCHEMA, *result, **fields)
    assert annotation.kind is expected_kind
    assert (compute_consensus([annotation]) is None) is (expected_kind is LabelKind.COPIED)


@pytest.mark.parametrize("fields", [{}, {"created_at": "4/1/2027 10:00", "updated_at": None}])
def test_parse_task__bookkeeping_fields_are_optional(fields):
    annotations_json = [{"result": make_choice_result(True), **fields}, {"was_cancelled": True}]
    task_json = {"data": {"image": "a.jpg"}, "annotations": annotations_json}
    task = parse_task(task_json, BINARY_SCHEMA)
    assert (task.file_name, task.skip_count, task.is_finished) == ("a.jpg", 1, False)
    (annotation,) = task.annotations
    assert (annotation.marked, annotation.opened_at, annotation.is_updated) == (True, 0, False)
