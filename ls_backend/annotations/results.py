"""Parsing and construction of the items of a Label Studio result: choices and shapes.

Label Studio does not validate the results of annotations, so the parsers accept any JSON value.
"""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from ls_backend.annotations.shapes import RECTANGLE_KEYS, is_rectangle, is_shape, parse_bounds
from ls_backend.label_config.box_control import BoxControl, is_other_mark_label
from ls_backend.label_config.parser import ChoicePath, ConfigError, Option
from ls_backend.label_config.question import Question, mentions_teeth
from ls_backend.label_config.schema import LabelSchema
from ls_backend.studio.records import Json
from wsmial_core.boxes import Box, BoxSource
from wsmial_core.labels.vocabulary import Label, LabelKind, parse_binary_label
from wsmial_core.messages import msg
lazy from wsmial_core.model import Prediction

Item = Mapping[str, Any]
CHOICE_KEYS = ("choices", "taxonomy")
ITEM_ID_PREFIX = "wsmial"
"""The prefix of every item id that this backend creates, and the id of an untagged choice item."""
IMPORTED_LABEL_KEY = "wsmial_imported"
"""The key in an item's `meta` that holds an imported label, for which there may be no choice."""

_BOX_ID_PATTERN = re.compile(rf"{ITEM_ID_PREFIX}[0-9a-f]{{8}}")


@dataclass(frozen=True)
class Region:
    """A shape in a result.

    Attributes:
        id: The result item's id.
        box: Its bounding box, or None if it is a key point or a mask, or its geometry is invalid.
        source: Whether the annotator drew it or accepted it from a prefill.
        is_mark: Whether it is a tooth mark. None if its label is missing, or has been removed from
            the config and cannot be classified.
    """

    id: str
    box: Box | None
    source: BoxSource
    is_mark: bool | None

    @classmethod
    def from_item(cls, item: Item, is_mark: bool | None) -> Self:
        """Parse a shape item."""
        box = parse_bounds(item)
        source = parse_box_source(item) if box else BoxSource.PERSON
        return cls(str(item.get("id")), box, source, is_mark)


def parse_items(result: Any) -> list[Item]:
    """Return the items of a result that are objects and have an object as their `value`."""
    items = (item for item in _as_list(result) if isinstance(item, dict))
    return [item for item in items if isinstance(item.get("value"), dict)]


def get_control_name(item: Item) -> str:
    """Return the name of the control that produced an item."""
    return str(item.get("from_name"))


def get_choice_paths(item: Item, *keys: str) -> list[ChoicePath]:
    """Return the entries under `keys` in an item's value. A scalar becomes a path of length 1."""
    entries = (entry for key in keys for entry in _as_list(item["value"].get(key)))
    return [path for entry in entries if (path := tuple(map(str, _as_list(entry))))]


def get_box_labels(item: Item) -> list[str]:
    """Return the labels of a shape item, such as its `rectanglelabels` or `polygonlabels`."""
    keys = (key for key in item["value"] if key.endswith("labels"))
    return [path[-1] for path in get_choice_paths(item, *keys)]


def parse_imported_label(items: Sequence[Item]) -> Label | None:
    """Return the label that `build_imported_result` stored in the items, if any."""
    for item in items:
        meta = item.get("meta")
        match meta.get(IMPORTED_LABEL_KEY) if isinstance(meta, dict) else None:
            case {"kind": "marked", "grade": str(grade)}:
                return Label(LabelKind.MARKED, grade)
            case {"kind": "marked" | "unmarked" | "unusable" as kind}:
                return Label(LabelKind(kind))
    return None


def parse_box_source(item: Item) -> BoxSource:
    """Return ACCEPTED if a valid shape item is an unchanged prefill, and otherwise PERSON.

    The editor does not update `origin` when a coordinate is typed, so the geometry hash in the id
    takes precedence over it.
    """
    item_id, value = str(item.get("id")), item["value"]
    if _BOX_ID_PATTERN.fullmatch(item_id) and is_rectangle(value):
        is_unchanged = item_id == _compute_box_id(value) and not value.get("rotation")
    else:
        is_unchanged = item.get("origin") == "prediction"
    return BoxSource.ACCEPTED if is_unchanged else BoxSource.PERSON


def parse_regions(items: Sequence[Item], schema: LabelSchema) -> Iterator[Region]:
    """Parse all labeled shapes, and then the unlabeled ones that may be tooth marks."""
    box_control = schema.box_control
    if box_control is None:
        return
    shapes = [(item, get_box_labels(item)) for item in items if is_shape(item["value"])]
    labeled_shapes = [(item, labels) for item, labels in shapes if labels]
    for item, labels in labeled_shapes:
        control_name = get_control_name(item)
        flags = {_is_mark_label(control_name, label, box_control, schema) for label in labels}
        yield Region.from_item(item, is_mark=True in flags or (None if None in flags else False))
    # The editor allows drawing with a Rectangle, Ellipse or Polygon tag while no label is selected.
    control = schema.controls.get(box_control.name)
    has_only_mark_labels = control is None or len(control.options) == len(box_control.labels)
    labeled_ids = [item.get("id") for item, _ in labeled_shapes]
    for item, labels in shapes:
        if labels or item.get("id") in labeled_ids:
            continue
        if get_control_name(item) in (box_control.name, box_control.rectangle_name):
            yield Region.from_item(item, is_mark=has_only_mark_labels or None)
        elif not is_rectangle(item["value"]):
            # A separate Labels tag applies to the shapes of every drawing tool.
            is_mark = has_only_mark_labels and box_control.rectangle_name is not None
            yield Region.from_item(item, is_mark=is_mark or None)


def build_prediction_result(
    prediction: Prediction, image_size: tuple[int, int] | None, schema: LabelSchema
) -> list[Json]:
    """Build the result that prefills the editor. It is empty if the prediction has no label.

    Args:
        prediction: The model's output.
        image_size: The upright photo's (width, height) in pixels, if known.
        schema: The project's schema.
    """
    items: list[Json] = []
    if prediction.marked is None:
        return items
    if question := schema.question:
        option = (
            question.find_nearest_grade_option(prediction.grade)
            if prediction.marked
            else question.unmarked[0]
        )
        items.append(_build_choice_item(question, option))
    if (box_control := schema.box_control) and not box_control.required_questions:
        for box in prediction.boxes:
            items += _build_rectangle_items(box, image_size, box_control)
    return [{**item, "to_name": schema.image_name} for item in items]


def build_imported_result(label: Label, schema: LabelSchema) -> list[Json]:
    """Build the result of an annotation for a label from another source, such as a table.

    If no choice matches the label exactly, none is selected. `parse_annotation` still recovers the
    label from the item's `meta`.

    Raises:
        ConfigError: The schema has no question.
    """
    question = schema.question
    if question is None:
        raise ConfigError(
            msg("This project has no Choices to hold labels. Add them, or omit --labels.")
        )
    options_by_kind = {
        LabelKind.MARKED: question.ungraded if question.grades else question.marked,
        LabelKind.UNMARKED: question.unmarked,
        LabelKind.UNUSABLE: question.unusable,
    }
    grade_option = question.find_grade_option(label.grade) if label.grade and label.marked else None
    option = grade_option or next(iter(options_by_kind[label.kind]), None)
    item = _build_choice_item(question, option)
    meta = {IMPORTED_LABEL_KEY: asdict(label)}
    return [{**item, "to_name": schema.image_name, "origin": "manual", "meta": meta}]


def tag_result(result: list[Json]) -> list[Json]:
    """Give the choice item an id that hashes the whole result, to identify the prefill."""
    checksum = zlib.crc32(repr([item["value"] for item in result]).encode())
    choice_id = f"{ITEM_ID_PREFIX}-{checksum:08x}"
    return [{**item, "id": choice_id} if item["id"] == ITEM_ID_PREFIX else item for item in result]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_mark_label(
    control_name: str, label: str, box_control: BoxControl, schema: LabelSchema
) -> bool | None:
    is_box_control = control_name in (box_control.name, box_control.rectangle_name)
    if is_box_control and any(label in option.names for option in box_control.labels):
        return True
    control = schema.controls.get(control_name)
    if control and not is_box_control:
        option = next(
            (option for option in control.options if label in option.names), Option(label)
        )
        is_mark = is_other_mark_label(control, option, box_control.labels, schema.mapping)
        return is_mark and control.to_name == schema.image_name
    if control and any(label in option.names for option in control.options):
        return False
    # The label or its control has been removed from the config.
    if mapped_kind := schema.mapping.get_kind([label]):
        return mapped_kind is LabelKind.MARKED
    is_mark_by_default = parse_binary_label(label) and (is_box_control or mentions_teeth(label))
    return True if is_mark_by_default or schema.history.get_label(control_name, (label,)) else None


def _build_choice_item(question: Question, option: Option | None) -> Json:
    control = question.control
    choices = [list(option.path) if control.nested else option.stored_value] if option else []
    return {
        "id": ITEM_ID_PREFIX,
        "from_name": control.name,
        "type": control.tag,
        "value": {control.tag: choices},
    }


def _build_rectangle_items(
    box: Box, image_size: tuple[int, int] | None, box_control: BoxControl
) -> list[Json]:
    """Build one item, or two with the same id for separate Rectangle and Labels tags."""
    geometry = {**box.in_percent(), "rotation": 0}
    common_fields: Json = {
        "id": _compute_box_id(geometry),
        "image_rotation": 0,
        "score": round(box.score, 3),
    }
    if image_size:
        common_fields |= {"original_width": image_size[0], "original_height": image_size[1]}
    tag = "labels" if box_control.rectangle_name else "rectanglelabels"
    labeled_value = {**geometry, tag: [box_control.label.stored_value]}
    items = [{"from_name": box_control.name, "type": tag, "value": labeled_value}]
    if rectangle_name := box_control.rectangle_name:
        items.insert(0, {"from_name": rectangle_name, "type": "rectangle", "value": geometry})
    return [common_fields | item for item in items]


def _compute_box_id(value: Item) -> str:
    """Hash a rectangle's geometry. An item's id survives edits, so a mismatch reveals an edit."""
    geometry = ",".join(str(round(float(value[key]) * 8 + 1 / 16)) for key in RECTANGLE_KEYS)
    return f"{ITEM_ID_PREFIX}{zlib.crc32(geometry.encode()):08x}"
