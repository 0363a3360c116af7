"""Construction and validation of the label schema."""

import re
import shlex

import pytest

from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.parser import ConfigError, Control, LabelConfig, Option
from ls_backend.label_config.schema import build_schema, parse_schema
from tests.support.forms import (
    make_annotation,
    make_choice_item,
    make_choices,
    make_config,
    make_rectangle_item,
    make_rectangle_labels,
    parse_label_text,
)


def parse_setup_command(command):
    arguments = shlex.split(command.partition("--project ID")[2])
    pairs = list(zip(arguments[::2], arguments[1::2], strict=True))
    names = ("--marked", "--unmarked", "--unusable")
    return ChoiceMapping(
        *(tuple(choice for option, choice in pairs if option == name) for name in names)
    )


@pytest.mark.parametrize(
    "xml",
    [
        make_config(make_choices("q", "A", "B")),
        make_config(make_choices("q", "A", "B"), make_rectangle_labels("r", "dent")),
        make_config(make_choices("blur", "Yes", "No"), make_choices("wet", "Yes", "No")),
        make_config(),
        '<!DOCTYPE v [<!ENTITY e "marked">]>'
        + make_config(make_choices("q", "x", "no")).replace("x", "&e;"),
        "<View>",
    ],
)
def test_parse_schema__rejects_ambiguous_configs_and_entities(xml):
    with pytest.raises(ConfigError):
        parse_schema(xml)


def test_parse_schema__rejects_choice_mapped_twice():
    with pytest.raises(ConfigError, match="'B' is stated twice"):
        parse_schema(make_config(make_choices("q", "A", "B")), ChoiceMapping(("B",), ("B",)))


def test_parse_schema__boxes_hold_label_beside_other_questions_only_with_no_box_mapping():
    xml = make_config(make_choices("blur", "Yes", "No"), make_rectangle_labels("r", "dent"))
    with pytest.raises(ConfigError, match="--unmarked 'no box'"):
        parse_schema(xml, ChoiceMapping(("dent",)))
    schema = parse_schema(xml, ChoiceMapping(("dent",), ("no box",)))
    assert parse_label_text(schema, make_choice_item("blur", "Yes")) == "unmarked"
    rectangle = make_rectangle_item("r", rectanglelabels=["dent"])
    assert parse_label_text(schema, make_choice_item("blur", "No"), rectangle) == "marked"


def test_parse_schema__choice_of_other_question_can_be_mapped_to_unusable():
    xml = make_config(
        make_choices("q", "有齿痕", "无齿痕"), make_choices("quality", "Sharp", "Blurred")
    )
    schema = parse_schema(xml, ChoiceMapping(unusable=("Blurred",)))
    labels = [
        parse_label_text(
            schema, make_choice_item("q", "有齿痕"), make_choice_item("quality", choice)
        )
        for choice in ("Blurred", "Sharp")
    ]
    assert labels == ["unusable", "marked"]
    assert any("'Blurred' in 'quality'" in line for line in schema.describe_choices())


def test_build_schema__from_controls_without_xml():
    control = Control("q", "choices", "i", (Option("Severe"), Option("None"), Option("Mild")))
    schema = build_schema(LabelConfig(images={"i": "$photo"}, controls=(control,)))
    assert (schema.data_key, schema.grades) == ("photo", ("Mild", "Severe"))
    assert parse_label_text(schema, make_choice_item("q", "None")) == "unmarked"


def test_validate_choices__each_suggested_command_maps_only_the_unmapped_choice():
    xml = make_config(make_choices("tooth", "O", "I", "II", "can't tell"))
    schema = parse_schema(xml, ChoiceMapping(("I", "II"), ("O", "old word")))
    assert "  can't tell: not understood" in schema.describe_choices()
    with pytest.raises(ConfigError, match="can't tell") as error:
        schema.validate_choices()
    suggestions = re.findall(r"^  (\w+): (.*)", str(error.value), re.MULTILINE)
    assert len(suggestions) == 3
    for kind, command in suggestions:
        fixed_schema = parse_schema(xml, parse_setup_command(command))
        fixed_schema.validate_choices()
        assert make_annotation(fixed_schema, make_choice_item("tooth", "can't tell")).kind == kind
        labels = [
            parse_label_text(fixed_schema, make_choice_item("tooth", choice))
            for choice in ("O", "old word", "I", "II")
        ]
        assert labels == ["unmarked", "unmarked", "I", "II"]


def test_build_task_data__includes_every_required_key():
    object_tags = (
        '<Text name="a" value="$patient"/><Text name="b" value="Age: $age"/>'
        '<Image name="c" value="$views.under"/><Text name="d" value="$file"/>'
    )
    schema = parse_schema(make_config(object_tags, make_choices("q", "Yes", "No")))
    assert schema.other_data_keys == ("patient", "age", "views.under", "file")
    assert schema.build_task_data("/a.jpg", fields={"file": "a.jpg", "patient": "007"}) == {
        "photo": "/a.jpg",
        "file": "a.jpg",
        "patient": "007",
        "age": "",
        "views": {"under": ""},
    }
