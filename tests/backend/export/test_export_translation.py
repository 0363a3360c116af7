"""The report and the workbook in Chinese."""

import io

from openpyxl import load_workbook

from ls_backend.annotations.types import Annotation
from ls_backend.datasets.loader import LabelSource
from ls_backend.export.inputs import ExportInput
from ls_backend.export.report import render_report
from ls_backend.export.rows import build_rows
from ls_backend.export.tables import serialize_tables
from ls_backend.i18n import ENGLISH
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from tests.support.snapshots import make_snapshot, make_task
from tests.support.translation import CHINESE, find_english_phrases, get_photo_error_message
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.model import Prediction
from wsmial_core.round import Round


def test_render_report__chinese_report_has_no_english():
    tasks = [make_task(task_id, task_id % 2 == 0, task_id % 3 == 0) for task_id in range(40)]
    snapshot = make_snapshot(tasks, audit_sample=range(40))
    inputs = [
        *(ExportInput("a.jpg", task.id, annotations=task.annotations) for task in tasks),
        ExportInput("b.jpg", import_problem=get_photo_error_message()),
        ExportInput("c.jpg", skipped=True),
    ]
    rows = build_rows(inputs, snapshot.schema, annotator_names={})
    html = render_report(
        snapshot,
        Round(None, []),
        inputs,
        rows,
        annotator_names={},
        title="病区",
        studio_version="1",
        language=CHINESE,
    ).decode()
    assert "共收集舌象照片 42 张" in html
    assert find_english_phrases(html.replace("&#39;s kappa", "")) == set()


def test_serialize_tables__translates_only_the_workbook_which_can_be_reimported(tmp_path):
    # The other questions and the annotator have names that the table reader looks for.
    other_answers = dict.fromkeys(("label", "class", "image", "齿痕判断", "source", "程度"), "无")
    annotator_names = {1: "marked"}
    schema = parse_schema(build_default_config("zh", grades=True))
    prediction = Prediction(marked=True, probability=0.9, grade="轻度")
    severe = Annotation(
        1, Label(LabelKind.MARKED, "重度"), annotator_id=1, other_answers=other_answers
    )
    unmarked = Annotation(2, Label(LabelKind.UNMARKED), annotator_id=1)
    unusable = Annotation(3, Label(LabelKind.UNUSABLE), annotator_id=1)
    inputs = [
        ExportInput("a.jpg", 1, annotations=[severe], patient="007"),
        ExportInput("b.jpg", 2, annotations=[unmarked]),
        ExportInput("c.jpg", 3, annotations=[unusable]),
        ExportInput("d.jpg", 4, prediction=prediction),
        ExportInput("e.jpg", 5, prediction=prediction),
        ExportInput("f.jpg", import_problem=get_photo_error_message()),
    ]
    rows = build_rows(inputs, schema, annotator_names)
    english_files = serialize_tables(rows, schema, annotator_names, ENGLISH)
    chinese_files = serialize_tables(rows, schema, annotator_names, CHINESE)
    is_identical = {name: chinese_files[name] == english_files[name] for name in english_files}
    assert is_identical == {"labels.csv": True, "labels.xlsx": False, "coco.json": True}

    workbook = load_workbook(io.BytesIO(chinese_files["labels.xlsx"]))
    table = list(workbook.active.values)
    assert table[0][:4] == ("照片文件", "齿痕判断", "齿痕概率", "标注来源")
    assert table[0][-2:] == ("医生：marked", "照片校验码")
    assert (table[2][1], table[2][3], table[2][-2]) == ("无齿痕", "人工", "无齿痕")
    assert table[6][6].startswith("文件未能导入：这不是")

    workbook.active["B6"] = "无齿痕"
    workbook.save(workbook_path := tmp_path / "结果.xlsx")
    label_set = LabelSource(workbook_path).read_labels([entry.file for entry in inputs])
    assert label_set.labels == {"a.jpg": True, "b.jpg": False, "e.jpg": False}
    assert label_set.grades == {"a.jpg": "重度"}
    assert label_set.patients == {"a.jpg": "007"}
    assert label_set.unusable == {"c.jpg"}
    assert CHINESE.translate(label_set.notes[0]).startswith("已略过 1 行")
