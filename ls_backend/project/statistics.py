"""The counts and estimates of the status page and the report. All functions are pure."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from ls_backend.annotations.prefills import parse_prefill
from ls_backend.annotations.types import UserId, format_annotator_name
from ls_backend.label_config.parser import ConfigError
from ls_backend.project.advice import build_second_reading_advice, build_stop_advice
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.status import NO_PHOTOS_MESSAGE, AnnotatorCount, QueueEntry, TaskNote
from ls_backend.studio.records import StoredPrediction
from wsmial_core.evaluation.assessment import Assessment, ModelMetrics, assess
from wsmial_core.evaluation.stopping import DEFAULT_MAX_WRONG
from wsmial_core.features.reader import PhotoFeatures
from wsmial_core.labels.vocabulary import LabelKind
from wsmial_core.messages import join_sentences, msg
from wsmial_core.patients import conflicting_patients
from wsmial_core.round import Round

_MAX_LIST_LENGTH = 200
_QUEUE_PREVIEW_LENGTH = 8
_MAX_CURVE_POINTS = 100
_MIN_CURVE_SPACING = 10
_IMPORTED_NAME = msg("Imported")
_COPIED_NOTE = msg("Its annotation is a copy of a prediction, so it counts as no answer.")
_NO_TONGUE_NOTE = msg("No tongue was found.")
_PENDING_NO_TONGUE_NOTE = msg("No tongue was found. A doctor must answer or skip it.")
type CurvePoint = dict[str, Any]


def compute_counts(snapshot: Snapshot, annotator_names: Mapping[int, str]) -> dict[str, Any]:
    """Compute the fields of `Status` that do not depend on the model."""
    tasks, photos = snapshot.tasks.values(), snapshot.photos
    read_tasks = [task for task in tasks if photos[task.id].key]
    kinds = Counter(consensus.kind for consensus in snapshot.consensus_by_task.values())
    unreadable_photos = [
        _build_note(snapshot, task.id, error) for task in tasks if (error := photos[task.id].error)
    ]
    no_tongue_notes = dict.fromkeys(snapshot.pending_no_tongue_task_ids, _PENDING_NO_TONGUE_NOTE)
    for task in read_tasks:
        if not photos[task.id].has_tongue:
            no_tongue_notes.setdefault(task.id, _NO_TONGUE_NOTE)
    photos_without_tongue = [_build_note(snapshot, *entry) for entry in no_tongue_notes.items()]
    unreadable_annotations = [
        _build_note(snapshot, task.id, annotation.unreadable_reason)
        for task in tasks
        for annotation in task.annotations
        if annotation.unreadable_reason
    ]
    overwritten_answers = [
        _build_note(
            snapshot,
            task.id,
            join_sentences(*(entry.describe(annotator_names) for entry in task.overwrites)),
        )
        for task in tasks
        if task.overwrites
    ]
    prefill_matches = [
        annotation.marked == prefilled
        for task in tasks
        for annotation in task.annotations
        if (prefilled := snapshot.get_displayed_prefill(annotation).marked) is not None
        and annotation.marked is not None
        and annotation.annotator_id == annotation.creator_id
    ]
    return {
        "tasks": len(tasks),
        "photos_read": len(read_tasks),
        "labels": {"marked": kinds[LabelKind.MARKED], "unmarked": kinds[LabelKind.UNMARKED]},
        "unusable": kinds[LabelKind.UNUSABLE],
        "unreadable_answers": unreadable_annotations[:_MAX_LIST_LENGTH],
        "overwritten_answers": overwritten_answers[:_MAX_LIST_LENGTH],
        "unreadable": unreadable_photos[:_MAX_LIST_LENGTH],
        "no_tongue": photos_without_tongue[:_MAX_LIST_LENGTH],
        "prefilled": len(prefill_matches),
        "accepted": sum(prefill_matches),
        "doctors": _count_by_annotator(snapshot, annotator_names),
        "not_imported": dict(islice(snapshot.import_record.failed.items(), _MAX_LIST_LENGTH)),
        "project_problem": _find_project_problem(snapshot),
    }


def build_queue_preview(
    snapshot: Snapshot,
    queue_head: Sequence[int],
    predictions: Mapping[int, StoredPrediction],
    load_features: Callable[[str], PhotoFeatures],
) -> list[QueueEntry]:
    """Describe the first tasks of the queue with their prefills.

    Args:
        queue_head: Task ids in the order in which they will be served.
        predictions: The published predictions by task id.
        load_features: Loads a photo by its content key.
    """
    entries = []
    for task_id in queue_head[:_QUEUE_PREVIEW_LENGTH]:
        if task_id in predictions and (key := snapshot.photos[task_id].key):
            prefill = parse_prefill(predictions[task_id].result, snapshot.schema)
            boxes = [
                load_features(key).to_crop_coordinates(box).in_percent()
                for box in prefill.boxes.values()
            ]
            note: str = msg("nothing pre-filled")
            if prefill.marked is not None:
                note = LabelKind.from_marked(prefill.marked).display_name
            file_name = snapshot.photos[task_id].file_names[0]
            entries.append(QueueEntry(task=task_id, file=file_name, note=note, boxes=boxes))
    return entries


def assess_table(snapshot: Snapshot, result: Round) -> Assessment:
    """Assess a round that was trained on `snapshot`, against the project's target.

    The model cannot label a photo without a detected tongue. Each one therefore adds to
    `answers_needed`, and keeps the table unfinished, until it is annotated or skipped.
    """
    max_wrong, evidence = snapshot.options.max_wrong, snapshot.table_evidence
    target = DEFAULT_MAX_WRONG if max_wrong is None else max_wrong
    assessment = assess(result, evidence, target, snapshot.audit_keys, snapshot.binary_votes)
    finish, pending_count = assessment.finish, len(snapshot.pending_no_tongue_task_ids)
    if not pending_count or finish.answers_needed is None:
        return assessment
    answers_needed = finish.answers_needed + pending_count
    finish = replace(finish, verdict="keep going", answers_needed=answers_needed)
    return replace(assessment, finish=finish)


def compute_quality(
    snapshot: Snapshot,
    result: Round,
    curve: Sequence[CurvePoint],
    suspected_errors: Mapping[str, str],
) -> dict[str, Any]:
    """Compute the fields of `Status` that depend on the model.

    Args:
        result: A round that was trained on `snapshot`.
        curve: The learning curve so far.
        suspected_errors: The result of `find_suspected_label_errors`.
    """
    assessment = assess_table(snapshot, result)
    can_stop, advice = build_stop_advice(snapshot, assessment.finish)
    review_notes: dict[int, TaskNote] = {}
    for task_id, reason in _iterate_review_reasons(snapshot, suspected_errors):
        review_notes.setdefault(task_id, _build_note(snapshot, task_id, reason))
    return {
        "can_stop": can_stop,
        "advice": advice,
        "finish": None if snapshot.unread_task_ids else asdict(assessment.finish),
        "prevalence": asdict(assessment.prevalence) if assessment.prevalence else None,
        "estimate": asdict(assessment.model) if assessment.model else None,
        "curve": _extend_curve(curve, snapshot, assessment.model),
        "second_look": list(review_notes.values())[:_MAX_LIST_LENGTH],
        "second_reading": build_second_reading_advice(snapshot),
    }


def _count_by_annotator(
    snapshot: Snapshot, annotator_names: Mapping[int, str]
) -> list[AnnotatorCount]:
    # The key is the id, so two annotators with the same name are counted separately.
    counts: dict[UserId, AnnotatorCount] = {}
    for task in snapshot.tasks.values():
        for annotation in task.annotations:
            if annotation.kind is LabelKind.COPIED:
                continue
            author = _IMPORTED_NAME if annotation.is_imported else annotation.annotator_id
            if author not in counts:
                name = format_annotator_name(annotation.annotator_id, annotator_names)
                counts[author] = AnnotatorCount(
                    name=_IMPORTED_NAME if annotation.is_imported else name
                )
            counts[author].answers += 1
            counts[author].marked += bool(annotation.marked)
    return list(counts.values())


def _find_project_problem(snapshot: Snapshot) -> str | None:
    try:
        snapshot.schema.validate_choices()
    except ConfigError as error:
        return str(error)
    return None if snapshot.tasks else NO_PHOTOS_MESSAGE


def _extend_curve(
    curve: Sequence[CurvePoint], snapshot: Snapshot, metrics: ModelMetrics | None
) -> list[CurvePoint]:
    # While a lost cache is rebuilt, the label count is too low, and would truncate the curve.
    if snapshot.has_unread_annotated_photos:
        return list(curve)
    label_count = len(snapshot.evidence.labels)
    points = [point for point in curve if point["labels"] < label_count]
    if len(points) > _MAX_CURVE_POINTS:
        points = points[::2]
    if len(points) > 1 and points[-1]["labels"] - points[-2]["labels"] < _MIN_CURVE_SPACING:
        points.pop()
    return [*points, {"labels": label_count, **asdict(metrics)}] if metrics else points


def _iterate_review_reasons(
    snapshot: Snapshot, suspected_errors: Mapping[str, str]
) -> Iterator[tuple[int, str]]:
    """Yield task ids with a reason to review them, the most important reasons first."""
    evidence, consensus_by_task = snapshot.table_evidence, snapshot.consensus_by_task
    for task_id, consensus in consensus_by_task.items():
        if consensus.is_tie or consensus.is_grade_tie:
            yield task_id, msg("Annotators disagree, and it is a tie.")
    task_ids_by_key = {snapshot.photos[task_id].key: task_id for task_id in consensus_by_task}
    for patient, keys in conflicting_patients(evidence.labels, evidence.patients).items():
        reason = msg("Patient {patient} has conflicting answers.", patient=patient)
        yield from ((task_ids_by_key[key], reason) for key in keys)
    yield from ((task_ids_by_key[key], reason) for key, reason in suspected_errors.items())
    for task in snapshot.tasks.values():
        if task.annotations and task.id not in consensus_by_task:
            yield task.id, _COPIED_NOTE


def _build_note(snapshot: Snapshot, task_id: int, note: str) -> TaskNote:
    return TaskNote(task=task_id, file=snapshot.photos[task_id].file_names[0], note=note)
