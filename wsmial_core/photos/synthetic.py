"""Generates synthetic tongues with known marks, for the demo, the tests and the detector.

The order of the random draws determines the image of each seed. The detector's probes and the int8
calibration depend on those images.
"""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from wsmial_core.boxes import Box

MARKED_FRACTION = 0.4
_FloatArray = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class SyntheticMark:
    """The ground truth of one tooth mark."""

    box: Box
    is_at_tip: bool
    is_large: bool


@dataclass(frozen=True)
class SyntheticTongue:
    """A generated image with its ground truth."""

    image: Image.Image
    mask: NDArray[np.bool_]
    """The tongue's pixels, of shape (height, width)."""
    marks: list[SyntheticMark]


def generate_tongue(
    seed: int, *, marked: bool | None = None, full_frame: bool = False, has_tongue: bool = True
) -> SyntheticTongue:
    """Generate one image, deterministically.

    Args:
        seed: Determines the shape, colors, lighting and marks.
        marked: Whether the tongue has marks. If None, it has with probability `MARKED_FRACTION`.
        full_frame: Whether to show the chin and the background in addition to the mouth.
        has_tongue: If False, the image shows only a face or a background.
    """
    rng = np.random.default_rng(seed)
    sampled_marked = rng.random() < MARKED_FRACTION
    length = rng.uniform(0.75, 1.35)
    canvas = _create_canvas(rng, length, full_frame)
    tongue_color = np.array([215, 135, 145]) + rng.normal(0, 9, 3) + rng.normal(0, 12)
    _render_background(canvas)
    if has_tongue or rng.random() < 0.6:
        _render_face(canvas, tongue_color, is_mouth_closed=not has_tongue and rng.random() < 0.6)
    mask, marks = np.zeros_like(canvas.u), list[SyntheticMark]()
    if has_tongue:
        has_marks = sampled_marked if marked is None else marked
        mask, marks = _render_tongue(canvas, tongue_color, length, has_marks)
    canvas.darken(
        0.05 * canvas.sample_noise(1.5) + 0.012 * canvas.sample_noise(0) + rng.uniform(-0.05, 0.35)
    )
    return SyntheticTongue(canvas.to_image(), mask > 0.5, marks)


def write_synthetic_dataset(directory: Path, count: int, first_seed: int = 0) -> Path:
    """Save `count` synthetic tongues with consecutive seeds, every fifth as a full frame.

    Returns:
        The path of the label table, which is in `directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    table_path = directory / "labels.csv"
    with table_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "label"])
        for seed in range(first_seed, first_seed + count):
            tongue = generate_tongue(seed, full_frame=seed % 5 == 4)
            file_name = f"drawn-{seed:04}.jpg"
            tongue.image.save(directory / file_name, quality=92)
            writer.writerow([file_name, "marked" if tongue.marks else "unmarked"])
    return table_path


class _Canvas:
    """An RGB image with coordinates `u` (rightward) and `v` (downward), in half tongue widths.

    Masks and noise have the shape (height, width).
    """

    def __init__(
        self,
        rng: np.random.Generator,
        size: tuple[int, int],
        origin: tuple[float, float],
        pixels_per_unit: float,
        tilt_radians: float,
    ) -> None:
        self.rng, self.size, self.origin, self.pixels_per_unit = rng, size, origin, pixels_per_unit
        self._rotation = complex(np.cos(tilt_radians), np.sin(tilt_radians))
        y, x = np.mgrid[: size[1], : size[0]].astype(np.float32)
        points = ((x - origin[0]) + 1j * (y - origin[1])) / (pixels_per_unit * self._rotation)
        self.u, self.v = points.real.copy(), points.imag.copy()
        self.rgb = np.zeros((3, size[1], size[0]), np.float32)

    def to_pixels(self, u: float, v: float) -> tuple[float, float]:
        point = complex(u, v) * self.pixels_per_unit * self._rotation
        return point.real + self.origin[0], point.imag + self.origin[1]

    def sample_noise(self, scale: float) -> _FloatArray:
        """Sample smooth noise with a variance of about 1 and a feature size of `scale` units."""
        cell_size = max(scale * self.pixels_per_unit, 1.3)
        shape = [int(side / cell_size) + 2 for side in reversed(self.size)]
        coarse_noise = Image.fromarray(self.rng.standard_normal(shape, dtype=np.float32))
        return np.asarray(coarse_noise.resize(self.size, Image.Resampling.BICUBIC))

    def compute_distance(self, u: float, v: float, radius_u: float, radius_v: float) -> _FloatArray:
        """Return the distance from (u, v), scaled to be 1 on the ellipse with the given radii."""
        return np.asarray(np.sqrt(((self.u - u) / radius_u) ** 2 + ((self.v - v) / radius_v) ** 2))

    def make_ellipse_mask(
        self, u: float, v: float, radius_u: float, radius_v: float, blur: float = 0.03
    ) -> _FloatArray:
        return _apply_ramp(1 - self.compute_distance(u, v, radius_u, radius_v), blur)

    def blend_color(self, color: ArrayLike, opacity: _FloatArray | float = 1.0) -> None:
        self.rgb += (np.asarray(color, np.float32)[:, None, None] - self.rgb) * opacity

    def darken(self, fraction: _FloatArray) -> None:
        self.rgb *= 1 - fraction

    def to_image(self) -> Image.Image:
        return Image.fromarray(self.rgb.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def _apply_ramp(values: _FloatArray, width: float) -> _FloatArray:
    """Map `values` linearly from [-width / 2, width / 2] to [0, 1], and clip the result."""
    return (values / width + 0.5).clip(0, 1)


def _create_canvas(rng: np.random.Generator, length: float, full_frame: bool) -> _Canvas:
    tilt = rng.normal(0, 0.07)
    if full_frame:
        pixels_per_unit = rng.uniform(55, 125)
        origin = rng.uniform(170, 340), rng.uniform(115, 200)
        return _Canvas(rng, (512, 384), origin, pixels_per_unit, tilt)
    pixels_per_unit, top_margin = 140, rng.uniform(0.8, 1.2)
    width = int(pixels_per_unit * rng.uniform(2.4, 2.9))
    height = int(pixels_per_unit * (top_margin + length + rng.uniform(0.12, 0.4)))
    origin = width / 2 + rng.normal(0, 5), top_margin * pixels_per_unit
    return _Canvas(rng, (width, height), origin, pixels_per_unit, tilt)


def _render_background(canvas: _Canvas) -> None:
    rng = canvas.rng
    canvas.blend_color(rng.uniform(0, 200) + rng.uniform(0, 55, 3))
    for _ in range(4):
        u, v, radius_u, radius_v = rng.uniform([-3, -2, 0.2, 0.2], [3, 3, 2.5, 2.5]).tolist()
        mask = canvas.make_ellipse_mask(u, v, radius_u, radius_v)
        canvas.blend_color(rng.uniform(0, 160) + rng.uniform(0, 95, 3), mask)
        canvas.darken(mask * canvas.sample_noise(rng.uniform(0.01, 0.2)) * rng.uniform(0, 0.12))


def _render_face(canvas: _Canvas, tongue_color: _FloatArray, is_mouth_closed: bool) -> None:
    rng, sample_noise = canvas.rng, canvas.sample_noise
    skin_color = np.array([215, 155, 125]) * rng.uniform(0.55, 1.08) + rng.normal(0, 6, 3)
    face_distance = canvas.compute_distance(0, -1.4, rng.uniform(2.0, 2.8), rng.uniform(3.1, 3.7))
    face_mask = _apply_ramp(1 - face_distance, 0.015)
    canvas.blend_color(skin_color, face_mask)
    pores = rng.uniform(0, 0.03) * sample_noise(0.015) + 0.025 * sample_noise(0.25)
    stubble = _apply_ramp(sample_noise(0.012) - rng.uniform(1.6, 4), 0.6) * 0.4
    canvas.darken(face_mask * (0.5 * face_distance.clip(0, 1) ** 5 + pores + stubble))
    for nostril_u in (-0.3, 0.3):
        canvas.darken(0.7 * canvas.make_ellipse_mask(nostril_u, -1.9, 0.18, 0.1, 0.7))

    radius_u = rng.uniform(0.95, 1.2)
    radius_v = 0.03 if is_mouth_closed else rng.uniform(0.3, 0.65)
    center_v, lip_thickness = rng.uniform(-0.5, -0.25), rng.uniform(0.2, 0.38)
    lip_mask = canvas.make_ellipse_mask(
        0, center_v, radius_u + 0.12, radius_v + lip_thickness, rng.uniform(0.06, 0.2)
    )
    canvas.blend_color(tongue_color * rng.uniform(0.75, 1) + rng.normal(0, 8, 3), lip_mask)
    creases = np.sin(45 * canvas.u + 2 * sample_noise(0.12)) * rng.uniform(0, 0.03)
    mouth_distance = canvas.compute_distance(0, center_v, radius_u, radius_v)
    canvas.darken(lip_mask * (creases + 0.25 * _apply_ramp(1.15 - mouth_distance, 0.5)))
    mouth_mask = _apply_ramp(1 - mouth_distance, 0.07)
    canvas.blend_color((45, 18, 20), mouth_mask)
    tooth_profile = np.abs(np.sin(canvas.u * rng.uniform(10, 15)))
    tooth_edge_v = center_v - radius_v + rng.uniform(-0.1, 0.25) + 0.04 * tooth_profile
    teeth_mask = mouth_mask * _apply_ramp(tooth_edge_v - canvas.v, 0.02)
    canvas.blend_color((225, 215, 190), teeth_mask * _apply_ramp(tooth_profile - 0.1, 0.3))


def _render_tongue(
    canvas: _Canvas, color: _FloatArray, length: float, has_marks: bool
) -> tuple[_FloatArray, list[SyntheticMark]]:
    """Render the tongue as a superellipse, and return its soft mask and its marks."""
    rng, u, v, sample_noise = canvas.rng, canvas.u, canvas.v, canvas.sample_noise
    exponent = rng.uniform(1.8, 2.6)
    scaled_v = v / np.where(v > 0, length, 1.4)
    radius = (np.abs(u) ** exponent + np.abs(scaled_v) ** exponent) ** (1 / exponent)
    # The signed distance from the outline, positive inside the tongue.
    depth = (1 - radius + 0.008 * sample_noise(0.5)).astype(np.float32)
    mark_opacity, marks = np.zeros_like(u), []
    # Angles run from the right edge (0) through the tip (pi / 2) to the left edge (pi).
    angles = rng.permutation(np.linspace(-0.2, np.pi + 0.2, 8))[: rng.integers(1, 6) * has_marks]
    for angle in (angles + rng.normal(0, 0.03, len(angles))).tolist():
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        distance = (abs(cos) ** exponent + abs(sin) ** exponent) ** (-1 / exponent) * 0.95
        mark_u, mark_v = distance * cos, distance * sin * (length if sin > 0 else 1.4)
        scale = float(np.exp(rng.uniform(-0.25, 0.4)))
        radius_u, radius_v = (0.1 + 0.06 * sin**2) * scale, (0.1 + 0.06 * cos**2) * scale
        mark_distance = canvas.compute_distance(mark_u, mark_v, radius_u, radius_v)
        mark_mask = _apply_ramp(0.8 - mark_distance, 0.7)
        depth -= mark_mask * rng.uniform(0.03, 0.055)
        mark_opacity += mark_mask * rng.uniform(0.18, 0.36)
        center = np.array(canvas.to_pixels(mark_u, mark_v))
        half_size = np.array([radius_u, radius_v]) * canvas.pixels_per_unit
        corners = np.concatenate([center - half_size, center + half_size]) / np.tile(canvas.size, 2)
        box = Box(*corners.clip(0, 1).tolist())
        marks.append(SyntheticMark(box, is_at_tip=sin > 0.85, is_large=scale > 1.25))

    root_distance = v + rng.uniform(0.55, 0.75) - rng.uniform(0.05, 0.3) * u**2
    mask = _apply_ramp(depth, 0.015) * _apply_ramp(root_distance, rng.uniform(0.02, 0.1))
    shadow = rng.uniform(0.1, 0.4) * _apply_ramp(depth + 0.04, 0.14) * _apply_ramp(v + 0.3, 0.4)
    canvas.darken(shadow)
    canvas.blend_color(color, mask)
    coating = _apply_ramp(depth - 0.4 + 0.08 * sample_noise(0.2) - 0.2 * v, 0.6)
    canvas.blend_color((215, 200, rng.uniform(160, 205)), mask * coating * rng.uniform(0, 0.75))
    papillae = _apply_ramp(sample_noise(rng.uniform(0.015, 0.03)) - rng.uniform(0.9, 2), 0.9)
    canvas.blend_color(color * (0.92, 0.65, 0.65), mask * papillae * rng.uniform(0.2, 0.7))
    midline_distance = np.abs(u + 0.02 * sample_noise(0.2))
    groove = _apply_ramp(0.02 - midline_distance, 0.08) * _apply_ramp(depth - 0.3, 0.3)
    # Dark spots in the interior resemble marks, so that darkness alone does not predict the label.
    spot_mask = _apply_ramp(sample_noise(0.2) - 1.3, 0.8) * _apply_ramp(depth - 0.3, 0.1)
    spots = spot_mask * rng.uniform(0, 0.25)
    edge_shading = rng.uniform(0.1, 0.3) * (1 - depth.clip(0, 1)) ** 6
    shading = edge_shading + 0.2 * _apply_ramp(0.1 - root_distance, 0.4)
    texture = rng.uniform(0.01, 0.045) * sample_noise(0.013) + 0.015 * sample_noise(0.08)
    canvas.darken(mask * (shading + groove * rng.uniform(0, 0.3) + spots + texture))
    canvas.blend_color(color * (0.55, 0.35, 0.42), mask * mark_opacity.clip(0, 0.5) * 1.3)
    highlight_noise = sample_noise(0.02) + 0.8 * sample_noise(0.35)
    highlights = _apply_ramp(highlight_noise - rng.uniform(2, 3.2), 0.6)
    canvas.blend_color((255, 245, 245), mask * highlights * _apply_ramp(v, 0.6) * 0.8)
    return mask, marks
