"""Deep training: fine-tunes a second network and validates the result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wsmial_core.calibration import compute_log_loss
from wsmial_core.dataset import TrainingSet, select_fine_tuning_labels
from wsmial_core.features.store import FeatureStore
from wsmial_core.patients import NO_PATIENTS, PatientMap, expand_to_patients
from wsmial_core.round import Evidence, Round, run_round
from wsmial_core.settings import Settings
from wsmial_core.training.finetuning import fine_tune_network
from wsmial_core.training.loop import ProgressBar, hide_progress

# With fewer labels, the validation set is too small to distinguish an improvement from noise.
MIN_LABEL_COUNT = 150
MIN_CLASS_LABEL_COUNT = 30


def deepen(
    store: FeatureStore,
    evidence: Evidence,
    settings: Settings,
    current: Round,
    count: int = 0,
    *,
    seed: int = 0,
    progress_bar: ProgressBar = hide_progress,
    **round_options: Any,
) -> Round:
    """Run deep training, and return the new round if it is better than `current`.

    Nothing is trained if there are too few labels, or if `settings` fine-tunes in every round.

    Args:
        store: Holds the features of every photo in `evidence`.
        evidence: The photos and their annotations.
        settings: The settings that `current` was trained with.
        current: The result of `run_round` on `evidence`.
        count: The maximum length of the new round's ranking.
        seed: Seeds fine-tuning and the new round.
        progress_bar: Reports the progress of fine-tuning.
        **round_options: Further keyword arguments of `run_round`.
    """
    if not (settings.has_fast_rounds and can_fine_tune(evidence.labels, evidence.patients)):
        return current
    training_set = TrainingSet(select_fine_tuning_labels(evidence.labels, evidence.patients))
    fine_tuned = fine_tune_network(
        store, training_set, evidence.corrections, settings.deep, seed, progress_bar
    )
    challenger = run_round(
        store, evidence, settings, count, fine_tuned=fine_tuned, seed=seed, **round_options
    )
    is_adopted = is_better(challenger, current, evidence.labels, evidence.patients)
    return challenger if is_adopted else current


def can_fine_tune(labels: Mapping[str, bool], patients: PatientMap = NO_PATIENTS) -> bool:
    """Return whether there are enough labels to fine-tune a network and to validate it."""
    marked_count = sum(labels.values())
    minority_count = min(marked_count, len(labels) - marked_count)
    if len(labels) < MIN_LABEL_COUNT or minority_count < MIN_CLASS_LABEL_COUNT:
        return False
    # A few patients with many photos can all fall on one side of the split.
    training_labels = select_fine_tuning_labels(labels, patients=patients)
    return len(set(training_labels.values())) == 2 and len(training_labels) < len(labels)


def is_better(
    challenger: Round,
    current: Round,
    labels: Mapping[str, bool],
    patients: PatientMap = NO_PATIENTS,
) -> bool:
    """Return whether `challenger` has a lower out-of-fold log loss than `current`.

    Photos that either round's network was fine-tuned on are excluded, with all other photos of
    their patients. If no photo remains, the result is False.
    """
    rounds = challenger, current
    training_keys = {
        key
        for result in rounds
        if result.model and result.model.fine_tuned
        for key in result.model.fine_tuned.training_labels
    }
    excluded_keys = expand_to_patients(training_keys, patients)
    scored_keys = challenger.out_of_fold.keys() & current.out_of_fold.keys()
    validation_keys = [key for key in labels if key in scored_keys and key not in excluded_keys]
    if not validation_keys:
        return False
    targets = np.array([labels[key] for key in validation_keys])
    challenger_loss, current_loss = (
        compute_log_loss(np.array([result.out_of_fold[key] for key in validation_keys]), targets)
        for result in rounds
    )
    return challenger_loss < current_loss
