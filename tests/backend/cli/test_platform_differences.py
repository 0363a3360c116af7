"""Windows behaviors that affect the command line, simulated on any platform."""

import subprocess
import sys

import pytest

from ls_backend.cli import servers
from ls_backend.web.server import create_listener
from tests.support.cli import build_environment
from tests.support.servers import find_free_port
from wsmial_core.errors import WsmialError


def test_print_result__escapes_characters_outside_the_code_page():
    script = (
        "from ls_backend.cli import main; from ls_backend.cli.console import print_result;"
        r"main.command('x')(lambda: print_result('\u820c.jpg')); main(['x'])"
    )
    environment = build_environment({"PYTHONIOENCODING": "cp1252"})
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert output.strip() == rb"\u820c.jpg"


def test_select_studio_port__wildcard_host_avoids_port_in_use_on_loopback(monkeypatch):
    used_port = find_free_port()

    def create_windows_listener(host, port):
        """Allow binding 0.0.0.0 while another process has the same port on 127.0.0.1."""
        if (host, port) == ("127.0.0.1", used_port):
            raise WsmialError("The port is in use.")
        return create_listener("127.0.0.1", port)

    monkeypatch.setattr(servers, "create_listener", create_windows_listener)
    select_port = servers.select_studio_port
    assert select_port("0.0.0.0", requested_port=None, preferred_port=used_port) != used_port
    assert select_port("127.0.0.3", requested_port=None, preferred_port=used_port) == used_port
    with pytest.raises(WsmialError, match="in use"):
        select_port("0.0.0.0", requested_port=used_port, preferred_port=8080)
    with pytest.raises(WsmialError, match="IPv4"):
        select_port("::1", requested_port=None, preferred_port=used_port)
