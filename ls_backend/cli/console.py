"""Terminal output. Results go to stdout; notices, logs and progress bars go to stderr."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import RLock

import click
lazy from tqdm import tqdm

from ls_backend.i18n import translate_for_terminal, translate_log_record


def sanitize_text(text: str) -> str:
    """Replace control characters, so that file names and titles cannot send escape sequences."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def print_result(text: str) -> None:
    """Translate `text` and print it to stdout."""
    click.echo(sanitize_text(translate_for_terminal(text)))


def print_notice(text: str) -> None:
    """Translate `text` and print it to stderr."""
    click.echo(sanitize_text(translate_for_terminal(text)), err=True)


def show_progress[T](items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Wrap `items` in a progress bar, which is displayed only if stderr is a terminal.

    Args:
        items: The iterable to track.
        description: The untranslated caption of the bar.
        total: The expected number of items.
    """
    tqdm.set_lock(RLock())  # The default lock starts a second Python process.
    progress_bar: Iterable[T] = tqdm(
        items, desc=translate_for_terminal(description), total=total, disable=None, leave=False
    )
    return progress_bar


@contextmanager
def log_to_terminal() -> Iterator[None]:
    """Write the backend's log to stderr, translated and with timestamps, within the context."""
    handler = logging.StreamHandler()
    handler.addFilter(translate_log_record)
    logging.basicConfig(
        format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler]
    )
    logger = logging.getLogger("ls_backend")
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logging.getLogger().removeHandler(handler)
