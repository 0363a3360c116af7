from dataclasses import replace

import pytest

from ls_backend.project.options import ProjectOptions
from ls_backend.studio.records import StoredPrediction
from ls_backend.worker.queue import (
    order_background_updates,
    score_queue_head,
    score_unranked_task,
    select_due_no_tongue_tasks,
    select_tasks_to_reopen,
)
from tests.support.snapshots import make_key, make_keys, make_snapshot, make_task


def test_score_queue_head__follows_ranking_and_skips_annotated_tasks():
    annotated_tasks = [make_task(1, True), make_task(2, True, finished=False)]
    snapshot = make_snapshot([*annotated_tasks, *map(make_task, range(3, 9))])
    actual = score_queue_head(snapshot, ranking=make_keys(7, 2, 3, 5, 4), scores={}, length=3)
    assert actual == {7: 0.01, 3: 0.02, 5: 0.03}


@pytest.mark.parametrize("length", [1, 49, 50, 499, 500, 2000])
def test_score_queue_head__scores_are_distinct_and_below_one_half(length):
    snapshot = make_snapshot([*map(make_task, range(2001))])
    scores = list(score_queue_head(snapshot, ranking=[], scores={}, length=length).values())
    assert len(set(scores)) == length
    assert scores == sorted(scores)
    assert scores[-1] < 0.5


def test_scores__uninformative_tasks_come_last_inside_and_outside_the_head():
    tasks = [*map(make_task, range(1, 5)), make_task(5, skipped=True), make_task(6), make_task(7)]
    snapshot = make_snapshot(tasks, failed=[1], no_tongue=[2], keys={7: make_key(6)}, unread=[4])
    head = score_queue_head(snapshot, ranking=make_keys(5, 6), scores={}, length=10)
    assert list(head) == [6, 3, 5, 4, 2, 7, 1]
    scores = {
        task.id: score_unranked_task(snapshot, task, probability=0.001, is_prefilling=True)
        for task in tasks
    }
    assert sorted(scores, key=scores.get)[3:] == [4, 2, 7, 1]
    assert scores[3] == 0.99
    assert max(scores.values()) < 1


@pytest.mark.parametrize(
    ("audit_sample", "expected"), [([], [1, 2]), ([2], [2, 1]), ([2, 1], [1, 2])]
)
def test_score_queue_head__prefers_the_audited_duplicate_then_the_older(audit_sample, expected):
    tasks = [make_task(1), make_task(2)]
    snapshot = make_snapshot(tasks, audit_sample=audit_sample, keys={2: make_key(1)})
    assert list(score_queue_head(snapshot, ranking=make_keys(1), scores={}, length=10)) == expected


def test_score_unranked_task__audit_tasks_and_their_duplicates_hide_the_confidence():
    tasks = [*map(make_task, range(1, 6))]
    snapshot = make_snapshot(tasks, audit_sample=[4, 2], keys={1: make_key(4)})
    assert snapshot.no_prefill_task_ids == {1, 2, 4}
    for task in tasks:
        scores = {
            score_unranked_task(snapshot, task, probability, is_prefilling=True)
            for probability in (0.1, 0.4)
        }
        if task.id in snapshot.no_prefill_task_ids:
            assert len(scores) == 1
        else:
            assert scores == {0.9, 0.6}


def test_score_queue_head__an_audit_task_left_open_does_not_block_the_audit():
    annotated_ids, audit_sample, open_task_id = [], [100, 101, 102, 103], 100
    for _ in range(22):
        tasks = [
            make_task(number, True) if number in annotated_ids else make_task(number)
            for number in (*range(1, 40), *audit_sample)
        ]
        snapshot = make_snapshot(tasks, audit_sample=audit_sample)
        head = score_queue_head(snapshot, ranking=make_keys(*range(1, 40)), scores={}, length=10)
        annotated_ids.append(next(task_id for task_id in head if task_id != open_task_id))
    assert 101 in annotated_ids


@pytest.mark.parametrize(
    ("answers_needed", "expected"),
    [(None, []), (603, []), (93, []), (33, [51]), (13, [51, 52]), (4, [51, 52]), (3, [51, 52, 53])],
)
def test_select_due_no_tongue_tasks__follows_the_progress_of_the_other_photos(
    answers_needed, expected
):
    """There are 30 labels. Of 4 photos without a tongue, one is answered and 3 are pending."""
    tasks = [*(make_task(number, True) for number in range(30)), *map(make_task, range(30, 50))]
    tasks += [make_task(50, False), *map(make_task, range(51, 55))]
    snapshot = make_snapshot(tasks, no_tongue=range(50, 55), keys={54: make_key(53)})
    due_ids = select_due_no_tongue_tasks(snapshot, answers_needed)
    assert due_ids == expected
    head = score_queue_head(snapshot, make_keys(40), scores={}, length=5, due_ids=due_ids)
    assert list(head)[: len(expected) + 1] == [*expected, 40]


def test_order_background_updates__former_head_then_empty_and_uncertain_but_no_other_finished():
    tasks = [make_task(1, True), *map(make_task, range(2, 7)), make_task(7, True)]
    scores = {1: 0.5, 2: 0.9, 3: 0.6, 4: 0.95, 5: 0.5, 6: 0.01, 7: 0.02}
    predictions = {
        task_id: StoredPrediction(
            id=task_id, task=task_id, model_version="", score=score, result=["x"] * (task_id != 4)
        )
        for task_id, score in scores.items()
    }
    snapshot = make_snapshot(tasks, unread=[5])
    assert order_background_updates(snapshot, predictions, updated_ids=[6]) == [7, 4, 3, 2]


def test_select_tasks_to_reopen__audit_tasks_ties_and_suspected_errors_only_if_enabled():
    tasks = [make_task(number, number % 2 == 0) for number in range(200)]
    tasks[3] = replace(tasks[3], overlap=2, is_finished=False)
    tasks += [make_task(200, True, False), make_task(201, True, False, True)]
    tasks += [make_task(202, True, True)]
    snapshot, suspected_keys = make_snapshot(tasks, audit_sample=[2, 3, 202]), make_keys(5, 202)
    assert select_tasks_to_reopen(snapshot, suspected_keys) == {}

    snapshot = replace(snapshot, options=ProjectOptions(second_reading=True))
    assert select_tasks_to_reopen(snapshot, suspected_keys) == {2: 2, 5: 2, 200: 3}
    assert snapshot.pending_second_annotation == {3}
