"""Collects votes from Label Studio exports and COCO files."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ls_backend.annotations.results import get_control_name
from ls_backend.annotations.types import Annotation
from ls_backend.datasets.box_formats import parse_coco
from ls_backend.datasets.box_sets import collect_class_names, select_mark_classes
from ls_backend.datasets.inferred_schema import (
    build_question,
    get_answer_paths,
    infer_choice_controls,
    infer_schema,
    parse_exported_annotation,
    select_question,
)
from ls_backend.datasets.studio_export import ExportedTask, is_photo_reference
from ls_backend.label_config.mapping import format_choice_path
from ls_backend.label_config.parser import Control
from ls_backend.label_config.question import Question
from ls_backend.studio.records import Json
from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import parse_upload_key
from wsmial_core.labels.spreadsheets.sheet import check_row_count
from wsmial_core.labels.tables import ColumnNames, build_missing_column_error
from wsmial_core.labels.vocabulary import Label, LabelKind, LabelVocabulary, normalize_text
from wsmial_core.labels.votes import VoteCollector
from wsmial_core.messages import msg
from wsmial_core.photos.label_table import add_record

_COPIED_NOTE = msg(
    "Left out {count} annotations that are copies of a prediction, not a person's answer: {items}."
)
_UNANSWERED_NOTE = msg("{count} annotations do not answer the question: {items}.")


def add_studio_labels(
    collector: VoteCollector,
    path: Path,
    tasks: Sequence[ExportedTask],
    columns: ColumnNames,
    box_classes: Collection[str],
) -> None:
    """Add one vote per annotation, except for copied predictions.

    Args:
        collector: Receives the votes, patient ids and notes.
        path: The export's path, for messages.
        tasks: The normalized export.
        columns: The fields that the user named. The label field may be a choice control, a
            shape control or task data.
        box_classes: The classes that are tooth marks, if not the default ones.

    Raises:
        WsmialError: If a field is missing, the question is ambiguous, or a choice is unknown.
    """
    controls = infer_choice_controls(tasks)
    box_control_names = {get_control_name(item) for task in tasks for item in task.shapes}
    field_names = [name for task in tasks for name in task.field_names]
    field_names = list(dict.fromkeys([*field_names, *sorted(box_control_names)]))
    fields = _match_fields(field_names, columns)

    if columns.label:
        label_field = fields.get("label")
        question = build_question(controls[label_field]) if label_field in controls else None
    else:
        question = select_question(controls, collector.vocabulary)
        label_field = question.name if question else None
    if not (label_field or any(task.is_submitted for task in tasks)):
        raise WsmialError(
            msg("{path} has no submitted annotation. Export a project with answers.", path=path)
        )
    if label_field or columns.label:
        is_labeled_by_boxes = not question and label_field in box_control_names
    else:
        is_labeled_by_boxes = bool(box_control_names) and not _has_possible_answers(
            controls, fields.get("patient")
        )
    requested_fields = {"file": columns.file, "patient": columns.patient}
    missing_roles = [role for role, name in requested_fields.items() if name and role not in fields]
    if missing_roles or not (label_field or is_labeled_by_boxes):
        raise build_missing_column_error(str(path), missing_roles or ["label"], field_names)

    schema = infer_schema(
        tasks,
        question,
        collector.vocabulary,
        include_boxes=is_labeled_by_boxes,
        box_classes=box_classes,
    )
    file_field = fields["file"] if columns.file else None
    for task in tasks:
        annotation = parse_exported_annotation(task, schema)
        record = {role: task.get_text(fields.get(role)) for role in ("patient", "grade")}
        record["file"] = task.find_photo_reference(collector.matcher, file_field)
        if not (question or is_labeled_by_boxes):
            record["label"] = task.get_text(label_field)
        elif annotation.kind is LabelKind.COPIED:
            collector.add_note(_COPIED_NOTE, task.location)
            record["grade"] = ""
        elif question or task.is_submitted:
            record["label"] = _format_label(task, annotation, question, collector.vocabulary)
            record["grade"] = record["grade"] or annotation.grade or ""
        if not (record.get("label") or task.is_submitted):
            record["grade"] = ""
        elif record.get("label") == "":
            collector.add_note(_UNANSWERED_NOTE, task.location)
        add_record(
            collector,
            record,
            str(path),
            task.location,
            is_vote=True,
            annotator_id=annotation.annotator_id,
        )


def add_coco_labels(
    collector: VoteCollector, path: Path, document: Json, box_classes: Collection[str]
) -> None:
    """Add votes from a COCO document.

    The COCO file of `wsmial export` has a label per image. In any other file, the classes of the
    boxes are the only labels.

    Raises:
        WsmialError: If it is Label Studio's COCO export of a project that had prefills.
    """
    check_row_count(path, len(document["images"]))
    if any("label" in image for image in document["images"]):
        for image in document["images"]:
            record = {
                name.replace("_", " "): "" if value is None else str(value)
                for name, value in image.items()
            }
            location = msg("image {number}", number=image["id"])
            add_record(collector, record | {"file": image["file_name"]}, str(path), location)
        return
    box_sets = list(parse_coco(path, document))
    if any(parse_upload_key(box_set.photo_reference) for box_set in box_sets):
        raise WsmialError(
            msg(
                "{path} has boxes but not the answers, and a pre-filled box may be left on an "
                "unmarked photo. Export the project as JSON for --labels.",
                path=path,
            )
        )
    mark_classes = select_mark_classes(collect_class_names(box_sets), box_classes)
    for box_set in box_sets:
        labels = [
            Label(LabelKind.MARKED)
            if box.class_name in mark_classes
            else collector.vocabulary.parse_label(box.class_name or "")
            for box in box_set.boxes
        ]
        for kind in dict.fromkeys(label.kind for label in labels if label):
            name = collector.matcher.resolve_name(box_set.photo_reference, str(path))
            collector.add_vote(name, Label(kind), path.name)
    if len(box_sets) < len(document["images"]):
        collector.add_note(
            msg(
                "COCO does not say whether a photo without a box was answered, so those are "
                "unlabelled. Label Studio's JSON export says so."
            )
        )


def _match_fields(field_names: Sequence[str], columns: ColumnNames) -> dict[str, str]:
    """Return the field of each role that has one, by the rules for a table's columns."""
    fields_by_header = {normalize_text(name): name for name in field_names}
    return {
        role: fields_by_header[header]
        for role, headers in columns.get_headers_by_role().items()
        if (header := next(filter(fields_by_header.__contains__, headers), None))
    }


def _has_possible_answers(controls: Mapping[str, Control], patient_field: str | None) -> bool:
    """Return whether any control may be a question, so that a missing box is not a label."""
    return any(
        option.value and not is_photo_reference(option.value)
        for name, control in controls.items()
        if name != patient_field
        for option in control.options
    )


def _format_label(
    task: ExportedTask,
    annotation: Annotation,
    question: Question | None,
    vocabulary: LabelVocabulary,
) -> str:
    """Return the `label` cell for `add_record`, which is empty if there is no answer.

    Unreadable choices are returned verbatim, so that `add_record` reports them as unknown.
    """
    if annotation.grade and vocabulary.parse_label(annotation.grade):
        return annotation.grade
    if annotation.kind is not LabelKind.UNREADABLE:
        return annotation.kind.value
    paths = get_answer_paths(task, question) if question else []
    return format_choice_path(word for path in paths for word in path)
