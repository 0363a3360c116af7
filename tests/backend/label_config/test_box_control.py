"""Selection of the box labels that mean a tooth mark."""

from ls_backend.label_config.schema import parse_schema
from tests.support.forms import (
    make_choices,
    make_config,
    make_rectangle_item,
    make_rectangle_labels,
    parse_label_text,
)


def test_find_box_control__every_grade_is_a_mark_and_other_labels_are_not():
    schema = parse_schema(make_config(make_rectangle_labels("r", "Mild", "Crack", "Severe")))
    labels = [
        parse_label_text(schema, make_rectangle_item("r", rectanglelabels=[box_label]))
        for box_label in ("Mild", "Severe", "Crack", "?")
    ]
    assert labels == ["marked", "marked", "unmarked", "unreadable"]


def test_find_box_control__ignores_unrelated_separate_label():
    controls = '<Rectangle name="b" toName="i"/>', make_choices("l", "Tongue", tag="Labels")
    assert parse_schema(make_config(make_choices("q", "Yes", "No"), *controls)).box_control is None
