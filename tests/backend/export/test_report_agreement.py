from ls_backend.export.inputs import ExportInput
from ls_backend.export.report import render_report
from ls_backend.export.rows import build_rows
from tests.support.snapshots import make_snapshot, make_task
from wsmial_core.round import Round


def test_render_report__counts_exclusions_and_gives_a_worked_kappa():
    """Two annotators: 20 yes/yes, 5 yes/no, 10 no/yes, 15 no/no. Kappa is 0.4, with SE 0.127."""
    pairs = [(True, True)] * 20 + [(True, False)] * 5 + [(False, True)] * 10 + [(False, False)] * 15
    tasks = [make_task(number, *pair) for number, pair in enumerate(pairs)]
    tasks.append(make_task(50, skipped=True))
    snapshot = make_snapshot(tasks, audit_sample=range(50))
    inputs = [
        ExportInput(
            "secret.jpg", task.id, annotations=task.annotations, skipped=task.skip_count > 0
        )
        for task in tasks
    ]
    inputs.append(ExportInput("secret.txt", import_problem="It is text."))
    rows = build_rows(inputs, snapshot.schema, annotator_names={})
    html = render_report(
        snapshot, Round(None, []), inputs, rows, {0: "<i>Li"}, title="<b>Ward", studio_version="1"
    ).decode()
    assert "agreed on 35 of 50 audit photos" in html
    assert "0.40 (95% interval 0.15 to 0.65)" in html
    assert "Of 52 tongue photographs, 17 were excluded" in html
    assert "answers tie</td><td>15<" in html
    assert not any(text in html for text in ("<b>Ward", "<i>", "secret", "<img", "http://"))
