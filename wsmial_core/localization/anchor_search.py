"""The paper's box search, which needs no outline: the anchors that best fit the cell logits."""

import torch
from torch import Tensor
lazy from torchvision.ops import nms  # Slow to import, and only the paper preset needs it.

from wsmial_core.features.reader import PhotoFeatures
from wsmial_core.localization.box_head import BoxHeadOutput
from wsmial_core.networks.anchors import PAPER_ANCHORS, convert_to_corners

# The paper's anchors fit the framing of its own photos, so they are tried at three scales.
DEFAULT_SHAPES = torch.cat([PAPER_ANCHORS * scale for scale in (0.65, 0.85, 1.1)])
_TYPICAL_AREA = 0.014
_AREA_PRIOR_STRENGTH = 0.2
_SURROUND_SCALE = 1.8
_MIN_RELATIVE_CONTRAST = 0.3
_NMS_IOU_THRESHOLD = 0.0
# Negative, because a mark's logit is averaged with those of the unmarked cells beside it.
_MIN_LOCAL_LOGIT = -0.6
_POSITIONS_PER_CELL = 2


def search_anchors(
    photo: PhotoFeatures,
    grid: int,
    cell_logits: Tensor,
    box_head_output: BoxHeadOutput | None,
    max_count: int,
) -> tuple[Tensor, Tensor]:
    """Find from 1 to `max_count` marks. The other arguments are those of `locate_marks`.

    Returns:
        Corners (n_boxes, 4) in normalized crop coordinates, and scores (n_boxes,). The box with
        the highest center-surround contrast comes first.
    """
    heatmap, shapes = _compute_heatmap(cell_logits), DEFAULT_SHAPES
    if box_head_output:
        heatmap = heatmap.lerp(box_head_output.logits.sigmoid(), box_head_output.weight)
        heatmap = heatmap * (-box_head_output.penalties).exp()
        cell_logits = cell_logits - box_head_output.penalties
        if box_head_output.weight >= 0.5:
            shapes = box_head_output.anchors
    # The heatmap, the logits and a mask of the photo's cells, each on the full grid.
    maps = torch.zeros(3, grid * grid)
    maps[:, photo.cell_indices] = torch.stack([heatmap, cell_logits, torch.ones_like(heatmap)])
    maps = maps.view(3, grid, grid)
    positions = (torch.arange(grid * _POSITIONS_PER_CELL - 1) + 1) / (grid * _POSITIONS_PER_CELL)
    contrasts, shape_indices = _find_best_shapes(maps[0], positions, shapes)

    max_contrast = contrasts.max()
    min_contrast = (_MIN_RELATIVE_CONTRAST * max_contrast).minimum(max_contrast)
    candidates = (contrasts >= min_contrast).nonzero()[:, 0]
    columns, rows = candidates % len(positions), candidates // len(positions)
    centers = torch.stack([positions[columns], positions[rows]], 1)
    corners = convert_to_corners(centers, shapes[shape_indices[candidates]])
    nms_indices = nms(corners, contrasts[candidates], _NMS_IOU_THRESHOLD)[:max_count]
    corners, candidates = corners[nms_indices], candidates[nms_indices]

    local_means = _compute_box_means(maps[1:, None], positions, torch.full((1, 2), 2 / grid))
    local_logits = (local_means[0] / local_means[1].clamp(1e-6)).flatten()[candidates]
    scores = local_logits.sigmoid() * (contrasts[candidates] / max_contrast.clamp(1e-6)).clamp(0)
    is_confident = local_logits > _MIN_LOCAL_LOGIT
    is_confident[0] = True  # A marked photo always gets its best box.
    return corners[is_confident], scores[is_confident]


def _compute_heatmap(cell_logits: Tensor) -> Tensor:
    """Rescale one photo's cell logits, so that their median is 0 and their maximum is 1."""
    median = cell_logits.median()
    return ((cell_logits - median) / (cell_logits.max() - median).clamp(1e-6)).clamp(0)


def _find_best_shapes(heatmap: Tensor, positions: Tensor, shapes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest center-surround contrast at each position, and its shape's index."""
    inner_means = _compute_box_means(heatmap, positions, shapes)
    contrasts = inner_means - _compute_box_means(heatmap, positions, shapes * _SURROUND_SCALE)
    area_priors = (-_AREA_PRIOR_STRENGTH * (shapes.prod(1) / _TYPICAL_AREA).log().square()).exp()
    contrasts *= area_priors[:, None, None]
    max_contrasts, shape_indices = contrasts.flatten(1).max(0)
    return max_contrasts, shape_indices


def _compute_box_means(values: Tensor, positions: Tensor, shapes: Tensor) -> Tensor:
    """Average a map (grid, grid) under each box: (n_shapes, n_positions, n_positions)."""
    cell_edges = torch.linspace(0, 1, values.shape[-1] + 1)
    sides = shapes.T[..., None, None]
    starts, ends = positions[:, None] - sides / 2, positions[:, None] + sides / 2
    overlaps = (ends.minimum(cell_edges[1:]) - starts.maximum(cell_edges[:-1])).clamp(0)
    x_weights, y_weights = overlaps / sides
    return torch.matmul(y_weights @ values, x_weights.mT)
