"""Efficient active learning (EAL): confident predictions serve as labels for one round."""

from collections.abc import Sequence

import numpy as np
import torch

from wsmial_core.calibration import FloatArray
from wsmial_core.networks.equations import compute_entropy
from wsmial_core.settings import PseudoLabelSettings


def select_confident_half(keys: Sequence[str], probabilities: FloatArray) -> dict[str, bool]:
    """Return the predicted labels of the more confident half of each predicted class.

    The refit uses this rule, since a calibrated model seldom passes the paper's entropy threshold.
    """
    order, unmarked_count = np.argsort(probabilities, kind="stable"), (probabilities < 0.5).sum()
    unmarked_indices, marked_indices = order[:unmarked_count], order[unmarked_count:][::-1]
    return {
        keys[index]: label
        for label, indices in ((False, unmarked_indices), (True, marked_indices))
        for index in indices[: len(indices) // 2].tolist()
    }


def select_pseudo_labels(
    keys: Sequence[str], probabilities: FloatArray, settings: PseudoLabelSettings, label_count: int
) -> dict[str, bool]:
    """Return the predicted labels of the photos whose entropy is below the threshold.

    Args:
        keys: The unlabeled photos.
        probabilities: Their probabilities of the marked class, of shape (len(keys),).
        settings: Defines the threshold and its decay.
        label_count: The number of labels from annotators.
    """
    entropies = compute_entropy(torch.from_numpy(probabilities)).numpy()
    indices = np.flatnonzero(entropies < compute_entropy_threshold(settings, label_count))
    return {keys[index]: bool(probabilities[index] >= 0.5) for index in indices.tolist()}


def compute_entropy_threshold(settings: PseudoLabelSettings, label_count: int) -> float:
    """Compute the paper's delta, in nats.

    It decays with the label count and not with the round count, because a live project runs many
    rounds that each add few labels.
    """
    elapsed_rounds = max(label_count / settings.labels_per_round - 1, 0)
    return max(settings.first_threshold - settings.decay * elapsed_rounds, 0)
