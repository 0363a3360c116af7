"""Selection of the control that asks about tooth marks, and classification of its choices."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.parser import ChoicePath, Control, Option
from wsmial_core.labels.vocabulary import (
    Label,
    LabelKind,
    infer_label_kind,
    is_tooth_mark_term,
    normalize_text,
    parse_severity,
)

_TEETH_PATTERN = re.compile(r"tooth|teeth|[齿齒]痕", re.IGNORECASE)
_GRADE_NAME_PATTERN = re.compile(r"grades?|grading|severity|degree|level|程度|分级|分度|等级")
_GENERIC_NAME_PATTERN = re.compile(r"labels?|choices?|class|answer|question|q\d*|判断|标签")


@dataclass(frozen=True)
class Question:
    """A Choices or Taxonomy control, with its options classified by label.

    Attributes:
        control: The control.
        marked: The grades from mildest to most severe, or the single option that means marked.
        unmarked: The options that mean unmarked.
        unusable: The options that mean that the photo is unusable.
        unmapped: The options with no known label. An annotation with only these is unreadable.
        ungraded: Further options that mean marked but are not grades: their parent or siblings.
        branch: In a Taxonomy of several tongue signs, the path to the tooth mark subtree.
    """

    control: Control
    marked: tuple[Option, ...]
    unmarked: tuple[Option, ...]
    unusable: tuple[Option, ...] = ()
    unmapped: tuple[Option, ...] = ()
    ungraded: tuple[Option, ...] = ()
    branch: ChoicePath = ()

    @property
    def name(self) -> str:
        """The control's name."""
        return self.control.name

    @property
    def grades(self) -> tuple[str, ...]:
        """The grade names from mildest to most severe; empty for a yes/no question."""
        return tuple(option.value for option in self.marked) if len(self.marked) > 1 else ()

    @cached_property
    def option_labels(self) -> list[tuple[Option, Label]]:
        """Each classified option with its label. A grade precedes its parent, to match first."""
        return [
            *(
                (option, Label(LabelKind.MARKED, option.value if self.grades else None))
                for option in self.marked
            ),
            *((option, Label(LabelKind.MARKED)) for option in self.ungraded),
            *((option, Label(LabelKind.UNMARKED)) for option in self.unmarked),
            *((option, Label(LabelKind.UNUSABLE)) for option in self.unusable),
        ]

    def find_grade_option(self, grade: str) -> Option | None:
        """Find the only grade option with this name, or else with the same severity."""
        name, severity = normalize_text(grade), parse_severity(grade)
        matches = [
            option for option in self.marked if name in map(normalize_text, option.names)
        ] or [option for option in self.marked if severity and option.severity == severity]
        return matches[0] if self.grades and len(matches) == 1 else None

    def normalize_grade(self, grade: str | None) -> str | None:
        """Return the config's name for a grade, or `grade` itself if there is no unique match."""
        option = self.find_grade_option(grade) if grade and grade not in self.grades else None
        return option.value if option else grade

    def find_nearest_grade_option(self, grade: str | None) -> Option:
        """Find the marked option to prefill. A tie goes to the milder, far more frequent grade."""
        if grade and (exact_match := self.find_grade_option(grade)):
            return exact_match
        severity, last_index = parse_severity(grade or "") or 1, len(self.marked) - 1
        if all(option.severity for option in self.marked):
            return min(self.marked, key=lambda option: abs((option.severity or 0) - severity))
        return self.marked[last_index * (severity - 1) // 2]


def find_question(
    controls: Sequence[Control], mapping: ChoiceMapping, box_labels: Sequence[Option]
) -> Question | None:
    """Find the question about tooth marks.

    Args:
        controls: The Choices and Taxonomy controls that apply to a whole image.
        mapping: The user's explicit mapping, which takes precedence over the built-in vocabulary.
        box_labels: All rectangle labels of the config, as a hint about its subject.

    Returns:
        A question with marked and unmarked options, or None if there is none or it is ambiguous.
    """
    all_questions = list(iter_candidate_questions(controls, mapping))
    mapped_questions = [
        question
        for question in all_questions
        if _is_any_mapped_as_marked(question.marked + question.ungraded, mapping)
    ]
    candidates = [
        question
        for question in mapped_questions or all_questions
        if question.marked and question.unmarked
    ]
    # If a config has both a yes/no question and a grade question, the former holds the label.
    candidates.sort(key=lambda question: all(option.severity for option in question.marked))
    if explicit_question := next(filter(_is_about_tooth_marks, candidates), None):
        return explicit_question
    if not mapped_questions:
        candidates = [
            question
            for question in candidates
            if _is_implied_by_context(question, controls, mapping, box_labels)
        ]
    candidates = list(filter(_has_teeth_heading, candidates)) or candidates
    # Several tongue signs often have the same grades, so mapping those does not select a question.
    is_unambiguous = len(candidates) == 1 or (
        candidates and mapped_questions and not candidates[0].grades
    )
    return candidates[0] if is_unambiguous else None


def iter_candidate_questions(
    controls: Sequence[Control], mapping: ChoiceMapping
) -> Iterator[Question]:
    """Interpret each control, and each subtree of a Taxonomy, as the question about tooth marks."""
    for control in controls:
        yield classify_choices(control, mapping)
        for option in control.all_options:
            if option.children:
                yield classify_choices(control, mapping, branch=option)


def classify_choices(
    control: Control, mapping: ChoiceMapping, branch: Option | None = None
) -> Question:
    """Classify a control's options by label, assuming that it asks about tooth marks.

    Args:
        control: A Choices or Taxonomy control.
        mapping: The user's explicit mapping, which takes precedence over the built-in vocabulary.
        branch: If given, this option's children are classified instead of the top-level options.
    """
    options = branch.children if branch else control.options
    kinds = _infer_kinds(options, mapping)
    if not control.nested and len(options) == 2:
        kinds |= _infer_binary_complement(options, kinds, mapping)
    marked: list[Option] = []
    ungraded: list[Option] = []
    for option in (option for option in options if kinds[option] is LabelKind.MARKED):
        child_kinds = set(_infer_kinds(option.children, mapping).values())
        if LabelKind.UNMARKED in child_kinds:
            kinds[option] = None  # An option such as "Tooth marks" is then a question itself.
        elif child_kinds == {LabelKind.MARKED}:
            ungraded.append(option)
            marked += option.children
        else:
            marked.append(option)
    grades = _sort_grades(marked, mapping)
    has_mapped_grades = _is_any_mapped_as_marked(marked, mapping)
    for option in (option for option in marked if option not in grades):
        # Next to explicitly mapped grades, "1" or "severe" is a grade of unknown rank.
        if option.severity or (has_mapped_grades and not option.names_tooth_marks):
            kinds[option] = None
        else:
            ungraded.append(option)
    unmarked, unusable, unmapped = (
        tuple(option for option in kinds if kinds[option] is kind)
        for kind in (LabelKind.UNMARKED, LabelKind.UNUSABLE, None)
    )
    branch_path = branch.path if branch else ()
    return Question(control, grades, unmarked, unusable, unmapped, tuple(ungraded), branch_path)


def mentions_teeth(text: str) -> bool:
    """Return whether a name or a choice refers to teeth or tooth marks."""
    return bool(_TEETH_PATTERN.search(text)) or is_tooth_mark_term(text)


def is_possible_question(control: Control) -> bool:
    """Return whether a control mentions teeth, or asks for a grade without naming the sign."""
    words = (control.name, *(name for option in control.all_options for name in option.names))
    has_grade_name = bool(_GRADE_NAME_PATTERN.fullmatch(normalize_text(control.name)))
    return any(map(mentions_teeth, words)) or has_grade_name


def _infer_kinds(
    options: Sequence[Option], mapping: ChoiceMapping
) -> dict[Option, LabelKind | None]:
    mapped_kinds = {option: mapping.get_kind(option.names) for option in options}
    default_kinds = {option: infer_label_kind(option.names) for option in options}
    # If "No" is mapped to marked, the question is negated, so the default yes/no does not apply.
    if any(
        mapped_kinds[option] is LabelKind.MARKED and default_kinds[option] is LabelKind.UNMARKED
        for option in options
    ):
        default_kinds = {
            option: kind if kind is LabelKind.UNUSABLE else None
            for option, kind in default_kinds.items()
        }
    return {option: mapped_kinds[option] or default_kinds[option] for option in options}


def _infer_binary_complement(
    pair: Sequence[Option], kinds: Mapping[Option, LabelKind | None], mapping: ChoiceMapping
) -> dict[Option, LabelKind]:
    """Classify the complement of a marked option in a pair as unmarked, unless it is a grade."""
    for option, complement in (pair, pair[::-1]):
        is_mapped = _is_any_mapped_as_marked([option], mapping)
        is_positive = is_mapped or (kinds[option] is LabelKind.MARKED and not option.severity)
        can_override = kinds[complement] is None or (
            is_mapped and kinds[complement] is LabelKind.MARKED
        )
        is_complement_grade = _is_any_mapped_as_marked([complement], mapping) or complement.severity
        if is_positive and can_override and not is_complement_grade:
            return {complement: LabelKind.UNMARKED}
    return {}


def _sort_grades(marked: Sequence[Option], mapping: ChoiceMapping) -> tuple[Option, ...]:
    """Return the grades in order, or else a single option. Options of unknown rank are omitted."""
    mapped = dict.fromkeys(
        option for choice in mapping.marked for option in marked if choice in option.names
    )
    graded = [option for option in marked if option.severity]
    if not all(option.severity for option in mapped) or (mapped and len(mapped) >= len(graded)):
        return tuple(mapped)
    grades = graded if len(graded) > 1 else marked if graded else marked[:1]
    return tuple(sorted(grades, key=lambda option: option.severity or 0))


def _is_any_mapped_as_marked(options: Sequence[Option], mapping: ChoiceMapping) -> bool:
    return any(name in mapping.marked for option in options for name in option.names)


def _is_about_tooth_marks(question: Question) -> bool:
    parents = [option for option in question.control.all_options if option.path == question.branch]
    subjects = parents[0].names if parents else (question.name,)
    return any(map(_TEETH_PATTERN.search, subjects)) or any(
        option.names_tooth_marks for option in question.marked + question.ungraded
    )


def _is_implied_by_context(
    question: Question,
    controls: Sequence[Control],
    mapping: ChoiceMapping,
    box_labels: Sequence[Option],
) -> bool:
    """Return whether the rest of the config shows that "yes" or "mild" refers to tooth marks."""
    other_controls = [control for control in controls if control is not question.control]
    if question.branch or not any(option.marked is False for option in question.unmarked):
        return False
    name = normalize_text(question.name)
    is_generic = bool(_GRADE_NAME_PATTERN.fullmatch(name) or _GENERIC_NAME_PATTERN.fullmatch(name))
    is_best_candidate = is_generic and not any(map(is_possible_question, other_controls))
    if is_best_candidate and _has_teeth_heading(question):
        return True
    if not any(option.severity for option in question.marked):
        return not other_controls and not _is_any_mapped_as_marked(box_labels, mapping)
    has_tooth_mark_boxes = any(label.names_tooth_marks for label in box_labels)
    return is_best_candidate and (has_tooth_mark_boxes or not other_controls)


def _has_teeth_heading(question: Question) -> bool:
    return not question.branch and bool(_TEETH_PATTERN.search(question.control.heading))
