from dataclasses import replace

import pytest

from tests.support.models import (
    DEFAULT_SETTINGS,
    FAKE_KEYS,
    SHORT_SETTINGS,
    STORED_MODELS_DIRECTORY,
)
from wsmial_core.deep import is_better
from wsmial_core.model_files import load_model, save_model
from wsmial_core.round import Evidence, run_round
from wsmial_core.training.initial_model import filter_out_of_sample, should_keep_initial_model


@pytest.fixture(scope="module")
def format_1_model(tmp_path_factory):
    """A model without a record of its training photos, saved again in the current format."""
    directory = tmp_path_factory.mktemp("model")
    save_model(load_model(STORED_MODELS_DIRECTORY / "model-1"), directory)
    return load_model(directory)


def test_run_round__excludes_training_photos_of_initial_model_and_their_patients(
    synthetic_dataset, trained_model
):
    keys, model = list(synthetic_dataset.labels), load_model(trained_model.directory)
    labels = {key: synthetic_dataset.labels[key] for key in keys[70:86]}
    evidence = Evidence(keys, labels, patients={keys[0]: "P", keys[80]: "P"})
    result = run_round(synthetic_dataset.store, evidence, DEFAULT_SETTINGS, initial_model=model)
    assert result.model is model
    assert result.out_of_fold.keys() == set(keys[81:86])
    assert not is_better(result, result, labels)


def test_run_round__recognizes_converted_training_photo_by_its_original_key(synthetic_dataset):
    store, labels = synthetic_dataset.store, dict(list(synthetic_dataset.labels.items())[:12])
    first_key, *other_keys = labels
    evidence = Evidence(list(labels), labels, original_keys={first_key: FAKE_KEYS[0]})
    model = run_round(store, evidence, SHORT_SETTINGS).model
    assert model.trained_on == {FAKE_KEYS[0], *other_keys}
    evidence = replace(evidence, labels={first_key: labels[first_key]})
    assert run_round(store, evidence, SHORT_SETTINGS, initial_model=model).out_of_fold == {}


def test_run_round__replaces_initial_model_that_trained_on_same_labels(
    synthetic_dataset, trained_model
):
    model, evidence = load_model(trained_model.directory), trained_model.evidence
    result = run_round(synthetic_dataset.store, evidence, DEFAULT_SETTINGS, initial_model=model)
    assert result.out_of_fold == trained_model.round.out_of_fold


def test_run_round__replaces_underconfident_initial_model(synthetic_dataset, trained_model):
    calibration = trained_model.model.calibration.model_copy(update={"slope": 0.1})
    model = replace(trained_model.model, calibration=calibration)
    evidence = Evidence(list(synthetic_dataset.labels), synthetic_dataset.labels)
    result = run_round(synthetic_dataset.store, evidence, DEFAULT_SETTINGS, initial_model=model)
    assert result.model is not model


@pytest.mark.slow  # The model's earlier feature recipe requires running the backbone again.
def test_run_round__reports_no_out_of_fold_values_for_model_without_training_record(
    synthetic_dataset, format_1_model
):
    keys = list(synthetic_dataset.labels)[80:100]
    evidence = Evidence(keys, {key: synthetic_dataset.labels[key] for key in keys[:6]})
    result = run_round(
        synthetic_dataset.store, evidence, SHORT_SETTINGS, count=5, initial_model=format_1_model
    )
    assert (result.model, result.out_of_fold, len(result.ranking)) == (format_1_model, {}, 5)


def test_should_keep_initial_model__compares_only_out_of_sample_photos(
    synthetic_dataset, trained_model
):
    model, labels = trained_model.model, synthetic_dataset.labels
    probabilities = {key: 0.1 + 0.8 * label for key, label in labels.items()}
    initial_probabilities = filter_out_of_sample(model, probabilities, patients={})
    assert initial_probabilities.keys() == labels.keys() - trained_model.evidence.labels.keys()
    new_probabilities = {
        key: 0.5 if key in initial_probabilities else float(label) for key, label in labels.items()
    }
    assert should_keep_initial_model(model, initial_probabilities, new_probabilities, labels)


@pytest.mark.parametrize(
    ("label_count", "initial_probability", "expected"),
    [(149, 0.9, True), (150, 0.9, False), (30, 0.7, False)],
)
def test_should_keep_initial_model__without_training_record_wins_only_below_150_labels(
    format_1_model, label_count, initial_probability, expected
):
    labels = dict.fromkeys(FAKE_KEYS[:label_count], True)
    actual = should_keep_initial_model(
        format_1_model,
        initial_probabilities=dict.fromkeys(labels, initial_probability),
        new_probabilities=dict.fromkeys(labels, 0.8),
        labels=labels,
    )
    assert actual == expected
