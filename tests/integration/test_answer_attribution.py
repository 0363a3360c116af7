"""Answers stay with their authors when annotations or users change in Label Studio."""

import shutil

import pytest

from ls_backend.label_config.defaults import build_default_config
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import read_status
from tests.support.cli import read_exported_rows
from tests.support.forms import make_choice_item

NONE, MILD, SEVERE = "无", "轻度", "重度"


@pytest.fixture
def project(backend, project_factory):
    """Three photos, of which the first has a label from a table."""
    config = build_default_config("zh", grades=True)
    return project_factory(backend, photo_count=3, label_count=1, config=config)


@pytest.fixture
def annotators(studio):
    return studio.sign_up_annotator("a"), studio.sign_up_annotator("b")


def make_result(choice):
    return [make_choice_item("label", choice) | {"to_name": "image", "type": "choices"}]


def submit_answer(project, task, user, choice):
    annotation = project.submit(task, make_result(choice), user, lead_time=3)
    project.wait_until_idle()
    return annotation


def update_answer(annotation, user, choice):
    user.patch(f"/api/annotations/{annotation['id']}/", {"result": make_result(choice)})


def export_row(project, task):
    output_directory = project.photo_directory.with_name("export")
    project.backend.run_cli("export", "--project", project.id, "--out", output_directory)
    return read_exported_rows(output_directory)[task["data"]["file"]]


def get_answers(row):
    """Return the filled doctor columns of a row, by the user name without its domain."""
    return {
        column.removeprefix("doctor: ").partition("@")[0]: answer
        for column, answer in row.items()
        if column.startswith("doctor: ") and answer
    }


def count_answers(project):
    status = read_status(ProjectDirectory(project.directory))
    return {entry.name.partition("@")[0]: entry.answers for entry in status.doctors}


def test_update__of_a_colleagues_annotation_survives_restart_backup_and_deletion(
    studio, backend, project, annotators, tmp_path
):
    (first_user, second_user), task = annotators, project.list_tasks()[1]
    submit_answer(project, task, first_user, NONE)
    annotation = submit_answer(project, task, second_user, NONE)
    backup_before_update = studio.back_up_database(tmp_path / "before.sqlite3")

    backend.stop()
    update_answer(annotation, first_user, MILD)
    row = export_row(project, task)
    note = "a@example.com saved over the answer of b@example.com (unmarked), which still counts."
    assert (get_answers(row), row["label"]) == ({"a": MILD, "b": "unmarked"}, "")
    assert note in row["note"]

    backend.start()
    project.wait_until_idle(overwritten_answers=[{"task": task["id"], "file": row["file"]}])
    assert note in backend.http.get("/").text
    update_answer(annotation, studio.api, MILD)
    project.wait_until_idle()
    assert count_answers(project) == {"Imported": 1, "a": 1, "b": 1}
    backup_after_update = studio.back_up_database(tmp_path / "after.sqlite3")

    studio.api.delete(f"/api/annotations/{annotation['id']}/")
    project.wait_until_idle(overwritten_answers=[])
    assert count_answers(project) == {"Imported": 1, "a": 1}

    studio.restore_database(backup_after_update)
    assert get_answers(export_row(project, task)) == {"a": MILD, "b": "unmarked"}
    studio.restore_database(backup_before_update)
    assert get_answers(export_row(project, task)) == {"a": "unmarked", "b": "unmarked"}


def test_update__third_answer_keeps_both_sides_of_a_tie(studio, project, annotators):
    (first_user, second_user), task = annotators, project.list_tasks()[1]
    submit_answer(project, task, first_user, SEVERE)
    annotation = submit_answer(project, task, second_user, NONE)
    update_answer(annotation, studio.api, SEVERE)
    row = export_row(project, task)
    assert get_answers(row) == {"a": SEVERE, "b": "unmarked", "manager": SEVERE}
    assert (row["label"], row["grade"]) == ("marked", SEVERE)


def test_update__tie_in_one_annotation_needs_one_more_annotator(
    studio, backend, project_factory, annotators
):
    config = build_default_config("zh", grades=True)
    project = project_factory(backend, "--second-reading", photo_count=1, config=config)
    (task,) = project.list_tasks()
    update_answer(submit_answer(project, task, annotators[0], NONE), annotators[1], MILD)
    project.wait_until_idle()
    submit_answer(project, project.get_next_task(), studio.api, MILD)
    assert project.list_tasks()[0]["is_labeled"]


def test_update__corrects_a_label_from_a_table(project, annotators):
    task = project.list_tasks()[0]
    (annotation,) = project.api.get(f"/api/tasks/{task['id']}/annotations/")
    (item,) = annotation["result"]
    result = [item | {"value": {"choices": [SEVERE]}}]  # The editor keeps the item's `meta`.
    annotators[0].patch(f"/api/annotations/{annotation['id']}/", {"result": result})
    project.wait_until_idle(overwritten_answers=[])
    assert count_answers(project) == {"a": 1}
    row = export_row(project, task)
    assert (get_answers(row), row["grade"]) == ({"a": SEVERE}, SEVERE)


def test_delete_user__her_answers_do_not_count_as_imported(studio, backend, project, annotators):
    task = project.list_tasks()[1]
    user_id = submit_answer(project, task, annotators[0], MILD)["completed_by"]
    studio.api.delete(f"/api/users/{user_id}/")
    assert get_answers(export_row(project, task)) == {f"user {user_id}": MILD}

    backend.stop()
    shutil.rmtree(ProjectDirectory(project.directory).revisions)
    backend.start()
    project.wait_until_idle()
    assert count_answers(project) == {"Imported": 1, "unknown": 1}
