"""The translation catalogs cover the source code exactly."""

import ast
import re
import tomllib
from functools import cache
from pathlib import Path
from string import Formatter

import pytest
from babel.messages.extract import extract_from_dir
from babel.messages.pofile import read_po

from ls_backend.i18n import LANGUAGES

ROOT = Path(__file__).parents[2]
PACKAGE_DIRECTORIES = ROOT / "ls_backend", ROOT / "wsmial_core"
TRANSLATED_LANGUAGES = [code for code in LANGUAGES if code != "en"]
# Only `train`, `predict` and `simulate` print the text in these scopes, and always in English.
ENGLISH_ONLY_SCOPES = re.compile(
    r"cli/(models|simulate)|datasets/(box|yolo_manifest)|evaluation/(simulation|learning_curve)"
    r"|library|wsmial_core/dataset\.py|loader\.py:extract_tongue_features"
)
OUTPUT_FUNCTIONS = {"print_result", "print_notice", "notify", "warn", "msg"}
PROGRAMMING_ERRORS = {"ValueError", "RuntimeError", "TypeError", "OSError"}


@cache
def list_calls():
    """Return ("path:definition", function name, first argument) for each call in the source."""
    return [
        (
            f"{path.relative_to(ROOT).as_posix()}:{getattr(statement, 'name', '')}",
            node.func.id,
            node.args[0],
        )
        for directory in PACKAGE_DIRECTORIES
        for path in directory.rglob("*.py")
        for statement in ast.parse(path.read_text(encoding="utf-8")).body
        for node in ast.walk(statement)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.args
    ]


def load_entries(code):
    with (ROOT / f"ls_backend/locale/{code}.po").open("rb") as file:
        return [entry for entry in read_po(file) if entry.id]


def extract_templates():
    """Return the templates that Babel extracts with the mappings in pyproject.toml."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    mappings = pyproject["tool"]["babel"]["mappings"]
    methods = [(mapping["pattern"], mapping["method"]) for mapping in mappings]
    options = {mapping["pattern"]: mapping for mapping in mappings}
    return {
        template
        for directory in PACKAGE_DIRECTORIES
        for _, _, template, *_ in extract_from_dir(directory, methods, options, {"msg": None})
    }


def find_invariant_tokens(template):
    """Return the placeholders, and the option and variable names, which are never translated."""
    placeholders = {(name, spec) for _, name, spec, _ in Formatter().parse(template) if name}
    return placeholders, set(re.findall(r"--[a-z-]+|(?:WSMIAL|LABEL_STUDIO)_[A-Z_]+", template))


def is_user_facing(function_name):
    is_user_error = function_name.endswith("Error") and function_name not in PROGRAMMING_ERRORS
    return is_user_error or function_name in OUTPUT_FUNCTIONS


@pytest.mark.parametrize("code", TRANSLATED_LANGUAGES)
def test_catalog__has_no_missing_or_obsolete_entry(code):
    extracted_templates = extract_templates()
    source_templates = {
        argument.value
        for _, function_name, argument in list_calls()
        if function_name == "msg" and isinstance(argument, ast.Constant)
    }
    assert source_templates <= extracted_templates, (
        "Babel does not extract a deeply nested msg() call; assign it to a variable"
    )
    translated = {entry.id for entry in load_entries(code) if entry.string and not entry.fuzzy}
    assert translated == extracted_templates


@pytest.mark.parametrize("code", TRANSLATED_LANGUAGES)
def test_catalog__translations_keep_placeholders_and_option_names(code):
    mismatched_templates = [
        entry.id
        for entry in load_entries(code)
        if find_invariant_tokens(entry.id) != find_invariant_tokens(entry.string)
    ]
    assert mismatched_templates == []


def test_catalog__no_error_or_output_bypasses_it():
    untranslated_locations = [
        f"{scope}:{argument.lineno}"
        for scope, function_name, argument in list_calls()
        if is_user_facing(function_name) and not ENGLISH_ONLY_SCOPES.search(scope)
        if isinstance(argument, ast.JoinedStr | ast.BinOp)
        or (isinstance(argument, ast.Constant) and argument.value and function_name != "msg")
    ]
    assert untranslated_locations == []
