"""The stored token and link of the status page."""

import sys

import pytest
from filelock import FileLock

from ls_backend.settings import BackendSettings
from ls_backend.web.link import ensure_page_token, record_page_url
from tests.support.cli import run_cli


@pytest.fixture
def settings(tmp_path):
    return BackendSettings(home=tmp_path, password=None)


def test_record_page_url__keeps_the_token_in_a_private_file_across_starts(settings):
    first_url = record_page_url(settings, "127.0.0.1", 9090)
    token = ensure_page_token(settings)
    assert first_url == f"http://127.0.0.1:9090/?token={token}"
    assert record_page_url(settings, "::1", 9091) == f"http://[::1]:9091/?token={token}"
    assert sys.platform == "win32" or settings.page_link_file.stat().st_mode & 0o777 == 0o600


def test_record_page_url__has_no_token_if_a_password_is_set(tmp_path):
    settings = BackendSettings(home=tmp_path, password="pw")
    assert record_page_url(settings, "127.0.0.1", 9090) == "http://127.0.0.1:9090"


@pytest.mark.parametrize("content", ["", "{}", '{"token": ""}'])
def test_ensure_page_token__replaces_a_damaged_file(settings, content):
    previous_token = ensure_page_token(settings)
    settings.page_link_file.write_text(content)
    token = ensure_page_token(settings)
    assert token not in ("", previous_token)
    assert ensure_page_token(settings) == token


def test_status__prints_the_link_of_a_running_backend_except_in_json(settings):
    url, environment = record_page_url(settings, "127.0.0.1", 9090), {"WSMIAL_HOME": settings.home}
    assert url not in run_cli("status", environment=environment).stdout
    with FileLock(settings.lock_file):
        assert url in run_cli("status", environment=environment).stdout
        assert "token" not in run_cli("status", "--json", environment=environment).stdout
