"""The source of time for scheduling decisions, which tests replace."""

import time
from typing import Protocol


class Clock(Protocol):
    """The two functions of the `time` module that the backend schedules by."""

    def monotonic(self) -> float:
        """Return seconds since an arbitrary point."""

    def time(self) -> float:
        """Return seconds since the Unix epoch."""


SYSTEM_CLOCK: Clock = time
