"""Parsing of a label config's XML into its controls, images and data keys."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from wsmial_core.errors import WsmialError
from wsmial_core.labels.vocabulary import is_tooth_mark_term, parse_binary_label, parse_severity
from wsmial_core.messages import msg

ChoicePath = tuple[str, ...]
"""A choice as a result stores it: one value, or in a Taxonomy the values from the root down."""


class ConfigError(WsmialError):
    """A label config is invalid, or does not determine how annotations map to labels."""


@dataclass(frozen=True)
class Option:
    """A Choice tag or a Label tag.

    Attributes:
        value: The text that the editor displays.
        alias: The text that results store instead of `value`, if any.
        parents: The stored values of its ancestors in a nested control.
        children: The options directly below it in a nested control.
    """

    value: str
    alias: str | None = None
    parents: ChoicePath = ()
    children: tuple[Option, ...] = ()

    @property
    def stored_value(self) -> str:
        """The text that results store."""
        return self.alias or self.value

    @property
    def path(self) -> ChoicePath:
        """The path that results store."""
        return (*self.parents, self.stored_value)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The value, followed by the alias if there is one."""
        return (self.value, self.alias) if self.alias else (self.value,)

    @property
    def marked(self) -> bool | None:
        """The binary label that the built-in vocabulary gives its names, if any."""
        labels = map(parse_binary_label, self.names)
        return next((label for label in labels if label is not None), None)

    @cached_property
    def severity(self) -> int | None:
        """The severity that its names denote, from 1 (mild) to 3 (severe), if any."""
        return next(filter(None, map(parse_severity, self.names)), None)

    @property
    def names_tooth_marks(self) -> bool:
        """Whether a name refers to tooth marks explicitly, unlike "yes" or "mild"."""
        return any(map(is_tooth_mark_term, self.names))

    def matches_path(self, path: ChoicePath) -> bool:
        """Return whether a stored path ends at this option or at one of its descendants."""
        depth = len(self.parents)
        return len(path) > depth and path[:depth] == self.parents and path[depth] in self.names


@dataclass(frozen=True)
class Control:
    """A control tag, such as Choices or RectangleLabels.

    Attributes:
        name: Its name, which result items store as `from_name`.
        tag: The tag name in lower case, which result items store as `type`.
        to_name: The name of the object tag that it annotates.
        options: Its top-level options.
        nested: Whether results store paths instead of single values.
        heading: The text directly above it.
        attributes: Its XML attributes by lowercase name, since the editor ignores their case.
    """

    name: str
    tag: str
    to_name: str
    options: tuple[Option, ...] = ()
    nested: bool = False
    heading: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_per_region(self) -> bool:
        """Whether it applies to each region instead of the whole image."""
        return self.attributes.get("perregion", "").lower() == "true"

    @property
    def is_required(self) -> bool:
        """Whether the editor refuses to submit without a value for it."""
        return self.attributes.get("required", "").lower() == "true"

    @cached_property
    def all_options(self) -> list[Option]:
        """The options at all depths, in breadth-first order."""
        options = list(self.options)
        for option in options:
            options += option.children
        return options


@dataclass(frozen=True)
class LabelConfig:
    """The structure of a label config.

    Attributes:
        images: The `value` attribute of each Image tag, such as "$image", by the tag's name.
        controls: The control tags in document order.
        data_keys: The fields of a task's data that Label Studio requires on import.
    """

    images: Mapping[str, str]
    controls: tuple[Control, ...]
    data_keys: tuple[str, ...] = ()


def parse_label_config(xml: str) -> LabelConfig:
    """Parse a label config, or raise `ConfigError` if it is malformed or has a DTD."""
    try:
        root: Element = ElementTree.fromstring(xml.strip(), forbid_dtd=True)
    except (ParseError, DefusedXmlException) as error:
        raise ConfigError(
            msg(
                "The labelling config is not plain XML ({cause}). Correct it under Settings > "
                "Labeling Interface, and leave out any DOCTYPE.",
                cause=type(error).__name__,
            )
        ) from None
    named_elements = [element for element in root.iter() if element.get("name")]
    images = {
        element.attrib["name"]: element.get("value", "")
        for element in named_elements
        if element.tag.lower() == "image"
    }
    # Label Studio takes the whole value if it starts with $, and otherwise the first $word in it.
    matches = (
        re.search(r"^\$(.+)|\$(\w+)", element.get("value", "")) for element in named_elements
    )
    data_keys = dict.fromkeys(match[1] or match[2] for match in matches if match)
    return LabelConfig(images, tuple(_parse_controls(root)), tuple(data_keys))


def _parse_controls(root: Element) -> Iterator[Control]:
    heading = ""
    for element in root.iter():
        tag, name, to_name = element.tag.lower(), element.get("name"), element.get("toName")
        if tag == "header" or (tag == "text" and not heading):
            heading = element.get("value", "")
        elif name and to_name:
            attributes = {key.lower(): value for key, value in element.items()}
            nested = tag == "taxonomy" or attributes.get("allownested", "").lower() == "true"
            options = tuple(_parse_options(element, (), nested))
            yield Control(name, tag, to_name, options, nested, heading, attributes)
            heading = ""


def _parse_options(parent: Element, parent_path: ChoicePath, nested: bool) -> Iterator[Option]:
    for element in parent:
        is_option = element.tag.lower() in ("choice", "label")
        if is_option:
            value, alias = element.get("value", ""), element.get("alias")
            path = (*parent_path, alias or value)
            children = tuple(_parse_options(element, path, nested)) if nested else ()
            yield Option(value, alias, parent_path, children)
        if not (is_option and nested):
            yield from _parse_options(element, parent_path, nested)
