"""Decides whether the initial model, which was trained elsewhere, or the new model serves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from wsmial_core.calibration import (
    CalibrationPrior,
    OutOfSampleLogits,
    compute_log_loss,
    fit_grading,
)
from wsmial_core.features.store import FeatureStore
from wsmial_core.model import Model
from wsmial_core.patients import PatientMap, expand_to_patients
from wsmial_core.training.trainers import ScoredModel

_MIN_COMPARISON_LABELS = 20
# Assumed for a model that did not record its training photos. A refit on this many labels is
# about as accurate as one on a thousand.
_ASSUMED_TRAINING_SIZE = 150


def select_serving_model(
    initial_model: Model,
    trained: ScoredModel | None,
    *,
    store: FeatureStore,
    keys: Sequence[str],
    labels: Mapping[str, bool],
    patients: PatientMap,
    original_keys: Mapping[str, str],
    grades: Mapping[str, str],
    grade_names: Sequence[str],
) -> ScoredModel:
    """Return `trained` if it is trusted and better, and otherwise the scored initial model.

    Args:
        initial_model: The model that was trained elsewhere.
        trained: The round's new model, or None if there are too few labels.
        store: Holds the features of `keys`.
        keys: The labeled photos in the order of `labels`, then the unlabeled photos to score.
        labels: The project's labels.
        patients: The patient of each photo that has one.
        original_keys: The key of the original file, for each photo that was converted at import.
        grades: The grades of the project's marked photos.
        grade_names: The project's grades, mildest first.
    """
    scores = initial_model.compute_scores(store, keys)
    labeled_probabilities = initial_model.compute_probabilities(scores)[: len(labels)].tolist()
    probabilities = filter_out_of_sample(
        initial_model,
        dict(zip(labels, labeled_probabilities, strict=True)),
        patients,
        original_keys,
    )
    if (
        trained
        and trained.model.trusted
        and not should_keep_initial_model(initial_model, probabilities, trained.out_of_fold, labels)
    ):
        return trained
    out_of_fold = {} if initial_model.trained_on is None else probabilities
    logits = scores.logit.double().numpy()
    labeled_logits = {
        key: float(logits[index]) for index, key in enumerate(labels) if key in out_of_fold
    }
    calibration = initial_model.calibration
    prior = CalibrationPrior(slope=calibration.slope, offset=calibration.offset)
    return ScoredModel(
        model=adapt_grading(initial_model, store, grades, grade_names),
        scores=scores,
        out_of_fold=out_of_fold,
        out_of_sample_logits=OutOfSampleLogits(labeled_logits, logits[len(labels) :], prior),
    )


def filter_out_of_sample(
    model: Model,
    probabilities: Mapping[str, float],
    patients: PatientMap,
    original_keys: Mapping[str, str] = frozendict(),
) -> dict[str, float]:
    """Drop the model's training photos, their conversions, and their patients' other photos."""
    training_keys = set(model.trained_on or ())
    if model.fine_tuned:
        training_keys.update(model.fine_tuned.training_labels)
    training_keys |= {key for key, original in original_keys.items() if original in training_keys}
    excluded_keys = expand_to_patients(training_keys, patients)
    return {
        key: probability for key, probability in probabilities.items() if key not in excluded_keys
    }


def should_keep_initial_model(
    initial_model: Model,
    initial_probabilities: Mapping[str, float],
    new_probabilities: Mapping[str, float],
    labels: Mapping[str, bool],
) -> bool:
    """Compare the two models by log loss or, with too few photos for that, by training set size.

    A model that did not record its training photos may have trained on any photo, which biases
    the comparison in its favor. It can therefore lose, but a win keeps it only while the project
    has few labels.

    Args:
        initial_model: The model that was trained elsewhere.
        initial_probabilities: Its out-of-sample probabilities, from `filter_out_of_sample`.
        new_probabilities: The new model's out-of-fold probabilities of all labeled photos.
        labels: The project's labels.
    """
    training_keys = initial_model.trained_on
    training_size = _ASSUMED_TRAINING_SIZE if training_keys is None else len(training_keys)
    has_more_labels = training_size > len(labels)
    keys = list(initial_probabilities)
    if len(keys) < min(len(labels), _MIN_COMPARISON_LABELS):
        return has_more_labels
    targets = np.array([labels[key] for key in keys])
    initial_loss, new_loss = (
        compute_log_loss(np.array([probabilities[key] for key in keys]), targets)
        for probabilities in (initial_probabilities, new_probabilities)
    )
    return initial_loss <= new_loss and (has_more_labels or training_keys is not None)


def adapt_grading(
    model: Model, store: FeatureStore, grades: Mapping[str, str], grade_names: Sequence[str]
) -> Model:
    """Rename the model's grades to `grade_names`, or else fit new cut points on `grades`.

    Returns:
        `model` itself if its grading is unchanged, and otherwise a copy.
    """
    grading = model.grading and model.grading.rename_grades(grade_names)
    if not grading and grades:
        logits = model.refit.compute_scores(store, list(grades)).logit.tolist()
        grading = fit_grading(dict(zip(grades, logits, strict=True)), grades, grade_names)
    return model if grading == model.grading else replace(model, grading=grading)
