"""The box head, which learns the centers and shapes of marks from annotators' box corrections.

All boxes and shapes here are in normalized crop coordinates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy from sklearn.linear_model import LogisticRegression  # Slow to import; only for training.

from wsmial_core.boxes import Box, BoxCorrections
from wsmial_core.features.reader import PhotoFeatures
from wsmial_core.features.store import FeatureStore
from wsmial_core.features.transforms import compute_cell_centers
from wsmial_core.networks.anchors import (
    cluster_anchors,
    convert_to_center_format,
    convert_to_corners,
)
from wsmial_core.networks.mil import MemberLinear
from wsmial_core.networks.refit import Projection

_ANCHOR_COUNT = 9
_HIDDEN_SIZE = 96
# Per cell: a logit, the (x, y) offset in cells, and the log of the relative (width, height).
_OUTPUT_SIZE = 5
_STEP_COUNT = 200
_BATCH_SIZE = 256
# With this many drawn boxes, `BoxHeadOutput.weight` is 0.5.
_HALF_WEIGHT_BOX_COUNT = 12
_MAX_UNMARKED_PHOTOS = 30
_MAX_NEGATIVE_CELLS = 15_000
# Drawing boxes is optional, so a marked photo's cell outside all boxes may still show a mark.
_UNANNOTATED_CELL_WEIGHT = 0.3
# The penalty is steep, so that consistent deletions suppress a box and isolated ones do not.
_REJECTION_PENALTY_WEIGHT = 5
_REJECTION_SOFTPLUS_BETA = 2


@dataclass(frozen=True)
class BoxHeadOutput:
    """The box head's output for the cells of one photo.

    Attributes:
        logits: The logit that a mark is centered near each cell, of shape (n_cells,).
        proposals: The corners of that mark, of shape (n_cells, 4).
        penalties: The amount to subtract from each cell's logit for its similarity to the cells
            of rejected boxes, of shape (n_cells,).
        anchors: The clustered (width, height) of the drawn boxes, of shape (n_anchors, 2).
        weight: The weight of this output against the weakly supervised result, from 0 to 1.
    """

    logits: Tensor
    proposals: Tensor
    penalties: Tensor
    anchors: Tensor
    weight: float

    @property
    def typical_length(self) -> float:
        """The geometric mean of the anchors' longer sides."""
        return float(self.anchors.amax(1).log().mean().exp())

    def refine_boxes(self, corners: Tensor) -> Tensor:
        """Move each box in `corners` (n_boxes, 4) toward a weighted mean of nearby proposals."""
        proposal_centers = convert_to_center_format(self.proposals)[:, :2]
        distances = _compute_relative_distances(proposal_centers, convert_to_center_format(corners))
        weights = (2 * functional.logsigmoid(self.logits) - 3 * distances.T.square()).softmax(1)
        return corners.lerp(weights @ self.proposals, self.weight)


class BoxHead(nn.Module):
    """Predicts for each cell whether a mark is centered near it, and that mark's box.

    Attributes:
        anchors: The clustered (width, height) of the drawn boxes.
        box_count: The number of drawn boxes that it was trained on.
        rejection: The weights and bias of a logistic regression for the cells of rejected boxes.
    """

    anchors: Tensor
    box_count: Tensor
    rejection: Tensor

    def __init__(self, input_size: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.layers = nn.Sequential(
            MemberLinear(1, input_size, _HIDDEN_SIZE, generator),
            nn.ReLU(),
            MemberLinear(1, _HIDDEN_SIZE, _OUTPUT_SIZE, generator),
        )
        self.register_buffer("anchors", torch.full((_ANCHOR_COUNT, 2), 0.12))
        self.register_buffer("box_count", torch.tensor(0))
        self.register_buffer("rejection", torch.tensor([0.0] * input_size + [-20.0]))

    def fit(
        self,
        store: FeatureStore,
        projection: Projection,
        corrections: Mapping[str, BoxCorrections],
        unmarked_keys: Sequence[str],
    ) -> None:
        """Fit the rejection classifier and, if any box was drawn, the anchors and layers.

        Args:
            store: Holds the photos' features.
            projection: The refit's fitted projection, which produces the head's input.
            corrections: The corrections of one or more marked photos, by key.
            unmarked_keys: Unmarked photos, of which the first 30 serve as negative examples.
        """
        grid = store.reader.recipe.grid
        negatives = dict.fromkeys(unmarked_keys[:_MAX_UNMARKED_PHOTOS], BoxCorrections())
        examples = {**corrections, **negatives}
        shapes = collect_drawn_shapes(store, corrections)
        cell_features = projection(store, list(examples))
        self.box_count.fill_(len(shapes))
        rejection_masks = [
            _compute_rejection_mask(store.load(key), corrections[key], grid) for key in corrections
        ]
        corrected_features = cell_features[: len(corrections)].transpose(1, 2).flatten(0, 1)
        self._fit_rejection_classifier(corrected_features, torch.cat(rejection_masks))
        if not len(shapes):
            return
        self.anchors = cluster_anchors(shapes.repeat(_ANCHOR_COUNT, 1), _ANCHOR_COUNT)
        rows = [self._build_targets(store.load(key), examples[key], grid) for key in examples]
        targets, weights = (torch.stack(column) for column in zip(*rows, strict=True))
        targets = (targets[:, None] * _build_mirror_signs(cell_features.shape[1])).flatten(0, 2)
        weights = weights[:, None].expand(cell_features.shape[:3]).flatten()
        self._train_layers(cell_features.flatten(0, 2), targets, weights)

    @torch.no_grad()
    def forward(self, cell_features: Tensor, cell_indices: Tensor, grid: int) -> BoxHeadOutput:
        """Evaluate the cells of one photo, averaging over its views.

        Args:
            cell_features: Projected features of shape (n_views, n_cells, input_size).
            cell_indices: The cells' row-major indices in the grid, of shape (n_cells,).
            grid: The number of cells on each side of the grid.
        """
        outputs = self.layers(cell_features.flatten(0, 1).float())
        outputs = outputs.view(*cell_features.shape[:2], _OUTPUT_SIZE)
        outputs = (outputs * _build_mirror_signs(len(cell_features))).mean(0)
        centers = compute_cell_centers(cell_indices, grid) + outputs[:, 1:3] / grid
        rejection_logits = cell_features.float().mean(0) @ self.rejection[:-1] + self.rejection[-1]
        penalties = functional.softplus(rejection_logits, _REJECTION_SOFTPLUS_BETA)
        return BoxHeadOutput(
            logits=outputs[:, 0],
            proposals=convert_to_corners(centers, self._typical_shape * outputs[:, 3:].exp()),
            penalties=_REJECTION_PENALTY_WEIGHT * penalties,
            anchors=self.anchors,
            weight=float(self.box_count / (self.box_count + _HALF_WEIGHT_BOX_COUNT)),
        )

    @property
    def _typical_shape(self) -> Tensor:
        return self.anchors.log().mean(0).exp()

    def _fit_rejection_classifier(self, cell_features: Tensor, is_rejected: Tensor) -> None:
        """Fit on features (n_cells, n_views, input_size), subsampling and reweighting negatives."""
        if is_rejected.all() or not is_rejected.any():
            return
        negative_indices = (~is_rejected).nonzero()[:, 0]
        order = torch.randperm(len(negative_indices), generator=torch.Generator().manual_seed(0))
        sampled_indices = negative_indices[order[:_MAX_NEGATIVE_CELLS]]
        indices = torch.cat([is_rejected.nonzero()[:, 0], sampled_indices])
        class_weights = {0: len(negative_indices) / len(sampled_indices), 1: 1}
        classifier = LogisticRegression(alpha=1 / 0.03, class_weight=class_weights)
        classifier.fit(
            cell_features[indices].float().mean(1).numpy(), is_rejected[indices].int().numpy()
        )
        self.rejection = torch.tensor([*classifier.coef_[0], *classifier.intercept_]).float()

    def _build_targets(
        self, photo: PhotoFeatures, corrections: BoxCorrections, grid: int
    ) -> tuple[Tensor, Tensor]:
        """Return the cells' targets (n_cells, 5) and sampling weights (n_cells,)."""
        centers = compute_cell_centers(photo.cell_indices, grid)
        targets, weights = torch.zeros(len(centers), _OUTPUT_SIZE), torch.ones(len(centers))
        if corrections != BoxCorrections():
            weights *= _UNANNOTATED_CELL_WEIGHT
        weights[_compute_rejection_mask(photo, corrections, grid)] = 3
        weights[_compute_cell_mask(corrections.accepted, photo, grid)] = 0
        if corrections.drawn:
            boxes = _convert_to_crop_boxes(corrections.drawn, photo)
            distances, nearest_indices = _compute_relative_distances(centers, boxes).min(1)
            weights[distances < 1.6] = 1
            targets[:, 0] = (-1.5 * distances.square()).exp()
            targets[:, 1:3] = (boxes[nearest_indices, :2] - centers) * grid
            targets[:, 3:] = (boxes[nearest_indices, 2:] / self._typical_shape).log()
        return targets, weights

    def _train_layers(self, cell_features: Tensor, targets: Tensor, weights: Tensor) -> None:
        generator = torch.Generator().manual_seed(0)
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2, weight_decay=0.3, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=_STEP_COUNT)
        sampling_weights = weights * (1 + 15 * (targets[:, 0] > 0.05))
        indices = torch.multinomial(
            sampling_weights, _STEP_COUNT * _BATCH_SIZE, replacement=True, generator=generator
        )
        for batch in indices.split(_BATCH_SIZE):
            keep_mask = torch.rand(_BATCH_SIZE, cell_features.shape[1], generator=generator) > 0.1
            outputs = self.layers(cell_features[batch].float() * keep_mask / 0.9)[0]
            batch_targets = targets[batch]
            errors = functional.smooth_l1_loss(outputs, batch_targets, reduction="none", beta=0.2)
            regression_losses = errors[:, 1:] @ torch.tensor([1.0, 1, 3, 3])
            classification_loss = functional.binary_cross_entropy_with_logits(
                outputs[:, 0], batch_targets[:, 0]
            )
            optimizer.zero_grad()
            (classification_loss + (regression_losses * batch_targets[:, 0]).mean()).backward()
            optimizer.step()
            scheduler.step()


def collect_drawn_shapes(store: FeatureStore, corrections: Mapping[str, BoxCorrections]) -> Tensor:
    """Return the (width, height) of every drawn box relative to its crop, of shape (n_boxes, 2)."""
    shapes = [
        _convert_to_crop_boxes(photo_corrections.drawn, store.load(key))[:, 2:]
        for key, photo_corrections in corrections.items()
    ]
    return torch.cat([torch.zeros(0, 2), *shapes])


def _compute_rejection_mask(photo: PhotoFeatures, corrections: BoxCorrections, grid: int) -> Tensor:
    """Return whether each cell is in a rejected box and in no retained box."""
    is_in_rejected_box = _compute_cell_mask(corrections.rejected, photo, grid)
    return is_in_rejected_box & ~_compute_cell_mask(corrections.retained, photo, grid)


def _compute_cell_mask(boxes: Sequence[Box], photo: PhotoFeatures, grid: int) -> Tensor:
    """Return whether each cell's center is in the inscribed ellipse of one of `boxes`."""
    centers = compute_cell_centers(photo.cell_indices, grid)
    return (_compute_relative_distances(centers, _convert_to_crop_boxes(boxes, photo)) < 1).any(1)


def _convert_to_crop_boxes(boxes: Sequence[Box], photo: PhotoFeatures) -> Tensor:
    """Convert boxes on the photo to (center x, center y, width, height) on its crop."""
    corners = torch.tensor([photo.to_crop_coordinates(box).corners for box in boxes])
    centers, shapes = convert_to_center_format(corners.view(-1, 4)).chunk(2, 1)
    return torch.cat([centers, shapes.clamp(0.02)], 1)


def _compute_relative_distances(points: Tensor, boxes: Tensor) -> Tensor:
    """Return the distances (n_points, n_boxes) from the boxes' centers, where 1 is the edge."""
    distances: Tensor = ((points[:, None] - boxes[:, :2]) / (boxes[:, 2:] / 2)).norm(dim=-1)
    return distances


def _build_mirror_signs(view_count: int) -> Tensor:
    """Return factors (n_views, 1, 5) that negate the x offset in the mirrored second view."""
    return torch.tensor([[1.0, 1, 1, 1, 1], [1, -1, 1, 1, 1]])[:view_count, None]
