"""The `Label` type, and the English and Chinese words that parse to it."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

from wsmial_core.messages import msg

TOOTH_MARK_NAMES = (
    *(
        f"{noun}{separator}{ending}"
        for noun in ("tooth", "teeth")
        for separator in (" ", "")
        for ending in ("marked", "marks", "mark", "marked tongue")
    ),
    *("齿痕", "齿痕舌", "齒痕", "齒痕舌", "chihen", "chihenshe"),
)
"""The normalized names of the sign in English, Chinese and pinyin."""
_MARKED_WORDS = {"marked", "有齿痕", "有齒痕", *TOOTH_MARK_NAMES}
_UNMARKED_WORDS = {"unmarked", "normal", "正常", "正常舌"}
_YES_WORDS = {"yes", "y", "true", "1", "1.0", "positive", "present", "是", "有"}
_NO_WORDS = {"no", "n", "false", "0", "0.0", "negative", "absent", "none", "否", "无", "無", "没有"}
_UNUSABLE_WORDS = {"unusable", "unusable photo", "unreadable", "ungradable", "ungradeable"}
_UNUSABLE_WORDS |= {"无法判读", "無法判讀", "照片不可用", "图片不可用", "不可用", "不合格"}
_MISSING_VALUES = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"}
_NEGATION_PATTERN = re.compile(r"(?:not |non |no |without |无|無|非|没有|不是)(.+)")
_SEVERITY_PATTERNS = ("light|mild|slight|轻|輕|轻微|輕微", "moderate|中", "severe|重|严重|嚴重")
_TOOTH_MARK_PATTERN = r"(?:tooth|teeth) ?marks?|[齿齒]痕舌?|chihen(?:she)?"
_DISPLAY_NAMES = msg("marked"), msg("unmarked"), msg("unusable"), msg("unreadable"), msg("copied")


class LabelKind(StrEnum):
    """The class of a label. A choice or a table cell can have only the first three values."""

    MARKED = "marked"
    UNMARKED = "unmarked"
    UNUSABLE = "unusable"
    """The photo cannot be assessed."""
    UNREADABLE = "unreadable"
    """The annotation cannot be parsed."""
    COPIED = "copied"
    """Label Studio converted a prediction to an annotation, and no annotator has reviewed it."""

    @classmethod
    def from_marked(cls, marked: bool) -> LabelKind:
        """Return MARKED for True and UNMARKED for False."""
        return cls.MARKED if marked else cls.UNMARKED

    @property
    def marked(self) -> bool | None:
        """True for MARKED, False for UNMARKED, and None for the other kinds."""
        return {LabelKind.MARKED: True, LabelKind.UNMARKED: False}.get(self)

    @property
    def display_name(self) -> str:
        """The value as a translatable message."""
        return next(name for name in _DISPLAY_NAMES if name == self.value)


@dataclass(frozen=True)
class Label:
    """A label kind with an optional grade. The field names are stored."""

    kind: LabelKind
    grade: str | None = None

    @property
    def marked(self) -> bool | None:
        """The binary class, or None if the kind is neither MARKED nor UNMARKED."""
        return self.kind.marked


@dataclass(frozen=True)
class LabelVocabulary:
    """The choices of a label config, which take precedence over the built-in words."""

    marked: Sequence[str] = ()
    """The choices that mean marked. Two or more choices are grades, mildest first."""
    unmarked: Sequence[str] = ()
    unusable: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The choice that each alias stands for."""

    @property
    def grades(self) -> Sequence[str]:
        """The grade names, mildest first; empty if there is only one marked choice."""
        return self.marked if len(self.marked) > 1 else ()

    def parse_label(self, word: str) -> Label | None:
        """Parse a choice or a built-in word, or return None if `word` is neither.

        A built-in grade gets the spelling of the only choice with the same severity, if any.
        """
        if label := self.parse_choice(word):
            return label
        if severity := parse_severity(word):
            matches = [grade for grade in self.grades if parse_severity(grade) == severity]
            return Label(LabelKind.MARKED, matches[0] if len(matches) == 1 else word.strip())
        kind = infer_label_kind([word])
        return Label(kind) if kind else None

    def parse_choice(self, word: str) -> Label | None:
        """Parse a choice or its alias, preferring an exact match to a normalized match."""
        labels = {
            choice: Label(LabelKind.MARKED, choice if self.grades else None)
            for choice in self.marked
        }
        labels |= dict.fromkeys(self.unmarked, Label(LabelKind.UNMARKED))
        labels |= dict.fromkeys(self.unusable, Label(LabelKind.UNUSABLE))
        labels |= {
            alias: labels[choice] for alias, choice in self.aliases.items() if choice in labels
        }
        if word in labels:
            return labels[word]
        normalized_labels = {normalize_text(choice): label for choice, label in labels.items()}
        return normalized_labels.get(normalize_text(word))


def get_label_name(marked: bool) -> str:
    """Return "marked" or "unmarked"."""
    return LabelKind.from_marked(marked).value


@lru_cache(1024)
def normalize_text(text: str) -> str:
    """Apply NFKC and case folding, and replace separators between words with spaces."""
    return re.sub(r"[\s_]+|(?<=\w)-", " ", unicodedata.normalize("NFKC", text).casefold()).strip()


def infer_label_kind(names: Iterable[str]) -> LabelKind | None:
    """Return the kind of the first name that is a built-in word, or None if there is none."""
    for name in names:
        if is_unusable_word(name):
            return LabelKind.UNUSABLE
        if (marked := parse_binary_label(name)) is not None:
            return LabelKind.from_marked(marked)
    return None


@lru_cache(1024)
def parse_binary_label(word: str) -> bool | None:
    """Return True for marked or any grade, False for unmarked, and None for any other word."""
    word = normalize_text(word)
    negation = _NEGATION_PATTERN.fullmatch(word)
    if word in _UNMARKED_WORDS or word in _NO_WORDS or (negation and negation[1] in _MARKED_WORDS):
        return False
    return True if word in _MARKED_WORDS or word in _YES_WORDS or parse_severity(word) else None


@lru_cache(1024)
def parse_severity(word: str) -> int | None:
    """Return 1 for mild, 2 for moderate, 3 for severe, and None for any other word."""
    stem = re.sub(rf"{_TOOTH_MARK_PATTERN}|[度():,]", "", normalize_text(word)).strip()
    for severity, pattern in enumerate(_SEVERITY_PATTERNS, start=1):
        if re.fullmatch(pattern, stem):
            return severity
    return None


def is_unusable_word(word: str) -> bool:
    """Return whether `word` is a built-in word for an unusable photo."""
    return normalize_text(word) in _UNUSABLE_WORDS


def is_tooth_mark_term(word: str) -> bool:
    """Return whether `word` means marked and names tooth marks, unlike "yes" or "mild"."""
    word = normalize_text(word)
    return parse_binary_label(word) is True and (
        word in _MARKED_WORDS or contains_tooth_mark_name(word)
    )


def contains_tooth_mark_name(text: str) -> bool:
    """Return whether `text` contains a name of the sign, as "Tooth marks (0/1)" does."""
    return bool(re.search(_TOOTH_MARK_PATTERN, normalize_text(text)))


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` is empty, or is a missing value marker of R, pandas or Excel."""
    return normalize_text(cell) in _MISSING_VALUES
