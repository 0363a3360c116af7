"""Generated inputs: photos that are in no cache, and features for large pools."""

from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

from benchmarks.data import load_dataset
from wsmial_core.features.store import FeatureStore
from wsmial_core.storage import compute_content_key, write_cache_file

_MAX_DISTINCT_FEATURE_FILES = 3000


def write_uncached_photos(directory: Path, count: int, size: tuple[int, int] | None = None) -> Path:
    """Create `directory` with `count` slightly rotated copies of real photos, and return it.

    With `size`, the copies are resized and get noise like that of a camera sensor.
    """
    directory.mkdir()
    noise = Image.effect_noise(size, 60).convert("RGB") if size else None
    for index, path in enumerate(islice(cycle(load_dataset("tongues").paths.values()), count)):
        image = Image.open(path).rotate(1 + index % 5, Image.Resampling.BILINEAR)
        if noise:
            image = Image.blend(image.resize(noise.size), noise, 0.05)
        image.save(directory / f"{index}.jpg", quality=90)
    return directory


def write_perturbed_features(store: FeatureStore, count: int) -> list[str]:
    """Fill `store` with `count` perturbed copies of real features, and return their keys.

    Extracting this many would take hours. Beyond `_MAX_DISTINCT_FEATURE_FILES`, the files are hard
    links, which the store still loads and scores separately.
    """
    dataset = load_dataset("tongues")
    keys = [compute_content_key(str(index).encode()) for index in range(count)]
    for index, (key, source_key) in enumerate(zip(keys, cycle(dataset.labels), strict=False)):
        if index >= _MAX_DISTINCT_FEATURE_FILES:
            target_key = keys[index % _MAX_DISTINCT_FEATURE_FILES]
            store.get_path(key).hardlink_to(store.get_path(target_key))
        else:
            features = dataset.store.load(source_key)
            scale = features.scale * (1 + 0.05 * torch.randn_like(features.scale))
            write_cache_file(store.get_path(key), replace(features, scale=scale).to_bytes())
    return keys
