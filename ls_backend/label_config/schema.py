"""The interpretation of a label config, derived from its structure instead of fixed tag names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ls_backend.label_config.box_control import (
    BoxControl,
    find_box_control,
    select_box_label_controls,
)
from ls_backend.label_config.diagnostics import (
    describe_box_control,
    describe_question,
    explain_ambiguous_config,
    explain_unmapped_choices,
)
from ls_backend.label_config.mapping import NO_BOX, ChoiceHistory, ChoiceMapping
from ls_backend.label_config.parser import (
    ConfigError,
    Control,
    LabelConfig,
    Option,
    parse_label_config,
)
from ls_backend.label_config.question import Question, find_question, is_possible_question
from wsmial_core.labels.vocabulary import Label, LabelKind, LabelVocabulary
from wsmial_core.messages import join_list, msg

_CHOICE_TAGS = ("choices", "taxonomy")
_QUESTION_TAGS = (*_CHOICE_TAGS, "textarea", "rating", "number", "datetime")


@dataclass(frozen=True)
class LabelSchema:
    """How a project's annotations map to labels and boxes.

    Attributes:
        image_name: The name of the Image tag that displays the photo.
        data_key: The field of a task's data that holds the photo's URL.
        question: The control that holds the label. If None, any tooth mark box means marked.
        box_control: The control for tooth mark boxes. If None, no boxes are read or prefilled.
        controls: All controls by name.
        other_data_keys: The other fields of a task's data that Label Studio requires on import.
        mapping: The user's explicit mapping.
        history: The previous history merged with this config's choices. Store it, and pass it to
            the next `parse_schema` call for the project.
        unusable_choices: The options of other questions that are mapped to unusable, each with its
            control's name. They override the label.
    """

    image_name: str
    data_key: str
    question: Question | None
    box_control: BoxControl | None
    controls: Mapping[str, Control] = field(default_factory=dict)
    other_data_keys: tuple[str, ...] = ()
    mapping: ChoiceMapping = field(default_factory=ChoiceMapping)
    history: ChoiceHistory = field(default_factory=ChoiceHistory)
    unusable_choices: tuple[tuple[str, Option], ...] = ()

    @property
    def grades(self) -> tuple[str, ...]:
        """The grade names from mildest to most severe; empty if the config asks for no grade."""
        return self.question.grades if self.question else ()

    @property
    def other_questions(self) -> list[str]:
        """The names of the questions that do not hold the label."""
        question_name = self.question and self.question.name
        return [
            control.name
            for control in self.controls.values()
            if control.tag in _QUESTION_TAGS and control.name != question_name
        ]

    @property
    def vocabulary(self) -> LabelVocabulary:
        """The question's choices, for parsing labels from other sources such as a table."""
        if self.question is None:
            return LabelVocabulary()
        groups = self.question.marked, self.question.unmarked, self.question.unusable
        marked, unmarked, unusable = ([option.value for option in group] for group in groups)
        aliases = {
            option.alias: option.value for group in groups for option in group if option.alias
        }
        return LabelVocabulary(marked, unmarked, unusable, aliases)

    def describe_choices(self) -> list[str]:
        """Describe for the user, line by line, how each choice and box is interpreted."""
        lines = describe_question(
            self.question, self.box_control, self.unusable_choices, self.mapping
        )
        lines += describe_box_control(self.box_control)
        if self.other_questions:
            lines.append(
                msg("Exported as answered: {questions}.", questions=join_list(self.other_questions))
            )
        return lines

    def validate_choices(self, project_id: int | None = None) -> None:
        """Raise `ConfigError` if a choice of the question has no label.

        The schema remains usable in that case: only annotations with such a choice are unreadable.

        Args:
            project_id: The project's id, for the commands that the error suggests.
        """
        if self.question and self.question.unmapped:
            raise ConfigError(explain_unmapped_choices(self.question, self.mapping, project_id))

    def build_task_data(self, image_url: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Build a task's `data`, with an empty value for each required key that `fields` lacks."""
        data: dict[str, Any] = {}
        defaults = {key.partition("[")[0]: [] if "[" in key else "" for key in self.other_data_keys}
        for key, value in {**defaults, **fields, self.data_key: image_url}.items():
            *parent_keys, leaf_key = key.split(".")
            node = data
            for parent_key in parent_keys:
                node = node.setdefault(parent_key, {})
            node[leaf_key] = value
        return data


def parse_schema(
    xml: str,
    mapping: ChoiceMapping | None = None,
    history: ChoiceHistory | None = None,
    project_id: int | None = None,
) -> LabelSchema:
    """Parse a label config's XML, and interpret it with `build_schema`."""
    return build_schema(parse_label_config(xml), mapping, history, project_id)


def build_schema(
    config: LabelConfig,
    mapping: ChoiceMapping | None = None,
    history: ChoiceHistory | None = None,
    project_id: int | None = None,
) -> LabelSchema:
    """Find the controls that hold the label and the boxes.

    Args:
        config: The config's structure, parsed from XML or inferred from an export.
        mapping: The labels of choices that the built-in vocabulary lacks or would misclassify.
        history: The `history` of the project's previous schema.
        project_id: The project's id, for the commands that errors suggest.

    Raises:
        ConfigError: The config has no suitable control or is ambiguous, or `mapping` has a choice
            twice.
    """
    mapping = mapping or ChoiceMapping()
    _validate_mapping(mapping)
    controls = [control for control in config.controls if control.to_name in config.images]
    choice_controls = [
        control for control in controls if control.tag in _CHOICE_TAGS and not control.is_per_region
    ]
    box_labels = [
        label for control in select_box_label_controls(controls) for label in control.options
    ]
    if not choice_controls and not box_labels:
        raise ConfigError(
            msg(
                "The labelling config needs an Image with Choices, a Taxonomy or RectangleLabels. "
                "Add them under Settings > Labeling Interface, or let `wsmial setup` make a "
                "project."
            )
        )
    is_labeled_by_boxes = NO_BOX in mapping.unmarked
    candidates = [
        control
        for control in choice_controls
        if not is_labeled_by_boxes or is_possible_question(control)
    ]
    question = find_question(candidates, mapping, box_labels)
    if question:
        controls = [control for control in controls if control.to_name == question.control.to_name]
    box_control = find_box_control(controls, mapping)
    controls_by_name = {control.name: control for control in config.controls}
    if box_control and not is_labeled_by_boxes:
        candidates += _find_unsupported_questions(config.controls, choice_controls)
    if question:
        image_name = question.control.to_name
    elif box_control and not candidates:
        image_name = controls_by_name[box_control.name].to_name
    else:
        raise ConfigError(explain_ambiguous_config(candidates, box_labels, mapping, project_id))
    data_key = _get_data_key(config, image_name)
    return LabelSchema(
        image_name,
        data_key,
        question,
        box_control,
        controls=controls_by_name,
        other_data_keys=tuple(key for key in config.data_keys if key != data_key),
        mapping=mapping,
        history=_update_history(history or ChoiceHistory(), question, box_control),
        unusable_choices=tuple(_find_unusable_choices(choice_controls, question, mapping)),
    )


def _validate_mapping(mapping: ChoiceMapping) -> None:
    for choice in mapping.choices:
        if mapping.choices.count(choice) > 1:
            raise ConfigError(
                msg("The choice {word!r} is stated twice. Give it one meaning, once.", word=choice)
            )


def _get_data_key(config: LabelConfig, image_name: str) -> str:
    if not re.fullmatch(r"\$[^$\s]+", config.images[image_name]):
        raise ConfigError(
            msg(
                'The Image {image!r} must show one field of the task, as in value="$image".',
                image=image_name,
            )
        )
    return config.images[image_name][1:]


def _find_unusable_choices(
    choice_controls: Sequence[Control], question: Question | None, mapping: ChoiceMapping
) -> Iterator[tuple[str, Option]]:
    question_options = question.unusable if question else ()
    question_names = {name for option in question_options for name in option.names}
    for control in choice_controls:
        for option in control.all_options:
            if any(
                name in mapping.unusable and name not in question_names for name in option.names
            ):
                yield control.name, option


def _find_unsupported_questions(
    controls: Sequence[Control], choice_controls: Sequence[Control]
) -> list[Control]:
    """Find other controls, such as a Rating, that may hold the label.

    If there is one, the absence of boxes does not imply that a photo is unmarked.
    """
    return [
        control
        for control in controls
        if control.tag in _QUESTION_TAGS and control not in choice_controls
        if not control.is_per_region and is_possible_question(control)
    ]


def _update_history(
    history: ChoiceHistory, question: Question | None, box_control: BoxControl | None
) -> ChoiceHistory:
    if question:
        labels = {option.path: label for option, label in question.option_labels}
        history = history.merge(question.name, labels)
    if box_control:
        labels = {option.path: Label(LabelKind.MARKED) for option in box_control.labels}
        history = history.merge(box_control.name, labels)
    return history
