"""Connections to a server whose certificate is from a private certificate authority."""

import shutil
import ssl
import subprocess

import pytest

from ls_backend.studio.client import StudioClient
from ls_backend.studio.downloads import Downloader
from ls_backend.studio.transport import StudioUnavailableError
from tests.support.servers import run_http_server
from wsmial_core.errors import PhotoError, WsmialError

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")
BODY = b'{"invite_url": "/signup"}'


def create_certificate(directory, name, *options):
    """Write <name>.pem and <name>.key as `openssl` does by default, without a key usage."""
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name}".split()
    command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    create_certificate(directory, "authority")
    options = "-CA authority.pem -CAkey authority.key -addext subjectAltName=IP:127.0.0.1"
    create_certificate(directory, "server", *options.split())
    return directory


@pytest.fixture
def server(certificate_directory, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*(certificate_directory / f"server.{kind}" for kind in ("pem", "key")))
    response = 200, {"Content-Type": "application/json", "Content-Length": len(BODY)}, BODY
    with run_http_server(lambda _: response, context) as server:
        yield server


def test_studio_client__error_names_the_variable_that_makes_it_trust_the_authority(
    server, certificate_directory, monkeypatch
):
    with pytest.raises(StudioUnavailableError, match=r"certificate was rejected.*SSL_CERT_FILE"):
        StudioClient(server.url, "secret").get_invite_path()
    assert server.requests == []

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_directory / "authority.pem"))
    assert StudioClient(server.url, "secret").get_invite_path() == "/signup"
    with pytest.raises(StudioUnavailableError, match="Hostname mismatch"):
        StudioClient(server.url.replace("127.0.0.1", "localhost"), "secret").get_invite_path()


def test_fetch_photo__error_names_the_variable_that_makes_it_trust_the_authority(
    server, certificate_directory, monkeypatch
):
    def fetch_photo():
        downloader = Downloader(StudioClient(studio.url, "secret"), studio.url)
        return downloader.fetch_photo(1, f"{server.url}/a.jpg")

    with run_http_server(lambda _: (404, {}, b"")) as studio:
        with pytest.raises(PhotoError, match=r"certificate was rejected.*SSL_CERT_FILE"):
            fetch_photo()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate_directory / "authority.pem"))
        assert fetch_photo() == BODY


@pytest.mark.parametrize("file_name", ["missing.pem", "server.key"])
def test_studio_client__names_an_unusable_certificate_file(
    server, certificate_directory, monkeypatch, file_name
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_directory / file_name))
    with pytest.raises(WsmialError, match=f"SSL_CERT_FILE is .*{file_name}"):
        StudioClient(server.url, "secret")
