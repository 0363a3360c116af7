"""Conversion of numeric cells to text."""

import pytest

from wsmial_core.labels.spreadsheets.number_format import format_number


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (17, "General", "17"),
        (7, "000", "007"),
        (1234, "000", "1234"),
        (7, "#00", "07"),
        (7, '"IMG_"0000".jpg"', "IMG_0007.jpg"),
        (7, r"\P000;[Red]\-0", "P007"),
        (7, '"P"General', "P7"),
        (26007, r"00\-000", "26-007"),
        (1, "0_ ", "1"),
        (0, "0;-0;;@", "0"),
        (0, '"yes";;"no"', "0"),
        (1, "0.00", "1"),
        (1234, "#,##0", "1234"),
        (0.1999, "0%", "0.1999"),
        (7, "@", "7"),
        (46023, "yyyy/m/d", "2026-01-01"),
        (10**12, "yyyy/m/d", "1000000000000"),
    ],
)
def test_format_number__displays_identifiers_and_keeps_quantities(value, format_code, expected):
    assert format_number(float(value), format_code) == expected
