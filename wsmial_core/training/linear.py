"""Fits the weights of a `LinearMil`, and predicts each label from all the others.

The fit draws no random numbers, so one more label changes its results only slightly.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from wsmial_core.networks.linear import CELL_SCALE, build_inputs

# Each step changes which cells are pooled, so full steps would oscillate.
_STEP_SIZES = (1.0, 0.7, 0.7, 0.6, 0.6, 0.5, 0.5, 0.4, 0.4, 0.3, 0.3, 0.2)
_REFINEMENT_STEP_SIZES = (1.0, 0.7, 0.7, 0.5, 0.3)
_LINE_SEARCH_FRACTIONS = 0.5 ** torch.arange(12)


def fit_weight(cells: Tensor, context: Tensor, labels: Tensor) -> Tensor:
    """Find the posterior mode by damped Gauss-Newton steps, from a fit on the mean of all cells.

    Args:
        cells: Shape (n_photos, n_cells, n_components).
        context: The matching rows of `LinearMil.fit_context`.
        labels: 0 or 1, of shape (n_photos,).
    """
    inputs = torch.cat([cells.mean(1) * CELL_SCALE, context], 1)
    weight = _compute_newton_step(inputs, labels, 1.0, torch.zeros(inputs.shape[1]))
    return refine_weight(cells, context, labels, 1.0, weight, _STEP_SIZES)


def refine_weight(
    cells: Tensor,
    context: Tensor,
    labels: Tensor,
    label_weights: Tensor | float,
    weight: Tensor,
    step_sizes: Sequence[float] = _REFINEMENT_STEP_SIZES,
) -> Tensor:
    """Continue `fit_weight` from `weight`, with each photo's loss scaled by `label_weights`."""
    for step_size in step_sizes:
        inputs = build_inputs(cells, context, weight)
        weight = weight + step_size * _compute_newton_step(inputs, labels, label_weights, weight)
    return weight


def compute_held_out_logits(
    cells: Tensor, context: Tensor, labels: Tensor, weight: Tensor, groups: Sequence[Sequence[int]]
) -> Tensor:
    """Score each photo with the weights that a fit without its group would give.

    One Newton step from `weight` approximates that fit. The Woodbury identity gives the step of
    every group from a single inverse of the Hessian.

    Args:
        cells: The argument of `fit_weight`.
        context: The argument of `fit_weight`.
        labels: The argument of `fit_weight`.
        weight: The result of `fit_weight`.
        groups: A partition of the photos' indices, with one group per patient.
    """
    inputs = build_inputs(cells, context, weight)
    probabilities = (inputs @ weight).sigmoid()
    variances, residuals = probabilities * (1 - probabilities), probabilities - labels
    directions = torch.linalg.solve(_compute_hessian(inputs, variances), inputs.T).T
    groups_by_size = defaultdict(list)
    for group in groups:
        groups_by_size[len(group)].append(group)
    held_out_weights = torch.empty_like(inputs)
    for size, sized_groups in groups_by_size.items():
        indices = torch.tensor(sized_groups)
        leverages = variances[indices, None] * (inputs[indices] @ directions[indices].mT)
        coefficients = torch.linalg.solve(torch.eye(size) - leverages, residuals[indices, None])
        held_out_weights[indices] = weight + coefficients.mT @ directions[indices]
    return (build_inputs(cells, context, held_out_weights) * held_out_weights).sum(1)


def _compute_newton_step(
    inputs: Tensor, labels: Tensor, label_weights: Tensor | float, weight: Tensor
) -> Tensor:
    probabilities = (inputs @ weight).sigmoid()
    hessian = _compute_hessian(inputs, label_weights * probabilities * (1 - probabilities))
    gradient = (label_weights * (labels - probabilities)) @ inputs - weight
    direction = torch.cholesky_solve(gradient[:, None], torch.linalg.cholesky(hessian))[:, 0]
    # New cells can saturate the probabilities, and a full step would then diverge.
    steps = _LINE_SEARCH_FRACTIONS[:, None] * direction
    logits = (weight + steps) @ inputs.T
    losses = (label_weights * (functional.softplus(logits) - labels * logits)).sum(1)
    return steps[(losses + (weight + steps).square().sum(1) / 2).argmin()]


def _compute_hessian(inputs: Tensor, variances: Tensor) -> Tensor:
    return inputs.T * variances @ inputs + torch.eye(inputs.shape[1])
