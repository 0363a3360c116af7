"""The password requirement of `wsmial serve`."""

import pytest

from ls_backend.cli import servers
from tests.support.cli import run_cli


def test_serve__requires_password_outside_loopback(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "create_listener", lambda *_: pytest.fail("A socket was opened."))
    environment = {"WSMIAL_HOME": tmp_path, "LABEL_STUDIO_API_KEY": "t"}
    result = run_cli("serve", "--host", "0.0.0.0", environment=environment, check=False)
    assert result.exit_code != 0
    assert "WSMIAL_PASSWORD" in result.stderr
