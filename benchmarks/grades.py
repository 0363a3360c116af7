"""Measures out-of-fold grades on both data sets: `python -m benchmarks.grades`."""

import numpy as np
from scipy.stats import bootstrap
from sklearn.metrics import cohen_kappa_score, confusion_matrix

from benchmarks.data import DATA_DIRECTORY, Dataset, Metrics, load_dataset, record_results
from ls_backend.datasets.loader import LabelSource
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS

GRADE_NAMES = ("light", "severe")
GRADE_SCALE = (None, *GRADE_NAMES)
"""A grade's index here is its ordinal level. An unmarked photo has no grade."""
GRADE_TABLES = {"tongues": "marks.csv", "stream": "labels.csv"}
SMALL_LABEL_COUNT = 150


def compute_kappa(
    true_levels: list[int], predicted_levels: list[int], weights: str = "quadratic"
) -> float:
    """Compute Cohen's weighted kappa of indices into `GRADE_SCALE`."""
    levels = range(len(GRADE_SCALE))
    return float(cohen_kappa_score(true_levels, predicted_levels, labels=levels, weights=weights))


def measure_grades(dataset: Dataset, grades: dict[str, str], label_count: int | None) -> Metrics:
    """Grade every photo out of fold, with `label_count` labels per fold, or all if None."""
    true_levels, predicted_levels, marked_photo_levels = list[int](), list[int](), list[int]()
    for training_labels, test_labels in dataset.iterate_folds():
        # Keys are hashes, so a prefix in sorted order is a random sample.
        labels = dict(sorted(training_labels.items())[:label_count])
        evidence = Evidence(
            list(training_labels),
            labels,
            grades={key: grades[key] for key in labels if key in grades},
            grade_names=GRADE_NAMES,
        )
        model = run_round(dataset.store, evidence, PRESETS["default"]).model
        assert model
        true_levels += [GRADE_SCALE.index(grades.get(key)) for key in test_labels]
        for prediction in model.predict(dataset.store, list(test_labels)):
            predicted_levels.append(GRADE_SCALE.index(prediction.grade))
        marked_keys = [key for key, label in test_labels.items() if label]
        for prediction in model.predict(dataset.store, marked_keys, known_marked=marked_keys):
            marked_photo_levels.append(GRADE_SCALE.index(prediction.grade))
    bootstrap_result = bootstrap(
        (true_levels, predicted_levels),
        compute_kappa,
        paired=True,
        n_resamples=1000,
        method="percentile",
        random_state=0,
    )
    binary_levels = [min(level, 1) for level in predicted_levels]
    true_marked_levels = [level for level in true_levels if level]
    return {
        "kappa": compute_kappa(true_levels, predicted_levels),
        "kappa_interval": tuple(bootstrap_result.confidence_interval),
        "linear_kappa": compute_kappa(true_levels, predicted_levels, weights="linear"),
        "kappa_if_always_light": compute_kappa(true_levels, binary_levels),
        "kappa_among_marked": compute_kappa(true_marked_levels, marked_photo_levels),
        "exact": np.mean(np.equal(true_levels, predicted_levels)),
        "confusion": confusion_matrix(true_levels, predicted_levels).tolist(),
    }


def main() -> None:
    """Measure each data set with all labels and with `SMALL_LABEL_COUNT`."""
    for name, table_name in GRADE_TABLES.items():
        dataset = load_dataset(name)
        keys_by_name = {path.name: key for key, path in dataset.paths.items()}
        label_set = LabelSource(DATA_DIRECTORY / name / table_name).read_labels(keys_by_name)
        grades = {keys_by_name[file_name]: grade for file_name, grade in label_set.grades.items()}
        record_results("grades", {name: measure_grades(dataset, grades, label_count=None)})
        metrics = measure_grades(dataset, grades, SMALL_LABEL_COUNT)
        record_results("grades", {f"{name}-{SMALL_LABEL_COUNT}": metrics})


if __name__ == "__main__":
    main()
