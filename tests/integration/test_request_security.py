"""Who may send requests to a running backend, and what a request can make it do."""

import socket
from itertools import product

import httpx

from tests.support.payloads import make_choice_result
from tests.support.servers import run_http_server

GET_PATHS = "/", "/status", "/versions", "/page.js"
PROJECT_PATHS = "/projects/1/tongues/1", "/projects/1/results.zip"
POST_PATHS = "/setup", "/predict", "/webhook"


def test_password__protects_every_route_but_health(backend_factory):
    backend = backend_factory(WSMIAL_PASSWORD="secret")
    routes = [*product(["GET"], GET_PATHS + PROJECT_PATHS), *product(["POST"], POST_PATHS)]
    with httpx.Client(base_url=backend.url, timeout=100) as http:
        for (method, path), credentials in product(routes, [None, ("wsmial", "wrong")]):
            assert http.request(method, path, auth=credentials, json={}).status_code == 401, path
        assert http.get("/health").is_success
    assert backend.http.get("/versions").json()["versions"]


def test_webhook__rejects_requests_that_a_web_page_can_send(backend):
    for headers, expected_status in [
        ({}, 200),
        ({"Host": "rebound.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        response = backend.http.post("/webhook", json={}, headers=headers)
        assert response.status_code == expected_status, headers


def test_predict__rejects_an_oversized_request_without_reading_it(backend):
    with socket.create_connection(("127.0.0.1", backend.port), timeout=100) as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n"
        )
        assert b" 413 " in connection.recv(100)


def test_predict__validation_error_does_not_echo_a_token(backend):
    response = backend.http.post("/predict", json={"access_token": "secret"})
    assert response.status_code == 422
    assert "secret" not in response.text


def test_setup__request_cannot_choose_the_label_studio_url(backend, project_factory):
    project = project_factory(backend, photo_count=4)
    with run_http_server(lambda _: (200, {}, b"{}")) as other_server:
        body = {"project": f"{project.id}.1", "hostname": other_server.url, "access_token": "x"}
        project.api.delete(f"/api/webhooks/{project.get_webhook()['id']}/")
        project.submit(project.get_next_task(), make_choice_result(marked=True))
        backend.http.post("/setup", json=body)
        backend.http.post("/webhook", json=body | {"action": "START_TRAINING"})
        project.wait_until_idle(1)
    assert other_server.requests == []
