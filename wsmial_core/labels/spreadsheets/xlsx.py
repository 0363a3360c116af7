"""Reads an Office Open XML workbook (.xlsx, .xlsm)."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import column_index_from_string, coordinate_to_tuple
from openpyxl.utils.escape import unescape

from wsmial_core.labels.spreadsheets.archive import Event, XmlArchive, skip_element
from wsmial_core.labels.spreadsheets.number_format import format_number
from wsmial_core.labels.spreadsheets.sheet import Sheet, SheetBuilder

_TRUE_VALUES = ("1", "true")


def read_xlsx(file: Path) -> Iterator[Sheet]:
    """Yield the visible worksheets."""
    with ZipFile(file) as archive:
        workbook, builder = _Workbook(XmlArchive(file, archive)), SheetBuilder(file)
        for name, member_name in workbook.member_names.items():
            workbook.read_worksheet(member_name, builder)
            yield builder.build_sheet(name)


class _Workbook:
    """The parts that all worksheets share.

    Attributes:
        member_names: The archive member of each visible worksheet, by sheet name.
    """

    def __init__(self, archive: XmlArchive) -> None:
        self._archive, self._is_1904 = archive, False
        self.member_names: dict[str, str] = {}
        worksheet_targets = {
            attributes["Id"]: posixpath.normpath(posixpath.join("/xl", attributes["Target"]))[1:]
            for tag, attributes, _ in archive.iterate_events("xl/_rels/workbook.xml.rels")
            if tag == "Relationship" and attributes["Type"].endswith("/worksheet")
        }
        for tag, attributes, _ in archive.iterate_events("xl/workbook.xml"):
            if tag == "workbookPr" and attributes.get("date1904") in _TRUE_VALUES:
                self._is_1904 = True
            elif tag == "sheet" and attributes.get("state", "visible") == "visible":
                for name, value in attributes.items():
                    if name.endswith(":id") and value in worksheet_targets:
                        self.member_names[attributes["name"]] = worksheet_targets[value]
        events = self._iterate_optional_member("xl/sharedStrings.xml")
        self._strings = [_read_text(events, "/si") for tag, _, _ in events if tag == "si"]
        self._format_codes = _read_format_codes(self._iterate_optional_member("xl/styles.xml"))

    def read_worksheet(self, member_name: str, builder: SheetBuilder) -> None:
        """Add the rows and the merged ranges of a worksheet to `builder`."""
        events, row_number = self._archive.iterate_events(member_name), 0
        for tag, attributes, _ in events:
            if tag == "row":
                row_number = int(attributes.get("r", row_number + 1))
                builder.add_row(row_number, self._read_row(events))
            elif tag == "mergeCell":
                first_cell, _, last_cell = attributes["ref"].partition(":")
                first_row_number, column_number = coordinate_to_tuple(first_cell)
                last_row_number, _ = coordinate_to_tuple(last_cell or first_cell)
                row_numbers = range(first_row_number, last_row_number + 1)
                builder.add_merged_range(row_numbers, column_number - 1)

    def _iterate_optional_member(self, name: str) -> Iterator[Event]:
        return self._archive.iterate_events(name) if self._archive.has_member(name) else iter(())

    def _read_row(self, events: Iterator[Event]) -> dict[int, str]:
        cells, column_number = {}, 0
        for tag, attributes, _ in events:
            if tag == "/row":
                break
            if tag == "c":
                letters = attributes.get("r", "").rstrip("0123456789")
                column_number = column_index_from_string(letters) if letters else column_number + 1
                if value := _read_text(events, "/c"):
                    cells[column_number - 1] = self._format_cell(value, attributes)
        return {index: text for index, text in cells.items() if text}

    def _format_cell(self, value: str, attributes: dict[str, str]) -> str:
        match attributes.get("t", "n"):
            case "s":
                return self._strings[int(value)]
            case "n":
                format_code = self._format_codes.get(attributes.get("s", "0"), "General")
                return format_number(float(value), format_code, is_1904=self._is_1904)
            case "b":
                return str(value in _TRUE_VALUES)
            case "e":
                return ""
        return value


def _read_text(events: Iterator[Event], end_tag: str) -> str:
    """Consume a cell or a shared string through `end_tag`, and return its value or text runs."""
    value, runs = "", []
    for tag, _, text in events:
        if tag == end_tag:
            break
        if tag == "/v":
            value = text
        elif tag == "/t":
            runs.append(text)
        elif tag == "rPh":  # A phonetic guide.
            skip_element(events)
    value = "".join(runs) or value
    return unescape(value) if "_x" in value else value


def _read_format_codes(events: Iterator[Event]) -> dict[str, str]:
    """Return the number format of each cell style, by the style's index as a cell states it."""
    codes_by_id = {str(format_id): code for format_id, code in BUILTIN_FORMATS.items()}
    format_ids = []
    for tag, attributes, _ in events:
        if tag in ("cellStyleXfs", "dxfs"):  # Named styles and conditional formats.
            skip_element(events)
        elif tag == "numFmt":
            codes_by_id[attributes["numFmtId"]] = attributes.get("formatCode", "General")
        elif tag == "xf":
            format_ids.append(attributes.get("numFmtId", "0"))
    return {
        str(index): codes_by_id.get(format_id, "General")
        for index, format_id in enumerate(format_ids)
    }
