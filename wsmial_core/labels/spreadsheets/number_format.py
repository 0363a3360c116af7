"""Converts a numeric cell to text."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from openpyxl.styles.numbers import is_date_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

# Excel's limit. It also bounds the work for each cell.
_MAX_FORMAT_LENGTH = 255
_TOKEN_PATTERN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|.', re.IGNORECASE | re.DOTALL)
_DIGIT_PLACEHOLDERS = ("0", "#")
# Fractions, digit groups, percentages, exponents, fills, text and conditional sections.
_QUANTITY_PREFIXES = (*".,%?/Ee*@", "[<", "[>", "[=")


def format_number(value: float, format_code: str = "General", *, is_1904: bool = False) -> str:
    """Return an identifier as it is displayed, and any other number as its exact value.

    Args:
        value: The stored number. Workbooks store integers as floats, so 17.0 becomes "17".
        format_code: The cell's number format. With `000` or `"P"000`, 7 becomes "007" or "P007".
            With a date format, the result is an ISO 8601 date.
        is_1904: Whether the workbook's dates count from 1904.
    """
    format_code = format_code[:_MAX_FORMAT_LENGTH]
    if _is_date_format(format_code):
        with suppress(OverflowError, ValueError):  # The value is not in the range of dates.
            epoch: datetime = MAC_EPOCH if is_1904 else WINDOWS_EPOCH
            return str(from_excel(value, epoch)).removesuffix(" 00:00:00")
    if not value.is_integer():
        return str(value)
    digits = str(int(value))
    if value < 0 or not (template := _parse_identifier_format(format_code)):
        return digits
    literals, min_digit_count = template
    # Digits fill the placeholders from the right, and the first placeholder takes the excess.
    digits, text = digits.zfill(min_digit_count), literals[-1]
    for literal in reversed(literals[1:-1]):
        digits, text = digits[:-1], literal + digits[-1:] + text
    return literals[0] + digits + text


_is_date_format = lru_cache(256)(is_date_format)


@lru_cache(256)
def _parse_identifier_format(format_code: str) -> tuple[list[str], int] | None:
    """Return the literals around the digit placeholders, and the minimum number of digits.

    Returns:
        None if the format's first section has no placeholder, or displays a quantity.
    """
    literals, min_digit_count = [""], 0
    for token in _TOKEN_PATTERN.findall(format_code):
        if token == ";":
            break
        if token.startswith(_QUANTITY_PREFIXES):
            return None
        if token in _DIGIT_PLACEHOLDERS or token.lower() == "general":
            literals.append("")
            min_digit_count += bool(min_digit_count or token == "0")
        elif not token.startswith(("[", "_")):  # A color or padding adds no text.
            literals[-1] += token[1:-1] if token.startswith('"') else token[-1]
    return (literals, min_digit_count) if len(literals) > 1 else None
