"""One persistent prediction per task, and the requests that maintain it."""

import time

import pytest

from ls_backend.studio.records import MODEL_VERSION
from tests.support.payloads import MARKED, make_choice_result
from wsmial_core.query.audit import draw_audit_sample


def list_head_scores(project):
    return [(prediction["task"], prediction["score"]) for prediction in project.get_queue_head()]


def test_predictions__are_scored_by_position_then_confidence_and_served_without_the_backend(
    backend, project_factory, trained_model, synthetic_dataset
):
    project = project_factory(backend, "--model", trained_model.directory, photo_count=60)
    ranking = project.get_ranking()
    names = {task["id"]: task["data"]["file"] for task in project.list_tasks()}
    audit_ids = draw_audit_sample(names, project.read_state()["audit_seed"])
    assert audit_ids
    assert project.request_predictions(*audit_ids) == [[] for _ in audit_ids]
    prefill = next(prediction for prediction in ranking if prediction["result"])
    responses = project.request_predictions(ranking[-1]["task"], prefill["task"])
    assert responses[1]["result"] == prefill["result"]

    backend.stop()
    project.assert_one_prediction_per_task()
    scores = [prediction["score"] for prediction in ranking]
    assert scores[:10] == [position / 100 for position in range(1, 11)]
    assert {stored["task"] for stored in ranking if not stored["result"]} == set(audit_ids)
    for stored in (prediction for prediction in ranking[10:] if prediction["result"]):
        key = synthetic_dataset.keys[names[stored["task"]]]
        (expected,) = trained_model.model.predict(synthetic_dataset.store, [key])
        confidence = max(expected.probability, 1 - expected.probability)
        assert stored["score"] == pytest.approx(confidence, abs=0.05)
        assert (stored["result"][0]["value"]["choices"] == [MARKED]) == expected.marked

    served_tasks = [project.annotate_next_task(synthetic_dataset.labels_by_name) for _ in ranking]
    assert [task["predictions"][0]["score"] for task in served_tasks] == scores


def test_predictions__open_task_can_be_submitted_after_its_prefill_is_replaced(
    studio, backend, project_factory
):
    project = project_factory(backend, photo_count=60, label_count=24)
    annotator, labeled_tasks = studio.sign_up_annotator("slow"), project.list_tasks()[:24]
    foreign_prediction = studio.api.post(
        "/api/predictions/",
        {
            "task": labeled_tasks[0]["id"],
            "result": make_choice_result(marked=True),
            "model_version": "another-model",
        },
    )
    *_, matched_by_ids, matched_by_time = (
        prediction
        for prediction in project.get_ranking()
        if prediction["task"] > labeled_tasks[-1]["id"] and len(prediction["result"]) > 1
    )
    opened_at = time.time()
    project.remove_prefills(labeled_tasks)
    assert studio.api.get(f"/api/predictions/{matched_by_ids['id']}/")["result"] == []

    prefills_by_annotation = {}
    for prediction, result, lead_time in (
        (matched_by_time, make_choice_result(marked=True), time.time() - opened_at + 1),
        (matched_by_ids, matched_by_ids["result"][:-1], None),
    ):
        task = {"id": prediction["task"], "predictions": [prediction]}
        annotation = project.submit(task, result, annotator, lead_time=lead_time)
        prefills_by_annotation[annotation["id"]] = prediction["result"]

    project.wait_until_idle(26, prefilled=2, accepted=2)
    for annotation_id, (_, *boxes) in prefills_by_annotation.items():
        displayed = project.read_state()["shown"][str(annotation_id)]
        assert displayed["boxes"].keys() == {box["id"] for box in boxes}
    stored = studio.api.get(f"/api/predictions/{foreign_prediction['id']}/")
    assert stored["result"] == foreign_prediction["result"]
    project.assert_one_prediction_per_task()


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"photo_count": 12, "label_count": 12},
        {"photo_count": 30, "label_count": 20, "evaluate_predictions_automatically": True},
    ],
    ids=["empty", "finished", "in_progress"],
)
def test_poll__idle_project_costs_at_most_four_reads(
    proxied_backend, proxy, project_factory, options
):
    backend = proxied_backend
    project = project_factory(backend, **options) if options else backend.run_setup()
    project.wait_until_idle()
    project.wait_until_idle()  # This handles the events that the first cycle's writes caused.

    for _ in range(3):
        proxy.requests.clear()
        backend.advance_to_next_poll()
        assert backend.run_cycle(project.id) == backend.settings.poll_seconds
        assert 0 < len(proxy.requests) <= 4
        assert {request.command for request in proxy.requests} == {"GET"}


def test_submit__request_count_does_not_grow_with_tasks_that_await_a_second_annotator(
    proxied_backend, proxy, project_factory, synthetic_dataset
):
    project = project_factory(
        proxied_backend, photo_count=120, label_count=100, maximum_annotations=2
    )
    proxy.requests.clear()

    annotated_task = project.annotate_next_task(synthetic_dataset.labels_by_name)
    project.wait_until_idle(101)

    writes = [request.path for request in proxy.requests if request.command != "GET"]
    assert len(proxy.requests) - len(writes) < 25
    assert len(set(writes)) == len(writes) > 0
    unlabeled_ids = {task["id"] for task in project.list_tasks()[100:]} - {annotated_task["id"]}
    assert len(unlabeled_ids & dict(list_head_scores(project)).keys()) == 10
    project.assert_one_prediction_per_task()


def test_poll__restores_the_webhook_predictions_and_settings_and_notifies_the_manager(
    studio, backend, project_factory
):
    def poll_project():
        backend.advance_to_next_poll()
        return project.wait_until_idle(30)

    project = project_factory(backend, photo_count=40, label_count=30)
    head_scores = list_head_scores(project)
    assert project.get_status()["notice"] is None

    studio.api.patch(f"/api/webhooks/{project.get_webhook()['id']}/", {"is_active": False})
    all_tasks = {"selectedItems": {"all": True, "excluded": []}}
    studio.api.post(f"/api/dm/actions?id=delete_tasks_predictions&project={project.id}", all_tasks)
    assert project.get_ranking() == []
    poll_project()
    project.assert_one_prediction_per_task()
    assert project.get_webhook()["is_active"]
    assert list_head_scores(project) == head_scores

    original = project.get_queue_head()[0]
    duplicate = {name: original[name] for name in ("task", "model_version", "score", "result")}
    studio.api.post("/api/predictions/", duplicate)
    poll_project()
    project.assert_one_prediction_per_task()
    assert project.get_queue_head()[0]["id"] == original["id"]

    studio.api.patch(f"{project.api_path}/", {"show_collab_predictions": False})
    assert "prelabel" in poll_project()["notice"]
    poll_project()
    restored = studio.api.get_project(project.id)
    assert (restored["show_collab_predictions"], restored["model_version"]) == (True, MODEL_VERSION)
    assert "changed back" in backend.http.get("/").text
    assert "wsmial disconnect" in backend.run_cli("status").stdout
