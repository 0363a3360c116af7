"""The file-level API: functions that take photo files instead of feature store keys."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from wsmial_core.errors import PhotoError, WsmialError
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.model import Model, Prediction
from wsmial_core.photos.folder import list_photos, read_photo_file

_BATCH_SIZE = 64


def add_files(
    store: FeatureStore, files: Mapping[str, Path]
) -> Iterator[tuple[str, str | PhotoError]]:
    """Add the features of photo files to `store`.

    Args:
        store: The feature cache.
        files: The path of each photo by name, as `list_photos` returns.

    Yields:
        Each name, with the photo's key or with the error that prevented reading it.
    """
    return store.add_photos({name: partial(read_photo_file, path) for name, path in files.items()})


def labels_by_key(labels: Mapping[str, bool], keys: Mapping[str, str]) -> dict[str, bool]:
    """Convert labels by file name to labels by key.

    Args:
        labels: Whether each photo is marked, by file name.
        keys: The key by file name. Files without a key are omitted from the result.

    Raises:
        WsmialError: Two files have the same content and different labels.
    """
    first_name_by_key: dict[str, str] = {}
    for name, label in labels.items():
        if name not in keys:
            continue
        first_name = first_name_by_key.setdefault(keys[name], name)
        if labels[first_name] != label:
            raise WsmialError(
                f"{first_name} and {name} are the same photo with different labels. Correct one."
            )
    return {key: labels[name] for key, name in first_name_by_key.items()}


def by_key(facts: Mapping[str, str], keys: Mapping[str, str]) -> dict[str, str]:
    """Convert grades or patient ids by file name to the same values by key.

    Args:
        facts: The grade or the patient id by file name.
        keys: The key by file name. A key whose duplicate files have different values is omitted.
    """
    values_by_key = defaultdict(set)
    for name in facts.keys() & keys.keys():
        values_by_key[keys[name]].add(facts[name])
    return {key: values.pop() for key, values in sorted(values_by_key.items()) if len(values) == 1}


def predict_photos(
    model: Model, photos: Path, weights: Path | None = None
) -> Iterator[tuple[str, Prediction | PhotoError]]:
    """Predict the label of each photo, using a temporary feature cache.

    Args:
        model: The trained model.
        photos: A directory of photos, or a single file.
        weights: A directory of pretrained weights to use instead of the model hub.

    Yields:
        Each photo's name, with its prediction or with the error that prevented reading it.
    """
    files = list_photos(photos)
    with TemporaryDirectory() as cache_directory:
        reader = Reader(model.settings.recipe, weights or model.weights)
        store = FeatureStore(Path(cache_directory), reader)
        for batch in batched(files.items(), _BATCH_SIZE, strict=False):
            results = dict(add_files(store, dict(batch)))
            keys = [result for result in results.values() if isinstance(result, str)]
            predictions = dict(zip(keys, model.predict(store, keys), strict=True))
            store.retain_photos(())
            for name, result in results.items():
                yield name, predictions[result] if isinstance(result, str) else result
