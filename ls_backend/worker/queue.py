"""Computes each task's score and prefill, and which tasks to reopen. It makes no request.

Label Studio serves the task with the lowest score first.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ls_backend.annotations.results import build_prediction_result, tag_result
from ls_backend.annotations.types import Task
from ls_backend.project.learner import Learner
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.statistics import assess_table
from ls_backend.studio.records import Json, StoredPrediction
from wsmial_core.query.audit import build_queue

MIN_CONFIDENCE_SCORE = 0.5
"""The queue head scores below this, and every other task scores this or more."""
MAX_CONFIDENCE_SCORE = 0.99
_SECOND_ANNOTATION_SCORE = 0.005
_UNREAD_SCORE, _NO_TONGUE_SCORE, _DUPLICATE_SCORE, _UNREADABLE_SCORE = 0.991, 0.992, 0.993, 0.994
# With fewer labels, the model contradicts too many correct ones.
_MIN_LABELS_TO_REOPEN_SUSPECTED = 100

type PredictionsByTask = Mapping[int, StoredPrediction]


@dataclass(frozen=True)
class PredictionUpdate:
    """What a task's prediction should be."""

    score: float
    result: list[Json] | None
    """The prefill, or None to leave the current one."""


def plan_queue_head(
    snapshot: Snapshot, learner: Learner, predictions: PredictionsByTask, length: int
) -> tuple[list[int], dict[int, PredictionUpdate]]:
    """Plan the updates that must be published before the next task is served.

    Returns:
        The ids of the next `length` tasks, and the updates of the tasks that are in the queue
        head, leave it unfinished, start to wait for another annotator, or have no prediction yet.
    """
    scores = {task_id: prediction.score or 0 for task_id, prediction in predictions.items()}
    due_ids = []
    if snapshot.pending_no_tongue_task_ids and learner.trained_evidence == snapshot.evidence:
        answers_needed = assess_table(snapshot, learner.round).finish.answers_needed
        due_ids = select_due_no_tongue_tasks(snapshot, answers_needed)
    head_scores = score_queue_head(snapshot, learner.round.ranking, scores, length, due_ids)
    pending_ids = snapshot.pending_second_annotation
    low_score_ids = {
        task.id
        for task in snapshot.tasks.values()
        if task.id not in scores
        or (scores[task.id] < MIN_CONFIDENCE_SCORE and not task.is_finished)
    }
    current_ids = {
        task_id for task_id in pending_ids if scores.get(task_id) == _SECOND_ANNOTATION_SCORE
    }
    stale_ids = sorted((low_score_ids | pending_ids) - current_ids)
    task_ids = list(dict.fromkeys([*head_scores, *stale_ids]))
    updates = plan_updates(snapshot, learner, predictions, task_ids)
    for task_id, score in head_scores.items():
        updates[task_id] = PredictionUpdate(score, updates[task_id].result)
    return list(head_scores), updates


def plan_updates(
    snapshot: Snapshot, learner: Learner, predictions: PredictionsByTask, task_ids: Sequence[int]
) -> dict[int, PredictionUpdate]:
    """Plan the prefill of each task, and the score that it has outside the queue head."""
    tasks, updates = [snapshot.tasks[task_id] for task_id in task_ids], {}
    is_prefilling = learner.trusted_model is not None
    for task, prediction in zip(tasks, learner.predict(snapshot, tasks), strict=True):
        key, result = snapshot.photos[task.id].key, []
        if key and prediction.label and task.id not in snapshot.no_prefill_task_ids:
            image_size = learner.store.load(key).size
            result = tag_result(build_prediction_result(prediction, image_size, snapshot.schema))
        score = score_unranked_task(
            snapshot, task, prediction.probability, is_prefilling=is_prefilling
        )
        keeps_prefill = _should_keep_prefill(snapshot, task, predictions.get(task.id))
        updates[task.id] = PredictionUpdate(score, None if keeps_prefill else result)
    return updates


def select_due_no_tongue_tasks(snapshot: Snapshot, answers_needed: int | None) -> list[int]:
    """Select the pending tasks without a detected tongue that should be served next.

    The fraction of them that is due equals the progress of the other photos toward the target. They
    therefore do not delay the first model, and all are due when the other photos meet the target.

    Args:
        answers_needed: The estimate from `assess_table`, which includes the pending tasks.
    """
    pending_ids, label_count = snapshot.pending_no_tongue_task_ids, len(snapshot.evidence.labels)
    if answers_needed is None:
        return []
    remaining_count = answers_needed - len(pending_ids)
    remaining_fraction = remaining_count / max(label_count + remaining_count, 1)
    deferred_count = math.ceil(remaining_fraction * len(snapshot.no_tongue_task_ids))
    return pending_ids[: max(len(pending_ids) - deferred_count, 0)]


def score_queue_head(
    snapshot: Snapshot,
    ranking: Sequence[str],
    scores: Mapping[int, float],
    length: int,
    due_ids: Sequence[int] = (),
) -> dict[int, float]:
    """Score the next tasks: `due_ids`, then the ranking, interleaved with the audit sample.

    An annotated task that needs another annotation is left out, since Label Studio serves those
    first anyway.

    Args:
        ranking: Content keys, the most informative first.
        scores: The current scores by task id, which order the tasks after the ranking ends.
        length: The number of tasks to score.
        due_ids: The result of `select_due_no_tongue_tasks`.

    Returns:
        Ascending scores below `MIN_CONFIDENCE_SCORE`, by task id.
    """
    tasks = snapshot.tasks.values()
    penalties = {
        task.id: (_get_low_priority_score(snapshot, task), task.skip_count > 0)
        for task in tasks
        if not (task.annotations or task.is_finished)
    }
    available_ids = {task_id for task_id, penalty in penalties.items() if not any(penalty)}
    task_ids_by_key = {snapshot.photos[task_id].key: task_id for task_id in available_ids}
    first_annotations = sorted(
        (task.annotations[0].id, task.id)
        for task in tasks
        if task.annotations and task.annotations[0].parent_prediction
    )
    queue = build_queue(
        [task_ids_by_key[key] for key in ranking if key in task_ids_by_key],
        snapshot.audit_sample,
        available=available_ids,
        served=[task_id for _, task_id in first_annotations],
    )
    fallback_order = sorted(
        penalties,
        key=lambda task_id: (penalties[task_id], scores.get(task_id, MIN_CONFIDENCE_SCORE)),
    )
    first_ids = [task_id for task_id in due_ids if task_id in penalties]
    head = list(dict.fromkeys([*first_ids, *queue, *fallback_order]))[:length]
    scale = max(100, 10 ** len(str(2 * length)))
    return {task_id: position / scale for position, task_id in enumerate(head, 1)}


def score_unranked_task(
    snapshot: Snapshot, task: Task, probability: float | None, *, is_prefilling: bool
) -> float:
    """Score a task outside the queue head: by the model's confidence, where that may be shown.

    Args:
        probability: The predicted probability of marked, or None without a prediction.
        is_prefilling: Whether the project has a trusted model.
    """
    if task.id in snapshot.pending_second_annotation:
        return _SECOND_ANNOTATION_SCORE
    low_priority_score = _get_low_priority_score(snapshot, task)
    if low_priority_score and (is_prefilling or low_priority_score != _UNREAD_SCORE):
        return low_priority_score
    if probability is None:
        return MIN_CONFIDENCE_SCORE
    if (position := snapshot.audit_positions.get(task.id)) is not None:
        # This reveals nothing of the model, and still serves audit tasks in their random order.
        score_range = MAX_CONFIDENCE_SCORE - MIN_CONFIDENCE_SCORE
        return round(MIN_CONFIDENCE_SCORE + score_range * position, 3)
    return min(round(max(probability, 1 - probability), 2), MAX_CONFIDENCE_SCORE)


def order_background_updates(
    snapshot: Snapshot, predictions: PredictionsByTask, updated_ids: Collection[int]
) -> list[int]:
    """List the tasks to update in idle time.

    The finished tasks that still have a score of the queue head come first. Label Studio does not
    serve them, so they need not delay a round. The tasks that would be served soonest follow.
    """

    def get_priority(task_id: int) -> tuple[bool, bool, bool, float]:
        task, prediction = snapshot.tasks[task_id], predictions[task_id]
        lacks_prefill = (
            not prediction.result
            and task_id not in snapshot.no_prefill_task_ids
            and snapshot.photos[task_id].has_tongue
        )
        return task.is_finished, not lacks_prefill, not task.annotations, prediction.score or 0

    former_head_ids, other_ids = [], []
    for task_id in (snapshot.tasks.keys() & predictions.keys()).difference(updated_ids):
        task, prediction = snapshot.tasks[task_id], predictions[task_id]
        if task.is_finished and (prediction.score or 0) < MIN_CONFIDENCE_SCORE:
            former_head_ids.append(task_id)
        elif not _should_keep_prefill(snapshot, task, prediction):
            other_ids.append(task_id)
    return former_head_ids + sorted(other_ids, key=get_priority)


def select_tasks_to_reopen(snapshot: Snapshot, suspected_keys: Collection[str]) -> dict[int, int]:
    """Select the ties, audit tasks and suspected label errors that need one more annotator.

    Returns:
        The required number of annotators, by task id, where it exceeds the task's overlap.
        Without the `second_reading` option it is empty.
    """
    if not snapshot.options.second_reading:
        return {}
    if len(snapshot.evidence.labels) < _MIN_LABELS_TO_REOPEN_SUSPECTED:
        suspected_keys = ()
    overlaps = {}
    for task_id, consensus in snapshot.consensus_by_task.items():
        task, key = snapshot.tasks[task_id], snapshot.photos[task_id].key
        is_selected = task_id in snapshot.audit_positions or key in suspected_keys
        has_single_vote = len(consensus.annotator_ids) == 1 and consensus.marked is not None
        needs_annotator = consensus.is_tie or (is_selected and has_single_vote)
        overlap = len(set(task.creator_ids)) + 1
        if (
            needs_annotator
            and overlap > task.overlap
            and task_id not in snapshot.redundant_task_ids
        ):
            overlaps[task_id] = overlap
    return overlaps


def _should_keep_prefill(
    snapshot: Snapshot, task: Task, prediction: StoredPrediction | None
) -> bool:
    """A finished task keeps its prefill, and so does any task while a lost cache is rebuilt."""
    is_unread = task.id in snapshot.unread_task_ids and task.id not in snapshot.no_prefill_task_ids
    return is_unread or bool(task.is_finished and prediction and prediction.result)


def _get_low_priority_score(snapshot: Snapshot, task: Task) -> float:
    """Return the score of a task that should come after all useful ones, and otherwise 0."""
    photo = snapshot.photos[task.id]
    if not photo.key:
        return _UNREADABLE_SCORE if photo.error else _UNREAD_SCORE
    if task.id in snapshot.redundant_task_ids:
        return _DUPLICATE_SCORE
    return 0 if photo.has_tongue else _NO_TONGUE_SCORE
