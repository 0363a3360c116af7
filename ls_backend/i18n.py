"""Language selection, and the translation of messages, stored messages and HTML templates.

`wsmial --help` imports this module, so all third-party imports are lazy.
"""

import ctypes
import locale
import logging
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

lazy from babel.messages.pofile import read_po
lazy from jinja2 import Environment, PackageLoader, StrictUndefined
lazy from markupsafe import Markup, escape
lazy from pydantic import PlainSerializer, PlainValidator, SerializationInfo

from wsmial_core.messages import Message, msg, translate_message

LANGUAGES = {"en": "English", "zh": "中文"}
ENGLISH_CONTEXT = {"english": True}
"""The pydantic serialization context that dumps each `StoredMessage` as an English string."""

type StoredMessage = Annotated[
    str, PlainValidator(_deserialize_message), PlainSerializer(_serialize_message)
]
"""A pydantic field that stores a message's template and values, for translation after loading."""


@dataclass(frozen=True)
class Language:
    """A translator into one language.

    Attributes:
        code: A key of `LANGUAGES`.
        web: Whether the text is for a web page. Its reader has no terminal, so a message's web text
            replaces any instruction to run a command.
    """

    code: str = "en"
    web: bool = False

    def translate(self, text: str) -> str:
        """Translate a message. Any other string, such as user input, is returned unchanged."""
        return str(translate_message(text, self.translate_template, use_web_text=self.web))

    def translate_template(self, template: str) -> str:
        """Look up an English template in the catalog, and fall back to the template itself."""
        translation = load_catalog(self.code).get(template) or template
        return translation.replace("`", "") if self.web else translation


ENGLISH = Language()
_terminal_language = ENGLISH


@cache
def load_catalog(code: str) -> dict[str, str]:
    """Load a language's translations by their English templates.

    The PO file is parsed directly, so there is no compiled MO file that could become stale.
    """
    if code == ENGLISH.code:
        return {}
    with (files("ls_backend") / "locale" / f"{code}.po").open("rb") as file:
        return {str(entry.id): str(entry.string) for entry in read_po(file) if entry.id}


def select_language(tags: Iterable[str]) -> str:
    """Return the first supported language among tags such as zh-CN or zh_TW.UTF-8, or "en"."""
    codes = (re.split(r"[-_.@]", tag.strip().lower())[0] for tag in tags)
    return next((code for code in codes if code in LANGUAGES), ENGLISH.code)


def parse_accept_language(header: str) -> str:
    """Return the supported language with the highest quality value in an Accept-Language header."""
    qualities = {}
    for entry in header.split(","):
        quality = re.search(r";\s*q=([01](?:\.\d*)?)", entry)
        qualities[entry.partition(";")[0]] = float(quality[1]) if quality else 1
    accepted_tags = filter(qualities.get, qualities)
    return select_language(sorted(accepted_tags, key=lambda tag: -qualities[tag]))


def detect_system_language() -> str:
    """Return the language of gettext's environment variables, or else of the Windows interface."""
    for name in ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG"):
        if tags := os.environ.get(name):
            return select_language(tags.split(":"))
    if sys.platform == "win32":
        language_id = ctypes.windll.kernel32.GetUserDefaultUILanguage()
        return select_language([locale.windows_locale.get(language_id, "")])
    return ENGLISH.code


def set_terminal_language(code: str | None) -> None:
    """Set this process's language for terminal output. None selects the system's language."""
    global _terminal_language
    _terminal_language = Language(code or detect_system_language())
    if logging.lastResort:
        logging.lastResort.addFilter(translate_log_record)


def get_terminal_language() -> Language:
    """Return this process's language for terminal output."""
    return _terminal_language


def translate_for_terminal(text: str) -> str:
    """Translate a message into the terminal's language."""
    return _terminal_language.translate(text)


def translate_log_record(record: logging.LogRecord) -> bool:
    """Translate a record's message in place. This is a filter for terminal log handlers."""
    if isinstance(record.msg, Message):
        record.msg = translate_for_terminal(record.msg)
    return True


@cache
def get_template_environment(package: str, language_code: str) -> Environment:
    """Return the Jinja environment that renders a package's HTML templates in one language.

    A template can call `msg(...)` as Python code does, and apply the `translate` filter to a
    message. The global `language` holds `language_code`.
    """
    language = Language(language_code, web=True)

    def render_message(template: str, /, **values: object) -> Markup:
        translated_values = {
            name: translate_message(value, language.translate_template, use_web_text=True)
            for name, value in values.items()
        }
        return escape(language.translate_template(template)).format(**translated_values)

    environment = Environment(
        loader=PackageLoader(package, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.globals |= {"msg": render_message, "language": language_code}
    environment.filters["translate"] = language.translate
    return environment


def _serialize_message(value: Any, info: SerializationInfo) -> Any:
    if isinstance(value, list):
        return [_serialize_message(element, info) for element in value]
    if not isinstance(value, Message):
        return value
    if info.context == ENGLISH_CONTEXT:
        return str.__str__(value)
    return {
        "template": value.template,
        "values": {name: _serialize_message(part, info) for name, part in value.values.items()},
        "plain": _serialize_message(value.web_text, info),
    }


def _deserialize_message(data: Any) -> Any:
    match data:
        case {"template": str(template), "values": dict(values), "plain": web_text}:
            parsed_values = {name: _deserialize_message(value) for name, value in values.items()}
            message = msg(template, **parsed_values)
            if web_text is None:
                return message
            return message.with_web_text(_deserialize_message(web_text))
        case list():
            return list(map(_deserialize_message, data))
        case str() | int() | float():
            return data
    raise ValueError(f"Expected a serialized message, got {type(data).__name__}.")
