import json

import pytest

from tests.support.cli import run_cli
from wsmial_core.evaluation.simulation import simulate_project
from wsmial_core.settings import PRESETS

pytestmark = pytest.mark.usefixtures("short_training")


@pytest.mark.slow
def test_simulate_project__does_not_leak_unqueried_labels(synthetic_dataset):
    def simulate_to_40_labels(true_labels):
        steps = simulate_project(synthetic_dataset.store, true_labels, PRESETS["default"], seed=0)
        return next(step for step in steps if len(step.evidence.labels) >= 40)

    step = simulate_to_40_labels(synthetic_dataset.labels)
    labels_with_unqueried_flipped = {
        key: label == (key in step.evidence.labels)
        for key, label in synthetic_dataset.labels.items()
    }
    assert step.assessment.finish.wrong_rows
    assert simulate_to_40_labels(labels_with_unqueried_flipped).assessment == step.assessment


def test_simulate_command__stops_within_max_wrong(synthetic_dataset):
    result = run_cli(
        "simulate",
        synthetic_dataset.directory,
        *("--labels", synthetic_dataset.table),
        *("--finish", "--max-wrong", "5", "--repeats", "1", "--json"),
        environment={"WSMIAL_HOME": synthetic_dataset.home},
    )
    (run,) = json.loads(result.stdout)["runs"]
    assert list(run) == ["photos", "answers", "wrong_rows", "estimate", "low", "high"]
    assert run["answers"] < run["photos"] == 120
    assert max(run["wrong_rows"], run["high"]) <= 6
