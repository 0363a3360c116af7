"""Rounds built from given logits, for testing the estimates without training a model."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from wsmial_core.calibration import Calibration, CalibrationPrior, OutOfSampleLogits
from wsmial_core.evaluation.assessment import assess
from wsmial_core.evaluation.forecast import Forecast
from wsmial_core.model import Model
from wsmial_core.round import Evidence, Round
from wsmial_core.settings import PRESETS

CALIBRATION = Calibration(slope=1.3, offset=0)
MODEL = Model(PRESETS["default"], refit=None, calibration=CALIBRATION, trusted=True)


@dataclass(frozen=True)
class SyntheticProject:
    """A fixed model's logits, the true labels, the queried labels and an audit sample."""

    logits: dict
    true_labels: dict
    labels: dict
    audit_keys: list

    def count_errors(self, labeled_keys, true_labels=None):
        """Count the wrong predictions among the photos that are not in `labeled_keys`."""
        true_labels = true_labels or self.true_labels
        return sum(
            (logit >= 0) != true_labels[key]
            for key, logit in self.logits.items()
            if key not in labeled_keys
        )


def make_photo_keys(count, start=0):
    """Make consecutive keys that sort in numeric order."""
    return [f"{index:06}" for index in range(start, start + count)]


def make_project(seed, photo_count=1000, label_count=450, true_slope=1.6):
    """Make a project in which 60 random photos and then the most uncertain ones are labeled."""
    rng, keys = np.random.default_rng(seed), make_photo_keys(photo_count)
    logits = dict(zip(keys, rng.normal(-0.5, 2.5, photo_count), strict=True))
    true_labels = {key: bool(rng.random() < expit(true_slope * logits[key])) for key in keys}
    query_order = list(dict.fromkeys([*keys[:60], *sorted(keys, key=lambda key: abs(logits[key]))]))
    labels = {key: true_labels[key] for key in query_order[:label_count]}
    return SyntheticProject(logits, true_labels, labels, audit_keys=keys[: photo_count * 3 // 20])


def assess_logits(logits, labels, sample=None, **options):
    """Assess the round of a model with these logits. `options` are passed to `assess`."""
    sample = sample or [key for key in logits if key not in labels]
    out_of_fold, probabilities = (
        {key: CALIBRATION.compute_probabilities(logits[key]) for key in keys}
        for keys in (labels, sample)
    )
    out_of_sample_logits = OutOfSampleLogits(
        labeled={key: logits[key] for key in labels},
        unlabeled=np.array([logits[key] for key in sample]),
        prior=CalibrationPrior(slope=CALIBRATION.slope, offset=CALIBRATION.offset),
    )
    result = Round(MODEL, [], out_of_fold, probabilities, {}, sample, out_of_sample_logits)
    return assess(result, Evidence(list(logits), labels), **options)


def make_worked_example():
    """Make 600 labels, half of them marked, and 400 predictions that are each 5% likely wrong."""
    labels = {key: index < 300 for index, key in enumerate(make_photo_keys(600))}
    forecast = Forecast(
        keys=make_photo_keys(400, start=600),
        marked_probabilities=np.full((1, 400), 0.05),
        posterior_weights=np.ones(1),
        predicted_labels=np.zeros(400, bool),
        patient_photo_counts=np.ones(400),
        sampling_weight=1,
    )
    return forecast, Evidence(make_photo_keys(1000), labels)
