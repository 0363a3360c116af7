from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.synthetic_scores import (
    MODEL,
    assess_logits,
    make_photo_keys,
    make_project,
    make_worked_example,
)
from wsmial_core.evaluation.assessment import (
    assess,
    estimate_prevalence,
    find_suspected_label_errors,
)
from wsmial_core.evaluation.stopping import CountEstimate
from wsmial_core.query.strategies import Shortlist
from wsmial_core.round import Evidence, Round, run_round
from wsmial_core.settings import PRESETS

SETTINGS = PRESETS["default"]


@pytest.mark.parametrize("true_slope", [1.0, 1.6])
def test_assess__intervals_cover_true_values_for_miscalibrated_model(true_slope):
    coverage = []
    for seed in range(60):
        project = make_project(seed, true_slope=true_slope)
        assessment = assess_logits(project.logits, project.labels, audit_keys=project.audit_keys)
        pairs = [
            (assessment.finish.wrong_rows, project.count_errors(project.labels)),
            (assessment.prevalence.in_table, np.mean(list(project.true_labels.values()))),
            (assessment.model.accuracy, 1 - project.count_errors(labeled_keys=()) / 1000),
        ]
        coverage.append([estimate.low <= value <= estimate.high for estimate, value in pairs])
    assert np.mean(coverage, axis=0).min() >= 0.85


def test_assess__new_photos_reopen_finished_table_and_keep_audit_labels():
    project = make_project(seed=1)
    new_logits = dict(zip(make_photo_keys(1000, start=1000), project.logits.values(), strict=True))
    audit_keys = [*project.audit_keys, *make_photo_keys(150, start=1000)]

    before = assess_logits(project.logits, project.labels, audit_keys=project.audit_keys)
    after = assess_logits(project.logits | new_logits, project.labels, audit_keys=audit_keys)

    assert (before.finish.can_stop, after.finish.can_stop) == (True, False)
    assert after.model.accuracy.count == before.model.accuracy.count
    assert before.model.accuracy.low < after.model.accuracy.value < before.model.accuracy.high


def test_assess__gives_no_estimates_for_few_labels():
    project = make_project(seed=0, label_count=25)
    assessment = assess_logits(project.logits, project.labels, audit_keys=project.audit_keys)
    assert (assessment.finish.verdict, assessment.finish.wrong_rows) == ("too early", None)
    assert (assessment.model, assessment.prevalence) == (None, None)


def test_assess__fully_labeled_table_is_finished_without_model():
    labels = make_project(seed=0, label_count=25).labels
    finish = assess(Round(None, []), Evidence(list(labels), labels)).finish
    assert (finish.can_stop, finish.wrong_rows) == (True, CountEstimate(0, 0, 0))


def test_assess__empty_table_is_not_finished():
    assert not assess(Round(None, []), Evidence([], {})).finish.can_stop


@pytest.mark.slow
def test_assess__ignores_uncertain_part_of_shortlist(synthetic_dataset, trained_model):
    evidence = trained_model.evidence
    sample, other_keys = evidence.unlabeled[:20], evidence.unlabeled[20:]
    sample_round, extended_round = (
        run_round(synthetic_dataset.store, evidence, SETTINGS, count=40, shortlist=shortlist)
        for shortlist in (Shortlist(sample), Shortlist(sample, uncertain=other_keys))
    )
    assert (len(sample_round.ranking), len(extended_round.ranking)) == (20, 40)
    assert sample_round.model.calibration == extended_round.model.calibration
    assert assess(sample_round, evidence) == assess(extended_round, evidence)
    assert assess(sample_round, evidence).finish.wrong_rows


def test_assess__ignores_confidence_of_fine_tuned_network(synthetic_dataset, trained_model):
    def compute_overconfident_scores(store, keys):
        scores = trained_model.model.compute_scores(store, keys)
        return replace(scores, member_logits=scores.member_logits * 20)

    evidence = trained_model.evidence
    fine_tuned = SimpleNamespace(
        compute_scores=compute_overconfident_scores,
        training_labels=dict(list(evidence.labels.items())[:60]),
    )
    result = run_round(synthetic_dataset.store, evidence, SETTINGS, count=10, fine_tuned=fine_tuned)
    assert result.probabilities != trained_model.round.probabilities
    assert assess(result, evidence).finish == assess(trained_model.round, evidence).finish
    assert result.ranking == trained_model.round.ranking


@pytest.mark.slow
def test_assess__evaluates_initial_model_only_out_of_sample(synthetic_dataset, trained_model):
    store, items = synthetic_dataset.store, list(synthetic_dataset.labels.items())

    def assess_initial_model(labels):
        evidence = Evidence(list(synthetic_dataset.labels), labels)
        result = run_round(store, evidence, SETTINGS, count=5, initial_model=trained_model.model)
        assert result.model is trained_model.model
        return assess(result, evidence)

    training_labels, new_labels = dict(items[:40]), dict(items[80:])
    assert assess_initial_model(training_labels).finish.verdict == "too early"
    assert assess_initial_model(new_labels).finish.wrong_rows


def test_estimate_model_metrics__matches_worked_example_for_fully_labeled_audit():
    keys = make_photo_keys(40)
    rows = [(True, 2)] * 16 + [(True, -2)] * 4 + [(False, 2)] + [(False, -2)] * 19
    labels, logits = (dict(zip(keys, column, strict=True)) for column in zip(*rows, strict=True))

    metrics = assess_logits(logits, labels, audit_keys=keys).model

    assert metrics.accuracy.value == 0.875
    assert metrics.recall.value == 0.8
    assert metrics.precision.value == 16 / 17
    assert (metrics.recall.low, metrics.recall.high) == pytest.approx((0.584, 0.919), abs=1e-3)


def test_estimate_prevalence__matches_worked_example():
    prevalence = estimate_prevalence(*make_worked_example())
    # (300 + 20) / 1000, +- 1.96 * sqrt(19) rows. The Wilson interval alone is 29.2% to 35.0%.
    table, population = prevalence.in_table, prevalence.in_population
    assert (table.low, table.value, table.high) == pytest.approx((0.3115, 0.32, 0.3285), abs=1e-4)
    assert (population.low, population.high) == pytest.approx((0.2905, 0.3508), abs=2e-4)


def test_estimate_prevalence__counts_each_patient_once():
    labels = {"a1": True, "a2": True, "a3": True, "b1": False, "c1": True, "c2": False}
    evidence = Evidence(list(labels), labels, patients={key: key[0] for key in labels})
    prevalence = estimate_prevalence(forecast=None, evidence=evidence)
    assert (prevalence.by_patient, prevalence.in_table.count) == (True, 3)
    assert prevalence.in_table.value == pytest.approx(0.5)


def test_find_suspected_label_errors__lists_unconfirmed_contradictions_of_trusted_model():
    labels = {"agreed": True, "close": True, "clear": True, "clearer": False, "confirmed": True}
    out_of_fold = dict(zip(labels, [0.9, 0.4, 0.15, 0.95, 0.01], strict=True))
    result = Round(MODEL, ranking=[], out_of_fold=out_of_fold)

    notes = find_suspected_label_errors(result, labels, confirmed_keys={"confirmed"})

    assert list(notes.items()) == [
        ("clearer", "Answered unmarked; the model says marked."),
        ("clear", "Answered marked; the model says unmarked."),
    ]
    untrusted_result = replace(result, model=replace(MODEL, trusted=False))
    assert not find_suspected_label_errors(untrusted_result, labels)


def test_find_suspected_label_errors__ranks_flipped_labels_first(synthetic_dataset):
    flipped_keys = set(list(synthetic_dataset.labels)[:6])
    labels = {
        key: label != (key in flipped_keys) for key, label in synthetic_dataset.labels.items()
    }
    result = run_round(synthetic_dataset.store, Evidence(list(labels), labels), SETTINGS)
    suspected_keys = list(find_suspected_label_errors(result, labels))
    assert len(flipped_keys.intersection(suspected_keys[:6])) >= 4
