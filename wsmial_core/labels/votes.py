"""Collects the votes on photos, and aggregates them by majority."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from statistics import multimode

from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoMatcher
from wsmial_core.labels.vocabulary import Label, LabelKind, LabelVocabulary, parse_severity
from wsmial_core.messages import Message, format_truncated_list, msg

_TIE_NOTE = msg("Left {count} photos unlabelled, as their answers tie: {items}.")
_UNUSABLE_NOTE = msg("{count} photos are called unusable: {items}.")
_MAJORITY_NOTE = msg("The majority settled {count} photos: {items}.")
_GRADE_TIE_NOTE = msg("{count} photos are marked, but their grades tie: {items}.")


@dataclass(frozen=True)
class Vote:
    """The label that one annotation or one table row gives to one photo."""

    label: Label
    annotator_id: int | str | None = None


@dataclass(frozen=True)
class Consensus:
    """The aggregate of the votes on one photo."""

    votes: tuple[Vote, ...]
    """The votes that are not COPIED, in their original order."""
    kind: LabelKind | None
    """The majority kind, or None in a tie."""
    grade: str | None
    """The majority grade if `kind` is MARKED; None if the grades tie or no vote has a grade."""

    @property
    def marked(self) -> bool | None:
        """The binary class, or None if `kind` is neither MARKED nor UNMARKED."""
        return self.kind.marked if self.kind else None

    @property
    def is_tie(self) -> bool:
        return self.kind is None

    @property
    def is_resolved(self) -> bool:
        """Whether all votes are readable and one kind has the majority."""
        return self.kind not in (None, LabelKind.UNREADABLE)

    @property
    def annotator_ids(self) -> set[int | str | None]:
        return {vote.annotator_id for vote in self.votes}

    @property
    def is_grade_tie(self) -> bool:
        """Whether the photo is marked and has graded votes, but no grade has the majority."""
        has_graded_vote = any(vote.label.grade for vote in self.votes)
        return bool(self.marked and not self.grade and has_graded_vote)

    @property
    def has_disagreement(self) -> bool:
        """Whether the votes differ in kind, ignoring UNREADABLE, or in grade."""
        kinds = {vote.label.kind for vote in self.votes} - {LabelKind.UNREADABLE}
        grades = {vote.label.grade for vote in self.votes} - {None}
        return len(kinds) > 1 or len(grades) > 1


def aggregate_votes(votes: Iterable[Vote]) -> Consensus | None:
    """Aggregate the votes on one photo by majority, first on the kind and then on the grade.

    Each annotator counts once, for their most frequent value. An annotator with several equally
    frequent values counts for each of them. Votes without an annotator count separately. COPIED
    votes are ignored, and any UNREADABLE vote makes the consensus UNREADABLE.

    Returns:
        The consensus, or None if there are no votes other than COPIED votes.
    """
    counted_votes = tuple(vote for vote in votes if vote.label.kind is not LabelKind.COPIED)
    if not counted_votes:
        return None
    if any(vote.label.kind is LabelKind.UNREADABLE for vote in counted_votes):
        return Consensus(counted_votes, LabelKind.UNREADABLE, None)
    kind, grade = _find_majority(counted_votes, lambda label: label.kind), None
    if kind is LabelKind.MARKED:
        graded_votes = [vote for vote in counted_votes if vote.label.marked and vote.label.grade]
        grade = _find_majority(graded_votes, lambda label: label.grade)
    return Consensus(counted_votes, kind, grade)


def _find_majority[Value: Hashable](
    votes: Iterable[Vote], get_value: Callable[[Label], Value]
) -> Value | None:
    modes = _find_modes(votes, get_value)
    return modes[0] if len(modes) == 1 else None


def _find_modes[Value: Hashable](
    votes: Iterable[Vote], get_value: Callable[[Label], Value]
) -> list[Value]:
    """Return the values that the most annotators voted for."""
    values_by_annotator: dict[Hashable, list[Value]] = defaultdict(list)
    for index, vote in enumerate(votes):
        values_by_annotator[vote.annotator_id or ("anonymous", index)].append(get_value(vote.label))
    return multimode(mode for values in values_by_annotator.values() for mode in multimode(values))


@dataclass(frozen=True)
class LabelSet:
    """The aggregated labels of a set of photos. All collections are keyed by photo name."""

    labels: dict[str, bool] = field(default_factory=dict)
    grades: dict[str, str] = field(default_factory=dict)
    grade_names: tuple[str, ...] = ()
    """The distinct values of `grades`, mildest first."""
    patients: dict[str, str] = field(default_factory=dict)
    """The patient ids, including those of unlabeled photos."""
    unusable: frozenset[str] = frozenset()
    tied: frozenset[str] = frozenset()
    """The photos that have no label because their votes tie."""
    notes: tuple[str, ...] = ()
    """Warnings for the user."""

    @property
    def has_labels(self) -> bool:
        """Whether any photo is labeled or unusable."""
        return bool(self.labels or self.unusable)


class VoteCollector:
    """Collects votes, patient ids and notes from any number of label sources.

    A `location` parameter identifies a position in a source for error messages, such as "row 7".

    Attributes:
        matcher: Resolves a source's file references to photo names.
        vocabulary: Parses a source's label words.
    """

    def __init__(self, photos: Collection[str], vocabulary: LabelVocabulary | None = None) -> None:
        self.matcher = PhotoMatcher(photos)
        self.vocabulary = vocabulary or LabelVocabulary()
        self._votes: dict[str, list[Vote]] = defaultdict(list)
        self._first_locations: dict[str, str] = {}
        self._patients: dict[str, str] = {}
        # The only most voted kind, if known. It keeps many rows for one photo linear in time.
        self._leading_kinds: dict[str, LabelKind] = {}
        # The inner dictionaries are ordered sets.
        self._note_items: dict[Message, dict[str, None]] = defaultdict(dict)
        self._grade_by_severity: dict[int | None, str] = {}

    def add_vote(
        self, name: str, label: Label, location: str, annotator_id: int | str | None = None
    ) -> None:
        """Add a vote on the photo `name`, which other votes may contradict.

        A grade that is not in the vocabulary gets the first spelling added for its severity.
        """
        if label.grade and label.grade not in self.vocabulary.grades:
            grade = self._grade_by_severity.setdefault(parse_severity(label.grade), label.grade)
            label = Label(LabelKind.MARKED, grade)
        self._votes[name].append(Vote(label, annotator_id))
        self._first_locations.setdefault(name, location)
        self._leading_kinds.pop(name, None)

    def add_consistent_vote(self, name: str, label: Label, source: str, location: str) -> None:
        """Add a vote on the photo `name`, from a source that must not contradict earlier votes.

        Raises:
            WsmialError: The kind of `label` is not among the photo's most voted kinds.
        """
        if name in self._leading_kinds:
            leading_kinds = [self._leading_kinds[name]]
        else:
            leading_kinds = _find_modes(self._votes[name], lambda voted_label: voted_label.kind)
        if leading_kinds and label.kind not in leading_kinds:
            raise WsmialError(
                msg(
                    "{source}, {location}: {name} has the other label in {first_location}. Keep "
                    "one.",
                    source=source,
                    location=location,
                    name=name,
                    first_location=self._first_locations[name],
                )
            )
        self.add_vote(name, label, location)
        self._leading_kinds[name] = label.kind

    def add_patient(self, name: str, patient: str, location: str) -> None:
        """Assign the photo `name` to `patient`.

        Raises:
            WsmialError: The photo is already assigned to a different patient.
        """
        if (first_patient := self._patients.setdefault(name, patient)) != patient:
            raise WsmialError(
                msg(
                    "{location}: {name} is of patient {patient} and of {first_patient}. Keep one.",
                    location=location,
                    name=name,
                    patient=patient,
                    first_patient=first_patient,
                )
            )

    def add_note(self, template: Message, item: str = "") -> None:
        """Add `item` to a warning. All calls with the same `template` produce a single note.

        Args:
            template: The warning. `{count}` is replaced with the number of distinct items, and
                `{items}` with their truncated list.
            item: The photo name, location or value that the warning applies to.
        """
        self._note_items[template][item] = None

    def build_label_set(self) -> LabelSet:
        """Aggregate each photo's votes. A photo with an UNREADABLE consensus gets no label."""
        labels, grades, unusable_names, tied_names = {}, {}, set(), set()
        for name, votes in self._votes.items():
            if not (consensus := aggregate_votes(votes)):
                continue
            if consensus.is_tie:
                tied_names.add(name)
                self.add_note(_TIE_NOTE, name)
            elif consensus.kind is LabelKind.UNUSABLE:
                unusable_names.add(name)
                self.add_note(_UNUSABLE_NOTE, name)
            elif consensus.marked is not None:
                labels[name] = consensus.marked
                if any(vote.label.kind is not consensus.kind for vote in consensus.votes):
                    self.add_note(_MAJORITY_NOTE, name)
                if consensus.grade:
                    grades[name] = consensus.grade
                elif consensus.is_grade_tie:
                    self.add_note(_GRADE_TIE_NOTE, name)
        return LabelSet(
            labels=labels,
            grades=grades,
            grade_names=self._sort_grades(set(grades.values())),
            patients=dict(self._patients),
            unusable=frozenset(unusable_names),
            tied=frozenset(tied_names),
            notes=tuple(
                template.with_values(count=len(items), items=format_truncated_list(items))
                for template, items in self._note_items.items()
            ),
        )

    def _sort_grades(self, grades: set[str]) -> tuple[str, ...]:
        if grades <= set(self.vocabulary.grades):
            return tuple(grade for grade in self.vocabulary.grades if grade in grades)
        return tuple(sorted(grades, key=lambda grade: (parse_severity(grade) or 0, grade)))
