"""Pretrained networks that map pixels to a grid of cell features, and their weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
lazy import timm  # The import is slow, and only ResNet34 needs it.
lazy from huggingface_hub import hf_hub_download, try_to_load_from_cache

from wsmial_core.errors import WsmialError
from wsmial_core.features.hardware import get_device
from wsmial_core.features.transformer import (
    CHANNEL_COUNT,
    PATCH_SIZE,
    VisionTransformer,
    split_patches,
)
from wsmial_core.messages import msg
from wsmial_core.settings import RECIPES, BackboneName, Recipe

Encoder = Callable[..., Tensor]
"""A frozen `Backbone`, or a function with the same inputs and output."""
WEIGHTS_FILE_NAME = "model.safetensors"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """A pretrained network, initially frozen, in evaluation mode and on the selected device.

    `forward(pixels, cell_indices)` takes pixels of shape (batch, 3, size, size) with values from 0
    to 255, and row-major grid indices of shape (batch, tokens), which default to all cells. It
    returns features of shape (batch, tokens, channels).
    """

    name: ClassVar[BackboneName]
    hub_name: ClassVar[str]
    channels: ClassVar[int]

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        parameter = next(self.parameters())
        scaled_pixels = pixels.to(parameter.device) / 255
        mean = scaled_pixels.new_tensor(_IMAGENET_MEAN)[:, None, None]
        std = scaled_pixels.new_tensor(_IMAGENET_STD)[:, None, None]
        return ((scaled_pixels - mean) / std).to(parameter.dtype)


class Dinov2(Backbone):
    """The first `recipe.depth` blocks of DINOv2 ViT-S/14, run on only the requested cells.

    All instances with the same weights file and `dtype` share one copy of the weights.
    """

    name, hub_name = "dinov2", "vit_small_patch14_reg4_dinov2.lvd142m"
    channels = CHANNEL_COUNT

    def __init__(
        self,
        weights: Path | None,
        recipe: Recipe = RECIPES["dinov2"],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Load the network from the `weights` directory, or else from the model hub."""
        super().__init__()
        self.network = _load_transformer(find_weights(self.name, weights), dtype)
        self.positions = nn.Buffer(self.network.resample_positions(recipe.size // PATCH_SIZE))
        self.output_depths: Sequence[int] = [recipe.depth]

    def forward(self, pixels: Tensor, cell_indices: Tensor | None = None) -> Tensor:
        patches = select_tokens(split_patches(self._normalize_pixels(pixels)), cell_indices)
        positions = select_tokens(self.positions.expand(pixels.shape[0], -1, -1), cell_indices)
        features: Tensor = self.network(patches, positions, self.output_depths)
        return features


class Dinov2Detector(nn.Module):
    """The detector's encoder, which concatenates the outputs of two blocks at low resolution.

    Inputs of `size` pixels give the semantic features of blocks 10 and 12. Inputs of `coarse_size`
    pixels give those of blocks 6 and 8.
    """

    size, coarse_size = 168, 112

    def __init__(self, weights: Path | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.backbones = nn.ModuleDict()
        for size, output_depths in (self.size, [10, 12]), (self.coarse_size, [6, 8]):
            backbone = Dinov2(weights, RECIPES["dinov2"].copy_with(size=size), dtype)
            backbone.output_depths = output_depths
            self.backbones[str(size)] = backbone

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.backbones[str(pixels.shape[-1])](pixels)
        return features


class Resnet34(Backbone):
    """The convolutional stages of ResNet34, which is the paper's backbone."""

    name, hub_name = "resnet34", "resnet34.tv_in1k"
    channels = 512

    def __init__(
        self,
        weights: Path | None,
        recipe: Recipe = RECIPES["resnet34"],
        dtype: torch.dtype = torch.float32,
        *,
        pretrained: bool = True,
    ) -> None:
        """Build the network. If `pretrained`, load it from `weights` or else from the model hub."""
        super().__init__()
        weights_file = find_weights(self.name, weights) if pretrained else None
        with _report_damaged_weights(weights_file, self.hub_name):
            self.network: Any = timm.create_model(
                self.hub_name,
                pretrained,
                pretrained_cfg_overlay={"file": weights_file},
                num_classes=0,
            )
        self.requires_grad_(False).eval().to(get_device(), dtype)
        self.size = recipe.size

    def forward(self, pixels: Tensor, cell_indices: Tensor | None = None) -> Tensor:
        inputs = self._normalize_pixels(pixels).contiguous(memory_format=torch.channels_last)
        tokens = self.network.forward_features(inputs).flatten(2).transpose(1, 2)
        return select_tokens(tokens, cell_indices)


BACKBONES: dict[BackboneName, type[Dinov2 | Resnet34]] = {"dinov2": Dinov2, "resnet34": Resnet34}


def build_backbone(
    recipe: Recipe, weights: Path | None, dtype: torch.dtype = torch.float32
) -> Backbone:
    """Build the backbone of `recipe`, from the `weights` directory or else from the model hub."""
    return BACKBONES[recipe.backbone](weights, recipe, dtype)


def select_tokens(tokens: Tensor, cell_indices: Tensor | None) -> Tensor:
    """Gather tokens by index.

    Args:
        tokens: Shape (batch, cells, channels).
        cell_indices: Shape (batch, count), or None to select all tokens.

    Returns:
        The tokens, of shape (batch, count, channels).
    """
    if cell_indices is None:
        return tokens
    indices = cell_indices.to(tokens.device)[..., None].expand(-1, -1, tokens.shape[-1])
    return tokens.gather(1, indices)


def find_weights(backbone: BackboneName, directory: Path | None) -> str:
    """Return the path of a backbone's weights file.

    Args:
        backbone: The backbone's name.
        directory: Contains the file, directly or in a subdirectory with the hub's model name. If
            None, the file comes from the hub's local cache, and is downloaded if necessary.

    Raises:
        WsmialError: The file is not in `directory`, or the download fails.
    """
    hub_name = BACKBONES[backbone].hub_name
    repository = f"timm/{hub_name}"
    if directory is not None:
        for path in (directory / hub_name / WEIGHTS_FILE_NAME, directory / WEIGHTS_FILE_NAME):
            if path.is_file():
                return str(path)
        raise WsmialError(
            msg(
                "The weights are not in {directory}. Put {file} from huggingface.co/{repository} "
                "in {subdirectory}, or unset WSMIAL_WEIGHTS.",
                directory=directory,
                file=WEIGHTS_FILE_NAME,
                repository=repository,
                subdirectory=directory / hub_name,
            )
        )
    if isinstance(cached_path := try_to_load_from_cache(repository, WEIGHTS_FILE_NAME), str):
        return cached_path
    try:
        return hf_hub_download(repository, WEIGHTS_FILE_NAME)
    except Exception as error:  # The hub passes on the errors of several HTTP libraries.
        raise WsmialError(
            msg(
                "The weights {repository} could not be downloaded ({cause}). Connect to the "
                "internet and try again, set HF_ENDPOINT to a mirror, or set WSMIAL_WEIGHTS to a "
                "folder that holds them.",
                repository=repository,
                cause=_describe_root_cause(error),
            )
        ) from error


@cache
def _load_transformer(weights_file: str, dtype: torch.dtype) -> VisionTransformer:
    with _report_damaged_weights(weights_file, Dinov2.hub_name):
        # A memory-mapped file would crash the process if it were overwritten.
        state = load_file(weights_file, backend="pread")
        network = VisionTransformer(state, dtype)
    return network.to(get_device())


@contextmanager
def _report_damaged_weights(weights_file: str | None, hub_name: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, KeyError) as error:
        raise WsmialError(
            msg(
                "{file} is damaged or does not hold {name}. Move it away, and download the "
                "weights again.",
                # The hub's cache would only link to the same file again.
                file=weights_file and Path(weights_file).resolve(),
                name=hub_name,
            )
        ) from error


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0] or type(error).__name__
