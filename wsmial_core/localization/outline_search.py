"""Finds one box for each mark, as a segment of the tongue's outline.

The cell logits show which parts of the rim are marked, but do not separate adjacent marks. The
pixels do: a mark is a shaded indentation between two brighter ridges.
"""

from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from wsmial_core.calibration import FloatArray, IndexArray
from wsmial_core.features.reader import PhotoFeatures
from wsmial_core.localization.box_head import BoxHeadOutput
from wsmial_core.localization.outline import (
    POINT_SPACING,
    Outline,
    compute_inward_normals,
    compute_log_intensity,
    smooth_signal,
)
from wsmial_core.networks.anchors import convert_to_corners

# Lengths and depths are in crop widths.
_TYPICAL_MARK_LENGTH = 0.135
_MARK_DEPTH = 0.06
_MARK_CENTER_DEPTH = 0.015
_LOGIT_SAMPLE_DEPTHS = np.linspace(-0.008, 0.064, 10)
_RELATIVE_LENGTH_RANGE = np.array([0.57, 1.6])
# The following terms are in logits, and are added to the cell logits.
_SHADING_WEIGHT = 17
_INDENTATION_WEIGHT = 170
_MAX_RELIEF = 2.5
_LENGTH_PENALTY = 3
_BOX_PENALTY = 2.6
_MEDIAN_LOGIT_WEIGHT = 0.5
_TIP_PENALTY = 1.0
# The box head's probability peaks at a mark's center, as the relief does, but is from 0 to 1.
_BOX_HEAD_RELIEF_WEIGHT = 4


def search_outline(
    photo: PhotoFeatures,
    outline: Outline,
    grid: int,
    cell_logits: Tensor,
    box_head_output: BoxHeadOutput | None,
    max_count: int,
) -> tuple[Tensor, Tensor]:
    """Find from 1 to `max_count` marks. The other arguments are those of `locate_marks`.

    Returns:
        Corners (n_boxes, 4) in normalized crop coordinates, and scores (n_boxes,), highest first.
    """

    def sample_rim(cell_values: Tensor) -> FloatArray:
        """Return the maximum across the rim at each outline point. Other cells get the median."""
        cell_map = cell_values.median().repeat(grid * grid)
        cell_map = cell_map.index_put((photo.cell_indices,), cell_values).view(1, grid, grid)
        samples = outline.sample_along_normals(cell_map, _LOGIT_SAMPLE_DEPTHS)[0]
        return smooth_signal(samples.max(1), 1)

    point_logits = sample_rim(cell_logits) - _estimate_background_logits(outline, cell_logits)
    relief, typical_length = _compute_relief(outline), _TYPICAL_MARK_LENGTH
    if box_head_output:
        # The box head's logits are not added to `point_logits`: after training on a few boxes,
        # they are low nearly everywhere.
        weight = box_head_output.weight
        point_logits -= sample_rim(box_head_output.penalties)
        relief += weight * _BOX_HEAD_RELIEF_WEIGHT * sample_rim(box_head_output.logits.sigmoid())
        typical_length += weight * (box_head_output.typical_length - typical_length)
    corners, scores = _find_marks(outline, point_logits, relief, typical_length)
    return corners[:max_count].float(), scores[:max_count].float()


def _estimate_background_logits(outline: Outline, cell_logits: Tensor) -> FloatArray:
    """Estimate the logit that each outline point would have without a mark.

    All cells of a marked tongue score slightly higher, and an unmarked tip has a natural notch.
    """
    tip_proximity = outline.inward_normals[:, 1] ** 4
    return _MEDIAN_LOGIT_WEIGHT * float(cell_logits.median()) + _TIP_PENALTY * tip_proximity


def _compute_relief(outline: Outline) -> FloatArray:
    """Compute a signal along the outline that is high in shaded indentations and low on ridges."""
    log_intensities = compute_log_intensity(outline.intensities)
    shading = smooth_signal(log_intensities, 8) - smooth_signal(log_intensities, 1)
    relief = _SHADING_WEIGHT * shading + _INDENTATION_WEIGHT * outline.indentation_depths
    # Saturate, so that a dark gap beside the tongue is not a mark unless the cell logits agree.
    return np.asarray(_MAX_RELIEF * np.tanh(relief / _MAX_RELIEF))


def _find_marks(
    outline: Outline, point_logits: FloatArray, relief: FloatArray, typical_length: float
) -> tuple[Tensor, Tensor]:
    """Return the corners and scores of the best disjoint segments, highest score first."""
    typical_point_count = float(np.clip(typical_length / POINT_SPACING, 4, len(point_logits) / 2))
    min_length, max_length = (typical_point_count * _RELATIVE_LENGTH_RANGE).round()
    lengths = np.arange(int(min_length), int(max_length) + 1)
    logits = _score_segments(point_logits, relief, lengths)
    logits -= _LENGTH_PENALTY * np.log(lengths / typical_point_count) ** 2 + _BOX_PENALTY
    # Without the length weight, the two halves of a mark would always outscore the whole mark.
    ends, length_indices = _select_disjoint_segments(logits * np.sqrt(lengths), lengths)
    scores = torch.from_numpy(logits[ends, length_indices] / 2).sigmoid()
    scores, order = scores.sort(descending=True)
    return _compute_segment_boxes(outline, ends - lengths[length_indices], ends)[order], scores


def _score_segments(
    point_logits: FloatArray, relief: FloatArray, lengths: IndexArray
) -> FloatArray:
    """Score the segments that end at each point: their mean logit and relief, minus their ends'.

    Returns:
        Scores of shape (n_points, n_lengths), or -inf where the start precedes the first point.
    """
    weights = _build_segment_weights(tuple(lengths.tolist()))
    values = np.concatenate([np.zeros(len(weights) - 1), point_logits + relief])
    interior_scores = sliding_window_view(values, len(weights)) @ weights
    starts = np.arange(len(relief))[:, None] - lengths
    endpoint_relief = (relief.take(starts, mode="clip") + relief[:, None]) / 2
    return np.where(starts < 0, -np.inf, interior_scores - endpoint_relief)


@cache
def _build_segment_weights(lengths: tuple[int, ...]) -> FloatArray:
    """Return a sine window for each length, aligned at its end: (max_length + 1, n_lengths)."""
    distances_to_end = np.arange(max(lengths), -1, -1)[:, None]
    weights = np.sin(np.pi * distances_to_end / lengths) * (distances_to_end < lengths)
    return np.asarray(weights / weights.sum(0))


def _select_disjoint_segments(
    scores: FloatArray, lengths: IndexArray
) -> tuple[IndexArray, IndexArray]:
    """Solve weighted interval scheduling for `scores` of shape (n_points, n_lengths).

    Returns:
        The segments' end points and their indices into `lengths`. If no score is positive, the
        best segment is selected, so that a marked photo always has a box.
    """
    totals, length_indices = np.zeros(len(scores)), np.zeros(len(scores), int)
    for end in np.flatnonzero(scores.max(1) > 0):
        candidate_totals = totals[end - lengths] + scores[end]
        length_indices[end] = candidate_totals.argmax()
        totals[end:] = max(totals[end], candidate_totals[length_indices[end]])
    ends, position = [], len(scores) - 1
    while totals[position] > 0:
        ends.append(totals[: position + 1].argmax())
        position = ends[-1] - lengths[length_indices[ends[-1]]]
    if not ends:
        return np.divmod([scores.argmax()], len(lengths))
    return np.array(ends), length_indices[ends]


def _compute_segment_boxes(outline: Outline, starts: IndexArray, ends: IndexArray) -> Tensor:
    """Return the bounding box of an ellipse along each segment, in normalized crop coordinates."""
    chords = outline.baseline[ends] - outline.baseline[starts]
    normals = compute_inward_normals(chords)
    centroids = [
        outline.points[start : end + 1].mean(0) for start, end in zip(starts, ends, strict=True)
    ]
    centers = centroids + normals * _MARK_CENTER_DEPTH
    shapes = np.hypot(chords, normals * _MARK_DEPTH)
    return convert_to_corners(
        torch.from_numpy(centers / outline.crop_size), torch.from_numpy(shapes / outline.crop_size)
    )
