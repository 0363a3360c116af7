import errno
from dataclasses import astuple, replace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import ndimage

from tests.support.features import create_feature_store
from tests.support.models import regenerate_tongue
from wsmial_core.localization import outline as outline_module
from wsmial_core.localization.outline import load_outlines, trace_outlines
from wsmial_core.storage import write_cache_file


@pytest.fixture
def keys(synthetic_dataset):
    return list(synthetic_dataset.labels)[:15]


@pytest.fixture
def store(synthetic_dataset, keys, tmp_path):
    """A store with the features of `keys`, and no cached outline."""
    store = create_feature_store(tmp_path)
    for key in keys:
        write_cache_file(store.get_path(key), synthetic_dataset.store.load(key).to_bytes())
    return store


def assert_outlines_match_photos(outlines, store, keys):
    assert outlines.keys() == set(keys)
    for key in keys:
        (expected,) = trace_outlines([store.load(key)])
        np.testing.assert_equal(astuple(outlines[key]), astuple(expected))


def test_trace_outlines__follows_edge_of_tongue_mask(synthetic_dataset):
    relative_errors = []
    for index, key in enumerate(list(synthetic_dataset.labels)[:20]):
        photo, mask = synthetic_dataset.store.load(key), regenerate_tongue(index).mask
        (outline,) = trace_outlines([photo])
        left, top, right, _ = photo.crop_box.to_pixels(photo.size)
        columns, rows = (outline.points * (right - left) + (left, top)).T
        distances = ndimage.distance_transform_edt(mask) + ndimage.distance_transform_edt(~mask)
        errors = ndimage.map_coordinates(distances, [rows, columns], order=1)
        relative_errors.extend(errors / (right - left))
    assert np.quantile(relative_errors, 0.8) < 0.012


def test_load_outlines__traces_each_photo_once_regardless_of_its_batch(store, keys, monkeypatch):
    monkeypatch.setattr(outline_module, "trace_outlines", spy := Mock(wraps=trace_outlines))
    load_outlines(store, keys[1:])
    assert_outlines_match_photos(load_outlines(store, keys), store, keys)
    assert sum(len(call.args[0]) for call in spy.call_args_list) == len(keys)


@pytest.mark.parametrize("field", ["jpeg", "rim_cell_indices", "size"])
def test_load_outlines__traces_again_after_the_crop_has_changed(store, keys, field):
    key, other_key = keys[:2]
    previous_outline = load_outlines(store, [key])[key]
    value = (900, 300) if field == "size" else getattr(store.load(other_key), field)
    write_cache_file(store.get_path(key), replace(store.load(key), **{field: value}).to_bytes())
    store.load.cache_clear()

    outlines = load_outlines(store, [key])

    assert not np.array_equal(outlines[key].points, previous_outline.points)
    assert_outlines_match_photos(outlines, store, [key])


def test_load_outlines__works_with_a_damaged_file_on_a_full_disk(store, keys, monkeypatch):
    load_outlines(store, keys[:1])
    (path,) = store.directory.glob("*.outline")
    path.write_bytes(path.read_bytes()[:-40])
    full_disk_error = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(outline_module, "write_cache_file", Mock(side_effect=full_disk_error))
    assert_outlines_match_photos(load_outlines(store, keys[:2]), store, keys[:2])
