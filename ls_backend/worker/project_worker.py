"""Schedules a project's update cycles, with event debouncing, polling and back-off."""

import errno
import logging
import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from threading import Event

from ls_backend.clock import SYSTEM_CLOCK, Clock
from ls_backend.project.cache_cleanup import remove_cache, remove_orphaned_cache
from ls_backend.project.connection import find_backend
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import Activity, StatusStore
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.transport import ProjectGoneError, StudioUnavailableError
from ls_backend.worker.cycle import CycleOptions, UpdateCycle
from wsmial_core.errors import DamagedFileError, WsmialError
from wsmial_core.messages import msg

_DEBOUNCE_SECONDS = 0.1
_MAX_DEBOUNCE_SECONDS = 1.5
_POLLS_PER_FULL_SYNC = 20
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1, 30
_CONNECTING_TIMEOUT_SECONDS = 5
_UNCONNECTED_TIMEOUT_SECONDS = 600
logger = logging.getLogger(__name__)


class ProjectWorker:
    """The only writer of a project's state and predictions. Events only wake it.

    Attributes:
        cycle: None until the project has been fetched, and while it is disconnected.
        ready: Set once the first cycle has ended, with or without an error.
        last_request_at: The monotonic time of Label Studio's last request about this project.
    """

    def __init__(
        self,
        client: StudioClient,
        settings: BackendSettings,
        project_id: int,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._client, self._settings, self._clock = client, settings, clock
        self.project_id = project_id
        self.status_store = StatusStore(project_id, f"{settings.browser_url}/projects/{project_id}")
        if directories := self._list_directories():
            self.status_store.open(directories[-1])
        self.cycle: UpdateCycle | None = None
        self.ready = Event()
        self.last_request_at = self._last_setup_at = clock.monotonic()
        # Each event comes with the monotonic time at which its debounce interval ends.
        self._event_queue: SimpleQueue[tuple[float, str]] = SimpleQueue()
        self._last_event_at = -math.inf
        self._unhandled_events: set[str] = set()
        self._stopped = Event()
        self._was_connected = False
        self._failure_count, self._poll_count, self._next_poll_at = 0, 0, -math.inf

    @property
    def is_stopped(self) -> bool:
        """Whether it was stopped, or its project was deleted or never connected."""
        return self._stopped.is_set()

    def wake(self, event: str) -> None:
        """Request a cycle. Any thread may call this."""
        if event == "SETUP":
            # Label Studio calls /setup before every /predict and whenever its backends are listed,
            # which the cycle itself does.
            if self.status_store.status.connected and self._is_recorded_as_connected():
                return
            self._last_setup_at = self._clock.monotonic()
        now = time.monotonic()
        is_isolated = now > self._last_event_at + _MAX_DEBOUNCE_SECONDS
        debounce_seconds = 0 if is_isolated and event == "ANNOTATION_CREATED" else _DEBOUNCE_SECONDS
        self._last_event_at = now
        self._event_queue.put((now + debounce_seconds, event))

    def stop(self) -> None:
        """Make `run` return after the current cycle."""
        self._stopped.set()
        self.wake("STOP")

    def run(self) -> None:
        """Run cycles until the worker is stopped."""
        try:
            while not self.is_stopped:
                delay_seconds = self.run_once()
                if self._failure_count:
                    self._stopped.wait(_MIN_BACKOFF_SECONDS)  # Events do not shorten this part.
                if not self.is_stopped:
                    self._wait_for_events(delay_seconds)
        finally:
            self._stopped.set()

    def run_once(self) -> float:
        """Run one cycle for the events so far, and report any error in the status.

        Returns:
            The seconds until the next cycle is due without an event; 0 if work is pending.
        """
        while not self._event_queue.empty():
            self._unhandled_events.add(self._event_queue.get()[1])
        try:
            has_pending_work = self._run_cycle(self._plan_cycle())
            self._unhandled_events, self._failure_count = set(), 0
        except ProjectGoneError:
            self.status_store.update(activity=Activity.PROJECT_DELETED)
            self._remove_orphaned_caches(current_directory=None)
            self._stopped.set()
            return math.inf
        except Exception as error:  # The backend is unattended, so no error may end the worker.
            self._failure_count += 1
            self._report_error(error)
            backoff_seconds = _MIN_BACKOFF_SECONDS << min(self._failure_count - 1, 8)
            return min(backoff_seconds, _MAX_BACKOFF_SECONDS)
        finally:
            self.ready.set()
        now = self._clock.monotonic()
        delay_seconds = 0 if has_pending_work else max(self._next_poll_at - now, 0)
        if not self.status_store.status.connected:
            has_timed_out = now > self.last_request_at + _UNCONNECTED_TIMEOUT_SECONDS
            if has_timed_out and not self._is_recorded_as_connected():
                self._stopped.set()
            # Label Studio calls /setup before it saves a new connection, and sends nothing after.
            if now < self._last_setup_at + _CONNECTING_TIMEOUT_SECONDS:
                return min(delay_seconds, 1)
        return delay_seconds

    def _plan_cycle(self) -> CycleOptions:
        now, events = self._clock.monotonic(), self._unhandled_events
        if is_poll := now >= self._next_poll_at:
            self._poll_count += 1
            self._next_poll_at = now + self._settings.poll_seconds
        force_retrain = "START_TRAINING" in events
        is_periodic_sync = is_poll and self._poll_count % _POLLS_PER_FULL_SYNC == 0
        # After an outage, Label Studio may have been restored from a backup.
        full_sync = force_retrain or self._failure_count > 0 or is_periodic_sync
        check_connection = is_poll or full_sync or bool(events & {"SETUP", "PROJECT_UPDATED"})
        return CycleOptions(check_connection, full_sync, force_retrain)

    def _run_cycle(self, options: CycleOptions) -> bool:
        project, status_store = self._client.get_project(self.project_id), self.status_store
        directory = ProjectDirectory.from_project(self._settings.ensure_home_directory(), project)
        if status_store.directory != directory:
            status_store.open(directory)
            self._was_connected = False
        if self._has_been_disconnected(directory):
            if self.cycle:  # It may have read more photos since `disconnect` removed the cache.
                self.cycle = None
                remove_cache(directory)
            status_store.update(
                connected=False, activity=Activity.NOT_CONNECTED, progress=None, error=None
            )
            return False
        if self.cycle is None or self.cycle.directory != directory:
            self._remove_orphaned_caches(current_directory=directory)
            self.cycle = UpdateCycle(
                self._client,
                self._settings,
                directory,
                status_store,
                has_pending_events=lambda: not self._event_queue.empty(),
                clock=self._clock,
            )
        has_pending_work = self.cycle.run(project, options)
        self._was_connected |= status_store.status.connected
        status_store.save()  # On a full disk this raises, so that the error is not cleared below.
        if not has_pending_work:
            activity = Activity.IDLE if status_store.status.connected else Activity.NOT_CONNECTED
            status_store.update(activity=activity, progress=None, error=None)
        status_store.update(error=None)
        return has_pending_work

    def _wait_for_events(self, timeout_seconds: float) -> None:
        """Wait for an event or the timeout, and then until a burst of events has ended."""
        wait_until, deadline = time.monotonic() + timeout_seconds, math.inf
        with suppress(Empty):
            while (now := time.monotonic()) < deadline:
                wait_until, event = self._event_queue.get(timeout=max(wait_until - now, 0))
                self._unhandled_events.add(event)
                deadline = min(deadline, time.monotonic() + _MAX_DEBOUNCE_SECONDS)

    def _has_been_disconnected(self, directory: ProjectDirectory) -> bool:
        """Return whether the project was disconnected while this worker ran, and still is.

        A worker that a request started later must run its cycles, because `find_backend` does not
        recognize the server of label-studio-ml 1.
        """
        if directory.is_connected:
            self._was_connected = True
            return False
        return self._was_connected and find_backend(self._client, self.project_id) is None

    def _is_recorded_as_connected(self) -> bool:
        directory = self.status_store.directory
        return directory is not None and directory.is_connected

    def _report_error(self, error: Exception) -> None:
        message: str
        unexpected_error = None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = msg(
                "The disk that holds {home} is full. Free some space.", home=self._settings.home
            )
        elif isinstance(error, WsmialError):
            message = str(error)
        else:
            unexpected_error = error
            message = msg(
                "Unexpected {cause}; the backend's log has the details.", cause=type(error).__name__
            )
        if message != self.status_store.status.error:
            logger.warning(
                msg("Project {project}: {text}", project=self.project_id, text=message),
                exc_info=unexpected_error,
            )
        if self.cycle and isinstance(error, DamagedFileError):
            self.cycle.photo_cache.evict_damaged()
        is_outage = isinstance(error, StudioUnavailableError)
        timestamp = datetime.fromtimestamp(self._clock.time(), UTC).strftime("%Y-%m-%d %H:%M")
        self.status_store.update(
            activity=Activity.WAITING_FOR_STUDIO if is_outage else Activity.RETRYING,
            progress=None,
            error=message,
            last_error=msg("{time} UTC: {text}", time=timestamp, text=message),
        )

    def _list_directories(self) -> list[ProjectDirectory]:
        directories = ProjectDirectory.list_all(self._settings.ensure_home_directory())
        return [directory for directory in directories if directory.project_id == self.project_id]

    def _remove_orphaned_caches(self, current_directory: ProjectDirectory | None) -> None:
        """Remove the cached photos of projects with this id that Label Studio no longer has."""
        for directory in set(self._list_directories()) - {current_directory}:
            remove_orphaned_cache(self._client, directory)
