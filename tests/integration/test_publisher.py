"""`Publisher` against a real Label Studio."""

import pytest

from ls_backend.annotations.prefills import PrefillHistory
from ls_backend.studio.records import MODEL_VERSION
from ls_backend.worker.publisher import Publisher
from ls_backend.worker.queue import PredictionUpdate
from tests.support.payloads import make_choice_result

MARKED_RESULT, UNMARKED_RESULT = make_choice_result(marked=True), make_choice_result(marked=False)


@pytest.fixture
def history(tmp_path):
    return PrefillHistory(tmp_path / "prefills")


@pytest.fixture
def publisher(client, project_id, history):
    return Publisher(client, project_id, history)


@pytest.fixture
def task_id(task_factory, publisher, schema, proxy):
    """A task whose published prediction is marked, with the score 0.8."""
    (task_id,) = task_factory(1)
    publisher.publish({task_id: PredictionUpdate(0.8, MARKED_RESULT)}, schema)
    proxy.requests.clear()
    return task_id


def list_writes(proxy):
    return [
        (request.command, request.path) for request in proxy.requests if request.command != "GET"
    ]


def create_prediction(studio, task_id, model_version):
    body = {"task": task_id, "model_version": model_version, "result": UNMARKED_RESULT}
    return studio.api.post("/api/predictions/", body)["id"]


def test_publish__creates_many_predictions_in_bulk_and_few_singly(
    studio, client, proxy, project_id, schema, publisher, task_factory
):
    *task_ids, last_task_id = task_factory(51)
    publisher.publish(dict.fromkeys(task_ids, PredictionUpdate(0.5, None)), schema)
    publisher.publish({last_task_id: PredictionUpdate(0.01, MARKED_RESULT)}, schema)

    assert list_writes(proxy) == [
        ("POST", f"/api/projects/{project_id}/import/predictions"),
        ("POST", "/api/predictions/"),
    ]
    actual = {
        prediction["task"]: (prediction["score"], prediction["result"])
        for prediction in studio.api.get("/api/predictions/", project=project_id)
    }
    assert actual == dict.fromkeys(task_ids, (0.5, [])) | {last_task_id: (0.01, MARKED_RESULT)}
    assert not publisher.refresh_predictions(client.get_project(project_id), full_sync=False)


def test_publish__writes_only_significant_changes_and_updates_in_place(
    studio, proxy, project_id, schema, publisher, history, task_id
):
    def get_stored_fields():
        (prediction,) = studio.api.get("/api/predictions/", project=project_id)
        return prediction["id"], prediction["score"], prediction["result"]

    prediction_id = publisher.predictions[task_id].id
    publisher.publish({task_id: PredictionUpdate(0.82, MARKED_RESULT)}, schema)
    assert proxy.requests == []

    publisher.publish({task_id: PredictionUpdate(0.01, None)}, schema)
    assert get_stored_fields() == (prediction_id, 0.01, MARKED_RESULT)
    assert history.load_prefills(task_id) == []

    publisher.publish({task_id: PredictionUpdate(0.01, UNMARKED_RESULT)}, schema)
    assert get_stored_fields() == (prediction_id, 0.01, UNMARKED_RESULT)
    assert [prefill.marked for prefill in history.load_prefills(task_id)] == [True]
    assert [method for method, _ in list_writes(proxy)] == ["PATCH", "PATCH"]


def test_publish__recreates_a_prediction_that_was_deleted_concurrently(
    studio, client, project_id, schema, publisher, task_id
):
    project_before_deletion = client.get_project(project_id)
    studio.api.delete(f"/api/predictions/{publisher.predictions[task_id].id}/")
    updates = {task_id: PredictionUpdate(0.01, MARKED_RESULT)}

    publisher.publish(updates, schema)
    assert publisher.refresh_predictions(project_before_deletion, full_sync=False)
    publisher.publish(updates, schema)

    (prediction,) = studio.api.get("/api/predictions/", project=project_id)
    assert (prediction["task"], prediction["score"]) == (task_id, 0.01)


def test_refresh_predictions__fetches_only_for_a_changed_count_or_a_full_sync(
    client, proxy, project_id, publisher, task_id
):
    project = client.get_project(project_id)
    proxy.requests.clear()
    assert not publisher.refresh_predictions(project, full_sync=False)
    assert proxy.requests == []
    assert publisher.refresh_predictions(project, full_sync=True)
    assert len(proxy.requests) == 1


def test_refresh_predictions__deletes_the_newer_duplicate_and_keeps_other_versions(
    studio, client, project_id, publisher, task_id
):
    original_id = publisher.predictions[task_id].id
    create_prediction(studio, task_id, MODEL_VERSION)
    foreign_id = create_prediction(studio, task_id, "another-model")

    assert publisher.refresh_predictions(client.get_project(project_id), full_sync=False)

    stored = studio.api.get("/api/predictions/", project=project_id)
    assert {prediction["id"] for prediction in stored} == {original_id, foreign_id}
    assert publisher.predictions[task_id].id == original_id
    assert not publisher.refresh_predictions(client.get_project(project_id), full_sync=False)
