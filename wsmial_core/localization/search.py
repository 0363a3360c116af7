"""Locates a photo's marks from its cell logits and, if there is one, the box head's output."""

from torch import Tensor

from wsmial_core.boxes import Box
from wsmial_core.features.reader import PhotoFeatures
from wsmial_core.localization.anchor_search import search_anchors
from wsmial_core.localization.box_head import BoxHeadOutput
from wsmial_core.localization.outline import Outline
from wsmial_core.localization.outline_search import search_outline

MAX_BOXES = 12


def locate_marks(
    photo: PhotoFeatures,
    outline: Outline | None,
    grid: int,
    cell_logits: Tensor,
    box_head_output: BoxHeadOutput | None,
) -> tuple[Box, ...]:
    """Locate the marks of a photo that is known or predicted to be marked.

    Args:
        photo: The photo's features.
        outline: The tongue's outline. With None, the paper's anchor search is used.
        grid: The number of cells on each side of the feature grid.
        cell_logits: The marked logit of each of `photo.cell_indices`, of shape (n_cells,).
        box_head_output: The box head's output for those cells.

    Returns:
        At most `MAX_BOXES` boxes in normalized image coordinates, best first.
    """
    arguments = grid, cell_logits, box_head_output, MAX_BOXES
    if outline:
        corners, scores = search_outline(photo, outline, *arguments)
    else:
        corners, scores = search_anchors(photo, *arguments)
    if box_head_output:
        corners = box_head_output.refine_boxes(corners)
    boxes = (
        photo.to_image_coordinates(Box(left, top, right, bottom, score)).clip_to_image()
        for (left, top, right, bottom), score in zip(corners.tolist(), scores.tolist(), strict=True)
    )
    return tuple(box for box in boxes if box.area > 0)
