"""Classification metrics and confidence intervals. Marked is the positive class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
lazy from sklearn import metrics
lazy from sklearn.calibration import calibration_curve

from wsmial_core.calibration import BoolArray, FloatArray

METRIC_NAMES = ("accuracy", "precision", "recall", "f1", "auc")
CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class ProportionEstimate:
    """A proportion, its 95% interval from `low` to `high`, and the sample size behind it."""

    value: float
    low: float
    high: float
    count: int


def compute_classification_metrics(
    labels: BoolArray, probabilities: FloatArray, predicted_labels: BoolArray
) -> dict[str, float]:
    """Compute each metric in `METRIC_NAMES` from three arrays of shape (n_samples,)."""
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, predicted_labels, average="binary", zero_division=0
    )
    accuracy = metrics.accuracy_score(labels, predicted_labels)
    values = accuracy, precision, recall, f1, metrics.roc_auc_score(labels, probabilities)
    return dict(zip(METRIC_NAMES, map(float, values), strict=True))


def compute_calibration_error(labels: BoolArray, probabilities: FloatArray) -> float:
    """Compute the expected calibration error over ten quantile bins."""
    observed, predicted = calibration_curve(labels, probabilities, n_bins=10, strategy="quantile")
    return float(np.abs(observed - predicted).mean())


def compute_mean_interval(values: ArrayLike) -> tuple[float, float] | None:
    """Compute the 95% t interval of the mean, or return None for fewer than two values."""
    sample = np.asarray(values, float)
    if len(sample) < 2:
        return None
    half_width = stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)
    return float(sample.mean() - half_width), float(sample.mean() + half_width)


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Compute the 95% Wilson score interval of a binomial proportion."""
    test_result = stats.binomtest(success_count, trial_count)
    low, high = test_result.proportion_ci(CONFIDENCE_LEVEL, method="wilson")
    return float(low), float(high)
