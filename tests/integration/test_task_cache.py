"""`TaskCache` against a real Label Studio."""

from datetime import timedelta

import pytest

from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.schema import parse_schema
from ls_backend.project.revision_store import RevisionStore
from ls_backend.project.task_cache import TaskCache
from tests.support.payloads import make_choice_result


@pytest.fixture
def task_ids(studio, task_factory):
    """Four tasks that were last updated on consecutive days, the last one most recently."""
    task_ids = task_factory(4)
    for day, task_id in enumerate(task_ids, 1):
        set_updated_at(studio, task_id, f"2020-01-0{day} 00:00:00")
    return task_ids


@pytest.fixture
def fetches(client, monkeypatch):
    """The task ids that each `list_tasks` call has returned."""
    fetches, list_tasks = [], client.list_tasks

    def list_and_record(*arguments):
        tasks_json = list_tasks(*arguments)
        fetches.append([task_json["id"] for task_json in tasks_json])
        return tasks_json

    monkeypatch.setattr(client, "list_tasks", list_and_record)
    return fetches


@pytest.fixture
def cache(client, project_id, schema, task_ids, fetches, tmp_path):
    """A cache that has fetched all tasks once."""
    cache = TaskCache(client, RevisionStore(tmp_path, is_writable=True))
    assert list(cache.refresh(client.get_project(project_id), schema)) == task_ids
    fetches.clear()
    return cache


def set_updated_at(studio, task_id, timestamp):
    with studio.connect_database() as database:
        database.execute("UPDATE task SET updated_at = ? WHERE id = ?", [timestamp, task_id])


def annotate_task(studio, task_id, **fields):
    body = {"result": make_choice_result(marked=True), **fields}
    return studio.api.post(f"/api/tasks/{task_id}/annotations/", body)


def test_refresh__fetches_only_recent_changes_and_does_not_modify_earlier_results(
    studio, client, project_id, schema, cache, task_ids, fetches
):
    previous_tasks = cache.refresh(client.get_project(project_id), schema)
    annotate_task(studio, task_ids[0])
    annotate_task(studio, task_ids[1], was_cancelled=True)

    tasks = cache.refresh(client.get_project(project_id), schema)

    assert fetches == [[task_ids[3]], [task_ids[0], task_ids[1], task_ids[3]]]
    assert list(tasks) == task_ids
    assert [annotation.marked for annotation in tasks[task_ids[0]].annotations] == [True]
    assert (tasks[task_ids[1]].skip_count, tasks[task_ids[1]].annotations) == (1, ())
    assert previous_tasks[task_ids[0]].annotations == ()


def test_refresh__full_sync_or_new_schema_fetches_all_tasks(
    client, project_id, schema, cache, task_ids, fetches
):
    project = client.get_project(project_id)
    cache.refresh(project, schema, full_sync=True)
    cache.refresh(project, parse_schema(build_default_config("zh"), ChoiceMapping()))
    assert fetches == [task_ids, task_ids]


def test_refresh__detects_deletion_and_backdated_annotation_by_the_counts(
    studio, client, project_id, schema, cache, task_ids
):
    studio.api.delete(f"/api/tasks/{task_ids[0]}/")
    assert list(cache.refresh(client.get_project(project_id), schema)) == task_ids[1:]

    annotate_task(studio, task_ids[1])
    set_updated_at(studio, task_ids[1], "2001-01-01 00:00:00")
    assert cache.refresh(client.get_project(project_id), schema)[task_ids[1]].annotations


def test_refresh__concurrent_submit_causes_no_full_fetch(
    studio, client, project_id, schema, cache, task_ids, fetches
):
    project_before_submit = client.get_project(project_id)
    annotate_task(studio, task_ids[0])
    assert cache.refresh(project_before_submit, schema)[task_ids[0]].annotations
    assert fetches == [[task_ids[0], task_ids[3]]]


@pytest.mark.parametrize("future_source", ["task", "date_header"])
def test_refresh__future_timestamp_does_not_hide_a_correction(
    studio, client, project_id, schema, cache, task_ids, future_source
):
    annotation = annotate_task(studio, task_ids[0])
    project = client.get_project(project_id)
    if future_source == "task":
        set_updated_at(studio, task_ids[1], "2999-01-01 00:00:00")
    else:
        project = project.model_copy(update={"read_at": project.read_at + timedelta(hours=8)})
    cache.refresh(project, schema)

    body = {"result": make_choice_result(marked=False)}
    studio.api.patch(f"/api/annotations/{annotation['id']}/", body)

    assert cache.refresh(project, schema)[task_ids[0]].annotations[0].marked is False
