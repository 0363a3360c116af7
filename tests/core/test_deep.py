from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.models import DEFAULT_SETTINGS, FAKE_KEYS, SHORT_SETTINGS, get_first_labels
from wsmial_core import deep
from wsmial_core.dataset import select_fine_tuning_labels
from wsmial_core.deep import can_fine_tune, deepen, is_better
from wsmial_core.model_files import load_model, save_model
from wsmial_core.networks.finetuned import SCORE_CACHE_PREFIX
from wsmial_core.round import Evidence, Round, run_round


def flip_labels(labels):
    return {key: not label for key, label in labels.items()}


@pytest.fixture
def deepen_with_errors(synthetic_dataset, trained_model, monkeypatch):
    """Return a function that runs `deepen` with a network that errs on the given photos only."""
    monkeypatch.setattr(deep, "can_fine_tune", lambda *_: True)

    def run_deepen(wrong_keys):
        def compute_scores(store, keys):
            is_marked = [synthetic_dataset.labels[key] != (key in wrong_keys) for key in keys]
            logits = torch.where(torch.tensor(is_marked), 30.0, -30.0)[:, None]
            return replace(trained_model.model.compute_scores(store, keys), member_logits=logits)

        def create_network(_store, training_set, *_):
            return SimpleNamespace(
                training_labels=training_set.labels, compute_scores=compute_scores
            )

        monkeypatch.setattr(deep, "fine_tune_network", create_network)
        store, evidence = synthetic_dataset.store, trained_model.evidence
        return deepen(store, evidence, DEFAULT_SETTINGS, trained_model.round, count=3)

    return run_deepen


def test_deepen__adopts_network_that_errs_only_on_training_photos(
    trained_model, deepen_with_errors
):
    result = deepen_with_errors(select_fine_tuning_labels(trained_model.evidence.labels))
    assert result.model.fine_tuned
    assert len(result.ranking) == 3


def test_deepen__rejects_network_that_errs_only_on_validation_photos(
    trained_model, deepen_with_errors
):
    labels = trained_model.evidence.labels
    assert (
        deepen_with_errors(labels.keys() - select_fine_tuning_labels(labels)) is trained_model.round
    )


@pytest.mark.slow
def test_deepen__replaces_worse_round_with_model_that_reloads_without_pretrained_weights(
    synthetic_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(deep, "MIN_LABEL_COUNT", 30)
    monkeypatch.setattr(deep, "MIN_CLASS_LABEL_COUNT", 5)
    store, labels = synthetic_dataset.store, get_first_labels(synthetic_dataset, 30)
    settings = DEFAULT_SETTINGS.copy_with(deep=SHORT_SETTINGS.deep)
    worse_round = run_round(store, Evidence(list(labels), flip_labels(labels)), settings)
    result = deepen(store, Evidence(list(labels), labels), settings, worse_round)
    assert result.model.fine_tuned.training_labels.keys() < labels.keys()
    assert result.model.trained_on == labels.keys()

    save_model(result.model, tmp_path)
    keys = list(labels)[:3]
    expected = result.model.predict(store, keys)
    store.remove_sidecar_files(SCORE_CACHE_PREFIX)
    assert load_model(tmp_path, weights=tmp_path / "empty").predict(store, keys) == expected


def test_deepen__returns_current_round_with_too_few_labels(synthetic_dataset, trained_model):
    current = trained_model.round
    actual = deepen(synthetic_dataset.store, trained_model.evidence, DEFAULT_SETTINGS, current)
    assert actual is current


def test_can_fine_tune__requires_patients_on_both_sides_of_split():
    labels = {key: index % 9 < 4 for index, key in enumerate(FAKE_KEYS)}
    assert can_fine_tune(labels, {key: str(index // 3) for index, key in enumerate(FAKE_KEYS)})
    assert not can_fine_tune(labels, dict.fromkeys(FAKE_KEYS, "P"))


def test_is_better__excludes_fine_tuning_photos_and_their_patients(trained_model):
    labels = dict.fromkeys(["training", "same-patient", "validation"], True)
    fine_tuned = SimpleNamespace(training_labels={"training": True})
    model = replace(trained_model.model, fine_tuned=fine_tuned)
    current = Round(trained_model.model, [], out_of_fold=dict.fromkeys(labels, 0.7))

    def make_challenger(*probabilities):
        return Round(model, [], out_of_fold=dict(zip(labels, probabilities, strict=True)))

    assert is_better(make_challenger(0.0, 1.0, 1.0), current, labels)
    assert not is_better(make_challenger(1.0, 0.65, 0.65), current, labels)
    assert is_better(make_challenger(1.0, 1.0, 0.6), current, labels)
    patients = {"training": "P", "same-patient": "P"}
    assert not is_better(make_challenger(1.0, 1.0, 0.6), current, labels, patients)
