"""Builds the export's rows: each file's label, its source, its boxes and explanatory notes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ls_backend.annotations.types import (
    Annotation,
    compute_consensus,
    format_annotator_name,
    select_box_annotation,
    select_votes,
)
from ls_backend.export.inputs import ExportInput
from ls_backend.label_config.schema import LabelSchema
from wsmial_core.boxes import BoxSource, SourcedBox
from wsmial_core.labels.vocabulary import LabelKind
from wsmial_core.labels.votes import Consensus
from wsmial_core.messages import join_clauses, join_list, join_sentences, msg

PERSON_SOURCE = msg("person")
MODEL_SOURCE = msg("model")


@dataclass(frozen=True)
class ExportRow:
    """One file's row. Its texts are translatable messages.

    Attributes:
        file: The file's name.
        task_id: The id of its task, or None if it was not imported.
        size: The upright photo's width and height in pixels, or None if it was not read.
        label: "marked", "unmarked" or None.
        probability: The model's probability that the photo is marked.
        source: `PERSON_SOURCE`, `MODEL_SOURCE`, or None if neither has answered.
        boxes: The boxes, whose source may differ from the label's.
        note: Explains a missing label or an irregularity.
        grade: The grade of a marked photo.
        patient: The patient id.
        model_label: The model's label. In the model's rows it is the grade, if any, so that an
            edited grade is detected when the table is imported again.
        other_answers: The answers to the other questions, by control name.
        annotator_labels: The label or grade that each annotator gave, by annotator id.
        photo_key: The content key, by which an import finds the photo after a rename.
    """

    file: str
    task_id: int | None
    size: tuple[int, int] | None
    label: str | None
    probability: float | None
    source: str | None
    boxes: Sequence[SourcedBox]
    note: str | None = None
    grade: str | None = None
    patient: str | None = None
    model_label: str | None = None
    other_answers: Mapping[str, str] = field(default_factory=dict)
    annotator_labels: Mapping[int, str] = field(default_factory=dict)
    photo_key: str | None = None


def build_rows(
    inputs: Sequence[ExportInput], schema: LabelSchema, annotator_names: Mapping[int, str]
) -> list[ExportRow]:
    """Build one row per input, in the same order.

    Args:
        inputs: All files of the export, since some notes depend on other rows.
        schema: Supplies the project's spelling of predicted grades.
        annotator_names: The display name of each annotator id.
    """
    rows = [_build_row(export_input, schema, annotator_names) for export_input in inputs]
    labels_by_patient: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.patient and row.label and row.source == PERSON_SOURCE:
            labels_by_patient[row.patient].add(row.label)
    replaced_files = {export_input.file for export_input in inputs if export_input.replaced}
    for index, (export_input, row) in enumerate(zip(inputs, rows, strict=True)):
        notes = [row.note] if row.note else []
        if export_input.file in replaced_files:
            notes.append(
                msg("The file was replaced under the same name; this is the earlier photo.")
                if export_input.replaced
                else msg("The file was replaced under the same name; this is the newer photo.")
            )
        if row.patient and len(labels_by_patient[row.patient]) > 1:
            notes.append(msg("Conflicting answers for this patient: both marked and unmarked."))
        rows[index] = replace(row, note=join_sentences(*notes) or None)
    return rows


def _build_row(
    export_input: ExportInput, schema: LabelSchema, annotator_names: Mapping[int, str]
) -> ExportRow:
    consensus, prediction = compute_consensus(export_input.annotations), export_input.prediction
    predicted_label = _format_binary_label(prediction.marked)
    row = ExportRow(
        export_input.file,
        export_input.task_id,
        export_input.size,
        label=None,
        probability=prediction.probability,
        source=None,
        boxes=(),
        note=join_sentences(
            *_generate_notes(export_input, consensus),
            *(overwrite.describe(annotator_names) for overwrite in export_input.overwrites),
        ),
        patient=export_input.patient,
        photo_key=export_input.photo_key,
    )
    if consensus:
        votes = select_votes(export_input.annotations)
        return replace(
            row,
            label=_format_binary_label(consensus.marked),
            source=PERSON_SOURCE,
            boxes=_select_boxes(export_input, consensus),
            grade=consensus.grade,
            model_label=predicted_label,
            other_answers=_format_other_answers(votes, annotator_names),
            annotator_labels=_format_annotator_labels(votes),
        )
    # A skipped photo gets no predicted label, since an annotator could not assess it.
    if export_input.skipped or predicted_label is None:
        return row
    question = schema.question
    grade = question.normalize_grade(prediction.grade) if question else prediction.grade
    return replace(
        row,
        label=predicted_label,
        source=MODEL_SOURCE,
        boxes=[SourcedBox(box, BoxSource.MODEL) for box in prediction.boxes],
        grade=grade,
        model_label=grade or predicted_label,
    )


def _format_binary_label(marked: bool | None) -> str | None:
    return None if marked is None else LabelKind.from_marked(marked).display_name


def _format_annotator_labels(votes: Sequence[Annotation]) -> dict[int, str]:
    labels_by_annotator: dict[int, list[str]] = defaultdict(list)
    for vote in votes:
        if isinstance(vote.annotator_id, int):
            labels_by_annotator[vote.annotator_id].append(vote.display_label)
    return {
        annotator_id: join_clauses(dict.fromkeys(labels))
        for annotator_id, labels in labels_by_annotator.items()
    }


def _format_other_answers(
    votes: Sequence[Annotation], annotator_names: Mapping[int, str]
) -> dict[str, str]:
    """Return a cell per question. Differing answers are listed by annotator, not aggregated."""
    cells = {}
    for question_name in dict.fromkeys(name for vote in votes for name in vote.other_answers):
        answers = [
            (vote.annotator_id, vote.other_answers[question_name])
            for vote in votes
            if question_name in vote.other_answers
        ]
        if len({text for _, text in answers}) == 1:
            cells[question_name] = answers[0][1]
        else:
            cells[question_name] = " | ".join(
                f"{format_annotator_name(annotator_id, annotator_names)}: {text}"
                for annotator_id, text in answers
            )
    return cells


def _select_boxes(export_input: ExportInput, consensus: Consensus) -> list[SourcedBox]:
    """Select the annotator's boxes or, for a marked photo with none, the model's."""
    annotation = select_box_annotation(export_input.annotations, consensus)
    boxes = [SourcedBox(box, BoxSource.PERSON) for box in annotation.drawn_boxes]
    if not consensus.marked:
        return boxes
    boxes += [SourcedBox(box, BoxSource.ACCEPTED) for box in annotation.accepted_boxes]
    return boxes or [SourcedBox(box, BoxSource.MODEL) for box in export_input.model_boxes]


def _generate_notes(export_input: ExportInput, consensus: Consensus | None) -> Iterator[str]:
    problem, import_problem = export_input.problem, export_input.import_problem
    if consensus:
        yield from _generate_consensus_notes(export_input.annotations, consensus)
    elif any(annotation.kind is LabelKind.COPIED for annotation in export_input.annotations):
        yield msg("Its annotation is a copy of a prediction, not a person's answer.")
    if export_input.skipped:
        yield msg("Also skipped once.") if consensus else msg("Skipped, and never answered.")
    elif not (consensus or export_input.prediction.label or problem or import_problem):
        yield msg("Not answered, and there is no model yet.")
    if import_problem:
        yield msg("The file could not be imported: {reason}", reason=import_problem)
    if problem:
        yield problem


def _generate_consensus_notes(
    annotations: Sequence[Annotation], consensus: Consensus
) -> Iterator[str]:
    votes = select_votes(annotations)
    if consensus.kind is LabelKind.UNUSABLE:
        yield msg("Unusable photo.")
    for reason in dict.fromkeys(filter(None, (vote.unreadable_reason for vote in votes))):
        yield msg("An answer cannot be read. {reason}", reason=reason)
    if consensus.has_disagreement:
        labels = join_list(sorted(vote.display_label for vote in votes))
        yield msg("Doctors disagree: {answers}.", answers=labels)
    if consensus.is_tie:
        yield msg("It is a tie, so there is no label.")
    if consensus.is_grade_tie:
        yield msg("It is a tie of grades, so there is no grade.")
    is_unmarked = consensus.kind is LabelKind.UNMARKED
    if is_unmarked and select_box_annotation(annotations, consensus).drawn_boxes:
        yield msg("A box was drawn, though the answer is unmarked.")
