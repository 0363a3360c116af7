"""Parsing of task and annotation JSON, from Label Studio's API or from an export file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from ls_backend.annotations.attribution import attribute_answers
from ls_backend.annotations.choices import Unreadable, parse_choices, parse_other_answers
from ls_backend.annotations.results import (
    ITEM_ID_PREFIX,
    Item,
    Region,
    parse_imported_label,
    parse_items,
    parse_regions,
)
from ls_backend.annotations.types import Annotation, Task, UserId
from ls_backend.label_config.schema import LabelSchema
from ls_backend.studio.records import Json
from ls_backend.studio.urls import get_file_name, get_image_url
from wsmial_core.boxes import Box, BoxSource, SourcedBox
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.messages import msg

# Label Studio sets `created_at` and `updated_at` separately, so they differ even in a single save.
_SAME_SAVE_TOLERANCE_SECONDS = 0.25


def parse_task(
    task_json: Mapping[str, Any],
    schema: LabelSchema,
    revisions_by_id: Mapping[int, Sequence[Json]] | None = None,
) -> Task:
    """Parse a task with its annotations. Skips are dropped, although they contain the prefill.

    Args:
        task_json: The task. Only its `data` field is required.
        schema: The project's schema.
        revisions_by_id: The revisions of each submitted annotation, oldest first. Without them,
            overwritten answers are unknown.
    """
    data, annotations_json = task_json["data"], task_json.get("annotations") or []
    image_url = get_image_url(data, schema.data_key)
    submitted = [entry for entry in annotations_json if not entry.get("was_cancelled")]
    histories = [
        _parse_revisions(revisions_by_id[entry["id"]] if revisions_by_id else [entry], schema)
        for entry in submitted
    ]
    annotations, overwrites = attribute_answers(histories)
    return Task(
        task_json.get("id", 0),
        image_url,
        get_file_name(data, image_url),
        is_finished=bool(task_json.get("is_labeled")),
        skip_count=len(annotations_json) - len(submitted),
        annotations=tuple(annotations),
        fields={name: str(value) for name, value in data.items() if isinstance(value, str | int)},
        overlap=task_json.get("overlap") or 1,
        creator_ids=tuple(_get_user_id(entry.get("completed_by")) for entry in submitted),
        has_import=any(first.is_imported or first.is_from_table for first, *_ in histories),
        overwrites=tuple(overwrites),
    )


def parse_annotation(annotation_json: Mapping[str, Any], schema: LabelSchema) -> Annotation:
    """Parse a submitted annotation. Every field is optional, since exports omit some.

    A result that determines no label gives the kind UNREADABLE with a reason, and no exception.
    An updated annotation is attributed to the user who saved it last, unless it still has the label
    that was imported from a table.
    """
    result = annotation_json.get("result")
    items = parse_items(result)
    regions = list(parse_regions(items, schema))
    is_copied = _is_copied_prediction(annotation_json, items)
    outcome = Label(LabelKind.COPIED) if is_copied else _determine_label(items, regions, schema)
    marks = [(region, region.box) for region in regions if region.is_mark and region.box]
    label = outcome if isinstance(outcome, Label) else Label(LabelKind.UNREADABLE)
    creator_id, is_updated = (
        _get_user_id(annotation_json.get("completed_by")),
        _is_updated(annotation_json),
    )
    updater_id = _get_user_id(annotation_json.get("updated_by", creator_id))
    is_from_table = _is_from_table(annotation_json, items)
    is_table_label = is_from_table and _is_table_label(label, items, schema, is_updated=is_updated)
    annotator_id = updater_id if is_updated and not is_table_label else creator_id
    return Annotation(
        annotation_json.get("id", 0),
        label,
        annotator_id=annotator_id,
        boxes=tuple(
            SourcedBox(box, BoxSource.ACCEPTED if is_copied else region.source)
            for region, box in marks
        ),
        box_ids=frozenset(region.id for region, _ in marks),
        item_ids=frozenset(str(item.get("id")) for item in items),
        created_at=annotation_json.get("created_at") or "",
        updated_at=annotation_json.get("updated_at") or "",
        opened_at=_estimate_opening_time(annotation_json),
        parent_prediction=annotation_json.get("parent_prediction"),
        is_updated=is_updated,
        is_imported=is_table_label or (not is_updated and _is_imported_with_task(annotation_json)),
        is_from_table=is_from_table,
        creator_id=creator_id,
        unreadable_reason=outcome.reason if isinstance(outcome, Unreadable) else None,
        other_answers=parse_other_answers(items, schema),
    )


def parse_result_label(result: Any, schema: LabelSchema) -> bool | None:
    """Return a result's binary label, or None if it is neither marked nor unmarked."""
    return parse_annotation({"result": result}, schema).marked


def parse_result_boxes(result: Any, schema: LabelSchema) -> dict[str, Box]:
    """Return a result's tooth mark boxes by item id."""
    regions = parse_regions(parse_items(result), schema)
    return {region.id: region.box for region in regions if region.is_mark and region.box}


def parse_timestamp(value: Any) -> float | None:
    """Convert an ISO 8601 string to Unix time. An export may omit or reformat the value."""
    try:
        return datetime.fromisoformat(value).timestamp()
    except TypeError, ValueError:
        return None


def _parse_revisions(revisions: Sequence[Json], schema: LabelSchema) -> list[Annotation]:
    """Parse an annotation's revisions. Each one after the first is known to be an update."""
    first = parse_annotation(revisions[0], schema)
    updates = (
        replace(
            parse_annotation(revision, schema),
            annotator_id=_get_user_id(revision["updated_by"]),
            creator_id=first.creator_id,
            is_updated=True,
        )
        for revision in revisions[1:]
    )
    return [first, *updates]


def _get_user_id(user: Any) -> UserId:
    user_id: UserId = user.get("id") if isinstance(user, dict) else user
    return user_id


def _determine_label(
    items: Sequence[Item], regions: Sequence[Region], schema: LabelSchema
) -> Label | Unreadable:
    """Use the choices if there are any. In a schema without a question, fall back to the boxes."""
    choice_outcome = parse_choices(items, schema)
    if schema.question:
        return choice_outcome or Unreadable(
            msg("No choice was made in {name!r}.", name=schema.question.name)
        )
    if isinstance(choice_outcome, Label):
        return choice_outcome
    if any(region.is_mark for region in regions):
        return Label(LabelKind.MARKED)
    if any(region.is_mark is None for region in regions):
        return Unreadable(msg("It is not known whether its boxes are tooth marks."))
    return choice_outcome or Label(LabelKind.UNMARKED)


def _has_null_updater(annotation_json: Mapping[str, Any]) -> bool:
    """Return whether `updated_by` is null, as opposed to set or absent.

    Every Submit or Update, from the editor or the API, sets it. Only task imports and the action
    "Create Annotations From Predictions" leave it null. Deleting the user clears it.
    """
    return "updated_by" in annotation_json and annotation_json["updated_by"] is None


def _is_copied_prediction(annotation_json: Mapping[str, Any], items: Sequence[Item]) -> bool:
    """Return whether "Create Annotations From Predictions" made it, and nobody has updated it."""
    if not _has_null_updater(annotation_json) or annotation_json.get("lead_time"):
        return False
    if not annotation_json.get("completed_by"):
        return False
    if annotation_json.get("parent_prediction"):
        return True
    # Deleting a prediction clears `parent_prediction`. The item ids then identify the copy, unless
    # the annotation may come from a task import.
    may_be_imported = (
        "import_id" not in annotation_json
        or annotation_json["import_id"]
        or annotation_json.get("ground_truth")
    )
    has_only_prefill_items = bool(items) and all(
        str(item.get("id")).startswith(ITEM_ID_PREFIX) and "origin" not in item for item in items
    )
    return has_only_prefill_items and not may_be_imported


def _is_from_table(annotation_json: Mapping[str, Any], items: Sequence[Item]) -> bool:
    """Return whether `wsmial setup` created it."""
    # Release 0.1 imported a label as a single untagged choice item, without `meta`.
    has_only_untagged_choice = [item.get("id") for item in items] == [ITEM_ID_PREFIX]
    is_legacy_import = has_only_untagged_choice and not annotation_json.get("parent_prediction")
    return bool(parse_imported_label(items) or is_legacy_import)


def _is_table_label(
    label: Label, items: Sequence[Item], schema: LabelSchema, *, is_updated: bool
) -> bool:
    """Return whether an annotation that `wsmial setup` created still has the table's label."""
    if (table_label := parse_imported_label(items)) is None:
        return not is_updated  # Release 0.1 stored nothing to compare `label` with.
    question = schema.question
    grade = question.normalize_grade(table_label.grade) if question else table_label.grade
    return label == Label(table_label.kind, grade)


def _is_imported_with_task(annotation_json: Mapping[str, Any]) -> bool:
    """Return whether no user submitted it. Deleting its user clears `completed_by` as well."""
    has_import_fields = any(map(annotation_json.get, ("completed_by", "import_id", "ground_truth")))
    return has_import_fields and _has_null_updater(annotation_json)


def _estimate_opening_time(annotation_json: Mapping[str, Any]) -> float:
    """Return the earlier of the first draft's time and the creation time minus the lead time."""
    created_at = parse_timestamp(annotation_json.get("created_at"))
    if created_at is None:
        return 0.0
    draft_created_at = parse_timestamp(annotation_json.get("draft_created_at")) or created_at
    return min(draft_created_at, created_at - float(annotation_json.get("lead_time") or 0))


def _is_updated(annotation_json: Mapping[str, Any]) -> bool:
    created_at = parse_timestamp(annotation_json.get("created_at"))
    updated_at = parse_timestamp(annotation_json.get("updated_at"))
    if created_at is None or updated_at is None:
        return False
    return updated_at - created_at > _SAME_SAVE_TOLERANCE_SECONDS
