"""Authentication, request limits and response headers."""

import ipaddress
import secrets
from collections.abc import Collection

from starlette.datastructures import URL, Headers, QueryParams
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ls_backend.i18n import Language, parse_accept_language
from ls_backend.settings import BackendSettings
from ls_backend.web.link import TOKEN_PARAMETER
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg

MAX_REQUEST_BYTES = 64_000_000
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src 'self'; script-src 'self'; connect-src 'self'; "
        "style-src 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_credentials(settings: BackendSettings, host: str) -> None:
    """Raise `WsmialError` if listening on `host` would expose the backend without a password."""
    if not is_loopback(host) and not settings.credentials:
        raise WsmialError(
            msg(
                "On {host} other machines could reach patients' photos. Set WSMIAL_PASSWORD, for "
                "both `wsmial serve` and `wsmial setup`, or use --host 127.0.0.1.",
                host=host,
            )
        )


class SecurityMiddleware:
    """Rejects unauthenticated, cross-site and oversized requests before their body is read.

    Args:
        app: The application to protect.
        authorization: The Authorization header that every route except /health requires. If it
            is None, the Host header must name a loopback address, and `token` applies.
        token: The value of the query parameter that every path outside `public_paths` requires.
        public_paths: The paths whose responses contain no photo, file name or invite link.
    """

    def __init__(
        self, app: ASGIApp, authorization: str | None, token: str, public_paths: Collection[str]
    ) -> None:
        self._app, self._public_paths = app, public_paths
        self._expected_token = token.encode()
        self._expected_authorization = authorization.encode() if authorization else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            rejection = (
                self._check_access(scope, headers)
                or _check_origin(scope["path"], headers)
                or _check_body(scope["method"], headers)
            )
        await (rejection or self._app)(scope, receive, send)

    def _check_access(self, scope: Scope, headers: Headers) -> Response | None:
        path = scope["path"]
        if self._expected_authorization is None:
            # DNS rebinding: a site can resolve its own name to 127.0.0.1 to become same-origin.
            if not is_loopback(URL(f"//{headers.get('host', '')}").hostname or ""):
                return _reject_request(403, "Use 127.0.0.1 or localhost, or set WSMIAL_PASSWORD.")
            # A cookie is not an option: browsers send it to every port, including other users'.
            token = QueryParams(scope["query_string"]).get(TOKEN_PARAMETER, "").encode()
            if not (
                path in self._public_paths or secrets.compare_digest(token, self._expected_token)
            ):
                return _reject_token(headers)
        elif path != "/health":
            authorization = headers.get("authorization", "").encode()
            if not secrets.compare_digest(authorization, self._expected_authorization):
                return _reject_request(401, "Give the backend's user name and password.")
        return None


def _check_origin(path: str, headers: Headers) -> JSONResponse | None:
    # Browsers mark cross-site requests with these headers. A link to the status page is allowed.
    is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    is_page_navigation = path == "/" and headers.get("sec-fetch-dest") == "document"
    if "origin" in headers or (is_cross_site and not is_page_navigation):
        return _reject_request(403, "Web pages may not call the backend.")
    return None


def _check_body(method: str, headers: Headers) -> JSONResponse | None:
    if method != "POST":
        return None
    content_length = headers.get("content-length", "")
    if not content_length.isdecimal() or "transfer-encoding" in headers:
        return _reject_request(411, "Send the request with a Content-Length.")
    if int(content_length) > MAX_REQUEST_BYTES:
        return _reject_request(413, f"Requests may hold {MAX_REQUEST_BYTES // 10**6} MB at most.")
    if not headers.get("content-type", "").startswith("application/json"):
        return _reject_request(415, "Send JSON, with the content type application/json.")
    return None


def _reject_token(headers: Headers) -> Response:
    message = msg(
        "This address lacks the correct token. Open the complete link that wsmial printed when it "
        "started. `wsmial status` also prints it."
    )
    language = Language(parse_accept_language(headers.get("accept-language", "")))
    return PlainTextResponse(language.translate(message), 403, PAGE_HEADERS)


def _reject_request(status_code: int, detail: str) -> JSONResponse:
    headers = {"WWW-Authenticate": 'Basic realm="wsmial"'} if status_code == 401 else None
    return JSONResponse({"detail": detail}, status_code, headers)
