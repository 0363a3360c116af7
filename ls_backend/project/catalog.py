"""The names by which a label source can refer to a project's photos."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from ls_backend.annotations.types import Task
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.photo_index import PhotoIndex
from ls_backend.studio.downloads import Downloader
from wsmial_core.errors import PhotoError
from wsmial_core.labels.matching import PhotoSource, qualify_name
from wsmial_core.storage import compute_content_key


def compute_table_fingerprint(path: Path) -> str:
    """Return a value that changes whenever the label file `path` is saved."""
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}-{path.stat().st_mtime_ns}"


def download_key(downloader: Downloader, task: Task) -> str | None:
    """Return the content key of a task's photo, or None if it cannot be downloaded."""
    with suppress(PhotoError):
        return compute_content_key(downloader.fetch_photo(task.id, task.image_url or ""))
    return None


class PhotoCatalog:
    """Gives every photo at least one name that refers to no other photo.

    A file in the photo directory has the first claim to its name, and a task that another program
    created has the last. For a label file, a photo is also called "task N".

    Attributes:
        tasks: The project's tasks when the catalog was built.
        sources: The photos by name, for `PhotoMatcher`.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        record: ImportRecord,
        files: Mapping[str, Path],
        *,
        index: PhotoIndex,
        downloader: Downloader,
        table_fingerprint: str | None = None,
        include_former_names: bool = True,
    ) -> None:
        """Assign the names.

        Args:
            tasks: The project's tasks.
            record: The import record before `files` are imported.
            files: The photo directory's files by name.
            index: Supplies keys, which saves downloads.
            downloader: Downloads a photo if its key is needed and unknown.
            table_fingerprint: Identifies the label file. If it was imported before, each name
                refers to the photo that had it then.
            include_former_names: Whether a renamed photo is also found by its earlier names.
        """
        self.tasks, self._record = tasks, record
        self._index, self._downloader = index, downloader
        self._downloaded_keys: dict[str, str | None] = {}
        self._pinned_keys = _get_keys_at_import(record, table_fingerprint)
        self._photos: dict[str, Path | str | Task] = {**record.files, **files}
        self._photos |= {
            name: key
            for name, key in self._pinned_keys.items()
            if include_former_names or name in self._photos
        }
        # A row with a content key must find its photo even if the photo's file was just replaced.
        self._add_task_names(name_all_tasks=table_fingerprint is not None)
        if include_former_names:
            # A table may omit directories and suffixes, so a former name could hide a current one.
            used_stems = set(map(_get_stem, self._photos))
            self._photos |= {
                former.name: former.key
                for former in record.former_names
                if _get_stem(former.name) not in used_stems
            }
        self.sources: dict[str, PhotoSource] = {
            name: photo if isinstance(photo, Path) else partial(self._get_key, photo)
            for name, photo in self._photos.items()
        }

    def get_photo_id(self, name: str, record: ImportRecord) -> str | None:
        """Return the key or else the URL hash of a photo, or None if it was not imported.

        Args:
            name: A key of `sources`.
            record: The import record after the files were imported.
        """
        match photo := self._photos.get(name):
            case Path():
                return record.files.get(name)
            case Task():
                return self._get_known_key(photo, record) or photo.url_hash
        return photo

    def group_tasks(self, tasks: Sequence[Task], record: ImportRecord) -> dict[str, list[Task]]:
        """Group `tasks` by the values of `get_photo_id`."""
        adopted_names = {
            PurePosixPath(name).name
            for key in record.adopted
            for name in (
                *record.names_by_key.get(key, ()),
                *record.former_names_by_key.get(key, ()),
            )
        }
        tasks_by_photo: dict[str, list[Task]] = {}
        for task in tasks:
            key = self._get_known_key(task, record)
            if not key and PurePosixPath(task.file_name).name in adopted_names:
                key = self._get_key(task)
            tasks_by_photo.setdefault(key or task.url_hash, []).append(task)
        return tasks_by_photo

    def is_outdated(self, name: str, record: ImportRecord) -> bool:
        """Return whether the label file predates the photo that now has the name `name`."""
        pinned_key = self._pinned_keys.get(name)
        return pinned_key is not None and record.files.get(name, pinned_key) != pinned_key

    def _add_task_names(self, *, name_all_tasks: bool) -> None:
        foreign_tasks: dict[tuple[str, str], Task] = {}
        for task in reversed(self.tasks):
            if not (key := self._record.get_upload_key(task)):
                foreign_tasks[task.file_name, task.url_hash] = task
            elif key not in self._record.keys and task.file_name not in self._photos:
                self._photos[task.file_name] = key
            elif name_all_tasks:
                self._photos[f"task {task.id}"] = key
        name_counts = Counter(name for name, _ in foreign_tasks)
        for (name, _), task in reversed(foreign_tasks.items()):
            if name in self._photos:
                self._photos[f"task {task.id}"] = task
            else:
                self._photos[qualify_name(name, task.id) if name_counts[name] > 1 else name] = task

    def _get_known_key(self, task: Task, record: ImportRecord) -> str | None:
        return (
            record.get_upload_key(task)
            or self._index.get_download_key(task.url_hash)
            or self._downloaded_keys.get(task.url_hash)
        )

    def _get_key(self, photo: str | Task) -> str | None:
        if isinstance(photo, str):
            return photo
        if not (
            self._get_known_key(photo, self._record) or photo.url_hash in self._downloaded_keys
        ):
            self._downloaded_keys[photo.url_hash] = download_key(self._downloader, photo)
        return self._get_known_key(photo, self._record)


def _get_keys_at_import(record: ImportRecord, table_fingerprint: str | None) -> dict[str, str]:
    """Return the key by name at the first import of a label file, or nothing for a new one."""
    if table_fingerprint not in record.tables:
        return {}
    table_index = record.tables.index(table_fingerprint or "")
    return record.files | {
        former.name: former.key
        for former in reversed(record.former_names)
        if former.table_count > table_index
    }


def _get_stem(name: str) -> str:
    return PurePosixPath(name).stem.casefold()
