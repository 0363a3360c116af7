"""Reads an OpenDocument spreadsheet (.ods)."""

from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from wsmial_core.labels.spreadsheets.archive import Event, XmlArchive, skip_element
from wsmial_core.labels.spreadsheets.number_format import format_number
from wsmial_core.labels.spreadsheets.sheet import Sheet, SheetBuilder, build_size_error
from wsmial_core.messages import msg

_CELL_TAGS = ("table-cell", "covered-table-cell")
# LibreOffice's limit.
_MAX_COLUMN_COUNT = 16_384
# Longer runs of spaces are layout, and are shortened.
_MAX_SPACE_COUNT = 32


def read_ods(file: Path) -> Iterator[Sheet]:
    """Yield the visible sheets."""
    with ZipFile(file) as archive:
        events, builder = (
            XmlArchive(file, archive).iterate_events("content.xml"),
            SheetBuilder(file),
        )
        style_name, hidden_style_names = "", set()
        for tag, attributes, _ in events:
            if tag == "style":
                style_name = attributes.get("style:name", "")
            elif tag == "table-properties" and attributes.get("table:display") == "false":
                hidden_style_names.add(style_name)
            elif tag == "table" and attributes.get("table:style-name") in hidden_style_names:
                skip_element(events)
            elif tag == "table":
                _read_table(events, builder)
                yield builder.build_sheet(attributes.get("table:name", ""))


def _read_table(events: Iterator[Event], builder: SheetBuilder) -> None:
    row_number = 1
    for tag, attributes, _ in events:
        if tag == "/table":
            break
        if tag == "table-row":
            repeat_count = _parse_count(attributes, "table:number-rows-repeated")
            # LibreOffice fills a sheet with repeated empty rows, which must not be expanded.
            if cells := _read_row(events, builder, row_number):
                for offset in range(repeat_count):
                    builder.add_row(row_number + offset, cells)
            row_number += repeat_count


def _read_row(events: Iterator[Event], builder: SheetBuilder, row_number: int) -> dict[int, str]:
    cells, column_index = dict[int, str](), 0
    for tag, attributes, _ in events:
        if tag == "/table-row":
            break
        if tag in _CELL_TAGS:
            end_index = column_index + _parse_count(attributes, "table:number-columns-repeated")
            if text := _format_cell(_read_paragraphs(events), attributes):
                if end_index > _MAX_COLUMN_COUNT:
                    raise build_size_error(builder.file, msg("too many cells"))
                cells |= dict.fromkeys(range(column_index, end_index), text)
                if (row_count := _parse_count(attributes, "table:number-rows-spanned")) > 1:
                    row_numbers = range(row_number, row_number + row_count)
                    builder.add_merged_range(row_numbers, column_index)
            column_index = end_index
    return cells


def _read_paragraphs(events: Iterator[Event]) -> str:
    """Consume a cell, and return its displayed text without comments and drawings."""
    paragraphs = []
    for tag, _, _ in events:
        if tag.startswith("/"):
            break
        if tag == "p":
            paragraphs.append("".join(_iterate_text_runs(events)))
        else:
            skip_element(events)
    return "\n".join(paragraphs)


def _iterate_text_runs(events: Iterator[Event]) -> Iterator[str]:
    for tag, attributes, text in events:
        yield text
        if tag == "/p":
            return
        if tag == "s":
            yield " " * min(_parse_count(attributes, "text:c"), _MAX_SPACE_COUNT)


def _format_cell(displayed_text: str, attributes: dict[str, str]) -> str:
    """Convert a cell to text by the rules of `format_number`."""
    match value_type := attributes.get("office:value-type"):
        case "float" | "percentage" | "currency":
            value = float(attributes["office:value"])
            text = format_number(value)
            is_identifier = (
                value_type == "float"
                and value.is_integer()
                and text in "".join(filter(str.isdecimal, displayed_text))
                and not set(displayed_text) & set(".,\xa0\u202f")
            )
            return displayed_text if is_identifier else text
        case "boolean" | "date":
            return attributes[f"office:{value_type}-value"]
    if attributes.get("calcext:value-type") == "error":
        return ""
    return attributes.get("office:string-value", displayed_text)


def _parse_count(attributes: dict[str, str], name: str) -> int:
    return max(int(attributes.get(name, 1)), 1)
