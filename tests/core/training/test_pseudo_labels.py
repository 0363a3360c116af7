import numpy as np
import pytest

from wsmial_core.settings import PRESETS
from wsmial_core.training.pseudo_labels import (
    compute_entropy_threshold,
    select_confident_half,
    select_pseudo_labels,
)

SETTINGS = PRESETS["paper"].pseudo_labelling


@pytest.mark.parametrize(
    ("label_count", "expected"), [(10, 0.01), (100, 0.01), (550, 0.0055), (1100, 0), (5000, 0)]
)
def test_compute_entropy_threshold__decays_with_label_count(label_count, expected):
    assert compute_entropy_threshold(SETTINGS, label_count) == pytest.approx(expected)


def test_select_confident_half__selects_within_each_predicted_class():
    probabilities = np.array([0.6, 0.02, 0.7, 0.01, 0.03, 0.04, 0.2])
    assert select_confident_half("abcdefg", probabilities) == {"b": False, "c": True, "d": False}


def test_select_pseudo_labels__selects_confident_predictions_of_both_classes():
    probabilities = np.array([0.9995, 0.99, 0.0005])
    actual = select_pseudo_labels(["a", "b", "c"], probabilities, SETTINGS, label_count=100)
    assert actual == {"a": True, "c": False}
