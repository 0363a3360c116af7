"""The history of a task's prefills, and the identification of the one that an annotator saw.

A prefill can be replaced while its task is open in an editor. Its item ids distinguish it from the
others, and usually survive in the annotation. If none does, the task's opening time decides.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from ls_backend.annotations.parser import parse_result_boxes, parse_result_label
from ls_backend.annotations.results import ITEM_ID_PREFIX, parse_items
from ls_backend.annotations.types import Annotation, DisplayedPrefill, Prefill
from ls_backend.label_config.schema import LabelSchema
from wsmial_core.boxes import compute_iou
from wsmial_core.errors import DamagedFileError
from wsmial_core.storage import VersionedDocument, read_document, write_document

_MAX_PREFILLS_PER_TASK = 200
_MIN_MATCH_IOU = 0.3
_MIN_MATCHED_FRACTION = 2 / 3


class _ReplacedPrefills(VersionedDocument):
    prefills: list[Prefill] = Field(default_factory=list)


class PrefillHistory:
    """The replaced prefills of a project, stored in `directory` as one JSON file per task."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_prefills(self, task_id: int) -> list[Prefill]:
        """Load a task's replaced prefills, oldest first. A damaged file counts as empty."""
        with suppress(FileNotFoundError, DamagedFileError):
            return read_document(self._get_path(task_id), _ReplacedPrefills).prefills
        return []

    def add_prefill(self, task_id: int, prefill: Prefill) -> None:
        """Record that a task's prefill is being replaced now."""
        replaced_prefill = prefill.model_copy(update={"replaced_at": time.time()})
        prefills = [*self.load_prefills(task_id), replaced_prefill]
        document = _ReplacedPrefills(prefills=prefills[-_MAX_PREFILLS_PER_TASK:])
        write_document(self._get_path(task_id), document, durable=False)

    def _get_path(self, task_id: int) -> Path:
        return self._directory / f"{task_id}.json"


def parse_prefill(result: Any, schema: LabelSchema) -> Prefill:
    """Parse the result of a stored prediction. An empty result gives an empty prefill."""
    if not result:
        return Prefill()
    return Prefill(
        marked=parse_result_label(result, schema),
        boxes=parse_result_boxes(result, schema),
        item_ids=frozenset(str(item.get("id")) for item in result),
    )


def has_prefill_changed(old_result: Any, new_result: Any, schema: LabelSchema) -> bool:
    """Return whether two results differ in a choice, label or name, or in over 1/3 of the boxes."""
    if _get_item_signatures(old_result) != _get_item_signatures(new_result):
        return True
    old_boxes = parse_result_boxes(old_result, schema).values()
    new_boxes = parse_result_boxes(new_result, schema).values()
    if not (old_boxes and new_boxes):
        return False
    matched_count = sum(
        any(compute_iou(box, other_box) >= _MIN_MATCH_IOU for other_box in other_boxes)
        for boxes, other_boxes in ((old_boxes, new_boxes), (new_boxes, old_boxes))
        for box in boxes
    )
    return matched_count / (len(old_boxes) + len(new_boxes)) < _MIN_MATCHED_FRACTION


def get_prefill_item_ids(annotation: Annotation) -> set[str]:
    """Return the ids of the annotation's items that this backend created."""
    return {item_id for item_id in annotation.item_ids if item_id.startswith(ITEM_ID_PREFIX)}


def find_displayed_prefill(annotation: Annotation, prefills: Sequence[Prefill]) -> DisplayedPrefill:
    """Find the prefill that the annotator saw, among all that the task has had, oldest first."""
    item_ids = get_prefill_item_ids(annotation)
    candidates = [prefill for prefill in prefills if item_ids <= prefill.item_ids] or [Prefill()]
    displayed = next(
        (prefill for prefill in candidates if prefill.replaced_at > annotation.opened_at),
        candidates[-1],
    )
    return DisplayedPrefill(
        marked=displayed.marked, boxes=displayed.boxes, created_at=annotation.created_at
    )


def _get_item_signatures(result: Any) -> set[str]:
    """Return each item's control, target and selected values, without its geometry."""
    return {
        repr([item.get("from_name"), item.get("to_name"), item["value"].get(item.get("type"))])
        for item in parse_items(result)
    }
