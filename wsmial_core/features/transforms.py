"""Image transforms: cropping, rotation, the backbone's input views, and augmentation.

Pixel tensors are channels-first, with values from 0 to 255. Cell indices are row-major.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
lazy from torchvision.transforms import v2  # The import is slow, and only fine-tuning needs it.

from wsmial_core.boxes import Box
from wsmial_core.features.backbones import Encoder, select_tokens
from wsmial_core.settings import Recipe

# For every recipe, the tongue's rim is stored as this many cells of a grid with this side length.
RIM_CELL_COUNT, RIM_GRID_SIZE = 240, 24
MEAN_BRIGHTNESS = 150
# This top fraction of the crop contains the mouth and no marks, so its cells have low priority.
_MOUTH_FRACTION = 0.2
_LUMA_WEIGHTS = torch.tensor([0.299, 0.587, 0.114])[:, None, None]


def extract_cell_features(
    encoder: Encoder,
    recipe: Recipe,
    crops: Sequence[Image.Image],
    rim_cell_indices: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Encode the views of each crop, and select the `recipe.cells` cells nearest to its rim.

    Args:
        encoder: The backbone of `recipe`.
        recipe: The feature recipe.
        crops: The upright tongue crops.
        rim_cell_indices: For each crop, the indices of its rim on the rim grid.

    Returns:
        The sorted indices of the selected cells, of shape (crops, cells), and their features, of
        shape (crops, views, cells, channels).
    """
    views = map(partial(build_views, recipe), crops, rim_cell_indices, strict=True)
    pixels, token_indices = (torch.cat(tensors) for tensors in zip(*views, strict=True))
    cell_indices, sort_order = token_indices[:: recipe.views, : recipe.cells].sort()
    tokens = encoder(pixels, token_indices)
    features = select_tokens(tokens, sort_order.repeat_interleave(recipe.views, 0))
    return cell_indices, features.unflatten(0, (len(crops), recipe.views))


def build_views(
    recipe: Recipe, crop: Image.Image, rim_cell_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Build the backbone's inputs for one crop.

    The second view is mirrored and grayscale, so that models also work on grayscale photos.

    Returns:
        The pixels, of shape (views, 3, size, size), and the cell indices, of shape (views, tokens).
        Each column of the indices refers to the same location of the crop in every view.
    """
    size, grid_size, offset = recipe.size, recipe.grid, recipe.stagger
    pixels = normalize_brightness(to_tensor(crop.resize((size, size), Image.Resampling.BICUBIC)))
    indices = _sort_cells_by_rim_distance(rim_cell_indices, grid_size)[: recipe.tokens]
    views = [pixels]
    view_indices = [indices]
    if recipe.views > 1:
        shifted_gray = to_grayscale(pixels)[:1, offset:, offset:]
        padded_gray = functional.pad(shifted_gray, (0, offset) * 2, "replicate")
        views.append(padded_gray.flip(-1).expand_as(pixels))
        view_indices.append(indices + grid_size - 1 - 2 * (indices % grid_size))
    return torch.stack(views), torch.stack(view_indices)


def augment_image(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Apply random geometric and color transforms, which preserve the label.

    Args:
        pixels: One square image, of shape (3, size, size).
        generator: The source of randomness.
    """
    rotation, zoom, shift_x, shift_y, mirror, contrast, brightness, grayscale, *tint = (
        torch.rand(11, generator=generator) * 2 - 1
    ).tolist()

    size = pixels.shape[-1]
    # Centering the values makes the affine transform's zero padding equal to the mean brightness.
    centered_pixels: Tensor = v2.functional.affine(
        normalize_brightness(pixels) - MEAN_BRIGHTNESS,
        angle=12 * rotation,
        translate=[0.03 * size * shift_x, 0.03 * size * shift_y],
        scale=1 + 0.09 * zoom,
        shear=[0.0],
        interpolation=v2.InterpolationMode.BILINEAR,
    )
    if mirror > 0:
        centered_pixels = centered_pixels.flip(-1)
    gains = (1 + 0.2 * brightness) * (1 + 0.05 * torch.tensor(tint)[:, None, None])
    pixels = ((centered_pixels * (1 + 0.2 * contrast) + MEAN_BRIGHTNESS) * gains).clamp(0, 255)
    return to_grayscale(pixels) if grayscale > 0.4 else pixels


def crop_and_resize(
    image: Image.Image, crop_box: Box, size: int, fill_color: int | tuple[int, ...] | None = None
) -> Image.Image:
    """Resize the region `crop_box` to `size` by `size` pixels.

    Where `crop_box` extends beyond the image, the result has `fill_color`, or else repeats the edge
    pixels.
    """
    visible_box = crop_box.clip_to_image()
    visible_edges = visible_box.to_crop_coordinates(crop_box).corners
    left, top, right, bottom = (round(edge * size) for edge in visible_edges)
    region = image.resize(
        (max(right - left, 1), max(bottom - top, 1)),
        Image.Resampling.BICUBIC,
        visible_box.to_pixels(image.size),
    )
    if fill_color is not None:
        canvas = Image.new(image.mode, (size, size), fill_color)
        canvas.paste(region, (left, top))
        return canvas
    pixels = np.asarray(region)
    padding = [(top, size - top - region.height), (left, size - left - region.width), (0, 0)]
    return Image.fromarray(np.pad(pixels, padding[: pixels.ndim], mode="edge"))


def rotate_image(image: Image.Image, quarter_turns: int) -> Image.Image:
    """Rotate `image` counterclockwise by `quarter_turns` times 90 degrees."""
    return image.rotate(90 * quarter_turns, expand=True) if quarter_turns else image


def normalize_brightness(pixels: Tensor) -> Tensor:
    """Scale each image of shape (..., 3, height, width) to a mean of `MEAN_BRIGHTNESS`."""
    pixels = pixels.float()
    gain = MEAN_BRIGHTNESS / pixels.mean((-3, -2, -1), keepdim=True).clamp(20)
    return (pixels * gain).clamp_(0, 255)


def to_grayscale(pixels: Tensor) -> Tensor:
    """Replace each of the three channels with the luma."""
    return (pixels * _LUMA_WEIGHTS).sum(-3, keepdim=True).expand_as(pixels)


def to_tensor(image: Image.Image) -> Tensor:
    """Convert an RGB image to a uint8 tensor of shape (3, height, width)."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def select_top_cells(scores: Tensor, count: int) -> Tensor:
    """Return the sorted indices of the `count` highest values in a grid of `scores`."""
    return scores.flatten().topk(count).indices.sort().values


def compute_cell_centers(cell_indices: Tensor, grid_size: int) -> Tensor:
    """Return each cell's (x, y) center in normalized crop coordinates, with shape (..., 2)."""
    columns, rows = cell_indices % grid_size, cell_indices // grid_size
    return (torch.stack([columns, rows], -1) + 0.5) / grid_size


def _sort_cells_by_rim_distance(rim_cell_indices: Tensor, grid_size: int) -> Tensor:
    return _compute_cell_distances(grid_size)[rim_cell_indices].amin(0).argsort(stable=True)


@cache
def _compute_cell_distances(grid_size: int) -> Tensor:
    """Return the distance from each rim grid cell to each cell, multiplied by 4 in the mouth."""
    centers = compute_cell_centers(torch.arange(grid_size**2), grid_size)
    rim_centers = compute_cell_centers(torch.arange(RIM_GRID_SIZE**2), RIM_GRID_SIZE)
    distances: Tensor = (centers - rim_centers[:, None]).norm(dim=-1)
    return distances * (1 + 3 * (centers[:, 1] < _MOUTH_FRACTION))
