from dataclasses import replace

import pytest

from ls_backend.project.learner import Learner
from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from tests.support.features import get_weights_directory
from tests.support.models import STORED_MODELS_DIRECTORY
from tests.support.snapshots import make_snapshot, make_task
from wsmial_core.model_files import load_model, save_model
from wsmial_core.networks.anchors import PAPER_ANCHORS
from wsmial_core.networks.finetuned import FineTunedNetwork

ANNOTATED_TASKS = [make_task(number, number % 2 == 0) for number in range(200)]


@pytest.fixture
def directory(tmp_path):
    return ProjectDirectory(tmp_path / "1-1")


@pytest.fixture
def learner_factory(directory, synthetic_dataset):
    return lambda: Learner(directory, synthetic_dataset.store, BackendSettings())


def make_labeled_snapshot(labels):
    """Make a snapshot with one annotated task for each content key in `labels`."""
    tasks = [make_task(number, marked) for number, marked in enumerate(labels.values())]
    return make_snapshot(tasks, keys=dict(enumerate(labels)))


def test_should_retrain__a_trusted_model_waits_for_unread_annotated_photos(
    directory, learner_factory, trained_model
):
    complete = make_snapshot(ANNOTATED_TASKS)
    incomplete = make_snapshot(ANNOTATED_TASKS, unread=range(50))
    assert learner_factory().should_retrain(incomplete)

    save_model(trained_model.model, directory.model)
    learner = learner_factory()
    assert learner.should_retrain(complete)
    assert not learner.should_retrain(incomplete)
    assert learner.should_retrain(make_snapshot(ANNOTATED_TASKS, failed=range(50)))

    learner.trained_evidence = make_snapshot(ANNOTATED_TASKS).evidence
    assert not learner.should_retrain(complete)
    assert learner.should_retrain(complete, force_retrain=True)


def test_save__fine_tuned_network_survives_a_restart_while_the_initial_model_serves(
    directory, learner_factory, synthetic_dataset, trained_model
):
    model, pool = trained_model.model, list(synthetic_dataset.labels.items())[80:]
    training_labels = dict(pool[:2])
    network = FineTunedNetwork.from_pretrained(
        get_weights_directory(), model.settings.deep, training_labels, PAPER_ANCHORS, seed=0
    )
    save_model(replace(model, fine_tuned=network), directory.model)
    save_model(model, directory.initial_model)

    def run_round_and_restart(labels):
        learner, snapshot = learner_factory(), make_labeled_snapshot(labels)
        assert learner.should_retrain(snapshot)
        learner.train(snapshot, count=0)
        assert learner.round.model.trained_on == model.trained_on, "the initial model must serve"
        assert learner.round.model.fine_tuned is None
        learner.save()
        return learner_factory().fine_tuned

    restored_network = run_round_and_restart(training_labels)
    assert restored_network.name == network.name
    expected_weights, actual_weights = network.get_state_dict(), restored_network.get_state_dict()
    assert all(actual_weights[name].equal(tensor) for name, tensor in expected_weights.items())

    score_path = synthetic_dataset.store.get_path(pool[0][0], network.cache_suffix)
    score_path.touch()
    flipped_labels = {key: not marked for key, marked in training_labels.items()}
    assert run_round_and_restart(flipped_labels) is None
    assert not score_path.exists()


def test_learner__ignores_network_in_copy_of_initial_model_that_earlier_release_saved(
    directory, learner_factory, trained_model
):
    network = FineTunedNetwork.from_pretrained(
        get_weights_directory(), trained_model.model.settings.deep, {}, PAPER_ANCHORS, seed=0
    )
    for model_directory in (directory.model, directory.initial_model):
        save_model(replace(trained_model.model, fine_tuned=network), model_directory)
    learner = learner_factory()
    assert learner.trusted_model.fine_tuned.name == network.name
    assert learner.fine_tuned is None


@pytest.mark.parametrize("is_restarted", [False, True])
def test_should_retrain__replaced_initial_model_does_not_count_as_own_model(
    directory, learner_factory, synthetic_dataset, trained_model, is_restarted
):
    save_model(trained_model.model, directory.initial_model)
    learner = learner_factory()
    snapshot = make_labeled_snapshot(dict(list(synthetic_dataset.labels.items())[:1]))
    learner.train(snapshot, count=0)
    learner.save()
    assert learner_factory().trusted_model.fingerprint == trained_model.model.fingerprint

    save_model(load_model(STORED_MODELS_DIRECTORY / "model-3"), directory.initial_model)
    learner = learner_factory() if is_restarted else learner
    assert learner.should_retrain(snapshot)
    assert learner.round.model is None
