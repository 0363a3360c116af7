"""The posterior probabilities of the labels that an annotator would give the unlabeled pool."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit, softmax
from scipy.stats import norm

from wsmial_core.calibration import (
    BoolArray,
    Calibration,
    FloatArray,
    OutOfSampleLogits,
    apply_label_noise,
    compute_negative_log_posterior,
    compute_posterior_covariance,
    fit_platt_scaling,
)
from wsmial_core.round import Evidence, Round

MIN_LABELS = 30
"""No estimate is computed from fewer out-of-sample labels."""
_MIN_LABELS_PER_CLASS = 5
_PREFILL_BIAS_SIGNIFICANCE_LEVEL = 0.005
# Some labels contradict the model regardless of its confidence: few with a careful annotator, many
# with a careless one. This maps each candidate rate of such labels to its prior probability.
_LABEL_NOISE_PRIOR = {0.005: 0.96, 0.04: 0.01, 0.08: 0.03}
# Gauss-Hermite quadrature on a 5 x 5 grid over the calibration's slope and offset.
_QUADRATURE_NODES, _NODE_WEIGHTS = hermegauss(5)
_GRID_WEIGHTS = np.outer(_NODE_WEIGHTS, _NODE_WEIGHTS).ravel() / _NODE_WEIGHTS.sum() ** 2


@dataclass(frozen=True)
class MeanVariance:
    """The moments of a random variable. Addition assumes independence."""

    mean: float = 0.0
    variance: float = 0.0

    def __add__(self, other: MeanVariance) -> MeanVariance:
        return MeanVariance(self.mean + other.mean, self.variance + other.variance)


@dataclass(frozen=True)
class Forecast:
    """Label probabilities of a uniform sample of the unlabeled pool, under many calibrations.

    Attributes:
        keys: The sampled photos.
        marked_probabilities: Probability that an annotator labels the photo as marked, shape
            (n_calibrations, n_photos).
        posterior_weights: Weight of each calibration, shape (n_calibrations,). They sum to 1.
        predicted_labels: The model's labels, shape (n_photos,).
        patient_photo_counts: Number of unlabeled photos of each photo's patient, shape (n_photos,).
            Errors on one patient's photos are treated as fully correlated.
        sampling_weight: The size of the unlabeled pool divided by the size of the sample.
    """

    keys: list[str]
    marked_probabilities: FloatArray
    posterior_weights: FloatArray
    predicted_labels: BoolArray
    patient_photo_counts: FloatArray
    sampling_weight: float

    @property
    def error_probabilities(self) -> FloatArray:
        """The probability that a predicted label is wrong, shape (n_calibrations, n_photos)."""
        return np.where(
            self.predicted_labels, 1 - self.marked_probabilities, self.marked_probabilities
        )

    def compute_tail_sums(
        self, event_probabilities: FloatArray, photo_weights: FloatArray | float = 1.0
    ) -> list[MeanVariance]:
        """Estimate the weighted event count in the pool as its riskiest photos are removed.

        Args:
            event_probabilities: Shape (n_calibrations, n_photos).
            photo_weights: A scalar, or shape (n_photos,).

        Returns:
            One estimate per sampled photo. Element i excludes the i photos with the highest error
            probability. The variance covers the calibration, the events and the sampling.
        """
        order = np.argsort(self.posterior_weights @ self.error_probabilities, kind="stable")

        def sum_tails(values: FloatArray) -> FloatArray:
            return np.cumsum(values[..., order], -1)[..., ::-1] * self.sampling_weight

        average_over_posterior = self.posterior_weights.dot
        sums = sum_tails(event_probabilities * photo_weights)
        means = average_over_posterior(sums)
        calibration_variances = average_over_posterior((sums - means) ** 2)
        event_variances = sum_tails(
            average_over_posterior(event_probabilities * (1 - event_probabilities))
            * np.square(photo_weights)
            * self.patient_photo_counts
        )
        squared_sums = sum_tails(
            np.square(average_over_posterior(event_probabilities) * photo_weights)
        )
        squared_deviations = squared_sums - means**2 / (self.sampling_weight * len(order))
        sampling_variances = (self.sampling_weight - 1) * squared_deviations.clip(0)
        variances = calibration_variances + event_variances + sampling_variances
        return list(map(MeanVariance, means.tolist(), variances.tolist(), strict=True))

    def compute_posterior_moments(self, values: FloatArray) -> MeanVariance:
        """Compute the posterior mean and variance of `values`, of shape (n_calibrations,)."""
        mean = float(self.posterior_weights @ values)
        return MeanVariance(mean, float(self.posterior_weights @ (values - mean) ** 2))


def compute_forecast(
    result: Round, evidence: Evidence, audit_keys: Collection[str] = ()
) -> Forecast | None:
    """Compute the forecast for the round's sample of the unlabeled pool.

    Args:
        result: The round that was trained on `evidence`.
        evidence: All photos and labels.
        audit_keys: The photos whose labels are known to be free of prefill bias.

    Returns:
        None if the model is not trusted, the labels are too few, or the pool is empty.
    """
    out_of_sample, model, keys = result.out_of_sample_logits, result.model, list(result.sample)
    if not (out_of_sample and model and model.trusted and keys):
        return None
    if not _has_enough_labels(out_of_sample.pair_with_labels(evidence.labels)[1]):
        return None
    audit_labels = {
        key: label
        for key, label in evidence.labels.items()
        if key in audit_keys and key in out_of_sample.labeled
    }
    unbiased_labels = noise_labels = evidence.labels
    if len(audit_labels) >= MIN_LABELS:
        # Queries select photos that contradict the model, which would be mistaken for label noise.
        noise_labels = audit_labels
        if _has_prefill_bias(out_of_sample, evidence.labels, audit_labels):
            unbiased_labels = audit_labels
    logits, labels = out_of_sample.pair_with_labels(unbiased_labels)
    prior, sample_logits = out_of_sample.prior, out_of_sample.unlabeled[: len(keys)]
    marked_probabilities, log_posteriors = [], []
    for noise_rate, prior_probability in _LABEL_NOISE_PRIOR.items():
        calibration = fit_platt_scaling(logits, labels, prior, label_noise_rate=noise_rate)
        covariance = compute_posterior_covariance(logits, calibration, prior, noise_rate)
        slopes, offsets = _compute_quadrature_grid(calibration, covariance)
        clean_probabilities = expit(slopes[:, None] * sample_logits + offsets[:, None])
        marked_probabilities.append(apply_label_noise(clean_probabilities, noise_rate))
        log_likelihood = _compute_log_marginal_likelihood(out_of_sample, noise_labels, noise_rate)
        log_posteriors.append(np.log(prior_probability) + log_likelihood)

    unlabeled_keys, patients = evidence.unlabeled, evidence.patients
    photo_counts = Counter(patients[key] for key in unlabeled_keys if key in patients)
    probabilities = np.array([result.probabilities[key] for key in keys])
    return Forecast(
        keys=keys,
        marked_probabilities=np.concatenate(marked_probabilities),
        posterior_weights=np.outer(softmax(log_posteriors), _GRID_WEIGHTS).ravel(),
        predicted_labels=model.calibration.predict_labels(probabilities),
        patient_photo_counts=np.array(
            [photo_counts[patients[key]] if key in patients else 1 for key in keys], float
        ),
        sampling_weight=len(unlabeled_keys) / len(keys),
    )


def _compute_log_marginal_likelihood(
    out_of_sample: OutOfSampleLogits, noise_labels: Mapping[str, bool], noise_rate: float
) -> float:
    """Apply the Laplace approximation, omitting a constant that `noise_rate` does not affect."""
    # Querying flattens the slope, which a strong prior would attribute to label noise.
    (logits, labels), prior = (
        out_of_sample.pair_with_labels(noise_labels),
        out_of_sample.prior.weak_prior,
    )
    calibration = fit_platt_scaling(logits, labels, prior, noise_rate)
    covariance = compute_posterior_covariance(logits, calibration, prior, noise_rate)
    loss = compute_negative_log_posterior(logits, labels, calibration, prior, noise_rate)
    return float(np.log(np.linalg.det(covariance)) / 2 - loss)


def _has_enough_labels(labels: BoolArray) -> bool:
    minority_count = int(min(labels.sum(), (~labels).sum()))
    return len(labels) >= MIN_LABELS and minority_count >= _MIN_LABELS_PER_CLASS


def _has_prefill_bias(
    out_of_sample: OutOfSampleLogits, labels: Mapping[str, bool], audit_labels: Mapping[str, bool]
) -> bool:
    """Test whether the labels outside the audit have a steeper slope, by a one-sided z-test."""

    def estimate_slope(subset: Mapping[str, bool]) -> MeanVariance:
        logits, targets = out_of_sample.pair_with_labels(subset)
        calibration = fit_platt_scaling(logits, targets, out_of_sample.prior.weak_prior)
        covariance = compute_posterior_covariance(
            logits, calibration, out_of_sample.prior.weak_prior
        )
        return MeanVariance(calibration.slope, covariance[0, 0])

    audit_slope = estimate_slope(audit_labels)
    prefilled_slope = estimate_slope({key: labels[key] for key in labels.keys() - audit_labels})
    standard_error = np.sqrt((audit_slope + prefilled_slope).variance)
    p_value = norm.sf((prefilled_slope.mean - audit_slope.mean) / standard_error)
    return bool(p_value < _PREFILL_BIAS_SIGNIFICANCE_LEVEL)


def _compute_quadrature_grid(
    calibration: Calibration, covariance: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute the slopes and offsets at the quadrature nodes of the Laplace posterior.

    The slope is perturbed on a logarithmic scale, so that it stays positive.
    """
    (slope_error, _), (cross_term, offset_error) = np.linalg.cholesky(covariance)
    slope_nodes, offset_nodes = (
        grid.ravel() for grid in np.meshgrid(_QUADRATURE_NODES, _QUADRATURE_NODES, indexing="ij")
    )
    log_slope_error = min(slope_error / calibration.slope, 1)
    return (
        calibration.slope * np.exp(log_slope_error * slope_nodes),
        calibration.offset + cross_term * slope_nodes + offset_error * offset_nodes,
    )
