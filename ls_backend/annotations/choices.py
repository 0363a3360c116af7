"""Interpretation of the choices in a result, including those of earlier label configs."""

from collections.abc import Sequence
from dataclasses import dataclass

from ls_backend.annotations.results import (
    CHOICE_KEYS,
    Item,
    get_choice_paths,
    get_control_name,
    parse_imported_label,
)
from ls_backend.annotations.shapes import ANSWER_KEYS, has_geometry
from ls_backend.label_config.mapping import format_choice_path, format_quoted_list
from ls_backend.label_config.parser import ChoicePath, Control
from ls_backend.label_config.question import Question, mentions_teeth
from ls_backend.label_config.schema import LabelSchema
from wsmial_core.labels.vocabulary import Label, LabelKind, infer_label_kind, parse_severity
from wsmial_core.messages import msg


@dataclass(frozen=True)
class Unreadable:
    """The outcome for a result that determines no label, with the explanation for the user."""

    reason: str


def parse_choices(items: Sequence[Item], schema: LabelSchema) -> Label | Unreadable | None:
    """Determine the label from the selected choices. Return None if none of them is relevant."""
    question = schema.question
    selections = [
        (get_control_name(item), path)
        for item in items
        if not has_geometry(item["value"])  # Such an item applies to one region.
        for path in get_choice_paths(item, *CHOICE_KEYS)
    ]
    if any(
        name == control_name and option.matches_path(path)
        for name, path in selections
        for control_name, option in schema.unusable_choices
    ):
        return Label(LabelKind.UNUSABLE)
    labels_by_path = {
        path: _classify_choice(path, question, schema)
        for name, path in selections
        if question and _belongs_to_question(question, name, path)
    } or {
        path: _classify_removed_choice(name, path, schema)
        for name, path in selections
        if _is_removed(name, path, schema)
    }
    labels = [label for label in labels_by_path.values() if label]
    words = format_quoted_list(map(format_choice_path, labels_by_path))
    if len({label.kind for label in labels}) > 1:
        return Unreadable(msg("The choices {words} contradict each other.", words=words))
    if labels_by_path and not labels:
        return Unreadable(msg("It is not known what {words} means.", words=words))
    # An imported label applies, with its grade, unless the selected choices differ from it.
    imported_label = parse_imported_label(items)
    if imported_label and all(label == Label(imported_label.kind) for label in labels):
        labels = [imported_label]
    if not labels:
        return None
    grades = {
        question.normalize_grade(label.grade) if question else label.grade for label in labels
    }
    grades.discard(None)
    return Label(labels[0].kind, grades.pop() if len(grades) == 1 else None)


def parse_other_answers(items: Sequence[Item], schema: LabelSchema) -> dict[str, str]:
    """Format the answers that the label does not capture, as displayed, by control name."""
    paths_by_control: dict[str, list[ChoicePath]] = {}
    for item in items:
        if paths := get_choice_paths(item, *ANSWER_KEYS):
            paths_by_control.setdefault(get_control_name(item), []).extend(paths)
    question = schema.question
    if question and _is_captured_by_label(question, paths_by_control.get(question.name, [])):
        paths_by_control.pop(question.name, None)
    return {
        name: "; ".join(_format_as_displayed(path, schema.controls.get(name)) for path in paths)
        for name, paths in paths_by_control.items()
    }


def _belongs_to_question(question: Question, control_name: str, path: ChoicePath) -> bool:
    return control_name == question.name and path[: len(question.branch)] == question.branch


def _is_removed(control_name: str, path: ChoicePath, schema: LabelSchema) -> bool:
    """Return whether the control, or the path's root in the question, is not in the config."""
    if schema.question and control_name == schema.question.name:
        return not any(option.matches_path(path) for option in schema.question.control.options)
    return bool(schema.controls) and control_name not in schema.controls


def _classify_choice(path: ChoicePath, question: Question, schema: LabelSchema) -> Label | None:
    if path == question.branch or any(option.matches_path(path) for option in question.unmapped):
        return None
    for option, label in question.option_labels:
        if option.matches_path(path):
            is_renamed_grade = option in question.ungraded and len(path) > len(option.path)
            if is_renamed_grade:
                return _classify_removed_choice(question.name, path, schema) or label
            return label
    return _classify_removed_choice(question.name, path, schema)


def _classify_removed_choice(
    control_name: str, path: ChoicePath, schema: LabelSchema
) -> Label | None:
    """Classify a choice by the explicit mapping, the history or the built-in vocabulary."""
    question, choice = schema.question, path[-1]
    is_in_question = question is not None and _belongs_to_question(question, control_name, path)
    ancestors = path[len(question.branch) if question and is_in_question else 0 : -1]
    # "Yes" and "mild" determine a label only if their subject is known to be tooth marks.
    subject = ancestors[-1] if ancestors else control_name
    is_about_marks = (
        (is_in_question and not ancestors) or mentions_teeth(subject) or mentions_teeth(choice)
    )
    is_current_name = question and any(
        choice in option.names for option in question.control.all_options
    )
    kind = schema.mapping.get_kind([choice]) if is_about_marks or not is_current_name else None
    previous_label = schema.history.get_label(control_name, path)
    if previous_label and kind in (None, previous_label.kind):
        return previous_label
    # A digit is ambiguous, because a scale can start at 0 or at 1.
    if kind is None and is_about_marks and not choice.isdigit():
        kind = infer_label_kind([choice])
    grade = choice if kind is LabelKind.MARKED and parse_severity(choice) else None
    return Label(kind, grade) if kind else None


def _is_captured_by_label(question: Question, paths: Sequence[ChoicePath]) -> bool:
    """Return whether the label and its grade represent all selections in the question's control."""
    return len(paths) < 2 and all(
        _belongs_to_question(question, question.name, path)
        and not any(
            option.matches_path(path[:-1]) for option in question.marked + question.unmarked
        )
        for path in paths
    )


def _format_as_displayed(path: ChoicePath, control: Control | None) -> str:
    """Format a stored path, with each alias replaced by the value that the editor displays."""
    values = {option.path: option.value for option in control.all_options} if control else {}
    return format_choice_path(
        values.get(path[: depth + 1], stored_value) for depth, stored_value in enumerate(path)
    )
