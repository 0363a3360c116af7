"""Anchor boxes on the feature grid, in normalized crop coordinates. A shape is (width, height)."""

import torch
from torch import Tensor

from wsmial_core.features.transforms import compute_cell_centers

PAPER_ANCHORS = (
    torch.tensor(
        [(37, 19), (20, 41), (25, 36), (37, 35), (27, 52), (21, 69), (34, 47), (37, 64), (32, 90)]
    )
    / 224
)
_K_MEANS_ITERATIONS = 30


def convert_to_corners(centers: Tensor, shapes: Tensor) -> Tensor:
    """Convert centers (..., 2) and shapes (..., 2) to (left, top, right, bottom): (..., 4)."""
    return torch.cat([centers - shapes / 2, centers + shapes / 2], -1)


def convert_to_center_format(corners: Tensor) -> Tensor:
    """Convert corners (..., 4) to (center x, center y, width, height)."""
    top_left, bottom_right = corners.chunk(2, -1)
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def compute_pooling_weights(anchors: Tensor, grid: int) -> Tensor:
    """Compute the matrix that averages the cells under each anchor at each cell.

    Args:
        anchors: Shapes of shape (n_anchors, 2).
        grid: The number of cells on each side of the grid.

    Returns:
        Weights of shape (grid**2 * n_anchors, grid**2), whose rows sum to 1.
    """
    centers = compute_cell_centers(torch.arange(grid * grid), grid)
    anchor_boxes = convert_to_corners(centers[:, None], anchors).flatten(0, 1)[:, None]
    cell_boxes = convert_to_corners(centers, torch.tensor(1 / grid))
    top_left = anchor_boxes[..., :2].maximum(cell_boxes[:, :2])
    bottom_right = anchor_boxes[..., 2:].minimum(cell_boxes[:, 2:])
    areas = (bottom_right - top_left).clamp(0).prod(-1)
    return areas / areas.sum(1, keepdim=True)


def cluster_anchors(shapes: Tensor, count: int = 9) -> Tensor:
    """Cluster shapes (n_boxes, 2) by k-means, with 1 - IoU as the distance.

    Returns:
        At most `count` centroids, sorted by increasing area.
    """
    shapes = shapes[shapes.prod(1).argsort()]
    count = min(count, len(shapes))
    anchors = shapes[torch.linspace(0, len(shapes) - 1, count).long()]
    for _ in range(_K_MEANS_ITERATIONS):
        intersections = shapes[:, None].minimum(anchors).prod(-1)
        unions = shapes.prod(1)[:, None] + anchors.prod(1) - intersections
        assignments = (intersections / unions).argmax(1)
        for index in assignments.unique():
            anchors[index] = shapes[assignments == index].mean(0)
    return anchors[anchors.prod(1).argsort()]
