"""Extracts `PhotoFeatures` from the bytes of a photo."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Self

import safetensors.torch
import torch
from PIL import Image
from platformdirs import user_cache_path
from torch import Tensor

from wsmial_core.boxes import FULL_IMAGE_BOX, Box, rotate_box
from wsmial_core.features.backbones import Dinov2Detector, Encoder, build_backbone
from wsmial_core.features.cascade import detect_with_cascade
from wsmial_core.features.cutouts import crop_cutout
from wsmial_core.features.detector import Detection, compute_rim_proximity, detect_tongues
from wsmial_core.features.hardware import get_device, get_fast_dtype, has_fast_int8
from wsmial_core.features.transforms import (
    RIM_CELL_COUNT,
    RIM_GRID_SIZE,
    crop_and_resize,
    extract_cell_features,
    rotate_image,
    select_top_cells,
    to_tensor,
)
from wsmial_core.photos.decoding import DecodedPhoto, decode_photo
from wsmial_core.settings import RECIPES, BackboneName, Recipe
lazy from wsmial_core.features.compiled import compile_backbone

FEATURE_FORMAT = 1
"""The cache version. Increment it when the features of a photo change under the same recipe."""
# In normalized coordinates of the tongue's bounds. The margins give marks the skin as context.
_RELATIVE_CROP_BOX = Box(-0.1, 0, 1.11, 1.11)
# Both sizes are in pixels.
_CROP_SIZE = 336
_DECODED_SHORT_SIDE = 640
_DETECTORS = {1: detect_tongues, 2: detect_with_cascade}
_encoder_lock = Lock()


@dataclass(frozen=True)
class PhotoFeatures:
    """The cached representation of one photo: the tongue's crop and its cell features."""

    size: tuple[int, int]
    """The width and height of the photo, in pixels."""
    crop_box: Box
    """The region that the grid spans, in normalized coordinates of the photo."""
    has_tongue: bool
    cell_indices: Tensor
    """Row-major indices on the recipe's grid, of shape (cells,)."""
    codes: Tensor
    """The features divided by `scale`, as int8 of shape (views, cells, channels)."""
    scale: Tensor
    """The quantization step, of shape (channels,)."""
    jpeg: bytes
    """The upright crop, for fine-tuning, localization and the status page."""
    rim_cell_indices: Tensor
    """The rim grid's cells along the tongue's outline. With `jpeg`, they suffice for any recipe."""
    quarter_turns: int = 0
    """The counterclockwise rotation of the crop that the grid and `jpeg` refer to."""

    @property
    def crop_geometry(self) -> tuple[tuple[int, int], Box, int]:
        """The photo's size, the crop box and the rotation, which together identify the crop."""
        return self.size, self.crop_box, self.quarter_turns

    @property
    def aspect_ratio(self) -> float:
        """The upright crop's width divided by its height, in pixels of the photo."""
        ratio = self.crop_box.width * self.size[0] / (self.crop_box.height * self.size[1])
        return 1 / ratio if self.quarter_turns % 2 else ratio

    def to_image_coordinates(self, box: Box) -> Box:
        """Convert `box` from the upright crop to the photo as it is displayed."""
        return rotate_box(box, -self.quarter_turns).to_image_coordinates(self.crop_box)

    def to_crop_coordinates(self, box: Box) -> Box:
        """Convert `box` from the photo as it is displayed to the upright crop."""
        return rotate_box(box.to_crop_coordinates(self.crop_box), self.quarter_turns)

    def open_crop(self) -> Image.Image:
        """Open the upright crop as an image."""
        return Image.open(io.BytesIO(self.jpeg))

    def decode_pixels(self) -> Tensor:
        """Decode the upright crop to a uint8 tensor of shape (3, size, size)."""
        return to_tensor(self.open_crop())

    def to_bytes(self) -> bytes:
        """Serialize to the safetensors format."""
        metadata = [*self.size, *self.crop_box.corners, self.has_tongue]
        return safetensors.torch.save(
            {
                "facts": torch.tensor(metadata, dtype=torch.float64),
                "cells": self.cell_indices,
                "rim": self.rim_cell_indices.clone(),
                "codes": self.codes,
                "scale": self.scale,
                "jpeg": torch.frombuffer(bytearray(self.jpeg), dtype=torch.uint8),
                "turns": torch.tensor(self.quarter_turns),
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize the result of `to_bytes`.

        Raises:
            KeyError: `data` lacks one of the tensors.
        """
        tensors = safetensors.torch.load(data)
        width, height, *corners, has_tongue = tensors["facts"].tolist()
        return cls(
            size=(int(width), int(height)),
            crop_box=Box(*corners),
            has_tongue=bool(has_tongue),
            cell_indices=tensors["cells"],
            codes=tensors["codes"],
            scale=tensors["scale"],
            jpeg=tensors["jpeg"].numpy().tobytes(),
            rim_cell_indices=tensors["rim"],
            quarter_turns=int(tensors["turns"]),
        )


@dataclass(frozen=True)
class _Crop:
    image: Image.Image
    box: Box
    rim_cell_indices: Tensor
    quarter_turns: int


class Reader:
    """A thread-safe feature extractor for one recipe."""

    def __init__(
        self,
        recipe: Recipe | BackboneName,
        weights: Path | None = None,
        compiled_directory: Path | None = None,
    ) -> None:
        """Store the arguments. The networks are loaded on first use.

        Args:
            recipe: A recipe, or a backbone name for its current recipe.
            weights: A directory of pretrained weights to use instead of the model hub.
            compiled_directory: Caches the OpenVINO models. The default is the user's cache.
        """
        self.recipe = recipe if isinstance(recipe, Recipe) else RECIPES[recipe]
        self.weights = weights
        self.compiled_directory = compiled_directory or user_cache_path("wsmial")

    def load_encoder(self) -> Encoder:
        """Return the recipe's encoder, which loads once."""
        with _encoder_lock:
            return _load_encoder(self.recipe, self.weights, self.compiled_directory)

    def load_detector_encoder(self) -> Encoder:
        """Return the detector's encoder, which loads once."""
        with _encoder_lock:
            return _load_detector_encoder(self.weights)

    def detect_tongues(self, images: Sequence[Image.Image]) -> list[Detection]:
        """Run the recipe's detector on RGB images."""
        return _DETECTORS[self.recipe.detector](self.load_detector_encoder(), images)

    @staticmethod
    def decode_photo(data: bytes) -> DecodedPhoto:
        """Decode a photo at the reduced resolution that `extract_features` expects."""
        return decode_photo(data, _DECODED_SHORT_SIDE)

    @torch.no_grad()
    def extract_features(self, photos: Sequence[tuple[bytes, DecodedPhoto]]) -> list[PhotoFeatures]:
        """Crop and encode a batch of photos. ResNet34 has no detector, and uses the full photo.

        Args:
            photos: For each photo, the file's content and the result of `decode_photo`.
        """
        detections: Sequence[Detection | None] = [None] * len(photos)
        if self.recipe.backbone == "dinov2":
            detections = self.detect_tongues([decoded.image for _, decoded in photos])
        crops = [
            self._crop_photo(data, decoded, detection)
            for (data, decoded), detection in zip(photos, detections, strict=True)
        ]
        cell_indices, features = extract_cell_features(
            self.load_encoder(),
            self.recipe,
            [crop.image for crop in crops],
            [crop.rim_cell_indices for crop in crops],
        )
        results = []
        for index, (crop, detection) in enumerate(zip(crops, detections, strict=True)):
            codes, scale = quantize_features(features[index])
            results.append(
                PhotoFeatures(
                    size=photos[index][1].size,
                    crop_box=crop.box,
                    has_tongue=detection is None or detection.is_tongue,
                    cell_indices=cell_indices[index].clone(),
                    codes=codes,
                    scale=scale,
                    jpeg=_encode_jpeg(crop.image),
                    rim_cell_indices=crop.rim_cell_indices,
                    quarter_turns=crop.quarter_turns,
                )
            )
        return results

    @torch.no_grad()
    def recompute_features(self, photo: PhotoFeatures, data: bytes | None = None) -> PhotoFeatures:
        """Apply this reader's recipe to a photo that was read with another recipe.

        Args:
            photo: Supplies the crop, unless this reader's detector finds a tongue in `data`.
            data: The content of the photo's file.
        """
        if data:
            (extracted,) = self.extract_features([(data, self.decode_photo(data))])
            if extracted.has_tongue:
                return extracted
        cell_indices, features = extract_cell_features(
            self.load_encoder(), self.recipe, [photo.open_crop()], [photo.rim_cell_indices]
        )
        codes, scale = quantize_features(features[0])
        return replace(photo, cell_indices=cell_indices[0], codes=codes, scale=scale)

    def _crop_photo(self, data: bytes, decoded: DecodedPhoto, detection: Detection | None) -> _Crop:
        if detection is None:
            crop_box, size, quarter_turns = FULL_IMAGE_BOX, self.recipe.size, 0
            rim_cell_indices = torch.arange(RIM_GRID_SIZE**2)
        else:
            size, quarter_turns = _CROP_SIZE, detection.quarter_turns
            upright_box = _RELATIVE_CROP_BOX.to_image_coordinates(detection.bounds)
            proximity = compute_rim_proximity(detection, upright_box, RIM_GRID_SIZE)
            rim_cell_indices = select_top_cells(proximity, RIM_CELL_COUNT)
            crop_box = rotate_box(upright_box, -quarter_turns)
        source_image = _ensure_resolution(data, decoded, crop_box, size)
        if detection and detection.cutout_mask:
            image = crop_cutout(source_image, detection.cutout_mask, crop_box, size)
        else:
            image = crop_and_resize(source_image, crop_box, size)
        return _Crop(rotate_image(image, quarter_turns), crop_box, rim_cell_indices, quarter_turns)


def quantize_features(features: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize features of shape (views, cells, channels) to int8 codes and a per-channel scale."""
    features = features.float().cpu()
    scale = features.abs().amax((0, 1)).clamp(1e-6) / 127
    return (features / scale).round().to(torch.int8).contiguous(), scale


@cache
def _load_encoder(recipe: Recipe, weights: Path | None, compiled_directory: Path) -> Encoder:
    # In floating point, OpenVINO gains too little over PyTorch to repay its start-up and memory.
    if recipe.int8 and get_device().type == "cpu" and has_fast_int8():
        return compile_backbone(recipe, weights, compiled_directory)
    return build_backbone(recipe, weights, get_fast_dtype())


@cache
def _load_detector_encoder(weights: Path | None) -> Encoder:
    return Dinov2Detector(weights, get_fast_dtype())


def _ensure_resolution(
    data: bytes, decoded: DecodedPhoto, crop_box: Box, min_crop_width: int
) -> Image.Image:
    """Decode again at a higher resolution if downscaling left `crop_box` too few pixels."""
    crop_width = crop_box.width * decoded.image.width
    if crop_width >= min_crop_width or decoded.image.size == decoded.size:
        return decoded.image
    return decode_photo(data, round(min(decoded.image.size) * min_crop_width / crop_width)).image


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95)
    return buffer.getvalue()
