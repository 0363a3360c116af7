"""Downloading of a task's photo. The API token is sent only to Label Studio."""

import base64
import ipaddress
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, overload
lazy from urllib.request import DataHandler, Request

import httpx

from ls_backend.studio.certificates import create_ssl_context, explain_certificate_error
from ls_backend.studio.client import StudioClient
from ls_backend.studio.urls import (
    get_studio_path,
    is_cloud_storage_url,
    is_data_url,
    is_served_only_by_studio,
)
from wsmial_core.errors import PhotoError
from wsmial_core.messages import msg
from wsmial_core.photos.decoding import FILE_TOO_LARGE_MESSAGE, MAX_BYTES

DOWNLOAD_TIMEOUT_SECONDS = 120.0
_SOCKET_TIMEOUT_SECONDS = 30
_MAX_REDIRECTS = 5
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1")
_INVALID_URL_MESSAGE = msg("The photo's address is not valid. Correct it in the task.")
# Cloud metadata services that lie outside the link-local ranges.
_METADATA_ADDRESSES = (
    ipaddress.ip_address("fd00:ec2::254"),
    ipaddress.ip_address("100.100.100.200"),
)


class UnreachableError(PhotoError):
    """The photo's server did not respond."""


class Download(NamedTuple):
    """A photo's bytes, and the ETag with which its server identifies that version."""

    data: bytes
    etag: str | None = None


class Downloader:
    """Downloads photos from Label Studio, from its cloud storages and from web servers.

    Args:
        client: The client for the files that Label Studio serves.
        public_url: Label Studio's base URL as browsers see it.
        timeout_seconds: The time limit for one photo, including redirects.
    """

    def __init__(
        self,
        client: StudioClient,
        public_url: str,
        timeout_seconds: float = DOWNLOAD_TIMEOUT_SECONDS,
    ) -> None:
        self._client, self._timeout_seconds = client, timeout_seconds
        self._studio_prefixes = tuple(f"{url.rstrip('/')}/" for url in (client.url, public_url))
        # An explicit transport disables proxies, which would resolve the host name again and so
        # bypass the IP address check.
        self._http = httpx.Client(
            transport=httpx.HTTPTransport(
                verify=create_ssl_context(), limits=httpx.Limits(max_keepalive_connections=0)
            ),
            timeout=min(timeout_seconds, _SOCKET_TIMEOUT_SECONDS),
        )

    def fetch_photo(self, task_id: int, image_url: str) -> bytes:
        """Download the photo that a task's image field refers to.

        Raises:
            PhotoError: The URL is invalid or not permitted, the download failed, or it exceeded
                the size or time limit.
        """
        return self.fetch_if_changed(task_id, image_url, None).data

    @overload
    def fetch_if_changed(self, task_id: int, image_url: str, etag: None) -> Download: ...

    @overload
    def fetch_if_changed(self, task_id: int, image_url: str, etag: str) -> Download | None: ...

    def fetch_if_changed(self, task_id: int, image_url: str, etag: str | None) -> Download | None:
        """Download a photo as `fetch_photo` does, or return None if its ETag is still `etag`."""
        if is_data_url(image_url):
            return Download(_decode_data_url(image_url))
        deadline = time.monotonic() + self._timeout_seconds
        headers = {"If-None-Match": etag} if etag else {}
        try:
            target = self._resolve_target(task_id, image_url.strip())
            for _ in range(_MAX_REDIRECTS + 1):
                with self._open_stream(target, headers) as response:
                    if etag and response.status_code == httpx.codes.NOT_MODIFIED:
                        return None
                    if not response.has_redirect_location:
                        data = _read_body(response, deadline)
                        return Download(data, response.headers.get("etag"))
                    base_url = self._client.url + target if isinstance(target, str) else target
                    target = httpx.URL(base_url).join(response.headers["location"])
        except httpx.InvalidURL, UnicodeError:
            raise PhotoError(_INVALID_URL_MESSAGE) from None
        except (httpx.HTTPError, OSError) as error:
            raise UnreachableError(
                explain_certificate_error(error)
                or msg(
                    "The photo could not be downloaded ({cause}). Check its address.",
                    cause=type(error).__name__,
                ),
                retryable=True,
            ) from None
        raise PhotoError(msg("The photo's address redirects too often. Use its final address."))

    def _resolve_target(self, task_id: int, image_url: str) -> str | httpx.URL:
        """Return a Label Studio path, to request with the token, or a URL, to request without."""
        if is_cloud_storage_url(image_url):
            encoded_url = base64.urlsafe_b64encode(image_url.encode()).decode()
            return f"/tasks/{task_id}/resolve/?fileuri={encoded_url}"
        url = httpx.URL(image_url)
        is_studio_url = image_url.startswith(self._studio_prefixes) or self._is_studio_alias(url)
        if url.scheme and not (is_studio_url or is_served_only_by_studio(image_url)):
            return url
        path = get_studio_path(url.raw_path.decode() if url.scheme else image_url)
        if path is None or ".." in httpx.URL(path).path.split("/"):
            raise PhotoError(
                msg("The address is not that of a photo in Label Studio. Upload it again.")
            )
        return path

    def _is_studio_alias(self, url: httpx.URL) -> bool:
        studio_url = httpx.URL(self._client.url)
        are_both_loopback = url.host in _LOOPBACK_HOSTS and studio_url.host in _LOOPBACK_HOSTS
        return are_both_loopback and url.port == studio_url.port

    @contextmanager
    def _open_stream(
        self, target: str | httpx.URL, headers: dict[str, str]
    ) -> Iterator[httpx.Response]:
        if isinstance(target, str):
            with self._client.stream_download(target, headers) as response:
                yield response
            return
        if target.scheme not in ("http", "https"):
            raise PhotoError(
                msg("The photo's address must be an upload, a storage or a web address.")
            )
        ip_addresses = resolve_permitted_addresses(target.host)
        for ip_address in ip_addresses:
            # Connect to the IP address that was checked, which prevents DNS rebinding.
            request = self._http.build_request(
                "GET",
                target.copy_with(host=ip_address),
                headers=headers | {"Host": target.netloc.decode(), "Accept-Encoding": "identity"},
                extensions={"sni_hostname": target.host},
            )
            try:
                response = self._http.send(request, stream=True)
                break
            except httpx.ConnectError:
                if ip_address == ip_addresses[-1]:
                    raise
        try:
            yield response
        finally:
            response.close()


def resolve_permitted_addresses(host: str, resolve: Callable[..., Any] | None = None) -> list[str]:
    """Resolve a host name to its IP addresses.

    Args:
        host: A host name or an IP address.
        resolve: A replacement for `socket.getaddrinfo`.

    Raises:
        PhotoError: An address is link-local or that of a cloud metadata service, which serves
            credentials.
    """
    entries = (resolve or socket.getaddrinfo)(host, None, type=socket.SOCK_STREAM)
    ip_addresses = list(dict.fromkeys(str(entry[4][0]) for entry in entries))
    for ip_address in map(ipaddress.ip_address, ip_addresses):
        unmapped_address = getattr(ip_address, "ipv4_mapped", None) or ip_address
        if unmapped_address.is_link_local or unmapped_address in _METADATA_ADDRESSES:
            raise PhotoError(msg("The photo's address is link-local. Upload the photo instead."))
    return ip_addresses


def _decode_data_url(url: str) -> bytes:
    try:
        return DataHandler().data_open(Request(url)).read()
    except ValueError:
        raise PhotoError(_INVALID_URL_MESSAGE) from None


def _read_body(response: httpx.Response, deadline: float) -> bytes:
    if not response.is_success:
        raise PhotoError(
            msg(
                "The photo's server answered {status}. Check that the photo opens in Label Studio.",
                status=response.status_code,
            ),
            retryable=True,
        )
    content_length = response.headers.get("content-length", "")
    if content_length.isdecimal() and int(content_length) > MAX_BYTES:
        raise PhotoError(FILE_TOO_LARGE_MESSAGE)
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_BYTES:
            raise PhotoError(FILE_TOO_LARGE_MESSAGE)
        if time.monotonic() > deadline:
            raise PhotoError(
                msg("The download took too long. Check the photo's server."), retryable=True
            )
    return bytes(body)
