"""Detects the tongue and its orientation, so that features have a fixed scale and rotation.

Linear probes on DINOv2 patch features predict the tongue's coverage of each patch and the direction
of its tip. `fit_detector.py` fits them on synthetic tongues only, so they require no annotated
masks and contain no patient data.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from scipy import ndimage
from torch import Tensor

from wsmial_core.boxes import FULL_IMAGE_BOX, Box, compute_corner_distance
from wsmial_core.features.backbones import Dinov2, Dinov2Detector, Encoder
from wsmial_core.features.cutouts import select_largest_component
from wsmial_core.features.transformer import PATCH_SIZE
from wsmial_core.features.transforms import crop_and_resize, rotate_image, to_tensor

PROBE_FILE = Path(__file__).with_name("finder.safetensors")
INPUT_SIZE, GRID_SIZE = Dinov2Detector.size, Dinov2Detector.size // PATCH_SIZE
MASK_SIZE = 96
# The mask's threshold, relative to the peak coverage.
_RELATIVE_MASK_THRESHOLD = 0.55
# Real tongues score above 0.4 and other scenes below 0.3. A false negative is the worse error.
MIN_TONGUE_SCORE = 0.33
# A candidate that scores below this is not refined.
_MIN_CANDIDATE_SCORE = 0.1
# A detection that reaches this score ends the search.
_CONFIDENT_SCORE = 0.4
# Zoom in while the tongue's bounds cover less than this fraction of the crop.
_MIN_CROP_AREA_FRACTION = 0.36
_MAX_ZOOM_COUNT = 2
# Recenter the crop if the tongue's bounds cover less than this fraction of the photo.
_SMALL_TONGUE_AREA = 0.04
# In tongue widths. Close-up photos have this margin, and the detected outline depends on it.
_CROP_MARGIN = 0.13
_MAX_RECENTER_COUNT = 4
# Recentering stops once no edge moves by this fraction of the crop.
_RECENTER_TOLERANCE = 0.1
_MAX_CANDIDATE_COUNT = 3
# Fractions of the short side of the image that is searched.
_CANDIDATE_SIZE, _REFINED_CANDIDATE_SIZE, _TINY_TONGUE_WIDTH = 0.42, 0.65, 0.12
# The correct rotation has a margin of 0.5 to 2. On upright photos, wrong rotations stay under 0.3.
_MIN_ROTATION_MARGIN = 0.45


@dataclass(frozen=True)
class Detection:
    """The detector's output for one crop, in coordinates of the photo after `quarter_turns`."""

    crop_box: Box
    mask: Image.Image
    """The tongue's binary mask, which spans `crop_box`."""
    score: float
    """The similarity to the tongue prototype, weighted by the peak coverage."""
    patches: Tensor
    """The patch features, of shape (patches, channels)."""
    quarter_turns: int = 0
    """The counterclockwise rotation that makes the tongue upright."""
    cutout_mask: Image.Image | None = None
    """If the tongue is a cutout, its binary mask, which spans the photo before any rotation."""

    @property
    def is_tongue(self) -> bool:
        return self.score >= MIN_TONGUE_SCORE

    @cached_property
    def bounds(self) -> Box:
        """The bounding box of the mask, in normalized coordinates of the rotated photo."""
        return compute_mask_bounds(self.mask).to_image_coordinates(self.crop_box)


def detect_tongues(encoder: Encoder, images: Sequence[Image.Image]) -> list[Detection]:
    """Detect the most probable tongue in each image.

    Each image takes one forward pass, and more only if its tongue is small, uncertain or rotated.

    Args:
        encoder: Maps a batch of pixels to the features of `Dinov2Detector`.
        images: RGB images of any size.
    """
    batch_patches = encode_crops(encoder, images, [FULL_IMAGE_BOX] * len(images))
    detections = []
    for image, patches in zip(images, batch_patches, strict=True):
        detection = _search_tongue(encoder, image, _build_detection(patches, FULL_IMAGE_BOX))
        detections.append(_correct_rotation(encoder, image, detection))
    return detections


def encode_crops(
    encoder: Encoder,
    images: Sequence[Image.Image],
    crop_boxes: Sequence[Box],
    size: int = INPUT_SIZE,
) -> Tensor:
    """Return the patch features of one crop per image, with shape (images, patches, channels)."""
    crops = [
        ImageOps.autocontrast(crop_and_resize(image, crop_box, size), preserve_tone=True)
        for image, crop_box in zip(images, crop_boxes, strict=True)
    ]
    return encoder(torch.stack([to_tensor(crop) for crop in crops])).float().cpu()


def compute_mask_bounds(mask: Image.Image) -> Box:
    """Return the normalized bounding box of the nonzero pixels, or the full image if none."""
    image_edges = 0, 0, *mask.size
    return Box(*mask.getbbox() or image_edges).to_crop_coordinates(Box(*image_edges))


def predict_coverage(patches: Tensor, probes: dict[str, Tensor]) -> Tensor:
    """Predict the fraction of each patch that is tongue. The result is not clipped to [0, 1].

    Args:
        patches: The patch features, of shape (patches, channels).
        probes: The tensors of `PROBE_FILE`.
    """
    return patches @ probes["weight"] + probes["bias"]


def compute_slope_weights(coverage: Tensor) -> Tensor:
    """Compute the weights that measure a per-patch value's vertical slope within the tongue.

    Args:
        coverage: The result of `predict_coverage`, of shape (patches,).

    Returns:
        The weights for 0 to 3 quarter turns, of shape (4, patches).
    """
    grid_size = math.isqrt(len(coverage))
    row_positions = torch.linspace(-1, 1, grid_size)[:, None].expand(grid_size, grid_size)
    positions = torch.stack([row_positions.rot90(-count).flatten() for count in range(4)])
    weights = coverage.clamp(0, 1) / coverage.clamp(0, 1).sum()
    return (positions - (positions @ weights)[:, None]) * weights


def threshold_coverage(coverage_map: Tensor, threshold: float) -> Image.Image:
    """Upsample a square map, and return the mask of its main component above `threshold`."""
    coarse_map, threshold = Image.fromarray(coverage_map.numpy()), max(threshold, 0.1)
    fine_map = np.asarray(coarse_map.resize((MASK_SIZE, MASK_SIZE), Image.Resampling.BICUBIC))
    mask = select_largest_component(fine_map > threshold, (fine_map - threshold).clip(0))
    return Image.fromarray(mask).convert("L")


def compute_rim_proximity(detection: Detection, crop_box: Box, grid_size: int) -> Tensor:
    """Compute how close (0 to 1) each cell is to the sides and the tip of the tongue.

    Args:
        detection: Supplies the tongue's mask.
        crop_box: The region that the grid spans, in the coordinates of `detection`.
        grid_size: The number of cells along each side.

    Returns:
        The proximities, of shape (grid_size, grid_size).
    """
    padded_mask = ImageOps.expand(detection.mask, 1)
    padded_box = detection.crop_box.expand_edges(1 / MASK_SIZE, 1 / MASK_SIZE)
    mask = crop_and_resize(padded_mask, crop_box.to_crop_coordinates(padded_box), grid_size)
    coverage = ndimage.uniform_filter(np.asarray(mask) / 255, 5, mode="constant")
    # Marks lie just inside the outline, and never in the top rows, which border the mouth.
    proximity = torch.from_numpy(1 - np.abs(coverage - 0.58)).float()
    proximity[: grid_size // 10] = 0
    return proximity


@cache
def load_probes(path: Path = PROBE_FILE) -> dict[str, Tensor]:
    """Load the tensors of a probe file, once."""
    return load_file(path)


def _search_tongue(encoder: Encoder, image: Image.Image, initial: Detection) -> Detection:
    """Zoom in on the `initial` full-image detection. If that fails, test candidate regions."""
    best = initial
    # Saved models depend on these exact crops: a 1% shift changes a logit by about 0.5.
    for _ in range(_MAX_ZOOM_COUNT):
        if best.bounds.area < _MIN_CROP_AREA_FRACTION * best.crop_box.area:
            crop_box = best.bounds.expand_edges(0.17, 0.17).clip_to_image()
            best = _detect_in_crop(encoder, image, crop_box)
    if best.is_tongue and best.bounds.area < _SMALL_TONGUE_AREA:
        best = _recenter_crop(encoder, image, best)
    if best.is_tongue:
        return best
    candidate_boxes = _propose_regions(initial, image.size, _CANDIDATE_SIZE)
    for crop_box in islice(candidate_boxes, _MAX_CANDIDATE_COUNT):
        candidate = _detect_in_crop(encoder, image, crop_box)
        if _MIN_CANDIDATE_SCORE < candidate.score < MIN_TONGUE_SCORE:
            refined_box = next(_propose_regions(candidate, image.size, _REFINED_CANDIDATE_SIZE))
            candidate = _detect_in_crop(encoder, image, refined_box)
        candidate = _recenter_crop(encoder, image, candidate)
        # Any small round object scores moderately when magnified, so it needs a higher score.
        is_tiny = candidate.bounds.width * image.width < _TINY_TONGUE_WIDTH * min(image.size)
        if candidate.score > max(best.score, _CONFIDENT_SCORE if is_tiny else MIN_TONGUE_SCORE):
            best = candidate
        if best.score >= _CONFIDENT_SCORE:
            break
    return best


def _propose_regions(
    detection: Detection, image_size: tuple[int, int], size_fraction: float
) -> Iterator[Box]:
    """Yield squares around the heatmap's peaks, highest first, with non-maximum suppression.

    At a distance the mask can cover the whole face, but the peak still lies on the tongue. The side
    of each square is `size_fraction` of the shorter side of the detection's crop.
    """
    probes, patches, crop_box = load_probes(), detection.patches, detection.crop_box
    similarity = torch.cosine_similarity(patches[:, Dinov2.channels :], probes["prototype"][None])
    heatmap = predict_coverage(patches, probes).clamp(0) * similarity.clamp(0)
    heatmap = heatmap.view(GRID_SIZE, GRID_SIZE)
    crop_size = crop_box.width * image_size[0], crop_box.height * image_size[1]
    half_width, half_height = (size_fraction * min(crop_size) / side / 2 for side in crop_size)
    while True:
        row, column = divmod(int(heatmap.argmax()), GRID_SIZE)
        heatmap[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = -1
        x, y = (column + 0.5) / GRID_SIZE, (row + 0.5) / GRID_SIZE
        region = Box(x - half_width, y - half_height, x + half_width, y + half_height)
        yield region.to_image_coordinates(crop_box).clip_to_image()


def _recenter_crop(encoder: Encoder, image: Image.Image, detection: Detection) -> Detection:
    """Refit the crop to the mask until it converges. A coarse crop can truncate the tongue."""
    for _ in range(_MAX_RECENTER_COUNT):
        bounds = detection.bounds
        aspect_ratio = bounds.width * image.width / (bounds.height * image.height)
        crop_box = bounds.expand_edges(_CROP_MARGIN, _CROP_MARGIN * aspect_ratio).clip_to_image()
        relative_box = crop_box.to_crop_coordinates(detection.crop_box)
        has_converged = compute_corner_distance(relative_box, FULL_IMAGE_BOX) < _RECENTER_TOLERANCE
        if detection.score < _MIN_CANDIDATE_SCORE or has_converged:
            break
        detection = _detect_in_crop(encoder, image, crop_box)
    return detection


def _correct_rotation(encoder: Encoder, image: Image.Image, detection: Detection) -> Detection:
    """Apply a rotation only if the crop's four rotations and a new search all support it."""
    if not detection.is_tongue or _score_tip_directions(detection.patches).argmax() == 0:
        return detection
    crop = crop_and_resize(image, detection.crop_box, INPUT_SIZE)
    rotated_crops = [rotate_image(crop, quarter_turns) for quarter_turns in range(4)]
    rotated_patches = encode_crops(encoder, rotated_crops, [FULL_IMAGE_BOX] * 4)
    tip_scores = [
        _score_tip_directions(patches).roll(quarter_turns)
        for quarter_turns, patches in enumerate(rotated_patches)
    ]
    # Add both probes' scores, because the tip probe and the upright probe fail on different photos.
    scores = torch.stack(tip_scores).mean(0) + rotated_patches.mean(1) @ load_probes()["upright"]
    if scores.max() - scores[0] < _MIN_ROTATION_MARGIN:
        return detection
    quarter_turns = int(scores.argmax())
    rotated_image = rotate_image(image, quarter_turns)
    initial = _detect_in_crop(encoder, rotated_image, FULL_IMAGE_BOX)
    rotated_detection = _search_tongue(encoder, rotated_image, initial)
    if not rotated_detection.is_tongue or _score_tip_directions(rotated_detection.patches).argmax():
        return detection
    return replace(rotated_detection, quarter_turns=quarter_turns)


def _score_tip_directions(patches: Tensor) -> Tensor:
    """Score how clearly the tip points downward after 0 to 3 quarter turns, with shape (4,)."""
    probes = load_probes()
    return compute_slope_weights(predict_coverage(patches, probes)) @ (patches @ probes["tip"])


def _detect_in_crop(encoder: Encoder, image: Image.Image, crop_box: Box) -> Detection:
    return _build_detection(encode_crops(encoder, [image], [crop_box])[0], crop_box)


def _build_detection(patches: Tensor, crop_box: Box) -> Detection:
    """Segment the connected component with the most coverage, and score the crop."""
    probes = load_probes()
    coverage = predict_coverage(patches, probes)
    threshold = _RELATIVE_MASK_THRESHOLD * float(coverage.topk(5).values.mean())
    mask = threshold_coverage(coverage.view(GRID_SIZE, GRID_SIZE), threshold)
    pooled_features = coverage.clamp(0).square() @ patches[:, Dinov2.channels :]
    similarity = torch.cosine_similarity(pooled_features, probes["prototype"], 0)
    score = similarity.clamp(0) * coverage.topk(GRID_SIZE).values.mean()
    return Detection(crop_box, mask, float(score), patches)
