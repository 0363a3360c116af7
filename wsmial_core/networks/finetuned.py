"""A fully fine-tuned ResNet34 with its own neck and heads, and its score cache.

Its errors differ from the refit's, so blending helps. A fine-tuned DINOv2 makes the same errors
as the refit, and adds little.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Self
from uuid import uuid4

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional

from wsmial_core.features.backbones import Resnet34
from wsmial_core.features.hardware import (
    create_autocast,
    create_reader_pool,
    get_device,
    get_fast_dtype,
)
from wsmial_core.features.store import FeatureStore
from wsmial_core.features.transforms import normalize_brightness
from wsmial_core.networks.anchors import PAPER_ANCHORS
from wsmial_core.networks.mil import MilNetwork, Scores, score_cells
from wsmial_core.settings import RECIPES, TrainingSettings
from wsmial_core.storage import read_cache_file, write_cache_file

SCORE_CACHE_PREFIX = "tuned-"
_MAX_CHANGED_LABEL_FRACTION = 0.02


class FineTunedNetwork:
    """A backbone and a multiple-instance network that are trained together.

    Attributes:
        name: A unique identifier, which names its entries in the score cache.
        training_labels: The labels that it is trained on. It must not be evaluated on them.
        backbone: The ResNet34.
        network: The neck and heads.
    """

    def __init__(
        self,
        name: str,
        training_labels: Mapping[str, bool],
        backbone: Resnet34,
        network: MilNetwork,
    ) -> None:
        self.name, self.training_labels = name, dict(training_labels)
        self.backbone, self.network = backbone, network.to(get_device())
        # These keys are the prefixes of the stored state dict.
        self._modules = nn.ModuleDict({"top": backbone.network, "mil": self.network})

    @classmethod
    def from_pretrained(
        cls,
        weights: Path | None,
        training: TrainingSettings,
        training_labels: Mapping[str, bool],
        anchors: Tensor,
        seed: int,
    ) -> Self:
        """Create a network with a pretrained backbone and a randomly initialized neck and heads.

        Args:
            weights: The directory of pretrained weights; None for the model hub.
            training: The architecture and hyperparameters.
            training_labels: The labels that it will be trained on.
            anchors: Anchor shapes (n_anchors, 2), in normalized crop coordinates.
            seed: Seeds the initialization.
        """
        network = MilNetwork(Resnet34.channels, training, anchors, RECIPES["resnet34"].grid, seed)
        return cls(uuid4().hex[:12], training_labels, Resnet34(weights), network)

    @classmethod
    def from_state_dict(
        cls,
        name: str,
        training: TrainingSettings,
        training_labels: Mapping[str, bool],
        state_dict: Mapping[str, Tensor],
    ) -> Self:
        """Restore a network from the result of `get_state_dict`, without pretrained weights."""
        network = MilNetwork(Resnet34.channels, training, PAPER_ANCHORS, RECIPES["resnet34"].grid)
        fine_tuned = cls(name, training_labels, Resnet34(None, pretrained=False), network)
        fine_tuned._modules.load_state_dict(state_dict)
        return fine_tuned

    @property
    def cache_suffix(self) -> str:
        """The file suffix of its cached scores in a feature store."""
        return f"{SCORE_CACHE_PREFIX}{self.name}"

    def get_state_dict(self) -> dict[str, Tensor]:
        """Return all parameters and buffers as contiguous CPU tensors."""
        state_dict = self._modules.state_dict()
        return {name: tensor.cpu().contiguous() for name, tensor in state_dict.items()}

    def is_consistent_with(self, labels: Mapping[str, bool], pending_count: int = 0) -> bool:
        """Return whether at most 2% of the training labels have been changed or removed.

        Args:
            labels: The current labels.
            pending_count: The number of labeled photos whose features are not yet extracted.
                That many training labels may be missing from `labels` without counting as removed.
        """
        missing_count = len(self.training_labels.keys() - labels.keys())
        removed_count = max(missing_count - pending_count, 0)
        changed_count = sum(
            labels.get(key, label) != label for key, label in self.training_labels.items()
        )
        limit = _MAX_CHANGED_LABEL_FRACTION * len(self.training_labels)
        return changed_count + removed_count <= limit

    def compute_scores(self, store: FeatureStore, keys: Sequence[str]) -> Scores:
        """Score one or more photos, as `iterate_scores` does, and concatenate the results."""
        return Scores.from_batches(list(self.iterate_scores(store, keys)))

    def iterate_scores(self, store: FeatureStore, keys: Sequence[str]) -> Iterator[Scores]:
        """Yield each photo's scores. They are cached in `store`, so training must have ended."""
        backbone = self._inference_backbone

        @torch.no_grad()
        def score_photo(key: str) -> Scores:
            path = store.get_path(key, self.cache_suffix)
            if data := read_cache_file(path):
                return Scores(**load(data))
            image = normalize_brightness(store.load(key).decode_pixels())
            scores = score_cells(self.network, encode_images(backbone, [image])[:, None])
            write_cache_file(path, save(vars(scores)))
            return scores

        with create_reader_pool() as pool:
            yield from pool.map(score_photo, keys)

    @cached_property
    def _inference_backbone(self) -> Resnet34:
        """A frozen copy with converted weights. Autocast would convert them for every photo."""
        backbone = deepcopy(self.backbone).requires_grad_(False).eval()
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d):
                weight = layer.weight.to(get_fast_dtype(), memory_format=torch.channels_last)
                layer.weight.data = weight
        return backbone


def encode_images(backbone: Resnet34, images: list[Tensor]) -> Tensor:
    """Resize images to the backbone's input size, and run it in mixed precision.

    Args:
        backbone: The backbone to run.
        images: Float tensors of one shape (3, height, width), with values from 0 to 255.

    Returns:
        float32 features of shape (n_images, n_cells, n_channels).
    """
    pixels = functional.interpolate(
        torch.stack(images), backbone.size, mode="bilinear", antialias=True
    )
    with create_autocast():
        features: Tensor = backbone(pixels)
    return features.float()
