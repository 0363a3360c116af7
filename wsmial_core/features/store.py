"""The feature cache: one directory per recipe, with one content-addressed file per photo."""

import shutil
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path

import torch

from wsmial_core.errors import DamagedFileError, PhotoError, WsmialError
from wsmial_core.features.hardware import create_reader_pool, get_device
from wsmial_core.features.reader import FEATURE_FORMAT, PhotoFeatures, Reader
from wsmial_core.messages import msg
from wsmial_core.settings import Recipe
from wsmial_core.storage import compute_content_key, read_cache_file, remove_file, write_cache_file

MEMORY_CACHE_SIZE = 1200
"""The number of photos whose features each store holds in memory."""
_GPU_BATCH_SIZE = 16


class FeatureStore:
    """Caches the features that a `Reader` extracts. A photo's key is the hash of its content.

    Attributes:
        reader: Extracts the features of new photos.
        directory: Contains the files of the reader's recipe.
        load: Returns the `PhotoFeatures` of a key through an LRU cache. Raises `DamagedFileError`
            if the photo's file is missing or invalid.
        originals: By key, a function that returns the photo's bytes or raises `PhotoError`. A
            recipe with another detector needs them, because a model depends on its exact crop.
    """

    def __init__(
        self, cache_directory: Path, reader: Reader, source_store: FeatureStore | None = None
    ) -> None:
        """Create a store. No file is written until a photo is added.

        Args:
            cache_directory: The parent of the directories of all recipes.
            reader: Extracts the features of new photos.
            source_store: If given, missing features are computed from the crops in this store.
        """
        self.reader, self._source_store = reader, source_store
        self.directory = cache_directory / f"{reader.recipe.cache_name}-{FEATURE_FORMAT}"
        self.load = lru_cache(MEMORY_CACHE_SIZE)(self._load_uncached)
        self.originals: dict[str, Callable[[], bytes]] = {}
        self._derived_stores: dict[Recipe, FeatureStore] = {}

    def __contains__(self, key: str) -> bool:
        return self.get_path(key).exists()

    def get_path(self, key: str, suffix: str = "features") -> Path:
        """Return the path of a photo's feature file, or of its sidecar file with `suffix`."""
        return self.directory / f"{key}.{suffix}"

    def get_store_for_recipe(
        self, recipe: Recipe, prefetch_keys: Iterable[str] = ()
    ) -> FeatureStore:
        """Return a store of the same photos under `recipe`, which may be this store.

        Args:
            recipe: A recipe with the same backbone as this store's.
            prefetch_keys: The photos to compute now, in parallel. Others are computed on load.

        Raises:
            WsmialError: `recipe` has a different backbone.
        """
        if recipe == self.reader.recipe:
            return self
        if recipe.backbone != self.reader.recipe.backbone:
            raise WsmialError(
                msg("These photos were read for another preset. Read them with this one.")
            )
        if recipe not in self._derived_stores:
            reader = Reader(recipe, self.reader.weights, self.reader.compiled_directory)
            self._derived_stores[recipe] = FeatureStore(self.directory.parent, reader, self)
        derived_store = self._derived_stores[recipe]
        if missing_keys := [key for key in prefetch_keys if key not in derived_store]:
            with create_reader_pool() as pool:
                list(pool.map(derived_store.has_valid_features, missing_keys))
        return derived_store

    def add_photos[Name: Hashable](
        self, sources: Mapping[Name, Callable[[], bytes]]
    ) -> Iterator[tuple[Name, str | PhotoError]]:
        """Extract and cache the features of the photos that are not yet cached, in parallel.

        Args:
            sources: By photo name, a function that returns the bytes or raises `PhotoError`.

        Yields:
            Each name, in the order of `sources`, with the photo's key or with its error.
        """
        batch_size = _GPU_BATCH_SIZE if get_device().type == "cuda" else 1
        name_batches = list(batched(sources, batch_size, strict=False))
        source_batches = [[sources[name] for name in names] for names in name_batches]
        with create_reader_pool() as pool:
            result_batches = pool.map(self._add_batch, source_batches)
            for names, results in zip(name_batches, result_batches, strict=True):
                yield from zip(names, results, strict=True)

    def has_valid_features(self, key: str) -> bool:
        """Return whether `load(key)` succeeds."""
        try:
            self.load(key)
        except DamagedFileError:
            return False
        return True

    def load_feature_batch(self, keys: Collection[str]) -> torch.Tensor:
        """Return the dequantized features, of shape (keys, views, cells, channels)."""
        photos = [self.load(key) for key in keys]
        scales = torch.stack([photo.scale for photo in photos])[:, None, None]
        return torch.stack([photo.codes for photo in photos]).float().mul_(scales)

    def retain_photos(self, keys: Collection[str]) -> None:
        """Remove the files of all photos that are not in `keys`, under every recipe."""
        self.originals = {key: self.originals[key] for key in self.originals.keys() & keys}
        for path in self.directory.parent.glob(f"*-{FEATURE_FORMAT}/*"):
            if path.stem not in keys:
                remove_file(path)
                self._clear_memory_caches()

    def retain_recipes(self, recipes: Iterable[Recipe]) -> None:
        """Remove the directory and the JSON index of every recipe but `recipes` and the store's."""
        retained_directories = {self.get_store_for_recipe(recipe).directory for recipe in recipes}
        retained_directories.add(self.directory)
        all_directories = set(self.directory.parent.glob(f"*-{FEATURE_FORMAT}"))
        for directory in all_directories - retained_directories:
            shutil.rmtree(directory, ignore_errors=True)
            remove_file(directory.with_suffix(".json"))
        self._derived_stores = {
            recipe: store
            for recipe, store in self._derived_stores.items()
            if store.directory in retained_directories
        }

    def remove_sidecar_files(self, prefix: str) -> None:
        """Remove the files whose suffix starts with `prefix`."""
        for path in self.directory.glob(f"*.{prefix}*"):
            remove_file(path)

    def _load_uncached(self, key: str) -> PhotoFeatures:
        photo = self._read_features(key)
        if self._source_store:
            source_photo = self._source_store.load(key)
            has_same_detector = (
                self._source_store.reader.recipe.detector == self.reader.recipe.detector
            )
            # The source's crop can change when its features are extracted again.
            if not photo or (
                has_same_detector and photo.crop_geometry != source_photo.crop_geometry
            ):
                data = None if has_same_detector else self._source_store._read_original(key)
                photo = self.reader.recompute_features(source_photo, data)
                write_cache_file(self.get_path(key), photo.to_bytes())
        if photo:
            return photo
        raise DamagedFileError(
            msg("A photo's cached features were damaged. They will be read again.")
        )

    def _read_original(self, key: str) -> bytes | None:
        with suppress(PhotoError):
            if key in self.originals and compute_content_key(data := self.originals[key]()) == key:
                return data
        return None

    def _read_features(self, key: str) -> PhotoFeatures | None:
        if data := read_cache_file(self.get_path(key)):
            # A file that lacks a tensor is stale: its crop may have been rotated differently.
            with suppress(KeyError):
                return PhotoFeatures.from_bytes(data)
        return None

    def _clear_memory_caches(self) -> None:
        for store in (self, *self._derived_stores.values()):
            store.load.cache_clear()

    def _add_batch(self, sources: list[Callable[[], bytes]]) -> list[str | PhotoError]:
        results: list[str | PhotoError] = []
        new_photos = {}
        for read_source in sources:
            try:
                data = read_source()
                key = compute_content_key(data)
                self.originals[key] = read_source
                if not self.has_valid_features(key):
                    new_photos[key] = data, self.reader.decode_photo(data)
                results.append(key)
            except PhotoError as error:
                results.append(error)
        if new_photos:
            new_features = self.reader.extract_features(list(new_photos.values()))
            for key, features in zip(new_photos, new_features, strict=True):
                is_replacement = key in self
                write_cache_file(self.get_path(key), features.to_bytes())
                if is_replacement:
                    self._clear_memory_caches()
        return results
