"""Simulates a whole project on known labels, with the backend's queue, audit and stopping rule."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from wsmial_core.evaluation.assessment import Assessment, assess
from wsmial_core.evaluation.stopping import DEFAULT_MAX_WRONG
from wsmial_core.features.store import FeatureStore
from wsmial_core.patients import NO_PATIENTS, PatientMap
from wsmial_core.query.audit import build_queue, draw_audit_sample
from wsmial_core.query.strategies import select_shortlist
from wsmial_core.round import Evidence, Round, run_round
from wsmial_core.settings import Settings

DEFAULT_BATCH_SIZE = 40
_MIN_BATCH_SIZE = 10


@dataclass(frozen=True)
class SimulationStep:
    """One round of a simulated project, with its input and its assessment."""

    evidence: Evidence
    round: Round
    assessment: Assessment


def simulate_project(
    store: FeatureStore,
    true_labels: Mapping[str, bool],
    settings: Settings,
    seed: int,
    *,
    max_wrong: float = DEFAULT_MAX_WRONG,
    batch_size: int = DEFAULT_BATCH_SIZE,
    patients: PatientMap = NO_PATIENTS,
    use_audit: bool = True,
    required_label_counts: Collection[int] = (),
) -> Iterator[SimulationStep]:
    """Yield one step per round, from no labels until every photo is labeled.

    The backend retrains after every annotation. The simulation adds labels in batches, which are
    smaller at the start and near the stopping point, where each label has more effect.

    Args:
        store: Holds the features of every photo in `true_labels`.
        true_labels: The label that the simulated annotator gives each photo, by key.
        settings: The training and query settings.
        seed: Seeds the audit sample and each round.
        max_wrong: The target for wrong rows, in percent of all rows.
        batch_size: The maximum number of labels added per round.
        patients: The patient of each photo, by key.
        use_audit: Whether to draw an audit sample.
        required_label_counts: Label counts at which a step must occur.
    """
    keys = sorted(true_labels)
    audit_sample = draw_audit_sample(keys, str(seed)) if use_audit else []
    result = Round(None, [])
    labels: dict[str, bool] = {}
    while True:
        evidence = Evidence(keys, labels, patients=patients)
        unlabeled_keys = evidence.unlabeled
        result = run_round(
            store,
            evidence,
            settings,
            batch_size,
            shortlist=select_shortlist(unlabeled_keys, labels, result.probabilities),
            previous_model=result.model,
            seed=seed,
        )
        assessment = assess(result, evidence, max_wrong, audit_sample)
        yield SimulationStep(evidence, result, assessment)
        if not unlabeled_keys:
            return
        queue = build_queue(
            result.ranking, audit_sample, available=set(unlabeled_keys), served=labels
        )
        labels_needed = assessment.finish.answers_needed or len(keys)
        adaptive_size = max(min(len(labels), labels_needed // 2), _MIN_BATCH_SIZE)
        limits = [count - len(labels) for count in required_label_counts if count > len(labels)]
        batch_keys = queue[: min(adaptive_size, batch_size, *limits)]
        labels = labels | {key: true_labels[key] for key in batch_keys}


def summarize_step(
    store: FeatureStore, step: SimulationStep, true_labels: Mapping[str, bool]
) -> dict[str, int]:
    """Return a step's estimate of the wrong rows together with their true number.

    Raises:
        ValueError: If the step has too few labels for an estimate.
    """
    finish = step.assessment.finish
    if finish.wrong_rows is None:
        raise ValueError(
            f"The step with {len(step.evidence.labels)} labels has no estimate of wrong rows."
        )
    return {
        "photos": finish.rows,
        "answers": finish.rows - finish.left,
        "wrong_rows": count_wrong_rows(store, step.round, step.evidence, true_labels),
        "estimate": finish.wrong_rows.value,
        "low": finish.wrong_rows.low,
        "high": finish.wrong_rows.high,
    }


def count_wrong_rows(
    store: FeatureStore, result: Round, evidence: Evidence, true_labels: Mapping[str, bool]
) -> int:
    """Count the unlabeled photos whose predicted label differs from `true_labels`.

    If the round has no model, the prediction is the majority class of the labels.
    """
    keys, model = evidence.unlabeled, result.model
    if not model:
        majority_label = 2 * sum(evidence.labels.values()) > len(evidence.labels)
        return sum(true_labels[key] != majority_label for key in keys)
    probabilities = dict(result.probabilities)
    if unscored_keys := [key for key in keys if key not in probabilities]:
        new_probabilities = model.predict_probabilities(store, unscored_keys)
        probabilities.update(zip(unscored_keys, new_probabilities, strict=True))
    return sum(
        bool(model.calibration.predict_labels(probabilities[key])) != true_labels[key]
        for key in keys
    )
