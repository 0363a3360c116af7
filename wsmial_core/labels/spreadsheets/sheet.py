"""The sparse form of a worksheet or a CSV file, and the limits on what a file may expand to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from wsmial_core.errors import WsmialError
from wsmial_core.messages import Message, msg

MAX_TABLE_BYTES = 50_000_000
MAX_ROW_COUNT = 50_000
"""The limit on the non-empty rows of a sheet."""
MAX_CELL_COUNT = 5_000_000
"""The limit on the cells of a file, including the empty cells that precede a value in its row."""
_HEADER_SEARCH_ROW_COUNT = 20


@dataclass(frozen=True)
class Sheet:
    """The cells of a worksheet or a CSV file, as text."""

    file: Path
    rows: dict[int, list[str]]
    """The non-empty rows by 1-based number, in ascending order. Their lengths can differ."""
    name: str | None = None
    """The worksheet's name, or None for a CSV file."""

    def __str__(self) -> str:
        if self.name:
            return msg("{file}, sheet {name!r}", file=self.file, name=self.name)
        return str(self.file)

    @property
    def header_candidates(self) -> dict[int, list[str]]:
        """The leading rows. The header is not always the first, since a title can precede it."""
        return dict(islice(self.rows.items(), _HEADER_SEARCH_ROW_COUNT))

    def iterate_rows_below(self, row_number: int) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the cells of each non-empty row after `row_number`."""
        return ((number, row) for number, row in self.rows.items() if number > row_number)


class SheetBuilder:
    """Builds the sheets of one workbook in turn, and checks the limits before each allocation.

    Attributes:
        file: The workbook.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._rows: dict[int, list[str]] = {}
        self._merged_ranges: list[tuple[range, int]] = []
        self._cell_count = self._character_count = 0

    def add_row(self, row_number: int, cells: Mapping[int, str]) -> None:
        """Add the non-empty `cells`, given by 0-based column index, to a 1-based row."""
        if not cells:
            return
        width = max(cells) + 1
        self._count_cells(width, sum(map(len, cells.values())))
        row = self._rows.setdefault(row_number, [])
        row += [""] * (width - len(row))
        for column_index, text in cells.items():
            row[column_index] = text
        check_row_count(self.file, len(self._rows))

    def add_merged_range(self, row_numbers: range, column_index: int) -> None:
        """Make the cell in the first of `row_numbers` apply to the others, as a patient id does."""
        self._merged_ranges.append((row_numbers, column_index))

    def build_sheet(self, name: str) -> Sheet:
        """Return the rows that were added since the previous call."""
        last_row_number = max(self._rows, default=0)
        for row_numbers, column_index in self._merged_ranges:
            first_row = self._rows.get(row_numbers.start, [])
            if column_index < len(first_row) and (text := first_row[column_index]):
                numbers = range(row_numbers.start + 1, min(row_numbers.stop, last_row_number + 1))
                self._count_cells(len(numbers))
                for row_number in filter(self._rows.__contains__, numbers):
                    self.add_row(row_number, {column_index: text})
        sheet = Sheet(self.file, dict(sorted(self._rows.items())), name)
        self._rows, self._merged_ranges = {}, []
        return sheet

    def _count_cells(self, cell_count: int, character_count: int = 0) -> None:
        self._cell_count += cell_count
        self._character_count += character_count
        check_cell_count(self.file, self._cell_count)
        if self._character_count > MAX_TABLE_BYTES:
            raise build_size_error(self.file, msg("too much text"))


def check_row_count(file: Path, row_count: int, limit: int = MAX_ROW_COUNT) -> None:
    """Raise `WsmialError` if `row_count` exceeds `limit`."""
    if row_count > limit:
        raise build_size_error(file, msg("over {limit:,} rows", limit=limit))


def check_cell_count(file: Path, cell_count: int) -> None:
    """Raise `WsmialError` if `cell_count` exceeds `MAX_CELL_COUNT`."""
    if cell_count > MAX_CELL_COUNT:
        raise build_size_error(file, msg("over {limit:,} cells", limit=MAX_CELL_COUNT))


def build_size_error(file: Path, excess: Message) -> WsmialError:
    """Build the error for a `file` that exceeds the limit that `excess` describes."""
    return WsmialError(
        msg(
            "{file} contains {excess}. Copy only the rows and columns with labels to a new file.",
            file=file,
            excess=excess,
        )
    )
