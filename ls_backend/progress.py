"""The callback through which long operations report progress to their caller."""

from collections.abc import Iterable
from typing import Protocol


class ProgressBar(Protocol):
    """Wraps an iterable. `description` is a message that the implementation translates."""

    def __call__[T](self, items: Iterable[T], description: str, total: int, /) -> Iterable[T]: ...


def hide_progress[T](items: Iterable[T], description: str, total: int, /) -> Iterable[T]:
    """Return `items` without displaying anything."""
    return items
