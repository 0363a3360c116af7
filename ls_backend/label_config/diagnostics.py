"""Messages that explain how a label config is interpreted, or why it is ambiguous."""

from collections.abc import Iterable, Sequence

from ls_backend.label_config.box_control import BoxControl
from ls_backend.label_config.mapping import NO_BOX, ChoiceMapping, format_quoted_list
from ls_backend.label_config.parser import Control, Option
from ls_backend.label_config.question import (
    Question,
    is_possible_question,
    iter_candidate_questions,
)
from wsmial_core.labels.vocabulary import LabelKind
from wsmial_core.messages import join_clauses, join_lines, join_list, join_sentences, msg

_RENAME_FIX = msg(
    "In Label Studio, open Settings > Labeling Interface. Name the answers Tooth-marked, Not "
    "tooth-marked and Unusable photo, or None, Mild and Severe, and the box Tooth mark. To keep "
    "your own words, ask whoever installed this to run `wsmial doctor`."
)


def describe_question(
    question: Question | None,
    box_control: BoxControl | None,
    unusable_choices: Sequence[tuple[str, Option]],
    mapping: ChoiceMapping,
) -> list[str]:
    """Describe, line by line, the label of each choice. The arguments are `LabelSchema` fields."""
    lines: list[str] = []
    options = list(box_control.labels if box_control else ())
    if question:
        lines.append(msg("The question {name!r} is read as:", name=question.name))
        for option, label in question.option_labels:
            description = label.kind.display_name
            if label.grade:
                description = msg(
                    "{kind}, grade {rank} of {count}",
                    kind=description,
                    rank=question.grades.index(label.grade) + 1,
                    count=len(question.grades),
                )
            lines.append(_format_entry(option.value, description))
        lines += [
            _format_entry(option.value, msg("not understood")) for option in question.unmapped
        ]
        options += question.control.all_options
    else:
        lines.append(msg("A photo with a box is read as marked, and one without as unmarked."))
    for control_name, option in unusable_choices:
        lines.append(
            msg(
                "{word!r} in {question!r} makes a photo unusable, whatever else is said.",
                word=option.value,
                question=control_name,
            )
        )
        options.append(option)
    current_names = {NO_BOX, *(name for option in options for name in option.names)}
    lines += [
        msg(
            "{word!r} is not among these choices. Earlier answers with it are read as {kind}.",
            word=choice,
            kind=kind.display_name,
        )
        for choice in mapping.choices
        if choice not in current_names and (kind := mapping.get_kind([choice]))
    ]
    return lines


def describe_box_control(box_control: BoxControl | None) -> list[str]:
    """Describe, line by line, which boxes are tooth marks and whether they are prefilled."""
    if box_control is None:
        return [msg("The form has no rectangle that is clearly a tooth mark, so none is read.")]
    labels = _format_options(box_control.labels)
    lines: list[str] = [msg("Boxes labelled {labels} are read as tooth marks.", labels=labels)]
    if box_control.required_questions:
        lines.append(
            msg(
                "Boxes are not pre-filled: the form requires {questions} for each box, so Submit "
                'would be refused until every one was answered. Remove required="true" there to '
                "have them pre-filled.",
                questions=join_list(box_control.required_questions),
            )
        )
    return lines


def explain_unmapped_choices(
    question: Question, mapping: ChoiceMapping, project_id: int | None
) -> str:
    """Build the error message for `question.unmapped`, with a command for each kind of label.

    Each command lists all choices, because an option of `wsmial setup` replaces its earlier values.
    """
    options_by_kind = {
        LabelKind.MARKED: question.marked,
        LabelKind.UNMARKED: question.unmarked,
        LabelKind.UNUSABLE: question.unusable,
    }
    classified_names = {
        name for options in options_by_kind.values() for option in options for name in option.names
    }
    choices_by_kind = {
        kind.value: (
            *(option.value for option in options),
            *(choice for choice in getattr(mapping, kind) if choice not in classified_names),
        )
        for kind, options in options_by_kind.items()
    }
    unmapped_choices = tuple(option.value for option in question.unmapped)
    commands = []
    for kind, choices in choices_by_kind.items():
        new_mapping = ChoiceMapping(**choices_by_kind | {kind: choices + unmapped_choices})
        command = f"{_format_setup_command(project_id)} {new_mapping.to_cli_options()}"
        commands.append(_format_entry(LabelKind(kind).display_name, command))
    problem = msg(
        "It is unclear what {words} means in the question {name!r}, so such answers cannot be "
        "read.",
        words=_format_options(question.unmapped),
        name=question.name,
    )
    fix = msg(
        "Give each choice to --marked (from the mildest to the most severe), --unmarked or "
        "--unusable. To read {pronoun} as\n{commands}",
        pronoun=msg("them all") if len(unmapped_choices) > 1 else msg("it"),
        commands=join_lines(commands),
    )
    return join_sentences(problem, fix.with_web_text(_RENAME_FIX))


def explain_ambiguous_config(
    controls: Sequence[Control],
    box_labels: Sequence[Option],
    mapping: ChoiceMapping,
    project_id: int | None,
) -> str:
    """Build the error message for a config in which nothing clearly holds the label.

    Args:
        controls: The controls that may hold the label. If empty, the box labels are ambiguous.
        box_labels: All rectangle labels of the config.
        mapping: The user's explicit mapping.
        project_id: The project's id, for the suggested commands.
    """
    setup_command = _format_setup_command(project_id)
    if not controls:
        problem = msg(
            "It is unclear which of the box labels {labels} is a tooth mark.",
            labels=_format_options(box_labels),
        )
        fix = msg("State it with `{setup} --marked LABEL`.", setup=setup_command)
        return join_sentences(problem, fix.with_web_text(_RENAME_FIX))
    descriptions = (
        msg(
            "{name} ({choices})",
            name=control.name,
            choices=_format_options(control.all_options) or control.tag,
        )
        for control in controls
    )
    problem = msg(
        "It is unclear which choices mean tooth-marked and not, in: {questions}.",
        questions=join_clauses(descriptions),
    )
    fix = msg(
        "State the choices with `{setup} --marked CHOICE --unmarked CHOICE`, repeating --marked "
        "from the mildest grade to the most severe, and --unusable for a photo of no use. Or enter "
        "{params} as extra params on Label Studio's Model page.",
        setup=setup_command,
        params=ChoiceMapping(marked=("CHOICE",), unmarked=("CHOICE",)).to_json(),
    )
    sentences = [problem, fix.with_web_text(_RENAME_FIX)]
    candidates = list(iter_candidate_questions(controls, mapping))
    if sum(bool(question.marked and question.unmarked) for question in candidates) > 1:
        sentences.append(
            msg(
                "Where questions share their choices, put a Header with the words 'tooth marks' "
                "above the right one."
            )
        )
    has_grades = any(option.severity for question in candidates for option in question.marked)
    if box_labels and not any(map(is_possible_question, controls)) and not has_grades:
        boxes_only_fix = msg(
            "Only if none of these questions is about tooth marks, and doctors box every marked "
            "photo, give `--marked BOX_LABEL --unmarked '{no_box}'`.",
            no_box=NO_BOX,
        )
        sentences.append(boxes_only_fix.with_web_text(""))
    return join_sentences(*sentences)


def _format_setup_command(project_id: int | None) -> str:
    return f"wsmial setup --project {project_id or 'ID'}"


def _format_entry(name: str, text: str) -> str:
    return msg("  {name}: {text}", name=name, text=text)


def _format_options(options: Iterable[Option]) -> str:
    return format_quoted_list(option.value for option in options)
