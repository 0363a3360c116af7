"""Fits the detector's linear probes on synthetic tongues, and writes `finder.safetensors`.

Run `python -m wsmial_core.features.fit_detector`, then increment `FEATURE_FORMAT` in `reader.py`.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import Ridge
from torch import Tensor

from wsmial_core.boxes import FULL_IMAGE_BOX, Box
from wsmial_core.features.backbones import Dinov2, Dinov2Detector, Encoder
from wsmial_core.features.detector import (
    GRID_SIZE,
    PROBE_FILE,
    compute_mask_bounds,
    compute_slope_weights,
    encode_crops,
    predict_coverage,
)
from wsmial_core.features.hardware import get_fast_dtype
from wsmial_core.features.transforms import rotate_image
from wsmial_core.photos.synthetic import generate_tongue

_COVERAGE_IMAGE_COUNT = 280
_ROTATION_IMAGE_COUNT = 200
FIRST_SEED = 1_000_000  # Disjoint from the seeds of the tests and the benchmarks.


def fit_detector() -> dict[str, Tensor]:
    """Fit all probes, and return their tensors by name."""
    encoder = Dinov2Detector(None, get_fast_dtype())
    coverage_probes = _fit_coverage_probes(encoder)
    ridges = fit_rotation_ridges(
        lambda images: encode_crops(encoder, images, [FULL_IMAGE_BOX] * len(images)),
        lambda patches: predict_coverage(patches, coverage_probes),
        _ROTATION_IMAGE_COUNT,
    )
    return coverage_probes | {
        name: torch.tensor(ridge.coef_, dtype=torch.float32) for name, ridge in ridges.items()
    }


def _fit_coverage_probes(encoder: Encoder) -> dict[str, Tensor]:
    """Fit the per-patch coverage regression, and average the tongue patches to a prototype."""
    image_patches, image_coverages = [], []
    for index in range(_COVERAGE_IMAGE_COUNT):
        tongue = generate_tongue(
            FIRST_SEED + index, full_frame=index % 2 == 0, has_tongue=index % 7 != 6
        )
        image = augment_color(tongue.image, index)
        image_patches.append(encode_crops(encoder, [image], [FULL_IMAGE_BOX])[0])
        image_coverages.append(resize_mask(tongue.mask, GRID_SIZE).ravel())
    patches, coverage = torch.cat(image_patches), np.concatenate(image_coverages)
    ridge = fit_ridge(patches, coverage, penalty=0.3)
    return {
        "weight": torch.tensor(ridge.coef_, dtype=torch.float32),
        "bias": torch.tensor(ridge.intercept_, dtype=torch.float32),
        "prototype": patches[torch.as_tensor(coverage > 0.9), Dinov2.channels :].mean(0),
    }


def fit_rotation_ridges(
    encode_images: Callable[[list[Image.Image]], Tensor],
    compute_coverage: Callable[[Tensor], Tensor],
    image_count: int,
) -> dict[str, Ridge]:
    """Fit "tip" on the features' root-to-tip slope, and "upright" on their mean.

    Args:
        encode_images: Returns features of shape (images, patches, channels).
        compute_coverage: Maps one image's features to each patch's coverage by the tongue.
        image_count: The number of synthetic tongues, each of which is used in four rotations.
    """
    rng, feature_slopes, feature_means = np.random.default_rng(0), [], []
    for index in range(image_count):
        tongue = generate_tongue(FIRST_SEED + index)
        # Real crops often exclude the mouth, so the probes must rely on the tongue alone.
        left_margin, right_margin, bottom_margin = rng.uniform(0.02, 0.2, 3).tolist()
        top = rng.uniform(-0.15, 0.1)
        relative_box = Box(-left_margin, top, 1 + right_margin, 1 + bottom_margin)
        bounds = compute_mask_bounds(Image.fromarray(tongue.mask))
        crop_box = relative_box.to_image_coordinates(bounds).clip_to_image()
        crop = augment_color(tongue.image, index).crop(crop_box.to_pixels(tongue.image.size))
        rotated_crops = [rotate_image(crop, quarter_turns) for quarter_turns in range(4)]
        for patches in encode_images(rotated_crops):
            slope_weights = compute_slope_weights(compute_coverage(patches))
            feature_slopes.append(slope_weights @ patches)
            feature_means.append(patches.mean(0))
    tip_directions = np.concatenate([np.roll([1, 0, -1, 0], -count) for count in range(4)])
    tip_targets = np.tile(tip_directions, image_count)
    upright_targets = np.tile([1, 0, 0, 0], image_count)
    return {
        "tip": fit_ridge(torch.cat(feature_slopes), tip_targets, penalty=5),
        "upright": fit_ridge(torch.stack(feature_means), upright_targets, penalty=0.1),
    }


def resize_mask(mask: NDArray[np.bool_], grid_size: int) -> NDArray[np.float32]:
    """Return the fraction of each cell that `mask` covers, with shape (grid_size, grid_size)."""
    image = Image.fromarray(mask.astype(np.float32))
    return np.asarray(image.resize((grid_size, grid_size), Image.Resampling.BOX))


def augment_color(image: Image.Image, index: int) -> Image.Image:
    """Convert every third image to grayscale."""
    return image.convert("L").convert("RGB") if index % 3 == 0 else image


def fit_ridge(inputs: Tensor, targets: ArrayLike, penalty: float) -> Ridge:
    """Fit a ridge regression whose `penalty` is relative to the inputs' count and variance.

    A strong penalty restricts the fit to the high-variance directions, which transfer from
    synthetic to real tongues.
    """
    alpha = penalty * len(inputs) * float(inputs.var(0).mean())
    return Ridge(alpha=alpha).fit(inputs.numpy(), targets)


if __name__ == "__main__":
    save_file(fit_detector(), PROBE_FILE)
