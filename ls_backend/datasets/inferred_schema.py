"""Infers a `LabelSchema` from an export's results, since an export has no label config."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ls_backend.annotations.parser import parse_annotation
from ls_backend.annotations.results import Item, get_box_labels
from ls_backend.annotations.shapes import is_rectangle, is_shape
from ls_backend.annotations.types import Annotation
from ls_backend.datasets.box_sets import select_mark_classes
from ls_backend.datasets.studio_export import ExportedTask
from ls_backend.label_config.box_control import BoxControl
from ls_backend.label_config.mapping import ChoiceHistory, ChoiceMapping
from ls_backend.label_config.parser import ChoicePath, Control, Option
from ls_backend.label_config.question import Question, find_question, mentions_teeth
from ls_backend.label_config.schema import LabelSchema
from wsmial_core.labels.tables import GRADE_HEADERS, LABEL_HEADERS
from wsmial_core.labels.vocabulary import Label, LabelVocabulary, normalize_text

_IMAGE_NAME = "image"
# The shapes are assigned to one control, so that only their class decides which are marks.
_BOX_CONTROL_NAME = "$boxes"


def infer_choice_controls(tasks: Iterable[ExportedTask]) -> dict[str, Control]:
    """Infer the choice controls, by name. Their options are the choices that were selected."""
    paths_by_control: dict[str, list[ChoicePath]] = defaultdict(list)
    for task in tasks:
        for name, paths in task.choices.items():
            paths_by_control[name] += paths
    return {
        name: Control(name, "choices", _IMAGE_NAME, _build_options(paths), nested=True)
        for name, paths in paths_by_control.items()
    }


def select_question(
    controls: Mapping[str, Control], vocabulary: LabelVocabulary
) -> Question | None:
    """Select the question about tooth marks, or return None if there is none or it is ambiguous.

    Only controls that mention tooth marks are passed to `find_question`: an export has no
    headers, and a flat export's yes/no column may be task data. If there is no such question,
    `--label-column` defaults as for a table, and then to the control that has the project's
    choices.
    """
    candidates = [
        _add_missing_classes(control)
        for control in controls.values()
        if _mentions_tooth_marks(control, vocabulary)
    ]
    question = find_question(candidates, ChoiceMapping(), ())
    # `find_question` prefers the first of equal candidates, but an export does not preserve the
    # order of the config, and lists task data first.
    if question != find_question(candidates[::-1], ChoiceMapping(), ()):
        return None
    if question:
        return question
    defaults = (
        [control for name, control in controls.items() if normalize_text(name) in LABEL_HEADERS]
        or [control for name, control in controls.items() if normalize_text(name) in GRADE_HEADERS]
        or [control for control in controls.values() if _has_project_choices(control, vocabulary)]
    )
    return build_question(defaults[0]) if len(defaults) == 1 else None


def build_question(control: Control) -> Question:
    """Build the question of a control that is known to hold the label, in any of its branches."""
    question = find_question([_add_missing_classes(control)], ChoiceMapping(), ())
    return question or Question(control, marked=(), unmarked=())


def infer_schema(
    tasks: Sequence[ExportedTask],
    question: Question | None,
    vocabulary: LabelVocabulary,
    *,
    include_boxes: bool,
    box_classes: Collection[str],
) -> LabelSchema:
    """Build the schema for `parse_exported_annotation`.

    Args:
        tasks: The normalized export.
        question: The question that holds the label, or None if a box means marked.
        vocabulary: Maps the question's choices to labels.
        include_boxes: Whether shapes are parsed.
        box_classes: The classes that are tooth marks, if not the default ones.

    Raises:
        WsmialError: If `include_boxes` is set and it is unclear which class is a tooth mark.
    """
    # The parser treats a control that is not in the schema as a former version of the question.
    controls = {
        name: Control(name, "choices", _IMAGE_NAME)
        for name in dict.fromkeys(name for task in tasks for name in task.choices)
    }
    history, box_control = ChoiceHistory(), None
    if question:
        # A question derives grades and opposites from its complete list of options, which an
        # export lacks. So the label of each choice is supplied as history, from `vocabulary`.
        labels = {
            path: label
            for path in {path for task in tasks for path in get_answer_paths(task, question)}
            if (label := _parse_path_label(path[len(question.branch) :], vocabulary))
        }
        history = history.merge(question.name, labels)
        question = Question(question.control, marked=(), unmarked=(), branch=question.branch)
    if include_boxes:
        controls[_BOX_CONTROL_NAME], box_control = _infer_box_control(tasks, box_classes)
    return LabelSchema(_IMAGE_NAME, _IMAGE_NAME, question, box_control, controls, history=history)


def parse_exported_annotation(task: ExportedTask, schema: LabelSchema) -> Annotation:
    """Parse the annotation of `task` with a schema from `infer_schema`."""
    items = [
        {**item, "from_name": _BOX_CONTROL_NAME} if _is_possible_mark(item) else item
        for item in task.items
    ]
    return parse_annotation({**task.annotation_json, "result": items}, schema)


def get_answer_paths(task: ExportedTask, question: Question) -> list[ChoicePath]:
    """Return the choices of `task` in the control and taxonomy branch of `question`."""
    paths = task.choices.get(question.name, [])
    return [path for path in paths if path[: len(question.branch)] == question.branch]


def _is_possible_mark(item: Item) -> bool:
    """Return whether it is a rectangle or a shape with a class. Others may outline the tongue."""
    return is_shape(item["value"]) and (is_rectangle(item["value"]) or bool(get_box_labels(item)))


def _build_options(paths: Collection[ChoicePath], parents: ChoicePath = ()) -> tuple[Option, ...]:
    """Build the option tree below `parents`, to which `paths` are relative."""
    subpaths_by_value: dict[str, list[ChoicePath]] = defaultdict(list)
    for path in filter(None, paths):
        subpaths_by_value[path[0]].append(path[1:])
    return tuple(
        Option(value, parents=parents, children=_build_options(subpaths, (*parents, value)))
        for value, subpaths in subpaths_by_value.items()
    )


def _add_missing_classes(control: Control) -> Control:
    """Add an option for each class that no annotator selected, as `find_question` needs both."""
    selected_classes = {option.marked for option in control.all_options}
    missing_options = [
        Option(value)
        for marked, value in ((True, "yes"), (False, "no"))
        if marked not in selected_classes
    ]
    return replace(control, options=(*control.options, *missing_options))


def _mentions_tooth_marks(control: Control, vocabulary: LabelVocabulary) -> bool:
    """Return whether the control has a label, and that or the control's name mentions teeth."""
    terms = [option.value for option in control.all_options if vocabulary.parse_label(option.value)]
    return bool(terms) and any(map(mentions_teeth, (control.name, *terms)))


def _has_project_choices(control: Control, vocabulary: LabelVocabulary) -> bool:
    return all(vocabulary.parse_choice(option.value) for option in control.all_options)


def _parse_path_label(path: ChoicePath, vocabulary: LabelVocabulary) -> Label | None:
    """Return the label of the first choice. A marked label is refined by its descendants."""
    labels = [vocabulary.parse_label(word) for word in path]
    if not (labels and labels[0]):
        return None
    return next(filter(None, reversed(labels))) if labels[0].marked else labels[0]


def _infer_box_control(
    tasks: Sequence[ExportedTask], box_classes: Collection[str]
) -> tuple[Control, BoxControl | None]:
    """Infer the control of all shapes, and which of its classes are tooth marks."""
    class_names = {name for task in tasks for item in task.shapes for name in get_box_labels(item)}
    # Without any class, every rectangle is a mark.
    mark_classes = select_mark_classes(class_names, box_classes) if class_names else {""}
    options = tuple(map(Option, sorted(class_names | mark_classes)))
    control = Control(_BOX_CONTROL_NAME, "rectanglelabels", _IMAGE_NAME, options)
    mark_options = tuple(map(Option, sorted(mark_classes)))
    if not mark_options:
        return control, None
    return control, BoxControl(_BOX_CONTROL_NAME, mark_options[0], mark_options[1:])
