"""The local Label Studio's login, and the explanation of a failed start."""

import os
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest

from ls_backend.settings import BackendSettings
from ls_backend.studio.launcher import LocalStudio, Login
from tests.support.servers import find_free_port
from wsmial_core.errors import NewerFormatError, WsmialError
from wsmial_core.storage import write_document


@pytest.mark.parametrize(
    ("bind_address", "host_name", "expected_host"),
    [
        ("192.168.1.20", "ward", "192.168.1.20"),
        ("0.0.0.0", "ward", "ward"),
        ("0.0.0.0", "门诊_1", "192.168.1.7"),
    ],
)
def test_apply_to_settings__invite_link_has_external_host(
    bind_address, host_name, expected_host, monkeypatch
):
    monkeypatch.setattr(socket, "gethostname", lambda: host_name)
    monkeypatch.setattr(socket, "gethostbyname", {host_name: "192.168.1.7"}.get)
    settings = Login(host=bind_address).apply_to_settings(BackendSettings())
    assert settings.build_invite_link("/signup") == f"http://{expected_host}:8080/signup"


def test_load_or_create__does_not_replace_a_newer_format(tmp_path):
    (path := tmp_path / "login.json").write_text('{"format": 99}')
    with pytest.raises(NewerFormatError):
        Login.load_or_create(path)
    assert path.read_text() == '{"format": 99}'


@pytest.mark.parametrize(("free_bytes", "expected"), [(0, "is full"), (10**9, "label-studio.log")])
def test_start__failure_names_a_full_disk_or_else_the_log(
    tmp_path, monkeypatch, free_bytes, expected
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    studio = LocalStudio(tmp_path, Login(port=find_free_port()))
    studio._command = [sys.executable, "-c", "raise SystemExit(1)"]
    with pytest.raises(WsmialError, match=f"did not start.*{expected}"):
        studio.start()


@pytest.mark.skipif(sys.platform == "win32", reason="its file names are always Unicode")
@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_load_or_create__preserves_the_bytes_of_the_photo_directory(tmp_path, encoding):
    login = Login(photos=tmp_path / os.fsdecode("齿痕舌".encode(encoding)))
    write_document(tmp_path / "login.json", login)
    assert Login.load_or_create(tmp_path / "login.json") == login
