"""Mappings from choices to labels: the user's explicit one, and the history of earlier configs."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

from pydantic import BaseModel

from ls_backend.label_config.parser import ChoicePath
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.messages import join_list, msg

NO_BOX = "no box"
"""Mapping this to unmarked makes the boxes determine the label, despite other questions."""


@dataclass(frozen=True)
class ChoiceMapping:
    """The choices that a user has explicitly mapped to each kind of label.

    It is stored in the backend record's extra params. `marked` is ordered from the mildest grade to
    the most severe.
    """

    marked: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()
    unusable: tuple[str, ...] = ()

    @classmethod
    def from_extra_params(cls, extra_params: object) -> Self:
        """Parse a JSON string or a dict that has one choice, or a list, under each field name."""
        params = parse_extra_params(extra_params)
        return cls(*(_parse_choices(params.get(field.name)) for field in fields(cls)))

    @property
    def choices(self) -> tuple[str, ...]:
        """All mapped choices."""
        return (*self.marked, *self.unmarked, *self.unusable)

    def get_kind(self, names: Iterable[str]) -> LabelKind | None:
        """Return the kind of label of the first mapped name, or None if no name is mapped."""
        choices_by_kind = {
            LabelKind.MARKED: self.marked,
            LabelKind.UNMARKED: self.unmarked,
            LabelKind.UNUSABLE: self.unusable,
        }
        kinds = (
            kind for name in names for kind, choices in choices_by_kind.items() if name in choices
        )
        return next(kinds, None)

    def to_json(self) -> str:
        """Serialize the non-empty fields as extra params."""
        params = {name: choices for name, choices in asdict(self).items() if choices}
        return json.dumps(params, ensure_ascii=False)

    def to_cli_options(self) -> str:
        """Format the mapping as shell-quoted options of `wsmial setup`."""
        pairs = ((name, choice) for name, choices in asdict(self).items() for choice in choices)
        return " ".join(f"--{name} {shlex.quote(choice)}" for name, choice in pairs)

    def merge(self, newer: ChoiceMapping) -> ChoiceMapping:
        """Replace each field that `newer` sets, and remove its choices from the other fields."""
        field_pairs = zip(asdict(self).values(), asdict(newer).values(), strict=True)
        return ChoiceMapping(
            *(
                new_choices
                or tuple(choice for choice in old_choices if choice not in newer.choices)
                for old_choices, new_choices in field_pairs
            )
        )


class ChoiceHistory(BaseModel, frozen=True):
    """The label that each choice had when it was last in the project's label config.

    Renaming a choice does not update existing annotations, so they are interpreted with this.

    Attributes:
        controls: Labels by control name, and then by formatted choice path.
    """

    controls: dict[str, dict[str, Label]] = {}

    def get_label(self, control_name: str, path: ChoicePath) -> Label | None:
        """Return the recorded label of a choice, if any."""
        return self.controls.get(control_name, {}).get(format_choice_path(path))

    def merge(self, control_name: str, labels: Mapping[ChoicePath, Label]) -> ChoiceHistory:
        """Return a copy in which `labels` override the entries of one control."""
        new_entries = {format_choice_path(path): label for path, label in labels.items()}
        entries = self.controls.get(control_name, {}) | new_entries
        return ChoiceHistory(controls=self.controls | {control_name: entries})


def parse_extra_params(extra_params: object) -> dict[str, object]:
    """Parse a backend record's extra params, which are free text. Ignore all but a JSON object."""
    try:
        params = json.loads(extra_params) if isinstance(extra_params, str) else extra_params
    except ValueError:
        return {}
    return params if isinstance(params, dict) else {}


def format_choice_path(path: Iterable[str]) -> str:
    """Format a choice path as "parent / child"."""
    return " / ".join(path)


def format_quoted_list(words: Iterable[str]) -> str:
    """Join the quoted words into a translatable list."""
    return join_list(msg("{word!r}", word=word) for word in words)


def _parse_choices(value: object) -> tuple[str, ...]:
    choices = value if isinstance(value, list) else [value]
    return tuple(str(choice) for choice in choices if choice not in (None, ""))
