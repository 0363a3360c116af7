"""Grades, from fitting the cut points to a round, a saved model and an initial model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.models import DEFAULT_SETTINGS, FAKE_KEYS, get_test_keys
from wsmial_core.calibration import fit_grading
from wsmial_core.model_files import load_model, save_model
from wsmial_core.round import Evidence, run_round


@pytest.fixture(scope="module")
def true_grades(synthetic_dataset, trained_model):
    """The half of the marked photos with the higher logits is severe."""
    keys = [key for key, is_marked in synthetic_dataset.labels.items() if is_marked]
    logits = trained_model.model.compute_scores(synthetic_dataset.store, keys).logit.numpy()
    grades = np.where(logits > np.median(logits), "severe", "mild").tolist()
    return dict(zip(keys, grades, strict=True))


@pytest.fixture(scope="module")
def graded_evidence(trained_model, true_grades):
    evidence = trained_model.evidence
    grades = {key: grade for key, grade in true_grades.items() if key in evidence.labels}
    return replace(evidence, grades=grades, grade_names=("mild", "moderate", "severe"))


@pytest.fixture(scope="module")
def graded_round(synthetic_dataset, graded_evidence):
    return run_round(synthetic_dataset.store, graded_evidence, DEFAULT_SETTINGS, count=10)


def test_fit_grading__finds_cuts_between_observed_grades():
    rng, names = np.random.default_rng(0), ["a", "unused", "b", "c"]
    logits = dict(zip(FAKE_KEYS, rng.uniform(-2, 4, len(FAKE_KEYS)), strict=True))
    grades = {
        key: "abc"[np.digitize(logit + rng.logistic(0, 0.3), [0, 2.5])]
        for key, logit in logits.items()
    }
    grading = fit_grading(logits, grades, names)
    assert grading.names == ("a", "b", "c")
    assert grading.cuts == pytest.approx([0, 2.5], abs=0.2)
    assert fit_grading(logits, dict.fromkeys(FAKE_KEYS, "c"), names) is None


def test_run_round__grades_do_not_affect_ranking_or_probabilities(trained_model, graded_round):
    assert graded_round.ranking == trained_model.round.ranking
    assert graded_round.out_of_fold == trained_model.round.out_of_fold


def test_predict__saved_model_grades_marked_photos(
    synthetic_dataset, trained_model, true_grades, graded_round, tmp_path
):
    save_model(graded_round.model, tmp_path)
    model, keys = load_model(tmp_path), get_test_keys(synthetic_dataset)
    assert model.trained_on == trained_model.evidence.labels.keys()
    predictions = dict(zip(keys, model.predict(synthetic_dataset.store, keys), strict=True))
    assert all(bool(prediction.grade) == prediction.marked for prediction in predictions.values())
    is_correct = [predictions[key].grade == true_grades[key] for key in keys if key in true_grades]
    assert np.mean(is_correct) > 0.7


def test_predict__known_marked_photo_gets_boxes_and_grade(synthetic_dataset, graded_round):
    store, model = synthetic_dataset.store, graded_round.model
    keys = [key for key, is_marked in synthetic_dataset.labels.items() if not is_marked][:2]
    default_predictions = model.predict(store, keys)
    prediction, other_prediction = model.predict(store, keys, known_marked=keys[:1])
    assert default_predictions[0].marked is False
    assert (prediction.marked, prediction.grade) == (True, "mild")
    assert prediction.probability == default_predictions[0].probability
    assert prediction.boxes
    assert other_prediction == default_predictions[1]


def test_predict__fine_tuned_network_does_not_affect_grades(
    synthetic_dataset, true_grades, graded_round
):
    keys = list(true_grades)[:12]

    def compute_inflated_scores(store, keys):
        scores = graded_round.model.compute_scores(store, keys)
        return replace(scores, member_logits=scores.member_logits + 50)

    def predict_grades(model):
        predictions = model.predict(synthetic_dataset.store, keys, known_marked=keys)
        return [prediction.grade for prediction in predictions]

    fine_tuned = SimpleNamespace(compute_scores=compute_inflated_scores)
    expected = predict_grades(graded_round.model)
    assert set(expected) == {"mild", "severe"}
    assert predict_grades(replace(graded_round.model, fine_tuned=fine_tuned)) == expected


def test_run_round__initial_model_uses_grade_names_of_project(
    synthetic_dataset, trained_model, graded_evidence, graded_round
):
    def get_grading(model, evidence):
        result = run_round(synthetic_dataset.store, evidence, DEFAULT_SETTINGS, initial_model=model)
        return result.model.grading

    unlabeled = Evidence(graded_evidence.photos, {}, grade_names=("轻度", "重度"))
    assert get_grading(graded_round.model, unlabeled).names == ("轻度", "重度")
    assert get_grading(graded_round.model, replace(unlabeled, grade_names=())) is None
    only_marked = replace(graded_evidence, labels=dict.fromkeys(graded_evidence.grades, True))
    assert get_grading(trained_model.model, only_marked).names == ("mild", "severe")
