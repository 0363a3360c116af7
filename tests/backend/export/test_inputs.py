from functools import lru_cache

from ls_backend.export import inputs
from ls_backend.export.inputs import collect_export_inputs
from tests.support.features import create_feature_store
from tests.support.snapshots import make_snapshot, make_task


def test_collect_export_inputs__loads_each_photo_once_if_they_exceed_the_memory_cache(
    synthetic_dataset, trained_model, monkeypatch
):
    keys = list(synthetic_dataset.labels)[80:110]
    tasks = [make_task(number, skipped=number == 0) for number in range(len(keys))]
    snapshot = make_snapshot(tasks, keys=dict(enumerate(keys)), no_tongue=[1])
    store = create_feature_store(synthetic_dataset.store.directory.parent)
    store.load = lru_cache(3 * 4)(store.load.__wrapped__)
    monkeypatch.setattr(inputs, "_BATCH_SIZE", 4)

    actual = collect_export_inputs(snapshot, trained_model.round, store)

    assert store.load.cache_info().misses == len(keys)
    assert [entry.size for entry in actual] == [store.load(key).size for key in keys]
    assert [entry.prediction.label is None for entry in actual] == [True] * 2 + [False] * 28
