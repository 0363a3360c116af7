"""The documents that record which photo each URL shows, and which it showed before."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import Field

from ls_backend.annotations.types import Task
from ls_backend.project.state import ProjectDirectory
from wsmial_core.errors import DamagedFileError
from wsmial_core.storage import VersionedDocument, read_document_or_default, write_document


class PhotoIndex(VersionedDocument):
    """The cached outcome of reading each URL. All fields are keyed by URL hash."""

    photos: dict[str, tuple[str, bool]] = Field(default_factory=dict)
    """The key in the feature store, and whether the photo shows a tongue."""
    download_keys: dict[str, str] = Field(default_factory=dict)
    """The key of the downloaded bytes, where they were changed before they were read."""
    etags: dict[str, str] = Field(default_factory=dict)
    """The ETag of each photo in a source storage."""

    def get_download_key(self, url_hash: str) -> str | None:
        """Return the key of the bytes that the URL served, or None if it has not been read."""
        entry = self.photos.get(url_hash)
        return self.download_keys.get(url_hash, entry[0]) if entry else None

    def remove_url(self, url_hash: str) -> None:
        """Forget the outcome of reading a URL."""
        for entries in (self.photos, self.download_keys, self.etags):
            entries.pop(url_hash, None)


class EarlierContent(NamedTuple):
    """A photo that was overwritten in its storage.

    Attributes:
        key: Its content key.
        last_saved_at: The latest `updated_at` of its annotations when the change was found, or "".
    """

    key: str
    last_saved_at: str


class StorageChanges(VersionedDocument):
    """The contents of storage-changes.json, which cannot be rebuilt."""

    earlier_contents: dict[str, list[EarlierContent]] = Field(default_factory=dict)
    """What each URL showed before, oldest first, by URL hash."""


def read_photo_index(path: Path) -> PhotoIndex:
    """Read an index, or return an empty one if it is missing or damaged."""
    with suppress(DamagedFileError):
        return read_document_or_default(path, PhotoIndex)
    return PhotoIndex()


def read_latest_photo_index(directory: ProjectDirectory) -> PhotoIndex:
    """Read the index of the recipe that was used last."""
    paths = sorted(directory.cache.glob("*-[0-9].json"), key=lambda path: path.stat().st_mtime)
    return read_photo_index(paths[-1]) if paths else PhotoIndex()


def read_storage_changes(directory: ProjectDirectory) -> StorageChanges:
    """Read storage-changes.json, or return an empty document."""
    return read_document_or_default(_get_changes_file(directory), StorageChanges)


def record_storage_change(directory: ProjectDirectory, tasks: list[Task], earlier_key: str) -> None:
    """Record that the present annotations of `tasks`, which share a URL, are of `earlier_key`."""
    path = _get_changes_file(directory)
    save_times = [annotation.updated_at for task in tasks for annotation in task.annotations]
    # The worker and an export can both find one change, and the first is closer to its time.
    with FileLock(path.with_suffix(".lock"), mode=0o600):
        changes = read_storage_changes(directory)
        contents = changes.earlier_contents.setdefault(tasks[0].url_hash, [])
        if not contents or contents[-1].key != earlier_key:
            contents.append(EarlierContent(earlier_key, max(save_times, default="")))
            write_document(path, changes)


def _get_changes_file(directory: ProjectDirectory) -> Path:
    return directory.path / "storage-changes.json"
