"""The contract that every query strategy meets, and the behavior of single strategies."""

from dataclasses import replace

import numpy as np
import pytest

from wsmial_core.query.strategies import (
    MAX_SCORED_PHOTOS,
    STRATEGIES,
    Candidates,
    select_by_herding,
    select_shortlist,
)

parametrize_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def make_candidates(count):
    rng = np.random.default_rng(0)
    return Candidates(
        probabilities=rng.random(count),
        disagreements=rng.random(count),
        embeddings=rng.normal(size=(count, 4)),
        labeled_embeddings=rng.normal(size=(3, 4)),
        labels=np.array([True, False, True]),
        error_probabilities=rng.random(count),
    )


@parametrize_strategy
@pytest.mark.parametrize(("pool_size", "count"), [(1, 1), (30, 1), (30, 30), (700, 20)])
def test_strategy__returns_distinct_indices_deterministically(strategy, pool_size, count):
    first_indices, second_indices = (
        strategy(make_candidates(pool_size), count, np.random.default_rng(1)) for _ in range(2)
    )
    assert len(set(first_indices)) == len(first_indices) == count
    assert set(first_indices) <= set(range(pool_size))
    assert first_indices.tolist() == second_indices.tolist()


@parametrize_strategy
@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_strategy__handles_identical_photos(strategy):
    candidates = replace(make_candidates(9), embeddings=np.ones((9, 4)), probabilities=np.ones(9))
    assert len(set(strategy(candidates, 5, np.random.default_rng(0)))) == 5


def test_wsmial_strategy__ranks_by_error_probability():
    candidates = replace(make_candidates(4), error_probabilities=np.array([0.1, 0.6, 0.01, 0.45]))
    assert STRATEGIES["wsmial"](candidates, count=3, rng=None).tolist() == [1, 3, 0]


def test_select_by_herding__ranks_large_clusters_before_outliers():
    embeddings = np.repeat([[0.0, 0], [9, 0], [0, 30]], [12, 8, 1], axis=0)
    actual = select_by_herding(embeddings, labeled_embeddings=np.zeros((0, 2)), count=3)
    assert actual.tolist() == [0, 12, 20]


def test_select_shortlist__sample_is_uniform_and_independent_of_previous_round():
    keys = [f"{index:05}" for index in range(20_000)]
    probabilities = {key: 0.5 + int(key) / 40_000 for key in keys}

    shortlist = select_shortlist(keys[1:], labeled_keys=keys[:1], probabilities=probabilities)

    selected_keys = [*shortlist.sample, *shortlist.uncertain]
    assert 1000 < len(set(selected_keys) - {keys[0]}) == len(selected_keys) <= MAX_SCORED_PHOTOS
    sample_mean = np.mean([probabilities[key] for key in shortlist.sample])
    assert sample_mean == pytest.approx(0.75, abs=0.015)
    assert max(probabilities[key] for key in shortlist.uncertain) < 0.52
    assert select_shortlist(keys[1:], keys[:1], probabilities={}).sample == shortlist.sample
    next_shortlist = select_shortlist([keys[0], *keys[2:]], [keys[1]], probabilities)
    assert len(set(next_shortlist.sample) & set(shortlist.sample)) < 100
