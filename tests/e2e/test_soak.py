"""Crashes and long runs. WSMIAL_TEST_KILLS and WSMIAL_TEST_SOAK set their sizes."""

import os
import random
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Semaphore

import httpx
import psutil
import pytest

from ls_backend.studio.records import MODEL_VERSION
from tests.support.backends import BackendProcess
from tests.support.crashing import CRASH_POINTS, CRASHING_PROGRAM
from tests.support.payloads import MARKED, UNMARKED, make_choice_result
from tests.support.photo_files import upload_photos
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.seeded_cli import REFIT_STEPS
from tests.support.servers import run_http_server

KILL_COUNT = int(os.environ.get("WSMIAL_TEST_KILLS", len(CRASH_POINTS)))
ROUND_COUNT = int(os.environ.get("WSMIAL_TEST_SOAK", "20"))
MAX_CRASH_CALL_NUMBERS = {"training": REFIT_STEPS, "reading": 2, "saving": 3}
ANNOTATOR_COUNT = 4
# `wsmial`, with a request to CYCLE_GATE_URL before each cycle. The response lets the cycle start.
GATED_PROGRAM = (
    "-c",
    """
import os
import httpx
from ls_backend.worker.project_worker import ProjectWorker
from tests.support.seeded_cli import run_seeded

run_cycle, client = ProjectWorker._run_cycle, httpx.Client(timeout=None)

def run_gated_cycle(worker, options):
    client.get(os.environ["CYCLE_GATE_URL"])
    return run_cycle(worker, options)

ProjectWorker._run_cycle = run_gated_cycle
run_seeded()
""",
)


def get_feature_mtimes(project):
    return {path: path.stat().st_mtime_ns for path in project.directory.rglob("*.features")}


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGKILL")
@pytest.mark.timeout(3600)
def test_backend__recovers_from_sigkill_at_each_crash_point(
    studio, backend, project_factory, synthetic_dataset
):
    rng, crash_points = random.Random(0), list(CRASH_POINTS)
    photo_count, label_count = 30, 20
    project = project_factory(backend, photo_count=photo_count, label_count=label_count)
    crashing_backend = BackendProcess(studio, backend.home)
    crashing_backend.port, crashing_backend.http = backend.port, backend.http
    for kill_index in range(KILL_COUNT):
        backend.stop()
        crash_point = crash_points[kill_index % len(crash_points)]
        if paths := list(synthetic_dataset.files.values())[photo_count : photo_count + 2]:
            upload_photos(project, paths)
        else:
            project.upload_tongues([9000 + photo_count, 9001 + photo_count])
        task = project.get_next_task()
        marked = synthetic_dataset.labels_by_name.get(task["data"].get("file"), False)
        project.submit(task, make_choice_result(marked))
        photo_count, label_count = photo_count + 2, label_count + 1
        if crash_point == "switching":
            studio.api.patch(f"{project.api_path}/", {"model_version": ""})

        call_number = rng.randint(1, MAX_CRASH_CALL_NUMBERS.get(crash_point, 1))
        crash_at = f"{crash_point},{call_number},{rng.choice(['before', 'after'])}"
        try:
            crashing_backend.start(CRASHING_PROGRAM, CRASH_AT=crash_at)
            assert crashing_backend.process.wait(TIMEOUT_SECONDS) == -signal.SIGKILL, crash_at
        finally:
            crashing_backend.stop()
        mtimes_at_crash = get_feature_mtimes(project)

        backend.start()
        project.wait_until_idle(label_count, photos_read=photo_count, last_error=None)
        assert studio.api.get_project(project.id)["model_version"] == MODEL_VERSION
        project.assert_one_prediction_per_task()
        assert mtimes_at_crash.items() <= get_feature_mtimes(project).items()
        assert not list(project.directory.rglob("*.partial"))


class CycleGate:
    """Serves CYCLE_GATE_URL. While the gate is closed, each cycle waits for `pause_backend`."""

    def __init__(self):
        self._is_closed, self._arrivals, self._permits = False, Semaphore(0), Semaphore(0)

    def handle_request(self, _):
        if self._is_closed:
            self._arrivals.release()
            self._permits.acquire()
        return 200, {}, b""

    @contextmanager
    def close(self):
        self._is_closed = True
        try:
            yield
        finally:
            self._is_closed = False
            self._permits.release()

    @contextmanager
    def pause_backend(self):
        """Wait until the backend is about to start a cycle, and start that cycle on exit."""
        assert self._arrivals.acquire(timeout=TIMEOUT_SECONDS), "no cycle followed an annotation"
        yield
        self._permits.release()


class SimulatedAnnotator:
    """Submits, edits and postpones tasks, in a seeded order."""

    def __init__(self, project, labels_by_name, seed):
        self._project, self._labels_by_name = project, labels_by_name
        self._api = project.backend.studio.sign_up_annotator(f"soak{seed}")
        self._rng, self._postponed_tasks = random.Random(seed), []
        self.submissions = []

    def save_annotation(self):
        """Submit or edit one annotation, and perhaps postpone tasks before that."""
        should_edit = self._rng.random() < 0.15 and self.submissions
        while not should_edit and (task := self._get_next_task()):
            if self._rng.random() >= 0.05 or len(self._postponed_tasks) == 3:
                return self._submit(task)
            self._postpone(task)
        return self._edit(*self._rng.choice(self.submissions))

    def submit_postponed_tasks(self):
        for task in self._postponed_tasks:
            self._submit(task)

    def _get_next_task(self):
        try:
            return self._project.get_next_task(self._api)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 404:  # 404: others have locked all remaining tasks.
                raise
            return None

    def _get_true_label(self, task):
        data = task["data"]
        return self._labels_by_name[data.get("file") or data["image"].rpartition("-")[2]]

    def _submit(self, task):
        result = make_choice_result(self._get_true_label(task))
        self.submissions.append((task, self._project.submit(task, result, self._api)))

    def _postpone(self, task):
        """Send the request of the editor's ">" button."""
        draft = {"result": task["predictions"][0]["result"], "was_postponed": True}
        self._api.post(f"/api/tasks/{task['id']}/drafts", draft)
        self._postponed_tasks.append(task)

    def _edit(self, task, annotation):
        """Send the requests of an edit in the Data Manager, with a wrong label 30% of the time."""
        self._api.get(f"/api/tasks/{task['id']}/")
        result = make_choice_result(self._get_true_label(task) != (self._rng.random() < 0.3))
        fields = {"result": result, "parent_prediction": annotation["parent_prediction"]}
        self._api.patch(f"/api/annotations/{annotation['id']}/", fields)


@dataclass(frozen=True)
class Sample:
    advice: str
    memory_bytes: int
    disk_bytes: int


def run_rounds(project, annotators, gate):
    """Annotate during `ROUND_COUNT` rounds, and return a sample from before and after each.

    The annotations per cycle are fixed, so the workload does not depend on the processor's speed.
    One is saved after the cycle has taken its events, so the backend is never without a pending
    event. The others are saved concurrently with the cycle and with each other.
    """
    process, samples_by_round = psutil.Process(project.backend.process.pid), {}
    with gate.close(), ThreadPoolExecutor(len(annotators)) as pool:
        annotators[0].save_annotation()
        for cycle_index in range(3 * ROUND_COUNT):
            with gate.pause_backend():
                # Between cycles, no temporary file or training tensor inflates the sizes.
                status = project.get_status()
                disk_bytes = sum(path.stat().st_size for path in project.directory.rglob("*"))
                sample = Sample(status["advice"], process.memory_info().rss, disk_bytes)
                samples_by_round.setdefault(str(status["last_round"]), sample)
                if len(samples_by_round) > ROUND_COUNT:
                    return list(samples_by_round.values())
                annotators[cycle_index % len(annotators)].save_annotation()
                if cycle_index % 20 == 5:
                    project.start_training()  # A connection check and a full sync, as polls make.
            list(pool.map(SimulatedAnnotator.save_annotation, annotators))
    raise AssertionError(f"{cycle_index + 1} cycles ran only {len(samples_by_round) - 1} rounds")


def compute_marked_margin(task):
    """Return the marked minus the unmarked votes, with one vote per annotator.

    Under load, Label Studio can serve a task to the same annotator twice.
    """
    margins_by_annotator = Counter()
    for annotation in task["annotations"]:
        (choice,) = annotation["result"][0]["value"]["choices"]
        margins_by_annotator[annotation["completed_by"]] += {MARKED: 1, UNMARKED: -1}[choice]
    return sum((margin > 0) - (margin < 0) for margin in margins_by_annotator.values())


@pytest.mark.timeout(3600)
def test_backend__loses_no_annotation_and_has_bounded_resources_under_load(
    studio, project_factory, synthetic_dataset, tmp_path
):
    gate, labels_by_name = CycleGate(), dict(synthetic_dataset.labels_by_name)
    backend = BackendProcess(studio, tmp_path / "home", WSMIAL_POLL_SECONDS=3600)
    with run_http_server(gate.handle_request) as gate_server:
        try:
            backend.start(GATED_PROGRAM, CYCLE_GATE_URL=gate_server.url)
            project = project_factory(
                backend, photo_count=120, label_count=30, maximum_annotations=2
            )
            for first_seed in range(5000, 5000 + 3 * ROUND_COUNT - 90, 50):
                labels_by_name |= project.upload_tongues(range(first_seed, first_seed + 50))
            project.wait_until_idle(30, photos_read=len(labels_by_name))
            initial_ids = {prediction["id"] for prediction in project.list_predictions()}
            annotators = [
                SimulatedAnnotator(project, labels_by_name, seed) for seed in range(ANNOTATOR_COUNT)
            ]

            samples = run_rounds(project, annotators, gate)
            for annotator in annotators:
                annotator.submit_postponed_tasks()
            submit_count = sum(len(annotator.submissions) for annotator in annotators)
            tasks = studio.api.get("/api/tasks/", project=project.id, page_size=5000, fields="all")
            margins = list(map(compute_marked_margin, tasks["tasks"]))
            labels = {
                "marked": sum(margin > 0 for margin in margins),
                "unmarked": sum(margin < 0 for margin in margins),
            }
            # A second annotation changes no label count, so the status cannot show its arrival.
            wait_until(lambda: len(project.read_state()["shown"]) >= 30 + submit_count)
            project.wait_until_idle(sum(labels.values()), labels=labels, error=None)
        finally:
            backend.stop()

    assert len(project.read_state()["shown"]) == 30 + submit_count
    assert len({sample.advice for sample in samples}) > 2, "pending events starve the statistics"
    assert {prediction["id"] for prediction in project.list_predictions()} == initial_ids
    project.assert_one_prediction_per_task()
    memory_sizes = [sample.memory_bytes for sample in samples]
    disk_sizes = [sample.disk_bytes for sample in samples]
    quartiles = [
        (sample.memory_bytes >> 20, sample.disk_bytes >> 20)
        for sample in samples[:: ROUND_COUNT // 4]
    ]
    print(f"{submit_count} Submits in {ROUND_COUNT} rounds; (memory, disk) in MB: {quartiles}")
    assert max(memory_sizes) < 1.25 * max(memory_sizes[: len(samples) // 2])
    assert max(disk_sizes) < 1.05 * max(disk_sizes[: len(samples) // 2])
    assert not list((studio.directory / "export").glob("*"))
