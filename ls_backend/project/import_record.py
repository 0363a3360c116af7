"""The record of the files and patients that were imported into a project."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock
from pydantic import Field, model_validator

from ls_backend.annotations.types import Task
from ls_backend.i18n import StoredMessage
from wsmial_core.labels.matching import parse_upload_key
from wsmial_core.storage import (
    VersionedDocument,
    make_private_directory,
    read_document_or_default,
    write_document,
)


class FormerName(NamedTuple):
    """A name that a photo lost, and the length of `ImportRecord.tables` at that time."""

    name: str
    key: str
    table_count: int


class ImportRecord(VersionedDocument):
    """The contents of imported.json.

    A photo is identified by the content key of its original file. File names are paths relative to
    the photo directory, and only refer to photos.
    """

    format: int = 4
    source: str | None = None
    """The project's photo directory, if known."""
    files: dict[str, str] = Field(default_factory=dict)
    """The key by file name. A photo whose last file was removed keeps its name."""
    former_names: list[FormerName] = Field(default_factory=list)
    """The names that were renamed, removed or reused, oldest first."""
    adopted: set[str] = Field(default_factory=set)
    """The keys of files whose tasks another program created."""
    failed: dict[str, StoredMessage] = Field(default_factory=dict)
    """The reason that a file has no task, by file name."""
    failed_paths: dict[str, str] = Field(default_factory=dict)
    """The absolute paths of those files, which may lie in several directories."""
    photo_patients: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By key, or by URL hash if the key was unknown, the patient id of each name in a table."""
    patients: dict[str, str] = Field(default_factory=dict)
    """The patient ids of file names whose photo is not known yet."""
    patient_field: str | None = None
    """The task field that holds the patient id, or None to look for the usual field names."""
    tables: list[str] = Field(default_factory=list)
    """The fingerprints of the label files that were imported, oldest first."""
    pending_files: dict[str, str] = Field(default_factory=dict)
    """The keys by file name of the batch whose tasks are being created."""
    orphan_keys: set[str] = Field(default_factory=set)
    """The keys that an interrupted import may have uploaded without creating a task."""
    has_untracked_uploads: bool = False
    """Whether a release that recorded no `pending_files` may have left uploads without a task."""

    @model_validator(mode="after")
    def _migrate_older_formats(self) -> Self:
        if self.format < 4:
            self.has_untracked_uploads = True
            for name in [name for name in self.patients if name in self.files]:
                self.bind_patient(name, self.files[name])
        return self

    def assign_name(self, name: str, key: str) -> None:
        """Record that the file `name` holds the photo `key`."""
        if self.files.get(name) != key:
            self.release_name(name)
            self.files[name] = key
            self.bind_patient(name, key)
        self.failed.pop(name, None)
        self.failed_paths.pop(name, None)

    def add_missing_photo(self, name: str, key: str) -> None:
        """Record a photo that was imported as `name`, without taking the name from another."""
        if name in self.files:
            self.former_names.insert(0, FormerName(name, key, 0))
            self._clear_indices()
        else:
            self.assign_name(name, key)

    def release_name(self, name: str) -> None:
        """Record that `name` no longer refers to its photo, if it has one."""
        if key := self.files.pop(name, None):
            self.former_names.append(FormerName(name, key, len(self.tables)))
        self._clear_indices()

    def retain_names(self, existing_names: Collection[str]) -> None:
        """Release the names of renamed files and removed copies, and forget removed failures.

        A photo keeps its names if none of them is among `existing_names`, since its task remains.
        """
        existing_keys = {key for name, key in self.files.items() if name in existing_names}
        for name, key in list(self.files.items()):
            if key in existing_keys and name not in existing_names:
                self.release_name(name)
        for name in self.failed.keys() - existing_names:
            if not (name in self.failed_paths and Path(self.failed_paths[name]).exists()):
                del self.failed[name]
                self.failed_paths.pop(name, None)

    def bind_patient(self, name: str, photo_id: str) -> None:
        """Move the entry of `name` in `patients`, if there is one, to a key or a URL hash."""
        if patient := self.patients.pop(name, None):
            self.photo_patients.setdefault(photo_id, {})[name] = patient

    def get_patient(self, photo_id: str, names: Iterable[str]) -> str | None:
        """Return the patient of a key or a URL hash, preferring an entry for one of `names`."""
        if not (patients := self.photo_patients.get(photo_id)):
            return None
        return next(filter(None, [*map(patients.get, names), *reversed(patients.values())]))

    def get_upload_key(self, task: Task) -> str | None:
        """Return the key of the task's photo, if wsmial uploaded it."""
        key = parse_upload_key(task.image_url or "")
        # A user's own upload may also be named by 32 hexadecimal digits, such as an MD5 hash.
        return key if key and ("file" in task.fields or key in self.keys) else None

    @cached_property
    def keys(self) -> frozenset[str]:
        """The keys of all photos that were ever imported."""
        return frozenset([*self.files.values(), *(former.key for former in self.former_names)])

    @cached_property
    def names_by_key(self) -> dict[str, list[str]]:
        """The inverse of `files`."""
        return _group_names_by_key(self.files.items())

    @cached_property
    def former_names_by_key(self) -> dict[str, list[str]]:
        """Each photo's former names, oldest first."""
        return _group_names_by_key((former.name, former.key) for former in self.former_names)

    def _clear_indices(self) -> None:
        for attribute in ("keys", "names_by_key", "former_names_by_key"):
            self.__dict__.pop(attribute, None)


@contextmanager
def edit_import_record(path: Path) -> Iterator[ImportRecord]:
    """Yield the record at `path` under a lock, and write it afterward, even after an error.

    The lock excludes other processes, since `setup` may run beside `up`. Readers need none.
    """
    make_private_directory(path.parent)
    with FileLock(path.with_suffix(".lock"), mode=0o600):
        record = read_document_or_default(path, ImportRecord)
        try:
            yield record
        finally:
            write_document(path, record)


def format_path(path: Path | None) -> str:
    """Return a path as text that JSON can store, or "" for None."""
    return os.fsencode(path or "").decode(errors="replace")


def _group_names_by_key(names_and_keys: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names_by_key = defaultdict(list)
    for name, key in names_and_keys:
        names_by_key[key].append(name)
    return dict(names_by_key)
