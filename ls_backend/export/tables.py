"""Serializes the export's rows as CSV, as an Excel workbook and as COCO."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from ls_backend.annotations.types import format_annotator_name
from ls_backend.export.rows import ExportRow
from ls_backend.i18n import ENGLISH, Language
from ls_backend.label_config.schema import LabelSchema
from wsmial_core.boxes import BoxSource
from wsmial_core.labels.vocabulary import normalize_text
from wsmial_core.messages import msg

type Cell = str | int | float | None
type Table = Sequence[Sequence[Cell]]

TABLE_FILE_NAMES = ("labels.csv", "labels.xlsx", "coco.json")
MARK_CLASS_NAME = "Tooth mark"
COLUMNS = (
    msg("file"),
    msg("label"),
    msg("probability"),
    msg("source"),
    msg("boxes"),
    msg("task"),
    msg("note"),
    msg("grade"),
    msg("patient"),
    msg("model_label"),
)
_KEY_COLUMN = msg("photo_key")
_COLUMN_WIDTHS = {"A": 32, "B": 11, "C": 11, "D": 11, "G": 48, "H": 11, "I": 11, "J": 12}
_COCO_CATEGORY_ID = 1
_FORMULA_PREFIX = re.compile(r"[\t\r]|[\s\x00-\x1f]*[-+=@]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
# Characters that are invalid in XML, and literal text that resembles XLSX's `_xHHHH_` escape.
_XLSX_UNSAFE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MAX_CELL_LENGTH = 32_767  # In UTF-16 code units.
_TRUNCATION_SUFFIX = msg(" [cut: labels.csv has it all]")


def serialize_tables(
    rows: Sequence[ExportRow],
    schema: LabelSchema,
    annotator_names: Mapping[int, str],
    language: Language = ENGLISH,
) -> dict[str, bytes]:
    """Return the content of each of `TABLE_FILE_NAMES`. Only the workbook is in `language`."""
    table = build_table(rows, schema.other_questions, annotator_names)
    contents = serialize_csv(table), serialize_xlsx(table, language), serialize_coco(rows)
    return dict(zip(TABLE_FILE_NAMES, contents, strict=True))


def build_table(
    rows: Sequence[ExportRow], question_names: Sequence[str], annotator_names: Mapping[int, str]
) -> Table:
    """Build the header and the cells: `COLUMNS`, one per question and per annotator, the key.

    Args:
        rows: The export's rows.
        question_names: The label config's other questions. A question that was removed from the
            config also gets a column if it has answers.
        annotator_names: The display name of each annotator id.
    """
    answered_names = (name for row in rows for name in row.other_answers)
    question_columns = list(dict.fromkeys([*question_names, *answered_names]))
    annotator_ids = sorted({annotator_id for row in rows for annotator_id in row.annotator_labels})
    annotator_columns = [
        msg("doctor: {name}", name=format_annotator_name(annotator_id, annotator_names))
        for annotator_id in annotator_ids
    ]
    header = _deduplicate_headers([*COLUMNS, *question_columns, *annotator_columns, _KEY_COLUMN])
    table: list[Sequence[Cell]] = [header]
    for row in rows:
        boxes = [
            {**mark.box.in_percent(), "source": _format_box_source(mark.source)}
            for mark in row.boxes
        ]
        table.append(
            [
                row.file,
                row.label,
                None if row.probability is None else round(row.probability, 4),
                row.source,
                json.dumps(boxes),
                row.task_id,
                row.note,
                row.grade,
                row.patient,
                row.model_label,
                *map(row.other_answers.get, question_columns),
                *map(row.annotator_labels.get, annotator_ids),
                row.photo_key,
            ]
        )
    return table


def serialize_csv(table: Table) -> bytes:
    """Serialize `table` as UTF-8 CSV, with formulas escaped."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_csv_cell, row) for row in table)
    # Without the byte order mark, Excel decodes Chinese names with the system code page.
    return buffer.getvalue().encode("utf-8-sig", errors="replace")


def serialize_xlsx(table: Table, language: Language) -> bytes:
    """Serialize `table` as a workbook, with its messages translated to `language`."""
    workbook, buffer = Workbook(write_only=True), io.BytesIO()
    sheet = workbook.create_sheet(language.translate(msg("labels")))
    sheet.freeze_panes = "B2"
    for column, width in _COLUMN_WIDTHS.items():
        sheet.column_dimensions[column].width = width
    header = _deduplicate_headers([language.translate(str(cell)) for cell in table[0]])
    for row in (header, *table[1:]):
        sheet.append(
            [
                _build_text_cell(sheet, cell, language) if isinstance(cell, str) else cell
                for cell in row
            ]
        )
    workbook.save(buffer)
    return buffer.getvalue()


def serialize_coco(rows: Sequence[ExportRow]) -> bytes:
    """Serialize the rows that have an image size as COCO JSON, with boxes in pixels."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for row in rows:
        if row.size is None:
            continue
        image_id = len(images) + 1
        images.append(
            {
                "id": image_id,
                "file_name": row.file,
                "width": row.size[0],
                "height": row.size[1],
                "label": row.label,
                "probability": row.probability,
                "source": row.source,
                "grade": row.grade,
                "photo_key": row.photo_key,
            }
        )
        for mark in row.boxes:
            left, top, right, bottom = mark.box.to_pixels(row.size)
            bbox = [round(value, 1) for value in (left, top, right - left, bottom - top)]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": _COCO_CATEGORY_ID,
                    "bbox": bbox,
                    "area": round(bbox[2] * bbox[3], 1),
                    "iscrowd": 0,
                    "source": _format_box_source(mark.source),
                }
            )
    categories = [{"id": _COCO_CATEGORY_ID, "name": MARK_CLASS_NAME}]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    return json.dumps(document).encode()


def _format_box_source(source: BoxSource) -> str:
    """Return "person" or "model". These formats attribute an accepted box to the model."""
    return BoxSource.MODEL.value if source is BoxSource.ACCEPTED else source.value


def _deduplicate_headers(headers: Sequence[str]) -> list[str]:
    """Number each header that equals an earlier one or the last one, after `normalize_text`."""
    unique_headers, used_headers = [], {normalize_text(headers[-1])}
    for header in headers[:-1]:
        candidates = (f"{header} ({number})" if number > 1 else header for number in count(1))
        unique_header = next(
            candidate for candidate in candidates if normalize_text(candidate) not in used_headers
        )
        used_headers.add(normalize_text(unique_header))
        unique_headers.append(unique_header)
    return [*unique_headers, headers[-1]]


def _format_csv_cell(cell: Cell) -> Cell:
    # CSV has no cell types, so only a leading apostrophe prevents formula evaluation.
    if (
        isinstance(cell, str)
        and _FORMULA_PREFIX.match(cell)
        and not _NEGATIVE_NUMBER.fullmatch(cell)
    ):
        return f"'{cell}"
    return f"{cell:.4f}" if isinstance(cell, float) else cell


def _build_text_cell(sheet: Any, text: str, language: Language) -> Any:
    """Translate, escape and truncate `text`, so that Excel displays it as text."""
    text = language.translate(text).encode(errors="replace").decode()
    text = _XLSX_UNSAFE_CHARACTER.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(encoded_text := text.encode("utf-16-le")) > 2 * _MAX_CELL_LENGTH:
        suffix = language.translate(_TRUNCATION_SUFFIX)
        byte_count = 2 * (_MAX_CELL_LENGTH - len(suffix))
        text = encoded_text[:byte_count].decode("utf-16-le", errors="ignore") + suffix
    if not (_FORMULA_PREFIX.match(text) or text.startswith("#") or text.isdigit()):
        return text
    cell = WriteOnlyCell(sheet, text)
    # With `quotePrefix`, the cell remains text even after a user edits it.
    cell.data_type, cell.quotePrefix = "s", True
    return cell
