"""The parsed forms of Label Studio's tasks, annotations and prefills."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import BaseModel, Field

from wsmial_core.boxes import Box, BoxCorrections, BoxSource, SourcedBox
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.messages import msg
from wsmial_core.storage import compute_content_key
lazy from wsmial_core.labels.votes import Consensus, Vote, aggregate_votes

type UserId = int | str | None
"""A user's id, or None if she is unknown. An export may name the user instead."""


@dataclass(frozen=True)
class Annotation:
    """What one annotator submitted for one task. A skip is not an `Annotation`.

    Attributes:
        id: Its id in Label Studio, or 0 if unknown. An overwritten answer has the same id as the
            answer that replaced it.
        label: The label. Its grade is spelled as in the label config, if the config still has it.
        annotator_id: The user whose answer it is.
        boxes: The tooth mark boxes, each drawn by the annotator or accepted from a prefill.
        box_ids: The result item ids of `boxes`.
        item_ids: The ids of all result items.
        created_at: The ISO 8601 time of creation, or "" if unknown.
        updated_at: The ISO 8601 time of the last save, or "" if unknown.
        opened_at: The estimated Unix time at which the editor loaded the task, or 0 if unknown.
        parent_prediction: The id of the prediction that filled the editor.
        is_updated: Whether it was saved again after its creation.
        is_imported: Whether it came from a table or another project, and not from the queue.
        is_from_table: Whether `wsmial setup` created it, even if a user has corrected it since.
        creator_id: The user under whose name Label Studio lists it.
        unreadable_reason: The explanation for the user, if the label's kind is UNREADABLE.
        other_answers: The answers to the config's other questions, by control name.
    """

    id: int
    label: Label
    annotator_id: UserId = None
    boxes: tuple[SourcedBox, ...] = ()
    box_ids: frozenset[str] = frozenset()
    item_ids: frozenset[str] = frozenset()
    created_at: str = ""
    updated_at: str = ""
    opened_at: float = 0.0
    parent_prediction: int | None = None
    is_updated: bool = False
    is_imported: bool = False
    is_from_table: bool = False
    creator_id: UserId = None
    unreadable_reason: str | None = None
    other_answers: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def kind(self) -> LabelKind:
        """The label's kind."""
        return self.label.kind

    @property
    def grade(self) -> str | None:
        """The label's grade, if any."""
        return self.label.grade

    @property
    def marked(self) -> bool | None:
        """The binary label, or None if the label is neither marked nor unmarked."""
        return self.label.marked

    @property
    def display_label(self) -> str:
        """The grade, or else the translatable name of the label's kind."""
        return self.grade or self.kind.display_name

    @property
    def vote(self) -> Vote:
        """The label as a vote of this annotator."""
        return Vote(self.label, self.annotator_id)

    @property
    def drawn_boxes(self) -> tuple[Box, ...]:
        """The boxes that the annotator drew or edited."""
        return tuple(entry.box for entry in self.boxes if entry.source is BoxSource.PERSON)

    @property
    def accepted_boxes(self) -> tuple[Box, ...]:
        """The prefilled boxes that the annotator left unchanged."""
        return tuple(entry.box for entry in self.boxes if entry.source is BoxSource.ACCEPTED)

    def compute_corrections(self, displayed_boxes: Mapping[str, Box]) -> BoxCorrections:
        """Compare the boxes with the prefilled ones, which are given by result item id."""
        deleted_boxes = tuple(
            box for item_id, box in displayed_boxes.items() if item_id not in self.box_ids
        )
        return BoxCorrections(self.drawn_boxes, deleted_boxes, self.accepted_boxes)


@dataclass(frozen=True)
class Overwrite:
    """One user's update of an annotation that held another user's answer.

    Attributes:
        author_id: The user whose answer Label Studio no longer has.
        editor_id: The user who saved the update.
        old_answer: The author's answer, which still counts, or None if it was never recorded.
    """

    author_id: UserId
    editor_id: UserId
    old_answer: Annotation | None

    def describe(self, annotator_names: Mapping[int, str]) -> str:
        """Explain it to the manager, given the names of Label Studio's users by id."""
        author = format_annotator_name(self.author_id, annotator_names)
        editor = format_annotator_name(self.editor_id, annotator_names)
        if self.old_answer is None:
            return msg(
                "{editor} saved over the answer of {author}, which was not recorded. Ask {author} "
                "to answer again.",
                editor=editor,
                author=author,
            )
        return msg(
            "{editor} saved over the answer of {author} ({answer}), which still counts.",
            editor=editor,
            author=author,
            answer=self.old_answer.display_label,
        )


@dataclass(frozen=True)
class Task:
    """Label Studio's unit of work: one photo URL and its annotations.

    Attributes:
        id: Its id in Label Studio.
        image_url: The photo's URL, or None if the task's data has none.
        file_name: The photo's original relative path, or else the file name in its URL.
        is_finished: Whether it has as many annotations as it requires.
        skip_count: The number of times that it was skipped.
        annotations: The answers that count, including those that another user has overwritten.
        fields: The string and integer fields of its data, as strings.
        overlap: The number of annotators that it requires.
        creator_ids: The creator of each submitted annotation that Label Studio stores.
        has_import: Whether an annotation was imported, even if a user has corrected it since.
        overwrites: The overwritten answers that the manager should know of.
    """

    id: int
    image_url: str | None
    file_name: str
    is_finished: bool = False
    skip_count: int = 0
    annotations: tuple[Annotation, ...] = ()
    fields: Mapping[str, str] = field(default_factory=dict)
    overlap: int = 1
    creator_ids: tuple[UserId, ...] = ()
    has_import: bool = False
    overwrites: tuple[Overwrite, ...] = ()

    @cached_property
    def url_hash(self) -> str:
        """A hash of `image_url` that is safe to store, since the URL may contain a secret."""
        return compute_content_key((self.image_url or "").encode(errors="replace"))


class DisplayedPrefill(BaseModel):
    """The prefill that the editor displayed when an annotation was created.

    Attributes:
        marked: The prefilled binary label, or None if there was none.
        boxes: The prefilled boxes by result item id.
        created_at: The annotation's creation time. It detects a reused annotation id, which occurs
            after Label Studio is restored from a backup.
    """

    marked: bool | None = None
    boxes: dict[str, Box] = Field(default_factory=dict)
    created_at: str | None = None


class Prefill(DisplayedPrefill):
    """A prefill that a task has or had.

    Attributes:
        item_ids: The ids of its result items.
        replaced_at: The Unix time at which it was replaced, or infinity for the current prefill.
    """

    item_ids: frozenset[str] = frozenset()
    replaced_at: float = math.inf


def select_votes(annotations: Iterable[Annotation]) -> tuple[Annotation, ...]:
    """Select the annotations that count as votes, oldest first. Copied predictions do not count."""
    votes = (annotation for annotation in annotations if annotation.kind is not LabelKind.COPIED)
    return tuple(sorted(votes, key=lambda annotation: (annotation.updated_at, annotation.id)))


def compute_consensus(annotations: Iterable[Annotation]) -> Consensus | None:
    """Aggregate the annotations of one photo. Return None if none of them counts as a vote."""
    return aggregate_votes(annotation.vote for annotation in select_votes(annotations))


def select_box_annotation(annotations: Iterable[Annotation], consensus: Consensus) -> Annotation:
    """Select the annotation whose boxes represent the photo.

    Args:
        annotations: The photo's annotations.
        consensus: The result of `compute_consensus(annotations)`.

    Returns:
        Of the votes that agree with the consensus, the latest with drawn boxes, or else the latest.
        If the consensus is a tie or unreadable, all votes are eligible.
    """
    eligible = [
        annotation
        for annotation in select_votes(annotations)
        if annotation.kind is consensus.kind or not consensus.is_resolved
    ]
    return ([annotation for annotation in eligible if annotation.drawn_boxes] or eligible)[-1]


def format_annotator_name(annotator_id: UserId, annotator_names: Mapping[int, str]) -> str:
    """Return an annotator's display name, given the names of Label Studio's users by id."""
    if annotator_id is None:
        return msg("unknown")
    if isinstance(annotator_id, str):
        return annotator_id
    return annotator_names.get(annotator_id) or msg("user {number}", number=annotator_id)
