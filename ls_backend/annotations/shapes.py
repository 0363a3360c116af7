"""Recognition of the shapes in a result, and computation of their bounding boxes.

A shape is recognized by its `value`, since flat exports omit the item's `type`.
"""

import cmath
import math
from collections.abc import Mapping
from typing import Any

from wsmial_core.boxes import Box

RECTANGLE_KEYS = ("x", "y", "width", "height")
ANSWER_KEYS = ("choices", "taxonomy", "text", "rating", "number", "datetime")
# Rectangles, ellipses and key points have `x`. Then come polygons, vectors, brushes and bitmasks.
_GEOMETRY_KEYS = ("x", "points", "vertices", "rle", "imageDataURL")


def has_geometry(value: Mapping[str, Any]) -> bool:
    """Return whether an item's `value` is a shape, or an answer about one."""
    return not value.keys().isdisjoint(_GEOMETRY_KEYS)


def is_shape(value: Any) -> bool:
    """Return whether an item's `value` is a drawn shape, and not an answer about one."""
    return isinstance(value, dict) and has_geometry(value) and value.keys().isdisjoint(ANSWER_KEYS)


def is_rectangle(value: Mapping[str, Any]) -> bool:
    """Return whether an item's `value` has all of `RECTANGLE_KEYS`."""
    return all(key in value for key in RECTANGLE_KEYS)


def parse_bounds(item: Mapping[str, Any]) -> Box | None:
    """Return the axis-aligned bounds of a rectangle, ellipse, polygon or vector item.

    Returns:
        None for any other shape, and for geometry that is invalid or empty.
    """
    try:
        image_width = float(item.get("original_width") or 1)
        aspect_ratio = image_width / float(item.get("original_height") or 1)
        points = _list_extreme_points(item["value"], aspect_ratio)
        xs, ys = [float(x) / 100 for x, _ in points], [float(y) / 100 for _, y in points]
        box = Box(min(xs), min(ys), max(xs), max(ys)).clip_to_image()
    except KeyError, TypeError, ValueError, ArithmeticError:
        return None
    return box if all(map(math.isfinite, xs + ys)) and box.area > 0 else None


def _list_extreme_points(
    value: Mapping[str, Any], aspect_ratio: float
) -> list[tuple[float, float]]:
    """List (x, y) points in percent that have the same bounds as the shape.

    Label Studio rotates a shape about (x, y) in pixel space. That is a rectangle's corner, and an
    ellipse's center.
    """
    if "points" in value:
        return [(x, y) for x, y in value["points"]]
    if "vertices" in value:
        return [(vertex["x"], vertex["y"]) for vertex in value["vertices"]]
    rotation = cmath.rect(1, math.radians(float(value.get("rotation") or 0)))
    if "radiusX" in value:
        x_axis = float(value["radiusX"]) * aspect_ratio * rotation
        y_axis = float(value["radiusY"]) * 1j * rotation
        extent = complex(math.hypot(x_axis.real, y_axis.real), math.hypot(x_axis.imag, y_axis.imag))
        offsets = [-extent, extent]
    else:
        width, height = float(value["width"]) * aspect_ratio, float(value["height"])
        offsets = [complex(dx, dy) * rotation for dx in (0, width) for dy in (0, height)]
    x, y = float(value["x"]), float(value["y"])
    return [(x + offset.real / aspect_ratio, y + offset.imag) for offset in offsets]
