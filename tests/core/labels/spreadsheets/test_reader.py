"""Reading of CSV files and workbooks, and the limits on what they expand to."""

import zipfile

import pytest
import xlwt
from openpyxl import Workbook

from wsmial_core.errors import WsmialError
from wsmial_core.labels.spreadsheets import archive
from wsmial_core.labels.spreadsheets.reader import read_sheets

EXPECTED_ROWS = {2: ["007", "舌  1.jpg", "True", "0.25"], 3: ["007", "", "17"]}
ODS_CELL = '<table:table-cell office:value-type="string" {}><text:p>a</text:p></table:table-cell>'


def read_rows(path):
    return {sheet.name: sheet.rows for sheet in read_sheets(path, "utf-8")}


def write_archive(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as zip_file:
        for name, text in members.items():
            zip_file.writestr(name, text)
    return path


def write_ods(directory, rows, prefix=""):
    table = f'<table:table table:name="s">{rows}</table:table>'
    content = f"<office:document-content>{prefix}{table}</office:document-content>"
    return write_archive(directory / "t.ods", {"content.xml": content})


def write_xlsx(directory, rows, suffix="", strings=""):
    members = {
        "xl/workbook.xml": '<x:workbook><x:sheet name="s" r:id="r1"/></x:workbook>',
        "xl/_rels/workbook.xml.rels": '<Relationship Id="r1" Type="/worksheet" Target="S.xml"/>',
        "xl/SharedStrings.xml": f"<sst>{strings}</sst>",
        "xl/s.xml": f"<worksheet><sheetData>{rows}</sheetData>{suffix}</worksheet>",
    }
    return write_archive(directory / "t.xlsx", members)


def test_read_sheets__reads_displayed_text_of_xlsx(tmp_path):
    workbook = Workbook()
    for row in ([], [7, "舌  1.jpg", True, 0.25], [None, "#N/A", 17]):
        workbook.active.append(row)
    workbook.active["A2"].number_format = "000"
    workbook.active.merge_cells("A2:A3")
    workbook.create_sheet("hidden").sheet_state = "hidden"
    workbook.save(tmp_path / "t.xlsx")
    assert read_rows(tmp_path / "t.xlsx") == {"Sheet": EXPECTED_ROWS}


def test_read_sheets__reads_displayed_text_of_xls(tmp_path):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("s")
    sheet.write_merge(1, 2, 0, 0, 7, xlwt.easyxf(num_format_str="000"))
    for row, column, value in [(1, 1, "舌  1.jpg"), (1, 2, True), (1, 3, 0.25), (2, 2, 17)]:
        sheet.write(row, column, value)
    workbook.add_sheet("hidden").visibility = 1
    workbook.save(tmp_path / "t.xls")
    assert read_rows(tmp_path / "t.xls") == {"s": EXPECTED_ROWS}


def test_read_sheets__reads_displayed_text_of_ods(tmp_path):
    def make_cell(value_type, text, attributes=""):
        return (
            f'<table:table-cell office:value-type="{value_type}" {attributes}>'
            "<office:annotation><text:p>A comment</text:p></office:annotation>"
            f"<text:p>{text}</text:p></table:table-cell>"
        )

    rows = [
        "<table:table-cell/>",
        make_cell("float", "007", 'office:value="7" table:number-rows-spanned="2"')
        + make_cell("string", "舌 <text:s/><text:span>1</text:span>.jpg")
        + make_cell("boolean", "WAHR", 'office:boolean-value="true"')
        + make_cell("percentage", "25%", 'office:value="0.25"'),
        "<table:covered-table-cell/><table:table-cell/>"
        + make_cell("float", "17.00", 'office:value="17"'),
    ]
    padding = (
        '<table:table-row table:number-rows-repeated="1048573">'
        '<table:table-cell table:number-columns-repeated="16384"/></table:table-row>'
    )
    hidden_table = (
        '<style:style style:name="h"><style:table-properties table:display="false"/></style:style>'
        '<table:table table:name="hidden" table:style-name="h"/>'
    )
    table_rows = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    actual = read_rows(write_ods(tmp_path, table_rows + padding, hidden_table))
    assert actual == {"s": EXPECTED_ROWS | {2: ["007", "舌  1.jpg", "true", "0.25"]}}


def test_read_sheets__reads_optional_syntax_of_xlsx(tmp_path):
    strings = "<si>\n<r><t>a</t></r>\n<r><t>_x000D_b</t></r><rPh><t>phonetic</t></rPh></si>"
    cells = (
        '<c t="s"><v>0</v></c><c t="inlineStr"><is><t>c &amp; d</t></is></c>'
        '<c r="D2" t="str"><f>A1</f><v>e</v></c><c><f>1+1</f><v>2</v></c><c><f>A1</f><v/></c>'
    )
    actual = read_rows(write_xlsx(tmp_path, f"<row/><row>{cells}</row>", strings=strings))
    assert actual == {"s": {2: ["a\rb", "c & d", "", "e", "2"]}}


@pytest.mark.parametrize(
    ("coordinate", "row_number", "width"),
    [("XFD2000", 2000, 16384), ("C1048576", 1048576, 3), ("XFD1048576", 1048576, 16384)],
)
def test_read_sheets__does_not_expand_xlsx_to_stray_cell(coordinate, row_number, width, tmp_path):
    workbook = Workbook()
    workbook.active["A1"] = workbook.active[coordinate] = "a"
    workbook.save(tmp_path / "t.xlsx")
    expected = {1: ["a"], row_number: [""] * (width - 1) + ["a"]}
    assert read_rows(tmp_path / "t.xlsx") == {"Sheet": expected}


def test_read_sheets__does_not_expand_xls_to_stray_cell(tmp_path):
    workbook = xlwt.Workbook()
    workbook.add_sheet("s").write(65535, 255, "a")
    workbook.save(tmp_path / "t.xls")
    assert read_rows(tmp_path / "t.xls") == {"s": {65536: [""] * 255 + ["a"]}}


def test_read_sheets__does_not_expand_merged_range(tmp_path):
    rows = '<row><c><v>1</v></c></row><row r="5"><c r="B5"><v>2</v></c></row>'
    path = write_xlsx(tmp_path, rows, suffix='<mergeCell ref="A1:XFD1048576"/>')
    assert read_rows(path) == {"s": {1: ["1"], 5: ["1", "2"]}}


@pytest.mark.parametrize(
    ("row_count", "column_count", "message"),
    [(10**6, 1, "50,000 rows"), (10**6, 1000, "5,000,000 cells"), (1, 10**9, "too many cells")],
)
def test_read_sheets__rejects_repeated_cells_of_ods(row_count, column_count, message, tmp_path):
    cell = ODS_CELL.format(f'table:number-columns-repeated="{column_count}"')
    row = f'<table:table-row table:number-rows-repeated="{row_count}">{cell}</table:table-row>'
    with pytest.raises(WsmialError, match=message):
        read_rows(write_ods(tmp_path, row))


def test_read_sheets__rejects_repeated_long_shared_string(tmp_path):
    rows, strings = '<row><c t="s"><v>0</v></c></row>' * 2000, f"<si><t>{'a' * 30000}</t></si>"
    with pytest.raises(WsmialError, match="too much text"):
        read_rows(write_xlsx(tmp_path, rows, strings=strings))


@pytest.mark.parametrize(
    ("text", "repeat_count", "message"),
    [
        (" ", 4_000_000, "over 3 MB when unpacked"),
        (" ", 2_500_000, "too much text"),
        ("<a/>", 2000, "too many cells"),
        ("<a>", 200, "nested over 100 levels"),
    ],
)
def test_read_sheets__rejects_excessive_xml(text, repeat_count, message, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MAX_UNPACKED_BYTES", 3_000_000)
    monkeypatch.setattr(archive, "_MAX_NODE_COUNT", 1000)
    with pytest.raises(WsmialError, match=message):
        read_rows(write_xlsx(tmp_path, text * repeat_count))


@pytest.mark.parametrize(
    ("members", "compression", "message"),
    [
        ({"content.xml": '<!DOCTYPE a [<!ENTITY e "e">]><a/>'}, zipfile.ZIP_STORED, "DOCTYPE"),
        ({"content.xml": "<a/>"}, zipfile.ZIP_BZIP2, "compression method"),
        ({"content.xml": "<table><table-row>"}, zipfile.ZIP_STORED, "no element found"),
        ({}, zipfile.ZIP_STORED, "content.xml is missing"),
    ],
)
def test_read_sheets__rejects_invalid_archive(members, compression, message, tmp_path):
    with pytest.raises(WsmialError, match=f"cannot be opened as a workbook.*{message}"):
        read_rows(write_archive(tmp_path / "t.ods", members, compression))


@pytest.mark.parametrize("text", ["", "file,label"])
@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods", ".xlsb"])
def test_read_sheets__rejects_corrupt_or_binary_workbook(suffix, text, tmp_path):
    (path := tmp_path / f"t{suffix}").write_text(text)
    with pytest.raises(WsmialError, match=r"Save it (again )?as \.xlsx"):
        read_rows(path)


@pytest.mark.parametrize(
    ("text", "repeat_count", "message"),
    [
        ("\n", 2_000_000, "rows"),
        ("\r", 2_000_000, "rows"),
        ("a\n", 50_001, "rows"),
        (",", 6_000_000, "cells"),
    ],
)
def test_read_sheets__rejects_excessive_csv(text, repeat_count, message, tmp_path):
    (tmp_path / "t.csv").write_text(text * repeat_count)
    with pytest.raises(WsmialError, match=f"contains over [0-9,]+ {message}"):
        read_rows(tmp_path / "t.csv")


def test_read_sheets__omits_empty_csv_rows_for_every_delimiter(tmp_path):
    (tmp_path / "t.csv").write_text("a,b;c\n" + ",\n" * 100_001 + "d")
    sheets = read_sheets(tmp_path / "t.csv", "utf-8")
    assert [list(sheet.rows) for sheet in sheets] == [[1, 100_003]] * 2
