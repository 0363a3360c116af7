"""Normalizes Label Studio's JSON, JSON-MIN and CSV exports to tasks with annotation JSON.

JSON-MIN and CSV are flat: each record holds the task data and one annotation's answers side by
side, without item ids and without the fields that identify a copied prediction.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ls_backend.annotations.results import (
    CHOICE_KEYS,
    Item,
    get_choice_paths,
    get_control_name,
    parse_items,
)
from ls_backend.annotations.shapes import has_geometry, is_shape
from ls_backend.datasets.files import check_json_size
from ls_backend.label_config.mapping import format_choice_path
from ls_backend.label_config.parser import ChoicePath
from ls_backend.studio.records import Json
from ls_backend.studio.urls import get_file_name
from wsmial_core.labels.matching import PhotoMatcher, attach_key, parse_upload_key
from wsmial_core.labels.spreadsheets.sheet import Sheet, check_cell_count, check_row_count
from wsmial_core.messages import msg
from wsmial_core.photos.folder import PHOTO_SUFFIXES

_METADATA_FIELDS = {
    "id",
    "annotator",
    "annotation_id",
    "created_at",
    "updated_at",
    "lead_time",
    "agreement",
    "history",
}


@dataclass(frozen=True)
class ExportedTask:
    """A task with at most one annotation. A task with several is repeated, as in a flat export.

    Attributes:
        location: Identifies the task or row in a message.
        data: The task data. In a flat export, this includes the answers.
        annotation_json: The annotation in the format of the API. In a flat export, every field
            is a result item, since answers cannot be distinguished from task data.
        is_submitted: Whether the task has an annotation. If not, `annotation_json` holds only
            the cells of a CSV row, into which a user may have typed a label.
    """

    location: str
    data: Mapping[str, Any]
    annotation_json: Json = field(default_factory=dict)
    is_submitted: bool = False

    @cached_property
    def items(self) -> list[Item]:
        """The annotation's result items."""
        return parse_items(self.annotation_json.get("result"))

    @cached_property
    def shapes(self) -> list[Item]:
        """The result items that are drawn shapes."""
        return [item for item in self.items if is_shape(item["value"])]

    @cached_property
    def choices(self) -> dict[str, list[ChoicePath]]:
        """The selected choices about the whole photo, by control name."""
        return {
            get_control_name(item): paths
            for item in self.items
            if (paths := _parse_choice_paths(item["value"]))
        }

    @property
    def field_names(self) -> list[str]:
        """The names of the data fields and the answered controls."""
        return list(dict.fromkeys([*self.data, *self.choices]))

    @property
    def image_url(self) -> str:
        """The `image` field, or else the first field that refers to a photo."""
        texts = map(self.get_text, self.field_names)
        return self.get_text("image") or next(filter(is_photo_reference, texts), "")

    def get_text(self, field_name: str | None) -> str:
        """Return a control's choices or a data field as text, which is empty if there is none."""
        if field_name is None:
            return ""
        paths = self.choices.get(field_name) or _parse_choice_paths(self.data.get(field_name))
        return format_choice_path(word.strip() for path in paths for word in path)

    def find_photo_reference(self, matcher: PhotoMatcher, file_field: str | None = None) -> str:
        """Return the text that identifies the task's photo.

        Args:
            matcher: Selects the first of the recorded path and the URL that matches a photo.
            file_field: The field to use instead of those.
        """
        if file_field:
            return get_file_name({}, self.get_text(file_field))
        recorded_path, image_url = self.get_text("file"), self.image_url
        # The `file` field keeps the name at import, which may have been reused since.
        if recorded_path and (key := parse_upload_key(image_url)):
            return attach_key(recorded_path, key)
        file_name = get_file_name({}, image_url)
        # The URL precedes the file name, because its upload prefix tells the matcher that Label
        # Studio may have sanitized the name.
        references = (recorded_path, image_url, file_name)
        return next(filter(matcher.find_matches, references), recorded_path or file_name)


def normalize_json_export(path: Path, records: Sequence[Json]) -> list[ExportedTask]:
    """Normalize a JSON or JSON-MIN export that was read from `path`. Skips are dropped."""
    row_count = sum(
        max(len(record["annotations"]), 1) if isinstance(record.get("data"), dict) else 1
        for record in records
    )
    check_row_count(path, row_count)
    tasks = []
    for number, record in enumerate(records, 1):
        location = msg("task {number}", number=record.get("id", number))
        if not isinstance(record.get("data"), dict):
            task = _normalize_flat_record(record, location)
            # Unlike CSV, JSON-MIN is not edited by hand, so such a record holds only task data.
            tasks.append(task if task.is_submitted else replace(task, annotation_json={}))
            continue
        tasks += [
            ExportedTask(location, record["data"], annotation_json, is_submitted=True)
            for annotation_json in record["annotations"]
            if not annotation_json.get("was_cancelled")
        ] or [ExportedTask(location, record["data"])]
    return tasks


def normalize_csv_export(sheets: Sequence[Sheet]) -> list[ExportedTask] | None:
    """Normalize a CSV or TSV export, or return None if no sheet has Label Studio's header."""
    for sheet in sheets:
        for header_number, header in sheet.header_candidates.items():
            if {"annotation_id", "annotator"} <= set(header):
                rows = dict(sheet.iterate_rows_below(header_number))
                json_cells = (cell for row in rows.values() for cell in row if _is_json_cell(cell))
                check_json_size(sheet.file, "".join(json_cells))
                check_cell_count(sheet.file, len(header) * len(rows))
                return [
                    _normalize_flat_record(
                        # A workbook's row omits its trailing empty cells.
                        dict.fromkeys(header, "")
                        | dict(zip(header, map(_parse_cell, row), strict=False)),
                        msg("row {number}", number=number),
                    )
                    for number, row in rows.items()
                ]
    return None


def is_photo_reference(text: str) -> bool:
    """Return whether `text` contains the suffix of a photo file."""
    return any(suffix in text.lower() for suffix in PHOTO_SUFFIXES)


def _normalize_flat_record(record: Mapping[str, Any], location: str) -> ExportedTask:
    data = {name: value for name, value in record.items() if name not in _METADATA_FIELDS}
    items: list[Json] = []
    for name, value in data.items():
        if paths := _parse_choice_paths(value):
            items.append({"from_name": name, "value": {"choices": list(map(list, paths))}})
        if isinstance(value, list):
            items += [
                {key: shape.get(key) for key in ("original_width", "original_height")}
                | {"from_name": name, "value": shape}
                for shape in filter(is_shape, value)
            ]
    annotation_json = {"completed_by": record.get("annotator") or None, "result": items}
    is_submitted = record.get("annotation_id", True) not in (None, "")
    return ExportedTask(location, data, annotation_json, is_submitted)


def _is_json_cell(cell: str) -> bool:
    return cell.startswith(("[", "{"))


def _parse_cell(cell: str) -> Any:
    """Decode a cell that holds a JSON array or object, and return any other cell unchanged."""
    if _is_json_cell(cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _parse_choice_paths(value: Any) -> list[ChoicePath]:
    """Parse the value of a result item, or a field of a flat record."""
    if isinstance(value, list):
        return [path for element in value for path in _parse_choice_paths(element)]
    if isinstance(value, dict):
        # A choice with coordinates applies to one region, not to the photo.
        return [] if has_geometry(value) else get_choice_paths({"value": value}, *CHOICE_KEYS)
    return [] if value in (None, "") else [(str(value).strip(),)]
