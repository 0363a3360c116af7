"""A round's quality estimates: wrong rows, model metrics, prevalence and suspected label errors."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.stats import norm

from wsmial_core.evaluation.forecast import MIN_LABELS, Forecast, MeanVariance, compute_forecast
from wsmial_core.evaluation.metrics import (
    CONFIDENCE_LEVEL,
    ProportionEstimate,
    compute_wilson_interval,
)
from wsmial_core.evaluation.stopping import (
    DEFAULT_MAX_WRONG,
    StoppingResult,
    VotesByKey,
    evaluate_stopping_rule,
)
from wsmial_core.messages import msg
from wsmial_core.round import Evidence, Round

_MIN_METRIC_SAMPLE_SIZE = 10
# Each metric's numerator and denominator, as masks over the confusion counts (TN, FP, FN, TP).
_ACCURACY_MASKS = (1, 0, 0, 1), (1, 1, 1, 1)
_RECALL_MASKS = (0, 0, 0, 1), (0, 0, 1, 1)
_PRECISION_MASKS = (0, 0, 0, 1), (0, 1, 0, 1)
# A label is suspect if it differs from its out-of-fold probability by at least this much.
_MIN_SUSPECT_RESIDUAL = 0.8


@dataclass(frozen=True)
class ModelMetrics:
    """Metrics on the audit sample. Each `count` is the number of audit labels behind the value."""

    accuracy: ProportionEstimate
    recall: ProportionEstimate | None
    precision: ProportionEstimate | None


@dataclass(frozen=True)
class PrevalenceEstimate:
    """The fraction of marked tongues, with two intervals around the same value.

    Attributes:
        in_table: The interval for the fraction that annotating all of these photos would give.
        in_population: The interval for the population from which the photos were randomly sampled.
            This is the one to report in a publication.
        by_patient: Whether each `count` is a number of patients rather than of photos.
    """

    in_table: ProportionEstimate
    in_population: ProportionEstimate
    by_patient: bool


@dataclass(frozen=True)
class Assessment:
    """The result of `assess`. An estimate is None while there are too few labels for it."""

    finish: StoppingResult
    model: ModelMetrics | None
    prevalence: PrevalenceEstimate | None


def assess(
    result: Round,
    evidence: Evidence,
    max_wrong: float = DEFAULT_MAX_WRONG,
    audit_keys: Collection[str] = (),
    votes_by_key: VotesByKey | None = None,
) -> Assessment:
    """Estimate the table's wrong rows, the model's metrics and the prevalence.

    Args:
        result: The round that was trained on `evidence`.
        evidence: All photos of the table, even if the round scored only a shortlist.
        max_wrong: The target for wrong rows, in percent of all rows.
        audit_keys: The audit photos that are unlabeled or were labeled without a prefill.
        votes_by_key: The votes of the photos that have several.
    """
    audit_keys = set(audit_keys)
    forecast = compute_forecast(result, evidence, audit_keys)
    return Assessment(
        finish=evaluate_stopping_rule(forecast, evidence, max_wrong, audit_keys, votes_by_key),
        model=estimate_model_metrics(forecast, result, evidence, audit_keys),
        prevalence=estimate_prevalence(forecast, evidence),
    )


def estimate_model_metrics(
    forecast: Forecast | None, result: Round, evidence: Evidence, audit_keys: Collection[str]
) -> ModelMetrics | None:
    """Estimate accuracy, recall and precision on the whole audit sample.

    Labeled audit photos are scored out of fold, and the forecast imputes the unlabeled ones. The
    labeled photos alone are biased toward hard cases. The whole sample is random, regardless of the
    annotation order and of photos that were added later.

    Returns:
        None with fewer than `MIN_LABELS` audit labels, or if a required forecast is missing.
    """
    labels, out_of_fold = evidence.labels, result.out_of_fold
    labeled_keys = [key for key in audit_keys if key in labels and key in out_of_fold]
    pending_count = len(set(audit_keys).intersection(evidence.photos).difference(labels))
    if not result.model or len(labeled_keys) < MIN_LABELS or (pending_count and not forecast):
        return None
    audit_labels = np.array([labels[key] for key in labeled_keys])
    probabilities = np.array([out_of_fold[key] for key in labeled_keys])
    predicted_labels = result.model.calibration.predict_labels(probabilities)
    observed_counts = np.bincount(2 * audit_labels + predicted_labels, minlength=4)

    def estimate_ratio(
        numerator_mask: tuple[int, ...], denominator_mask: tuple[int, ...]
    ) -> ProportionEstimate | None:
        sample_size = int(observed_counts @ denominator_mask)
        if sample_size < _MIN_METRIC_SAMPLE_SIZE:
            return None
        value, effective_size = float(observed_counts @ numerator_mask / sample_size), sample_size
        if forecast and pending_count:
            marked_probabilities = forecast.marked_probabilities
            expected_rates = [
                (class_probabilities * prediction_mask).mean(1)
                for class_probabilities in (1 - marked_probabilities, marked_probabilities)
                for prediction_mask in (~forecast.predicted_labels, forecast.predicted_labels)
            ]
            counts = observed_counts + pending_count * np.stack(expected_rates, 1)
            denominators = counts @ denominator_mask
            ratio = forecast.compute_posterior_moments(counts @ numerator_mask / denominators)
            value = ratio.mean
            # The effective size is that of a simple random sample with the same variance.
            bernoulli_variance = max(value * (1 - value), 1e-9)
            expected_size = forecast.compute_posterior_moments(denominators).mean
            total_variance = bernoulli_variance / expected_size + ratio.variance
            effective_size = max(round(bernoulli_variance / total_variance), 1)
        low, high = compute_wilson_interval(round(value * effective_size), effective_size)
        return ProportionEstimate(value, low, high, sample_size)

    accuracy = estimate_ratio(*_ACCURACY_MASKS)
    if not accuracy:
        return None
    return ModelMetrics(accuracy, estimate_ratio(*_RECALL_MASKS), estimate_ratio(*_PRECISION_MASKS))


def estimate_prevalence(forecast: Forecast | None, evidence: Evidence) -> PrevalenceEstimate | None:
    """Estimate the marked fraction from the labels and the forecast's probabilities.

    Each patient has a total weight of 1, divided equally among their photos.

    Returns:
        None if there are no photos, or if some are unlabeled and `forecast` is None.
    """
    labels, unlabeled_keys, patients = evidence.labels, evidence.unlabeled, evidence.patients
    photo_counts = Counter(patients[key] for key in (*labels, *unlabeled_keys) if key in patients)
    subject_count = len(labels) + len(unlabeled_keys) - photo_counts.total() + len(photo_counts)
    if not subject_count or (unlabeled_keys and not forecast):
        return None

    def compute_weight(key: str) -> float:
        return 1 / photo_counts[patients[key]] if key in patients else 1

    marked_total = MeanVariance(sum(compute_weight(key) for key in sorted(labels) if labels[key]))
    if forecast:
        photo_weights = np.array([compute_weight(key) for key in forecast.keys])
        marked_total += forecast.compute_tail_sums(forecast.marked_probabilities, photo_weights)[0]
    value = min(marked_total.mean / subject_count, 1)
    variance = marked_total.variance / subject_count**2
    table_margin = float(norm.interval(CONFIDENCE_LEVEL)[1]) * variance**0.5
    # The model's error and the sampling error are independent, so their margins add in quadrature.
    sampling_interval = compute_wilson_interval(round(value * subject_count), subject_count)
    population_margins = np.hypot(np.subtract(sampling_interval, value), table_margin)

    def build_estimate(lower_margin: float, upper_margin: float) -> ProportionEstimate:
        low, high = max(value - lower_margin, 0), min(value + upper_margin, 1)
        return ProportionEstimate(value, low, high, subject_count)

    return PrevalenceEstimate(
        in_table=build_estimate(table_margin, table_margin),
        in_population=build_estimate(*population_margins.tolist()),
        by_patient=bool(photo_counts),
    )


def find_suspected_label_errors(
    result: Round, labels: Mapping[str, bool], confirmed_keys: Collection[str] = ()
) -> dict[str, str]:
    """Find the labels that the out-of-fold probabilities clearly contradict.

    The notes state no probability. It measures how rare such a label is, but not whether the
    annotator or the model is wrong, and with careful annotators it is nearly always the model.

    Args:
        result: The round that was trained on `labels`.
        labels: The labels by key, where True is marked.
        confirmed_keys: Photos to skip, because a person has confirmed their label.

    Returns:
        A note for the user by key, largest residual first. Empty unless the model is trusted.
    """
    if not (result.model and result.model.trusted):
        return {}
    keys = (labels.keys() & result.out_of_fold.keys()).difference(confirmed_keys)
    residuals = sorted((abs(labels[key] - result.out_of_fold[key]), key) for key in keys)
    return {
        key: msg("Answered marked; the model says unmarked.")
        if labels[key]
        else msg("Answered unmarked; the model says marked.")
        for residual, key in reversed(residuals)
        if residual >= _MIN_SUSPECT_RESIDUAL
    }
