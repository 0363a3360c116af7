"""Maps logits to probabilities, a decision threshold and grades, using only training labels."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # `scipy.optimize` and `scipy.stats` are slow to import, and load on first use.
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import expit

from wsmial_core.labels.vocabulary import LabelVocabulary

type FloatArray = NDArray[np.float64]
type BoolArray = NDArray[np.bool_]
type IndexArray = NDArray[np.intp]

TARGET_RECALL = 0.92
MAX_ACCURACY_LOSS = 0.008
# Pseudo-labels inflate the logits. This value was fitted on the Stream set of docs/quality.md.
_UNSELECTED_FACTOR = 0.92
_QUANTILE_BIN_COUNT = 5
_SIGNIFICANCE_LEVEL = 0.01
_SIGNIFICANCE_LEVEL_IF_TRUSTED = 0.1
# Prior mean of the proportional odds slope, which dominates while there are few grades.
_GRADING_PRIOR_SLOPE = 2.0


class Calibration(BaseModel):
    """Platt scaling parameters, and the probability from which a photo is predicted marked."""

    slope: float = 1.3
    offset: float = -0.3
    threshold: float = 0.5

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        """Return the probability of the marked class for each logit."""
        probabilities: FloatArray = expit(self.slope * logits + self.offset)
        return probabilities

    def predict_labels(self, probabilities: FloatArray | float) -> BoolArray:
        """Return True (marked) for each probability that reaches the threshold."""
        return np.asarray(probabilities) >= self.threshold


class CalibrationPrior(BaseModel):
    """Independent normal distributions of the slope and the offset, by mean and precision."""

    slope: float = 1.0
    offset: float = 0.0
    slope_precision: float = 3.0
    offset_precision: float = 3.0

    @property
    def precisions(self) -> FloatArray:
        return np.array([self.slope_precision, self.offset_precision])

    @property
    def weak_prior(self) -> CalibrationPrior:
        """The prior with the same means and the default precisions, which the labels dominate."""
        return CalibrationPrior(slope=self.slope, offset=self.offset)


REFIT_PRIOR = CalibrationPrior(slope_precision=200)
"""The linear model's logits are posterior log-odds, so their slope is close to 1."""


def fit_platt_scaling(
    logits: FloatArray,
    labels: BoolArray,
    prior: CalibrationPrior,
    label_noise_rate: float = 0.0,
) -> Calibration:
    """Fit the slope and offset by maximum a posteriori estimation.

    Args:
        logits: Out-of-sample logits of shape (n_samples,).
        labels: Binary labels of shape (n_samples,).
        prior: The prior of the slope and the offset.
        label_noise_rate: Probability that a label is flipped, independently of the photo.
    """
    slope, offset = scipy.optimize.minimize(
        _compute_loss_and_gradient,
        _get_parameters(prior),
        args=(logits, labels, prior, label_noise_rate),
        jac=True,
        bounds=((0.05, 10), (-10, 10)),
    ).x
    return Calibration(slope=slope, offset=offset)


def compute_negative_log_posterior(
    logits: FloatArray,
    labels: BoolArray,
    calibration: Calibration,
    prior: CalibrationPrior,
    label_noise_rate: float,
) -> float:
    """Evaluate the objective of `fit_platt_scaling` at `calibration`, up to a constant."""
    loss, _gradient = _compute_loss_and_gradient(
        _get_parameters(calibration), logits, labels, prior, label_noise_rate
    )
    return loss


def compute_posterior_covariance(
    logits: FloatArray,
    calibration: Calibration,
    prior: CalibrationPrior,
    label_noise_rate: float = 0.0,
) -> FloatArray:
    """Compute the Laplace approximation's covariance of (slope, offset), of shape (2, 2).

    Args:
        logits: The logits that `calibration` was fitted on.
        calibration: The result of `fit_platt_scaling`.
        prior: The prior that was passed to `fit_platt_scaling`.
        label_noise_rate: The rate that was passed to `fit_platt_scaling`.
    """
    inputs = _build_design_matrix(logits)
    clean_probability = calibration.compute_probabilities(logits)
    noisy_probability = apply_label_noise(clean_probability, label_noise_rate)
    derivatives = (1 - 2 * label_noise_rate) * clean_probability * (1 - clean_probability)
    weights = derivatives**2 / (noisy_probability * (1 - noisy_probability)).clip(1e-300)
    information = inputs.T * weights @ inputs + np.diag(prior.precisions)
    return np.linalg.inv(information).astype(float)


def apply_label_noise(probabilities: FloatArray, label_noise_rate: float) -> FloatArray:
    """Return the probabilities after each label is flipped with probability `label_noise_rate`."""
    return label_noise_rate + (1 - 2 * label_noise_rate) * probabilities


def _compute_loss_and_gradient(
    parameters: FloatArray,
    logits: FloatArray,
    labels: BoolArray,
    prior: CalibrationPrior,
    label_noise_rate: float,
) -> tuple[float, FloatArray]:
    inputs, signs = _build_design_matrix(logits), np.where(labels, 1, -1)
    deviation = parameters - _get_parameters(prior)
    clean_probability = expit(signs * (inputs @ parameters))
    noisy_probability = apply_label_noise(clean_probability, label_noise_rate).clip(1e-300)
    derivatives = signs * (1 - 2 * label_noise_rate) * clean_probability * (1 - clean_probability)
    loss = prior.precisions * deviation @ deviation / 2 - np.log(noisy_probability).sum()
    return loss, prior.precisions * deviation - (derivatives / noisy_probability) @ inputs


def _get_parameters(calibration: Calibration | CalibrationPrior) -> FloatArray:
    return np.array([calibration.slope, calibration.offset])


def _build_design_matrix(logits: FloatArray) -> FloatArray:
    return np.column_stack([logits, np.ones(len(logits))])


def compute_selection_factor(labeled_logits: FloatArray, unlabeled_logits: FloatArray) -> float:
    """Compute the factor that corrects a refit's logits for the selection of its labels.

    Queries select the hardest photos, and a model that is fitted on those is underconfident about
    the others. The factor is `_UNSELECTED_FACTOR` for random labels, and approaches twice that as
    the labeled photos' logits approach zero.

    Args:
        labeled_logits: The refit's logits of its labeled photos.
        unlabeled_logits: Its logits of a random sample of the other photos, which may be empty.
    """
    if not len(unlabeled_logits):
        return 1.0
    ratio = np.abs(labeled_logits).mean() / max(np.abs(unlabeled_logits).mean(), 1e-9)
    return _UNSELECTED_FACTOR * (2 - min(float(ratio), 1))


@dataclass(frozen=True)
class OutOfSampleLogits:
    """The logits of labeled and unlabeled photos, from networks that did not train on them.

    A fine-tuned network has trained on most labels, so these come from the refit alone.

    Attributes:
        labeled: The out-of-fold logit of each labeled photo, by key.
        unlabeled: The logits of the round's unlabeled photos, on the scale of `labeled`.
        prior: The Platt scaling prior for these logits.
    """

    labeled: Mapping[str, float]
    unlabeled: FloatArray
    prior: CalibrationPrior

    def pair_with_labels(self, labels: Mapping[str, bool]) -> tuple[FloatArray, BoolArray]:
        """Return the logits and labels of the photos that have both."""
        keys = [key for key in self.labeled if key in labels]
        logits = np.array([self.labeled[key] for key in keys], float)
        return logits, np.array([labels[key] for key in keys], bool)

    def compute_probabilities(self, labels: Mapping[str, bool]) -> FloatArray:
        """Return the probability that an annotator would label each unlabeled photo as marked."""
        calibration = fit_platt_scaling(*self.pair_with_labels(labels), self.prior)
        return calibration.compute_probabilities(self.unlabeled)


def select_threshold(probabilities: FloatArray) -> float:
    """Lower the decision threshold from 0.5 until the expected recall is `TARGET_RECALL`.

    The expected accuracy falls by at most `MAX_ACCURACY_LOSS`.

    Args:
        probabilities: Calibrated probabilities of a representative sample of all photos.
    """
    thresholds = np.linspace(0.5, 0.2, 31)
    predicted_labels = probabilities >= thresholds[:, None]
    recall = predicted_labels @ probabilities / probabilities.sum()
    accuracy = np.where(predicted_labels, probabilities, 1 - probabilities).mean(1)
    is_accurate = accuracy >= accuracy[0] - MAX_ACCURACY_LOSS
    is_needed = np.concatenate([[True], recall[:-1] < TARGET_RECALL])
    return float(thresholds[is_accurate & is_needed].min())


def compute_importance_weights(labeled_logits: FloatArray, pool_logits: FloatArray) -> FloatArray:
    """Weight the labeled photos so that their logits are distributed like the pool's.

    Queries select uncertain photos, so unweighted estimates understate the model's accuracy.

    Returns:
        Weights with mean 1, in the shape of `labeled_logits`.
    """
    edges = np.quantile(pool_logits, np.arange(1, _QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT)
    bins = np.digitize(labeled_logits, edges)
    weights = 1 / (np.bincount(bins, minlength=_QUANTILE_BIN_COUNT)[bins] + 2)
    normalized_weights: FloatArray = weights / weights.mean()
    return normalized_weights


def is_better_than_majority_class(
    logits: FloatArray,
    labels: BoolArray,
    pool_logits: FloatArray,
    calibration: Calibration,
    was_trusted: bool,
) -> bool:
    """Test whether out-of-fold predictions are significantly better than the majority class.

    Args:
        logits: Out-of-fold logits of shape (n_samples,).
        labels: Binary labels of shape (n_samples,).
        pool_logits: Logits of a representative sample of all photos.
        calibration: The calibration of `logits`.
        was_trusted: Whether the previous model passed. Queries have since selected hard photos,
            so the test is then less strict.
    """
    weights = compute_importance_weights(logits, pool_logits)
    is_correct = calibration.predict_labels(calibration.compute_probabilities(logits)) == labels
    positive_rate = np.average(labels, weights=weights)
    margin = np.average(is_correct, weights=weights) - max(positive_rate, 1 - positive_rate)
    p_value = scipy.stats.mannwhitneyu(
        logits[labels], logits[~labels], alternative="greater"
    ).pvalue
    if was_trusted:
        return bool(margin > -1 / len(labels) and p_value < _SIGNIFICANCE_LEVEL_IF_TRUSTED)
    return bool(margin > 0 and p_value < _SIGNIFICANCE_LEVEL)


def compute_log_loss(probabilities: FloatArray, labels: BoolArray) -> float:
    """Compute the mean binary cross-entropy in nats, with likelihoods clipped at 0.001."""
    return float(-np.log(np.where(labels, probabilities, 1 - probabilities).clip(1e-3)).mean())


class Grading(BaseModel):
    """Cut points on the refit's binary logit that assign a grade to a marked photo.

    Attributes:
        names: The grades, mildest first.
        cuts: The lowest logit of each grade but the first.
    """

    names: tuple[str, ...]
    cuts: tuple[float, ...]

    def predict_grade(self, logit: float) -> str:
        """Return the grade whose interval contains `logit`."""
        return self.names[bisect(self.cuts, logit)]

    def rename_grades(self, names: Sequence[str]) -> Grading | None:
        """Replace each grade with its synonym in `names`. Return None if a grade has none."""
        labels = map(LabelVocabulary(names).parse_label, self.names)
        synonyms = tuple(
            label.grade for label in labels if label and label.grade and label.grade in names
        )
        return Grading(names=synonyms, cuts=self.cuts) if len(synonyms) == len(self.names) else None


def fit_grading(
    logits: Mapping[str, float], grades: Mapping[str, str], names: Sequence[str]
) -> Grading | None:
    """Fit a proportional odds model, with the cut points where the median grade changes.

    Args:
        logits: The refit's out-of-sample logits, by key.
        grades: The grades of marked photos, by key.
        names: All grades, mildest first.

    Returns:
        A grading of the grades that occur, or None if fewer than two occur.
    """
    keys = [key for key in logits if grades.get(key) in names]
    observed_grades = {grades[key] for key in keys}
    observed_names = tuple(name for name in names if name in observed_grades)
    cut_count = len(observed_names) - 1
    if cut_count < 1:
        return None
    inputs = np.array([logits[key] for key in keys])[:, None]
    grade_indices = np.array([observed_names.index(grades[key]) for key in keys])
    is_above_cut = grade_indices[:, None] > range(cut_count)

    def compute_loss(parameters: FloatArray) -> float:
        log_odds = parameters[0] * inputs - parameters[1:]
        cross_entropy = (np.logaddexp(0, log_odds) - is_above_cut * log_odds).sum()
        return float(cross_entropy + (parameters[0] - _GRADING_PRIOR_SLOPE) ** 2 / 2)

    slope, *offsets = scipy.optimize.minimize(
        compute_loss,
        [_GRADING_PRIOR_SLOPE, *[0] * cut_count],
        bounds=[(0.05, 10), *[(None, None)] * cut_count],
    ).x
    return Grading(names=observed_names, cuts=tuple(sorted(offset / slope for offset in offsets)))
