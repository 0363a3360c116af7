"""The training set, and every split of the labels. No split separates a patient's photos."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
lazy import torch

from wsmial_core.errors import WsmialError
from wsmial_core.patients import NO_PATIENTS, PatientMap, group_by_patient
from wsmial_core.storage import compute_content_key

MIN_LABELS_PER_CLASS = 2
VALIDATION_FRACTION = 0.12
TEST_FRACTION = 108 / 1108
_MIN_SIMULATION_PHOTOS_PER_CLASS = 5
# The fraction of each batch that has pseudo-labels, if there are any.
_PSEUDO_LABEL_FRACTION = 0.3


@dataclass(frozen=True)
class TrainingTargets:
    """The targets of a `TrainingSet`, indexed like its `keys`.

    Attributes:
        labels: Labels and then pseudo-labels, as 0 or 1, of shape (n_labeled,).
        sampling_weights: The relative frequency of each photo in batches, of shape (n_labeled,).
        label_count: The number of labels that are not pseudo-labels.
        unlabeled_count: The number of unlabeled photos, whose indices start at n_labeled.
    """

    labels: torch.Tensor
    sampling_weights: torch.Tensor
    label_count: int
    unlabeled_count: int


@dataclass(frozen=True)
class TrainingSet:
    """The photos of one training run, identified by their keys in the feature store."""

    labels: Mapping[str, bool]
    pseudo_labels: Mapping[str, bool] = field(default_factory=dict)
    unlabeled: Sequence[str] = ()

    @classmethod
    def from_pool(
        cls, labels: Mapping[str, bool], pseudo_labels: Mapping[str, bool], pool_keys: Sequence[str]
    ) -> Self:
        """Create a set whose unlabeled photos are the `pool_keys` without a pseudo-label."""
        return cls(labels, pseudo_labels, [key for key in pool_keys if key not in pseudo_labels])

    @property
    def keys(self) -> list[str]:
        """The labeled, pseudo-labeled and unlabeled keys, in that order."""
        return [*self.labels, *self.pseudo_labels, *self.unlabeled]

    def build_targets(self) -> TrainingTargets:
        """Build the targets. Batches are class-balanced, and calibration restores the prior."""
        sampling_weights = []
        for labels, fraction in (
            (self.labels, 1 - _PSEUDO_LABEL_FRACTION),
            (self.pseudo_labels, _PSEUDO_LABEL_FRACTION),
        ):
            class_sizes = Counter(labels.values())
            sampling_weights += [fraction / class_sizes[label] for label in labels.values()]
        targets = torch.tensor([*self.labels.values(), *self.pseudo_labels.values()]).float()
        return TrainingTargets(
            targets, torch.tensor(sampling_weights), len(self.labels), len(self.unlabeled)
        )


def select_fine_tuning_labels(
    labels: Mapping[str, bool],
    patients: PatientMap = NO_PATIENTS,
) -> dict[str, bool]:
    """Return the labels to fine-tune on, sorted by key, without the validation set.

    A hash of the patient, or else the key, selects about `VALIDATION_FRACTION` of the photos for
    validation, so a photo stays on the same side in every run.

    Args:
        labels: All labels, by key.
        patients: The patient of each photo that has one.
    """

    def is_in_validation_set(key: str) -> bool:
        digest = key
        if key in patients:
            digest = compute_content_key(patients[key].encode(errors="replace"))
        return int(digest[-4:], 16) < VALIDATION_FRACTION * 16**4

    return {key: label for key, label in sorted(labels.items()) if not is_in_validation_set(key)}


def split_pool_and_test(
    labels: Mapping[str, bool], seed: int, patients: PatientMap = NO_PATIENTS
) -> tuple[dict[str, bool], dict[str, bool]]:
    """Split the labels into a pool and a stratified test set of about `TEST_FRACTION`.

    1,108 photos give the paper's sizes, 1,000 and 108.

    Raises:
        WsmialError: A class has too few photos or too few patients.
    """
    keys = sorted(labels)
    marked_count = sum(labels.values())
    unmarked_count = len(keys) - marked_count
    if min(marked_count, unmarked_count) < _MIN_SIMULATION_PHOTOS_PER_CLASS:
        raise WsmialError(
            f"Simulation requires at least {_MIN_SIMULATION_PHOTOS_PER_CLASS} photos per class, "
            f"got {marked_count} marked and {unmarked_count} unmarked. "
            "Add rows to the --labels file."
        )
    rng = np.random.default_rng(seed)
    test_size = max(round(len(keys) * TEST_FRACTION), 4)
    positive_rate = marked_count / len(keys)
    positive_count = min(max(int(np.ceil(test_size * positive_rate)), 2), test_size - 2)
    target_counts = Counter({True: positive_count, False: test_size - positive_count})
    groups = group_by_patient(keys, patients)
    test_keys: set[str] = set()
    if len(groups) < len(keys):
        shuffled_groups = [groups[index] for index in rng.permutation(len(groups))]
        test_keys = _select_test_groups(shuffled_groups, labels, target_counts)
    else:
        for label, count in target_counts.items():
            class_keys = [key for key in keys if labels[key] == label]
            test_keys |= set(rng.permutation(class_keys)[:count].tolist())
    pool_labels = {key: labels[key] for key in keys if key not in test_keys}
    return pool_labels, {key: labels[key] for key in sorted(test_keys)}


def _select_test_groups(
    groups: list[list[str]], labels: Mapping[str, bool], target_counts: Counter[bool]
) -> set[str]:
    """Select groups greedily up to `target_counts`, which a class's first group may exceed."""
    test_keys: set[str] = set()
    test_counts, total_counts = Counter[bool](), Counter(labels.values())
    for group in groups:
        group_counts = Counter(labels[key] for key in group)
        new_counts = test_counts + group_counts
        has_new_class = any(not test_counts[label] for label in group_counts)
        is_pool_trainable = all(
            total_counts[label] - new_counts[label] >= MIN_LABELS_PER_CLASS
            for label in group_counts
        )
        if is_pool_trainable and (has_new_class or new_counts <= target_counts | test_counts):
            test_keys.update(group)
            test_counts = new_counts
    if len(test_counts) < 2:
        raise WsmialError(
            "There are too few patients to hold out some of each class. Add more patients, or "
            'ignore them with --patient-column "".'
        )
    return test_keys
