"""The routes and `SecurityMiddleware`, in process and with a stub service."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from ls_backend.project.status import Status
from ls_backend.settings import BackendSettings
from ls_backend.studio.records import MODEL_VERSION
from ls_backend.web import app as app_module
from ls_backend.web.app import create_app
from ls_backend.web.security import MAX_REQUEST_BYTES, PAGE_HEADERS
from tests.support.backends import create_token_auth
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg

PREDICT_BODY = {"project": "7.1700000000", "tasks": [{"id": 3}, {"id": 5}]}
PROTECTED_ROUTES = [
    *(("GET", path) for path in ("/", "/status", "/versions", "/page.js", "/idiomorph.min.js")),
    *(("GET", path) for path in ("/projects/7/tongues/3", "/projects/7/results.zip")),
    *(("POST", path) for path in ("/setup", "/predict", "/webhook")),
]


class StubService:
    """Serves project 7, and records the events that it receives."""

    def __init__(self):
        self.events = SimpleQueue()
        self.is_stopped = False

    def notify(self, project_id, event):
        self.events.put((project_id, event))

    def list_statuses(self):
        return [Status(project=7, title="Ward 2", invite="http://127.0.0.1/secret-invite")]

    def predict(self, project_id, task_ids):
        return [{"project": project_id, "task": task_id} for task_id in task_ids]

    def get_tongue_crop(self, project_id, task_id):
        return b"jpeg" if (project_id, task_id) == (7, 3) else None

    def stop(self):
        self.is_stopped = True

    def wait_for_event(self):
        return self.events.get(timeout=TIMEOUT_SECONDS)


@pytest.fixture
def service():
    return StubService()


def create_client(home, service_factory, **settings):
    app = create_app(BackendSettings(home=home, **settings), service_factory=service_factory)
    client = TestClient(app, base_url="http://127.0.0.1")
    client.auth = create_token_auth(home)
    return client


@pytest.fixture
def client(service, tmp_path):
    """A client of an app that has no password, and whose service has loaded."""
    with create_client(tmp_path, lambda _: service) as client:
        wait_until(lambda: client.get("/status").json()["projects"])
        yield client


@pytest.fixture
def password_client(service, tmp_path):
    with create_client(tmp_path, lambda _: service, password="pw") as client:
        yield client


def test_create_app__responds_and_queues_requests_while_the_service_loads(service, tmp_path):
    finish_loading = Event()

    def load_service(_):
        assert finish_loading.wait(TIMEOUT_SECONDS)
        return service

    with create_client(tmp_path, load_service) as client, ThreadPoolExecutor() as executor:
        try:
            prediction = executor.submit(client.post, "/predict", json=PREDICT_BODY)
            assert client.get("/health").json() == {"status": "UP"}
            assert client.get("/status").json() == {"projects": []}
            assert "still starting" in client.get("/").text
            client.post("/setup", json={"project": "7.1700000000"})
            client.post("/webhook", json={"project": {"id": 7}, "action": "ANNOTATION_CREATED"})
            assert service.events.empty()
            assert not prediction.done()
        finally:
            finish_loading.set()
        assert service.wait_for_event() == (7, "SETUP")
        assert service.wait_for_event() == (7, "ANNOTATION_CREATED")
        assert len(prediction.result().json()["results"]) == 2
        assert not service.is_stopped
    assert service.is_stopped


def test_health__reports_a_service_that_failed_to_load(tmp_path, caplog):
    def load_service(_):
        raise ImportError("No module named 'torch'")

    client = create_client(tmp_path, load_service)
    wait_until(lambda: "No module named 'torch'" in caplog.text)
    response = client.get("/health")
    assert (response.status_code, response.json()) == (503, {"status": "DOWN"})


def test_setup__reports_the_same_model_version_as_versions(client):
    assert client.post("/setup", json={"project": "7.1"}).json() == {"model_version": MODEL_VERSION}
    assert client.get("/versions").json() == {"versions": [MODEL_VERSION]}


def test_webhook__ignores_an_event_without_a_project(client, service):
    assert client.post("/webhook", json={"action": "PROJECT_CREATED"}).json() == {"status": "ok"}
    client.post("/webhook", json={"project": {"id": 7}, "action": "START_TRAINING"})
    assert service.wait_for_event() == (7, "START_TRAINING")


def test_predict__passes_the_project_and_task_ids(client):
    expected = [{"project": 7, "task": 3}, {"project": 7, "task": 5}]
    assert client.post("/predict", json=PREDICT_BODY).json() == {"results": expected}


def test_predict__validation_error_does_not_echo_the_body(client):
    response = client.post("/predict", json={"access_token": "secret-token"})
    assert response.status_code == 422
    assert "tasks" in response.text
    assert "secret-token" not in response.text


def test_status__omits_the_invite_link_that_the_page_shows(client):
    response = client.get("/status")
    assert [project["title"] for project in response.json()["projects"]] == ["Ward 2"]
    assert "secret-invite" not in response.text
    assert "secret-invite" in client.get("/").text


@pytest.mark.parametrize(
    ("query", "accept_language", "expected_code"),
    [("", "", "en"), ("", "zh-CN", "zh"), ("en", "zh-CN", "en"), ("unknown", "zh-CN", "zh")],
)
def test_page__query_overrides_accept_language(client, query, accept_language, expected_code):
    headers = {"Accept-Language": accept_language}
    response = client.get("/", params={"language": query}, headers=headers)
    assert f'<html lang="{expected_code}">' in response.text


@pytest.mark.parametrize(
    ("path", "content_type"),
    [
        ("/", "text/html"),
        ("/page.js", "text/javascript"),
        ("/idiomorph.min.js", "text/javascript"),
        ("/projects/7/tongues/3", "image/jpeg"),
    ],
)
def test_page__resources_have_the_security_headers(client, path, content_type):
    response = client.get(path)
    assert response.headers["content-type"].startswith(content_type)
    assert {name: response.headers[name] for name in PAGE_HEADERS} == PAGE_HEADERS
    assert "script-src 'self';" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    "path", ["/other.js", "/projects/7/tongues/4", "/projects/8/results.zip", "/openapi.json"]
)
def test_create_app__unknown_resource_is_not_found(client, path):
    assert client.get(path).status_code == 404


def test_download_export__returns_the_archive_in_the_requested_language(client, monkeypatch):
    def build_export(settings, project_id, language):
        return SimpleNamespace(to_zip=lambda: f"{project_id} {language.code}".encode())

    monkeypatch.setattr(app_module, "build_export", build_export)
    response = client.get("/projects/7/results.zip?language=zh")
    assert response.content == b"7 zh"
    assert response.headers["content-type"] == "application/zip"
    assert response.headers["content-disposition"].startswith('attachment; filename="wsmial-7-')


def test_download_export__failure_is_translated(client, monkeypatch):
    def build_export(*_):
        raise WsmialError(msg("Label photos"))

    monkeypatch.setattr(app_module, "build_export", build_export)
    response = client.get("/projects/7/results.zip?language=zh")
    assert response.status_code == 503
    assert response.text
    assert not response.text.isascii()


@pytest.mark.parametrize("credentials", [None, ("wsmial", "wrong")])
def test_security_middleware__password_protects_all_routes_but_health(password_client, credentials):
    for method, path in PROTECTED_ROUTES:
        response = password_client.request(method, path, auth=credentials, json={})
        assert response.status_code == 401, path
        assert response.headers["www-authenticate"].startswith("Basic")
    assert password_client.get("/health", auth=credentials).status_code == 200


def test_security_middleware__password_allows_any_host_but_no_other_site(password_client):
    credentials = ("wsmial", "pw")
    response = password_client.get("/versions", auth=credentials, headers={"Host": "ward.invalid"})
    assert response.status_code == 200
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert password_client.get("/versions", auth=credentials, headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Host": "localhost:9090"}, 200),
        ({"Host": "[::1]:9090"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "rebound.invalid"}, 403),
        ({"Origin": "http://other.invalid"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Transfer-Encoding": "chunked"}, 411),
        ({"Content-Length": "many"}, 411),
        ({"Content-Length": str(MAX_REQUEST_BYTES + 1)}, 413),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_security_middleware__checks_request_headers(client, headers, expected_status):
    assert client.post("/webhook", json={}, headers=headers).status_code == expected_status


@pytest.mark.parametrize(
    ("path", "destination", "expected_status"),
    [("/", "document", 200), ("/", "iframe", 403), ("/projects/7/results.zip", "document", 403)],
)
def test_security_middleware__other_sites_may_only_link_to_the_page(
    client, path, destination, expected_status
):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
    assert client.get(path, headers=headers).status_code == expected_status


@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%E8%88%8C%FF"])
def test_security_middleware__token_protects_all_but_the_protocol_and_the_scripts(client, query):
    rejected_paths = {
        path
        for method, path in [*PROTECTED_ROUTES, ("GET", "/health"), ("GET", "/unknown")]
        if client.request(method, path + query, auth=None, json=PREDICT_BODY).status_code == 403
    }
    project_paths = {"/projects/7/tongues/3", "/projects/7/results.zip"}
    assert rejected_paths == {"/", "/status", "/unknown", *project_paths}


def test_security_middleware__explains_a_missing_token_in_the_language_of_the_browser(client):
    assert "wsmial status" in client.get("/", auth=None).text
    assert not client.get("/", auth=None, headers={"Accept-Language": "zh"}).text.isascii()


def test_security_middleware__token_does_not_replace_the_password(password_client):
    assert password_client.get("/status").status_code == 401
    assert "token=" not in password_client.get("/", auth=("wsmial", "pw")).text
