"""The default label configs, and the upgrade and translation of a project's default texts."""

import hashlib
import json
import re
import runpy
import subprocess
import sys

import pytest

from ls_backend.label_config.defaults import (
    build_default_config,
    build_instructions,
    build_project_texts,
    compute_text_updates,
)
from ls_backend.label_config.schema import parse_schema
from ls_backend.studio.records import SCORE_NOTE, Project
from tests.support.forms import make_choice_item, parse_label_text
from tests.support.releases import FIRST_RELEASE, SECOND_RELEASE, THIRD_RELEASE, extract_release

MARKER = "[wsmial 0a1b2c3d]"
# This runs in the third release, and so uses its names.
PRINT_INSTRUCTIONS_SCRIPT = """
import json
from ls_backend.studio.instructions import instructions
from ls_backend.studio.shipped import shipped_config
print(json.dumps([
    (language, xml, instructions(xml, language))
    for language in ("en", "zh")
    for xml in ("<View/>", shipped_config(language), shipped_config(language, True))
]))
"""


def make_project(xml, **texts):
    """Build a project whose texts default to those that earlier releases wrote."""
    legacy_texts = {
        "title": "Tooth marks: ward",
        "description": f"{SCORE_NOTE} {MARKER}",
        "expert_instruction": SCORE_NOTE,
    }
    return Project.model_construct(label_config=xml, **legacy_texts | texts)


def apply_updates(project, *languages):
    for language in languages:
        project = project.model_copy(update=compute_text_updates(project, language))
    return project


def get_labels_by_stored_value(project):
    schema = parse_schema(project.label_config)
    labels = {
        option.stored_value: (label.kind, option.severity)
        for option, label in schema.question.option_labels
    }
    return {**labels, schema.box_control.label.stored_value: "box"}


@pytest.fixture(scope="module")
def legacy_configs(tmp_path_factory):
    """The default configs of the first two releases, as (language, grades, XML)."""
    first_release, second_release = (
        extract_release(tmp_path_factory.mktemp(commit), commit)
        for commit in (FIRST_RELEASE, SECOND_RELEASE)
    )
    paths = {"en": "label_config.xml", "zh": "ls_backend/label_config.zh.xml"}
    configs = [
        (language, False, (first_release / path).read_text("utf-8"))
        for language, path in paths.items()
    ]
    build_config = runpy.run_path(second_release / "ls_backend/studio/shipped.py")["shipped_config"]
    return configs + [
        (language, grades, build_config(language, grades))
        for language in paths
        for grades in (False, True)
    ]


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("grades", [False, True])
def test_build_default_config__has_hotkeys_and_is_fully_translated(language, grades):
    xml = build_default_config(language, grades)
    schema = parse_schema(xml)
    labels_by_hotkey = {
        hotkey: parse_label_text(schema, make_choice_item("label", choice))
        for choice, hotkey in re.findall(r'<Choice value="(.*)" hotkey="(\d)"', xml)
    }
    mild, severe = {"en": ("Mild", "Severe"), "zh": ("轻度", "重度")}[language]
    graded_labels = {"0": "unmarked", "1": mild, "2": severe}
    expected = graded_labels if grades else {"1": "marked", "2": "unmarked"}
    assert labels_by_hotkey == expected | {"4": "unusable"}
    assert schema.box_control.label.value in re.search(r'<Label .*hotkey="3"', xml)[0]
    assert re.findall(r"\d", re.search(r"<Text .*", xml)[0]) == list(labels_by_hotkey)
    texts = re.findall(r'value="([^$"]+)"', xml)
    assert all(text.isascii() is (language == "en") for text in texts)


@pytest.mark.parametrize(
    ("language", "grades", "expected_digest"),
    [
        ("en", False, "c5498bb6905d"),
        ("en", True, "ad7d6871887f"),
        ("zh", False, "93a31683a31a"),
        ("zh", True, "8ecb81b5e1e3"),
    ],
)
def test_default_texts__match_released_texts(language, grades, expected_digest):
    """Existing projects are recognized by these texts, so a change to them needs a migration."""
    xml = build_default_config(language, grades)
    texts = [xml, *build_project_texts("ward", MARKER, xml, language).values()]
    texts.append(build_instructions("<View/>", language))
    assert hashlib.sha256("".join(texts).encode()).hexdigest()[:12] == expected_digest


def test_compute_text_updates__upgrades_legacy_project_in_its_language(legacy_configs):
    for language, grades, xml in legacy_configs:
        upgraded = apply_updates(make_project(xml), None)
        current_xml = build_default_config(language, grades)
        current_texts = build_project_texts("ward", MARKER, current_xml, language)
        assert upgraded == make_project(current_xml, **current_texts)
        assert compute_text_updates(upgraded) == compute_text_updates(upgraded, language) == {}


def test_compute_text_updates__language_switch_preserves_stored_values_and_is_reversible(
    legacy_configs,
):
    for language, grades, xml in legacy_configs:
        project, new_language = make_project(xml), {"en": "zh", "zh": "en"}[language]
        switched = apply_updates(project, new_language)
        switched_labels = get_labels_by_stored_value(switched)
        assert get_labels_by_stored_value(project).items() <= switched_labels.items()
        expected_grades = parse_schema(build_default_config(new_language, grades)).grades
        assert parse_schema(switched.label_config).grades == expected_grades
        assert (switched.title, "怎样作答" in switched.expert_instruction) == {
            "en": ("Tooth marks: ward", False),
            "zh": ("齿痕舌标注：ward", True),
        }[new_language]
        assert compute_text_updates(switched) == compute_text_updates(switched, new_language) == {}
        assert get_labels_by_stored_value(apply_updates(switched, language)) == switched_labels
        assert apply_updates(project, None, new_language, language) == apply_updates(project, None)


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [("Boxes are optional.", "Box every mark."), ('hotkey="1"', 'alias="1" hotkey="1"')],
)
def test_compute_text_updates__preserves_edited_config_and_omits_hotkeys(old_text, new_text):
    project = make_project(build_default_config().replace(old_text, new_text))
    updates = compute_text_updates(project, language="zh")
    assert "label_config" not in updates
    assert "按答案旁显示的快捷键" in updates["expert_instruction"]
    assert "按 3" not in updates["expert_instruction"]


def test_compute_text_updates__replaces_only_unedited_instructions_of_the_third_release(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_INSTRUCTIONS_SCRIPT],
        cwd=extract_release(tmp_path, THIRD_RELEASE),
    )
    cases = json.loads(output)
    assert len(cases) == 6
    for language, xml, instructions in cases:
        project = make_project(xml, description="Custom", expert_instruction=instructions)
        expected = build_instructions(xml, language)
        assert compute_text_updates(project) == {"expert_instruction": expected}
        assert compute_text_updates(apply_updates(project, None)) == {}
        assert apply_updates(project, "zh").expert_instruction == build_instructions(xml, "zh")
        edited = project.model_copy(update={"expert_instruction": f"{instructions} Ask Dr Li."})
        assert compute_text_updates(edited) == {}


def test_compute_text_updates__preserves_user_texts():
    xml = build_default_config()
    default_instructions = build_project_texts("ward", MARKER, xml, "en")["expert_instruction"]
    for instructions in (f"{default_instructions} Ask Dr Li.", f"{SCORE_NOTE} Ask Dr Li.", ""):
        project = make_project(
            xml, title="Ward 2", description="Custom", expert_instruction=instructions
        )
        assert set(compute_text_updates(project, language="zh")) == {"label_config"}
