"""Downloads the photos of a project's tasks and extracts their features, once per content."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ls_backend.annotations.types import Task
from ls_backend.clock import Clock
from ls_backend.migrations import remove_legacy_caches
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.photo_index import (
    read_photo_index,
    read_storage_changes,
    record_storage_change,
)
from ls_backend.project.snapshot import PhotoRef
from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.downloads import Downloader, UnreachableError
from ls_backend.studio.urls import is_storage_url
from wsmial_core.errors import PhotoError
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.photos.decoding import strip_webp_orientation
from wsmial_core.settings import PRESETS
from wsmial_core.storage import compute_content_key, write_document

STORAGE_CHECK_INTERVAL_SECONDS = 300
_MAX_RETRY_DELAY_SECONDS = 3600
# Each check of an unreachable storage may take a full timeout.
_MAX_CONSECUTIVE_CHECK_FAILURES = 5


@dataclass(frozen=True)
class _Failure:
    reason: str
    retry_at: float
    retry_delay_seconds: float


class PhotoCache:
    """Maps tasks to the photos in `store`, and retries failed downloads with back-off."""

    def __init__(
        self,
        client: StudioClient,
        settings: BackendSettings,
        directory: ProjectDirectory,
        clock: Clock,
    ) -> None:
        reader = Reader(PRESETS[settings.preset].recipe, settings.weights)
        self.store = FeatureStore(directory.cache, reader)
        self._client, self._clock = client, clock
        self._downloader = Downloader(client, settings.browser_url)
        self._first_retry_delay_seconds = settings.poll_seconds
        self._index_file = directory.cache / f"{self.store.directory.name}.json"
        self._failures: dict[str, _Failure] = {}
        self._directory, self._index = directory, read_photo_index(self._index_file)
        self._checked_at: dict[str, float] = {}
        # The last result of `identify_photos` with its inputs, by task id, and the record it used.
        self._photo_refs: dict[int, tuple[object, PhotoRef]] = {}
        self._import_record = ImportRecord()
        remove_legacy_caches(directory.cache)

    def identify_photos(
        self, tasks: Mapping[int, Task], import_record: ImportRecord
    ) -> tuple[dict[int, Task], dict[int, PhotoRef]]:
        """Describe each task's photo, as far as it has been read.

        Returns:
            The tasks without the annotations of `PhotoRef.earlier_photos`, and the photos.
        """
        earlier_contents = read_storage_changes(self._directory).earlier_contents
        previous_refs = self._photo_refs if import_record == self._import_record else {}
        current_tasks, photo_refs = dict(tasks), {}
        for task in tasks.values():
            key, has_tongue = self._index.photos.get(task.url_hash, (None, False))
            download_key = self._index.get_download_key(task.url_hash)
            failure = self._failures.get(task.url_hash)
            contents = earlier_contents.get(task.url_hash, ())
            inputs = task, key, download_key, has_tongue, failure, contents
            entry = previous_refs.get(task.id)
            if entry is None or entry[0] != inputs:
                photo = PhotoRef.from_task(
                    task,
                    import_record,
                    key=key,
                    download_key=download_key,
                    has_tongue=has_tongue,
                    error=failure.reason if failure else None,
                    earlier_contents=contents,
                )
                entry = inputs, photo
                if key:
                    self.store.originals[key] = partial(self._download_photo, task)
            photo_refs[task.id], photo = entry, entry[1]
            if photo.earlier_photos:
                annotations = tuple(
                    annotation
                    for annotation in task.annotations
                    if not any(
                        annotation in earlier_photo.annotations
                        for earlier_photo in photo.earlier_photos
                    )
                )
                current_tasks[task.id] = replace(task, annotations=annotations)
        self._import_record, self._photo_refs = import_record, photo_refs
        return current_tasks, {task_id: photo for task_id, (_, photo) in photo_refs.items()}

    def select_unchecked(self, tasks: Iterable[Task]) -> list[list[Task]]:
        """Group by URL the tasks that are due for `check_stored_photos`, oldest check first."""
        due_before = self._clock.monotonic() - STORAGE_CHECK_INTERVAL_SECONDS
        checked_at, tasks_by_url = (
            defaultdict(lambda: -math.inf, self._checked_at),
            defaultdict(list),
        )
        for task in tasks:
            is_read = task.url_hash in self._index.photos
            if (
                is_read
                and checked_at[task.url_hash] <= due_before
                and is_storage_url(task.image_url or "")
            ):
                tasks_by_url[task.url_hash].append(task)
        return [
            tasks_by_url[url_hash] for url_hash in sorted(tasks_by_url, key=checked_at.__getitem__)
        ]

    def check_stored_photos(self, task_groups: Iterable[list[Task]]) -> Generator[None]:
        """Make the photos that were overwritten in their storage pending, yielding after each.

        Args:
            task_groups: The result of `select_unchecked`.
        """
        failure_count, has_changed = 0, False
        try:
            for tasks in task_groups:
                self._checked_at[tasks[0].url_hash] = self._clock.monotonic()
                try:
                    has_changed |= self._check_stored_photo(tasks)
                    failure_count = 0
                except UnreachableError:
                    if (failure_count := failure_count + 1) >= _MAX_CONSECUTIVE_CHECK_FAILURES:
                        return
                except PhotoError:
                    pass  # The photo that was read stays in use.
                yield
        finally:
            if has_changed:
                self._save_index()

    def select_pending(self, tasks: Iterable[Task]) -> list[Task]:
        """Select the tasks whose photo should be read now.

        Annotated tasks come first and retries last. The URL hash shuffles the rest, so that a
        partly read project is a random sample.
        """
        now, failures = self._clock.monotonic(), self._failures
        pending_tasks = [
            task
            for task in tasks
            if task.image_url is not None
            and task.url_hash not in self._index.photos
            and (task.url_hash not in failures or failures[task.url_hash].retry_at <= now)
        ]
        return sorted(
            pending_tasks,
            key=lambda task: (task.url_hash in failures, not task.annotations, task.url_hash),
        )

    def read_photos(self, tasks: Iterable[Task]) -> Generator[None]:
        """Read the tasks' photos, yielding after each. Closing the generator saves the progress."""
        download_keys, etags = dict[str, str](), dict[str, str]()

        def fetch_photo(task: Task) -> bytes:  # It runs in the reader's threads.
            download = self._downloader.fetch_if_changed(task.id, task.image_url or "", None)
            if download.etag and is_storage_url(task.image_url or ""):
                etags[task.url_hash] = download.etag
            if (data := strip_webp_orientation(download.data)) != download.data:
                download_keys[task.url_hash] = compute_content_key(download.data)
            return data

        sources = {task.url_hash: partial(fetch_photo, task) for task in tasks}
        try:
            for url_hash, outcome in self.store.add_photos(sources):
                if isinstance(outcome, PhotoError):
                    self._record_failure(url_hash, outcome)
                else:
                    self._index.photos[url_hash] = outcome, self.store.load(outcome).has_tongue
                    if url_hash in download_keys:
                        self._index.download_keys[url_hash] = download_keys[url_hash]
                    if url_hash in etags:
                        self._index.etags[url_hash] = etags[url_hash]
                    self._failures.pop(url_hash, None)
                yield
        finally:
            self._save_index()

    def clear_failures(self) -> None:
        """Make every photo that failed pending again, and every stored photo due for a check."""
        self._failures, self._checked_at = {}, {}

    def retain_tasks(self, tasks: Iterable[Task], *, remove_orphans: bool) -> None:
        """Evict the photos that none of `tasks` shows.

        Args:
            remove_orphans: Also scan for feature files that the index does not mention.
        """
        url_hashes = {task.url_hash for task in tasks}
        stale_hashes = (self._index.photos.keys() | self._failures.keys()) - url_hashes
        for url_hash in stale_hashes:
            self._index.remove_url(url_hash)
            self._failures.pop(url_hash, None)
        if stale_hashes or remove_orphans:
            self.store.retain_photos({key for key, _ in self._index.photos.values()})
            self._save_index()

    def evict_damaged(self) -> None:
        """Make the photos whose features are missing or damaged pending again."""
        for url_hash, (key, _) in list(self._index.photos.items()):
            if not self.store.has_valid_features(key):
                self._index.remove_url(url_hash)

    def _download_photo(self, task: Task) -> bytes:
        download = self._downloader.fetch_if_changed(task.id, task.image_url or "", None)
        return strip_webp_orientation(download.data)

    def _check_stored_photo(self, tasks: list[Task]) -> bool:
        """Compare the photo of `tasks` with its storage, and return whether the index changed."""
        task, index = tasks[0], self._index
        etag = index.etags.get(task.url_hash)
        download = self._downloader.fetch_if_changed(task.id, task.image_url or "", etag)
        if download is None:
            return False
        key = index.photos[task.url_hash][0]
        if compute_content_key(strip_webp_orientation(download.data)) != key:
            record_storage_change(
                self._directory, tasks, index.get_download_key(task.url_hash) or key
            )
            index.remove_url(task.url_hash)
        elif download.etag:
            index.etags[task.url_hash] = download.etag
        return True

    def _record_failure(self, url_hash: str, error: PhotoError) -> None:
        if error.retryable:
            self._client.check_token()  # Raises if Label Studio is at fault, and not the photo.
        previous = self._failures.get(url_hash)
        delay = 2 * previous.retry_delay_seconds if previous else self._first_retry_delay_seconds
        delay = min(delay, _MAX_RETRY_DELAY_SECONDS)
        retry_at = self._clock.monotonic() + delay if error.retryable else math.inf
        self._failures[url_hash] = _Failure(str(error), retry_at, delay)

    def _save_index(self) -> None:
        write_document(self._index_file, self._index, durable=False)
