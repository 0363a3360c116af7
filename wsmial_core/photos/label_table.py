"""Converts the rows of a label table to votes. The table is a clinic's, or a wsmial export."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import attach_key
from wsmial_core.labels.spreadsheets.reader import read_sheets
from wsmial_core.labels.spreadsheets.sheet import Sheet
from wsmial_core.labels.tables import ColumnNames, Table, find_tables, get_cell
from wsmial_core.labels.vocabulary import (
    Label,
    LabelKind,
    LabelVocabulary,
    contains_tooth_mark_name,
    is_missing_value,
    is_unusable_word,
    normalize_text,
)
from wsmial_core.labels.votes import LabelSet, VoteCollector
from wsmial_core.messages import format_truncated_list, join_sentences, msg

Record = Mapping[str, str]
"""The cells of one row, by the roles of `ColumnNames.get_headers_by_role`."""

# The range of every model's decision threshold.
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.2, 0.5
_MODEL_ROWS_NOTE = msg(
    "Left out {count} rows that the model labelled. To make one count, change its source to person."
)
_CORRECTED_ROWS_NOTE = msg(
    "Took {count} rows that were changed after the export as a person's answers: {items}."
)
_CONFLICTING_GRADES_NOTE = msg(
    "The grade does not fit the label in {count} rows, and was ignored: {items}."
)
_UNKNOWN_GRADES_NOTE = msg("Ignored unknown grades: {items}. Use light, moderate or severe.")
_REPLACED_ROWS_NOTE = msg(
    "Left out the labels of {count} photos whose files now have other content: {items}. If you "
    "only edited those photos, delete the table's photo_key column."
)
# The export's note on a replaced photo, in both languages. Release 0.2 exported no photo_key.
_EARLIER_PHOTO_NOTES = ("under the same name; this is the earlier photo", "本行是较早的照片")
_TOTAL_ROWS_NOTE = msg("Ignored the totals in: {items}.")
_TOTAL_PATTERN = re.compile(r"((grand |sub ?)?totals?|sum|(合|总|總|小|共) *[计計]|汇总) ?:?")
_LETTER_PATTERN = re.compile(r"[^\W\d_]")
_CHINESE_SOURCE_NAMES = {"人工": "person", "模型": "model"}


def read_labels(table: Path, photos: Collection[str], encoding: str = "utf-8") -> dict[str, bool]:
    """Read binary labels from a table, and log its notes as warnings.

    Args:
        table: A CSV file or a workbook.
        photos: The photo names that the rows can refer to, as `list_photos` returns.
        encoding: The text encoding of a CSV file.

    Returns:
        Whether each photo is marked, by name. Rows with an empty label are omitted.

    Raises:
        WsmialError: The table is invalid, or has no labels.
    """
    collector = VoteCollector(photos)
    add_table(collector, read_sheets(table, encoding), ColumnNames())
    label_set = collector.build_label_set()
    require_labels(label_set, table)
    for note in label_set.notes:
        logging.getLogger(__name__).warning("%s: %s", table, note)
    return label_set.labels


def require_labels(label_set: LabelSet, source: Path) -> None:
    """Raise a `WsmialError` that names `source` if no photo is labeled or unusable."""
    if not label_set.has_labels:
        advice = join_sentences(*label_set.notes) or msg("Add rows such as: photo.jpg,marked")
        raise WsmialError(msg("{source} has no labels. {advice}", source=source, advice=advice))


def add_table(
    collector: VoteCollector,
    sheets: Sequence[Sheet],
    columns: ColumnNames,
    labels_required: bool = True,
) -> None:
    """Add the rows of the first sheet that has the required columns to `collector`.

    Args:
        collector: Receives the votes, patient ids and notes.
        sheets: The sheets of one file.
        columns: The headers that the user specified.
        labels_required: If False, a table with only file and patient columns is accepted.

    Raises:
        WsmialError: A column is missing or ambiguous, or a row is invalid.
    """
    table, *ignored_tables = find_tables(sheets, columns, collector.matcher, labels_required)
    for sheet_name in filter(None, (ignored.sheet.name for ignored in ignored_tables)):
        note = msg(
            "Read only the sheet {name!r}. Copy into it any labels from: {items}.",
            name=table.sheet.name,
        )
        collector.add_note(note, sheet_name)
    if "label" not in table.column_indices:
        note = msg(
            "{sheet} has no label column, so only its patients were read. If one of {headers} "
            "holds labels, name it with --label-column NAME.",
            sheet=table.sheet,
            headers=format_truncated_list(list(filter(None, table.headers))),
        )
        collector.add_note(note)
    elif not columns.label:
        _require_unambiguous_label_column(table, collector.vocabulary)
    source = str(table.sheet)
    for row_number, row in table.iterate_rows():
        record, location = table.build_record(row), msg("row {number}", number=row_number)
        if _is_total_row(row) and not collector.matcher.find_matches(record["file"]):
            collector.add_note(_TOTAL_ROWS_NOTE, location)
        else:
            add_record(collector, record, source, location)


def add_record(
    collector: VoteCollector,
    record: Record,
    source: str,
    location: str,
    *,
    is_vote: bool = False,
    annotator_id: int | str | None = None,
) -> None:
    """Add the label and the patient id of one row to `collector`.

    Args:
        collector: Receives the vote, the patient id and any notes.
        record: The row's cells by role. Only "file" is required.
        source: The file or sheet, for messages.
        location: The position in `source`, for messages, such as "row 7".
        is_vote: Whether the label may contradict the photo's earlier votes without an error.
        annotator_id: The annotator of the vote. It applies only if `is_vote` is True.

    Raises:
        WsmialError: The label or the photo is unknown, or the row contradicts an earlier row.
    """
    full_location = msg("{source}, {location}", source=source, location=location)
    is_replaced = any(note in record.get("note", "") for note in _EARLIER_PHOTO_NOTES)
    reference = attach_key(record["file"], record.get("photo key"), is_replaced=is_replaced)
    label = _parse_human_label(collector, record, full_location, location)
    if collector.matcher.is_replaced(reference):
        if label:
            collector.add_note(_REPLACED_ROWS_NOTE, record["file"])
        return
    matches = collector.matcher.find_matches(reference)
    # An unlabeled or unusable photo may be absent from the photo directory.
    if (not label and len(matches) != 1) or (label == Label(LabelKind.UNUSABLE) and not matches):
        return
    name = collector.matcher.resolve_name(reference, full_location)
    if patient := normalize_patient_id(record.get("patient", "")):
        collector.add_patient(name, patient, full_location)
    if label and is_vote:
        collector.add_vote(name, label, location, annotator_id)
    elif label:
        collector.add_consistent_vote(name, label, source, location)


def normalize_patient_id(cell: str) -> str:
    """Convert full-width digits and remove digit group separators; return "" if missing."""
    patient_id = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3})", "", cell))
    return "" if is_missing_value(patient_id) else patient_id


def _is_total_row(row: Sequence[str]) -> bool:
    """Return whether the first cell that is not a number is a word for a total."""
    first_word = next((cell for cell in filter(None, row) if _LETTER_PATTERN.search(cell)), "")
    return bool(_TOTAL_PATTERN.fullmatch(normalize_text(first_word)))


def _require_unambiguous_label_column(table: Table, vocabulary: LabelVocabulary) -> None:
    """Reject a generic header, such as "label", whose column contradicts a tooth mark column.

    The generic column may describe a disease, or may be the consensus of the other columns.
    """
    label_index = table.column_indices["label"]
    is_export = {"source", "probability"} <= table.column_indices.keys()
    if is_export or contains_tooth_mark_name(table.headers[label_index]):
        return
    rival_indices = {
        index for index, header in enumerate(table.headers) if contains_tooth_mark_name(header)
    }
    parse_label = cache(vocabulary.parse_label)
    for row_number, row in table.iterate_rows() if rival_indices else ():
        label = parse_label(get_cell(row, label_index))
        for index in filter(rival_indices.__contains__, range(len(row))):
            rival_label = parse_label(get_cell(row, index))
            is_contradicted = rival_label and not (label and label.kind is rival_label.kind)
            if is_contradicted and not _is_total_row(row):
                raise WsmialError(
                    msg(
                        "{sheet}: both {header!r} and {rival_header!r} could be the label column, "
                        "and they differ in row {number}. Choose one with --label-column NAME.",
                        sheet=table.sheet,
                        header=table.headers[label_index],
                        rival_header=table.headers[index],
                        number=row_number,
                    )
                )


def _parse_human_label(
    collector: VoteCollector, record: Record, full_location: str, location: str
) -> Label | None:
    """Return the row's label, or None if it is missing or is an unedited model prediction."""
    vocabulary, word = collector.vocabulary, record.get("label", "")
    label = vocabulary.parse_label(word)
    if not label and word.isdecimal():  # A workbook's number format can pad it with zeros.
        label = vocabulary.parse_label(word.lstrip("0") or "0")
    if not label and not is_missing_value(word):
        raise WsmialError(
            msg(
                "{location}: the label {word!r} is unknown. Use marked/unmarked, yes/no, 1/0, "
                "none/light/moderate/severe, unusable, or NA for no label.",
                location=full_location,
                word=word,
            )
        )
    label_source = normalize_text(record.get("source", ""))
    label_source = _CHINESE_SOURCE_NAMES.get(label_source, label_source)
    first_note = re.split("[.。]", record.get("note", ""))[0]
    if not label and label_source == "person" and is_unusable_word(first_note):
        return Label(LabelKind.UNUSABLE)
    if label and label_source == "model" and _is_edited_prediction(label, record, vocabulary):
        collector.add_note(_CORRECTED_ROWS_NOTE, record["file"])
        return label  # The grade column still contains the model's grade.
    graded_label = _merge_grade(collector, label, record.get("grade", ""), location)
    if graded_label and label_source == "model":
        model_label = vocabulary.parse_label(record.get("model label", ""))
        model_grade = model_label.grade if model_label else None
        if model_grade and graded_label.grade not in (None, model_grade):
            collector.add_note(_CORRECTED_ROWS_NOTE, record["file"])
            return graded_label
        collector.add_note(_MODEL_ROWS_NOTE, location)
        return None
    # In an export, a label without a source was typed into a row that had no label.
    if label and not label_source and {"source", "probability"} <= record.keys():
        collector.add_note(_CORRECTED_ROWS_NOTE, record["file"])
    return graded_label


def _merge_grade(
    collector: VoteCollector, label: Label | None, grade_cell: str, location: str
) -> Label | None:
    """Add the grade in `grade_cell` to a `label` that has no grade, unless the two conflict."""
    grade_label = collector.vocabulary.parse_label(grade_cell)
    if not grade_label:
        if label and label.marked and not is_missing_value(grade_cell):
            collector.add_note(_UNKNOWN_GRADES_NOTE, grade_cell)
    elif not label or grade_label.kind is not label.kind:
        collector.add_note(_CONFLICTING_GRADES_NOTE, location)
    elif not label.grade:
        return grade_label
    return label


def _is_edited_prediction(label: Label, record: Record, vocabulary: LabelVocabulary) -> bool:
    """Return whether `label`, in a row whose source is the model, cannot be the model's output."""
    if model_label := vocabulary.parse_label(record.get("model label", "")):
        return label.kind is not model_label.kind or label.grade not in (None, model_label.grade)
    if label.marked is None or (label.grade and "grade" not in record):
        return True
    cell = record.get("probability", "").replace(",", ".")
    try:
        probability = float(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return False
    return probability < _MIN_THRESHOLD if label.marked else _MAX_THRESHOLD < probability <= 1
