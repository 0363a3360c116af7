"""Segments cutouts, which are images of one object on a black or white background.

Decoding makes transparent pixels white. Whether the object is a tongue is the detector's decision.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageStat
from scipy import ndimage

from wsmial_core.boxes import Box
from wsmial_core.features.transforms import crop_and_resize

# In gray levels: the distance of the background from black or white, and the noise within it.
_MAX_BACKGROUND_OFFSET, _BACKGROUND_TOLERANCE = 20, 6
# JPEG ringing stays within a block of 8 pixels, and below this fraction of the edge's contrast.
_RINGING_WINDOW, _RINGING_FRACTION = 13, 0.3
# Smoothing with a threshold above 0.5 also removes the edge pixels that contain background.
_SMOOTHING_FILTER, _SMOOTHING_THRESHOLD = ImageFilter.BoxBlur(2), 0.7
# A larger object is segmented at a reduced resolution, with at least this many pixels per side.
_SEGMENTATION_SIDE = 400
# The object must contain this fraction of all foreground pixels, and be this many pixels across.
_MIN_FOREGROUND_FRACTION, _MIN_OBJECT_SIDE = 0.9, 16
# An object that fills more of its bounds is a rectangular photo with a border.
_MAX_BOUNDS_FILL = 0.95
# Relative to the object's mean color. The crop's mean, which sets the gain of the backbone's input,
# then depends on the tongue as it does in a photo, and the outline retains its contrast.
_BACKGROUND_BRIGHTNESS = 0.5


def segment_cutout(image: Image.Image) -> Image.Image | None:
    """Return the object's binary mask at the size of `image`, or None if it is not a cutout."""
    contrast = _subtract_background(image)
    if contrast is None:
        return None
    # The filters run only around the pixels that differ from the background.
    region = contrast.point(lambda level: level > _BACKGROUND_TOLERANCE).getbbox()
    if region is None:
        return None
    contrast = contrast.crop(region)
    factor = max(min(contrast.size) // _SEGMENTATION_SIDE, 1)
    foreground = _threshold_contrast(contrast.reduce(factor))
    if not foreground.any():
        return None
    component = select_largest_component(foreground, foreground)
    height, width, area = component.any(1).sum(), component.any(0).sum(), component.sum()
    if (
        min(height, width) < _MIN_OBJECT_SIDE
        or area > _MAX_BOUNDS_FILL * height * width
        or area < _MIN_FOREGROUND_FRACTION * foreground.sum()
    ):
        return None
    mask = Image.new("L", image.size)
    mask.paste(Image.fromarray(component).resize(contrast.size), region)
    return mask


def crop_cutout(image: Image.Image, mask: Image.Image, crop_box: Box, size: int) -> Image.Image:
    """Crop as `crop_and_resize` does, with one standard background inside and beyond `image`.

    Args:
        image: An RGB cutout.
        mask: The result of `segment_cutout`, for any resolution of `image`.
        crop_box: The region to crop.
        size: The side length of the result, in pixels.
    """
    mask = mask.resize(image.size, Image.Resampling.BILINEAR)
    color = tuple(round(_BACKGROUND_BRIGHTNESS * mean) for mean in ImageStat.Stat(image, mask).mean)
    composite = Image.composite(image, Image.new("RGB", image.size, color), mask)
    return crop_and_resize(composite, crop_box, size, fill_color=color)


def select_largest_component(
    foreground: NDArray[np.bool_], weights: NDArray[np.bool_ | np.float32]
) -> NDArray[np.bool_]:
    """Return the connected component with the largest sum of `weights`, with its holes filled."""
    component_ids, _ = ndimage.label(foreground)
    best_id = np.bincount(component_ids.ravel(), weights.ravel()).argmax()
    # Fill holes in half the time of `binary_fill_holes`: the exterior always gets the label 1.
    background_ids, _ = ndimage.label(np.pad(component_ids != best_id, 1, constant_values=True))
    mask: NDArray[np.bool_] = background_ids[1:-1, 1:-1] != 1
    return mask


def _subtract_background(image: Image.Image) -> Image.Image | None:
    """Return each pixel's contrast with the background, or None unless that is black or white."""
    gray = image.convert("L")
    corners = np.sort(np.asarray(gray)[[0, 0, -1, -1], [0, -1, 0, -1]]).tolist()
    # The root of a tightly cropped tongue can cover two corners.
    if corners[1] <= _MAX_BACKGROUND_OFFSET:
        return gray.point(lambda level: level - corners[0])
    if corners[2] >= 255 - _MAX_BACKGROUND_OFFSET:
        return gray.point(lambda level: corners[3] - level)
    return None


def _threshold_contrast(contrast: Image.Image) -> NDArray[np.bool_]:
    """Return the pixels that differ from the background by more than noise and JPEG ringing."""
    levels = np.asarray(contrast)
    edge_levels = ndimage.maximum_filter(levels, _RINGING_WINDOW).astype(np.float32)
    foreground = levels > np.maximum(_RINGING_FRACTION * edge_levels, _BACKGROUND_TOLERANCE)
    density = Image.fromarray(foreground).convert("L").filter(_SMOOTHING_FILTER)
    return np.asarray(density) > 255 * _SMOOTHING_THRESHOLD
