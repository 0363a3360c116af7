"""Reads an Excel 97-2003 workbook (.xls)."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path

import xlrd
from xlrd.biffh import XLRDError
from xlrd.compdoc import CompDocError

from wsmial_core.labels.spreadsheets.number_format import format_number
from wsmial_core.labels.spreadsheets.sheet import Sheet, SheetBuilder, check_cell_count

_VISIBLE = 0
_VALUE_TYPES = {xlrd.XL_CELL_TEXT, xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE, xlrd.XL_CELL_BOOLEAN}


def read_xls(file: Path) -> Iterator[Sheet]:
    """Yield the visible worksheets.

    Raises:
        ValueError: The file is damaged, encrypted or in another format.
    """
    try:
        # `on_demand` and `ragged_rows` prevent the allocation of every sheet's full rectangle.
        with xlrd.open_workbook(
            str(file),
            logfile=io.StringIO(),
            use_mmap=False,
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
        ) as workbook:
            builder, cell_count = SheetBuilder(file), 0
            for index in range(workbook.nsheets):
                worksheet = workbook.sheet_by_index(index)
                cell_count += sum(map(worksheet.row_len, range(worksheet.nrows)), worksheet.nrows)
                check_cell_count(file, cell_count)
                if worksheet.visibility == _VISIBLE:
                    _read_worksheet(worksheet, workbook, builder)
                    yield builder.build_sheet(worksheet.name)
                workbook.unload_sheet(index)
    except (XLRDError, CompDocError, struct.error, AssertionError, TypeError) as error:
        raise ValueError(error) from error


def _read_worksheet(
    worksheet: xlrd.sheet.Sheet, workbook: xlrd.Book, builder: SheetBuilder
) -> None:
    for row_index in range(worksheet.nrows):
        cells = {
            column_index: text
            for column_index, cell_type in enumerate(worksheet.row_types(row_index))
            if cell_type in _VALUE_TYPES
            and (text := _format_cell(worksheet.cell(row_index, column_index), workbook))
        }
        builder.add_row(row_index + 1, cells)
    for start_index, end_index, column_index, _ in worksheet.merged_cells:
        builder.add_merged_range(range(start_index + 1, end_index + 1), column_index)


def _format_cell(cell: xlrd.sheet.Cell, workbook: xlrd.Book) -> str:
    if cell.ctype == xlrd.XL_CELL_TEXT:
        return str(cell.value)
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return str(bool(cell.value))
    number_format = workbook.format_map.get(workbook.xf_list[cell.xf_index or 0].format_key)
    format_code = (number_format and number_format.format_str) or "General"
    return format_number(float(cell.value), format_code, is_1904=bool(workbook.datemode))
