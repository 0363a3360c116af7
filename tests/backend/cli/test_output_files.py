"""`train`, `predict` and `simulate` replace only their own files."""

import shutil

import pytest

from tests.support.cli import run_cli
from tests.support.models import STORED_MODELS_DIRECTORY
from tests.support.photo_files import copy_photos
from wsmial_core.features.store import FeatureStore
from wsmial_core.model_files import load_model
from wsmial_core.storage import compute_content_key

pytestmark = pytest.mark.usefixtures("short_training")

pytestmark = pytest.mark.usefixtures("feature_directories")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def environment(synthetic_dataset):
    return {"WSMIAL_HOME": synthetic_dataset.home}


@pytest.fixture
def dataset_arguments(synthetic_dataset, tmp_path):
    """PHOTOS and --labels for 24 labeled photos."""
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(synthetic_dataset.table.read_text().splitlines()[:25]))
    return copy_photos(synthetic_dataset, tmp_path / "photos", 24), "--labels", table


@pytest.fixture
def refusal_checker(environment, tmp_path, monkeypatch):
    """Return a function that expects a command to fail before reading a photo or writing a file."""

    def assert_refused(*arguments, expected_message):
        expected_files = read_files(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(FeatureStore, "add_photos", lambda *_: pytest.fail("read a photo"))
            result = run_cli(*arguments, environment=environment, check=False)
        assert expected_message in result.stderr
        assert (result.exit_code, read_files(tmp_path)) == (1, expected_files)

    return assert_refused


def test_predict__draws_only_over_its_own_unedited_drawings(
    synthetic_dataset, trained_model, environment, refusal_checker, tmp_path, monkeypatch
):
    monkeypatch.chdir(copy_photos(synthetic_dataset, tmp_path / "photos", 2))
    options, drawing = ("--model", trained_model.directory, "--draw"), tmp_path / "drawn-0000.jpg"
    expected_message = "drawn-0000.jpg is not known to be from `wsmial predict`"
    refusal_checker("predict", drawing.name, *options, ".", expected_message=expected_message)

    for name in (drawing.name, "drawn-0001.jpg", drawing.name):
        run_cli("predict", name, *options, tmp_path, environment=environment)
    assert len(list(tmp_path.glob("*.jpg"))) == 2
    drawing.write_bytes(b"edited")
    refusal_checker("predict", ".", *options, tmp_path, expected_message="was changed after")


@pytest.mark.parametrize("content", ['{"format": "layers-model"}', '{"format": 99}', "{}"])
def test_train__refuses_foreign_manifest(dataset_arguments, refusal_checker, tmp_path, content):
    (tmp_path / "model.json").write_text(content)
    expected_message = "model.json is not known to be from `wsmial train`"
    arguments = "train", *dataset_arguments, "--out", tmp_path
    refusal_checker(*arguments, expected_message=expected_message)


def test_train__refuses_the_model_of_an_export(dataset_arguments, refusal_checker, tmp_path):
    model_directory = shutil.copytree(STORED_MODELS_DIRECTORY / "model-3", tmp_path / "model")
    (tmp_path / ".wsmial-export.json").write_text('{"files": {"model/model.json": []}}')
    arguments = "train", *dataset_arguments, "--out", model_directory
    refusal_checker(*arguments, expected_message="is not known to be from `wsmial train`")


def test_train__replaces_model_of_earlier_release_and_then_its_own(
    dataset_arguments, environment, tmp_path
):
    model_directory = shutil.copytree(STORED_MODELS_DIRECTORY / "model-1", tmp_path / "model")
    foreign_weights = model_directory / f"refit-{compute_content_key(b'')}.safetensors"
    foreign_weights.touch()
    for _ in range(2):
        arguments = "train", *dataset_arguments, "--out", model_directory, "--quick"
        run_cli(*arguments, environment=environment)
    assert len(load_model(model_directory).trained_on) == 24
    foreign_weights.unlink()
    assert len(list(model_directory.glob("*.safetensors"))) == 1


def test_simulate__plots_only_over_its_own_plot(
    dataset_arguments, environment, refusal_checker, tmp_path
):
    arguments = "simulate", *dataset_arguments, "--budget", 10, "--repeats", 1, "--plot"
    (tmp_path / "figure.png").write_bytes(b"user")
    expected_message = "figure.png is not known to be from `wsmial simulate`"
    refusal_checker(*arguments, tmp_path / "figure", expected_message=expected_message)
    refusal_checker(*arguments, tmp_path / "a.docx", expected_message="cannot write a .docx file")

    for _ in range(2):
        run_cli(*arguments, tmp_path / "plots/curve.svg", environment=environment)
    assert b"<svg" in (tmp_path / "plots/curve.svg").read_bytes()
