"""The explicit choice mapping, and the history of renamed choices."""

import pytest

from ls_backend.label_config.mapping import ChoiceHistory, ChoiceMapping
from ls_backend.label_config.schema import parse_schema
from tests.support.forms import (
    make_choice_item,
    make_choices,
    make_config,
    make_rectangle_item,
    make_rectangle_labels,
    parse_label_text,
)

GRADED_CONFIG = make_config(
    make_choices("grade", "重度", "无", "无法判读", "轻度"),
    make_choices("cracks", "有裂纹", "无裂纹"),
    make_rectangle_labels("marks", "齿痕"),
)


@pytest.mark.parametrize(
    ("extra_params", "expected"),
    [
        ('{"marked": "B", "unmarked": 0, "other": 1}', ChoiceMapping(("B",), ("0",))),
        ({"marked": "B"}, ChoiceMapping(("B",))),
        *((invalid, ChoiceMapping()) for invalid in (None, "", "{oops", "[1]")),
    ],
)
def test_from_extra_params__accepts_scalars_and_ignores_invalid_json(extra_params, expected):
    assert ChoiceMapping.from_extra_params(extra_params) == expected


def test_to_json__round_trips():
    mapping = ChoiceMapping(("轻", "重"), ("A", "C"), ("糊",))
    assert ChoiceMapping.from_extra_params(mapping.to_json()) == mapping


def test_merge__replaces_given_field_and_removes_its_choices_from_others():
    mapping = ChoiceMapping(("轻", "重"), ("A", "C"), ("糊",))
    expected = ChoiceMapping(("轻", "重"), ("A",), ("C",))
    assert mapping.merge(ChoiceMapping(unusable=("C",))) == expected


@pytest.mark.parametrize(
    ("control_name", "choice", "expected_without_history", "expected_with_history"),
    [
        ("grade", "Tooth-marked", "marked", "marked"),
        ("grade", "severe", "重度", "重度"),
        ("grade", "moderate", "moderate", "moderate"),
        ("grade", "II", "unreadable", "II"),
        ("grade", "Yes", "marked", "unmarked"),
        ("grade", "1", "unreadable", "unreadable"),
        ("removed", "Not tooth-marked", "unmarked", "unmarked"),
        ("removed", "No", "unreadable", "marked"),
        ("removed", "severe", "unreadable", "unreadable"),
        ("cracks", "有裂纹", "unreadable", "unreadable"),
    ],
)
def test_choice_history__renamed_choice_is_parsed_only_if_unambiguous(
    control_name, choice, expected_without_history, expected_with_history
):
    history = None
    for control, mapping in [
        (make_choices("grade", "Yes", "I", "II"), ChoiceMapping(("I", "II"), ("Yes",))),
        (make_choices("removed", "Yes", "No"), ChoiceMapping(("No",))),
        (make_choices("cracks", "有裂纹", "无裂纹"), ChoiceMapping(("有裂纹",))),
    ]:
        serialized = parse_schema(make_config(control), mapping, history).history.model_dump_json()
        history = ChoiceHistory.model_validate_json(serialized)
    schema = parse_schema(GRADED_CONFIG, history=history)
    item = make_choice_item(control_name, choice)
    assert parse_label_text(parse_schema(GRADED_CONFIG), item) == expected_without_history
    assert parse_label_text(schema, item) == expected_with_history
    assert parse_schema(GRADED_CONFIG, history=schema.history) == schema


def test_choice_mapping__applies_to_renamed_choice():
    schema = parse_schema(GRADED_CONFIG, ChoiceMapping(unmarked=("A",)))
    assert parse_label_text(schema, make_choice_item("grade", "A")) == "unmarked"


def test_choice_history__records_renamed_box_label():
    history = parse_schema(make_config(make_rectangle_labels("r", "dent"))).history
    new_config = make_config(make_rectangle_labels("r", "凹"))
    item = make_rectangle_item("r", rectanglelabels=["dent"])
    assert parse_label_text(parse_schema(new_config), item) == "unreadable"
    assert parse_label_text(parse_schema(new_config, history=history), item) == "marked"
