import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import FAKE_KEYS
from wsmial_core.dataset import TrainingSet, select_fine_tuning_labels, split_pool_and_test
from wsmial_core.errors import WsmialError
from wsmial_core.library import by_key
from wsmial_core.patients import conflicting_patients

LABELS = {key: index % 9 < 4 for index, key in enumerate(FAKE_KEYS)}
PATIENTS = {key: str(index // 3) for index, key in enumerate(FAKE_KEYS)}


def test_build_targets__balances_classes_and_limits_pseudo_labels():
    labels = {"a": True, "b": False, "c": False, "d": False}
    pseudo_labels = {str(index): index < 10 for index in range(100)}
    targets = TrainingSet(labels, pseudo_labels, unlabeled=["u"]).build_targets()
    weights = targets.sampling_weights / targets.sampling_weights.sum()
    assert float(weights @ targets.labels) == pytest.approx(0.5)
    assert float(weights[len(labels) :].sum()) == pytest.approx(0.3)


@given(st.lists(st.tuples(st.booleans(), st.none() | st.integers(0, 15)), min_size=1, max_size=60))
def test_splits__never_separate_photos_of_one_patient(rows):
    rows_by_key = dict(zip(FAKE_KEYS, rows, strict=False))
    labels = {key: label for key, (label, _) in rows_by_key.items()}
    patients = {
        key: str(patient) for key, (_, patient) in rows_by_key.items() if patient is not None
    }
    training_labels = select_fine_tuning_labels(labels, patients)
    assert not conflicting_patients({key: key in training_labels for key in labels}, patients)


def test_split_pool_and_test__gives_sizes_of_paper():
    pool, test = split_pool_and_test({str(index): index < 401 for index in range(1108)}, seed=3)
    assert (len(pool), len(test), sum(test.values())) == (1000, 108, 40)


@pytest.mark.parametrize("seed", range(5))
def test_split_pool_and_test__holds_out_whole_patients(seed):
    pool, test = split_pool_and_test(LABELS, seed, PATIENTS)
    assert not conflicting_patients({key: key in test for key in LABELS}, PATIENTS)
    assert (len(pool) + len(test), len(test)) == (400, pytest.approx(39, abs=3))


def test_split_pool_and_test__ignores_patients_with_one_photo():
    patients = {key: key for key in FAKE_KEYS}
    assert split_pool_and_test(LABELS, 0, patients) == split_pool_and_test(LABELS, 0)


def test_split_pool_and_test__rejects_single_patient():
    with pytest.raises(WsmialError, match="too few patients"):
        split_pool_and_test(LABELS, seed=0, patients=dict.fromkeys(FAKE_KEYS, "P"))


def test_split_pool_and_test__rejects_small_class_and_reports_counts():
    with pytest.raises(WsmialError, match="got 4 marked and 16 unmarked"):
        split_pool_and_test({str(index): index < 4 for index in range(20)}, seed=0)


def test_conflicting_patients__lists_photos_with_different_labels():
    labels = {"a": True, "b": False, "c": True, "d": True, "P1": False}
    patients = {"a": "P1", "b": "P1", "c": "P2", "d": "P2", "unlabeled": "P2"}
    assert conflicting_patients(labels, patients) == {"P1": ["a", "b"]}


def test_by_key__drops_duplicates_with_different_grades():
    grades = {"a": "mild", "b": "severe", "c": "mild", "missing": "mild"}
    assert by_key(grades, keys={"a": "k", "b": "k", "c": "m"}) == {"m": "mild"}
