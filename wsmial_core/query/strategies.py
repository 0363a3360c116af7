"""Query strategies, which select the unlabeled photos to annotate next and rank them."""

import hashlib
import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
lazy from sklearn.cluster import KMeans

from wsmial_core.calibration import BoolArray, FloatArray, IndexArray
from wsmial_core.features.store import FeatureStore
from wsmial_core.networks.equations import compute_entropy

MAX_PAIRWISE_CANDIDATES = 500
"""Bounds the pairwise distance matrix, unless more photos than this are requested."""
MAX_SCORED_PHOTOS = 1500
"""A larger unlabeled pool is reduced to a shortlist, which bounds the duration of a round."""
_SHORTLIST_SAMPLE_SIZE = 900
_SHORTLIST_UNCERTAIN_COUNT = 300


@dataclass(frozen=True)
class Shortlist:
    """The unlabeled photos that a round scores.

    Attributes:
        sample: A uniform random sample of the pool. Calibration and all estimates use only these.
        uncertain: Additional candidates for the ranking.
    """

    sample: Sequence[str]
    uncertain: Sequence[str] = ()


@dataclass(frozen=True)
class Candidates:
    """The input of a query strategy.

    Attributes:
        probabilities: Calibrated probabilities of the marked class, shape (n_unlabeled,).
        disagreements: Instance disagreement between the classifier heads, shape (n_unlabeled,).
        embeddings: Shape (n_unlabeled, n_features).
        labeled_embeddings: Shape (n_labeled, n_features).
        labels: Shape (n_labeled,), where True is marked.
        error_probabilities: Probability that the predicted label is wrong, shape (n_unlabeled,).
    """

    probabilities: FloatArray
    disagreements: FloatArray
    embeddings: FloatArray
    labeled_embeddings: FloatArray
    labels: BoolArray
    error_probabilities: FloatArray


Strategy = Callable[[Candidates, int, np.random.Generator], IndexArray]
"""Takes a count from 1 to n_unlabeled, and returns that many distinct indices, best first."""


def select_shortlist(
    unlabeled_keys: Sequence[str], labeled_keys: Collection[str], probabilities: Mapping[str, float]
) -> Shortlist:
    """Select the whole pool or, above `MAX_SCORED_PHOTOS`, a sample and the most uncertain photos.

    The labeled keys seed the sample. A fixed sample would become biased, because the queue removes
    its hard photos first.

    Args:
        unlabeled_keys: The unlabeled pool, sorted.
        labeled_keys: The photos that have a label.
        probabilities: The previous round's probabilities, by key.
    """
    if len(unlabeled_keys) <= MAX_SCORED_PHOTOS:
        return Shortlist(unlabeled_keys)
    digest = hashlib.sha256("".join(sorted(labeled_keys)).encode()).digest()
    rng = np.random.default_rng(list(digest))
    sample_indices = rng.choice(len(unlabeled_keys), _SHORTLIST_SAMPLE_SIZE, replace=False)
    sample = [unlabeled_keys[index] for index in sorted(sample_indices)]
    unsampled_keys = sorted(probabilities.keys() & set(unlabeled_keys).difference(sample))
    uncertain_keys = heapq.nsmallest(
        _SHORTLIST_UNCERTAIN_COUNT, unsampled_keys, key=lambda key: abs(probabilities[key] - 0.5)
    )
    return Shortlist(sample, uncertain_keys)


def select_by_error_probability(
    candidates: Candidates, count: int, rng: np.random.Generator
) -> IndexArray:
    """Select the predictions most likely to be wrong, since annotating one removes that error."""
    return _select_largest(candidates.error_probabilities, count)


def select_by_hybrid_rank(
    candidates: Candidates, count: int, rng: np.random.Generator
) -> IndexArray:
    """Select greedily by the paper's rule: rank of disagreement plus rank of distance.

    The distance is to the nearest photo that is labeled or already selected.
    """
    indices = _select_largest(candidates.disagreements, max(MAX_PAIRWISE_CANDIDATES, count))
    embeddings = candidates.embeddings[indices]
    disagreement_ranks = rankdata(candidates.disagreements[indices])
    distances = cdist(embeddings, candidates.labeled_embeddings).min(1)
    selected: list[np.intp] = []
    for _ in range(count):
        utilities = disagreement_ranks + rankdata(distances)
        utilities[selected] = -np.inf
        selected.append(utilities.argmax())
        new_distances = np.linalg.norm(embeddings - embeddings[selected[-1]], axis=1)
        distances = np.minimum(distances, new_distances)
    return indices[selected]


def select_randomly(candidates: Candidates, count: int, rng: np.random.Generator) -> IndexArray:
    """Select uniformly at random."""
    return rng.permutation(len(candidates.probabilities))[:count]


def select_by_least_confidence(
    candidates: Candidates, count: int, rng: np.random.Generator
) -> IndexArray:
    """Select the probabilities nearest to 0.5."""
    return _select_largest(-np.abs(candidates.probabilities - 0.5), count)


def select_by_entropy(candidates: Candidates, count: int, rng: np.random.Generator) -> IndexArray:
    """Select the predictions with the highest entropy."""
    entropies = compute_entropy(torch.from_numpy(candidates.probabilities)).numpy()
    return _select_largest(entropies, count)


def select_by_k_means(candidates: Candidates, count: int, rng: np.random.Generator) -> IndexArray:
    """Select the photo nearest to each of `count` cluster centers."""
    k_means = KMeans(count, n_init=1, random_state=rng.integers(2**31))
    distances = k_means.fit_transform(candidates.embeddings)
    selected = []
    for cluster_index in range(count):
        selected.append(distances[:, cluster_index].argmin())
        distances[selected[-1]] = np.inf
    return np.array(selected)


STRATEGIES: dict[str, Strategy] = {
    "wsmial": select_by_error_probability,
    "hybrid": select_by_hybrid_rank,
    "random": select_randomly,
    "least-confidence": select_by_least_confidence,
    "entropy": select_by_entropy,
    "k-means": select_by_k_means,
}


def select_by_herding(
    embeddings: FloatArray, labeled_embeddings: FloatArray, count: int
) -> IndexArray:
    """Select representative and diverse photos by greedy coverage under a Gaussian kernel.

    Each step selects the photo that adds the most coverage to that of the labeled photos and the
    earlier selections.

    Args:
        embeddings: Shape (n_unlabeled, n_features).
        labeled_embeddings: Shape (n_labeled, n_features). It may have no rows.
        count: The number of indices to return.
    """
    squared_distances = cdist(embeddings, embeddings, "sqeuclidean")
    bandwidth = max(float(np.median(squared_distances)), 1e-9) / 2
    similarities = np.exp(-squared_distances / bandwidth)
    coverage = np.zeros(len(embeddings))
    if len(labeled_embeddings):
        coverage = np.exp(-cdist(embeddings, labeled_embeddings, "sqeuclidean").min(1) / bandwidth)
    selected: list[np.intp] = []
    for _ in range(count):
        gains = (similarities - coverage).clip(0).sum(1)
        gains[selected] = -1
        selected.append(gains.argmax())
        coverage = np.maximum(coverage, similarities[selected[-1]])
    return np.array(selected)


def rank_without_model(
    store: FeatureStore, labeled_keys: Sequence[str], unlabeled_keys: Sequence[str], count: int
) -> list[str]:
    """Rank `count` unlabeled photos by herding on their mean cached features."""
    if not count:
        return []
    candidate_keys = unlabeled_keys[: max(MAX_PAIRWISE_CANDIDATES, count)]
    keys = [*candidate_keys, *labeled_keys]
    # Preallocated: small results between the large temporaries would pin 300 MB of heap.
    embeddings = np.empty((len(keys), len(store.load(keys[0]).scale)))
    for index, features in enumerate(map(store.load, keys)):
        embeddings[index] = (features.codes.float().mean((0, 1)) * features.scale).numpy()
    candidate_count = len(candidate_keys)
    indices = select_by_herding(embeddings[:candidate_count], embeddings[candidate_count:], count)
    return [candidate_keys[index] for index in indices]


def _select_largest(values: FloatArray, count: int) -> IndexArray:
    return np.argsort(-values, kind="stable")[:count]
