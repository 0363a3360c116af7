"""`simulate`."""

import json
import shutil

import pytest
from PIL import Image

from tests.support.cli import run_cli

pytestmark = pytest.mark.usefixtures("short_training")


@pytest.mark.slow
def test_simulate__prints_and_plots_a_reproducible_curve(synthetic_dataset, tmp_path):
    environment, plot_path = {"WSMIAL_HOME": synthetic_dataset.home}, tmp_path / "curve.png"
    options = "--budget", 40, "--batch", 20, "--repeats", 2, "--eal", "--plot", plot_path
    arguments = "simulate", synthetic_dataset.directory, "--labels", synthetic_dataset.table
    result = run_cli(*arguments, *options, "--json", environment=environment)
    first_point, last_point = json.loads(result.stdout)["curve"]
    assert (first_point["labels"], last_point["labels"]) == (20, 40)
    assert last_point["intervals"]["auc"][0] <= last_point["auc"] > 0.9
    assert last_point["pseudo_labels"] > 0
    assert last_point["pseudo_label_error"] < 0.2

    # Delete the checkpoints, so that the table comes from an independent run.
    shutil.rmtree(synthetic_dataset.home / "simulations")
    result = run_cli(*arguments, *options, environment=environment)
    assert f"{last_point['accuracy']:.3f}" in result.stdout
    with Image.open(plot_path) as plot:
        assert plot.width > 500


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--strategy", "psychic"], "There is no strategy 'psychic'"),
        (["--finish", "--deep"], "--finish takes all photos"),
        (["--max-wrong", "5"], "together with --finish"),
        (["--test-photos", "."], "--test-photos and --test-labels together"),
        (["--test-labels", __file__], "--test-photos and --test-labels together"),
    ],
    ids=["strategy", "finish", "max-wrong", "test-photos", "test-labels"],
)
def test_simulate__rejects_inconsistent_options(options, expected_message, tmp_path):
    environment = {"WSMIAL_HOME": tmp_path}
    result = run_cli("simulate", tmp_path, *options, environment=environment, check=False)
    assert result.exit_code == 1
    assert expected_message in result.stderr


def test_simulate__rejects_a_target_of_nan(tmp_path):
    arguments = "simulate", tmp_path, "--finish", "--max-wrong", "nan"
    result = run_cli(*arguments, environment={"WSMIAL_HOME": tmp_path}, check=False)
    assert result.exit_code == 2
    assert "Invalid value for '--max-wrong'" in result.stderr
