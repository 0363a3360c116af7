"""Parses COCO, Pascal VOC, YOLO, LabelMe and Label Studio boxes to `BoxSet`s."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import yaml
from defusedxml import ElementTree

from ls_backend.datasets.box_sets import BoxSet, ImportedBox
from ls_backend.datasets.files import read_box_text, wrap_export_errors
from ls_backend.datasets.inferred_schema import (
    infer_choice_controls,
    infer_schema,
    parse_exported_annotation,
    select_question,
)
from ls_backend.datasets.studio_export import ExportedTask, normalize_json_export
from ls_backend.studio.records import Json
from wsmial_core.boxes import Box, BoxSource
from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoMatcher, attach_key, parse_upload_key
from wsmial_core.labels.vocabulary import LabelKind, LabelVocabulary

CLASS_LIST_NAMES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_MAX_BOX_FILE_BYTES = 1_000_000
# PyYAML is slow. The data.yaml of ImageNet's 1,000 classes has about half of this size.
_MAX_CLASS_LIST_BYTES = 100_000
# Normalized coordinates may leave the range from 0 to 1 by a rounding error.
_YOLO_TOLERANCE = 0.01
_YOLO_BOX_VALUE_COUNT = 4
_OPEN_LABELME_SHAPES = ("point", "points", "line", "linestrip")


def parse_json_boxes(
    path: Path, document: Any, matcher: PhotoMatcher, box_classes: Collection[str]
) -> list[BoxSet]:
    """Parse a Label Studio, LabelMe or COCO document that was read from `path`."""
    with wrap_export_errors(path):
        if isinstance(document, list):
            return parse_studio_boxes(
                path, normalize_json_export(path, document), matcher, box_classes
            )
        if "shapes" in document:
            return [_parse_labelme(path, document, matcher)]
        return list(parse_coco(path, document))


def parse_coco(path: Path, document: Json) -> Iterator[BoxSet]:
    """Yield a set for each image that has boxes, in pixels."""
    # globox would drop each box's `source`, and reject Label Studio's images that have no size.
    class_names = {category["id"]: category["name"] for category in document.get("categories", [])}
    images = {image["id"]: image for image in document["images"]}
    boxes_by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        x, y, width, height = map(float, annotation["bbox"])
        class_name = str(class_names[annotation["category_id"]]) if class_names else ""
        source = BoxSource.MODEL if annotation.get("source") == "model" else BoxSource.PERSON
        boxes_by_image_id[annotation["image_id"]].append(
            ImportedBox(class_name, Box(x, y, x + width, y + height), source)
        )
    is_studio_export = (document.get("info") or {}).get("contributor") == "Label Studio"
    # Label Studio lists a photo once per annotation, newest first, and the last set takes effect.
    for image_id, boxes in reversed(boxes_by_image_id.items()):
        image = images[image_id]
        file_name = str(image["file_name"])
        is_from_studio = is_studio_export or bool(parse_upload_key(file_name))
        yield BoxSet(
            path,
            attach_key(file_name, image.get("photo_key")),
            boxes,
            size=_parse_size(image.get("width"), image.get("height")),
            lacks_item_ids=is_from_studio,
            image_url=file_name if is_from_studio else "",
        )


def parse_studio_boxes(
    path: Path, tasks: Sequence[ExportedTask], matcher: PhotoMatcher, box_classes: Collection[str]
) -> list[BoxSet]:
    """Return the tooth marks of each annotation whose label is not unmarked or unusable."""
    vocabulary = LabelVocabulary()
    question = select_question(infer_choice_controls(tasks), vocabulary)
    schema = infer_schema(tasks, question, vocabulary, include_boxes=True, box_classes=box_classes)
    if schema.box_control is None:
        return []
    box_sets = []
    for task in tasks:
        annotation = parse_exported_annotation(task, schema)
        if annotation.boxes and annotation.kind not in (LabelKind.UNMARKED, LabelKind.UNUSABLE):
            box_sets.append(
                BoxSet(
                    path,
                    task.find_photo_reference(matcher),
                    [ImportedBox(None, mark.box, mark.source) for mark in annotation.boxes],
                    lacks_item_ids=not any("id" in item for item in task.shapes),
                    image_url=task.image_url,
                )
            )
    return box_sets


def read_voc(path: Path, matcher: PhotoMatcher, encoding: str) -> BoxSet:
    """Read a Pascal VOC file, whose boxes are in pixels."""
    text = read_box_text(path, encoding, _MAX_BOX_FILE_BYTES)
    try:
        root = ElementTree.fromstring(text.lstrip(), forbid_dtd=True)
        if root.tag.lower() != "annotation":
            raise ValueError(f"its root element is <{root.tag}>, not <annotation>")
        boxes = list(map(_parse_voc_object, root.iter("object")))
        size = _parse_size(root.findtext("size/width"), root.findtext("size/height"))
    except (ElementTree.ParseError, ValueError) as error:
        raise _build_format_error(path, "Pascal VOC", error) from None
    return BoxSet(
        path, _find_photo_reference(path, matcher, root.findtext("filename")), boxes, size
    )


def read_yolo(
    path: Path, matcher: PhotoMatcher, class_names: Mapping[str, str], encoding: str
) -> BoxSet:
    """Read a YOLO label file. A line with a confidence is a detector's box, not an annotator's.

    Args:
        path: The file, with one box or polygon per line in normalized coordinates.
        matcher: Finds the photo that the file is named after.
        class_names: The name of each class index. Other indices are used as names.
        encoding: The file's text encoding.
    """
    boxes, text = [], read_box_text(path, encoding, _MAX_BOX_FILE_BYTES)
    for line_number, line in enumerate(text.splitlines(), start=1):
        try:
            if line.strip():
                boxes.append(_parse_yolo_line(line, class_names))
        except ValueError as error:
            raise _build_format_error(path, "YOLO", f"line {line_number}: {error}") from None
    return BoxSet(path, _find_photo_reference(path, matcher), boxes)


def read_class_list(path: Path, encoding: str) -> dict[str, str]:
    """Read YOLO's class names, by class index, from a text or YAML file."""
    text = read_box_text(path, encoding, _MAX_CLASS_LIST_BYTES)
    if path.suffix != ".yaml":
        return {str(index): name.strip() for index, name in enumerate(text.splitlines())}
    try:
        # Unlike SafeLoader, BaseLoader does not expand merge keys, and "yes" remains a string.
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise _build_format_error(path, "YAML", error) from None
    names = document.get("names") if isinstance(document, dict) else None
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    # Converting a nested value to text would expand its aliases.
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise _build_format_error(path, "a list of classes", "`names` is not a list of names")
    return names


def _parse_voc_object(element: Element) -> ImportedBox:
    def get_text(tag: str) -> str:
        if (text := element.findtext(tag)) is None:
            raise ValueError(f"an object has no <{tag}>")
        return text.strip()

    points = [[get_text(f"bndbox/{axis}{end}") for axis in "xy"] for end in ("min", "max")]
    return ImportedBox(get_text("name"), _compute_bounds(points))


def _parse_yolo_line(line: str, class_names: Mapping[str, str]) -> ImportedBox:
    """Parse a class, then x, y, width and height or a polygon, and then an optional confidence."""
    class_index, *words = line.split()
    if len(words) < _YOLO_BOX_VALUE_COUNT:
        raise ValueError("it needs a class, x, y, width and height, separated by spaces")
    values = list(map(float, words))
    has_confidence = len(values) % 2 == 1
    coordinates = values[:-1] if has_confidence else values
    if not all(-_YOLO_TOLERANCE <= value <= 1 + _YOLO_TOLERANCE for value in coordinates):
        raise ValueError("its coordinates must be fractions of the photo's size, from 0 to 1")
    if len(coordinates) == _YOLO_BOX_VALUE_COUNT:
        x, y, width, height = coordinates
        box = Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        box = _compute_bounds(list(zip(coordinates[::2], coordinates[1::2], strict=True)))
    with suppress(ValueError):  # NumPy writes the index as a float.
        class_index = f"{float(class_index):g}"
    source = BoxSource.MODEL if has_confidence else BoxSource.PERSON
    return ImportedBox(class_names.get(class_index, class_index), box, source)


def _parse_labelme(path: Path, document: Json, matcher: PhotoMatcher) -> BoxSet:
    try:
        boxes = list(map(_parse_labelme_shape, document["shapes"]))
        size = _parse_size(document.get("imageWidth"), document.get("imageHeight"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _build_format_error(path, "LabelMe", repr(error)) from None
    photo_reference = _find_photo_reference(path, matcher, document.get("imagePath"))
    return BoxSet(path, photo_reference, boxes, size)


def _parse_labelme_shape(shape: Json) -> ImportedBox:
    points = shape["points"]
    if shape.get("shape_type") == "circle":
        (x, y), radius = points[0], math.dist(*points)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    elif shape.get("shape_type") in _OPEN_LABELME_SHAPES:
        points = points[:1]  # `normalize_boxes` reports the empty box.
    return ImportedBox(str(shape["label"]), _compute_bounds(points))


def _compute_bounds(points: Sequence[Sequence[float | str]]) -> Box:
    xs, ys = (list(map(float, values)) for values in zip(*points, strict=True))
    if not all(map(math.isfinite, xs + ys)):
        raise ValueError("a coordinate is not a number")
    return Box(min(xs), min(ys), max(xs), max(ys))


def _parse_size(width: Any, height: Any) -> tuple[float, float]:
    """Parse a declared size. A missing value becomes zero, which means unknown."""
    return float(width or 0), float(height or 0)


def _find_photo_reference(
    path: Path, matcher: PhotoMatcher, declared_name: str | None = None
) -> str:
    """Identify the photo of a per-photo box file.

    The file's path takes precedence over `declared_name` in its content, which is stale after
    both files have been renamed.
    """
    parts = path.with_suffix("").parts
    references = ["/".join(parts[start:]) for start in range(len(parts))]
    if declared_name:
        references.append(declared_name)
    unique_references = (text for text in references if len(matcher.find_matches(text)) == 1)
    return next(unique_references, declared_name or path.stem)


def _build_format_error(path: Path, format_name: str, error: Exception | str) -> WsmialError:
    return WsmialError(
        f"{path} cannot be read as {format_name}: {error}. Correct it, or move it away."
    )
