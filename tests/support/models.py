"""Settings, ground truth and metrics for tests of models on the `synthetic_dataset` fixture."""

from functools import cache
from pathlib import Path

import numpy as np

from wsmial_core.photos.synthetic import generate_tongue
from wsmial_core.settings import PRESETS
from wsmial_core.storage import compute_content_key

DEFAULT_SETTINGS = PRESETS["default"]
# For tests that do not depend on the model's accuracy.
SHORT_SETTINGS = DEFAULT_SETTINGS.copy_with(
    refit=DEFAULT_SETTINGS.refit.copy_with(min_steps=20, max_steps=20),
    deep=DEFAULT_SETTINGS.deep.copy_with(min_steps=4, max_steps=4, batch=2),
)
STORED_MODELS_DIRECTORY = Path(__file__).parents[1] / "stored"
# Well-formed keys that are in no feature store.
FAKE_KEYS = [compute_content_key(bytes(length)) for length in range(400)]


def get_first_labels(dataset, count):
    return dict(list(dataset.labels.items())[:count])


def get_test_keys(dataset):
    """Return the 40 photos that the `trained_model` fixture and the stored models did not see."""
    return list(dataset.labels)[80:]


def compute_test_accuracy(model, dataset):
    keys = get_test_keys(dataset)
    probabilities = model.predict_probabilities(dataset.store, keys)
    expected = [dataset.labels[key] for key in keys]
    return np.mean(model.calibration.predict_labels(probabilities) == expected)


def predict_boxes(model, dataset, keys):
    """Return each photo's boxes, as if it were labeled as marked."""
    predictions = model.predict(dataset.store, list(keys), known_marked=list(keys))
    return [prediction.boxes for prediction in predictions]


def regenerate_tongue(index):
    """Return the dataset's photo at `index`, with its mask and marks."""
    return generate_tongue(index, full_frame=index % 5 == 4)


def get_true_boxes(dataset):
    """Return the true boxes of the marked photos, by key."""
    return {
        key: _generate_true_boxes(index)
        for index, (key, is_marked) in enumerate(dataset.labels.items())
        if is_marked
    }


@cache
def _generate_true_boxes(index):
    return tuple(mark.box for mark in regenerate_tongue(index).marks)
