"""Reads the manifest of an exported YOLO data set, which records the source of each box."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ls_backend.datasets.box_sets import BoxSet, ImportedBox
from ls_backend.datasets.files import check_json_size
from wsmial_core.boxes import FULL_IMAGE_BOX, Box, BoxSource, SourcedBox, compute_corner_distance
from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoMatcher, attach_key
from wsmial_core.labels.spreadsheets.reader import read_sheets

# In normalized coordinates. Box editors round every box to whole pixels when they save a file.
_MAX_UNMOVED_DISTANCE = 0.01
_EXPORTED_STEM = re.compile(r"(.*_)?task\d+")


class YoloManifest:
    """Maps the label files of an exported data set, which may have been edited, to their origin."""

    def __init__(self, path: Path, encoding: str) -> None:
        """Read the manifest at `path`, in UTF-8 or else in `encoding`."""
        self._path = path
        self._photos_by_stem: dict[str, list[str]] = {}
        self._boxes_by_stem: dict[str, list[SourcedBox]] = {}
        try:
            sheets = read_sheets(path, "utf-8")
        except WsmialError:  # Excel has saved it in the system encoding.
            sheets = read_sheets(path, encoding)
        try:
            header, *rows = max(sheets, key=lambda sheet: len(sheet.rows[1])).rows.values()
            check_json_size(path, "".join(map("".join, rows)))
            for row in rows:
                self._add_record(dict(zip(header, row, strict=True)))
        except LookupError, ValueError, TypeError, RecursionError:
            raise WsmialError(
                f"{path} is damaged, so people's boxes cannot be told from the model's. "
                "Restore it, or export again."
            ) from None

    def resolve_box_set(self, box_set: BoxSet, matcher: PhotoMatcher) -> BoxSet:
        """Restore the source of each unmoved box, and the name of the original photo.

        The exported image's name is retained if `matcher` has that image.

        Raises:
            WsmialError: If `box_set` is an exported file that the manifest does not list.
        """
        stem = box_set.path.stem
        if stem not in self._boxes_by_stem:
            if box_set.boxes and _EXPORTED_STEM.fullmatch(stem):
                raise WsmialError(
                    f"{self._path} has no row for {box_set.path}, so people's boxes cannot be told "
                    "from the model's. Restore the list, or move that file out of the set."
                )
            return box_set
        original_names = self._photos_by_stem[stem]
        matching_names = filter(matcher.find_matches, (box_set.photo_reference, *original_names))
        photo_reference = next(matching_names, next(iter(original_names), None))
        if photo_reference is None:  # The original file now holds another photo.
            return replace(box_set, boxes=[])
        if box_set.boxes and box_set.is_size_unknown:
            raise WsmialError(
                f"{box_set.path} has no image size, so people's boxes cannot be told from the "
                "model's. Enter the width and the height."
            )
        frame = Box(0, 0, *box_set.size) if box_set.size else FULL_IMAGE_BOX
        boxes = [_restore_source(box, frame, self._boxes_by_stem[stem]) for box in box_set.boxes]
        return replace(box_set, photo_reference=photo_reference, boxes=boxes)

    def _add_record(self, record: Mapping[str, str]) -> None:
        stem = PurePosixPath(record["image"]).stem
        photos = self._photos_by_stem.setdefault(stem, [])
        if not record["replaced"]:
            # The export prefixes an apostrophe to a name that resembles a formula.
            names = record["file"], record["file"].removeprefix("'")
            photos += [attach_key(name, record.get("photo_key")) for name in names]
        self._boxes_by_stem[stem] = [_parse_box(**fields) for fields in json.loads(record["boxes"])]


def _parse_box(source: str, **percentages: float) -> SourcedBox:
    return SourcedBox(Box.from_percent(**percentages), BoxSource(source))


def _restore_source(
    imported: ImportedBox, frame: Box, exported_boxes: Sequence[SourcedBox]
) -> ImportedBox:
    """Assign the source of the nearest exported box, unless the box was moved."""
    if imported.source is not BoxSource.PERSON or not exported_boxes:
        return imported
    box = imported.box.to_crop_coordinates(frame)
    nearest = min(exported_boxes, key=lambda exported: compute_corner_distance(box, exported.box))
    is_unmoved = compute_corner_distance(box, nearest.box) <= _MAX_UNMOVED_DISTANCE
    return replace(imported, source=nearest.source) if is_unmoved else imported
