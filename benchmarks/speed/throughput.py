"""Measures the library's throughput, in photos per second.

`python -m benchmarks.speed.throughput WARM_UP_DIRECTORY PHOTO_DIRECTORY [MODEL_DIRECTORY]` prints
the rate of prediction or, without a model, of reading. A separate process starts with no loaded
networks, and can be restricted to an instruction set by environment variables.
"""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.library import add_files, predict_photos
from wsmial_core.model_files import load_model
from wsmial_core.photos.folder import list_photos


def measure_reading_rate(warm_up_directory: Path, photo_directory: Path, reader: Reader) -> float:
    """Measure feature extraction into an empty cache."""
    with TemporaryDirectory() as cache_directory:
        store = FeatureStore(Path(cache_directory), reader)
        return _measure_rate(
            lambda directory: add_files(store, list_photos(directory)),
            warm_up_directory,
            photo_directory,
        )


def measure_prediction_rate(
    warm_up_directory: Path, photo_directory: Path, model_directory: Path
) -> float:
    """Measure `predict_photos` with a saved model."""
    model = load_model(model_directory)
    return _measure_rate(
        lambda directory: predict_photos(model, directory), warm_up_directory, photo_directory
    )


def _measure_rate(
    process_directory: Callable[[Path], Iterable[object]],
    warm_up_directory: Path,
    photo_directory: Path,
) -> float:
    list(process_directory(warm_up_directory))
    start_time = time.perf_counter()
    photo_count = len(list(process_directory(photo_directory)))
    return photo_count / (time.perf_counter() - start_time)


def main(
    warm_up_directory: Path, photo_directory: Path, model_directory: Path | None = None
) -> None:
    """Print the rate of prediction if `model_directory` is given, and otherwise of reading."""
    if model_directory:
        print(measure_prediction_rate(warm_up_directory, photo_directory, model_directory))
    else:
        print(measure_reading_rate(warm_up_directory, photo_directory, Reader("dinov2")))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
