"""Calibration on labels that active learning selected, which are not a random sample."""

import numpy as np
from scipy.special import expit

from wsmial_core.calibration import CalibrationPrior, compute_selection_factor, fit_platt_scaling


def test_fit_platt_scaling__recovers_true_probabilities_from_queried_labels():
    rng = np.random.default_rng(0)
    pool_logits = rng.normal(0, 2, 20_000)
    is_queried = rng.random(len(pool_logits)) < 0.02 + 0.3 * (np.abs(pool_logits) < 0.7)
    logits = pool_logits[is_queried]
    labels = rng.random(len(logits)) < expit(2 * logits - 1)

    calibration = fit_platt_scaling(logits, labels, prior=CalibrationPrior())

    errors = calibration.compute_probabilities(pool_logits) - expit(2 * pool_logits - 1)
    assert np.abs(errors).mean() < 0.02


def test_compute_selection_factor__sharpens_only_after_uncertainty_sampling():
    logits = np.random.default_rng(0).normal(0, 2.5, 20_000)
    is_uncertain = np.abs(logits) < 1.5

    random_factor = compute_selection_factor(logits[:8000], logits[8000:])
    queried_factor = compute_selection_factor(logits[is_uncertain], logits[~is_uncertain])
    confident_factor = compute_selection_factor(logits[~is_uncertain], logits[is_uncertain])

    assert confident_factor <= random_factor < 1
    assert 1.5 * random_factor < queried_factor < 2 * random_factor
    assert compute_selection_factor(logits, logits[:0]) == 1
