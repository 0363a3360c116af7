from dataclasses import replace
from types import SimpleNamespace

import pytest
from pytest import approx

from ls_backend.annotations.types import DisplayedPrefill
from ls_backend.project.advice import build_stop_advice
from ls_backend.project.statistics import compute_counts, compute_quality
from tests.support.snapshots import make_key, make_snapshot, make_task
from wsmial_core.calibration import Calibration
from wsmial_core.evaluation.assessment import find_suspected_label_errors
from wsmial_core.evaluation.stopping import CountEstimate, StoppingResult
from wsmial_core.round import Round

MODEL = SimpleNamespace(calibration=Calibration(threshold=0.4), trusted=True)
MARKED_PREFILL = DisplayedPrefill(marked=True)


def test_compute_counts__worked_example():
    tasks = [make_task(1, True), make_task(2, False), make_task(3, True)]
    snapshot = make_snapshot(
        [*tasks, *map(make_task, (4, 5, 6))],
        failed=[4],
        no_tongue=[5],
        unread=[6],
        displayed_prefills={10: MARKED_PREFILL, 20: MARKED_PREFILL, 30: DisplayedPrefill()},
    )
    counts = compute_counts(snapshot, annotator_names={30: "Li"})
    assert (counts["tasks"], counts["photos_read"]) == (6, 4)
    assert counts["labels"] == {"marked": 2, "unmarked": 1}
    assert [(count.name, count.answers, count.marked) for count in counts["doctors"]] == [
        ("user 10", 1, 1),
        ("user 20", 1, 0),
        ("Li", 1, 1),
    ]
    assert (counts["prefilled"], counts["accepted"]) == (2, 1)
    assert [note.task for note in counts["unreadable"]] == [4]
    assert [note.task for note in counts["no_tongue"]] == [5]


def test_compute_quality__worked_example():
    """Of 50 audit photos, 20 are marked. The model has 4 false negatives and 3 false positives."""
    tasks = [make_task(number, number < 20) for number in range(52)]
    probabilities = {make_key(number): 0.9 if 4 <= number < 23 else 0.3 for number in range(52)}
    snapshot = make_snapshot(
        tasks, audit_sample=range(51), displayed_prefills={500: MARKED_PREFILL}
    )
    result = Round(MODEL, ranking=[], out_of_fold=probabilities)
    suspected_errors = find_suspected_label_errors(
        result, snapshot.evidence.labels, snapshot.confirmed_keys
    )
    quality = compute_quality(snapshot, result, [{"labels": 2}, {"labels": 99}], suspected_errors)

    metrics = quality["estimate"]
    assert {name: (metric["value"], metric["count"]) for name, metric in metrics.items()} == {
        "accuracy": (0.86, 50),
        "recall": (0.8, 20),
        "precision": (16 / 19, 19),
    }
    accuracy, prevalence = metrics["accuracy"], quality["prevalence"]["in_population"]
    assert (accuracy["low"], accuracy["high"]) == approx((0.738, 0.930), abs=1e-3)
    assert (prevalence["value"], prevalence["low"]) == approx((20 / 52, 0.265), abs=1e-3)
    assert [point["labels"] for point in quality["curve"]] == [2, 52]
    expected_review = sorted([20, 21, 22], key=make_key, reverse=True)
    assert [note.task for note in quality["second_look"]] == expected_review
    assert quality["can_stop"]
    assert quality["advice"].startswith("Every photo has an answer")


def test_compute_quality__photos_without_a_tongue_need_an_answer_or_a_skip_and_then_count():
    def compute_with(*no_tongue_tasks):
        tasks = [make_task(number, number < 2) for number in range(8)]
        snapshot = make_snapshot(
            [*tasks, *no_tongue_tasks], no_tongue=range(8, 12), keys={11: make_key(10)}
        )
        assert len(snapshot.evidence.photos) == 8, "the model must not train on them"
        quality = compute_quality(snapshot, Round(None, []), curve=[], suspected_errors={})
        return quality | compute_counts(snapshot, annotator_names={})

    pending = compute_with(make_task(8, True), *map(make_task, (9, 10, 11)))
    assert (pending["can_stop"], pending["finish"]["answers_needed"]) == (False, 2)
    assert pending["advice"].endswith("no tongue was found. Such photos left: 2.")
    assert [(note.task, "must answer" in note.note) for note in pending["no_tongue"]] == [
        (9, True),
        (10, True),
        (8, False),
        (11, False),
    ]

    finished = compute_with(
        make_task(8, True), make_task(9, skipped=True), make_task(10), make_task(11, True)
    )
    assert (finished["can_stop"], finished["finish"]["rows"]) == (True, 10)
    assert finished["prevalence"]["in_table"]["value"] == approx(4 / 10)


def test_compute_quality__curve_survives_steady_labeling_and_a_lost_cache():
    def extend_curve(curve, label_count, **snapshot_fields):
        numbers = range(label_count)
        tasks = [make_task(number, number % 2 == 0) for number in numbers]
        probabilities = {make_key(number): 0.9 - 0.8 * (number % 2) for number in numbers}
        snapshot = make_snapshot(tasks, audit_sample=numbers, **snapshot_fields)
        result = Round(MODEL, ranking=[], out_of_fold=probabilities)
        return compute_quality(snapshot, result, curve, suspected_errors={})["curve"]

    curve = []
    for label_count in range(28, 64):
        curve = extend_curve(curve, label_count)
    assert [point["labels"] for point in curve] == [30, 40, 50, 60, 63]
    assert extend_curve(curve, 63, unread=range(5, 63)) == curve


@pytest.mark.parametrize(
    ("changes", "unread", "expected_stop", "expected_text"),
    [
        (
            {},
            [],
            False,
            "about 80 more answers. About 41 of 1000 rows are wrong (probably 30 to 55)",
        ),
        ({"verdict": "finished"}, [], True, "You can stop."),
        ({"verdict": "finished"}, [1], False, "still being read"),
        ({"verdict": "out of reach"}, [], False, "cannot be met"),
        ({"verdict": "too early", "wrong_rows": None}, [], False, "estimated once"),
    ],
)
def test_build_stop_advice__claims_only_what_is_known(
    changes, unread, expected_stop, expected_text
):
    result = StoppingResult("keep going", 1000, 600, 30, CountEstimate(41, 30, 55), None, 80)
    snapshot = make_snapshot([make_task(1), make_task(2, True, False)], unread=unread)
    can_stop, advice = build_stop_advice(snapshot, replace(result, **changes))
    assert can_stop == expected_stop
    assert expected_text in advice
    assert ("unreadable answer: 1." in advice) == expected_stop
