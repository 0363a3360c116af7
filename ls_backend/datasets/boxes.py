"""Loads `--boxes`, a file or a directory of files, as box corrections per photo."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ls_backend.datasets.box_formats import (
    CLASS_LIST_NAMES,
    parse_json_boxes,
    parse_studio_boxes,
    read_class_list,
    read_voc,
    read_yolo,
)
from ls_backend.datasets.box_sets import BoxSet, collect_class_names, select_mark_classes
from ls_backend.datasets.files import read_json, wrap_export_errors
from ls_backend.datasets.studio_export import normalize_csv_export
from ls_backend.datasets.yolo_manifest import YoloManifest
from wsmial_core.boxes import BoxCorrections, BoxSource
from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoMatcher
from wsmial_core.labels.spreadsheets.reader import read_sheets
from wsmial_core.messages import format_truncated_list
from wsmial_core.photos.folder import EXPORT_MANIFEST_NAME, list_files

# Text files that data sets store beside their YOLO label files.
_METADATA_FILE_NAMES = {*CLASS_LIST_NAMES, "train.txt", "val.txt", "test.txt", "trainval.txt"}
_DOCUMENTATION_PREFIXES = ("README", "LICENSE")
# The root of a YOLO data set is the third parent of labels/train/a.txt.
_ANCESTOR_SEARCH_DEPTH = 3


def load_box_corrections(
    path: Path,
    photos: Collection[str],
    encoding: str = "utf-8",
    warn: Callable[[str], None] = lambda _: None,
    box_classes: Collection[str] = (),
) -> dict[str, BoxCorrections]:
    """Load the tooth-mark boxes of each photo on which a person drew or moved one.

    Unmodified boxes of the model are not supervision, so they are returned as `accepted`.

    Args:
        path: A box file in any supported format, or a directory of such files.
        photos: The photos' names. With a mapping from name to file path, declared image sizes are
            checked against the photos.
        encoding: The text encoding of a CSV, YOLO, VOC or LabelMe file.
        warn: Receives a message when boxes are rotated, stretched or left out.
        box_classes: The classes that are tooth marks, if not the default ones.

    Returns:
        The corrections by photo name, in normalized coordinates of the upright photo.

    Raises:
        WsmialError: If a file is invalid, names an unknown photo, or has no box by a person.
    """
    matcher = PhotoMatcher(photos)
    reader = _BoxFileReader(matcher, encoding, box_classes)
    raw_box_sets = reader.read_directory(path) if path.is_dir() else reader.read_file(path)
    box_sets = list(_apply_manifests(raw_box_sets, matcher, encoding))
    class_names = collect_class_names(box_sets)
    mark_classes = {None, *select_mark_classes(class_names, box_classes)}
    if ignored_classes := sorted(map(repr, class_names - mark_classes)):
        warn(
            f"Ignored the boxes of the classes {format_truncated_list(ignored_classes)}. To select "
            "other classes, give --box-class for each."
        )
    corrections = {}
    for box_set in box_sets:
        marks = [box for box in box_set.boxes if box.class_name in mark_classes]
        if not any(mark.source is BoxSource.PERSON for mark in marks):
            continue
        if matcher.is_replaced(box_set.photo_reference):
            warn(
                f"Left out the boxes of {box_set.photo_reference}: the file has other content now."
            )
            continue
        name = matcher.resolve_name(box_set.photo_reference, str(box_set.path))
        marks = replace(box_set, boxes=marks).normalize_boxes(matcher.files.get(name), warn)
        if drawn := tuple(mark.box for mark in marks if mark.source is BoxSource.PERSON):
            accepted = tuple(mark.box for mark in marks if mark.source is not BoxSource.PERSON)
            corrections[name] = BoxCorrections(drawn, accepted=accepted)
    if not corrections:
        raise WsmialError(f"{path} holds no box that a person drew or moved. Leave out --boxes.")
    return corrections


class _BoxFileReader:
    """Selects the parser of each box file."""

    def __init__(self, matcher: PhotoMatcher, encoding: str, box_classes: Collection[str]) -> None:
        self._matcher, self._encoding, self._box_classes = matcher, encoding, box_classes
        self._read_class_list = cache(read_class_list)

    def read_file(self, path: Path) -> list[BoxSet]:
        """Read a file in any supported format."""
        match path.suffix.lower():
            case ".xml":
                return [read_voc(path, self._matcher, self._encoding)]
            case ".txt":
                list_path = _find_in_ancestors(path, CLASS_LIST_NAMES)
                class_names = self._read_class_list(list_path, self._encoding) if list_path else {}
                return [read_yolo(path, self._matcher, class_names, self._encoding)]
            case ".csv" | ".tsv":
                with wrap_export_errors(path):
                    if (tasks := normalize_csv_export(read_sheets(path, self._encoding))) is None:
                        raise WsmialError(
                            f"{path} is not Label Studio's CSV. From `wsmial export`, give "
                            "coco.json."
                        )
                    return parse_studio_boxes(path, tasks, self._matcher, self._box_classes)
        document = read_json(path, self._encoding)
        return parse_json_boxes(path, document, self._matcher, self._box_classes)

    def read_directory(self, directory: Path) -> Iterator[BoxSet]:
        """Read the box files in a directory tree, and skip its metadata files."""
        for path in list_files(directory, {".json", ".xml", ".txt"}).values():
            if path.suffix.lower() == ".json":
                match document := read_json(path, self._encoding):
                    case list() | {"shapes": _} | {"images": _}:
                        yield from parse_json_boxes(
                            path, document, self._matcher, self._box_classes
                        )
            elif path.suffix.lower() == ".xml" or not _is_metadata_file(path):
                yield from self.read_file(path)


def _is_metadata_file(path: Path) -> bool:
    is_documentation = path.name.upper().startswith(_DOCUMENTATION_PREFIXES)
    return is_documentation or path.name in _METADATA_FILE_NAMES


def _apply_manifests(
    box_sets: Iterable[BoxSet], matcher: PhotoMatcher, encoding: str
) -> Iterator[BoxSet]:
    """Resolve each set that is part of an exported YOLO data set with its manifest."""
    read_manifest = cache(YoloManifest)
    for box_set in box_sets:
        if manifest_path := _find_in_ancestors(box_set.path, [EXPORT_MANIFEST_NAME]):
            yield read_manifest(manifest_path, encoding).resolve_box_set(box_set, matcher)
        else:
            yield box_set


def _find_in_ancestors(path: Path, file_names: Sequence[str]) -> Path | None:
    """Return the nearest file with one of `file_names` in the directories above `path`."""
    directories = path.absolute().parents[:_ANCESTOR_SEARCH_DEPTH]
    candidates = (directory / name for directory in directories for name in file_names)
    return next(filter(Path.is_file, candidates), None)
