"""The schedule of `ProjectWorker`, on a fake clock."""

import math
from threading import Thread

import pytest

from ls_backend.project.status import Activity
from ls_backend.worker import project_worker
from ls_backend.worker.cycle import CycleOptions, UpdateCycle
from ls_backend.worker.project_worker import ProjectWorker
from tests.support.backends import FakeClock
from tests.support.polling import TIMEOUT_SECONDS, wait_until

POLL_SECONDS = 30
INCREMENTAL = CycleOptions()
POLL = CycleOptions(check_connection=True)
FULL_SYNC = CycleOptions(check_connection=True, full_sync=True)
RETRAIN = CycleOptions(check_connection=True, full_sync=True, force_retrain=True)


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def cycle_options(monkeypatch):
    """The options of each cycle that has started."""
    cycle_options, run = [], UpdateCycle.run

    def record_and_run(cycle, project, options):
        cycle_options.append(options)
        return run(cycle, project, options)

    monkeypatch.setattr(UpdateCycle, "run", record_and_run)
    return cycle_options


@pytest.fixture
def unconnected_worker(backend, client, project_id, clock):
    """`backend` only responds to Label Studio. Its own worker never runs a cycle."""
    return ProjectWorker(client, backend.settings, project_id, clock)


@pytest.fixture
def worker(backend, project_id, unconnected_worker, cycle_options):
    """The worker of a connected project without tasks, after its first poll."""
    backend.run_setup("--project", project_id)
    assert not unconnected_worker.ready.is_set()
    assert unconnected_worker.run_once() == POLL_SECONDS
    assert unconnected_worker.ready.is_set()
    assert cycle_options == [POLL]
    cycle_options.clear()
    return unconnected_worker


def fail_requests(proxy, status_code):
    proxy.intercept = lambda _: (status_code, {}, b"")


def forward_requests(proxy):
    proxy.intercept = lambda _: None


def test_run_once__events_select_the_options_and_do_not_postpone_the_poll(
    worker, clock, cycle_options
):
    delays = []
    for event in ("ANNOTATION_CREATED", "PROJECT_UPDATED", "START_TRAINING", "SETUP"):
        clock.advance(5)
        worker.wake(event)
        delays.append(worker.run_once())
    clock.advance(delays[-1])
    delays.append(worker.run_once())

    assert delays == [25, 20, 15, 10, POLL_SECONDS]
    assert cycle_options == [INCREMENTAL, POLL, RETRAIN, INCREMENTAL, POLL]


def test_run_once__every_twentieth_poll_is_a_full_sync_and_a_connected_project_never_times_out(
    worker, clock, cycle_options
):
    for _ in range(21):
        clock.advance(POLL_SECONDS)
        assert worker.run_once() == POLL_SECONDS
    assert cycle_options == [*[POLL] * 18, FULL_SYNC, POLL, POLL]
    assert not worker.is_stopped


def test_run_once__backs_off_exponentially_until_a_cycle_succeeds(worker, proxy):
    fail_requests(proxy, 401)
    assert [worker.run_once() for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]
    assert worker.status_store.status.activity is Activity.RETRYING

    forward_requests(proxy)
    worker.run_once()
    fail_requests(proxy, 503)
    assert worker.run_once() == 1
    assert worker.status_store.status.activity is Activity.WAITING_FOR_STUDIO


def test_run_once__error_causes_one_full_sync_and_loses_no_event(worker, proxy, cycle_options):
    for event, expected in (("ANNOTATION_CREATED", FULL_SYNC), ("START_TRAINING", RETRAIN)):
        cycle_options.clear()
        worker.wake(event)
        fail_requests(proxy, 401)
        worker.run_once()
        assert "refused the token" in worker.status_store.status.error

        forward_requests(proxy)
        worker.run_once()
        worker.run_once()
        assert cycle_options == [expected, INCREMENTAL]
        status = worker.status_store.status
        assert (status.activity, status.error) == (Activity.IDLE, None)
        assert "refused the token" in status.last_error


def test_run_once__unexpected_exception_is_logged_once_and_retried(
    unconnected_worker, monkeypatch, caplog
):
    def raise_error(*_):
        raise ValueError("internal detail")

    monkeypatch.setattr(UpdateCycle, "run", raise_error)
    assert [unconnected_worker.run_once() for _ in range(2)] == [1, 2]
    error = unconnected_worker.status_store.status.error
    assert error == "Unexpected ValueError; the backend's log has the details."
    assert caplog.text.count("ValueError: internal detail") == 1
    assert unconnected_worker.ready.is_set()
    assert not unconnected_worker.is_stopped


def test_run_once__unconnected_project_times_out_ten_minutes_after_the_last_request(
    unconnected_worker, clock
):
    worker = unconnected_worker
    clock.advance(500)
    worker.last_request_at = clock.monotonic()
    clock.advance(600)
    worker.run_once()
    assert worker.status_store.status.activity is Activity.NOT_CONNECTED
    assert not worker.is_stopped

    clock.advance(1)
    worker.run_once()
    assert worker.is_stopped


def test_run_once__checks_every_second_for_a_connection_that_is_saved_after_setup(
    studio, backend, project_id, unconnected_worker, clock
):
    worker = unconnected_worker
    clock.advance(100)
    assert worker.run_once() == POLL_SECONDS
    worker.wake("SETUP")
    assert worker.run_once() == 1

    studio.api.post("/api/ml/", {"project": project_id, "url": backend.url, "title": "Manual"})
    clock.advance(1)
    assert worker.run_once() == POLL_SECONDS - 1
    assert worker.status_store.status.connected


def test_run_once__deleted_project_stops_the_worker(studio, project_id, unconnected_worker):
    studio.api.delete(f"/api/projects/{project_id}/")
    assert unconnected_worker.run_once() == math.inf
    assert unconnected_worker.is_stopped
    assert unconnected_worker.status_store.status.activity is Activity.PROJECT_DELETED


def test_run__wakes_for_an_event_and_returns_when_stopped(worker, cycle_options):
    thread = Thread(target=worker.run, daemon=True)
    thread.start()
    wait_until(lambda: cycle_options)
    worker.wake("START_TRAINING")
    wait_until(lambda: RETRAIN in cycle_options)
    worker.stop()
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


def test_run__isolated_submit_is_not_debounced(worker, cycle_options, monkeypatch):
    thread = Thread(target=worker.run, daemon=True)
    with monkeypatch.context() as patch:
        for name in ("_DEBOUNCE_SECONDS", "_MAX_DEBOUNCE_SECONDS"):
            patch.setattr(project_worker, name, 2 * TIMEOUT_SECONDS)
        thread.start()
        wait_until(lambda: cycle_options)
        worker.wake("ANNOTATION_CREATED")
        wait_until(lambda: len(cycle_options) == 2)
    worker.stop()
    thread.join(TIMEOUT_SECONDS)
