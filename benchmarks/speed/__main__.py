"""Measures speed and memory: `python -m benchmarks.speed [PART...]`, on an idle machine."""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data import CACHE_DIRECTORY, Metrics, record_results
from benchmarks.speed import detector, live, offline, rounds
from wsmial_core.features.hardware import get_fast_dtype

PARTS: dict[str, Callable[[Path], Metrics]] = {
    "reading": offline.measure_reading,
    "predicting": offline.measure_predicting,
    "commands": offline.measure_commands,
    "rounds": rounds.measure_rounds,
    "loop": live.measure_loop,
    "memory": live.measure_memory,
    "large-pools": offline.measure_large_pools,
    "detector": detector.measure_detector,
}
"""Each function takes an empty temporary directory."""

if __name__ == "__main__":
    dtype_name = str(get_fast_dtype()).removeprefix("torch.")
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for part_name in sys.argv[1:] or PARTS:
        # On the same file system as the feature cache, since some parts create hard links to it.
        with TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
            record_results(f"speed-{dtype_name}", PARTS[part_name](Path(temporary_directory)))
