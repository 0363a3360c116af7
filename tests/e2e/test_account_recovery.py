"""`up` and `export` regain access to their Label Studio, whatever became of its credentials."""

import sys

import httpx
import pytest

from ls_backend.studio.launcher import Login
from tests.support.backends import run_up
from tests.support.cli import read_exported_rows, run_cli
from tests.support.payloads import make_choice_result
from tests.support.servers import find_free_port
from tests.support.studio import StudioApi
from wsmial_core.storage import read_document


def is_password_accepted(login, password):
    with httpx.Client(base_url=login.url, timeout=100) as http:
        http.get("/user/login/")
        form = {"email": login.email, "password": password}
        form["csrfmiddlewaretoken"] = http.cookies["csrftoken"]
        return http.post("/user/login/", data=form).is_redirect


def reset_token_and_disable_legacy_tokens(api):
    new_token = api.post("/api/current-user/reset-token/")["token"]
    token_settings = {"api_tokens_enabled": True, "legacy_api_tokens_enabled": False}
    StudioApi(api.url, new_token).post("/api/jwt/settings", token_settings)
    return new_token


@pytest.mark.skipif(sys.platform == "win32", reason="the test sends Ctrl-C as a POSIX signal")
@pytest.mark.usefixtures("feature_directories")
def test_up__recovers_from_a_token_reset_and_from_a_damaged_or_deleted_login_file(
    up_studio, synthetic_dataset, tmp_path
):
    home, original_login = up_studio.directory.parent, up_studio.login
    login_file, environment = home / "login.json", {"WSMIAL_HOME": home}
    (photo_directory := tmp_path / "photos").mkdir()
    synthetic_dataset.files["drawn-0000.jpg"].copy_into(photo_directory)

    with run_up(home, photo_directory, "--reset-password") as (project_id, _):
        login = read_document(login_file, Login)
        assert is_password_accepted(login, login.password)
        assert not is_password_accepted(login, original_login.password)
        page_url = run_cli("status", environment=environment).stdout.splitlines()[0].split()[-1]
        assert httpx.get(page_url).is_success
        task = up_studio.api.get("/api/tasks/", project=project_id)["tasks"][0]
        annotation = {"result": make_choice_result(marked=True)}
        up_studio.api.post(f"/api/tasks/{task['id']}/annotations/", annotation)
        new_token = reset_token_and_disable_legacy_tokens(up_studio.api)

    login_file.write_text('{"password": "')
    ports = "--port", str(login.port), "--backend-port", str(find_free_port())
    with run_up(home, *ports) as (resumed_id, stderr):
        assert resumed_id == project_id
        assert "login.json was damaged" in stderr
        login = read_document(login_file, Login)
        assert is_password_accepted(login, login.password)
        assert login.token == new_token
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            up_studio.api.get_project(project_id)
        reset_token_and_disable_legacy_tokens(StudioApi(login.url, login.token))

    login_file.unlink()
    run_cli("export", "--out", tmp_path / "export", environment=environment)
    row = read_exported_rows(tmp_path / "export")["drawn-0000.jpg"]
    assert (row["label"], row["source"]) == ("marked", "person")
