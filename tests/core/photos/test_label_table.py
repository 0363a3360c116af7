"""Reading of binary labels from CSV files and workbooks."""

import pytest

from wsmial_core.errors import WsmialError
from wsmial_core.labels.votes import VoteCollector
from wsmial_core.photos.label_table import add_record, read_labels

PHOTOS = ["a.jpg", "sub/舌 1.jpg", "x/same.jpg", "y/same.jpg"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label\na.jpg,marked\nsub/舌 1.jpg,unmarked\n", "utf-8"),
        ("File;LABEL\r\nA.JPG;Yes\r\n;\r\n\r\nsub\\舌 1.jpg;NO\r\n", "utf-8-sig"),
        (
            "Clinic, 2026\n\nlabel\tnote\tfile\n1\ta, b\ta.jpg\n0\t\t舌 1.jpg\n\t\tx/same.jpg",
            "utf-16",
        ),
        ('文件名,标签\n"./a.jpg", 有齿痕\n舌 1,无齿痕\na.jpg,是\n', "gbk"),
    ],
)
def test_read_labels__accepts_csv_dialects_and_encodings(text, encoding, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    labels = read_labels(tmp_path / "t.csv", PHOTOS, encoding=encoding.removesuffix("-sig"))
    assert labels == {"a.jpg": True, "sub/舌 1.jpg": False}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"file,label\na.jpg,maybe", "row 2: the label 'maybe'"),
        (b"file,label\na.jpg,-1", "row 2: the label '-1'"),
        (b"file,label\n\nb.jpg,yes", "row 3: 'b.jpg' is not among"),
        (b"file,label\nsame.jpg,yes", "could be any of x/same.jpg, y/same.jpg"),
        (b"file,label\na.jpg,yes\na.jpg,no", "row 3: a.jpg has the other label in row 2"),
        ("file,label\n舌 1.jpg,no".encode("gbk"), "--encoding gbk"),
        (b"file,label\nw1/a.jpg,yes\nw2/a.jpg,yes", "could both be a.jpg"),
        (b"file,label\nz/same.jpg,yes", "is not among"),
        (b"file,label,patient\na.jpg,yes,P1\na.jpg,yes,P2", "of patient P2 and of P1"),
        (b"file,label,source\na.jpg,yes,model", "no labels. Left out 1 rows"),
        (b"a.jpg,yes", "no header"),
        (b"file,label,label\na.jpg,yes,no", "row 1: 'label' stands twice"),
    ],
)
def test_read_labels__reports_row_and_cause_of_invalid_table(data, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(WsmialError, match=message):
        read_labels(tmp_path / "t.csv", PHOTOS)


def read_csv_text(directory, text, photos=("a.jpg", "b.jpg", "c.jpg")):
    (directory / "t.csv").write_text(text, "utf-8")
    return read_labels(directory / "t.csv", photos)


@pytest.mark.parametrize(
    ("header", "rival_header"),
    [
        ("label", "tooth marks"),
        ("标签", "齿痕"),
        ("class", "Has teeth_marks (0/1)"),
        ("标签", "齿痕程度"),
    ],
)
def test_read_labels__rejects_generic_column_that_contradicts_tooth_mark_column(
    header, rival_header, tmp_path
):
    text = f"file,{header},{rival_header}\na.jpg,1,1\nb.jpg,1,0\n"
    with pytest.raises(WsmialError, match=r"differ in row 3.*--label-column") as error_info:
        read_csv_text(tmp_path, text)
    assert f"{header!r} and {rival_header!r}" in str(error_info.value)


@pytest.mark.parametrize(
    "text",
    [
        "file,label,tooth marks\na.jpg,1,severe\nb.jpg,0,\n",
        "file,label,tooth mark notes\na.jpg,1,on the left\nb.jpg,0,faint\n",
        "file,class,tooth marked\na.jpg,diabetes,1\nb.jpg,control,0\n",
        "file,label,probability,source,tooth marks\na.jpg,1,0.9,person,0\nb.jpg,0,0.1,person,1\n",
    ],
)
def test_read_labels__selects_label_column_among_related_columns(text, tmp_path):
    assert read_csv_text(tmp_path, text) == {"a.jpg": True, "b.jpg": False}


@pytest.mark.parametrize(
    "text",
    [
        "Picture_Path,Cracked,Toothmark\na.jpg,0,1\nb.jpg,1,0\n",
        "齿痕\n序号,舌象,齿痕\n1,a,有\n2,b,无\n",
        ",teeth_marks\nD:\\study\\a.jpg,1\nD:\\study\\b.jpg,0\n",
        "path,name,stem,label\nD:\\study,a.jpg,a,1\nD:\\study,b.jpg,b,0\n",
    ],
)
def test_read_labels__finds_file_column_by_its_cells(text, tmp_path):
    photos = ["a.jpg", "b.jpg", "1.jpg", "2.jpg"]
    assert read_csv_text(tmp_path, text, photos) == {"a.jpg": True, "b.jpg": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("before,after,label\na.jpg,b.jpg,1\n", "name photos: before, after. .*--file-column"),
        ("age,label\n54,1\n", "no header for the file"),
        ("a.jpg,marked\nb.jpg,unmarked\n", "no header"),
        ("missing.jpg,marked\nb.jpg,unmarked\n", "no header"),
    ],
)
def test_read_labels__rejects_uncertain_file_column(text, message, tmp_path):
    with pytest.raises(WsmialError, match=message):
        read_csv_text(tmp_path, text, ["a.jpg", "b.jpg", "54.jpg"])


@pytest.mark.parametrize("total_row", [",Total,2", "2,TOTAL:,1", "合计,,1", "总 计,2,50%"])
def test_read_labels__ignores_total_row_with_note(total_row, tmp_path, caplog):
    text = f"no,file,label\n1,a.jpg,1\n2,b.jpg,0\n{total_row}\n"
    assert read_csv_text(tmp_path, text) == {"a.jpg": True, "b.jpg": False}
    assert "totals in: row 4" in caplog.text


def test_read_labels__reads_photo_named_total(tmp_path):
    assert read_csv_text(tmp_path, "file,label\nTotal,1", ["total.jpg"]) == {"total.jpg": True}


def test_read_labels__reads_many_rows_of_one_photo(tmp_path):
    assert read_csv_text(tmp_path, "file,label\n" + "a.jpg,1\n" * 20_000) == {"a.jpg": True}


def test_add_record__passes_annotator_id_with_vote():
    collector = VoteCollector(PHOTOS)
    for word, annotator_id in [("yes", 1), ("yes", 1), ("no", 2)]:
        record = {"file": "a.jpg", "label": word}
        add_record(collector, record, "t.json", "task 1", is_vote=True, annotator_id=annotator_id)
    assert collector.build_label_set().tied == {"a.jpg"}
