"""The estimate of wrong rows in the exported table, and the stopping rule that uses it."""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy import stats
from scipy.special import expit, logit

from wsmial_core.evaluation.forecast import Forecast, MeanVariance
from wsmial_core.evaluation.metrics import compute_wilson_interval
from wsmial_core.round import Evidence

DEFAULT_MAX_WRONG = 3.0
"""The default limit on wrong rows, in percent of all rows."""
INTERVAL_LEVEL = 0.9
MIN_DOUBLE_ANNOTATED = 20
"""Annotator error is estimated once this many audit photos have two or more votes."""

VotesByKey = Mapping[str, Sequence[bool]]
"""Each photo's votes, oldest first, where True is marked."""
StoppingVerdict = Literal["too early", "keep going", "finished", "out of reach"]


@dataclass(frozen=True)
class CountEstimate:
    """An expected count, with its 90% interval from `low` to `high`."""

    value: int
    low: int
    high: int


@dataclass(frozen=True)
class StoppingResult:
    """The outcome of the stopping rule.

    Attributes:
        verdict: Whether annotation can stop.
        rows: The number of labeled and unlabeled photos.
        left: The number of unlabeled photos, whose rows the model labels.
        target: The maximum number of wrong rows in a finished table.
        wrong_rows: None while the verdict is "too early".
        wrong_answers: The part of `wrong_rows` that is due to annotator error. None until
            `MIN_DOUBLE_ANNOTATED` audit photos have two votes.
        answers_needed: The estimated number of further labels until `target` is met. None if there
            is no estimate, or if labeling every photo would not meet it.
    """

    verdict: StoppingVerdict
    rows: int
    left: int
    target: int
    wrong_rows: CountEstimate | None = None
    wrong_answers: CountEstimate | None = None
    answers_needed: int | None = None

    @property
    def can_stop(self) -> bool:
        """Whether the table is finished."""
        return self.verdict == "finished"


def evaluate_stopping_rule(
    forecast: Forecast | None,
    evidence: Evidence,
    max_wrong: float = DEFAULT_MAX_WRONG,
    audit_keys: Collection[str] = (),
    votes_by_key: VotesByKey | None = None,
) -> StoppingResult:
    """Estimate the wrong rows, and stop when the interval's upper bound is within the target.

    Args:
        forecast: The forecast for the unlabeled pool of `evidence`, if there is one.
        evidence: All photos and labels.
        max_wrong: The target, in percent of all rows.
        audit_keys: The photos of the audit sample.
        votes_by_key: The votes of the photos that have several.
    """
    labeled_count, unlabeled_count = len(evidence.labels), len(evidence.unlabeled)
    row_count = labeled_count + unlabeled_count
    target = math.floor(round(row_count * max_wrong / 100, 6))
    if not row_count or (unlabeled_count and not forecast):
        return StoppingResult("too early", row_count, unlabeled_count, target)

    # Step i stands for labeling the i riskiest photos of the sample; the last leaves none.
    tail_sums = forecast.compute_tail_sums(forecast.error_probabilities) if forecast else []
    model_errors_by_step = [*tail_sums, MeanVariance()]
    step_count = len(model_errors_by_step)
    new_label_counts = np.linspace(0, unlabeled_count, step_count).round().astype(int).tolist()
    agreement = _AnnotatorAgreement.from_votes(votes_by_key or {}, audit_keys, evidence.labels)

    def estimate_wrong_rows(step: int) -> CountEstimate:
        errors, new_label_count = model_errors_by_step[step], new_label_counts[step]
        # More labels shrink the calibration's variance, but not the Poisson variance of the errors.
        variance_ratio = labeled_count / (labeled_count + new_label_count)
        excess_variance = max(errors.variance - errors.mean, 0)
        errors = MeanVariance(errors.mean, errors.variance - (1 - variance_ratio) * excess_variance)
        if agreement:
            label_errors = agreement.estimate_wrong_labels(new_label_count)
            return _estimate_count(errors + label_errors, max_count=row_count)
        return _estimate_count(errors, max_count=unlabeled_count - new_label_count)

    def is_within_target(step: int) -> bool:
        return estimate_wrong_rows(step).high <= target

    final_step = 0
    if not is_within_target(0):
        final_step = bisect_left(range(step_count), True, lo=1, key=is_within_target)
    labels_needed = new_label_counts[final_step] if final_step < step_count else None
    verdict: StoppingVerdict = "finished" if labels_needed == 0 else "keep going"
    wrong_labels = None
    if agreement:
        wrong_labels = _estimate_count(agreement.estimate_wrong_labels(0), max_count=labeled_count)
        is_pool_exhausted = labels_needed is None and not unlabeled_count
        if agreement.compute_min_wrong_labels(unlabeled_count) > target or is_pool_exhausted:
            verdict, labels_needed = "out of reach", None
    return StoppingResult(
        verdict=verdict,
        rows=row_count,
        left=unlabeled_count,
        target=target,
        wrong_rows=estimate_wrong_rows(0),
        wrong_answers=wrong_labels,
        answers_needed=labels_needed,
    )


@dataclass(frozen=True)
class _AnnotatorAgreement:
    """Agreement between the first two votes on audit photos.

    Two annotators with independent errors at rate e disagree at rate 2e(1 - e).

    Attributes:
        pair_count: The number of audit photos with two or more votes.
        disagreement_count: The number of those whose first two votes differ.
        vote_margins: For each labeled photo, the number of votes by which its label leads.
    """

    pair_count: int
    disagreement_count: int
    vote_margins: list[int]

    @classmethod
    def from_votes(
        cls, votes_by_key: VotesByKey, audit_keys: Collection[str], labeled_keys: Collection[str]
    ) -> Self | None:
        """Count the disagreements, or return None for fewer than `MIN_DOUBLE_ANNOTATED` pairs.

        Photos outside the audit get a second vote because their label is suspect, so they would
        inflate the error rate.
        """
        pairs = [votes_by_key[key][:2] for key in audit_keys if len(votes_by_key.get(key, ())) > 1]
        if len(pairs) < MIN_DOUBLE_ANNOTATED:
            return None
        # A photo without an entry has a single vote, whose value does not affect the margin.
        vote_lists = (votes_by_key.get(key) or [True] for key in labeled_keys)
        vote_margins = [abs(2 * sum(votes) - len(votes)) for votes in vote_lists]
        return cls(len(pairs), sum(first != second for first, second in pairs), vote_margins)

    def estimate_wrong_labels(self, new_label_count: int) -> MeanVariance:
        """Estimate the wrong labels after `new_label_count` more photos get one vote each."""
        if not self.disagreement_count:
            return MeanVariance()
        error_rate = _compute_error_rate(self.disagreement_count / self.pair_count)
        error_probabilities = expit(logit(error_rate) * np.array(self.vote_margins))
        mean = float(error_probabilities.sum()) + error_rate * new_label_count
        relative_variance = 1 / self.disagreement_count - 1 / self.pair_count
        return MeanVariance(mean, mean + mean**2 * relative_variance)

    def compute_min_wrong_labels(self, unlabeled_count: int) -> float:
        """Compute the wrong labels of a fully labeled table at the error rate's lower bound."""
        min_disagreement_rate, _ = compute_wilson_interval(self.disagreement_count, self.pair_count)
        min_error_rate = _compute_error_rate(min_disagreement_rate)
        return min_error_rate * (unlabeled_count + self.vote_margins.count(1))


def _compute_error_rate(disagreement_rate: float) -> float:
    """Solve `disagreement_rate` = 2e(1 - e) for the error rate e."""
    return (1 - math.sqrt(max(1 - 2 * disagreement_rate, 0))) / 2


def _estimate_count(moments: MeanVariance, max_count: int) -> CountEstimate:
    """Take the interval from a gamma distribution, which has the skew of rare-event counts."""
    if min(moments.mean, moments.variance) < 1e-9:
        return CountEstimate(*[round(moments.mean)] * 3)
    scale = moments.variance / moments.mean
    low, high = stats.gamma.interval(INTERVAL_LEVEL, moments.mean / scale, scale=scale)
    values = moments.mean, low, max(high, moments.mean)
    return CountEstimate(*(min(round(value), max_count) for value in values))
