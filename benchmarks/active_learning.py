"""Compares query strategies and method variants: `python -m benchmarks.active_learning [NAME...]`.

On each data set, all experiments share five splits and the first 100 labels, and add 100 labels per
round up to 400. Least confidence is omitted, because with two classes it ranks as entropy does.
"""

import json
import sys
from typing import Any

import numpy as np
import skactiveml.pool
from skactiveml.classifier import SklearnClassifier
from sklearn.linear_model import LogisticRegression

from benchmarks.data import (
    CACHE_DIRECTORY,
    RESULTS_DIRECTORY,
    Metrics,
    load_dataset,
    record_results,
)
from wsmial_core.calibration import IndexArray
from wsmial_core.dataset import split_pool_and_test
from wsmial_core.evaluation.learning_curve import (
    CurveProtocol,
    average_curves,
    plot_learning_curves,
    simulate_learning_curve,
)
from wsmial_core.evaluation.metrics import compute_mean_interval
from wsmial_core.query.strategies import STRATEGIES, Candidates, Strategy
from wsmial_core.settings import PRESETS, Settings

SPLIT_COUNT = 5
DATASET_NAMES = "tongues", "stream"
PROTOCOL = CurveProtocol(budget=400)
IMAGE_DIRECTORY = RESULTS_DIRECTORY.parents[1] / "docs/images"
EXTERNAL_STRATEGIES = {
    "dropquery": skactiveml.pool.DropQuery,
    "maxherding": skactiveml.pool.MaxHerding,
    "badge": skactiveml.pool.Badge,
}
_WSL_ONLY = PRESETS["default"].with_method_flags(iul=False, irl=False, eal=False)
ABLATIONS = {
    "+iul": _WSL_ONLY.with_method_flags(iul=True),
    "+iul+irl": _WSL_ONLY.with_method_flags(iul=True, irl=True),
    "+iul+irl+eal": _WSL_ONLY.with_method_flags(iul=True, irl=True, eal=True),
    "+eal": _WSL_ONLY.with_method_flags(eal=True),
}
EXPERIMENTS: dict[str, Settings] = {
    name: _WSL_ONLY.copy_with(strategy=name)
    for name in [*STRATEGIES, *EXTERNAL_STRATEGIES]
    if name != "least-confidence"
} | ABLATIONS


def wrap_external_strategy(name: str) -> Strategy:
    """Apply a scikit-activeml strategy to the embeddings, with a linear classifier if needed."""

    def select_indices(candidates: Candidates, count: int, rng: np.random.Generator) -> IndexArray:
        features = np.concatenate([candidates.embeddings, candidates.labeled_embeddings])
        labels = np.concatenate([np.full(len(candidates.embeddings), np.nan), candidates.labels])
        options: dict[str, Any] = {"batch_size": count}
        if name != "maxherding":
            options["clf"] = SklearnClassifier(LogisticRegression(max_iter=500), classes=[0, 1])
        strategy = EXTERNAL_STRATEGIES[name](random_state=int(rng.integers(2**31)))
        return np.asarray(strategy.query(features, labels, **options))

    return select_indices


def run_experiment(name: str, dataset_name: str) -> Metrics:
    """Simulate the learning curve of the experiment `name` on each split of a data set."""
    dataset = load_dataset(dataset_name)
    labels, curves = dataset.select_labels_with_tongue(), []
    for seed in range(SPLIT_COUNT):
        points = simulate_learning_curve(
            dataset.store,
            *split_pool_and_test(labels, seed),
            EXPERIMENTS[name],
            PROTOCOL,
            seed,
            strategy=wrap_external_strategy(name) if name in EXTERNAL_STRATEGIES else None,
            checkpoint_directory=CACHE_DIRECTORY / "simulations",
        )
        curves.append(list(points))
    return {
        "wrong_rows_by_split": [curve[-1]["wrong_rows"] for curve in curves],
        "curve": average_curves(curves),
    }


def print_comparison(results: Metrics) -> None:
    """Print the wrong rows, their paired difference from the default strategy, and accuracy."""
    for name, result in results.items():
        line = f"{name:28}"
        for dataset_name in DATASET_NAMES:
            wrong_rows = result[dataset_name]["wrong_rows_by_split"]
            default_wrong_rows = results["wsmial"][dataset_name]["wrong_rows_by_split"]
            differences = np.subtract(wrong_rows, default_wrong_rows)
            interval = np.round(compute_mean_interval(differences) or ())
            accuracy = result[dataset_name]["curve"][-1]["accuracy"]
            line += f"  {dataset_name} {np.mean(wrong_rows):.0f} {differences.mean():+.0f}"
            line += f" {interval} {accuracy:.3f}"
        print(line)


def plot_results(results: Metrics) -> None:
    """Write the two figures of docs/quality.md."""
    experiments_by_figure = {
        "queries": [*STRATEGIES, *EXTERNAL_STRATEGIES],
        "ablation": ["wsmial", *ABLATIONS],
    }
    for figure_name, names in experiments_by_figure.items():
        curves = {name: results[name]["tongues"]["curve"] for name in names if name in results}
        (IMAGE_DIRECTORY / f"{figure_name}.png").write_bytes(plot_learning_curves(curves))


def main(names: list[str]) -> None:
    """Run the named experiments, or all, and then report every recorded result."""
    for name in names or EXPERIMENTS:
        result = {
            dataset_name: run_experiment(name, dataset_name) for dataset_name in DATASET_NAMES
        }
        record_results("active_learning", {name: result})
    results = json.loads((RESULTS_DIRECTORY / "active_learning.json").read_text())
    print_comparison(results)
    plot_results(results)


if __name__ == "__main__":
    main(sys.argv[1:])
