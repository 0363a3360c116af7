from dataclasses import replace

import numpy as np
import pytest

from benchmarks.box_metrics import compute_average_precision
from tests.support.models import (
    DEFAULT_SETTINGS,
    compute_test_accuracy,
    get_first_labels,
    get_test_keys,
    get_true_boxes,
)
from wsmial_core.boxes import BoxCorrections
from wsmial_core.round import Evidence, run_round


def measure_average_precision(model, dataset, min_iou):
    keys, true_boxes = get_test_keys(dataset), get_true_boxes(dataset)
    boxes = [prediction.boxes for prediction in model.predict(dataset.store, keys)]
    return compute_average_precision(boxes, [true_boxes.get(key, ()) for key in keys], min_iou)


def test_run_round__learns_labels_and_boxes_from_binary_labels(synthetic_dataset, trained_model):
    assert trained_model.model.trusted
    assert compute_test_accuracy(trained_model.model, synthetic_dataset) >= 0.9
    assert measure_average_precision(trained_model.model, synthetic_dataset, min_iou=0.3) >= 0.55


@pytest.mark.slow
def test_run_round__drawn_boxes_improve_average_precision(synthetic_dataset, trained_model):
    true_boxes = get_true_boxes(synthetic_dataset)
    corrections = {
        key: BoxCorrections(drawn=true_boxes.get(key, ())) for key in trained_model.evidence.labels
    }
    evidence = replace(trained_model.evidence, corrections=corrections)
    model = run_round(synthetic_dataset.store, evidence, DEFAULT_SETTINGS).model
    before = measure_average_precision(trained_model.model, synthetic_dataset, min_iou=0.5)
    after = measure_average_precision(model, synthetic_dataset, min_iou=0.5)
    assert after >= max(before + 0.01, 0.9)


@pytest.mark.slow
def test_run_round__learns_from_deleted_boxes_but_not_accepted_boxes(
    synthetic_dataset, trained_model
):
    store, keys = synthetic_dataset.store, list(trained_model.evidence.labels)

    def train_with(corrections):
        evidence = replace(trained_model.evidence, corrections=corrections)
        return run_round(store, evidence, DEFAULT_SETTINGS).model

    def select_tip_boxes(key, prediction):
        crop_box = store.load(key).crop_box
        return tuple(
            box for box in prediction.boxes if box.to_crop_coordinates(crop_box).top > 0.65
        )

    predictions = dict(zip(keys, trained_model.model.predict(store, keys), strict=True))
    accepted = {key: BoxCorrections(accepted=predictions[key].boxes) for key in keys}
    assert train_with(accepted).box_head is None

    tip_boxes = {key: select_tip_boxes(key, predictions[key]) for key in keys}
    model = train_with({key: BoxCorrections(deleted=boxes) for key, boxes in tip_boxes.items()})
    remaining_boxes = map(select_tip_boxes, keys, model.predict(store, keys), strict=True)
    assert sum(map(len, remaining_boxes)) < 0.7 * sum(map(len, tip_boxes.values()))


def test_run_round__does_not_trust_model_of_shuffled_labels(synthetic_dataset):
    values = np.random.default_rng(0).permutation(list(synthetic_dataset.labels.values())).tolist()
    labels = dict(zip(synthetic_dataset.labels, values, strict=True))
    result = run_round(synthetic_dataset.store, Evidence(list(labels), labels), DEFAULT_SETTINGS)
    assert not result.model.trusted


@pytest.mark.parametrize("label_count", [0, 5])
def test_run_round__ranks_without_model_when_class_is_missing(synthetic_dataset, label_count):
    keys = list(synthetic_dataset.labels)
    evidence = Evidence(keys, dict.fromkeys(keys[:label_count], False))
    result = run_round(synthetic_dataset.store, evidence, DEFAULT_SETTINGS, count=500)
    assert result.model is None
    assert sorted(result.ranking) == sorted(keys[label_count:])


def test_run_round__is_invariant_to_input_order(synthetic_dataset, trained_model):
    evidence = trained_model.evidence
    reversed_evidence = Evidence(evidence.photos[::-1], dict(reversed(evidence.labels.items())))
    result = run_round(synthetic_dataset.store, reversed_evidence, DEFAULT_SETTINGS, count=10)
    assert result.ranking == trained_model.round.ranking


def test_run_round__pseudo_labels_only_unlabeled_photos(synthetic_dataset, trained_model):
    pseudo_labels = trained_model.round.pseudo_labels
    assert pseudo_labels
    assert pseudo_labels.keys().isdisjoint(trained_model.evidence.labels)
    assert pseudo_labels.items() <= synthetic_dataset.labels.items()


def test_run_round__gives_same_model_with_and_without_previous_model(
    synthetic_dataset, trained_model
):
    result = run_round(
        synthetic_dataset.store,
        trained_model.evidence,
        DEFAULT_SETTINGS,
        previous_model=trained_model.model,
    )
    assert result.model.fingerprint == trained_model.model.fingerprint


def test_run_round__reports_probabilities_that_model_predicts(synthetic_dataset, trained_model):
    expected = trained_model.round.probabilities
    actual = trained_model.model.predict_probabilities(synthetic_dataset.store, list(expected))
    assert actual == pytest.approx(list(expected.values()), abs=1e-3)


@pytest.mark.slow
def test_run_round__does_not_trust_model_when_class_has_one_patient(synthetic_dataset):
    """Such a model may recognize the patients and not the marks."""
    store, labels = synthetic_dataset.store, get_first_labels(synthetic_dataset, 40)
    evidence = Evidence(list(labels), labels)
    assert run_round(store, evidence, DEFAULT_SETTINGS).model.trusted
    for patients in ({key: str(labels[key]) for key in labels}, dict.fromkeys(labels, "P")):
        result = run_round(store, replace(evidence, patients=patients), DEFAULT_SETTINGS)
        assert np.isfinite(list(result.out_of_fold.values())).all()
        assert not result.model.trusted
