"""`UpdateCycle` against a real Label Studio, on a fake clock."""

from threading import Event

import pytest

from ls_backend.project import learner
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import Activity, StatusStore
from ls_backend.studio.records import MODEL_VERSION
from ls_backend.worker.cycle import CycleOptions, UpdateCycle
from tests.support.backends import FakeClock
from tests.support.payloads import make_choice_result
from tests.support.projects import LiveProject

PHOTO_COUNT = 24


class CycleRunner:
    """Constructs an `UpdateCycle` and its collaborators. Set `pending_event` to interrupt it."""

    def __init__(self, client, project):
        self._client, self._project_id = client, project.id
        settings = project.backend.settings
        directory = ProjectDirectory.from_project(settings.home, client.get_project(project.id))
        self.clock, self.pending_event = FakeClock(), Event()
        self._status_store = StatusStore(project.id, url="")
        self._status_store.open(directory)
        self.cycle = UpdateCycle(
            client,
            settings,
            directory,
            self._status_store,
            has_pending_events=self.pending_event.is_set,
            clock=self.clock,
        )

    @property
    def status(self):
        return self._status_store.status

    def run_cycle(self, **options):
        return self.cycle.run(self._client.get_project(self._project_id), CycleOptions(**options))


@pytest.fixture
def project(backend, project_id, photo_factory, tmp_path):
    """A connected project. `backend` only responds to Label Studio, and never runs a cycle."""
    for seed in range(PHOTO_COUNT):
        photo_factory(f"{seed:02}.jpg", seed=seed)
    return backend.run_setup(tmp_path / "photos", "--project", project_id)


@pytest.fixture
def runner(client, project):
    return CycleRunner(client, project)


def list_writes(proxy):
    return [request.path for request in proxy.requests if request.command != "GET"]


def test_run__publishes_a_ranking_and_retrains_only_for_new_labels_or_on_request(
    studio, proxy, project, runner
):
    assert not runner.run_cycle()
    project.assert_one_prediction_per_task()
    assert len(project.get_queue_head()) == 10
    assert studio.api.get_project(project.id)["model_version"] == MODEL_VERSION
    assert (runner.status.photos_read, runner.status.last_round.labels) == (PHOTO_COUNT, 0)

    first_round = runner.status.last_round
    runner.clock.advance(10)
    proxy.requests.clear()
    assert not runner.run_cycle()
    assert not runner.run_cycle(check_connection=True, full_sync=True)
    assert list_writes(proxy) == []
    assert runner.status.last_round == first_round

    runner.run_cycle(force_retrain=True)
    assert runner.status.last_round.finished_at > first_round.finished_at

    task = project.get_next_task()
    project.submit(task, make_choice_result(marked=True))
    runner.run_cycle()
    assert runner.status.last_round.labels == 1
    assert task["id"] not in {prediction["task"] for prediction in project.get_queue_head()}


@pytest.mark.parametrize(
    ("has_pending_event", "expected_counts"), [(False, [5, 13, 24]), (True, [5, 10, 15])]
)
def test_run__read_budget_doubles_unless_an_event_is_pending(
    project, runner, read_duration_setter, has_pending_event, expected_counts
):
    read_duration_setter(runner.clock, seconds=1)
    if has_pending_event:
        runner.pending_event.set()
    for expected_count in expected_counts:
        assert runner.run_cycle() == (expected_count < PHOTO_COUNT)
        assert runner.status.photos_read == expected_count
        project.assert_one_prediction_per_task()


def test_run__background_updates_yield_to_an_event_and_to_the_write_budget(
    backend, proxy, project, runner, trained_model
):
    def count_prefills():
        return sum(bool(prediction["result"]) for prediction in project.get_ranking())

    runner.run_cycle()
    backend.run_setup("--project", project.id, "--model", trained_model.directory)
    runner.pending_event.set()
    assert runner.run_cycle()
    assert runner.status.activity is Activity.UPDATING_PREDICTIONS
    assert runner.status.progress[0] == 0
    prefill_count = count_prefills()

    runner.pending_event.clear()
    proxy.intercept = lambda _: runner.clock.advance(3)
    assert runner.run_cycle()
    assert runner.status.progress[0] == 4

    proxy.intercept = lambda _: None
    assert not runner.run_cycle()
    audit_count = len(runner.cycle.snapshot.audit_sample)
    assert prefill_count < count_prefills() == PHOTO_COUNT - audit_count


def test_run__event_cancels_a_round_for_new_labels_unless_events_have_lasted_ten_seconds(
    proxy, project, runner
):
    def submit_and_run():
        project.submit(project.get_next_task(), make_choice_result(marked=True))
        proxy.requests.clear()
        runner.run_cycle()
        return runner.status.last_round.labels

    runner.run_cycle()
    runner.pending_event.set()
    for label_count, seconds in ((1, 9), (2, 1)):
        assert submit_and_run() == 0
        assert runner.status.labels["marked"] == label_count
        assert list_writes(proxy) == []
        runner.clock.advance(seconds)
    assert [submit_and_run(), submit_and_run()] == [3, 4]

    runner.pending_event.clear()
    runner.run_cycle()
    runner.pending_event.set()
    assert submit_and_run() == 4
    runner.pending_event.clear()
    assert not runner.run_cycle()
    assert runner.status.last_round.labels == 5
    labeled_ids = {task["id"] for task in project.list_tasks() if task["is_labeled"]}
    head_ids = {prediction["task"] for prediction in project.get_queue_head()}
    assert (len(head_ids), head_ids & labeled_ids) == (10, set())


def test_run__round_that_an_event_follows_is_published_later_without_retraining(
    proxy, project, runner, monkeypatch
):
    label_counts, run_round = [], learner.run_round

    def run_round_and_signal(store, evidence, *arguments, **options):
        result = run_round(store, evidence, *arguments, **options)
        label_counts.append(len(evidence.labels))
        runner.pending_event.set()
        return result

    runner.run_cycle()
    monkeypatch.setattr(learner, "run_round", run_round_and_signal)
    project.submit(project.get_next_task(), make_choice_result(marked=True))
    proxy.requests.clear()
    assert runner.run_cycle()
    assert list_writes(proxy) == []

    runner.pending_event.clear()
    assert not runner.run_cycle()
    assert (runner.status.last_round.labels, label_counts) == (1, [1])


def test_run__does_not_write_to_an_unconnected_project(
    studio, backend, client, proxy, project_id, photo_factory
):
    upload = {"file": ("a.jpg", photo_factory("a.jpg", seed=0).read_bytes())}
    studio.api.post(f"/api/projects/{project_id}/import", files=upload)
    runner = CycleRunner(client, LiveProject(backend, project_id))

    assert not runner.run_cycle(check_connection=True, full_sync=True)

    assert (runner.status.connected, runner.status.photos_read) == (False, 1)
    assert len(runner.cycle.served_predictions) == 1
    assert list_writes(proxy) == []
