"""The multiple-instance learning network (a neck and four instance heads) and its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsmial_core.networks import equations
from wsmial_core.networks.anchors import compute_pooling_weights
from wsmial_core.settings import TrainingSettings


@dataclass(frozen=True)
class Instances:
    """The network's output for the selected instances of a batch of photos.

    The four heads' logits have shape (batch, n_members, n_instances, 2).

    Attributes:
        features: The neck's output, of shape (batch, n_members, n_instances, width).
        detection_logits: The output of f_det.
        first_logits: The output of the classification branch f1.
        second_logits: The output of the classification branch f2.
        mil_logits: The output of f_mil.
        cell_logits: The marked logit of every cell, selected or not: (batch, n_members, n_cells).
    """

    features: Tensor
    detection_logits: Tensor
    first_logits: Tensor
    second_logits: Tensor
    mil_logits: Tensor
    cell_logits: Tensor

    @property
    def classification_logits(self) -> Tensor:
        """The mean of the two classification branches (equation 2)."""
        return (self.first_logits + self.second_logits) / 2

    def compute_photo_logits(self) -> Tensor:
        """Compute each photo's marked logit, of shape (batch, n_members)."""
        scores = equations.compute_image_scores(self.detection_logits, self.classification_logits)
        return equations.compute_marked_logit(scores)

    def compute_uncertainty(self) -> Tensor:
        """Compute the branches' weighted disagreement, of shape (batch, n_members, n_instances)."""
        disagreement = equations.compute_disagreement(self.first_logits, self.second_logits)
        weights = equations.compute_instance_weights(self.mil_logits, self.classification_logits)
        return equations.compute_instance_uncertainty(weights, disagreement)

    def select_most_uncertain(self, count: int) -> tuple[Tensor, Tensor]:
        """Select the `count` most uncertain instances (the paper's Rn) per photo and member.

        Returns:
            Their uncertainties, of shape (batch, n_members, count), and their L2-normalized
            features, of shape (batch, n_members, count, width).
        """
        top = self.compute_uncertainty().topk(count)
        features = self.features.take_along_dim(top.indices[..., None], -2)
        return top.values, functional.normalize(features, dim=-1)


class MemberLinear(nn.Module):
    """An independent linear layer for each ensemble member, evaluated in one product."""

    def __init__(
        self, member_count: int, input_size: int, output_size: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        uniform = torch.rand(member_count, input_size, output_size, generator=generator) * 2 - 1
        self.weight = nn.Parameter(uniform / input_size**0.5)
        self.bias = nn.Parameter(torch.zeros(member_count, 1, output_size))

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply each member's layer.

        Args:
            inputs: Shape (n_members, n_rows, input_size), or (n_rows, input_size) for all members.

        Returns:
            Outputs of shape (n_members, n_rows, output_size).
        """
        weight, bias = self.weight.to(inputs.dtype), self.bias.to(inputs.dtype)
        if inputs.dim() == 3:
            return bias.baddbmm(inputs, weight)
        outputs = functional.linear(inputs, weight.mT.flatten(0, 1), bias.flatten())
        return outputs.view(len(inputs), len(weight), -1).transpose(0, 1)


class MilNetwork(nn.Module):
    """An ensemble of necks and heads. The neck is part of the feature extractor that IRL trains."""

    pooling: Tensor

    def __init__(
        self, input_size: int, training: TrainingSettings, anchors: Tensor, grid: int, seed: int = 0
    ) -> None:
        """Initialize the weights randomly.

        Args:
            input_size: The number of channels of a cell.
            training: The architecture and hyperparameters.
            anchors: Shapes (n_anchors, 2) of the instances, if `training.anchor_instances` is set.
            grid: The number of cells on each side of the grid.
            seed: Seeds the initialization.
        """
        super().__init__()
        self.settings = training
        generator = torch.Generator().manual_seed(seed)
        layers: list[nn.Module] = []
        for sizes in pairwise((input_size, *training.widths)):
            layers += [MemberLinear(training.members, *sizes, generator), nn.ReLU(inplace=True)]
        self.neck = nn.Sequential(*layers)
        # f_det, f1, f2 and f_mil, with two classes each.
        self.heads = MemberLinear(training.members, training.widths[-1], 8, generator)
        if training.anchor_instances:
            self.register_buffer("pooling", compute_pooling_weights(anchors, grid))

    def forward(self, cell_features: Tensor) -> Instances:
        """Select and classify instances, from features of shape (batch, n_cells, input_size)."""
        batch_size, cell_count, _ = cell_features.shape
        inputs = self.pooling @ cell_features if self.settings.anchor_instances else cell_features
        rows = inputs.flatten(0, 1)
        if self.settings.selected:
            # Only the selected instances need gradients and full precision.
            with torch.no_grad():
                instance_logits = self._compute_instance_logits(self.neck(rows), batch_size)
            indices = instance_logits.topk(self.settings.selected, sorted=False).indices
            indices += torch.arange(batch_size, device=indices.device)[:, None] * inputs.shape[1]
            selected_rows = rows.index_select(0, indices.flatten()).unflatten(0, (len(indices), -1))
            features = self.neck(selected_rows.float())
        else:
            features = self.neck(rows.float())
            instance_logits = self._compute_instance_logits(features, batch_size)
        features, head_logits = (
            values.unflatten(1, (batch_size, -1)).transpose(0, 1)
            for values in (features, self.heads(features))
        )
        detection_logits, first_logits, second_logits, mil_logits = head_logits.chunk(4, -1)
        cell_logits = instance_logits.unflatten(2, (cell_count, -1)).mean(-1).transpose(0, 1)
        return Instances(
            features, detection_logits, first_logits, second_logits, mil_logits, cell_logits
        )

    @torch.no_grad()
    def _compute_instance_logits(self, features: Tensor, batch_size: int) -> Tensor:
        """Compute the marked logit of equation 2, without evaluating all four heads.

        Args:
            features: The neck's output, of shape (n_members, batch * n_instances, width).
            batch_size: The number of photos.

        Returns:
            Logits of shape (n_members, batch, n_instances).
        """
        # Marked minus unmarked, averaged over f1 and f2.
        contrast = features.new_tensor([0, 0, -0.5, 0.5, -0.5, 0.5, 0, 0], dtype=torch.float32)
        weight = torch.block_diag(*(self.heads.weight @ contrast)).to(features.dtype)
        logits = functional.linear(features.transpose(0, 1).flatten(1), weight)
        logits = logits.T.float() + self.heads.bias @ contrast
        return logits.reshape(len(logits), batch_size, -1)


@dataclass(frozen=True)
class Scores:
    """A network's uncalibrated outputs. The field names are keys in the score cache.

    Attributes:
        member_logits: Each member's marked logit, of shape (n_photos, n_members).
        evidence: Each cell's marked logit, of shape (n_photos, n_cells).
        disagreement: u(x), the mean uncertainty of the top Rn instances, of shape (n_photos,).
        embedding: The mean features of the selected instances, of shape (n_photos, n_features).
    """

    member_logits: Tensor
    evidence: Tensor
    disagreement: Tensor
    embedding: Tensor

    @property
    def logit(self) -> Tensor:
        """The ensemble's mean logit, of shape (n_photos,)."""
        return self.member_logits.mean(1)

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the scores of one or more batches of photos."""
        fields = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*(torch.cat(tensors) for tensors in fields))


@torch.no_grad()
def score_cells(network: MilNetwork, cell_features: Tensor) -> Scores:
    """Score features of shape (n_photos, n_views, n_cells, input_size), averaging over views."""
    instances = network(cell_features.flatten(0, 1))
    view_scores = (
        instances.compute_photo_logits(),
        instances.cell_logits.mean(1),
        instances.select_most_uncertain(network.settings.top_instances)[0].mean((1, 2)),
        instances.features.mean(2).flatten(1),
    )
    return Scores(
        *(values.unflatten(0, cell_features.shape[:2]).mean(1).cpu() for values in view_scores)
    )
