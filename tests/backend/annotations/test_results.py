"""Construction of result items, and their round trip through the parser."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from ls_backend.annotations.parser import parse_result_boxes, parse_result_label
from ls_backend.annotations.results import build_imported_result, build_prediction_result
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.schema import parse_schema
from tests.support.forms import (
    make_annotation,
    make_choice_item,
    make_choices,
    make_config,
    make_rectangle_item,
    make_rectangle_labels,
    parse_label_text,
)
from wsmial_core.boxes import Box
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.model import Prediction

BINARY_SCHEMA = parse_schema(build_default_config())
GRADED_SCHEMA = parse_schema(build_default_config("zh", grades=True))
QUESTION = make_choices("q", "Tooth-marked", "Not tooth-marked")
BOX = Box(0.25, 0.25, 0.5, 0.75)
PREDICTION_WITH_BOX = Prediction(True, 0.9, (BOX,))
intervals = st.builds(
    lambda start, length: (start, min(start + length, 1)), st.floats(0, 0.9), st.floats(0.01, 1)
)
boxes = st.builds(lambda xs, ys: Box(xs[0], ys[0], xs[1], ys[1]), intervals, intervals)


def build_graded_result(schema, grade):
    return build_prediction_result(Prediction(True, grade=grade), None, schema)


def test_build_prediction_result__writes_alias_and_parser_also_accepts_value():
    options = '<Choice value="甲" alias="yes"/><Choice value="乙" alias="no"/>'
    schema = parse_schema(make_config(f'<Choices name="q" toName="i">{options}</Choices>'))
    (item,) = build_prediction_result(Prediction(True), None, schema)
    assert item["value"] == {"choices": ["yes"]}
    assert parse_result_label([make_choice_item("q", "乙")], schema) is False


@given(boxes)
def test_build_prediction_result__box_round_trips_and_edits_are_detected(box):
    result = build_prediction_result(Prediction(True, 0.9, (box,)), (640, 480), BINARY_SCHEMA)
    value, displayed_boxes = result[1]["value"], parse_result_boxes(result, BINARY_SCHEMA)
    assert value["x"] + value["width"] <= 100
    assert value["y"] + value["height"] <= 100
    annotation = make_annotation(BINARY_SCHEMA, *result)
    assert annotation.drawn_boxes == ()
    assert annotation.accepted_boxes[0].corners == approx(box.corners, abs=2e-4)
    assert annotation.compute_corrections(displayed_boxes).deleted == ()

    value["width"] -= 0.5
    assert len(make_annotation(BINARY_SCHEMA, *result).drawn_boxes) == 1
    annotation_without_box = make_annotation(BINARY_SCHEMA, result[0])
    assert len(annotation_without_box.compute_corrections(displayed_boxes).deleted) == 1


@given(boxes, boxes)
def test_crop_coordinates__round_trip(box, crop_box):
    actual = box.to_crop_coordinates(crop_box).to_image_coordinates(crop_box)
    assert actual.corners == approx(box.corners, abs=1e-9)


@pytest.mark.parametrize(
    ("attributes", "is_prefilled"),
    [('required="true"', False), ('required="true" whenLabelValue="Crack"', True), ("", True)],
)
def test_build_prediction_result__omits_boxes_that_would_block_submit(attributes, is_prefilled):
    depth = make_choices("depth", "Light", "Severe", attributes=f'perRegion="true" {attributes}')
    box_labels = make_rectangle_labels("r", "Tooth mark", "Crack")
    schema = parse_schema(make_config(QUESTION, box_labels, depth))
    result = build_prediction_result(PREDICTION_WITH_BOX, None, schema)
    assert bool(parse_result_boxes(result, schema)) is is_prefilled
    assert any("not pre-filled" in line for line in schema.describe_choices()) is not is_prefilled


@pytest.mark.parametrize(
    ("schema", "expected_by_grade"),
    [
        (
            GRADED_SCHEMA,
            {"重度": "重度", "severe": "重度", "moderate": "轻度", "?": "轻度", None: "轻度"},
        ),
        (
            parse_schema(make_config(make_choices("q", *"0123")), ChoiceMapping(("1", "2", "3"))),
            {"mild": "1", "中度": "2", "severe": "3", "2": "2"},
        ),
    ],
)
def test_build_prediction_result__selects_nearest_grade(schema, expected_by_grade):
    actual = {
        grade: parse_label_text(schema, *build_graded_result(schema, grade))
        for grade in expected_by_grade
    }
    assert actual == expected_by_grade


def test_build_prediction_result__writes_taxonomy_path():
    control = make_choices("t", ("有齿痕", "轻", "重"), "无齿痕", tag="Taxonomy")
    (item,) = build_graded_result(parse_schema(make_config(control)), grade="severe")
    assert (item["type"], item["value"]) == ("taxonomy", {"taxonomy": [["有齿痕", "重"]]})


@pytest.mark.parametrize(
    ("schema", "label", "expected_choices", "expected_label"),
    [
        (GRADED_SCHEMA, Label(LabelKind.MARKED, "severe"), ["重度"], "重度"),
        (GRADED_SCHEMA, Label(LabelKind.MARKED), [], "marked"),
        (GRADED_SCHEMA, Label(LabelKind.MARKED, "moderate"), [], "moderate"),
        (GRADED_SCHEMA, Label(LabelKind.UNUSABLE), ["照片不可用"], "unusable"),
        (BINARY_SCHEMA, Label(LabelKind.MARKED, "mild"), ["Tooth-marked"], "mild"),
        (parse_schema(make_config(QUESTION)), Label(LabelKind.UNUSABLE), [], "unusable"),
    ],
)
def test_build_imported_result__round_trips_and_selects_only_exact_choices(
    schema, label, expected_choices, expected_label
):
    (item,) = build_imported_result(label, schema)
    assert item["value"]["choices"] == expected_choices
    assert parse_label_text(schema, item) == expected_label
    assert make_annotation(schema, item).is_imported
    item["value"]["choices"] = [schema.question.unmarked[0].value]
    assert parse_label_text(schema, item) == "unmarked", "an edit overrides the imported label"


def test_parse_box_source__typed_coordinate_is_an_edit_despite_origin():
    prefill = build_prediction_result(PREDICTION_WITH_BOX, None, BINARY_SCHEMA)
    result = [item | {"origin": "prediction"} for item in prefill]
    assert [item["id"] for item in result] == ["wsmial", "wsmial30c5bbae"]
    assert make_annotation(BINARY_SCHEMA, *result).accepted_boxes == (BOX,)
    result[1]["value"]["x"] = 0
    assert make_annotation(BINARY_SCHEMA, *result).drawn_boxes == (Box(0, 0.25, 0.25, 0.75),)


def test_parse_regions__separate_rectangle_and_label_are_one_box():
    controls = '<Rectangle name="box" toName="i"/>', make_choices("r", "Tooth mark", tag="Labels")
    schema = parse_schema(make_config(QUESTION, *controls))
    annotation = make_annotation(
        schema,
        make_choice_item("q", "Tooth-marked"),
        make_rectangle_item("box"),
        make_rectangle_item("r", labels=["Tooth mark"]),
        make_rectangle_item("box", region_id="unlabeled"),
    )
    assert (len(annotation.drawn_boxes), annotation.box_ids) == (2, {"a", "unlabeled"})
    result = build_prediction_result(PREDICTION_WITH_BOX, (4, 3), schema)
    assert [item["type"] for item in result] == ["choices", "rectangle", "labels"]
    assert parse_result_boxes(result, schema) == {result[1]["id"]: BOX}


def test_parse_rectangle__rotates_in_pixel_space():
    geometry = {"x": 50, "y": 10, "width": 10, "height": 40, "rotation": 90}
    item = {"from_name": "marks", "value": geometry | {"rectanglelabels": ["Tooth mark"]}}
    item |= {"original_width": 200, "original_height": 100}
    (box,) = parse_result_boxes([item], BINARY_SCHEMA).values()
    assert box.corners == approx((0.3, 0.1, 0.5, 0.3))
