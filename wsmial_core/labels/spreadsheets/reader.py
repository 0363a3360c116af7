"""Reads a CSV file or a workbook as sheets of text."""

import csv
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

from wsmial_core.errors import WsmialError
from wsmial_core.labels.spreadsheets.sheet import (
    MAX_TABLE_BYTES,
    Sheet,
    check_cell_count,
    check_row_count,
)
from wsmial_core.messages import msg
lazy from wsmial_core.labels.spreadsheets.ods import read_ods
lazy from wsmial_core.labels.spreadsheets.xls import read_xls
lazy from wsmial_core.labels.spreadsheets.xlsx import read_xlsx

_DELIMITERS = ",;\t"
# Excel can save every one of its 1,048,576 rows, even if they are empty.
_MAX_LINE_COUNT = 1_100_000
# `zipfile` raises RuntimeError for encryption, and for an unsupported compression method.
_WORKBOOK_ERRORS = (
    BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ExpatError,
    ValueError,
    LookupError,
    ArithmeticError,
)


def read_sheets(file: Path, encoding: str) -> list[Sheet]:
    """Read the visible sheets of a workbook, or one sheet per candidate delimiter of a CSV file.

    Args:
        file: The table. Its suffix determines the format.
        encoding: The text encoding of a CSV file.

    Raises:
        WsmialError: The file is too large, or cannot be decoded or parsed.
    """
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise WsmialError(
            msg(
                "{file} is over {limit} MB. Keep two columns only.",
                file=file,
                limit=MAX_TABLE_BYTES // 10**6,
            )
        )
    match file.suffix.lower():
        case ".xlsx" | ".xlsm":
            sheets = read_xlsx(file)
        case ".ods":
            sheets = read_ods(file)
        case ".xls":
            sheets = read_xls(file)
        case ".xlsb":
            raise WsmialError(
                msg("{file} is a binary workbook (.xlsb). Save it as .xlsx or as CSV.", file=file)
            )
        case _:
            return list(_read_csv(file, encoding))
    try:
        return list(sheets)
    except _WORKBOOK_ERRORS as error:
        raise WsmialError(
            msg(
                "{file} cannot be opened as a workbook ({error}). Save it again as .xlsx, without "
                "a password, or as CSV.",
                file=file,
                error=error,
            )
        ) from None


def _read_csv(file: Path, encoding: str) -> Iterator[Sheet]:
    try:
        text = file.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise WsmialError(
            msg(
                "{file} cannot be read in the encoding {encoding}. Save it as 'CSV UTF-8', or "
                "name its encoding: --encoding gbk for Chinese Excel, --encoding utf-16 for "
                "'Unicode Text'.",
                file=file,
                encoding=encoding,
            )
        ) from error
    check_row_count(file, text.count("\n"), _MAX_LINE_COUNT)
    check_cell_count(file, sum(map(text.count, _DELIMITERS)))
    stream = io.StringIO(text)
    for delimiter in [character for character in _DELIMITERS if character in text] or ",":
        stream.seek(0)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        rows = {}
        try:
            for row_number, row in enumerate(reader, start=1):
                # An empty row consists of delimiters, which are text to the other candidates.
                if "".join(row).strip(_DELIMITERS):
                    rows[row_number] = row
                    check_row_count(file, len(rows))
        except csv.Error as error:
            raise WsmialError(
                msg(
                    "{file}, row {number}: {error}. Save it as CSV.",
                    file=file,
                    number=reader.line_num,
                    error=error,
                )
            ) from None
        yield Sheet(file, rows)
