"""Tokens, what other local users can fetch, and how long cached crops stay."""

import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import httpx
import pytest

from ls_backend.studio.client import StudioClient
from ls_backend.studio.transport import TokenError
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.servers import forward_request

ANNOTATOR_COUNT = 4


def test_next_task__concurrent_annotators_get_different_tasks(studio, project_id, task_factory):
    round_count, barrier = 3, Barrier(ANNOTATOR_COUNT, timeout=TIMEOUT_SECONDS)
    task_ids = task_factory(round_count * ANNOTATOR_COUNT)
    annotators = [studio.api, *map(studio.sign_up_annotator, ("li", "wang", "zhao"))]

    def annotate_next_task(annotator):
        barrier.wait()
        task = annotator.post(f"/api/dm/actions?id=next_task&project={project_id}", {})
        barrier.wait()
        annotator.post(f"/api/tasks/{task['id']}/annotations/", {"result": []})
        return task["id"]

    with ThreadPoolExecutor(ANNOTATOR_COUNT) as pool:
        rounds = [sorted(pool.map(annotate_next_task, annotators)) for _ in range(round_count)]
    assert [task_id for served_ids in rounds for task_id in served_ids] == sorted(task_ids)


def test_studio_client__refreshes_a_rejected_access_token_once(studio, proxy, project_id):
    client = StudioClient(proxy.url, studio.api.post("/api/token/", {})["token"])

    def expire_tokens():
        """Make Label Studio reject the access tokens so far, as it does if its clock is ahead."""
        expired_headers = {request.headers["authorization"] for request in proxy.requests} - {None}

        def corrupt_expired_token(request):
            if request.headers["authorization"] in expired_headers:
                request.headers.replace_header("authorization", "Bearer expired")
                return forward_request(request, studio.url)
            return None

        proxy.intercept = corrupt_expired_token

    client.check_token()
    expire_tokens()
    assert client.get_project(project_id).id == project_id
    expire_tokens()
    (upload_path,) = client.upload_files(project_id, {"a.jpg": b"photo"})
    expire_tokens()
    with client.stream_download(f"/data/{upload_path.removeprefix('/data/')}") as response:
        assert response.read() == b"photo"

    proxy.requests.clear()
    proxy.intercept = lambda request: (401, {}, b"") if request.command == "GET" else None
    with pytest.raises(TokenError):
        client.check_token()
    assert [request.command for request in proxy.requests] == ["GET", "POST", "GET"]


def test_backend__gives_a_user_without_the_token_no_photo_file_name_or_invite_link(
    studio, backend, project_factory
):
    project = project_factory(backend, photo_count=30, label_count=20)
    task_ids = [task["id"] for task in project.list_tasks()]
    invite_token = studio.api.get("/api/invite")["token"]
    page = httpx.get(backend.page_url).text
    assert invite_token in page
    assert "drawn-00" in page
    crop_path = re.search(r'<image href="(.*?)"', page)[1]

    with httpx.Client(base_url=backend.url, timeout=TIMEOUT_SECONDS) as http:
        assert http.get(crop_path).headers["content-type"] == "image/jpeg"
        for path in ("/", "/status", crop_path.split("?")[0], f"projects/{project.id}/results.zip"):
            assert http.get(path).status_code == 403, path
        body = {"project": project.id, "tasks": [{"id": task_id} for task_id in task_ids]}
        responses = [http.get(path) for path in ("/health", "/versions")]
        responses += [http.post(path, json=body) for path in ("/setup", "/webhook", "/predict")]
    assert any(responses[-1].json()["results"])
    for response in responses:
        assert response.is_success
        assert not re.search(f"drawn-|upload|jpg|base64|token|{invite_token}", response.text)


def test_disconnect__removes_the_crops_until_the_project_is_connected_again(
    studio, backend, project_factory
):
    project = project_factory(backend, photo_count=4)
    cache = project.directory / "cache"
    assert any(cache.iterdir())
    backend.run_cli("disconnect")
    assert not cache.exists()
    project.upload_tongues([7])
    backend.advance_to_next_poll()
    backend.process_events(project)
    assert not cache.exists()

    studio.api.delete(f"/api/tasks/{project.list_tasks()[-1]['id']}/")
    studio.api.post("/api/ml/", {"project": project.id, "url": backend.url, "title": "Manual"})
    project.wait_until_idle(photos_read=4, last_error=None)
    assert any(cache.iterdir())


def test_service__removes_the_crops_of_a_disconnected_project_when_it_is_deleted(
    studio, backend, project_factory, tmp_path
):
    kept_project, deleted_project = (project_factory(backend, photo_count=2) for _ in range(2))
    backend.stop()
    for project in (kept_project, deleted_project):
        backend.run_cli("disconnect", "--project", project.id)
        backend.run_cli("export", "--project", project.id, "--out", tmp_path / str(project.id))
        assert (project.directory / "cache").exists()

    backend.start(WSMIAL_POLL_SECONDS=0.1)
    studio.api.delete(f"{deleted_project.api_path}/")
    wait_until(lambda: not (deleted_project.directory / "cache").exists())
    assert (deleted_project.directory / "state.json").exists()
    assert (kept_project.directory / "cache").exists()
