"""The backend process that the speed benchmarks measure."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.backends import BackendProcess
from tests.support.polling import wait_until
from tests.support.projects import LiveProject
from tests.support.releases import REPOSITORY
from tests.support.studio import StudioServer

TIMEOUT_SECONDS = 900


class BenchmarkBackend(BackendProcess):  # type: ignore[misc]  # mypy skips the tests package.
    """A `BackendProcess` with the real entry point, and a timeout that suits large projects."""

    def __init__(self, studio: StudioServer, home_directory: Path) -> None:
        super().__init__(studio, home_directory)
        # With a source directory, commands also run as subprocesses, so timings include start-up.
        self.source = REPOSITORY

    def wait_for_status(self, project: LiveProject, predicate: Callable[[Any], object]) -> Any:
        """Poll the project's status until `predicate` accepts it, and return it."""
        return wait_until(
            lambda: predicate(status := project.get_status()) and status, timeout=TIMEOUT_SECONDS
        )
