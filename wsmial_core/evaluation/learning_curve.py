"""Simulates active learning on known labels against a test set, and plots the learning curves."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
lazy from matplotlib.backend_bases import FigureCanvasBase
lazy from matplotlib.figure import Figure

from wsmial_core import deep
from wsmial_core.evaluation.metrics import (
    METRIC_NAMES,
    compute_classification_metrics,
    compute_mean_interval,
)
from wsmial_core.evaluation.simulation import count_wrong_rows
from wsmial_core.features.hardware import get_device, get_fast_dtype
from wsmial_core.features.store import FeatureStore
from wsmial_core.model import Model
from wsmial_core.patients import NO_PATIENTS, PatientMap
from wsmial_core.query.strategies import Strategy
from wsmial_core.round import Evidence, Round, run_round
from wsmial_core.settings import Settings
from wsmial_core.storage import (
    VersionedDocument,
    compute_content_key,
    read_document,
    write_document,
)

CurvePoint = dict[str, Any]
"""The metrics at one label count, by the names that `wsmial simulate --json` prints."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PLOTTED_METRICS = {"wrong_rows": "Wrong rows", "accuracy": "Accuracy", "auc": "AUC"}


@dataclass(frozen=True)
class CurveProtocol:
    """The labeling schedule. The defaults are the paper's.

    Attributes:
        budget: The final number of labels.
        batch_size: The number of labels that the strategy selects per round.
        first_batch_size: The number of random initial labels, if it differs from `batch_size`.
        fine_tune: Whether deep training follows each refit.
    """

    budget: int = 1000
    batch_size: int = 100
    first_batch_size: int | None = None
    fine_tune: bool = False

    def compute_label_counts(self, pool_size: int) -> list[int]:
        """Compute the cumulative number of labels in each round."""
        final_count = min(self.budget, pool_size)
        first_count = self.first_batch_size or self.batch_size
        return [*range(first_count, final_count, self.batch_size), final_count]


class _Checkpoint(VersionedDocument):
    points: list[CurvePoint] = Field(default_factory=list)
    queried_keys: list[str] = Field(default_factory=list)


def simulate_learning_curve(
    store: FeatureStore,
    pool_labels: Mapping[str, bool],
    test_labels: Mapping[str, bool],
    settings: Settings,
    protocol: CurveProtocol,
    seed: int,
    *,
    patients: PatientMap = NO_PATIENTS,
    strategy: Strategy | None = None,
    checkpoint_directory: Path | None = None,
) -> Iterator[CurvePoint]:
    """Yield the test metrics after each round of `protocol`.

    Args:
        store: Holds the features of the pool and the test set.
        pool_labels: The label that the simulated annotator gives each photo of the pool, by key.
        test_labels: The labels of the test set, by key.
        settings: The training and query settings.
        protocol: The labeling schedule.
        seed: Seeds the first batch and each round.
        patients: The patient of each photo, by key.
        strategy: Overrides the strategy that `settings` names.
        checkpoint_directory: If given, each round is saved there, and a run with the same inputs
            resumes from the saved rounds.
    """
    pool_keys = sorted(pool_labels)
    label_counts = protocol.compute_label_counts(len(pool_keys))
    first_batch = np.random.default_rng(seed).permutation(pool_keys)[: label_counts[0]].tolist()
    checkpoint, checkpoint_path = _Checkpoint(queried_keys=first_batch), None
    if checkpoint_directory:
        items = [sorted(mapping.items()) for mapping in (pool_labels, test_labels, patients)]
        inputs = items, settings, protocol, seed, _compute_environment_fingerprint()
        run_key = compute_content_key(repr(inputs).encode())
        checkpoint_path = checkpoint_directory / f"{run_key}.json"
        if checkpoint_path.exists():
            checkpoint = read_document(checkpoint_path, _Checkpoint)
    yield from checkpoint.points

    start_index = len(checkpoint.points)
    if settings.needs_previous_model and start_index < len(label_counts):
        start_index = 0  # Pseudo-labels need the previous round's model, which is not saved.
    previous_model = None
    for index in range(start_index, len(label_counts)):
        labels = {key: pool_labels[key] for key in checkpoint.queried_keys[: label_counts[index]]}
        evidence = Evidence(pool_keys, labels, patients=patients)
        query_count = label_counts[min(index + 1, len(label_counts) - 1)] - label_counts[index]
        options: dict[str, Any] = {
            "previous_model": previous_model,
            "strategy": strategy,
            "seed": seed,
        }
        result = run_round(store, evidence, settings, query_count, **options)
        if protocol.fine_tune:
            result = deep.deepen(store, evidence, settings, result, query_count, **options)
        previous_model = result.model if settings.needs_previous_model else None
        if index == len(checkpoint.points):
            point = _compute_point(store, result, evidence, pool_labels, test_labels)
            checkpoint.points.append(point)
            checkpoint.queried_keys += result.ranking
            if checkpoint_path:
                write_document(checkpoint_path, checkpoint)
            yield point


def evaluate_model(
    store: FeatureStore, model: Model, test_labels: Mapping[str, bool]
) -> dict[str, float]:
    """Compute the metrics in `METRIC_NAMES` on the photos of `test_labels`."""
    probabilities = model.predict_probabilities(store, list(test_labels))
    predicted_labels = model.calibration.predict_labels(probabilities)
    labels = np.array(list(test_labels.values()))
    return compute_classification_metrics(labels, probabilities, predicted_labels)


def average_curves(curves: Sequence[Sequence[CurvePoint]]) -> list[CurvePoint]:
    """Average curves of equal length point by point, and add 95% intervals under `intervals`."""
    mean_curve = []
    for points in zip(*curves, strict=True):
        means = {name: float(np.mean([point[name] for point in points])) for name in points[0]}
        wrong_count, pseudo_label_count = means.pop("wrong_pseudo_labels"), means["pseudo_labels"]
        pseudo_label_error = wrong_count / pseudo_label_count if pseudo_label_count else None
        intervals = {
            name: compute_mean_interval([point[name] for point in points])
            for name in (*METRIC_NAMES, "wrong_rows")
        }
        mean_curve.append(
            {
                **means,
                "labels": points[0]["labels"],
                "pseudo_label_error": pseudo_label_error,
                "intervals": intervals,
            }
        )
    return mean_curve


def list_plot_formats() -> list[str]:
    """List the values that `plot_learning_curves` accepts as `image_format`."""
    return sorted(FigureCanvasBase.get_supported_filetypes())


def plot_learning_curves(
    curves: Mapping[str, Sequence[CurvePoint]], image_format: str = "png"
) -> bytes:
    """Plot wrong rows, accuracy and AUC against the label count, and return the image file.

    Args:
        curves: Results of `average_curves`, by their name in the legend.
        image_format: A file suffix without the dot.
    """
    figure = Figure(figsize=(13, 4), layout="constrained")
    subplots = figure.subplots(1, len(_PLOTTED_METRICS))
    for axes, (metric_name, title) in zip(subplots, _PLOTTED_METRICS.items(), strict=True):
        for curve_name, curve in curves.items():
            label_counts = [point["labels"] for point in curve]
            values = [point[metric_name] for point in curve]
            axes.plot(label_counts, values, marker=".", label=curve_name)
            intervals = [point["intervals"][metric_name] for point in curve]
            # Several overlapping bands would hide the lines.
            if len(curves) == 1 and all(intervals):
                axes.fill_between(label_counts, *zip(*intervals, strict=True), alpha=0.2)
        axes.set(xlabel="Labels", ylabel=title)
        axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(buffer := io.BytesIO(), format=image_format, dpi=110)
    return buffer.getvalue()


def _compute_environment_fingerprint() -> list[object]:
    """Identify the source, libraries and hardware, so that a change invalidates checkpoints."""
    source = b"".join(path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")))
    library_versions = map(version, ("torch", "numpy", "scipy", "scikit-learn"))
    return [compute_content_key(source), *library_versions, get_device(), get_fast_dtype()]


def _compute_point(
    store: FeatureStore,
    result: Round,
    evidence: Evidence,
    pool_labels: Mapping[str, bool],
    test_labels: Mapping[str, bool],
) -> CurvePoint:
    if result.model:
        metrics = evaluate_model(store, result.model, test_labels)
    else:
        base_rates = np.full(len(test_labels), np.mean(list(evidence.labels.values())))
        labels = np.array(list(test_labels.values()))
        metrics = compute_classification_metrics(labels, base_rates, base_rates > 0.5)
    return {
        "labels": len(evidence.labels),
        **metrics,
        "wrong_rows": count_wrong_rows(store, result, evidence, pool_labels),
        "pseudo_labels": len(result.pseudo_labels),
        "wrong_pseudo_labels": sum(
            pool_labels[key] != label for key, label in result.pseudo_labels.items()
        ),
    }
