"""The rounds that `simulate_learning_curve` runs, and the labels that they receive."""

from pathlib import Path

import pytest

from tests.support.models import DEFAULT_SETTINGS
from wsmial_core.dataset import split_pool_and_test
from wsmial_core.evaluation import learning_curve
from wsmial_core.round import run_round

SETTINGS = DEFAULT_SETTINGS.copy_with(
    refit=DEFAULT_SETTINGS.refit.copy_with(min_steps=40, max_steps=40)
)
PROTOCOL = learning_curve.CurveProtocol(budget=30, batch_size=10, first_batch_size=20)


@pytest.mark.slow
def test_simulate_learning_curve__is_reproducible_resumable_and_uses_only_queried_labels(
    synthetic_dataset, tmp_path, monkeypatch
):
    pool_labels, test_labels = split_pool_and_test(synthetic_dataset.labels, seed=0)
    round_inputs = []

    def simulate(labels, checkpoint_directory=None):
        return learning_curve.simulate_learning_curve(
            synthetic_dataset.store,
            labels,
            test_labels,
            SETTINGS,
            PROTOCOL,
            seed=0,
            checkpoint_directory=checkpoint_directory,
        )

    def record_round(store, evidence, *arguments, **options):
        round_inputs.append(evidence)
        return run_round(store, evidence, *arguments, **options)

    monkeypatch.setattr(learning_curve, "run_round", record_round)
    expected_curve = list(simulate(pool_labels))
    next(simulate(pool_labels, tmp_path))
    assert list(simulate(pool_labels, tmp_path)) == expected_curve
    assert [len(evidence.labels) for evidence in round_inputs] == [20, 30, 20, 30]
    assert test_labels.keys().isdisjoint(round_inputs[1].photos)

    monkeypatch.setattr(learning_curve, "_PACKAGE_DIRECTORY", Path(__file__).parent)
    next(simulate(pool_labels, tmp_path))
    assert len(round_inputs) == 5, "a checkpoint of different source code was resumed"

    queried_labels = round_inputs[1].labels
    corrupted_labels = {key: not label for key, label in pool_labels.items()} | queried_labels
    for point, expected in zip(simulate(corrupted_labels), expected_curve, strict=True):
        assert point["wrong_rows"] > expected["wrong_rows"]
        error_counts = {name: expected[name] for name in ("wrong_rows", "wrong_pseudo_labels")}
        assert point | error_counts == expected
