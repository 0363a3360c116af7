"""Traces the tongue's outline in the pixels of a crop, near the cells of the rim.

An outline depends on no model, so it is cached beside the photo's features.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import batched, chain

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy.ndimage import correlate1d, gaussian_filter, gaussian_filter1d
from torch import Tensor
from torch.nn import functional

from wsmial_core.calibration import FloatArray, IndexArray
from wsmial_core.features.hardware import create_reader_pool
from wsmial_core.features.reader import PhotoFeatures
from wsmial_core.features.store import FeatureStore
from wsmial_core.features.transforms import RIM_GRID_SIZE, compute_cell_centers
from wsmial_core.storage import compute_content_key, read_cache_file, write_cache_file

POINT_SPACING = 0.01
"""The distance between consecutive points of an outline, in crop widths."""

# Rays from the tongue's center sweep from one corner of the mouth, past the tip, to the other.
_RAY_ORIGIN = np.array([0.5, 0.4])
_RAY_ANGLES = np.linspace(-0.8, np.pi + 0.8, 144)
_RAY_DIRECTIONS = np.stack([np.cos(_RAY_ANGLES), np.sin(_RAY_ANGLES)], 1)
_ANGULAR_BANDWIDTH = 0.15
# Candidate edge positions on a ray, relative to the rim cells, which lie inside the edge.
_RADIAL_OFFSETS = np.linspace(-0.05, 0.13, 44)
_OFFSET_COSTS = 60 * (_RADIAL_OFFSETS - 0.04) ** 2
# The change of the offset's index between adjacent rays. A larger one would cost more than the
# strongest edge scores on two rays.
_MAX_TRANSITION = 12
_TRANSITION_COSTS = 0.1 * np.arange(-_MAX_TRANSITION, _MAX_TRANSITION + 1) ** 2
# Log RGB to brightness and two opponent colors. Against a lip or the chin, only hue may change.
_COLOR_TRANSFORM = np.array([[1 / 3, 1 / 3, 1 / 3], [2.5, -2.5, 0], [0, -2.5, 2.5]])
_LOG_INTENSITY_OFFSET = 10
_BASELINE_SIGMA_RAYS = 4
_INTENSITY_SAMPLE_DEPTHS = np.linspace(0.008, 0.04, 5)
_BATCH_SIZE = 12
_CACHE_SUFFIX = "outline"
# Increment this when the outline of a crop changes.
_CACHE_FORMAT = 1


@dataclass(frozen=True)
class Outline:
    """The tongue's sides and tip. Both coordinates are in units of the crop's width.

    Attributes:
        points: Evenly spaced (x, y) points, of shape (n_points, 2).
        baseline: The corresponding points of a smoother curve without indentations.
        intensities: The mean pixel value just inside each point, of shape (n_points,).
        crop_size: The crop's width, which is 1, and its height.
    """

    points: FloatArray
    baseline: FloatArray
    intensities: FloatArray
    crop_size: FloatArray

    @cached_property
    def inward_normals(self) -> FloatArray:
        """The baseline's unit normals that point into the tongue, of shape (n_points, 2)."""
        return compute_inward_normals(np.gradient(self.baseline, axis=0))

    @property
    def indentation_depths(self) -> FloatArray:
        """The signed distance of each point from the baseline, positive inside it."""
        return np.asarray(((self.points - self.baseline) * self.inward_normals).sum(1))

    def sample_along_normals(self, maps: Tensor, depths: ArrayLike) -> FloatArray:
        """Sample maps of the crop along each point's inward normal.

        Args:
            maps: Values that cover the crop, of shape (n_channels, height, width).
            depths: Distances from the outline in crop widths, of shape (n_depths,).

        Returns:
            Values of shape (n_channels, n_points, n_depths).
        """
        offsets = self.inward_normals[:, None] * np.asarray(depths)[:, None]
        return _sample_bilinear(maps, (self.points[:, None] + offsets) / self.crop_size)


def load_outlines(store: FeatureStore, keys: Sequence[str]) -> dict[str, Outline]:
    """Return the photos' outlines by key. Those that are not cached are traced in parallel."""
    outlines = {key: outline for key in keys if (outline := _read_cached_outline(store, key))}
    missing_keys = [key for key in keys if key not in outlines]

    def trace_batch(batch: Sequence[str]) -> list[Outline]:
        new_outlines = trace_outlines(list(map(store.load, batch)))
        for key, outline in zip(batch, new_outlines, strict=True):
            _write_cached_outline(store, key, outline)
        return new_outlines

    with create_reader_pool() as pool:
        results = pool.map(trace_batch, batched(missing_keys, _BATCH_SIZE, strict=False))
        return outlines | dict(zip(missing_keys, chain.from_iterable(results), strict=True))


def trace_outlines(photos: Sequence[PhotoFeatures]) -> list[Outline]:
    """Trace the outlines of one or more photos. No outline depends on the other photos."""
    crops = [photo.decode_pixels() for photo in photos]
    rim_radii = np.stack([_estimate_rim_radii(photo.rim_cell_indices.numpy()) for photo in photos])
    edge_scores = np.stack(list(map(_score_edge_positions, crops, rim_radii, strict=True)), -1)
    radii = smooth_signal(rim_radii.T + _RADIAL_OFFSETS[_find_viterbi_paths(edge_scores)], 1)
    crop_sizes = np.stack(list(map(_get_crop_size, photos)))
    # Both curves have shape (n_rays, n_photos, 2).
    points = (_RAY_ORIGIN + _RAY_DIRECTIONS[:, None] * radii[..., None]) * crop_sizes
    # Smoothing shrinks a curve. Adding back what a second pass removes restores its size.
    baselines = smooth_signal(points, _BASELINE_SIGMA_RAYS)
    baselines = 2 * baselines - smooth_signal(baselines, _BASELINE_SIGMA_RAYS)
    return [
        _build_outline(points[:, index], baselines[:, index], crop, crop_sizes[index])
        for index, crop in enumerate(crops)
    ]


def compute_inward_normals(tangents: FloatArray) -> FloatArray:
    """Convert an outline's tangents (n_points, 2) to unit normals that point into the tongue."""
    return np.asarray(tangents[:, ::-1] * [-1, 1] / np.hypot(*tangents.T)[:, None].clip(1e-9))


def smooth_signal(values: FloatArray, sigma: float) -> FloatArray:
    """Apply a Gaussian filter along the first axis, with `sigma` in samples."""
    return np.asarray(correlate1d(values, _build_gaussian_kernel(sigma), axis=0, mode="nearest"))


def compute_log_intensity(intensities: FloatArray) -> FloatArray:
    """Take the logarithm of pixel values, so that contrasts do not depend on the exposure."""
    return np.log(intensities + _LOG_INTENSITY_OFFSET)


def _read_cached_outline(store: FeatureStore, key: str) -> Outline | None:
    """Return the cached outline, or None if it is missing, damaged or of another crop."""
    photo, data = store.load(key), read_cache_file(store.get_path(key, _CACHE_SUFFIX))
    if not (data and data.startswith(header := _build_cache_header(photo))):
        return None
    table = np.frombuffer(data, offset=len(header)).reshape(-1, 5)
    return Outline(table[:, :2], table[:, 2:4], table[:, 4], _get_crop_size(photo))


def _write_cached_outline(store: FeatureStore, key: str, outline: Outline) -> None:
    table = np.column_stack([outline.points, outline.baseline, outline.intensities])
    data = _build_cache_header(store.load(key)) + table.tobytes()
    with suppress(OSError):  # Prediction also works on a read-only cache and on a full disk.
        write_cache_file(store.get_path(key, _CACHE_SUFFIX), data)


def _build_cache_header(photo: PhotoFeatures) -> bytes:
    """Hash the inputs of the tracing, which can change when features are extracted again."""
    description = f"{_CACHE_FORMAT} {photo.aspect_ratio}".encode()
    rim_bytes = photo.rim_cell_indices.numpy().tobytes()
    return compute_content_key(description + rim_bytes + photo.jpeg).encode()


def _get_crop_size(photo: PhotoFeatures) -> FloatArray:
    return np.array([1, 1 / photo.aspect_ratio])


@cache
def _build_gaussian_kernel(sigma: float) -> FloatArray:
    """Return the impulse response of `gaussian_filter1d`, which would rebuild it in every call."""
    impulse = np.pad([1.0], round(4 * sigma))
    return np.asarray(gaussian_filter1d(impulse, sigma, mode="constant"))


def _estimate_rim_radii(rim_cell_indices: IndexArray) -> FloatArray:
    """Return the kernel-weighted mean distance of the rim cells along each ray."""
    radii, weights = (table[rim_cell_indices] for table in _build_rim_tables())
    return np.asarray(radii @ weights / weights.sum(0))


@cache
def _build_rim_tables() -> tuple[FloatArray, FloatArray]:
    """Return the rim grid's distances from the origin (n_cells,) and weights (n_cells, n_rays)."""
    centers = compute_cell_centers(torch.arange(RIM_GRID_SIZE**2), RIM_GRID_SIZE)
    offsets = centers.double().numpy() - _RAY_ORIGIN
    radii = np.hypot(*offsets.T).clip(1e-3)[:, None]
    # Divide by the radius, because a ray's sector contains more far cells than near ones.
    weights = np.exp((offsets @ _RAY_DIRECTIONS.T / radii - 1) / _ANGULAR_BANDWIDTH**2) / radii
    return radii[:, 0], weights


def _score_edge_positions(crop: Tensor, rim_radii: FloatArray) -> FloatArray:
    """Score each of `_RADIAL_OFFSETS` as the tongue's edge. The shape is (n_rays, n_offsets)."""
    radii = rim_radii[:, None] + _RADIAL_OFFSETS
    positions = _RAY_ORIGIN[:, None, None] + _RAY_DIRECTIONS.T[..., None] * radii
    log_colors = compute_log_intensity(_sample_bilinear(crop, np.moveaxis(positions, 0, -1)))
    channels = np.tensordot(_COLOR_TRANSFORM, log_colors, 1)
    gradients = gaussian_filter(channels, (0, 0.7, 0.8), order=(0, 0, 1), mode="nearest")
    magnitudes = np.linalg.norm(gradients, axis=0)
    # The square root keeps teeth and specular highlights from outweighing a long, faint edge.
    return np.asarray(np.sqrt(magnitudes / max(magnitudes.mean(), 1e-6)) - _OFFSET_COSTS)


def _find_viterbi_paths(scores: FloatArray) -> IndexArray:
    """Select an offset on each ray, maximizing the total score minus the transition costs.

    Args:
        scores: Of shape (n_rays, n_offsets, n_photos).

    Returns:
        Indices into `_RADIAL_OFFSETS`, of shape (n_rays, n_photos).
    """
    ray_count, offset_count, photo_count = scores.shape
    padding = (0, 0), (_MAX_TRANSITION, _MAX_TRANSITION), (0, 0)
    padded_totals = np.pad(scores, padding, constant_values=-np.inf)
    # Both are views. `predecessors` has shape (n_rays, n_transitions, n_offsets, n_photos).
    totals = padded_totals[:, _MAX_TRANSITION:-_MAX_TRANSITION]
    predecessors = sliding_window_view(padded_totals, offset_count, 1).swapaxes(2, 3)
    for ray in range(1, ray_count):
        totals[ray] += (predecessors[ray - 1] - _TRANSITION_COSTS[:, None, None]).max(0)
    path, photo_indices = [totals[-1].argmax(0)], np.arange(photo_count)
    for ray_predecessors in predecessors[-2::-1]:
        candidates = ray_predecessors[:, path[-1], photo_indices] - _TRANSITION_COSTS[:, None]
        path.append(path[-1] + candidates.argmax(0) - _MAX_TRANSITION)
    return np.array(path[::-1])


def _build_outline(
    points: FloatArray, baseline: FloatArray, crop: Tensor, crop_size: FloatArray
) -> Outline:
    """Resample both curves from one point for each ray to one for each `POINT_SPACING`."""
    arc_lengths = np.append(0, np.hypot(*np.diff(baseline, axis=0).T).cumsum())
    positions = np.arange(0, arc_lengths[-1], POINT_SPACING)
    points, baseline = (
        np.stack([np.interp(positions, arc_lengths, axis) for axis in curve.T], 1)
        for curve in (points, baseline)
    )
    outline = Outline(points, baseline, np.empty(0), crop_size)
    samples = outline.sample_along_normals(crop, _INTENSITY_SAMPLE_DEPTHS)
    return replace(outline, intensities=samples.mean((0, 2)))


def _sample_bilinear(maps: Tensor, positions: FloatArray) -> FloatArray:
    grid = torch.from_numpy(2 * positions - 1).float()[None]
    values = functional.grid_sample(
        maps.float()[None], grid, mode="bilinear", padding_mode="border", align_corners=False
    )
    return values[0].double().numpy()
