"""Composite images: real tongues pasted into real portraits, scenes and frames.

A portrait directory contains `scenes/`, `faces/` and `faces.csv`. The columns `file,left,top,width`
of that table give each face's bounding square in pixels, from the eyebrows to the chin.
"""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps, ImageStat

from benchmarks.data import load_mask
from wsmial_core.boxes import FULL_IMAGE_BOX, Box
from wsmial_core.features.detector import compute_mask_bounds
from wsmial_core.features.transforms import crop_and_resize

BlendMode = Literal["feathered", "masked", "opaque"]
"""Pastes the mouth with soft edges, only the tongue, or the whole photo with hard edges."""

_BLEND_MODES: list[BlendMode] = ["feathered", "masked", "opaque"]
_IMAGE_SIZES = [(960, 1280), (960, 1280), (810, 1440), (1280, 960)]


@dataclass(frozen=True)
class ImageWithTongueBox:
    """An image, and the true bounds of its tongue if it has one."""

    image: Image.Image
    tongue_box: Box | None = None


def generate_portraits(
    portrait_directory: Path, photo_paths: Sequence[Path | None], seed: int = 0
) -> Iterator[ImageWithTongueBox]:
    """Paste each photo into a face, with its tongue at 15% to 30% of the image's width.

    A path of None yields the face without a tongue.
    """
    rng = np.random.default_rng(seed)
    with (portrait_directory / "faces.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for photo_path, row in zip(photo_paths, cycle(rows)):
        portrait = Image.open(portrait_directory / "faces" / row["file"]).convert("RGB")
        face_left, face_top, face_width = (float(row[name]) for name in ("left", "top", "width"))
        size, tongue_width = _IMAGE_SIZES[rng.integers(len(_IMAGE_SIZES))], rng.uniform(0.15, 0.3)
        # A tongue is about a third as wide as its face. Larger ratios test scale robustness.
        crop_width = face_width * rng.uniform(0.3, 0.5) / tongue_width
        crop_height = crop_width * size[1] / size[0]
        x, y = rng.uniform(0.35, 0.65), rng.uniform(0.42, 0.6)
        left = face_left + face_width / 2 - x * crop_width
        top = face_top + 0.76 * face_width - y * crop_height
        pixel_box = Box(left, top, left + crop_width, top + crop_height)
        crop_box = pixel_box.to_crop_coordinates(Box(0, 0, *portrait.size))
        image = crop_and_resize(portrait, crop_box, min(size)).resize(size)
        blend_mode = _BLEND_MODES[rng.integers(len(_BLEND_MODES))]
        if photo_path:
            yield _paste_tongue(image, photo_path, (x, y), tongue_width, blend_mode)
        else:
            yield ImageWithTongueBox(image)


def generate_scenes(
    portrait_directory: Path, photo_paths: Sequence[Path | None], seed: int = 0
) -> Iterator[ImageWithTongueBox]:
    """Paste each photo at a random position in a scene, as `generate_portraits` does in a face."""
    rng = np.random.default_rng(seed)
    scene_paths = sorted((portrait_directory / "scenes").iterdir())
    for photo_path, scene_path in zip(photo_paths, cycle(scene_paths)):
        size = _IMAGE_SIZES[rng.integers(len(_IMAGE_SIZES))]
        image = ImageOps.fit(Image.open(scene_path).convert("RGB"), size)
        x, y, tongue_width = rng.uniform([0.2, 0.1, 0.15], [0.8, 0.55, 0.3]).tolist()
        if photo_path:
            yield _paste_tongue(image, photo_path, (x, y), tongue_width, "opaque")
        else:
            yield ImageWithTongueBox(image)


def paste_into_frame(frame_path: Path, photo_path: Path) -> ImageWithTongueBox:
    """Paste a photo over the mouth in a frame, matching its tongue's width and brightness."""
    image = Image.open(frame_path).convert("RGB")
    bounds = compute_mask_bounds(load_mask(frame_path))
    position = (bounds.left + bounds.right) / 2, max(bounds.top - 0.03, 0.02)
    gain = _compute_tongue_brightness(frame_path) / _compute_tongue_brightness(photo_path)
    return _paste_tongue(image, photo_path, position, bounds.width, "feathered", gain)


def make_cutout(image: Image.Image, mask: Image.Image, background: str) -> Image.Image:
    """Crop `image` to `mask`, and replace the rest with a color name or "transparent"."""
    image = image.convert("RGB").resize(mask.size)
    if background == "transparent":
        image.putalpha(mask)
    else:
        image = Image.composite(image, Image.new("RGB", mask.size, background), mask)
    return image.crop(mask.getbbox())


def _compute_tongue_brightness(photo_path: Path) -> float:
    return ImageStat.Stat(Image.open(photo_path).convert("L"), load_mask(photo_path)).mean[0]


def _paste_tongue(
    image: Image.Image,
    photo_path: Path,
    position: tuple[float, float],
    tongue_width: float,
    blend_mode: BlendMode,
    gain: float = 1,
) -> ImageWithTongueBox:
    """Paste a photo into `image` in place, scaled down further if its tongue would not fit.

    `position` is the midpoint of the tongue's top edge. It and `tongue_width` are normalized.
    """
    photo, mask = Image.open(photo_path).convert("RGB"), load_mask(photo_path)
    (x, y), bounds = position, compute_mask_bounds(mask)
    scale = min(
        tongue_width * image.width / (bounds.width * photo.width),
        (0.97 - y) * image.height / (bounds.height * photo.height),
    )
    size = width, height = round(photo.width * scale), round(photo.height * scale)
    alpha = Image.new("L", size, 255) if blend_mode == "opaque" else mask.resize(size)
    if blend_mode == "feathered":
        inner_corners = FULL_IMAGE_BOX.expand_edges(-0.04, -0.04).to_pixels(size)
        ImageDraw.Draw(alpha).rounded_rectangle(inner_corners, width // 5, 255)
    alpha = alpha.filter(ImageFilter.BoxBlur(width / (30 if blend_mode == "feathered" else 150)))
    left = round(x * image.width - width * (bounds.left + bounds.right) / 2)
    top = round(y * image.height - height * bounds.top)
    image.paste(photo.resize(size).point(lambda level: level * gain), (left, top), alpha)
    pixel_box = Box(left, top, left + width, top + height)
    photo_box = pixel_box.to_crop_coordinates(Box(0, 0, *image.size))
    return ImageWithTongueBox(image, bounds.to_image_coordinates(photo_box))
