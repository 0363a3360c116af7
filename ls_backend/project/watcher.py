"""Imports the photos that arrive in a directory while `wsmial up` runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from watchfiles import watch

from ls_backend.project.connection import find_backend, load_schema
from ls_backend.project.import_record import edit_import_record
from ls_backend.project.importer import Importer
from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
from wsmial_core.photos.folder import list_photos

_TICK_MILLISECONDS = 500


class _FileVersion(NamedTuple):
    name: str
    size: int
    # Windows gives a copy its final size before its content, so the size alone is not enough.
    mtime_ns: int
    # Another file of the same size and modification time can be renamed to this name.
    ctime_ns: int


class DirectoryScanner:
    """Imports each file once it is unchanged between two consecutive scans."""

    def __init__(
        self,
        settings: BackendSettings,
        project_id: int,
        photo_directory: Path,
        notify: Callable[[str], None],
    ) -> None:
        self._client = StudioClient.from_settings(settings)
        self._home, self._project_id = settings.ensure_home_directory(), project_id
        self._photo_directory, self._notify = photo_directory, notify
        self._previous_files = _list_file_versions(photo_directory)
        self._imported_files: set[_FileVersion] = set()

    def import_stable_files(self) -> bool:
        """Scan the directory, and return whether files remain that need another scan."""
        try:
            files = _list_file_versions(self._photo_directory)
            if files and files.keys() != self._imported_files:
                stable_files = files.keys() & self._previous_files.keys()
                new_files = sorted(stable_files - self._imported_files)
                existing_names = {file.name for file in files}
                self._import_files({file.name: files[file] for file in new_files}, existing_names)
                self._imported_files = (self._imported_files & files.keys()) | stable_files
        except (WsmialError, OSError) as error:
            self._notify(msg("New photos were not imported: {error}", error=error))
            return True
        self._previous_files = files
        return not files.keys() <= self._imported_files

    def _import_files(self, photos: dict[str, Path], existing_names: set[str]) -> None:
        project = self._client.get_project(self._project_id)
        directory = ProjectDirectory.from_project(self._home, project)
        if photos:
            schema = load_schema(project, find_backend(self._client, project.id), directory)
            importer = Importer(self._client, directory, schema, self._notify)
            importer.add_photos(photos, existing_names)
        else:
            with edit_import_record(directory.import_file) as record:
                record.retain_names(existing_names)


def watch_photo_directory(
    settings: BackendSettings,
    project_id: int,
    photo_directory: Path,
    should_continue: Callable[[], bool],
    notify: Callable[[str], None],
) -> None:
    """Import new photos until `should_continue`, called twice a second, returns False."""
    scanner = DirectoryScanner(settings, project_id, photo_directory, notify)
    has_pending_files, scanned_at = True, time.monotonic()
    for has_changed in _iterate_changes(photo_directory):
        if not should_continue():
            return
        # A network share sends no events for the files that another computer writes.
        is_poll_due = time.monotonic() >= scanned_at + settings.poll_seconds
        # A pending file must stay unchanged for a whole interval, so events do not shorten that.
        if is_poll_due or (has_changed and not has_pending_files):
            has_pending_files, scanned_at = scanner.import_stable_files(), time.monotonic()


def _iterate_changes(directory: Path) -> Iterator[bool]:
    """Yield at every tick whether the file system has reported a change in `directory`."""
    while True:
        # The directory may be missing for a while, or exceed the system's limit on watches.
        with suppress(OSError, RuntimeError):
            changes = watch(directory, rust_timeout=_TICK_MILLISECONDS, yield_on_timeout=True)
            yield from map(bool, changes)
        time.sleep(_TICK_MILLISECONDS / 1000)
        yield False


def _list_file_versions(directory: Path) -> dict[_FileVersion, Path]:
    files = {}
    with suppress(WsmialError):  # The directory has been emptied or moved.
        for name, path in list_photos(directory).items():
            try:
                stat = path.stat()
                files[_FileVersion(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)] = path
            except OSError:  # The import reports the cause, unless the file is gone by then.
                files[_FileVersion(name, 0, 0, 0)] = path
    return files
