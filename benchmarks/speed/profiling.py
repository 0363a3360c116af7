"""Measurement of time and memory."""

import time
from collections.abc import Callable
from pathlib import Path


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function`, and return the elapsed wall-clock time."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def read_peak_megabytes(pid: int) -> float:
    """Read a process's peak resident memory. This requires Linux."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
