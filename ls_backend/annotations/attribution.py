"""Attribution of answers to the users who gave them, from the revisions of a task's annotations.

Label Studio lets any user update any annotation, and keeps only the last result. One annotation
can therefore hold the answers of several users: its creator's, and one for each user who changed
it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ls_backend.annotations.types import Annotation, Overwrite, UserId
from wsmial_core.labels.vocabulary import Label, LabelKind


@dataclass(frozen=True)
class _Answer:
    """One user's answer in an annotation.

    Attributes:
        annotation: The answer. It includes any later edit of its boxes by another user.
        saved_at: The ISO 8601 time at which its author last saved it.
        is_observed: False if its author saved another user's annotation whose previous result is
            unknown. She may have left the label unchanged.
    """

    annotation: Annotation
    saved_at: str
    is_observed: bool = True

    @property
    def is_comparable(self) -> bool:
        """Whether it is certainly a known user's answer, and so can supersede her others."""
        is_known_user = self.annotation.annotator_id is not None
        return self.is_observed and is_known_user and _has_author(self.annotation)


def attribute_answers(
    histories: Sequence[Sequence[Annotation]],
) -> tuple[list[Annotation], list[Overwrite]]:
    """Return the answers that count for one task, and the overwrites that need a review.

    Args:
        histories: For each annotation its revisions, oldest first. A revision's `annotator_id` is
            the user who saved it.
    """
    stacks = [_replay_revisions(revisions) for revisions in histories]
    latest_answers = _select_latest_answers(stacks)

    def is_superseded(answer: _Answer) -> bool:
        latest_answer = latest_answers.get(answer.annotation.annotator_id, answer)
        return answer.is_comparable and answer is not latest_answer

    answers: list[Annotation] = []
    overwrites: list[Overwrite] = []
    for stack in stacks:
        for answer, next_answer in pairwise(stack):
            old, new = answer.annotation, next_answer.annotation
            # An update replaces a table's label, a copied prediction and an unreadable answer.
            is_retained = _has_author(old) and old.kind is not LabelKind.UNREADABLE
            if is_retained and not is_superseded(answer):
                answers.append(old)
                if _get_content(old) != _get_content(new):
                    overwrites.append(Overwrite(old.annotator_id, new.annotator_id, old))
        if not is_superseded(stack[-1]):
            answers.append(stack[-1].annotation)
    return answers, [*overwrites, *_find_lost_answers(histories, answers)]


def _replay_revisions(revisions: Sequence[Annotation]) -> list[_Answer]:
    """Return each author's last answer in one annotation. Label Studio displays the last one."""
    first, *updates = revisions
    stack = [_Answer(first, first.updated_at, is_observed=not _replaces_unknown_answer(first))]
    for update in updates:
        user_id, displayed = update.annotator_id, stack[-1].annotation
        other_answers = [answer for answer in stack if not _is_author(user_id, answer.annotation)]
        is_changed = _get_content(update) != _get_content(displayed)
        is_undo = (
            is_changed
            and _is_author(user_id, displayed)
            and not _is_author(user_id, first)
            and bool(other_answers)
            and _get_content(update) == _get_content(other_answers[-1].annotation)
        )
        is_review = not is_changed and len(other_answers) == len(stack)
        if is_undo or is_review:
            # The user gives no answer of her own, but her edits of the boxes apply.
            retained = other_answers[-1]
            annotation = replace(
                update,
                annotator_id=retained.annotation.annotator_id,
                is_imported=retained.annotation.is_imported,
                is_from_table=retained.annotation.is_from_table,
            )
            stack = [*other_answers[:-1], replace(retained, annotation=annotation)]
        else:
            stack = [*other_answers, _Answer(replace(update, is_imported=False), update.updated_at)]
    return stack


def _select_latest_answers(stacks: Sequence[Sequence[_Answer]]) -> dict[UserId, _Answer]:
    """Select the latest answer of each user who shares an annotation with another user.

    Such a user cannot correct all of her answers, because Label Studio hides the overwritten ones.
    """
    sharing_ids = {
        answer.annotation.annotator_id
        for stack in stacks
        for answer in stack
        if len(stack) > 1 or answer.annotation.annotator_id != answer.annotation.creator_id
    }
    answers = sorted(
        (answer for stack in stacks for answer in stack if answer.is_comparable),
        key=lambda answer: answer.saved_at,
    )
    return {
        answer.annotation.annotator_id: answer
        for answer in answers
        if answer.annotation.annotator_id in sharing_ids
    }


def _find_lost_answers(
    histories: Sequence[Sequence[Annotation]], answers: Sequence[Annotation]
) -> Iterator[Overwrite]:
    """Find the overwrites of unrecorded answers whose authors have not answered again."""
    author_ids = {answer.annotator_id for answer in answers}
    for first, *_ in histories:
        if _replaces_unknown_answer(first) and first.creator_id not in {None, *author_ids}:
            yield Overwrite(first.creator_id, first.annotator_id, None)


def _replaces_unknown_answer(first_revision: Annotation) -> bool:
    is_by_creator = first_revision.annotator_id == first_revision.creator_id
    return not (is_by_creator or first_revision.is_from_table)


def _has_author(annotation: Annotation) -> bool:
    """Return whether it is a user's own answer, unlike a table's label or a copied prediction."""
    is_table_label = annotation.is_from_table and annotation.is_imported
    return not is_table_label and annotation.kind is not LabelKind.COPIED


def _is_author(user_id: UserId, annotation: Annotation) -> bool:
    return _has_author(annotation) and annotation.annotator_id == user_id


def _get_content(annotation: Annotation) -> tuple[Label, Mapping[str, str]]:
    """Return the parts of an answer that the export attributes to its author, so no boxes."""
    return annotation.label, annotation.other_answers
