"""User-facing messages: English strings that retain their template for later translation.

Combine messages with the `join_*` functions. `+` and f-strings discard the template.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce
from typing import Any

_MAX_LISTED_ITEMS = 8


class Message(str):
    """A formatted English string, with the template and values that produced it."""

    template: str
    values: Mapping[str, Any]
    """Numbers, strings and nested messages. The value `parts` is a list that is joined pairwise."""
    web_text: str | None = None
    """The alternative text for a web page, whose reader has no terminal."""

    def __str__(self) -> str:
        return self  # Preserve the template, so that `str(error)` is still translatable.

    def with_values(self, **values: object) -> Message:
        """Return a copy in which `values` fill the remaining placeholders."""
        return msg(self.template, **self.values, **values)

    def with_web_text(self, web_text: str) -> Message:
        """Return a copy that web pages display as `web_text`."""
        message = self.with_values()
        message.web_text = web_text
        return message


class _PartialValues(dict[str, Any]):
    def __missing__(self, name: str) -> str:
        return f"{{{name}}}"  # Preserve the placeholder for a later `with_values` call.


def msg(template: str, /, **values: object) -> Message:
    """Create a translatable message.

    Args:
        template: A `str.format` template. It must be a literal, so that Babel can extract it.
        **values: Placeholder values. All but numbers and lists are converted with `str`.
    """
    converted_values = {
        name: value if isinstance(value, int | float | list) else str(value)
        for name, value in values.items()
    }
    message = Message(_format_template(template, converted_values, lambda value: value))
    message.template, message.values = template, converted_values
    return message


def join_messages(pair_template: Message, parts: Iterable[str]) -> str:
    """Join `parts` from left to right with a template that contains `{one}` and `{other}`."""
    return pair_template.with_values(parts=part_list) if (part_list := list(parts)) else ""


def join_sentences(*parts: str | None) -> str:
    """Join the non-empty `parts` with spaces."""
    return join_messages(msg("{one} {other}"), filter(None, parts))


def join_list(parts: Iterable[str]) -> str:
    """Join `parts` with commas."""
    return join_messages(msg("{one}, {other}"), parts)


def join_clauses(parts: Iterable[str]) -> str:
    """Join `parts` with semicolons."""
    return join_messages(msg("{one}; {other}"), parts)


def join_lines(parts: Iterable[str]) -> str:
    """Join `parts` with newlines."""
    return join_messages(msg("{one}\n{other}"), parts)


def format_truncated_list(items: Collection[str]) -> str:
    """List the first `_MAX_LISTED_ITEMS` items, followed by the count of the remaining items."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    listed_items = join_list(list(items)[:_MAX_LISTED_ITEMS])
    if omitted_count > 0:
        return msg("{items} and {count} more", items=listed_items, count=omitted_count)
    return listed_items


def translate_message(
    text: Any, translate: Callable[[str], str], *, use_web_text: bool = False
) -> Any:
    """Format a message and its nested messages from translated templates.

    Args:
        text: The message. Any other value, such as user-supplied text, is returned unchanged.
        translate: Maps an English template to its translation.
        use_web_text: Whether to use the `web_text` of the messages that have it.
    """
    if not isinstance(text, Message):
        return text
    if use_web_text and text.web_text is not None:
        return translate_message(text.web_text, translate, use_web_text=use_web_text)
    return _format_template(
        translate(text.template),
        text.values,
        lambda value: translate_message(value, translate, use_web_text=use_web_text),
    )


def _format_template(
    template: str, values: Mapping[str, Any], convert_value: Callable[[Any], Any]
) -> str:
    if "parts" in values:
        parts = filter(None, map(convert_value, values["parts"]))
        first_part: str = next(parts, "")
        return reduce(lambda left, right: template.format(one=left, other=right), parts, first_part)
    converted_values = {name: convert_value(value) for name, value in values.items()}
    return template.format_map(_PartialValues(converted_values))
