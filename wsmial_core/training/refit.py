"""Trains a `Refit` in two passes, as docs/method.md describes.

The first pass fits the linear model on the labels alone. It gives the held-out logits behind all
estimates, and the pseudo-labels. The second pass trains both models with those pseudo-labels.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from wsmial_core.calibration import compute_selection_factor
from wsmial_core.dataset import TrainingSet
from wsmial_core.features.store import FeatureStore
from wsmial_core.networks.linear import LinearMil, build_inputs
from wsmial_core.networks.mil import Scores, score_cells
from wsmial_core.networks.refit import BATCH_SIZE, Refit
from wsmial_core.patients import PatientMap, group_by_patient
from wsmial_core.settings import Settings
from wsmial_core.training.linear import compute_held_out_logits, fit_weight, refine_weight
from wsmial_core.training.loop import ProgressBar, TrainingLoop

_PSEUDO_LABEL_WEIGHT = 0.5


class RefitTraining:
    """One training run. Creating it runs the first pass.

    Attributes:
        refit: The model, which is complete after `run_second_pass`.
        held_out_logits: The logit of each labeled photo without its patient's labels: (n_labels,).
        unlabeled_logits: The first pass's logits of the unlabeled photos: (n_unlabeled,).
    """

    def __init__(
        self,
        store: FeatureStore,
        pool_keys: Sequence[str],
        labels: Mapping[str, bool],
        unlabeled_keys: Sequence[str],
        patients: PatientMap,
        settings: Settings,
        seed: int,
    ) -> None:
        """Fit the projection on `pool_keys`, and the linear model on `labels`."""
        self.refit, self._seed = Refit(settings, seed), seed
        self._linear = self.refit.linear = LinearMil(settings.components)
        self._labels, self._unlabeled_keys = labels, unlabeled_keys
        self._indices = {key: index for index, key in enumerate([*labels, *unlabeled_keys])}
        self.refit.projection.fit(store, pool_keys)
        self._cell_features = self.refit.projection(store, list(self._indices))
        self._cells = self._cell_features.flatten(1, 2)
        self._context = self._linear.fit_context(self._cells)

        label_count, targets = len(labels), torch.tensor(list(labels.values())).float()
        arguments = self._cells[:label_count], self._context[:label_count], targets
        self._linear.weight = fit_weight(*arguments)
        groups = [
            [*map(self._indices.__getitem__, keys)] for keys in group_by_patient(labels, patients)
        ]
        self.held_out_logits = compute_held_out_logits(*arguments, self._linear.weight, groups)
        self.unlabeled_logits = self._compute_linear_logits()[label_count:]

    def run_second_pass(
        self, pseudo_labels: Mapping[str, bool], progress_bar: ProgressBar
    ) -> Scores:
        """Complete `refit`, and return the scores of the labeled and then the unlabeled photos."""
        if pseudo_labels:
            self._refine_linear_model(pseudo_labels)
        training_set = TrainingSet.from_pool(self._labels, pseudo_labels, self._unlabeled_keys)
        self._train_network(training_set, progress_bar)
        batches = self._cell_features.split(BATCH_SIZE)
        scores = Scores.from_batches([score_cells(self.refit.network, batch) for batch in batches])
        linear_logits = self._compute_linear_logits()
        self._linear.blend = _fit_blend(scores.logit, linear_logits, len(self._labels))
        return self._linear.blend_scores(scores, linear_logits)

    def _compute_linear_logits(self) -> Tensor:
        return build_inputs(self._cells, self._context, self._linear.weight) @ self._linear.weight

    def _refine_linear_model(self, pseudo_labels: Mapping[str, bool]) -> None:
        targets, weights = torch.zeros(2, len(self._cells))
        for labels, weight in (self._labels, 1.0), (pseudo_labels, _PSEUDO_LABEL_WEIGHT):
            indices = [self._indices[key] for key in labels]
            targets[indices], weights[indices] = torch.tensor([*labels.values()]).float(), weight
        self._linear.weight = refine_weight(
            self._cells, self._context, targets, weights, self._linear.weight
        )

    def _train_network(self, training_set: TrainingSet, progress_bar: ProgressBar) -> None:
        indices = torch.tensor([self._indices[key] for key in training_set.keys])
        view_count = self._cell_features.shape[1]

        def load_batch(photo_indices: Tensor, generator: torch.Generator) -> Tensor:
            view_indices = torch.randint(view_count, photo_indices.shape, generator=generator)
            row_indices = indices[photo_indices] * view_count + view_indices
            return torch.index_select(self._cell_features.flatten(0, 1), 0, row_indices)

        targets = training_set.build_targets()
        TrainingLoop(self.refit.network, load_batch, targets, self._seed).run(progress_bar)


def _fit_blend(network_logits: Tensor, linear_logits: Tensor, label_count: int) -> Tensor:
    """Compute `LinearMil.blend` from the logits of the labeled and then the unlabeled photos.

    Both models get an equal share of the variance. The scale is the linear model's, because the
    network's depends on how long it was trained.
    """
    logits = torch.stack([network_logits, linear_logits], 1)
    weights = 1 / logits.std(0).clamp(1e-6)
    weights *= linear_logits.std() / (logits @ weights).std().clamp(1e-6)
    offset = (linear_logits - logits @ weights).mean()
    blended_logits = (logits @ weights + offset).double().numpy()
    factor = compute_selection_factor(blended_logits[:label_count], blended_logits[label_count:])
    return factor * torch.cat([weights, offset[None]])
