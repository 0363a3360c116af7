"""The refit: a projection, an ensemble and a linear model on cached features."""

from collections.abc import Sequence
from itertools import batched
from typing import Self

import torch
from torch import Tensor, nn

from wsmial_core.features.backbones import BACKBONES
from wsmial_core.features.hardware import create_reader_pool
from wsmial_core.features.store import FeatureStore
from wsmial_core.networks.anchors import PAPER_ANCHORS
from wsmial_core.networks.linear import LinearMil
from wsmial_core.networks.mil import MilNetwork, Scores, score_cells
from wsmial_core.settings import Settings

BATCH_SIZE = 8
_PARALLEL_BATCH_COUNT = 24
_PCA_PHOTO_COUNT = 160
_PCA_CELL_STRIDE = 3
# 0 leaves the components' variances unchanged, and 0.5 whitens them fully.
_WHITENING_EXPONENT = 0.25


class Projection(nn.Module):
    """Projects cached features onto their partly whitened principal components."""

    matrix: Tensor
    offset: Tensor

    def __init__(self, channel_count: int, component_count: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.zeros(channel_count, component_count))
        self.register_buffer("offset", torch.zeros(component_count))

    def fit(self, store: FeatureStore, keys: Sequence[str]) -> None:
        """Fit the components on a sample of the photos' cells."""
        # Keys are hashes, so the lowest are a random sample that is the same in every round.
        photos = [store.load(key) for key in sorted(keys)[:_PCA_PHOTO_COUNT]]
        sample = torch.cat(
            [photo.codes.flatten(0, 1)[::_PCA_CELL_STRIDE] * photo.scale for photo in photos]
        )
        eigenvalues, eigenvectors = torch.linalg.eigh(sample.T.cov())
        component_count = len(self.offset)
        variances = eigenvalues[-component_count:].clamp(1e-4)
        components = eigenvectors[:, -component_count:]
        scales = variances**-_WHITENING_EXPONENT
        self.matrix = components * scales / (variances * scales.square()).mean().sqrt()
        self.offset = -sample.mean(0) @ self.matrix

    def forward(self, store: FeatureStore, keys: Sequence[str]) -> Tensor:
        """Return the features, of shape (n_photos, n_views, n_cells, n_components)."""
        # Concatenating the batches would double the peak memory.
        features = torch.empty(len(keys), *store.load(keys[0]).codes.shape[:2], len(self.offset))
        batches = zip(
            batched(keys, BATCH_SIZE, strict=False), features.split(BATCH_SIZE), strict=True
        )
        for batch, output in batches:
            rows = store.load_feature_batch(batch).flatten(0, 2)
            torch.addmm(self.offset, rows, self.matrix, out=output.flatten(0, 2))
        return features


class Refit(nn.Module):
    """The models that each round trains on cached features. `training.refit` trains them.

    Attributes:
        linear: None in a model from before format 4.
    """

    def __init__(self, settings: Settings, seed: int = 0) -> None:
        super().__init__()
        self.recipe = settings.recipe
        self.projection = Projection(BACKBONES[settings.backbone].channels, settings.components)
        self.network = MilNetwork(
            settings.components, settings.refit, PAPER_ANCHORS, settings.recipe.grid, seed
        )
        self.linear: LinearMil | None = None

    @classmethod
    def from_state_dict(cls, settings: Settings, state_dict: dict[str, Tensor]) -> Self:
        """Restore a refit of any model format."""
        refit = cls(settings)
        if "linear.weight" in state_dict:
            refit.linear = LinearMil(settings.components)
        refit.load_state_dict(state_dict)
        return refit

    def compute_scores(self, store: FeatureStore, keys: Sequence[str]) -> Scores:
        """Score one or more photos, in the order of `keys`. Large inputs use all cores."""
        store = store.get_store_for_recipe(self.recipe, keys)

        def score_batch(batch: Sequence[str]) -> Scores:
            cell_features = self.projection(store, batch)
            scores = score_cells(self.network, cell_features)
            if not self.linear:
                return scores
            return self.linear.blend_scores(scores, self.linear(cell_features.flatten(1, 2)))

        def preload_batch(batch: Sequence[str]) -> Sequence[str]:
            for key in batch:
                store.load(key)
            return batch

        batches = list(batched(keys, BATCH_SIZE, strict=False))
        if len(batches) < _PARALLEL_BATCH_COUNT:
            return Scores.from_batches(list(map(score_batch, batches)))
        batch_scores: list[Scores] = []
        with create_reader_pool() as pool:
            for group in batched(batches, _PARALLEL_BATCH_COUNT, strict=False):
                # The calling thread fills the store's memory cache. Otherwise, the heap of each
                # worker thread would grow to the size of that cache.
                batch_scores += pool.map(score_batch, map(preload_batch, group))
        return Scores.from_batches(batch_scores)
