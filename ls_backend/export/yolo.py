"""Builds a YOLO training set, and the manifest that records the origin of its images and boxes."""

import hashlib
import io
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from zipfile import ZipFile

lazy import yaml
lazy from scipy.cluster.hierarchy import DisjointSet

from ls_backend.annotations.types import select_votes
from ls_backend.export.inputs import ExportInput
from ls_backend.export.rows import ExportRow
from ls_backend.export.tables import MARK_CLASS_NAME, Cell, Table, serialize_csv
from ls_backend.export.writer import FileContent
from ls_backend.progress import ProgressBar, hide_progress
from wsmial_core.boxes import Box, BoxSource, SourcedBox
from wsmial_core.errors import PhotoError
from wsmial_core.labels.vocabulary import LabelKind
from wsmial_core.messages import msg
from wsmial_core.photos.decoding import decode_photo, strip_webp_orientation
from wsmial_core.photos.folder import EXPORT_MANIFEST_NAME

# The manifest is written first, because it stops `up` from importing the images as new photos.
YOLO_FILE_NAMES = (f"yolo/{EXPORT_MANIFEST_NAME}", "yolo/data.yaml")
# Without a `path` key, Ultralytics resolves these relative to data.yaml, so the set can be moved.
_DATA_CONFIG = {"train": "images/train", "val": "images/val", "nc": 1, "names": [MARK_CLASS_NAME]}
_COUNTED_SOURCES = (BoxSource.PERSON, BoxSource.ACCEPTED, BoxSource.MODEL)
_MANIFEST_COLUMNS = (
    *("file", "image", "split", "label", "source"),
    *(f"{source}_boxes" for source in _COUNTED_SOURCES),
    *("task", "patient", "replaced", "left_out", "boxes", "photo_key"),
)
_VALIDATION_FRACTION = 0.2
_SPLIT_SEED = "wsmial"
_MAX_STEM_PREFIX_LENGTH = 60
_DOWNLOAD_THREAD_COUNT = 4
_MAX_BUFFERED_IMAGES = 16


@dataclass(frozen=True)
class _ManifestEntry:
    row: ExportRow
    key: str
    """The photo's content key, which is empty if the photo could not be read."""
    boxes: Sequence[SourcedBox]
    is_replaced: bool
    exclusion_reason: str | None


def build_yolo_files(
    inputs: Sequence[ExportInput],
    rows: Sequence[ExportRow],
    *,
    keys_by_task_id: Mapping[int, str | None],
    fetch_photo: Callable[[int], bytes],
    staging_archive: ZipFile,
    warn: Callable[[str], None],
    progress_bar: ProgressBar = hide_progress,
) -> dict[str, FileContent]:
    """Build the files under `yolo/`. Duplicates of a photo share one image.

    Args:
        inputs: The export's inputs.
        rows: The row of each input.
        keys_by_task_id: The content key of each task's photo.
        fetch_photo: Returns the photo of a task id, or raises `PhotoError`.
        staging_archive: Holds the images until they are written, as they may exceed memory.
        warn: Receives a message if photos are missing or the set is not usable for training.
        progress_bar: Reports one step per image.

    Returns:
        The files for `OutputWriter`, or none if there are fewer than two patients.
    """
    entries = [
        _build_entry(export_input, row, keys_by_task_id.get(row.task_id or 0) or "")
        for export_input, row in zip(inputs, rows, strict=True)
    ]
    included_entries: dict[str, _ManifestEntry] = {}
    for entry in sorted(entries, key=lambda entry: entry.row.task_id or 0):
        if not entry.exclusion_reason:
            included_entries.setdefault(entry.key, entry)
    errors = _stage_images(included_entries, fetch_photo, staging_archive, progress_bar)
    if errors:
        warn(msg("{count} photos could not be fetched for yolo/. See its list.", count=len(errors)))
    included_entries = {key: entry for key, entry in included_entries.items() if key not in errors}
    groups = _group_keys_by_patient(entries, included_entries)
    if len(groups) < 2:
        warn(msg("There is no YOLO set yet: it needs labelled photos of two patients or more."))
        return {}
    keys_with_boxes = {key for key, entry in included_entries.items() if entry.boxes}
    if not keys_with_boxes:
        warn(msg("The YOLO set has no boxes yet, so a detector can learn nothing from it."))

    validation_keys = _select_validation_keys(groups, keys_with_boxes)
    image_paths: dict[str, str] = {}
    files: dict[str, FileContent] = {}
    for key, entry in included_entries.items():
        name = f"{'val' if key in validation_keys else 'train'}/{_build_image_stem(entry.row)}"
        image_paths[key] = f"images/{name}.jpg"
        files[f"yolo/{image_paths[key]}"] = partial(staging_archive.read, key)
        label_lines = (_format_label_line(mark.box) for mark in entry.boxes)
        files[f"yolo/labels/{name}.txt"] = "".join(label_lines).encode()
    entries = [
        replace(entry, exclusion_reason=entry.exclusion_reason or errors.get(entry.key))
        for entry in entries
    ]
    manifest = serialize_csv(_build_manifest(entries, image_paths))
    data_config = yaml.safe_dump(_DATA_CONFIG, sort_keys=False).encode()
    return {**dict(zip(YOLO_FILE_NAMES, (manifest, data_config), strict=True)), **files}


def _build_entry(export_input: ExportInput, row: ExportRow, key: str) -> _ManifestEntry:
    key = "" if export_input.file_overwritten else key
    clipped_boxes = (replace(mark, box=mark.box.clip_to_image()) for mark in row.boxes)
    boxes = [mark for mark in clipped_boxes if mark.box.area > 0]
    exclusion_reason = None
    if row.label is None or not key:
        exclusion_reason = row.note or "It has no label."
    elif len({vote.kind for vote in select_votes(export_input.annotations)}) > 1:
        exclusion_reason = "Doctors disagree."
    elif row.label == LabelKind.MARKED and not boxes:
        exclusion_reason = "It is marked, but has no box."
    elif row.label != LabelKind.MARKED and boxes:
        exclusion_reason = "It is unmarked, but has a box."
    return _ManifestEntry(row, key, boxes, export_input.replaced, exclusion_reason)


def _stage_images(
    entries_by_key: Mapping[str, _ManifestEntry],
    fetch_photo: Callable[[int], bytes],
    staging_archive: ZipFile,
    progress_bar: ProgressBar,
) -> dict[str, str]:
    """Archive upright sRGB JPEGs without metadata, named by key. Return the errors by key."""

    def encode_image(entry: _ManifestEntry) -> bytes | PhotoError:
        try:
            image = decode_photo(strip_webp_orientation(fetch_photo(entry.row.task_id or 0))).image
        except PhotoError as error:
            return error
        image.info.clear()
        image.save(buffer := io.BytesIO(), "JPEG", quality=95)
        return buffer.getvalue()

    errors = {}
    with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as pool:
        results = pool.map(encode_image, entries_by_key.values(), buffersize=_MAX_BUFFERED_IMAGES)
        tracked_results = progress_bar(results, "YOLO images", len(entries_by_key))
        for key, result in zip(entries_by_key, tracked_results, strict=True):
            if isinstance(result, PhotoError):
                errors[key] = str(result)
            else:
                staging_archive.writestr(key, result)
    return errors


def _group_keys_by_patient(
    entries: Sequence[_ManifestEntry], included_keys: Collection[str]
) -> list[set[str]]:
    """Group `included_keys` by patient. A photo that has two patient ids merges their groups."""
    disjoint_set = DisjointSet(entry.key for entry in entries)
    first_key_by_patient: dict[str, str] = {}
    for entry in entries:
        if entry.key and entry.row.patient:
            first_key = first_key_by_patient.setdefault(entry.row.patient, entry.key)
            disjoint_set.merge(entry.key, first_key)
    groups = ({key for key in subset if key in included_keys} for subset in disjoint_set.subsets())
    return [group for group in groups if group]


def _select_validation_keys(groups: Sequence[set[str]], keys_with_boxes: set[str]) -> set[str]:
    """Select a fraction of the groups, stratified by whether they have boxes.

    Groups are ordered by a content hash, so that few change their split as a project grows.
    """
    ordered_groups = sorted(
        groups, key=lambda group: hashlib.sha256(f"{_SPLIT_SEED}{min(group)}".encode()).digest()
    )
    groups_with_boxes = [group for group in ordered_groups if group & keys_with_boxes]
    background_groups = [group for group in ordered_groups if not group & keys_with_boxes]
    validation_groups = [
        group
        for stratum in (groups_with_boxes, background_groups)
        if len(stratum) > 1
        for group in stratum[: max(1, round(_VALIDATION_FRACTION * len(stratum)))]
    ]
    return {key for group in validation_groups or background_groups for key in group}


def _build_image_stem(row: ExportRow) -> str:
    """Build a stem that is unique by task id, and ASCII, which OpenCV on Windows may require."""
    words = re.findall(r"[A-Za-z0-9][A-Za-z0-9-]*", PurePosixPath(row.file).stem)
    return f"{'_'.join(words)[:_MAX_STEM_PREFIX_LENGTH]}_task{row.task_id}".lstrip("_")


def _format_label_line(box: Box) -> str:
    values = (box.left + box.right) / 2, (box.top + box.bottom) / 2, box.width, box.height
    return f"0 {' '.join(f'{value:.6f}' for value in values)}\n"


def _build_manifest(entries: Sequence[_ManifestEntry], image_paths: Mapping[str, str]) -> Table:
    """Build the table that `YoloManifest` reads. `image_paths` are by key, relative to the set."""
    table: list[Sequence[Cell]] = [_MANIFEST_COLUMNS]
    for entry in entries:
        row = entry.row
        image_path = None if entry.exclusion_reason else image_paths[entry.key]
        marks = entry.boxes if image_path else ()
        table.append(
            [
                row.file,
                image_path,
                image_path and PurePosixPath(image_path).parent.name,
                row.label,
                row.source,
                *(sum(mark.source is source for mark in marks) for source in _COUNTED_SOURCES),
                row.task_id,
                row.patient,
                "yes" if entry.is_replaced else None,
                entry.exclusion_reason,
                json.dumps([{**mark.box.in_percent(), "source": mark.source} for mark in marks]),
                row.photo_key,
            ]
        )
    return table
