"""Version 2 of the detector: a coarse pass decides the clear cases, and `detector.py` the others.

The coarse pass takes a third of the time of one pass of the full search. `fit_cascade.py` fits its
probes on synthetic tongues only.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from wsmial_core.boxes import FULL_IMAGE_BOX, rotate_box
from wsmial_core.features.backbones import Dinov2, Dinov2Detector, Encoder
from wsmial_core.features.cutouts import crop_cutout, segment_cutout
from wsmial_core.features.detector import (
    MASK_SIZE,
    MIN_TONGUE_SCORE,
    Detection,
    compute_mask_bounds,
    compute_slope_weights,
    detect_tongues,
    encode_crops,
    load_probes,
    threshold_coverage,
)
from wsmial_core.features.transformer import PATCH_SIZE
from wsmial_core.features.transforms import crop_and_resize, rotate_image

PROBE_FILE = Path(__file__).with_name("cascade.safetensors")
INPUT_SIZE = Dinov2Detector.coarse_size
GRID_SIZE = INPUT_SIZE // PATCH_SIZE
SUBGRID_SIZE = 3
"""Each patch predicts the coverage of this many subcells along each side."""
_RELATIVE_MASK_THRESHOLD = 0.55
# Real close-ups score 0.8 to 1.1, and closed mouths at most 0.7.
_MIN_CLOSE_UP_SCORE = 0.75
# The mean coverage of the photo. At a greater distance, the mask tends to include the chin.
_MIN_CLOSE_UP_COVERAGE = 0.43
# The sum of the upright probe's score and the tip probe's margin. Rotated photos stay under 0.3.
_MIN_UPRIGHT_SCORE = 0.4

_CUTOUT_MARGIN = 0.08
# The probe separates tongues from mouths and smooth surfaces, and the similarity to the prototype
# separates them from textures that no synthetic image has.
_TYPICAL_SIMILARITY, _SIMILARITY_WEIGHT = 0.9, 2
# Real tongues score 0.2 to 1.1, whole mouths with a tongue up to 0.5, and other objects up to 0.15.
_MIN_CUTOUT_SCORE, _CONFIDENT_CUTOUT_SCORE = 0.2, 0.5
# A tongue with this score in the full search, and whose bounds cover less than this fraction of the
# object's bounds, is part of a segmented face or mouth.
_MIN_PART_SCORE, _MAX_PART_AREA_FRACTION = 0.44, 0.8
_MIN_CUTOUT_UPRIGHT_SCORE, _MIN_CUTOUT_ROTATION_MARGIN = 0.35, 0.3


def detect_with_cascade(encoder: Encoder, images: Sequence[Image.Image]) -> list[Detection]:
    """Detect the tongue in each image. The arguments are those of `detect_tongues`."""
    masks = [segment_cutout(image) for image in images]
    views = [
        build_cutout_view(image, mask) if mask else image
        for image, mask in zip(images, masks, strict=True)
    ]
    batch_patches = encode_images(encoder, views)
    return [
        _detect_cutout(encoder, image, mask, patches)
        if mask
        else _detect_close_up(patches) or detect_tongues(encoder, [image])[0]
        for image, mask, patches in zip(images, masks, batch_patches, strict=True)
    ]


def encode_images(encoder: Encoder, images: Sequence[Image.Image]) -> Tensor:
    """Return the coarse pass's features, with shape (images, patches, channels)."""
    return encode_crops(encoder, images, [FULL_IMAGE_BOX] * len(images), INPUT_SIZE)


def build_cutout_view(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Crop a cutout to its `mask`, with the margin and the background that the probes expect."""
    crop_box = compute_mask_bounds(mask).expand_edges(_CUTOUT_MARGIN, _CUTOUT_MARGIN)
    return crop_cutout(image, mask, crop_box, INPUT_SIZE)


def pool_cutout_patches(patches: Tensor, mask: Image.Image) -> Tensor:
    """Average the `patches` of `build_cutout_view` within `mask`, to the shape (channels,)."""
    crop_box = compute_mask_bounds(mask).expand_edges(_CUTOUT_MARGIN, _CUTOUT_MARGIN)
    coverage = np.array(crop_and_resize(mask, crop_box, GRID_SIZE, fill_color=0), np.float32)
    return torch.from_numpy(coverage / coverage.sum()).flatten() @ patches


def _apply_probe(name: str, features: Tensor) -> Tensor:
    probes = load_probes(PROBE_FILE)
    return features @ probes[f"{name}.weight"] + probes[f"{name}.bias"]


def _detect_close_up(patches: Tensor) -> Detection | None:
    """Return the tongue only if it is large, unambiguous and upright."""
    subcells = _apply_probe("coverage", patches)
    coverage = subcells.mean(1)
    peak = float(coverage.topk(GRID_SIZE).values.mean())
    pooled_features = coverage.clamp(0).square() @ patches[:, Dinov2.channels :]
    similarity = torch.cosine_similarity(pooled_features, load_probes(PROBE_FILE)["prototype"], 0)
    coverage_map = subcells.view(GRID_SIZE, GRID_SIZE, SUBGRID_SIZE, SUBGRID_SIZE).transpose(1, 2)
    coverage_map = coverage_map.reshape(GRID_SIZE * SUBGRID_SIZE, -1)
    mask = threshold_coverage(coverage_map, _RELATIVE_MASK_THRESHOLD * peak)
    detection = Detection(FULL_IMAGE_BOX, mask, float(similarity.clamp(0)) * peak, patches)
    tip_scores = _apply_probe("tip", compute_slope_weights(coverage) @ patches)
    tip_margin = tip_scores[0] - tip_scores[1:].max()
    is_close_up = (
        detection.score >= _MIN_CLOSE_UP_SCORE
        and coverage.clamp(0, 1).mean() >= _MIN_CLOSE_UP_COVERAGE
        and _apply_probe("upright", patches.mean(0)) + tip_margin >= _MIN_UPRIGHT_SCORE
    )
    return detection if is_close_up else None


def _detect_cutout(
    encoder: Encoder, image: Image.Image, mask: Image.Image, patches: Tensor
) -> Detection:
    """Decide whether the object in `mask` is a tongue, contains one, or does neither."""
    features, bounds = pool_cutout_patches(patches, mask), compute_mask_bounds(mask)
    similarity = torch.cosine_similarity(features, load_probes(PROBE_FILE)["cutout_prototype"], 0)
    score = float(
        _apply_probe("cutout", features) + _SIMILARITY_WEIGHT * (similarity - _TYPICAL_SIMILARITY)
    )
    if score < _CONFIDENT_CUTOUT_SCORE:
        (detection,) = detect_tongues(encoder, [image])
        is_smaller = detection.bounds.area < _MAX_PART_AREA_FRACTION * bounds.area
        if score < _MIN_CUTOUT_SCORE or (is_smaller and detection.score >= _MIN_PART_SCORE):
            return detection
    quarter_turns = _find_cutout_rotation(encoder, image, mask, patches)
    upright_mask = rotate_image(crop_and_resize(mask, bounds, MASK_SIZE), quarter_turns)
    upright_bounds, score = rotate_box(bounds, quarter_turns), max(score, MIN_TONGUE_SCORE)
    return Detection(upright_bounds, upright_mask, score, patches, quarter_turns, cutout_mask=mask)


def _find_cutout_rotation(
    encoder: Encoder, image: Image.Image, mask: Image.Image, patches: Tensor
) -> int:
    """Return the counterclockwise quarter turns that make a cutout upright, or 0 if uncertain."""
    if _apply_probe("cutout_upright", patches.mean(0)) >= _MIN_CUTOUT_UPRIGHT_SCORE:
        return 0
    view = build_cutout_view(image, mask)
    rotated_patches = encode_images(encoder, [rotate_image(view, count) for count in (1, 2, 3)])
    scores = _apply_probe("cutout_upright", torch.cat([patches[None], rotated_patches]).mean(1))
    return int(scores.argmax()) if scores.max() - scores[0] >= _MIN_CUTOUT_ROTATION_MARGIN else 0
