"""Selection of the question, and classification of its choices."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ls_backend.annotations.parser import parse_result_label
from ls_backend.annotations.results import build_prediction_result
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
from wsmial_core.model import Prediction

SCALE = ("none", "mild", "severe")
TEETH_HEADER = '<Header value="齿痕"/>'


@given(
    name=st.text(st.characters(categories=["L", "N"]), min_size=1, max_size=8),
    words=st.sampled_from([("齿痕舌", "非齿痕舌"), ("有齿痕", "无齿痕"), ("MARKED", "normal")]),
    order=st.permutations(range(3)),
    is_reversed=st.booleans(),
    marked=st.booleans(),
)
def test_find_question__among_other_controls(name, words, order, is_reversed, marked):
    controls = [
        make_choices(name, *(reversed(words) if is_reversed else words)),
        make_choices("blur?", "Yes", "No"),
        make_rectangle_labels("r", "dent"),
    ]
    schema = parse_schema(make_config(*(controls[index] for index in order)))
    assert (schema.question.name, schema.question.marked[0].value) == (name, words[0])
    assert (schema.data_key, schema.box_control.label.value) == ("photo", "dent")
    result = build_prediction_result(Prediction(marked), None, schema)
    assert parse_result_label(result, schema) is marked


@pytest.mark.parametrize(
    ("controls", "marked_choices"),
    [
        ([make_choices("tooth_grade", *SCALE), make_choices("q", "有齿痕", "无齿痕")], ()),
        ([make_choices("q2", *SCALE), TEETH_HEADER, make_choices("q", *SCALE)], ()),
        ([make_choices("b", *SCALE), TEETH_HEADER, make_choices("q", *SCALE)], ("mild",)),
        ([make_choices("q", "Yes", "No"), make_choices("b", "Yes", "No")], ("Yes",)),
    ],
)
def test_find_question__among_controls_with_similar_choices(controls, marked_choices):
    schema = parse_schema(make_config(*controls), ChoiceMapping(marked_choices))
    assert schema.question.name == "q"


@pytest.mark.parametrize(
    ("controls", "mapping"),
    [
        ([make_choices("q", "A", "B")], ChoiceMapping(("齿痕",))),
        ([make_choices("blur", "Yes", "No")], ChoiceMapping(("齿痕",))),
        ([make_choices("q", "A", "B", tag="Taxonomy")], ChoiceMapping()),
        (['<Rating name="tooth_marks" toName="i"/>'], ChoiceMapping()),
        ([make_choices("cracks", *SCALE)], ChoiceMapping()),
        ([make_choices("q1", *SCALE), make_choices("q2", *SCALE)], ChoiceMapping()),
        ([make_choices("a", *SCALE), make_choices("b", *SCALE)], ChoiceMapping(("mild", "severe"))),
        ([make_choices("tooth", "mild", "severe")], ChoiceMapping(("severe",))),
        (
            [make_choices("q", "A", "B", "C"), make_choices("tooth", "Yes", "No")],
            ChoiceMapping(("A",)),
        ),
        ([make_choices("grade", "A", "B")], ChoiceMapping(("齿痕",), ("no box",))),
        (
            [
                '<Header value="Tooth marks"/>',
                make_choices("blur", "Y", "N"),
                make_choices("q", "A"),
            ],
            ChoiceMapping(),
        ),
    ],
)
def test_find_question__ambiguous_config_raises_instead_of_using_boxes(controls, mapping):
    with pytest.raises(ConfigError, match="--marked"):
        parse_schema(make_config(*controls, make_rectangle_labels("r", "齿痕")), mapping)


@pytest.mark.parametrize(
    "mapping",
    [
        ChoiceMapping(),
        ChoiceMapping(("齿痕",)),
        ChoiceMapping(("齿痕",), ("no box",)),
        ChoiceMapping(("重度",), ("无",)),
    ],
)
def test_classify_choices__partial_mapping_retains_all_grades(mapping):
    config = make_config(
        make_choices("grade", "重度", "无", "无法判读", "轻度"),
        make_choices("cracks", "有裂纹", "无裂纹"),
        make_rectangle_labels("marks", "齿痕"),
    )
    schema = parse_schema(config, mapping)
    schema.validate_choices()
    assert schema.grades == ("轻度", "重度")
    labels = [
        parse_label_text(schema, make_choice_item("grade", choice))
        for choice in ("无", "轻度", "重度", "无法判读")
    ]
    assert labels == ["unmarked", "轻度", "重度", "unusable"]
    annotation = make_annotation(
        schema, make_choice_item("cracks", "有裂纹"), make_choice_item("grade", "轻度")
    )
    assert (annotation.marked, annotation.other_answers) == (True, {"cracks": "有裂纹"})
    assert schema.describe_choices()[1:3] == [
        "  轻度: marked, grade 1 of 2",
        "  重度: marked, grade 2 of 2",
    ]


@pytest.mark.parametrize(
    ("choices", "mapping", "expected"),
    [
        (("A", "B"), ChoiceMapping(("B",)), "unmarked marked"),
        (("Tooth-marked", "Smooth"), ChoiceMapping(), "marked unmarked"),
        (("Yes", "No"), ChoiceMapping(("No",)), "unmarked marked"),
        (("Yes", "No", "Unsure"), ChoiceMapping(), "marked unmarked unreadable"),
        (("Yes", "No", "Unsure"), ChoiceMapping(unusable=("Unsure",)), "marked unmarked unusable"),
        (("有齿痕", "无齿痕", "Tooth-marked"), ChoiceMapping(), "marked unmarked marked"),
        (("有齿痕", "无齿痕", "重", "轻"), ChoiceMapping(), "marked unmarked 重 轻"),
        (("0", "1", "2"), ChoiceMapping(), "unmarked marked unreadable"),
        (("0", "1", "2", "3"), ChoiceMapping(("2", "3")), "unmarked unreadable 2 3"),
        (("I", "II", "O"), ChoiceMapping(("I", "II"), ("O",)), "I II unmarked"),
    ],
)
def test_classify_choices__mapping_takes_precedence_over_vocabulary(choices, mapping, expected):
    schema = parse_schema(make_config(make_choices("q", *choices)), mapping)
    labels = [parse_label_text(schema, make_choice_item("q", choice)) for choice in choices]
    assert labels == expected.split()


def test_classify_choices__taxonomy_with_grades_below_marked_choice():
    tree = ("Tooth-marked", "Severe", "Mild"), ("Not tooth-marked", "Smooth")
    schema = parse_schema(make_config(make_choices("t", *tree, tag="Taxonomy")))
    paths = ["Tooth-marked", "Mild"], ["Tooth-marked"], ["Not tooth-marked", "Smooth"]
    annotations = [make_annotation(schema, make_item("t", taxonomy=[path])) for path in paths]
    actual = [
        (annotation.marked, annotation.grade, annotation.other_answers)
        for annotation in annotations
    ]
    assert actual == [
        (True, "Mild", {}),
        (True, None, {}),
        (False, None, {"t": "Not tooth-marked / Smooth"}),
    ]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([["Cracks", "severe"], ["Tooth marks", "none"]], "unmarked"),
        ([["Cracks", "severe"], ["Tooth marks", "mild"]], "mild"),
        ([["Cracks", "severe"]], "unreadable"),
        ([["Tooth marks"]], "unreadable"),
    ],
)
def test_find_question__taxonomy_branch(paths, expected):
    control = make_choices("t", ("Cracks", *SCALE), ("Tooth marks", *SCALE), tag="Taxonomy")
    schema = parse_schema(make_config(control))
    assert parse_label_text(schema, make_item("t", taxonomy=paths)) == expected
