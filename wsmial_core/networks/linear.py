"""The linear multiple-instance model, whose posterior has a closed-form approximation."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsmial_core.networks.mil import Scores

_POOLED_CELL_FRACTION = 1 / 8
_CONTEXT_SIZE = 256
_CONTEXT_CELL_STRIDE = 2
_CONTEXT_THRESHOLD = 0.5
_BATCH_SIZE = 16
# The box search expects the mean cell logits of two views, which vary less than those of one.
_CELL_LOGIT_SCALE = 0.8
# The weights have a standard normal prior, so these input scales are its standard deviations.
CELL_SCALE, _CONTEXT_SCALE, _INTERCEPT_SCALE = 0.26, 2.0, 5.0


class LinearMil(nn.Module):
    """Logistic regression on a photo's top-scoring cells, its context, and an intercept.

    The context is the mean of random ReLU features over the rim. It describes the tongue's texture,
    which makes faint marks more or less probable.

    All methods take `cells` of shape (n_photos, n_cells, n_components).

    Attributes:
        blend: The coefficients of the network's logit and of this model's, and an offset.
    """

    blend: Tensor
    weight: Tensor
    context_matrix: Tensor
    context_mean: Tensor
    context_scale: Tensor

    def __init__(self, component_count: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        matrix = torch.randn(component_count, _CONTEXT_SIZE, generator=generator)
        self.register_buffer("blend", torch.zeros(3))
        self.register_buffer("weight", torch.zeros(component_count + _CONTEXT_SIZE + 1))
        self.register_buffer("context_matrix", matrix / component_count**0.5)
        self.register_buffer("context_mean", torch.zeros(_CONTEXT_SIZE))
        self.register_buffer("context_scale", torch.ones(()))

    def forward(self, cells: Tensor) -> Tensor:
        """Compute the marked logits, of shape (n_photos,)."""
        context = self._normalize_context(self._pool_context(cells))
        return build_inputs(cells, context, self.weight) @ self.weight

    def blend_scores(self, network_scores: Scores, logits: Tensor) -> Scores:
        """Blend this model's `logits` into the network's photo logits."""
        network_coefficient, coefficient, offset = self.blend
        member_logits = network_coefficient * network_scores.member_logits + offset
        return replace(
            network_scores,
            member_logits=member_logits + coefficient * logits[:, None],
            evidence=_CELL_LOGIT_SCALE * network_scores.evidence,
        )

    def fit_context(self, cells: Tensor) -> Tensor:
        """Fit the context's mean and scale, and return the photos' contexts and intercepts."""
        context = torch.cat([self._pool_context(batch) for batch in cells.split(_BATCH_SIZE)])
        self.context_mean = context.mean(0)
        self.context_scale = _CONTEXT_SCALE / context.var(0, correction=0).sum().clamp(1e-9).sqrt()
        return self._normalize_context(context)

    def _pool_context(self, cells: Tensor) -> Tensor:
        features = cells[:, ::_CONTEXT_CELL_STRIDE].contiguous() @ self.context_matrix
        return features.clamp_(min=_CONTEXT_THRESHOLD).mean(1)

    def _normalize_context(self, context: Tensor) -> Tensor:
        normalized = (context - self.context_mean) * self.context_scale
        return functional.pad(normalized, (0, 1), value=_INTERCEPT_SCALE)


def build_inputs(cells: Tensor, context: Tensor, weight: Tensor) -> Tensor:
    """Join the mean of each photo's top-scoring cells with its context.

    Args:
        cells: Shape (n_photos, n_cells, n_components).
        context: The matching rows of `LinearMil.fit_context`.
        weight: Scores the cells. The shape is (n_inputs,), or (n_photos, n_inputs).

    Returns:
        The inputs of the logistic regression, of shape (n_photos, n_inputs).
    """
    photo_count, cell_count, component_count = cells.shape
    cell_logits = (cells @ weight[..., :component_count, None])[..., 0]
    indices = cell_logits.topk(round(cell_count * _POOLED_CELL_FRACTION), sorted=False).indices
    indices += torch.arange(photo_count)[:, None] * cell_count
    pooled_cells = functional.embedding_bag(indices, cells.flatten(0, 1), mode="mean")
    return torch.cat([pooled_cells * CELL_SCALE, context], 1)
