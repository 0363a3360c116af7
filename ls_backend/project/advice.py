"""Puts a project's statistics into words for its manager. All functions are pure."""

from ls_backend.project.snapshot import Snapshot
from wsmial_core.evaluation.stopping import StoppingResult
from wsmial_core.messages import join_sentences, msg

_EXPORT_HINT = msg("Run `wsmial export`.").with_web_text("")


def build_stop_advice(
    snapshot: Snapshot,
    stopping_result: StoppingResult | None,
    finished_message: str = msg("You can stop."),
) -> tuple[bool, str]:
    """Return whether the table is finished, and the explanation.

    Args:
        stopping_result: None if the model has not been trained on this snapshot yet.
        finished_message: The first sentence if the target is met with photos still unannotated.
    """
    if snapshot.unread_task_ids or stopping_result is None:
        return False, msg("Keep labelling. Photos are still being read.")
    wrong_rows, unresolved_note = stopping_result.wrong_rows, _describe_unresolved(snapshot)
    no_tongue_note = _describe_pending_no_tongue(snapshot)
    if wrong_rows is None:
        explanation = msg(
            "Keep labelling. Wrong rows are estimated once the model beats guessing and has about "
            "30 answers, of both kinds, to be checked against."
        )
        return False, join_sentences(explanation, no_tongue_note)
    if stopping_result.can_stop and not (stopping_result.left or wrong_rows.high):
        if len(snapshot.consensus_by_task) == len(snapshot.tasks):
            summary = msg("Every photo has an answer.")
        else:
            summary = msg("Every usable photo has an answer.")
        return True, join_sentences(summary, unresolved_note, _EXPORT_HINT)
    estimate = msg(
        "About {wrong} of {rows} rows are wrong (probably {low} to {high}); the target is at most "
        "{target}.",
        wrong=wrong_rows.value,
        rows=stopping_result.rows,
        low=wrong_rows.low,
        high=wrong_rows.high,
        target=stopping_result.target,
    )
    if stopping_result.can_stop:
        has_measured_annotators = stopping_result.wrong_answers is not None
        caveat = None if has_measured_annotators else msg("Doctors' answers are taken to be right.")
        return True, join_sentences(
            finished_message, estimate, caveat, unresolved_note, _EXPORT_HINT
        )
    if stopping_result.verdict == "out of reach":
        return False, msg(
            "The target cannot be met: doctors disagree too often. {figures} Agree on what counts "
            "as a mark and correct the disputed answers, or raise --max-wrong.",
            figures=estimate,
        )
    if count := stopping_result.answers_needed:
        request = msg("Keep labelling: about {count} more answers.", count=count)
    else:
        request = msg("Keep labelling.")
    return False, join_sentences(request, estimate, no_tongue_note)


def build_second_reading_advice(snapshot: Snapshot) -> str | None:
    """Describe the tasks that wait for another annotator, if there are any."""
    pending_tasks = [snapshot.tasks[task_id] for task_id in snapshot.pending_second_annotation]
    blocked_count = sum(
        snapshot.annotator_ids <= {annotation.annotator_id for annotation in task.annotations}
        for task in pending_tasks
    )
    if blocked_count:
        return msg(
            "Photos that every doctor so far has read, and that need another: {count}. "
            "Invite one more. The table can be finished without, but ties get no label.",
            count=blocked_count,
        )
    if count := len(pending_tasks):
        return msg("Photos that wait for another doctor's reading: {count}.", count=count)
    return None


def _describe_pending_no_tongue(snapshot: Snapshot) -> str | None:
    if count := len(snapshot.pending_no_tongue_task_ids):
        return msg(
            "The table is not finished until a doctor answers or skips each photo in which no "
            "tongue was found. Such photos left: {count}.",
            count=count,
        )
    return None


def _describe_unresolved(snapshot: Snapshot) -> str | None:
    if count := sum(not consensus.is_resolved for consensus in snapshot.consensus_by_task.values()):
        return msg("Rows without a label, for a tie or an unreadable answer: {count}.", count=count)
    return None
