"""`wsmial doctor` on a live project."""

import socket

import pytest

from ls_backend.cli.doctor import run_checks
from ls_backend.settings import BackendSettings
from tests.support.servers import run_http_server

AMBIGUOUS_CONFIG = """<View><Image name="pic" value="$image"/>
<Choices name="q" toName="pic"><Choice value="A"/><Choice value="B"/></Choices></View>"""


@pytest.fixture
def stub_backend():
    """A server that passes Label Studio's checks of a backend, and repairs nothing."""
    with run_http_server(lambda _: (200, {}, b'{"model_version": "x"}')) as server:
        yield server


@pytest.fixture
def project(studio, backend, project_factory, stub_backend):
    """A healthy project that is connected to `stub_backend`."""
    project = project_factory(backend, photo_count=6)
    record_id, webhook_id = project.get_backend_record()["id"], project.get_webhook()["id"]
    backend.stop()
    studio.api.patch(f"/api/ml/{record_id}", {"url": stub_backend.url, "project": project.id})
    studio.api.patch(f"/api/webhooks/{webhook_id}/", {"url": f"{stub_backend.url}/webhook"})
    return project


def find_problems(project, **overrides):
    backend = project.backend
    fields = {
        "studio_url": backend.studio.url,
        "studio_token": backend.studio.login.token,
        "home": backend.home,
    }
    results = run_checks(BackendSettings(**fields | overrides), project.id)
    return {name: problem for name, problem in results if problem}


def test_run_checks__names_the_variable_to_correct(project, tmp_path):
    assert find_problems(project) == {}
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        refusing_url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        for overrides, check_name, expected_text in [
            ({"studio_token": "wrong"}, "Label Studio and token", "LABEL_STUDIO_API_KEY"),
            ({"studio_url": refusing_url}, "Label Studio and token", "LABEL_STUDIO_URL"),
            ({"home": tmp_path / "other"}, "backend reaches Label Studio", "WSMIAL_HOME"),
            ({"weights": tmp_path}, "weights", "WSMIAL_WEIGHTS"),
            ({"password": "new"}, "webhook", "password"),
        ]:
            assert expected_text in find_problems(project, **overrides)[check_name]


def test_run_checks__names_each_fault_of_the_project_and_its_fix(studio, project, stub_backend):
    studio.api.delete(f"/api/predictions/{project.list_predictions()[0]['id']}/")
    assert "1 tasks lack our predictions" in find_problems(project)["model version"]

    for task in project.list_tasks():
        studio.api.patch(f"/api/tasks/{task['id']}/", {"data": {"image": stub_backend.url}})
    studio.api.patch(f"/api/webhooks/{project.get_webhook()['id']}/", {"is_active": False})
    studio.api.patch(f"{project.api_path}/", {"sampling": "Uniform sampling", "model_version": ""})
    problems = find_problems(project)
    assert set(problems) == {"webhook", "sampling", "model version", "photo"}
    assert "wsmial setup" in problems["sampling"]
    assert "Start Training" in problems["model version"]

    studio.api.patch(f"{project.api_path}/", {"label_config": AMBIGUOUS_CONFIG})
    stub_backend.shutdown()
    stub_backend.server_close()
    problems = find_problems(project)
    assert f"--project {project.id} --marked" in problems["labelling config"]
    assert "wsmial serve" in problems["Label Studio reaches the backend"]
    result = project.backend.run_cli("doctor", check=False)
    assert result.exit_code == 1
    assert "FAIL  sampling" in result.stdout
