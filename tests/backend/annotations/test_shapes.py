"""Shapes other than rectangles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ls_backend.annotations.shapes import parse_bounds
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.parser import ConfigError
from ls_backend.label_config.schema import parse_schema
from tests.support.forms import (
    make_annotation,
    make_choice_item,
    make_choices,
    make_config,
    make_item,
    make_rectangle_labels,
    parse_label_text,
)

BOXES = make_rectangle_labels("boxes", "Tooth mark")
POLYGON = {"points": [[10, 48], [18, 50], [16, 63]]}
ELLIPSE = {"x": 14, "y": 55, "radiusX": 4, "radiusY": 7, "rotation": 0}
VECTOR = {"vertices": [{"x": 10, "y": 48}, {"x": 18, "y": 63}]}


@pytest.mark.parametrize(
    ("tag", "geometry", "expected_corners"),
    [
        ("EllipseLabels", ELLIPSE, [(0.1, 0.48, 0.18, 0.62)]),
        ("PolygonLabels", POLYGON, [(0.1, 0.48, 0.18, 0.63)]),
        ("VectorLabels", VECTOR, [(0.1, 0.48, 0.18, 0.63)]),
        ("KeyPointLabels", {"x": 10, "y": 48, "width": 0.5}, []),
        ("BrushLabels", {"format": "rle", "rle": [0, 1]}, []),
        ("BitmaskLabels", {"imageDataURL": "data:,"}, []),
    ],
)
def test_parse_annotation__any_shape_with_a_mark_label_is_a_mark(tag, geometry, expected_corners):
    schema = parse_schema(make_config(BOXES, make_choices("s", "Tooth mark", "Crack", tag=tag)))
    mark, crack = (
        make_item("s", **geometry, **{tag.lower(): [label]}) for label in ("Tooth mark", "Crack")
    )
    annotation = make_annotation(schema, mark)
    assert annotation.marked
    assert [box.corners for box in annotation.drawn_boxes] == list(
        map(pytest.approx, expected_corners)
    )
    assert parse_label_text(schema, crack) == "unmarked"


@pytest.mark.parametrize(
    ("control_name", "label", "marked_choices", "expected"),
    [
        ("s", "dent", (), "marked"),
        ("s", "齿痕", (), "marked"),
        ("s", "Mild", (), "unmarked"),
        ("teeth", "Mild", (), "marked"),
        ("s", "scallop", ("dent", "scallop"), "marked"),
    ],
)
def test_parse_annotation__classifies_the_label_of_another_shape(
    control_name, label, marked_choices, expected
):
    polygons = make_choices(control_name, label, tag="PolygonLabels")
    xml = make_config(make_rectangle_labels("r", "dent", "Tooth mark"), polygons)
    schema = parse_schema(xml, ChoiceMapping(marked_choices or ("dent",)))
    item = make_item(control_name, **POLYGON, polygonlabels=[label])
    assert parse_label_text(schema, item) == expected


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (BOXES, "unreadable"),
        ('<Rectangle name="r" toName="i"/>' + make_choices("l", "齿痕", tag="Labels"), "marked"),
    ],
)
def test_parse_annotation__unlabeled_shape_is_never_unmarked(controls, expected):
    schema = parse_schema(make_config(controls, '<Polygon name="p" toName="i"/>'))
    assert parse_label_text(schema, make_item("p", **POLYGON)) == expected


def test_parse_annotation__choice_about_a_polygon_is_not_the_answer():
    schema = parse_schema(make_config(make_choices("q", "Tooth-marked", "Not tooth-marked")))
    region_choice = make_item("q", **POLYGON, choices=["Tooth-marked"])
    items = make_choice_item("q", "Not tooth-marked"), region_choice
    assert parse_label_text(schema, *items) == "unmarked"


def test_parse_schema__only_rectangle_is_no_mark_if_another_shape_is():
    polygons = make_choices("s", "Tooth mark", tag="PolygonLabels")
    with pytest.raises(ConfigError):
        parse_schema(make_config(make_rectangle_labels("r", "Tongue"), polygons))


def test_parse_bounds__rotates_an_ellipse_about_its_center_in_pixel_space():
    value = {"x": 50, "y": 50, "radiusX": 10, "radiusY": 10, "rotation": 90}
    box = parse_bounds({"value": value, "original_width": 200, "original_height": 100})
    assert box.corners == pytest.approx((0.45, 0.3, 0.55, 0.7))


@given(
    st.sampled_from([POLYGON, ELLIPSE, VECTOR]),
    st.recursive(st.none() | st.floats() | st.just("x"), st.lists, max_leaves=6),
)
def test_parse_bounds__never_raises_on_malformed_geometry(geometry, coordinate):
    box = parse_bounds({"value": dict.fromkeys(geometry, coordinate)})
    assert box is None or box == box.clip_to_image()
