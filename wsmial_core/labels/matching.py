"""Matches the file references in a label source to photo names.

A reference is a file name, path or URL as the source contains it. A photo name is the photo's path
relative to the photo directory. Names change and are reused, so a content key takes precedence.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from wsmial_core.errors import WsmialError
from wsmial_core.messages import join_list, msg
from wsmial_core.photos.folder import compute_file_key

# A labeling tool adds a random prefix to an upload, and may add a second prefix on export.
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(?:-|__)")
_UPLOAD_KEY_PATTERN = re.compile(rf"(?:{_UPLOAD_PREFIX.pattern})+([0-9a-f]{{32}})(?:\.\w+)?$")
_CONTENT_KEY_PATTERN = re.compile(r"[0-9a-f]{32}")
_TASK_QUALIFIER = re.compile(r" \(task \d+\)$")

type PhotoSource = Path | Callable[[], str | None] | None
"""A photo's file, or a function that returns its content key, or None if neither is available."""


class _KeyedReference(str):
    __slots__ = ("is_replaced", "key")
    key: str | None
    is_replaced: bool


def attach_key(reference: str, key: str | None, *, is_replaced: bool = False) -> str:
    """Return `reference` as a string that matches only photos with the content key `key`.

    Args:
        reference: The file name, path or URL.
        key: The content key that the source states. Any other text is ignored.
        is_replaced: Whether the source states that another photo has taken the name.
    """
    key = key if key and _CONTENT_KEY_PATTERN.fullmatch(key) else None
    if not (key or is_replaced):
        return reference
    keyed_reference = _KeyedReference(reference)
    keyed_reference.key, keyed_reference.is_replaced = key, is_replaced
    return keyed_reference


def qualify_name(name: str, task_id: int) -> str:
    """Return a unique photo name for one of several tasks named `name`, which `name` matches."""
    return f"{name} (task {task_id})"


def parse_upload_key(reference: str) -> str | None:
    """Return the content key in the name of a file that wsmial uploaded, or None."""
    match = _UPLOAD_KEY_PATTERN.search(reference)
    return match[1] if match else None


class PhotoMatcher:
    """Resolves file references to photo names.

    Attributes:
        files: The path by photo name, for the photos whose path is available.
    """

    def __init__(self, photos: Collection[str]) -> None:
        """Index the photo names.

        Args:
            photos: The photo names. A mapping from each name to its `PhotoSource` also enables
                matching by content key.
        """
        self._names = set(photos)
        self._sources: Mapping[str, PhotoSource] = photos if isinstance(photos, Mapping) else {}
        self.files = {name: path for name, path in self._sources.items() if isinstance(path, Path)}
        self._get_key = cache(self._compute_key)
        # A reader looks up each row's references several times.
        self._match_name = lru_cache(16)(self._find_names)
        self._names_by_variant: dict[str, list[str]] = defaultdict(list)
        self._names_by_upload_name: dict[str, list[str]] = defaultdict(list)
        self._prefixed_references: dict[str, str] = {}
        for name in photos:
            path = PurePosixPath(_TASK_QUALIFIER.sub("", name).casefold())
            for variant in {str(path), str(path.parent / path.stem), path.name, path.stem}:
                self._names_by_variant[variant].append(name)
            for upload_name in {_sanitize_upload_name(path.name), _sanitize_upload_name(path.stem)}:
                self._names_by_upload_name[upload_name].append(name)

    def find_matches(self, reference: str) -> list[str]:
        """Return the photo names that match `reference` under the strictest rule that has any."""
        names = self._match_name(reference)
        if isinstance(reference, _KeyedReference):
            key = reference.key
            names = [] if reference.is_replaced else names
            names = [name for name in names if self._get_key(name) in (key, None)]
            if key and not names and key in self._name_by_content_key:
                return [self._name_by_content_key[key]]
        # Several names of one photo are not ambiguous.
        if len(names) > 1 and (key := self._get_key(names[0])):
            return names[:1] if all(self._get_key(name) == key for name in names) else names
        return names

    def is_replaced(self, reference: str) -> bool:
        """Return whether the photo of `reference` is absent, and another one took its name."""
        return (
            isinstance(reference, _KeyedReference)
            and not self.find_matches(reference)
            and (reference.is_replaced or bool(self._match_name(reference)))
        )

    def resolve_name(self, reference: str, location: str) -> str:
        """Return the only photo name that matches `reference`.

        Args:
            reference: The file name, path or URL.
            location: The position of `reference` in its source, for error messages.

        Raises:
            WsmialError: No photo matches, or the match is ambiguous.
        """
        matches = self.find_matches(reference)
        if len(matches) == 1:
            self._require_consistent_prefix(matches[0], reference, location)
            return matches[0]
        problem = msg("is not among the photos")
        if matches:
            problem = msg("could be any of {names}", names=join_list(matches))
        raise WsmialError(
            msg(
                "{location}: {reference!r} {problem}. Write its path from the photo folder, or "
                "remove it.",
                location=location,
                reference=reference,
                problem=problem,
            )
        )

    def _require_consistent_prefix(self, name: str, reference: str, location: str) -> None:
        """Reject a second directory prefix for a photo, such as ward2/a.jpg after ward1/a.jpg."""
        path = _parse_path(reference.casefold())
        is_keyed = isinstance(reference, _KeyedReference) and self._get_key(name)
        if not is_keyed and str(path).endswith(f"/{name.casefold()}"):
            first_reference = self._prefixed_references.setdefault(name, reference)
            if _parse_path(first_reference.casefold()) != path:
                raise WsmialError(
                    msg(
                        "{location}: {reference!r} and {first_reference!r} could both be {name}. "
                        "Write paths from the photo folder, or give the folder above it.",
                        location=location,
                        reference=reference,
                        first_reference=first_reference,
                        name=name,
                    )
                )

    def _find_names(self, reference: str) -> list[str]:
        return next(filter(None, self._iterate_matches_by_rule(reference)), [])

    def _iterate_matches_by_rule(self, reference: str) -> Iterator[list[str]]:
        """Yield the names that each matching rule finds, from the strictest rule to the loosest."""
        path = _parse_path(reference)
        yield [str(path)] if str(path) in self._names else []
        yield self._names_by_variant.get(str(path).casefold(), [])
        decoded_path = _parse_path(unquote(reference).casefold())
        # A reference may include parents of the photo directory. The rest must be the full name.
        for start in range(len(decoded_path.parts)):
            suffix = "/".join(decoded_path.parts[start:])
            candidates = self._names_by_variant.get(suffix, [])
            yield [name for name in candidates if name.casefold() == suffix]
        file_name = decoded_path.name
        while prefix := _UPLOAD_PREFIX.match(file_name):
            file_name = file_name[prefix.end() :]
            yield self._names_by_upload_name.get(_sanitize_upload_name(file_name), [])
        if len(decoded_path.parts) == 1 and decoded_path.suffix:
            yield self._names_by_upload_name.get(decoded_path.name, [])
        if (key := parse_upload_key(reference)) and key in self._name_by_content_key:
            yield [self._name_by_content_key[key]]

    @cached_property
    def _name_by_content_key(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for name in self._sources:
            if key := self._get_key(name):
                names.setdefault(key, name)
        return names

    def _compute_key(self, name: str) -> str | None:
        source = self._sources.get(name)
        return compute_file_key(source) if isinstance(source, Path) else source and source()


def _parse_path(reference: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", reference.strip()).replace("\\", "/"))


def _sanitize_upload_name(name: str) -> str:
    """Apply the file name sanitization that Django applies to uploads."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))
