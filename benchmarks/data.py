"""The data sets, folds and result files that all benchmarks share."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from platformdirs import user_cache_path
from sklearn.model_selection import StratifiedKFold

from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.photos.folder import list_photos, read_photo_file
from wsmial_core.photos.label_table import read_labels

DATA_DIRECTORY = Path(os.environ.get("WSMIAL_TEST_PHOTOS", "../shared/data")).resolve()
CACHE_DIRECTORY = user_cache_path("wsmial-benchmarks")
"""Holds features, weights and predictions. They derive from the photos, so they stay out of git."""
RESULTS_DIRECTORY = Path(__file__).parent / "results"
FOLD_COUNT = 5

Labels = dict[str, bool]
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """Labeled photos with cached features. Both mappings are by key, in file name order."""

    store: FeatureStore
    paths: dict[str, Path]
    labels: Labels

    def select_labels_with_tongue(self) -> Labels:
        """Select the labels of the photos in which a tongue was detected."""
        return {key: label for key, label in self.labels.items() if self.store.load(key).has_tongue}

    def iterate_folds(self) -> Iterator[tuple[Labels, Labels]]:
        """Yield the training labels and the test labels of each fixed fold."""
        keys, labels = list(self.labels), list(self.labels.values())
        splitter = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
        for training_indices, test_indices in splitter.split(keys, labels):
            yield (
                {keys[index]: labels[index] for index in training_indices},
                {keys[index]: labels[index] for index in test_indices},
            )


@cache
def get_feature_store() -> FeatureStore:
    """Return the feature cache that all benchmarks share."""
    return FeatureStore(CACHE_DIRECTORY, Reader("dinov2"))


@cache
def load_dataset(name: str) -> Dataset:
    """Load the data set in the directory `name`, and extract the features that are not cached."""
    store, paths_by_name = get_feature_store(), list_photos(DATA_DIRECTORY / name / "images")
    labels_by_name = read_labels(DATA_DIRECTORY / name / "labels.csv", paths_by_name)
    sources = {
        file_name: partial(read_photo_file, path) for file_name, path in paths_by_name.items()
    }
    keys_by_name = {file_name: str(key) for file_name, key in store.add_photos(sources)}
    return Dataset(
        store,
        paths={key: paths_by_name[file_name] for file_name, key in keys_by_name.items()},
        labels={key: labels_by_name[file_name] for file_name, key in keys_by_name.items()},
    )


def add_images(store: FeatureStore, images: Mapping[Any, Image.Image]) -> list[str]:
    """Add images to `store` as JPEG files, and return their keys in the same order."""
    sources = {name: partial(encode_jpeg, image) for name, image in images.items()}
    return [str(key) for _, key in store.add_photos(sources)]


def encode_jpeg(image: Image.Image) -> bytes:
    """Encode an image as a JPEG file of quality 92."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def load_mask(photo_path: Path) -> Image.Image:
    """Load a photo's tongue mask from the `masks` directory beside `images`."""
    return Image.open(photo_path.parent.parent / "masks" / f"{photo_path.stem}.png").convert("L")


def record_results(benchmark_name: str, results: Mapping[str, Any]) -> None:
    """Print `results`, and merge them into `results/<benchmark_name>.json`."""
    path, results = RESULTS_DIRECTORY / f"{benchmark_name}.json", _round_floats(results)
    previous_results = json.loads(path.read_text()) if path.exists() else {}
    lines = (
        f" {json.dumps(key)}: {json.dumps(value)}"
        for key, value in {**previous_results, **results}.items()
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for key, value in results.items():
        print(f"{key}: {json.dumps(value)}", flush=True)


def _round_floats(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(item) for item in value]
    return round(float(value), 4) if isinstance(value, float | np.floating) else value
