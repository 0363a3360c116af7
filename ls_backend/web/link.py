"""The link to the status page, whose token keeps the computer's other users out."""

import secrets
from contextlib import suppress

from pydantic import Field

from ls_backend.settings import BackendSettings
from wsmial_core.errors import DamagedFileError
from wsmial_core.storage import VersionedDocument, read_document, write_document

TOKEN_PARAMETER = "token"


class PageLink(VersionedDocument):
    """The contents of status-page.json."""

    token: str = Field(pattern=r"^[0-9a-f]{48}$")
    url: str | None = None
    """The complete link that the backend printed at its last start."""


def read_page_link(settings: BackendSettings) -> PageLink | None:
    """Read the stored link, or return None if its file is missing or damaged."""
    with suppress(FileNotFoundError, DamagedFileError):
        return read_document(settings.page_link_file, PageLink)
    return None


def ensure_page_token(settings: BackendSettings) -> str:
    """Return the stored token, after generating one if needed. It stays valid across restarts."""
    if (link := read_page_link(settings)) is None:
        link = PageLink(token=secrets.token_hex(24))
        write_document(settings.page_link_file, link)
    return link.token


def record_page_url(settings: BackendSettings, host: str, port: int) -> str:
    """Build the link for a backend on `host` and `port`, and store it for `wsmial status`."""
    token = ensure_page_token(settings)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not settings.credentials:
        url += f"/?{TOKEN_PARAMETER}={token}"
    link = PageLink(token=token, url=url)
    # Without a write, the backend can start on a full disk and report it.
    if link != read_page_link(settings):
        write_document(settings.page_link_file, link)
    return url
