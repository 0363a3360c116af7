"""Inference for DINOv2 ViT-S/14 with registers, from timm's weights file.

Importing timm takes seconds, and its models cannot share weights between input sizes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH_SIZE, CHANNEL_COUNT = 14, 384
_BLOCK_COUNT, _HEAD_COUNT, _REGISTER_COUNT, _PRETRAINED_GRID_SIZE = 12, 6, 4, 37
_NORM_EPSILON = 1e-6


class _Linear(nn.Linear):
    """A linear layer that computes in the dtype of its weights."""

    def reset_parameters(self) -> None:
        """Skip the random initialization, which is slow and which loading overwrites."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.to(self.weight.dtype))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = CHANNEL_COUNT
        self.norm1, self.norm2 = (nn.LayerNorm(width, _NORM_EPSILON) for _ in range(2))
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.empty(width)}) for _ in range(2))
        self.attn = nn.ModuleDict({"qkv": _Linear(width, 3 * width), "proj": _Linear(width, width)})
        self.mlp = nn.ModuleDict(
            {"fc1": _Linear(width, 4 * width), "fc2": _Linear(4 * width, width)}
        )

    def forward(self, tokens: Tensor) -> Tensor:
        projections = self.attn["qkv"](self.norm1(tokens)).unflatten(-1, (3, _HEAD_COUNT, -1))
        heads = functional.scaled_dot_product_attention(*projections.permute(2, 0, 3, 1, 4))
        update = self.attn["proj"](heads.transpose(1, 2).flatten(2))
        tokens = tokens.addcmul(update, self.ls1["gamma"])
        update = self.mlp["fc2"](functional.gelu(self.mlp["fc1"](self.norm2(tokens))))
        return tokens.addcmul(update, self.ls2["gamma"])


class VisionTransformer(nn.Module):
    """A frozen network for any square input. The parameters have timm's names."""

    def __init__(self, state: dict[str, Tensor], dtype: torch.dtype) -> None:
        """Build the network around the tensors in `state`.

        Args:
            state: The content of the weights file.
            dtype: The precision of the blocks' linear layers. Everything else is float32.

        Raises:
            RuntimeError: The names or the shapes in `state` are those of another network.
        """
        super().__init__()
        self.cls_token, self.reg_token, self.pos_embed = (
            nn.Parameter(torch.empty(1, count, CHANNEL_COUNT))
            for count in (1, _REGISTER_COUNT, _PRETRAINED_GRID_SIZE**2)
        )
        projection = {
            "weight": torch.empty(CHANNEL_COUNT, 3, PATCH_SIZE, PATCH_SIZE),
            "bias": torch.empty(CHANNEL_COUNT),
        }
        self.patch_embed = nn.ModuleDict({"proj": nn.ParameterDict(projection)})
        self.blocks = nn.ModuleList(_Block() for _ in range(_BLOCK_COUNT))
        self.norm = nn.LayerNorm(CHANNEL_COUNT, _NORM_EPSILON)
        self.load_state_dict(state, assign=True)
        self.requires_grad_(False).eval()
        for module in self.modules():
            if isinstance(module, _Linear):
                module.to(dtype)

    def resample_positions(self, grid_size: int) -> Tensor:
        """Return the position embeddings of a grid, with shape (grid_size ** 2, channels)."""
        grid = self.pos_embed.unflatten(1, (_PRETRAINED_GRID_SIZE, -1)).permute(0, 3, 1, 2)
        resampled = functional.interpolate(grid, grid_size, mode="bicubic", antialias=True)
        return resampled[0].flatten(1).T.contiguous()

    def forward(self, patches: Tensor, positions: Tensor, depths: Sequence[int]) -> Tensor:
        """Encode a set of patches.

        Args:
            patches: Normalized pixels from `split_patches`, of shape (batch, tokens, pixels).
            positions: Their position embeddings, of shape (batch, tokens, channels).
            depths: The numbers of the blocks whose outputs to concatenate, counted from 1.

        Returns:
            The patches' features, of shape (batch, tokens, channels * len(depths)).
        """
        weight, bias = map(self.patch_embed.get_parameter, ("proj.weight", "proj.bias"))
        embeddings = functional.linear(patches, weight.flatten(1), bias) + positions
        prefix = torch.cat([self.cls_token, self.reg_token], 1).expand(patches.shape[0], -1, -1)
        tokens, outputs = torch.cat([prefix, embeddings], 1), []
        for index in range(max(depths)):
            tokens = self.blocks[index](tokens)
            if index + 1 in depths:
                outputs.append(self.norm(tokens[:, prefix.shape[1] :]))
        return torch.cat(outputs, -1)


def split_patches(pixels: Tensor) -> Tensor:
    """Split square images (batch, 3, size, size) into row-major patches (batch, cells, pixels)."""
    grid_size = pixels.shape[-1] // PATCH_SIZE
    cells = pixels.reshape(-1, 3, grid_size, PATCH_SIZE, grid_size, PATCH_SIZE)
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
