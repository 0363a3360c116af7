"""Renders the status page. It uses no external assets, and needs its scripts only to update."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from urllib.parse import urlencode, urlsplit

from babel.dates import format_timedelta
from starlette.requests import Request

from ls_backend.i18n import LANGUAGES, Language, get_template_environment, parse_accept_language
from ls_backend.project.status import METRIC_NAMES, Status
from ls_backend.web.link import TOKEN_PARAMETER
from ls_backend.web.security import is_loopback

_PACKAGE = "ls_backend.web"
SCRIPTS = {name: (files(_PACKAGE) / name).read_bytes() for name in ("idiomorph.min.js", "page.js")}


def get_request_language(request: Request) -> Language:
    """Return the language of the `language` query parameter, or else of Accept-Language."""
    code = request.query_params.get("language", "")
    if code not in LANGUAGES:
        code = parse_accept_language(request.headers.get("accept-language", ""))
    return Language(code, web=True)


def render_page(statuses: Sequence[Status], language: Language, token: str | None = None) -> str:
    """Render the page as HTML, with one section for each project's status.

    Args:
        token: The token to add to the page's URLs of the backend, if they need one.
    """

    def build_query(**parameters: str) -> str:
        query = urlencode(parameters | ({TOKEN_PARAMETER: token} if token else {}))
        return query and f"?{query}"

    def format_relative_time(timestamp: str) -> str:
        offset = datetime.fromisoformat(timestamp) - datetime.now(UTC)
        return format_timedelta(offset, add_direction=True, locale=language.code)

    template = get_template_environment(_PACKAGE, language.code).get_template("status.html")
    return template.render(
        statuses=statuses,
        metric_names=METRIC_NAMES,
        languages=LANGUAGES,
        build_query=build_query,
        format_relative_time=format_relative_time,
        is_loopback_url=_is_loopback_url,
    )


def _is_loopback_url(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")
