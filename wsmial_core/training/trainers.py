"""The refit trainer and the paper's trainer, from a training set to a calibrated model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from wsmial_core.boxes import BoxCorrections
from wsmial_core.calibration import (
    REFIT_PRIOR,
    BoolArray,
    Calibration,
    CalibrationPrior,
    FloatArray,
    OutOfSampleLogits,
    fit_grading,
    fit_platt_scaling,
    is_better_than_majority_class,
    select_threshold,
)
from wsmial_core.dataset import TrainingSet
from wsmial_core.features.store import FeatureStore
from wsmial_core.localization.box_head import BoxHead
from wsmial_core.model import Model, blend_logits, blend_scores
from wsmial_core.networks.finetuned import FineTunedNetwork
from wsmial_core.networks.mil import Scores
from wsmial_core.networks.refit import Refit
from wsmial_core.patients import PatientMap, expand_to_patients
from wsmial_core.settings import Settings
from wsmial_core.training.finetuning import fine_tune_network
from wsmial_core.training.loop import ProgressBar, hide_progress
from wsmial_core.training.pseudo_labels import select_confident_half, select_pseudo_labels
from wsmial_core.training.refit import RefitTraining

_BLEND_PRIOR_PRECISION = 15.0
_MAX_UNLABELED_PHOTOS = 1000


@dataclass(frozen=True)
class TrainingInput:
    """The arguments that both trainers take.

    Attributes:
        store: Holds the features of `pool_keys`.
        keys: The photos to score: the labeled ones in the order of `labels`, then a
            random sample of the unlabeled ones, then any further query candidates.
        sample_size: The size of that random sample.
        pool_keys: All photos, scored or not.
        labels: The annotators' labels.
        patients: The patient of each photo that has one.
        corrections: The boxes that annotators drew, deleted and accepted.
        grades: The grades of marked photos.
        grade_names: All grades, mildest first.
        settings: Selects and configures the trainer.
        fine_tuned: The result of deep training, to blend with the refit.
        previous_model: Predicts the pseudo-labels of the paper's trainer, if it is trusted.
        was_trusted: Whether the previous model that was trained on this project was trusted.
        seed: Seeds initialization and sampling.
        progress_bar: Wraps the training steps.
    """

    store: FeatureStore
    keys: list[str]
    sample_size: int
    pool_keys: Sequence[str]
    labels: Mapping[str, bool]
    patients: PatientMap
    corrections: Mapping[str, BoxCorrections]
    grades: Mapping[str, str]
    grade_names: Sequence[str]
    settings: Settings
    fine_tuned: FineTunedNetwork | None
    previous_model: Model | None
    was_trusted: bool
    seed: int
    progress_bar: ProgressBar

    @property
    def targets(self) -> BoolArray:
        """The values of `labels`."""
        return np.array(list(self.labels.values()))

    @property
    def unlabeled_training_keys(self) -> list[str]:
        """The unlabeled photos to train on: the random sample, up to a limit that bounds memory."""
        return self.keys[self.sample_slice][:_MAX_UNLABELED_PHOTOS]

    @property
    def sample_slice(self) -> slice:
        """The position of the random sample in `keys`."""
        label_count = len(self.labels)
        return slice(label_count, label_count + self.sample_size)

    def build_pool_sample(
        self, labeled_values: FloatArray, sample_values: FloatArray
    ) -> FloatArray:
        """Concatenate values of labeled and sampled photos, in their proportions in the pool."""
        unlabeled_count = len(self.pool_keys) - len(self.labels)
        sampling_rate = len(sample_values) / unlabeled_count if unlabeled_count > 0 else 1
        labeled_count = round(sampling_rate * len(labeled_values))
        return np.concatenate([labeled_values[:labeled_count], sample_values])


@dataclass(frozen=True)
class ScoredModel:
    """A model with its outputs for the photos of a round.

    Attributes:
        model: The calibrated model.
        scores: Its scores, in the order of `TrainingInput.keys`.
        out_of_fold: The labeled photos' probabilities, from networks that did not train on them.
        out_of_sample_logits: The logits that the quality estimates are computed from.
        pseudo_labels: The pseudo-labels that the model was trained on.
    """

    model: Model
    scores: Scores
    out_of_fold: dict[str, float]
    out_of_sample_logits: OutOfSampleLogits
    pseudo_labels: Mapping[str, bool] = field(default_factory=dict)


def train_model(inputs: TrainingInput) -> ScoredModel:
    """Run the trainer that `inputs.settings` names, and fit the box head on the corrections."""
    trained = _TRAINERS[inputs.settings.trainer](inputs)
    model = trained.model
    fine_tuning_labels = model.fine_tuned.training_labels if model.fine_tuned else {}
    trained_on = frozenset([*inputs.labels, *fine_tuning_labels])
    box_head = _fit_box_head(inputs, model.refit)
    return replace(trained, model=replace(model, box_head=box_head, trained_on=trained_on))


def _run_refit_trainer(inputs: TrainingInput) -> ScoredModel:
    """Train on cached features, and blend in the result of deep training if there is one."""
    trained = _train_calibrated_refit(inputs)
    if inputs.fine_tuned is None:
        return trained
    keys, labels = list(inputs.labels), inputs.targets
    fine_tuned_scores = inputs.fine_tuned.compute_scores(inputs.store, inputs.keys)
    scores = blend_scores(trained.scores, fine_tuned_scores)
    calibration = trained.model.calibration
    probabilities = np.array(list(trained.out_of_fold.values()))

    # The blend is out-of-sample only on patients that the network was not fine-tuned on.
    excluded_keys = expand_to_patients(inputs.fine_tuned.training_labels, inputs.patients)
    is_held_out = np.array([key not in excluded_keys for key in keys])
    if is_held_out.any():
        refit_logits = torch.tensor(
            list(trained.out_of_sample_logits.labeled.values()), dtype=torch.float64
        )
        fine_tuned_logits = fine_tuned_scores.logit[: len(keys)].double()
        logits = blend_logits(refit_logits, fine_tuned_logits).numpy()[is_held_out]
        prior = CalibrationPrior(
            slope=calibration.slope,
            offset=calibration.offset,
            slope_precision=_BLEND_PRIOR_PRECISION,
            offset_precision=_BLEND_PRIOR_PRECISION,
        )
        platt_scaling = fit_platt_scaling(logits, labels[is_held_out], prior)
        probabilities[is_held_out] = platt_scaling.compute_probabilities(logits)
        calibration = _add_threshold(inputs, platt_scaling, probabilities, scores)
    return replace(
        trained,
        model=replace(trained.model, calibration=calibration, fine_tuned=inputs.fine_tuned),
        scores=scores,
        out_of_fold=dict(zip(keys, probabilities.tolist(), strict=True)),
    )


def _run_paper_trainer(inputs: TrainingInput) -> ScoredModel:
    """Fine-tune a pretrained backbone, which then predicts alone.

    It trains on every label, so the out-of-fold estimates come from a refit.
    """
    keys, previous_model = inputs.unlabeled_training_keys, inputs.previous_model
    settings, pseudo_labels = inputs.settings.pseudo_labelling, {}
    if settings.enabled and previous_model and previous_model.trusted and keys:
        probabilities = previous_model.predict_probabilities(inputs.store, keys)
        pseudo_labels = select_pseudo_labels(keys, probabilities, settings, len(inputs.labels))
    training_set = TrainingSet.from_pool(inputs.labels, pseudo_labels, keys)
    fine_tuned = fine_tune_network(
        inputs.store,
        training_set,
        inputs.corrections,
        inputs.settings.deep,
        inputs.seed,
        inputs.progress_bar,
    )
    trained = _train_calibrated_refit(replace(inputs, progress_bar=hide_progress))
    model = replace(
        trained.model, calibration=Calibration(slope=1, offset=0), fine_tuned=fine_tuned
    )
    scores = model.compute_scores(inputs.store, inputs.keys)
    return replace(trained, model=model, scores=scores, pseudo_labels=pseudo_labels)


_TRAINERS = {"refit": _run_refit_trainer, "paper": _run_paper_trainer}


def _train_calibrated_refit(inputs: TrainingInput) -> ScoredModel:
    """Train the refit, and calibrate it on the held-out logits of its first pass."""
    labels, settings, training_keys = (
        inputs.targets,
        inputs.settings,
        inputs.unlabeled_training_keys,
    )
    training = RefitTraining(
        inputs.store,
        inputs.pool_keys,
        inputs.labels,
        training_keys,
        inputs.patients,
        settings,
        inputs.seed,
    )
    logits = training.held_out_logits.double().numpy()
    first_pass_logits = training.unlabeled_logits.double().numpy()
    platt_scaling = fit_platt_scaling(logits, labels, REFIT_PRIOR)
    pool_logits = inputs.build_pool_sample(logits, first_pass_logits)
    is_trusted = is_better_than_majority_class(
        logits, labels, pool_logits, platt_scaling, inputs.was_trusted
    )
    pseudo_labels = {}
    if is_trusted and settings.pseudo_labelling.enabled:
        pseudo_labels = select_confident_half(
            training_keys, platt_scaling.compute_probabilities(first_pass_logits)
        )
    score_batches = [training.run_second_pass(pseudo_labels, inputs.progress_bar)]
    # Rounding depends on the batch. Scoring the sample separately makes its logits independent
    # of the further candidates.
    sample_end = inputs.sample_slice.stop
    for keys in (
        inputs.keys[len(labels) + len(training_keys) : sample_end],
        inputs.keys[sample_end:],
    ):
        if keys:
            score_batches.append(training.refit.compute_scores(inputs.store, keys))
    scores = Scores.from_batches(score_batches)

    probabilities = platt_scaling.compute_probabilities(logits)
    calibration = _add_threshold(inputs, platt_scaling, probabilities, scores)
    logits_by_key = dict(zip(inputs.labels, logits.tolist(), strict=True))
    grading = fit_grading(logits_by_key, inputs.grades, inputs.grade_names)
    return ScoredModel(
        model=Model(settings, training.refit, calibration, is_trusted, grading=grading),
        scores=scores,
        out_of_fold=dict(zip(inputs.labels, probabilities.tolist(), strict=True)),
        out_of_sample_logits=OutOfSampleLogits(
            logits_by_key, scores.logit[len(labels) :].double().numpy(), REFIT_PRIOR
        ),
        pseudo_labels=pseudo_labels,
    )


def _add_threshold(
    inputs: TrainingInput,
    platt_scaling: Calibration,
    out_of_fold_probabilities: FloatArray,
    scores: Scores,
) -> Calibration:
    """Return `platt_scaling` with the decision threshold for the whole pool."""
    sample_logits = scores.logit[inputs.sample_slice].double().numpy()
    probabilities = inputs.build_pool_sample(
        out_of_fold_probabilities, platt_scaling.compute_probabilities(sample_logits)
    )
    return platt_scaling.model_copy(update={"threshold": select_threshold(probabilities)})


def _fit_box_head(inputs: TrainingInput, refit: Refit) -> BoxHead | None:
    """Fit a box head, unless no marked photo has a drawn or deleted box."""
    labels = inputs.labels
    corrections_by_key = {
        key: corrections
        for key, corrections in sorted(inputs.corrections.items())
        if labels.get(key) and (corrections.drawn or corrections.deleted)
    }
    if not corrections_by_key:
        return None
    unmarked_keys = [key for key, is_marked in labels.items() if not is_marked]
    box_head = BoxHead(inputs.settings.components)
    box_head.fit(inputs.store, refit.projection, corrections_by_key, unmarked_keys)
    return box_head
