"""The common representation of imported boxes, and its conversion to normalized coordinates."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from wsmial_core.boxes import Box, BoxSource, apply_exif_orientation
from wsmial_core.errors import PhotoError, WsmialError
from wsmial_core.labels.vocabulary import normalize_text, parse_binary_label
from wsmial_core.messages import format_truncated_list, msg
from wsmial_core.photos.decoding import get_exif_orientation, get_upright_size, open_photo
from wsmial_core.photos.folder import read_photo_file

_UPRIGHT_ORIENTATION = 1
# This EXIF orientation and the higher ones swap the width and the height.
_FIRST_TRANSPOSED_ORIENTATION = 5
_ASPECT_RATIO_TOLERANCE = 0.005
_STRETCH_TOLERANCE = 0.02


@dataclass(frozen=True)
class ImportedBox:
    """A box of any class from a box file."""

    class_name: str | None
    """None if the parser has already selected the box as a tooth mark."""
    box: Box
    source: BoxSource = BoxSource.PERSON


@dataclass(frozen=True)
class BoxSet:
    """The boxes that one file defines for one photo.

    Attributes:
        path: The box file.
        photo_reference: The photo's name or URL, for `PhotoMatcher`.
        boxes: The boxes, in pixels if `size` is set, and otherwise in normalized coordinates.
        size: The width and height in pixels that the file declares. Zero means unknown.
        lacks_item_ids: Whether it is a Label Studio export without item ids. Its boxes were drawn
            in a browser, hence on the upright photo, and prefills are not identified.
        image_url: The URL of the image that Label Studio displayed.
    """

    path: Path
    photo_reference: str
    boxes: list[ImportedBox]
    size: tuple[float, float] | None = None
    lacks_item_ids: bool = False
    image_url: str = ""

    @property
    def is_size_unknown(self) -> bool:
        """Whether the boxes are in pixels, but the file declares no usable size."""
        return self.size is not None and min(self.size) <= 0

    def normalize_boxes(
        self, photo_path: Path | None, warn: Callable[[str], None]
    ) -> list[ImportedBox]:
        """Return the non-empty boxes in normalized coordinates of the upright photo.

        Args:
            photo_path: The photo, for its size and EXIF orientation.
            warn: Receives a message if boxes are rotated, stretched or left out.

        Raises:
            WsmialError: If a size or coordinate is invalid, or the declared size is that of the
                rotated photo.
        """
        frame_size, orientation = self._infer_frame(photo_path, warn)
        if min(frame_size) <= 0:
            warn(f"Left out the boxes of {self.photo_reference}: its size is unknown.")
            return []
        if orientation > _UPRIGHT_ORIENTATION:
            warn(
                f"Turned the boxes of {self.photo_reference}: they were drawn before its EXIF "
                "rotation."
            )
        normalized_boxes = []
        for imported in self.boxes:
            numbers = (*imported.box.corners, *frame_size)
            if not all(map(math.isfinite, numbers)):
                raise WsmialError(
                    f"{self.path}: a size or coordinate of {self.photo_reference} is not a number. "
                    "Correct it."
                )
            box = imported.box.to_crop_coordinates(Box(0, 0, *frame_size)).clip_to_image()
            if box.width > 0 and box.height > 0:
                is_prefill = self.lacks_item_ids and _is_on_prefill_grid(box)
                normalized_boxes.append(
                    replace(
                        imported,
                        box=apply_exif_orientation(box, orientation),
                        source=BoxSource.ACCEPTED if is_prefill else imported.source,
                    )
                )
        if omitted_count := len(self.boxes) - len(normalized_boxes):
            warn(
                f"Left out {omitted_count} shapes of {self.photo_reference}: they are points or "
                "lines, or lie outside the photo."
            )
        return normalized_boxes

    def _infer_frame(
        self, photo_path: Path | None, warn: Callable[[str], None]
    ) -> tuple[tuple[float, float], int]:
        """Return the size of the boxes' coordinate frame, and its EXIF orientation."""
        # Browsers ignore the EXIF orientation of a WebP image.
        is_webp = self.image_url.partition("?")[0].lower().endswith(".webp")
        needs_photo = bool(self.size) or is_webp
        try:
            image = open_photo(read_photo_file(photo_path)) if photo_path and needs_photo else None
        except PhotoError:
            image = None  # Feature extraction reports the error.
        if image is None:
            return self.size or (1, 1), _UPRIGHT_ORIENTATION
        orientation = get_exif_orientation(image)
        if self.is_size_unknown:
            if is_webp:
                return image.size, orientation
            return get_upright_size(image), _UPRIGHT_ORIENTATION
        if is_webp or not self.size:
            return self.size or (1, 1), orientation
        width, height = self.size
        upright_width, upright_height = get_upright_size(image)
        is_transposed = width != height and math.isclose(
            width * upright_width, height * upright_height, rel_tol=_ASPECT_RATIO_TOLERANCE
        )
        if not is_transposed:
            if not math.isclose(
                width * upright_height, height * upright_width, rel_tol=_STRETCH_TOLERANCE
            ):
                warn(
                    f"Stretched the boxes of {self.photo_reference}: they are for {width:g} x "
                    f"{height:g} pixels, but the photo is {upright_width} x {upright_height}. If "
                    "the photo was cropped, draw them again."
                )
            return self.size, _UPRIGHT_ORIENTATION
        if orientation < _FIRST_TRANSPOSED_ORIENTATION:
            raise WsmialError(
                f"{self.path}: the boxes of {self.photo_reference} are for {width:g} x {height:g} "
                f"pixels, but the photo is {upright_width} x {upright_height}. Turn it back, or "
                "remove its boxes."
            )
        # Label Studio declares the size before EXIF rotation, but exports the boxes after it.
        if self.lacks_item_ids or any(
            imported.box.right > width + 1 or imported.box.bottom > height + 1
            for imported in self.boxes
        ):
            return (height, width), _UPRIGHT_ORIENTATION
        return self.size, orientation


def collect_class_names(box_sets: Iterable[BoxSet]) -> set[str]:
    """Return the class names that occur in `box_sets`."""
    names = (imported.class_name for box_set in box_sets for imported in box_set.boxes)
    return {name for name in names if name is not None}


def select_mark_classes(class_names: Collection[str], requested_names: Collection[str]) -> set[str]:
    """Select the classes that denote a tooth mark.

    Args:
        class_names: The classes that occur. A class without a name is "" or its index.
        requested_names: The values of `--box-class`. If there are none, the built-in words are
            used, and a single class without a name is a tooth mark.

    Raises:
        WsmialError: If a requested class does not occur, or no class is known to be a tooth mark.
    """
    found_names = format_truncated_list([repr(name) for name in sorted(class_names)])
    if requested_names and class_names:
        for name in requested_names:
            if normalize_text(name) not in map(normalize_text, class_names):
                raise WsmialError(
                    msg(
                        "No box has the class {name!r}. The classes found are: {classes}. Correct "
                        "--box-class.",
                        name=name,
                        classes=found_names,
                    )
                )
        normalized_names = set(map(normalize_text, requested_names))
        return {name for name in class_names if normalize_text(name) in normalized_names}
    # A class index has no meaning, although "1" in a label table means marked.
    labels = {
        name: parse_binary_label(name) for name in class_names if name and not name.isdecimal()
    }
    if len(class_names) == 1 and not labels:
        return set(class_names)
    mark_classes = {name for name, marked in labels.items() if marked}
    if not mark_classes and any(labels.get(name) is None for name in class_names):
        raise WsmialError(
            msg(
                "No class of boxes is named as a tooth mark. The classes found are: {classes}. If "
                "one of them is, name it with --box-class NAME.",
                classes=found_names,
            )
        )
    return mark_classes


def _is_on_prefill_grid(box: Box) -> bool:
    """Return whether the box is an unmodified prefill, judging by its coordinates alone.

    `Box.in_percent` rounds prefills to multiples of 1/64 percent. Mouse or keyboard input is on
    that grid only if it is a round number, taken here as a multiple of 1/8 percent.
    """
    percentages = [100 * value for value in (box.left, box.top, box.width, box.height)]
    grid_values = box.in_percent().values()
    is_on_grid = all(
        math.isclose(percentage, grid_value, abs_tol=1e-6)
        for percentage, grid_value in zip(percentages, grid_values, strict=True)
    )
    return is_on_grid and any(value * 8 % 1 for value in grid_values)
