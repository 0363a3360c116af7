"""Simulates projects up to the stopping rule: `python -m benchmarks.finishing [CASE[=RUNS]...]`."""

import sys
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from benchmarks.data import Labels, Metrics, get_feature_store, load_dataset, record_results
from wsmial_core.evaluation.assessment import assess
from wsmial_core.evaluation.metrics import (
    ProportionEstimate,
    compute_calibration_error,
    compute_wilson_interval,
)
from wsmial_core.evaluation.simulation import (
    DEFAULT_BATCH_SIZE,
    SimulationStep,
    count_wrong_rows,
    simulate_project,
    summarize_step,
)
from wsmial_core.features.store import FeatureStore
from wsmial_core.query.audit import draw_audit_sample, select_scheduled_audits
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS

DEFAULT_RUN_COUNT = 20
COMPARISON_FRACTION = 0.45
"""Queue order and random order are compared when this fraction of the photos is labeled."""
SETTINGS = PRESETS["default"]
STEADINESS_BATCH_SIZE, STEADINESS_MIN_LABELS = 10, 150


@dataclass(frozen=True)
class Case:
    """The conditions of a simulated project. A value of None keeps that of the data set."""

    dataset_name: str
    """A name, or several names joined by "+" to pool those data sets."""
    photo_count: int | None = None
    prevalence: float | None = None
    annotator_error_rate: float = 0.0
    batch_size: int = DEFAULT_BATCH_SIZE

    def sample_true_labels(self, labels: Labels, rng: np.random.Generator) -> Labels:
        """Sample a subset of `labels` with this case's size and prevalence."""
        keys = rng.permutation(sorted(labels)).tolist()[: self.photo_count]
        if self.prevalence:
            unmarked_keys = [key for key in keys if not labels[key]]
            marked_count = round(len(unmarked_keys) * self.prevalence / (1 - self.prevalence))
            keys = unmarked_keys + [key for key in keys if labels[key]][:marked_count]
        return {key: labels[key] for key in keys}

    def simulate_annotator(self, true_labels: Labels, rng: np.random.Generator) -> Labels:
        """Flip each label with probability `annotator_error_rate`."""
        return {
            key: label != (rng.random() < self.annotator_error_rate)
            for key, label in true_labels.items()
        }


CASES = {
    f"{dataset_name}{suffix}": case
    for dataset_name in ("stream", "tongues")
    for suffix, case in {
        "": Case(dataset_name),
        "-rare": Case(dataset_name, prevalence=0.05),
        "-small": Case(dataset_name, photo_count=200),
        "-erring": Case(dataset_name, annotator_error_rate=0.08),
        "-steady": Case(dataset_name, batch_size=STEADINESS_BATCH_SIZE),
    }.items()
} | {"cutouts": Case("cutouts"), "pooled": Case("tongues+stream")}


def measure_project(store: FeatureStore, labels: Labels, case: Case, seed: int) -> Metrics:
    """Simulate one project. A row is wrong if it differs from the simulated annotator's label."""
    rng = np.random.default_rng(seed)
    true_labels = case.sample_true_labels(labels, rng)
    annotator_labels = case.simulate_annotator(true_labels, rng)
    comparison_count = round(COMPARISON_FRACTION * len(true_labels))
    metrics: Metrics = {}
    steps_until_stop, has_stopped = [], False
    for step in simulate_project(
        store,
        annotator_labels,
        SETTINGS,
        seed,
        batch_size=case.batch_size,
        required_label_counts=[comparison_count],
    ):
        if not has_stopped:
            steps_until_stop.append(step)
            if has_stopped := step.assessment.finish.can_stop:
                metrics |= measure_final_step(store, step, annotator_labels)
        if len(step.evidence.labels) == comparison_count:
            metrics["wrong_part_way"] = count_wrong_rows(
                store, step.round, step.evidence, annotator_labels
            )
        if has_stopped and "wrong_part_way" in metrics:
            break

    keys = list(annotator_labels)
    random_keys = rng.permutation(keys)[:comparison_count].tolist()
    evidence = Evidence(keys, {key: annotator_labels[key] for key in random_keys})
    result = run_round(store, evidence, SETTINGS, seed=seed)
    metrics["wrong_part_way_at_random"] = count_wrong_rows(
        store, result, evidence, annotator_labels
    )
    metrics |= measure_intermediate_estimates(store, steps_until_stop, annotator_labels)
    if case.batch_size == STEADINESS_BATCH_SIZE:
        metrics["steady_rounds"] = measure_steadiness(steps_until_stop)
    if case.annotator_error_rate:
        second_labels = case.simulate_annotator(true_labels, rng)
        metrics |= measure_second_annotator(
            store, steps_until_stop, true_labels, second_labels, seed
        )
    return metrics


def measure_final_step(store: FeatureStore, step: SimulationStep, true_labels: Labels) -> Metrics:
    """Compare the estimates at the stop with the true values."""
    metrics: Metrics = summarize_step(store, step, true_labels)
    result, assessment, label_count = step.round, step.assessment, metrics["answers"]
    prevalence, true_prevalence = assessment.prevalence, float(np.mean(list(true_labels.values())))
    assert prevalence
    low, high = compute_wilson_interval(round(true_prevalence * label_count), label_count)
    metrics |= {
        "within_target": metrics["wrong_rows"] <= assessment.finish.target,
        "range_holds": metrics["low"] <= metrics["wrong_rows"] <= metrics["high"],
        "prevalence_holds": is_in_interval(true_prevalence, prevalence.in_table),
        "prevalence_width": prevalence.in_table.high - prevalence.in_table.low,
        "population_width": prevalence.in_population.high - prevalence.in_population.low,
        "width_from_random_answers": high - low,
    }
    if result.probabilities:
        metrics["calibration_error"] = compute_calibration_error(
            labels=np.array([true_labels[key] for key in result.probabilities]),
            probabilities=np.array(list(result.probabilities.values())),
        )
    if result.model and assessment.model:
        accuracy = assessment.model.accuracy
        is_correct = [
            result.model.calibration.predict_labels(probability) == true_labels[key]
            for key, probability in (result.out_of_fold | result.probabilities).items()
        ]
        metrics["accuracy_holds"] = is_in_interval(float(np.mean(is_correct)), accuracy)
        metrics["accuracy_width"] = accuracy.high - accuracy.low
    return metrics


def measure_intermediate_estimates(
    store: FeatureStore, steps: list[SimulationStep], true_labels: Labels
) -> Metrics:
    """Measure the interval's coverage over all steps, and the estimate of labels needed halfway."""
    steps = [step for step in steps if step.assessment.finish.wrong_rows]
    summaries = [summarize_step(store, step, true_labels) for step in steps]
    is_covered = [
        summary["low"] <= summary["wrong_rows"] <= summary["high"] for summary in summaries
    ]
    metrics: Metrics = {"rounds_in_range": np.mean(is_covered)}
    final_count = len(steps[-1].evidence.labels)
    halfway_step = min(steps, key=lambda step: abs(len(step.evidence.labels) - final_count / 2))
    estimated_count = halfway_step.assessment.finish.answers_needed
    actual_count = final_count - len(halfway_step.evidence.labels)
    if estimated_count and actual_count:
        metrics["needed_over_true"] = estimated_count / actual_count
    return metrics


def measure_steadiness(steps: list[SimulationStep]) -> float:
    """Measure the fraction of rounds whose estimate moves by less than a quarter."""
    estimates = [
        wrong_rows.value
        for step in steps
        if len(step.evidence.labels) >= STEADINESS_MIN_LABELS
        and (wrong_rows := step.assessment.finish.wrong_rows)
    ]
    return float(np.mean([abs(new - old) < old / 4 for old, new in pairwise(estimates)]))


def measure_second_annotator(
    store: FeatureStore,
    steps: list[SimulationStep],
    true_labels: Labels,
    second_labels: Labels,
    seed: int,
) -> Metrics:
    """Reassess the same steps with a second annotator's votes on the scheduled audit photos."""
    audit_sample = draw_audit_sample(true_labels, str(seed))
    stopping_results = []
    for step in steps:
        labels = step.evidence.labels
        votes_by_key = {
            key: (labels[key], second_labels[key])
            for key in select_scheduled_audits(audit_sample)
            if key in labels
        }
        assessment = assess(
            step.round, step.evidence, audit_keys=audit_sample, votes_by_key=votes_by_key
        )
        stopping_results.append(assessment.finish)
    final_step, final_result = steps[-1], stopping_results[-1]
    wrong_count = count_wrong_rows(store, final_step.round, final_step.evidence, true_labels)
    wrong_count += sum(
        true_labels[key] != label for key, label in final_step.evidence.labels.items()
    )
    estimate = final_result.wrong_rows
    assert estimate
    return {
        "wrong_with_doctors": wrong_count,
        "read_twice_range_holds": estimate.low <= wrong_count <= estimate.high,
        "read_twice_says_stop": any(result.can_stop for result in stopping_results),
        "read_twice_says_out_of_reach": final_result.verdict == "out of reach",
    }


def is_in_interval(value: float, estimate: ProportionEstimate) -> bool:
    """Check whether the estimate's interval covers `value`, up to rounding error."""
    return estimate.low - 1e-9 <= value <= estimate.high + 1e-9


def summarize_runs(runs: list[Metrics]) -> Metrics:
    """Summarize Boolean metrics as [true count, run count], others as [min, median, mean, max]."""
    summary: Metrics = {"runs": len(runs)}
    for name in dict.fromkeys(name for run in runs for name in run):
        values = np.array([run[name] for run in runs if name in run])
        if values.dtype == bool:
            summary[name] = [int(values.sum()), len(values)]
        else:
            statistics = np.min(values), np.median(values), np.mean(values), np.max(values)
            summary[name] = [float(statistic) for statistic in statistics]
    return summary


def run_case(name: str, run_count: int) -> None:
    """Simulate `run_count` projects of a case, and record the summary after each one."""
    case, runs = CASES[name], []
    labels: Labels = {}
    for dataset_name in case.dataset_name.split("+"):
        labels |= load_dataset(dataset_name).select_labels_with_tongue()
    for seed in range(run_count):
        runs.append(measure_project(get_feature_store(), labels, case, seed))
        record_results("finishing", {name: summarize_runs(runs)})


if __name__ == "__main__":
    for argument in sys.argv[1:] or CASES:
        case_name, _, run_count_text = argument.partition("=")
        run_case(case_name, int(run_count_text or DEFAULT_RUN_COUNT))
