"""The destinations, credentials and limits of photo downloads, against mocks and local servers."""

import base64
import itertools
import socket
import time

import httpx
import pytest

from ls_backend.studio import downloads
from ls_backend.studio.client import StudioClient
from ls_backend.studio.downloads import Downloader, resolve_permitted_addresses
from ls_backend.studio.urls import get_file_name
from tests.support.servers import run_http_server
from wsmial_core.errors import PhotoError


def make_resolver(ip_address):
    return lambda *_, **__: [(0, 0, 0, "", (ip_address, 0))]


def make_downloader(url, **options):
    return Downloader(StudioClient(url, "secret"), public_url=url, **options)


@pytest.mark.parametrize("ip_address", ["169.254.7.7", "fe80::1", "::ffff:169.254.7.7"])
def test_resolve_permitted_addresses__rejects_link_local(ip_address):
    with pytest.raises(PhotoError, match="link-local"):
        resolve_permitted_addresses("photos.invalid", resolve=make_resolver(ip_address))


def test_fetch_photo__checks_redirect_target_before_connecting(monkeypatch):
    requested_hosts = []

    def resolve_host(host, *_, **__):
        return make_resolver("169.254.7.7" if host == "photos.invalid" else host)()

    def send_redirect(request):
        requested_hosts.append(request.url.host)
        return httpx.Response(302, headers={"Location": "http://photos.invalid/a.jpg"})

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    downloader = make_downloader("http://127.0.0.1:1")
    downloader._http = httpx.Client(transport=httpx.MockTransport(send_redirect))
    with pytest.raises(PhotoError, match="link-local"):
        downloader.fetch_photo(1, "http://127.0.0.1:2/a.jpg")
    assert requested_hosts == ["127.0.0.1"]


def test_fetch_photo__resolves_cloud_storage_and_drops_token_on_redirect():
    with (
        run_http_server(lambda _: (200, {}, b"photo")) as bucket,
        run_http_server(lambda _: (303, {"Location": f"{bucket.url}/signed"}, b"")) as studio,
    ):
        assert make_downloader(studio.url).fetch_photo(7, "s3://b/舌.jpg") == b"photo"
    encoded_url = base64.urlsafe_b64encode("s3://b/舌.jpg".encode()).decode()
    assert studio.requests[0].path == f"/tasks/7/resolve/?fileuri={encoded_url}"
    assert studio.requests[0].headers["authorization"] == "Token secret"
    assert bucket.requests[0].headers["authorization"] is None


@pytest.mark.parametrize(
    ("headers", "chunk", "delay_seconds", "expected_message"),
    [
        ({"Content-Length": str(10**10)}, b"x", 0.01, "MB"),
        ({}, b"x" * 10**5, 0, "MB"),
        ({}, b"x", 0.05, "too long"),
    ],
    ids=["declared_size", "streamed_size", "timeout"],
)
def test_fetch_photo__aborts_at_limit(headers, chunk, delay_seconds, expected_message, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_BYTES", 10**6)
    body = (time.sleep(delay_seconds) or chunk for _ in itertools.repeat(None, 200))
    with (
        run_http_server(lambda _: (200, headers, body)) as studio,
        pytest.raises(PhotoError, match=expected_message),
    ):
        make_downloader(studio.url, timeout_seconds=1).fetch_photo(1, "/data/upload/1/a.jpg")


@pytest.mark.parametrize(
    ("image_url", "expected_path", "expected_name"),
    [
        ("/ls/data/upload/1/0a1b2c3d-a.jpg", "/data/upload/1/0a1b2c3d-a.jpg", "a.jpg"),
        ("upload/1/0a1b2c3d-舌.jpg", "/data/upload/1/0a1b2c3d-%E8%88%8C.jpg", "舌.jpg"),
        (
            "/storage-data/uploaded/?filepath=upload/1/0a1b2c3d-a.jpg",
            "/data/upload/1/0a1b2c3d-a.jpg",
            "a.jpg",
        ),
        (
            "https://studio.invalid/ls/data/local-files/?d=w/a%20b.jpg",
            "/data/local-files/?d=w/a%20b.jpg",
            "w/a b.jpg",
        ),
    ],
)
def test_fetch_photo__requests_studio_routes_from_configured_url(
    image_url, expected_path, expected_name
):
    with run_http_server(lambda _: (200, {}, b"photo")) as studio:
        client = StudioClient(f"{studio.url}/prefix", "secret")
        Downloader(client, public_url=studio.url).fetch_photo(1, image_url)
    (request,) = studio.requests
    assert request.path == f"/prefix{expected_path}"
    assert request.headers["authorization"] == "Token secret"
    assert get_file_name({}, image_url) == expected_name


@pytest.mark.parametrize("image_url", ["/api/projects/?x=/data/", "/data/../api/users/", "a.jpg"])
def test_fetch_photo__sends_token_to_no_other_path(image_url):
    with (
        run_http_server(lambda _: (200, {}, b"")) as studio,
        pytest.raises(PhotoError, match="not that"),
    ):
        make_downloader(studio.url).fetch_photo(1, image_url)
    assert studio.requests == []


def test_fetch_photo__rejects_invalid_data_url():
    with run_http_server(lambda _: (200, {}, b"")) as studio:
        for image_url in ("data:image/jpeg;base64", "data:image/jpeg;base64,A"):
            with pytest.raises(PhotoError, match="not valid"):
                make_downloader(studio.url).fetch_photo(1, image_url)
    assert studio.requests == []
