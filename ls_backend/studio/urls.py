"""Parsing of the image URLs in task data. Nothing here makes a request."""

import re
from functools import reduce
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from ls_backend.studio.records import Json
from wsmial_core.storage import compute_content_key

# The routes that serve files. Any prefix before them is Label Studio's origin or sub-path.
_FILE_ROUTE = re.compile(r"/(?:data|storage-data|tasks/\d+/(?:resolve|presign))/")
_LOCAL_FILES_ROUTE = "/data/local-files/"
_CLOUD_UPLOADS_ROUTE = "/storage-data/uploaded/"
_STORAGE_SCHEMES = ("s3", "gs", "azure-blob", "azure-spi")


def get_image_url(task_data: Json, data_key: str) -> str | None:
    """Return the string under `data_key`, which may be a dotted path into nested objects."""

    def get_child(value: Any, name: str) -> Any:
        return value.get(name) if isinstance(value, dict) else None

    value = (
        task_data.get(data_key)
        or reduce(get_child, data_key.split("."), task_data)
        # Label Studio uses this key for files that were uploaded before the config was set.
        or task_data.get("$undefined$")
    )
    return value if isinstance(value, str) else None


def get_studio_path(url: str) -> str | None:
    """Return the path, relative to Label Studio's base URL, at which it would serve `url`."""
    if upload_path := _parse_cloud_upload_path(url):
        return f"/data/{quote(upload_path)}"  # The only route that works without nginx.
    route = _FILE_ROUTE.search(url.partition("?")[0])
    return url[route.start() :] if route else None


def is_served_only_by_studio(url: str) -> bool:
    """Return whether `url` has a route that is specific to Label Studio, whatever its host.

    Label Studio writes such URLs with its public host name, which can differ from the configured
    one.
    """
    return url.partition("?")[0].endswith((_LOCAL_FILES_ROUTE, _CLOUD_UPLOADS_ROUTE))


def is_cloud_storage_url(url: str) -> bool:
    """Return whether `url` names an object in a cloud storage, which Label Studio resolves."""
    return url.partition("://")[0] in _STORAGE_SCHEMES


def is_storage_url(url: str) -> bool:
    """Return whether `url` is in a cloud or local source storage, whose files can change."""
    return is_cloud_storage_url(url) or url.partition("?")[0].endswith(_LOCAL_FILES_ROUTE)


def is_data_url(url: str) -> bool:
    """Return whether `url` contains the photo itself."""
    return url.lstrip()[:5].lower() == "data:"


def get_file_name(task_data: Json, image_url: str | None) -> str:
    """Return the relative path that `wsmial setup` recorded, or else the file name in the URL.

    The result has no upload prefix, and no query string, which may contain a signature.
    """
    if isinstance(task_data.get("file"), str):
        return str(task_data["file"])
    if image_url and is_data_url(image_url):
        return f"embedded-{compute_content_key(image_url.encode(errors='replace'))[:8]}"
    base_url, _, query = (image_url or "").partition("?")
    if base_url.endswith(_LOCAL_FILES_ROUTE):
        return parse_qs(query).get("d", [""])[0]
    name = _parse_cloud_upload_path(image_url or "") or unquote(base_url)
    return re.sub(r"^(?:.*/data/)?upload/\d+/[0-9a-f]{8}-|^[\w-]+://[^/]*/", "", name)


def _parse_cloud_upload_path(url: str) -> str | None:
    """Return an upload's storage path, if Label Studio stores its uploads in S3 or similar."""
    base_url, _, query = url.partition("?")
    if base_url.endswith(_CLOUD_UPLOADS_ROUTE):
        url = parse_qs(query).get("filepath", [""])[0]
    return url if re.match(r"upload/\d+/", url) else None
