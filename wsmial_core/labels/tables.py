"""Locates the header row and the columns of a label table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoMatcher
from wsmial_core.labels.spreadsheets.sheet import Sheet
from wsmial_core.labels.vocabulary import TOOTH_MARK_NAMES, normalize_text
from wsmial_core.messages import join_list, join_messages, msg
from wsmial_core.photos.folder import PHOTO_SUFFIXES

# The part of a sheet that is searched for the names of photos.
_SAMPLE_ROW_COUNT, _SAMPLE_COLUMN_COUNT = 50, 200

# Each tuple is in order of priority. It starts with the English and Chinese headers of wsmial's
# export, so that a column that the user adds to an export cannot take precedence.
FILE_HEADERS = (
    "file",
    "照片文件",
    "filename",
    "file name",
    "image",
    "photo",
    "path",
    "文件",
    "文件名",
    "图片",
    "照片",
)
LABEL_HEADERS = (
    "label",
    "齿痕判断",
    "marked",
    "tooth marked",
    "class",
    "标签",
    "齿痕",
    *TOOTH_MARK_NAMES,
)
GRADE_HEADERS = ("grade", "齿痕分级", "齿痕程度", "severity", "程度", "分级")
PATIENT_HEADERS = ("patient", "患者编号", "patient id", "患者", "病人编号")
_EXPORT_HEADERS = {
    "source": ("source", "标注来源"),
    "probability": ("probability", "齿痕概率"),
    "model label": ("model label", "模型判断"),
    "note": ("note", "备注"),
}
# The apostrophe that prevents a spreadsheet from evaluating a cell as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[-=+@\t\r])")


@dataclass(frozen=True)
class ColumnNames:
    """The column headers that the user specified. None selects the built-in headers."""

    file: str | None = None
    label: str | None = None
    patient: str | None = None
    """An empty string disables the patient column."""

    def get_headers_by_role(self) -> dict[str, Sequence[str]]:
        """Return the normalized headers that are accepted for each role, in order of priority."""
        default_label_headers = [*LABEL_HEADERS, *GRADE_HEADERS]
        headers: dict[str, Sequence[str]] = {
            "file": [normalize_text(self.file)] if self.file else FILE_HEADERS,
            "label": [normalize_text(self.label)] if self.label else default_label_headers,
            "photo key": ("photo key", "照片校验码"),
        }
        if self.patient != "":
            headers["patient"] = [normalize_text(self.patient)] if self.patient else PATIENT_HEADERS
        # These columns describe the main label, and not a column such as one annotator's labels.
        if headers["label"][0] in default_label_headers:
            headers["grade"] = GRADE_HEADERS
            headers |= _EXPORT_HEADERS
        return headers


@dataclass(frozen=True)
class Table:
    """A sheet whose header has been located."""

    sheet: Sheet
    header_row: int
    """The 1-based number of the header row."""
    column_indices: dict[str, int]
    """The 0-based column index by role."""

    @property
    def headers(self) -> list[str]:
        """The cells of the header row."""
        return self.sheet.rows[self.header_row]

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based number and the cells of each non-empty row below the header."""
        return self.sheet.iterate_rows_below(self.header_row)

    def build_record(self, row: Sequence[str]) -> dict[str, str]:
        """Return the cells of `row` by role."""
        return {role: get_cell(row, index) for role, index in self.column_indices.items()}


def get_cell(row: Sequence[str], column_index: int) -> str:
    """Return a cell's text, which is empty beyond the end of `row`."""
    return _FORMULA_ESCAPE.sub("", row[column_index]).strip() if column_index < len(row) else ""


def find_tables(
    sheets: Sequence[Sheet], columns: ColumnNames, matcher: PhotoMatcher, labels_required: bool
) -> list[Table]:
    """Return a table for each sheet that has the required columns, best match first.

    Args:
        sheets: The sheets of one file.
        columns: The headers that the user specified.
        matcher: Identifies the file column by its cells, unless `columns` specifies it.
        labels_required: If False, a patient column can replace the label column.

    Raises:
        WsmialError: No sheet has the required columns, or a required column is ambiguous.
    """
    required_roles = ["file", "label", "patient"] if columns.patient else ["file", "label"]
    role_sets = [required_roles]
    if not (labels_required or columns.label):
        role_sets.append(["file", "patient"])
    candidates_by_sheet = [list(_iterate_candidates(sheet, columns)) for sheet in sheets]
    for roles in role_sets:
        tables = [
            table
            for candidates in candidates_by_sheet
            if (table := _select_table(candidates, roles, None if columns.file else matcher))
        ]
        if tables:
            return sorted(tables, key=lambda table: not _has_file_header(table, columns))
    closest_cells, closest_missing_roles = list[str](), required_roles
    for table in (table for candidates in candidates_by_sheet for table in candidates):
        missing_roles = [role for role in required_roles if role not in table.column_indices]
        cells = [cell.strip() for cell in table.headers if cell.strip()]
        if (-len(missing_roles), len(cells)) > (-len(closest_missing_roles), len(closest_cells)):
            closest_cells, closest_missing_roles = cells, missing_roles
    source = str(sheets[0].file) if sheets else msg("The workbook")
    raise build_missing_column_error(source, closest_missing_roles, closest_cells)


def build_missing_column_error(
    source: str, roles: Sequence[str], headers: Sequence[str]
) -> WsmialError:
    """Build the error for a `source` that has the `headers`, but no columns for the `roles`."""
    # Babel does not extract a `msg` call that is nested in another, so these are variables.
    role_list = join_messages(msg("{one} or the {other}"), roles)
    header_list = join_list(header[:40] for header in headers[:60]) or msg("none")
    options = join_messages(msg("{one} and {other}"), (f"--{role}-column NAME" for role in roles))
    return WsmialError(
        msg(
            "{source}: found no header for the {roles}. The columns found are: {headers}. Choose "
            "with {options}, or start the table with the row file,label.",
            source=source,
            roles=role_list,
            headers=header_list,
            options=options,
        )
    )


def _iterate_candidates(sheet: Sheet, columns: ColumnNames) -> Iterator[Table]:
    """Yield a table for each possible header row, with the roles that have a header in it."""
    for row_number, row in sheet.header_candidates.items():
        headers = [normalize_text(cell) for cell in row]
        header_set = set(headers)
        column_indices = {
            role: headers.index(header)
            for role, accepted_headers in columns.get_headers_by_role().items()
            if (header := next(filter(header_set.__contains__, accepted_headers), None))
        }
        yield Table(sheet, row_number, column_indices)


def _select_table(
    candidates: Sequence[Table], roles: Sequence[str], matcher: PhotoMatcher | None
) -> Table | None:
    """Return the candidate that has all `roles`. With a `matcher`, "file" needs no header."""
    eligible_tables = [
        table for table in candidates if {*table.column_indices, "file"}.issuperset(roles)
    ]
    if any("file" in table.column_indices for table in candidates):
        table = next((table for table in eligible_tables if "file" in table.column_indices), None)
    else:  # A title can equal a header, as "齿痕" does, but has fewer cells.
        table = max(eligible_tables, key=lambda table: sum(map(bool, table.headers)), default=None)
    if table is None:
        return None
    for role in filter(table.column_indices.__contains__, roles):
        _require_unique_header(table, role)
    if matcher and (file_index := _find_file_column(table, matcher)) is not None:
        return replace(table, column_indices=table.column_indices | {"file": file_index})
    return table if "file" in table.column_indices else None


def _has_file_header(table: Table, columns: ColumnNames) -> bool:
    header = normalize_text(get_cell(table.headers, table.column_indices["file"]))
    return header in columns.get_headers_by_role()["file"]


def _find_file_column(table: Table, matcher: PhotoMatcher) -> int | None:
    """Return the index of the column whose cells name the photos, or None if there is none.

    Raises:
        WsmialError: Several columns name different photos, and none has a file header.
    """
    rows = [row for _, row in islice(table.iterate_rows(), _SAMPLE_ROW_COUNT)]
    header_index = table.column_indices.get("file")
    if header_index is not None and any(
        matcher.find_matches(get_cell(row, header_index)) for row in rows
    ):
        return header_index
    indices_by_matches: dict[tuple[str | None, ...], int] = {}
    for index in range(min(max(map(len, rows), default=0), _SAMPLE_COLUMN_COUNT)):
        header = get_cell(table.headers, index)
        # In a table without a header, a label such as "marked" resembles one.
        if _match_photo(header, matcher) or header.lower().endswith(tuple(PHOTO_SUFFIXES)):
            continue
        matches = tuple(_match_photo(get_cell(row, index), matcher) for row in rows)
        if 2 * sum(map(bool, matches)) > len(rows):
            indices_by_matches.setdefault(matches, index)
    if len(indices_by_matches) > 1:
        headers = (get_cell(table.headers, index) for index in indices_by_matches.values())
        raise WsmialError(
            msg(
                "{sheet}: several columns name photos: {headers}. Choose one with --file-column "
                "NAME.",
                sheet=table.sheet,
                headers=join_list(headers),
            )
        )
    return next(iter(indices_by_matches.values()), None)


def _match_photo(cell: str, matcher: PhotoMatcher) -> str | None:
    """Return a photo that `cell` names, unless it is a number, which may be an age or a count."""
    return next(iter(matcher.find_matches(cell)), None) if cell and not cell.isdecimal() else None


def _require_unique_header(table: Table, role: str) -> None:
    headers = [normalize_text(cell) for cell in table.headers]
    if headers.count(header := headers[table.column_indices[role]]) > 1:
        raise WsmialError(
            msg(
                "{sheet}, row {number}: {heading!r} stands twice. Keep one.",
                sheet=table.sheet,
                number=table.header_row,
                heading=header,
            )
        )
