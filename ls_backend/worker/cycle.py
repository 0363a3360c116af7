"""The update cycle of one project: sync, train, publish, report, and then idle work."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

from ls_backend.annotations.prefills import PrefillHistory
from ls_backend.clock import SYSTEM_CLOCK, Clock
from ls_backend.project import statistics
from ls_backend.project.advice import build_stop_advice
from ls_backend.project.learner import Learner
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.state import ProjectDirectory, StateStore
from ls_backend.project.status import Activity, LastRound, StatusStore
from ls_backend.project.sync import ProjectSync
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import MODEL_VERSION, Project, StoredPrediction
from ls_backend.worker import queue
from ls_backend.worker.connection_monitor import ConnectionMonitor
from ls_backend.worker.publisher import Publisher
from ls_backend.worker.queue import PredictionUpdate
from wsmial_core.evaluation.assessment import find_suspected_label_errors
from wsmial_core.features.hardware import release_free_memory

_SLOW_ROUND_HEAD_LENGTH = 499
_BACKGROUND_BATCH_SIZE = 4
_MIN_READ_BUDGET_SECONDS, _MAX_READ_BUDGET_SECONDS = 3.0, 30.0
# Each write marks a task as changed, and the next round must not wait for many to be refetched.
_WRITE_BUDGET_SECONDS = 2.0
_STORAGE_CHECK_BUDGET_SECONDS = 2.0
# After this long, rounds complete regardless of events, so that a steady stream cannot starve them.
_MAX_CANCELLATION_SECONDS = 10.0
# Label Studio's lock on an open task lasts a day, so a legacy prediction may be in use that long.
_LEGACY_RETENTION_SECONDS = 86400


@dataclass(frozen=True)
class CycleOptions:
    """What a cycle does in addition to an incremental update.

    Attributes:
        check_connection: Check the backend record and the webhook.
        full_sync: Fetch all tasks and predictions, and not only those that changed.
        force_retrain: Retry failed photos, and train even if no label changed.
    """

    check_connection: bool = False
    full_sync: bool = False
    force_retrain: bool = False


class _RoundCanceledError(Exception):
    """An event has made the labels of the running round stale."""


class UpdateCycle:
    """Only the worker's thread calls this class.

    Other threads read `snapshot` and `served_predictions`, which are replaced and never modified.

    Args:
        has_pending_events: Returns whether an event waits. Interruptible work then stops early.
    """

    def __init__(
        self,
        client: StudioClient,
        settings: BackendSettings,
        directory: ProjectDirectory,
        status_store: StatusStore,
        *,
        has_pending_events: Callable[[], bool],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._client, self._settings, self.directory = client, settings, directory
        self._status_store, self._clock = status_store, clock
        self._has_pending_events = has_pending_events
        self._state_store = StateStore(directory.state_file, client.url)
        self._sync = ProjectSync(client, settings, directory, clock, should_record_revisions=True)
        self.photo_cache = self._sync.photo_cache
        self._learner = Learner(directory, self.photo_cache.store, settings)
        history = PrefillHistory(directory.prefills)
        self._publisher = Publisher(client, directory.project_id, history)
        self._connection = ConnectionMonitor(client, settings, directory, status_store)
        self.snapshot: Snapshot | None = None
        self.served_predictions: Mapping[int, PredictionUpdate | StoredPrediction] = {}
        self._background_updates: Iterator[None] = iter(())
        self._read_budget_seconds = _MIN_READ_BUDGET_SECONDS
        self._cancellation_deadline: float | None = None
        self._counted_snapshot: Snapshot | None = None
        self._counted_names = self._connection.annotator_names
        self._reported_round = self._learner.round

    def run(self, project: Project, options: CycleOptions) -> bool:
        """Run one cycle, and return whether work is pending.

        After an exception, the next cycle must be a full sync.
        """
        now, learner, publisher = self._clock.monotonic, self._learner, self._publisher
        started_at, was_connected = now(), self._connection.backend is not None
        self._connection.ensure_connection(
            project, force_check=options.check_connection, full_sync=options.full_sync
        )
        has_refetched = publisher.refresh_predictions(project, full_sync=options.full_sync)
        snapshot = self._sync_tasks(project, options)
        sync_seconds = now() - started_at
        snapshot, has_pending_photos = self._read_photos(snapshot, options)

        started_at = now()
        if should_retrain := learner.should_retrain(snapshot, force_retrain=options.force_retrain):
            try:
                self._train(snapshot)
            except _RoundCanceledError:
                return True
        is_connected = self._connection.backend is not None
        needs_version = is_connected and project.model_version != MODEL_VERSION
        needs_publishing = needs_version or (is_connected and not was_connected)
        if should_retrain or has_refetched or needs_publishing or snapshot != self.snapshot:
            head, updates = queue.plan_queue_head(
                snapshot, learner, publisher.predictions, self._head_length
            )
            compute_seconds, started_at = now() - started_at, now()
            self._publish(snapshot, updates)
            if needs_version and publisher.predictions:
                self._client.update_project(project.id, {"model_version": MODEL_VERSION})
            self._report_round(compute_seconds, studio_seconds=sync_seconds + now() - started_at)
            self.snapshot = snapshot
            self._background_updates = self._publish_remaining(snapshot, updates.keys())
            suspected_errors = find_suspected_label_errors(
                learner.round, snapshot.evidence.labels, snapshot.confirmed_keys
            )
            self._report_statistics(snapshot, head, suspected_errors)
            learner.save()
            if self._reopen_tasks(snapshot, suspected_errors):
                return True
        if not self._has_pending_events():
            self._cancellation_deadline = None
        has_pending_writes = self._run_until_deadline(
            self._background_updates, _WRITE_BUDGET_SECONDS
        )
        release_free_memory()
        return (
            has_pending_writes
            or has_pending_photos
            or (options.check_connection and self._check_stored_photos(snapshot))
            or self._delete_legacy_predictions()
        )

    @property
    def _head_length(self) -> int:
        minimum = 0 if self._learner.settings.has_fast_rounds else _SLOW_ROUND_HEAD_LENGTH
        return max(self._settings.ranking_length, minimum)

    def _sync_tasks(self, project: Project, options: CycleOptions) -> Snapshot:
        backend, state = self._connection.backend, self._state_store.state
        schema, tasks = self._sync.fetch_tasks(project, backend, state, full_sync=options.full_sync)
        new_prefills = self._publisher.identify_new_prefills(tasks.values(), state.shown, schema)
        self._state_store.update(shown=state.shown | new_prefills, readings=schema.history)
        # At startup, features that were extracted just before a crash would look like orphans.
        is_index_complete = self.snapshot is not None and not self.snapshot.unread_task_ids
        self.photo_cache.retain_tasks(
            tasks.values(), remove_orphans=options.full_sync and is_index_complete
        )
        snapshot = self._sync.build_snapshot(schema, tasks, backend, self._state_store.state)
        if self.snapshot is None or project.title != self._status_store.status.title:
            self._report_counts(snapshot)
            self._status_store.update(title=project.title)
        # The published snapshot has already computed its cached properties.
        return self.snapshot if self.snapshot and snapshot == self.snapshot else snapshot

    def _read_photos(self, snapshot: Snapshot, options: CycleOptions) -> tuple[Snapshot, bool]:
        """Read photos within a time budget, so that rankings come early and then improve.

        Returns:
            The snapshot with those photos, and whether more are pending.
        """
        if options.force_retrain:
            self.photo_cache.clear_failures()
        pending_tasks = self.photo_cache.select_pending(snapshot.tasks.values())
        if not pending_tasks:
            return snapshot, False
        self._report_counts(snapshot)
        total = len(snapshot.tasks)
        initial_count, first_read_at = total - len(pending_tasks), None
        self._status_store.update(activity=Activity.READING_PHOTOS, progress=(initial_count, total))
        with closing(self.photo_cache.read_photos(pending_tasks)) as steps:
            for read_count, _ in enumerate(steps, initial_count + 1):
                self._status_store.update(progress=(read_count, total))
                # The budget starts after the first photo, which also loads the networks.
                first_read_at = first_read_at or self._clock.monotonic()
                is_urgent = self._has_pending_events()
                budget = _MIN_READ_BUDGET_SECONDS if is_urgent else self._read_budget_seconds
                if self._clock.monotonic() > first_read_at + budget:
                    doubled_budget = 2 * self._read_budget_seconds
                    self._read_budget_seconds = min(doubled_budget, _MAX_READ_BUDGET_SECONDS)
                    break
        snapshot = self._sync.build_snapshot(
            snapshot.schema, snapshot.tasks, self._connection.backend, self._state_store.state
        )
        return snapshot, bool(self.photo_cache.select_pending(pending_tasks))

    def _train(self, snapshot: Snapshot) -> None:
        """Run a round. One for new labels raises `_RoundCanceledError` if more events arrive."""
        published = self.snapshot
        has_new_labels = published and published.evidence.labels != snapshot.evidence.labels

        def check_cancellation() -> None:
            if has_new_labels and self._has_pending_events():
                now = self._clock.monotonic()
                if self._cancellation_deadline is None:
                    self._cancellation_deadline = now + _MAX_CANCELLATION_SECONDS
                if now < self._cancellation_deadline:
                    raise _RoundCanceledError

        def iterate_steps(steps: Iterable[int], _: int) -> Iterator[int]:
            for step in steps:
                check_cancellation()
                yield step

        self._report_counts(snapshot)
        self._status_store.update(activity=Activity.TRAINING, progress=None)
        check_cancellation()
        self._learner.train(snapshot, self._head_length, iterate_steps)
        check_cancellation()

    def _check_stored_photos(self, snapshot: Snapshot) -> bool:
        """Check some photos for changes in their storage, and return whether any must be read."""
        cache, tasks = self.photo_cache, snapshot.tasks.values()
        with closing(cache.check_stored_photos(cache.select_unchecked(tasks))) as steps:
            self._run_until_deadline(steps, _STORAGE_CHECK_BUDGET_SECONDS)
        return bool(cache.select_pending(tasks))

    def _publish(self, snapshot: Snapshot, updates: Mapping[int, PredictionUpdate]) -> None:
        """Write the updates. A project that is not connected gets them only through /predict."""
        if self._connection.backend:
            self._publisher.publish(updates, snapshot.schema)
            self.served_predictions = self._publisher.predictions.copy()
        else:
            prefills = {
                task_id: update for task_id, update in updates.items() if update.result is not None
            }
            stored = self._publisher.predictions
            self.served_predictions = {**stored, **self.served_predictions, **prefills}

    def _publish_remaining(
        self, snapshot: Snapshot, updated_ids: Collection[int]
    ) -> Iterator[None]:
        publisher = self._publisher
        task_ids = queue.order_background_updates(snapshot, publisher.predictions, updated_ids)
        for start in range(0, len(task_ids), _BACKGROUND_BATCH_SIZE):
            self._status_store.update(
                activity=Activity.UPDATING_PREDICTIONS, progress=(start, len(task_ids))
            )
            batch = task_ids[start : start + _BACKGROUND_BATCH_SIZE]
            updates = queue.plan_updates(snapshot, self._learner, publisher.predictions, batch)
            self._publish(snapshot, updates)
            yield

    def _report_counts(self, snapshot: Snapshot) -> None:
        previous = self._counted_snapshot
        if snapshot is previous and self._connection.annotator_names is self._counted_names:
            return
        new_ids = snapshot.annotator_ids.difference(previous.annotator_ids if previous else ())
        if new_ids.difference(self._connection.annotator_names):
            self._connection.refresh_users()
        self._counted_snapshot, self._counted_names = snapshot, self._connection.annotator_names
        counts = statistics.compute_counts(snapshot, self._counted_names)
        self._status_store.update(**counts)

    def _report_round(self, compute_seconds: float, *, studio_seconds: float) -> None:
        result, evidence = self._learner.round, self._learner.trained_evidence
        if result is self._reported_round:
            return
        self._reported_round = result
        last_round = LastRound(
            finished_at=datetime.fromtimestamp(self._clock.time(), UTC).isoformat("T", "seconds"),
            labels=len(evidence.labels) if evidence else 0,
            seconds=round(compute_seconds + studio_seconds, 2),
            studio_seconds=round(studio_seconds, 2),
            version=MODEL_VERSION,
            pseudo_labels=len(result.pseudo_labels),
            deep=bool(result.model and result.model.fine_tuned),
        )
        self._status_store.update(last_round=last_round)

    def _report_statistics(
        self, snapshot: Snapshot, queue_head: Sequence[int], suspected_errors: Mapping[str, str]
    ) -> None:
        learner, status_store = self._learner, self._status_store
        self._report_counts(snapshot)
        preview = statistics.build_queue_preview(
            snapshot, queue_head, self._publisher.predictions, learner.store.load
        )
        status_store.update(queue=preview, prefilling=learner.trusted_model is not None)
        if load_error := learner.pop_load_error():
            status_store.update(last_error=load_error)
        if learner.trained_evidence == snapshot.evidence:
            curve = self._state_store.state.history
            quality = statistics.compute_quality(snapshot, learner.round, curve, suspected_errors)
            status_store.update(**quality)
            self._state_store.update(history=quality["curve"])
        else:
            can_stop, advice = build_stop_advice(snapshot, None)
            status_store.update(can_stop=can_stop, advice=advice)

    def _reopen_tasks(self, snapshot: Snapshot, suspected_keys: Collection[str]) -> bool:
        """Raise the overlap of tasks, which is the only change that the worker makes to them."""
        overlaps = queue.select_tasks_to_reopen(snapshot, suspected_keys)
        for task_id, overlap in overlaps.items():
            self._client.reopen_task(task_id, overlap)
        return bool(overlaps)

    def _delete_legacy_predictions(self) -> bool:
        if not (self._connection.backend and self._publisher.legacy_predictions):
            self._state_store.update(outdated_since=None)
            return False
        superseded_at = self._state_store.state.outdated_since or self._clock.time()
        self._state_store.update(outdated_since=superseded_at)
        if self._clock.time() < superseded_at + _LEGACY_RETENTION_SECONDS:
            return False
        steps = self._publisher.delete_legacy_predictions()
        return self._run_until_deadline(steps, _WRITE_BUDGET_SECONDS)

    def _run_until_deadline(self, steps: Iterator[None], budget_seconds: float) -> bool:
        """Run at least one step, even with events pending. Return whether it was interrupted."""
        deadline = self._clock.monotonic() + budget_seconds
        return any(self._has_pending_events() or self._clock.monotonic() > deadline for _ in steps)
