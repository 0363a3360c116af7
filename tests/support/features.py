"""Reading a photo can take a second of CPU time, so a run reads each once and reuses the result."""

import os
import shutil
from pathlib import Path

from wsmial_core.features.reader import PhotoFeatures, Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.settings import RECIPES
from wsmial_core.storage import compute_content_key, read_cache_file


def get_weights_directory():
    return Path(os.environ["WSMIAL_WEIGHTS"]) if os.environ.get("WSMIAL_WEIGHTS") else None


def create_feature_store(cache):
    return FeatureStore(cache, Reader("dinov2", get_weights_directory()))


def copy_cached_features(feature_directory, project_path, photos):
    """Copy the photos' features into a project's cache, which a backend may be filling."""
    cache = project_path / "cache" / feature_directory.name
    cache.mkdir(parents=True, exist_ok=True)
    for photo in photos:
        name = f"{compute_content_key(photo.read_bytes())}.features"
        Path(shutil.copy(feature_directory / name, project_path.parent)).replace(cache / name)


def build_memoized_extractor(feature_directories):
    """Build a `Reader.extract_features` that skips the networks for the photos cached there.

    Downloading, decoding and storing still run, and so do the networks for any other photo.
    """
    extract_features = Reader.extract_features

    def load_features(reader, data):
        name = f"{compute_content_key(data)}.features"
        for directory in feature_directories if reader.recipe == RECIPES["dinov2"] else ():
            if cached := read_cache_file(Path(directory, name)):
                return PhotoFeatures.from_bytes(cached)
        return None

    def extract_memoized(reader, photos):
        return [
            load_features(reader, photo[0]) or extract_features(reader, [photo])[0]
            for photo in photos
        ]

    return extract_memoized
