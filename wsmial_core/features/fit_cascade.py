"""Fits the probes of `cascade.py` on synthetic tongues, and writes `cascade.safetensors`.

Run `python -m wsmial_core.features.fit_cascade`. New probes move the crops, and so change the
predictions of the saved models that use this detector.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from safetensors.torch import save_file
from torch import Tensor

from wsmial_core.features.backbones import Dinov2, Dinov2Detector, Encoder
from wsmial_core.features.cascade import (
    GRID_SIZE,
    PROBE_FILE,
    SUBGRID_SIZE,
    build_cutout_view,
    encode_images,
    pool_cutout_patches,
)
from wsmial_core.features.fit_detector import (
    FIRST_SEED,
    augment_color,
    fit_ridge,
    fit_rotation_ridges,
    resize_mask,
)
from wsmial_core.features.transforms import rotate_image
from wsmial_core.photos.synthetic import generate_tongue

_COVERAGE_IMAGE_COUNT, _ROTATION_IMAGE_COUNT, _CUTOUT_TONGUE_COUNT = 280, 120, 200


def fit_cascade() -> dict[str, Tensor]:
    """Fit all probes, and return their tensors by name."""
    encoder = Dinov2Detector(None)
    probes = _fit_coverage_probes(encoder)
    weight, bias = probes["coverage.weight"].mean(1), probes["coverage.bias"].mean()
    ridges = fit_rotation_ridges(
        lambda images: encode_images(encoder, images),
        lambda patches: patches @ weight + bias,
        _ROTATION_IMAGE_COUNT,
    )
    for name, ridge in ridges.items():
        probes |= _to_tensors(name, ridge.coef_, ridge.intercept_)
    return probes | _fit_cutout_probes(encoder)


def _fit_coverage_probes(encoder: Encoder) -> dict[str, Tensor]:
    """Fit the subcells' coverage regression, and average the tongue patches to a prototype."""
    image_patches, image_coverages = [], []
    for index in range(_COVERAGE_IMAGE_COUNT):
        tongue = generate_tongue(
            FIRST_SEED + index, full_frame=index % 4 == 0, has_tongue=index % 14 != 6
        )
        image_patches.append(encode_images(encoder, [augment_color(tongue.image, index)])[0])
        coverage_map = resize_mask(tongue.mask, GRID_SIZE * SUBGRID_SIZE)
        subcells = coverage_map.reshape((GRID_SIZE, SUBGRID_SIZE) * 2).swapaxes(1, 2)
        image_coverages.append(subcells.reshape(GRID_SIZE**2, -1))
    patches, coverage = torch.cat(image_patches), np.concatenate(image_coverages)
    prototype = patches[torch.as_tensor(coverage.mean(1) > 0.9), Dinov2.channels :].mean(0)
    return _fit_probe("coverage", patches, coverage, penalty=0.3) | {"prototype": prototype}


def _fit_cutout_probes(encoder: Encoder) -> dict[str, Tensor]:
    """Fit "cutout" on tongues against other objects, and "cutout_upright" on rotated tongues."""
    rng = np.random.default_rng(0)
    tongue_features, other_features, mean_features = [], [], []
    for index in range(_CUTOUT_TONGUE_COUNT):
        tongue = generate_tongue(FIRST_SEED + index)
        mask = Image.fromarray(tongue.mask).convert("L")
        image = _augment_lighting(tongue.image, mask, rng) if index % 4 else tongue.image
        other_image, other_mask = _generate_other_object(index, tongue.image, mask, rng)
        view = augment_color(build_cutout_view(image, mask), index % 2)
        other_view = augment_color(build_cutout_view(other_image, other_mask), index % 2)
        patches = encode_images(encoder, [view, rotate_image(view, 1 + index % 3), other_view])
        tongue_features.append(pool_cutout_patches(patches[0], mask))
        other_features.append(pool_cutout_patches(patches[2], other_mask))
        mean_features.append(patches[:2].mean(1))
    features = torch.stack(tongue_features + other_features)
    upright_targets = np.tile([1, 0], _CUTOUT_TONGUE_COUNT)
    return {
        **_fit_probe("cutout", features, np.repeat([1, 0], _CUTOUT_TONGUE_COUNT), penalty=1),
        **_fit_probe("cutout_upright", torch.cat(mean_features), upright_targets, penalty=0.1),
        "cutout_prototype": torch.stack(tongue_features).mean(0),
    }


def _augment_lighting(
    image: Image.Image, mask: Image.Image, rng: np.random.Generator
) -> Image.Image:
    """Imitate diffuse light: soften the texture, and darken the tongue's root and its midline."""
    left, top, right, bottom = mask.getbbox() or (0, 0, *mask.size)
    y, x = np.mgrid[: image.height, : image.width]
    u, v = 2 * (x - left) / (right - left) - 1, ((y - top) / (bottom - top)).clip(0, 1)
    root_shadow = np.exp(-((v / rng.uniform(0.1, 0.4)) ** 2) - rng.uniform(0, 2) * u**2)
    midline_shadow = np.exp(-((u / rng.uniform(0.1, 0.5)) ** 2)) * (1 - v)
    gain = (1 - rng.uniform(0, 0.9) * root_shadow) * (1 - rng.uniform(0, 0.3) * midline_shadow)
    blurred_image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 2.5)))
    pixels = np.asarray(ImageEnhance.Contrast(blurred_image).enhance(rng.uniform(0.4, 1)))
    return Image.fromarray((pixels * gain[..., None]).astype(np.uint8))


def _generate_other_object(
    index: int, image: Image.Image, mask: Image.Image, rng: np.random.Generator
) -> tuple[Image.Image, Image.Image]:
    """Return an image and a mask that select something other than exactly one tongue."""
    match index % 5:
        case 0:  # The whole mouth, within an ellipse.
            ellipse_mask = Image.new("L", image.size)
            ImageDraw.Draw(ellipse_mask).ellipse((0, 0, *image.size), 255)
            return image, ellipse_mask
        case 1:  # The whole mouth, within the tongue's enlarged outline.
            return image, mask.crop(mask.getbbox()).resize(mask.size, Image.Resampling.NEAREST)
        case 2:  # Noise, from flat to fine.
            side = int(rng.choice([1, 3, 8, 24, 80]))
            noise = rng.normal(rng.uniform(80, 200, 3), rng.uniform(0, 40), (side, side, 3))
            return Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize(image.size), mask
        case remainder:
            scene = generate_tongue(FIRST_SEED + index, has_tongue=False, full_frame=remainder == 3)
            return scene.image.resize(image.size), mask


def _fit_probe(name: str, inputs: Tensor, targets: ArrayLike, penalty: float) -> dict[str, Tensor]:
    ridge = fit_ridge(inputs, targets, penalty)
    return _to_tensors(name, ridge.coef_.T, ridge.intercept_)


def _to_tensors(name: str, weight: ArrayLike, bias: ArrayLike) -> dict[str, Tensor]:
    return {
        f"{name}.weight": torch.tensor(weight, dtype=torch.float32).contiguous(),
        f"{name}.bias": torch.tensor(bias, dtype=torch.float32),
    }


if __name__ == "__main__":
    save_file(fit_cascade(), PROBE_FILE)
