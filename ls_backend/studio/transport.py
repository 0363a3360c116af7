"""The HTTP client for Label Studio, with retries and one exception class per kind of failure."""

from collections.abc import Callable, Generator
from typing import Any, override

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from ls_backend.settings import TOKEN_FIX
from ls_backend.studio.certificates import create_ssl_context, explain_certificate_error
from wsmial_core.errors import WsmialError
from wsmial_core.messages import join_sentences, msg

# The timeout is short so that the status page promptly reports an unresponsive Label Studio.
REQUEST_TIMEOUT_SECONDS = 20
_MAX_REASON_LENGTH = 400


class StudioError(WsmialError):
    """A request to Label Studio failed."""


class StudioUnavailableError(StudioError):
    """Label Studio is down, slow or overloaded. A later retry may succeed."""


class TokenError(StudioError):
    """The API token is invalid or has expired."""


class NotFoundError(StudioError):
    """Label Studio responded with 404."""


class ProjectGoneError(StudioError):
    """The requested project does not exist."""


class RefreshingAuth(httpx.Auth):
    """Resends a request once with a new access token, if Label Studio rejects the current one.

    The SDK renews an access token by the local clock, which may be behind Label Studio's.

    Args:
        refresh_authorization: Returns the Authorization header with a new access token.
    """

    def __init__(self, refresh_authorization: Callable[[], str]) -> None:
        self._refresh_authorization = refresh_authorization

    @override
    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        response = yield request
        has_access_token = request.headers.get("authorization", "").startswith("Bearer ")
        if response.status_code == 401 and has_access_token:
            request.headers["authorization"] = self._refresh_authorization()
            yield request


class Transport(httpx.Client):
    """An HTTP client that raises a `StudioError` for every failure.

    It follows no redirects, so that the token is sent only to Label Studio.
    """

    def __init__(self, url: str) -> None:
        is_https = url.startswith("https:")
        super().__init__(
            base_url=url,
            # Label Studio's built-in server stalls for 40 ms per request on a reused connection.
            headers={"Connection": "close"},
            timeout=httpx.Timeout(REQUEST_TIMEOUT_SECONDS, connect=5),
            trust_env=is_https,  # A proxy could read the token in plain HTTP.
            verify=create_ssl_context() if is_https else True,
        )

    def request(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Response:
        """Send a request, and retry transient failures other than timeouts.

        A POST is never retried: it is not idempotent, and may have succeeded despite the error.
        """
        retrying = Retrying(
            retry=retry_if_exception(_should_retry),
            stop=stop_after_attempt(1 if method == "POST" else 3),
            wait=wait_exponential(0.2),
            reraise=True,
        )
        return retrying(self._send_once, method, url, **options)

    def _send_once(self, method: str, url: httpx.URL | str, **options: Any) -> httpx.Response:
        try:
            response = super().request(method, url, **options)
        except httpx.TransportError as error:
            if explanation := explain_certificate_error(error):
                problem = msg("Cannot connect to Label Studio at {url}.", url=self.base_url)
                raise StudioUnavailableError(join_sentences(problem, explanation)) from error
            raise StudioUnavailableError(
                msg(
                    "Label Studio does not answer at {url} ({cause}). Start it, or correct "
                    "LABEL_STUDIO_URL.",
                    url=self.base_url,
                    cause=type(error).__name__,
                )
            ) from error
        _validate_response(method, response)
        return response


def _validate_response(method: str, response: httpx.Response) -> None:
    status_code = response.status_code
    summary = msg(
        "Label Studio answered {status} to {method} {path}",
        status=status_code,
        method=method,
        path=response.url.path,
    )
    if status_code == 401:
        raise TokenError(
            msg(
                "Label Studio refused the token. If `wsmial up` runs it, stop wsmial and start it "
                "again. With a Label Studio of your own: {token_fix}",
                token_fix=TOKEN_FIX,
            )
        )
    if status_code == 404:
        raise NotFoundError(
            msg(
                "{summary}. Check that LABEL_STUDIO_URL is Label Studio's address.", summary=summary
            )
        )
    if status_code == 507:
        raise StudioUnavailableError(
            msg("The disk that holds Label Studio's data is full. Free some space.")
        )
    if status_code >= 500 or status_code in (408, 429):
        raise StudioUnavailableError(
            msg("{summary}. It may be busy; if this lasts, see its log.", summary=summary)
        )
    if response.is_redirect:
        raise StudioError(
            msg(
                "{summary}. Set LABEL_STUDIO_URL to the address that it redirects to.",
                summary=summary,
            )
        )
    if response.content and "json" not in response.headers.get("content-type", ""):
        raise StudioError(msg("{summary}, without JSON. Check LABEL_STUDIO_URL.", summary=summary))
    if response.is_error:
        body = response.json() if response.content else None
        if isinstance(body, dict):
            body = body.get("validation_errors") or body.get("detail") or body
        reason = _format_error_body(body)[:_MAX_REASON_LENGTH]
        raise StudioError(msg("{summary}: {reason}", summary=summary, reason=reason))


def _format_error_body(body: Any) -> str:
    if isinstance(body, dict):
        return "; ".join(f"{name}: {_format_error_body(value)}" for name, value in body.items())
    return " ".join(map(_format_error_body, body)) if isinstance(body, list) else str(body)


def _should_retry(error: BaseException) -> bool:
    is_timeout = isinstance(error.__cause__, httpx.TimeoutException)
    return isinstance(error, StudioUnavailableError) and not is_timeout
