"""Runs one worker thread per project. It holds the state, since model objects may be rebuilt."""

from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Lock, Thread
from typing import Any

from ls_backend.clock import SYSTEM_CLOCK, Clock
from ls_backend.project.cache_cleanup import sweep_orphaned_caches
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import Status, is_listed
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import MODEL_VERSION
from ls_backend.worker.project_worker import ProjectWorker
from wsmial_core.errors import DamagedFileError

EVENTS = (
    *("ANNOTATION_CREATED", "ANNOTATION_UPDATED", "ANNOTATION_DELETED"),
    *("ANNOTATIONS_CREATED", "ANNOTATIONS_DELETED", "TASKS_CREATED", "TASKS_DELETED"),
    *("PROJECT_UPDATED", "PROJECT_DELETED", "SETUP", "START_TRAINING"),
)
_FIRST_CYCLE_TIMEOUT_SECONDS = 20
_STOP_TIMEOUT_SECONDS = 10


class Service:
    """Requests only wake workers and read their last results, so any thread may call it."""

    def __init__(
        self,
        settings: BackendSettings,
        client: StudioClient | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._settings, self._clock = settings, clock
        self._client = client or StudioClient.from_settings(settings)
        self._workers: dict[int, ProjectWorker] = {}
        self._threads: dict[int, Thread] = {}
        self._lock, self._stopped = Lock(), Event()

    @property
    def workers(self) -> dict[int, ProjectWorker]:
        """The running workers by project id."""
        with self._lock:
            workers = self._workers.values()
            return {worker.project_id: worker for worker in workers if not worker.is_stopped}

    def resume_projects(self) -> None:
        """Start a worker for each connected project, and a thread that sweeps other caches."""
        for directory in ProjectDirectory.list_all(self._settings.ensure_home_directory()):
            if directory.is_connected:
                self.ensure_worker(directory.project_id)
        Thread(target=self._sweep_caches, name="cache-sweep", daemon=True).start()

    def ensure_worker(self, project_id: int) -> ProjectWorker:
        """Return the project's worker, starting one if none runs."""
        with self._lock:
            for worker_id in [key for key, value in self._workers.items() if value.is_stopped]:
                del self._workers[worker_id]
                self._threads.pop(worker_id, None)
            if (worker := self._workers.get(project_id)) is None:
                worker = ProjectWorker(self._client, self._settings, project_id, self._clock)
                self._start_worker(worker)
                self._workers[project_id] = worker
            worker.last_request_at = self._clock.monotonic()
            return worker

    def notify(self, project_id: int, event: str) -> None:
        """Wake the project's worker if `event` is one of `EVENTS`."""
        if event in EVENTS:
            self.ensure_worker(project_id).wake(event)

    def list_statuses(self) -> list[Status]:
        """List the statuses of the connected projects."""
        stores = [worker.status_store for worker in self.workers.values()]
        return [store.status for store in stores if is_listed(store.directory, store.status)]

    def predict(self, project_id: int | None, task_ids: Sequence[int]) -> list[Any]:
        """Return each task's prediction, or an empty list, for which Label Studio stores none."""
        if project_id is None:
            return [[] for _ in task_ids]
        worker = self.ensure_worker(project_id)
        worker.ready.wait(_FIRST_CYCLE_TIMEOUT_SECONDS)
        predictions = worker.cycle.served_predictions if worker.cycle else {}
        return [
            {"model_version": MODEL_VERSION, "score": prediction.score, "result": prediction.result}
            if prediction and prediction.result
            else []
            for prediction in map(predictions.get, task_ids)
        ]

    def get_tongue_crop(self, project_id: int, task_id: int) -> bytes | None:
        """Return the JPEG crop of a task's photo, or None if it has not been read."""
        worker = self.workers.get(project_id)
        if worker and (cycle := worker.cycle) and (snapshot := cycle.snapshot):
            with suppress(KeyError, DamagedFileError):
                return cycle.photo_cache.store.load(snapshot.photos[task_id].key or "").jpeg
        return None

    def stop(self) -> None:
        """Stop the workers, and wait briefly for their current cycles to end."""
        self._stopped.set()
        for worker in self.workers.values():
            worker.stop()
        for thread in list(self._threads.values()):
            thread.join(_STOP_TIMEOUT_SECONDS)

    def _sweep_caches(self) -> None:
        # A project without a worker has a cache if it was exported, or if an earlier release
        # disconnected it.
        home = self._settings.ensure_home_directory()
        while not self._stopped.is_set():
            sweep_orphaned_caches(self._client, home, skipped_ids=self.workers.keys())
            self._stopped.wait(self._settings.poll_seconds)

    def _start_worker(self, worker: ProjectWorker) -> None:
        thread = Thread(target=worker.run, name=f"project-{worker.project_id}", daemon=True)
        thread.start()
        self._threads[worker.project_id] = thread
