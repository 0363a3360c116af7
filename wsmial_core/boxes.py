"""Bounding boxes: their geometry, their comparison and their source."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

Corners = tuple[float, float, float, float]
"""The left, top, right and bottom edges."""
# The boxes of adjacent marks overlap only at a corner, which is less than this fraction.
_SAME_MARK_OVERLAP = 1 / 3


@dataclass(frozen=True)
class Box:
    """An axis-aligned rectangle in normalized coordinates (0 to 1) of the upright photo."""

    left: float
    top: float
    right: float
    bottom: float
    score: float = 1.0

    @classmethod
    def from_percent(cls, x: float, y: float, width: float, height: float) -> Self:
        """Create a box from its top-left corner and its size, in percent of the photo."""
        return cls(x / 100, y / 100, (x + width) / 100, (y + height) / 100)

    @property
    def corners(self) -> Corners:
        return self.left, self.top, self.right, self.bottom

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    def in_percent(self) -> dict[str, float]:
        """Return `x`, `y`, `width` and `height` in percent, clipped to the photo."""
        # Multiples of 1/64 are exact in binary, so x + width cannot round to just over 100.
        edges = self.clip_to_image().corners
        left, top, right, bottom = (round(edge * 6400) / 64 for edge in edges)
        return {"x": left, "y": top, "width": right - left, "height": bottom - top}

    def to_pixels(self, size: tuple[int, int]) -> Corners:
        """Return the edges in pixels of an image whose `size` is (width, height)."""
        return self.to_image_coordinates(Box(0, 0, *size)).corners

    def clip_to_image(self) -> Self:
        """Return a copy with each edge clamped to [0, 1]."""
        left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in self.corners)
        return type(self)(left, top, right, bottom, self.score)

    def expand_edges(self, x_fraction: float, y_fraction: float) -> Box:
        """Move each edge outward by `x_fraction` of the width or `y_fraction` of the height."""
        relative_box = Box(-x_fraction, -y_fraction, 1 + x_fraction, 1 + y_fraction, self.score)
        return relative_box.to_image_coordinates(self)

    def to_image_coordinates(self, crop_box: Box) -> Self:
        """Convert from normalized coordinates of `crop_box` to coordinates of the image."""
        return type(self)(
            left=crop_box.left + self.left * crop_box.width,
            top=crop_box.top + self.top * crop_box.height,
            right=crop_box.left + self.right * crop_box.width,
            bottom=crop_box.top + self.bottom * crop_box.height,
            score=self.score,
        )

    def to_crop_coordinates(self, crop_box: Box) -> Self:
        """Convert from coordinates of the image to normalized coordinates of `crop_box`."""
        return type(self)(
            left=(self.left - crop_box.left) / crop_box.width,
            top=(self.top - crop_box.top) / crop_box.height,
            right=(self.right - crop_box.left) / crop_box.width,
            bottom=(self.bottom - crop_box.top) / crop_box.height,
            score=self.score,
        )


FULL_IMAGE_BOX = Box(0, 0, 1, 1)


class BoxSource(StrEnum):
    """The origin of a box."""

    PERSON = "person"
    """An annotator drew or moved it."""
    ACCEPTED = "accepted"
    """The model predicted it, and an annotator submitted it unchanged."""
    MODEL = "model"
    """The model predicted it, and no annotator has reviewed it."""


@dataclass(frozen=True)
class SourcedBox:
    """A box with its origin."""

    box: Box
    source: BoxSource


@dataclass(frozen=True)
class BoxCorrections:
    """An annotator's edits to the boxes of one photo."""

    drawn: tuple[Box, ...] = ()
    deleted: tuple[Box, ...] = ()
    accepted: tuple[Box, ...] = ()
    """Predicted boxes submitted unchanged. They are neither positive nor negative examples."""

    @property
    def retained(self) -> tuple[Box, ...]:
        """The boxes that the submitted annotation contains."""
        return self.drawn + self.accepted

    @property
    def rejected(self) -> tuple[Box, ...]:
        """The deleted boxes that are false positives.

        A deleted box on the same mark as a retained box was redrawn or was a duplicate.
        """
        return tuple(
            box
            for box in self.deleted
            if not any(is_same_mark(box, retained_box) for retained_box in self.retained)
        )


def compute_intersection_area(first: Box, second: Box) -> float:
    """Return the area that both boxes cover."""
    width = min(first.right, second.right) - max(first.left, second.left)
    height = min(first.bottom, second.bottom) - max(first.top, second.top)
    return max(width, 0) * max(height, 0)


def is_same_mark(first: Box, second: Box) -> bool:
    """Return whether the intersection exceeds one third of the smaller box's area."""
    smaller_area = min(first.area, second.area)
    return compute_intersection_area(first, second) > _SAME_MARK_OVERLAP * smaller_area


def compute_iou(first: Box, second: Box) -> float:
    """Return the intersection over union, or 1.0 if neither box has an area."""
    intersection_area = compute_intersection_area(first, second)
    union_area = first.area + second.area - intersection_area
    return intersection_area / union_area if union_area else 1.0


def compute_corner_distance(first: Box, second: Box) -> float:
    """Return the largest absolute difference between corresponding edges."""
    return max(abs(a - b) for a, b in zip(first.corners, second.corners, strict=True))


def rotate_box(box: Box, quarter_turns: int) -> Box:
    """Return the position of `box` after counterclockwise `quarter_turns` of its image."""
    for _ in range(quarter_turns % 4):
        box = Box(box.top, 1 - box.right, box.bottom, 1 - box.left, box.score)
    return box


def apply_exif_orientation(box: Box, orientation: int) -> Box:
    """Map `box` from the stored image to the upright image, for an EXIF orientation (1 to 8)."""
    left, top, right, bottom = box.corners
    if orientation >= 5:
        left, top, right, bottom = top, left, bottom, right
    if orientation in (2, 3, 6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (3, 4, 7, 8):
        top, bottom = 1 - bottom, 1 - top
    return Box(left, top, right, bottom)
