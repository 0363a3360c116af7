# mypy: disable-error-code="import-not-found, import-untyped, misc"
"""The script that configures and runs Label Studio in the launcher's child process.

It must not import any module of this project.
"""

import gc
import os
import re
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from weakref import WeakSet

from django.conf import settings
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.db.backends.signals import connection_created
from django.http import JsonResponse

# The Import page puts the ids of all its uploads in one URL, whose length limit is 64 kB.
MAX_UPLOAD_FILES = 5000
MAX_UPLOAD_BYTES = 50_000_000_000
_MIN_FREE_BYTES = 1_000_000
_IDLE_CONNECTION_SECONDS = 1
# The default of 2000 allocations slows the migrations, which create thousands of model classes.
_GC_THRESHOLD = 100_000
_FULL_DISK_ERROR = re.compile(rb"No space left on device|Disk quota exceeded|or disk is full")
_DIRECTORY_READER_PATCH = """<script nonce="%s">{
  const getEntry = DataTransferItem.prototype.webkitGetAsEntry;
  const patchEntry = (entry) => {
    if (!entry?.isDirectory) return entry;
    const reader = entry.createReader();
    const readEntries = (onSuccess, onError, entries = []) => reader.readEntries(
      (batch) => batch.length
        ? readEntries(onSuccess, onError, [...entries, ...batch])
        : onSuccess(entries.map(patchEntry)),
      onError,
    );
    return Object.assign(entry, {createReader: () => ({readEntries})});
  };
  DataTransferItem.prototype.webkitGetAsEntry = function () {
    return patchEntry(getEntry.call(this));
  };
}</script></head>"""


class ClosingUploadHandler(TemporaryFileUploadHandler):
    """An upload handler that closes each file as soon as it is complete.

    Django keeps all files of a request open, and the file descriptor limit can be as low as 256.
    """

    def file_complete(self, file_size: int) -> Any:
        """Close the temporary file, unless Label Studio still has to read it."""
        upload = super().file_complete(file_size)
        # An import to local storage only moves the file, except that an SVG is first sanitized.
        is_moved = self.request.path.endswith("/import") and not settings.CLOUD_FILE_STORAGE_ENABLED
        if is_moved and ".svg" not in upload.name.lower():
            upload.file.file.close()
        return upload


class ReusableConnection(sqlite3.Connection):
    """A connection that can close its cursors, since an unfinished one holds an old snapshot."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cursors: WeakSet[sqlite3.Cursor] = WeakSet()

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        """Create a cursor that `close_cursors` will close."""
        self._cursors.add(cursor := super().cursor(*arguments, **options))
        return cursor

    def close_cursors(self) -> None:
        """Close the cursors that are still referenced."""
        for cursor in list(self._cursors):
            cursor.close()


class ConnectionPool:
    """The SQLite connections that no request is using.

    A new connection parses the schema and compiles each statement again, and closing the last one
    checkpoints the write-ahead log. Django would do both for every request.
    """

    def __init__(self) -> None:
        self._release_times: dict[ReusableConnection, float] = {}
        self._lock = Lock()

    def acquire(self) -> ReusableConnection | None:
        """Take the most recently released connection, or return None if the pool is empty."""
        with self._lock:
            return self._release_times.popitem()[0] if self._release_times else None

    def release(self, connection: ReusableConnection) -> None:
        """Return `connection` to the pool. If it is in a transaction, close it instead."""
        if connection.in_transaction:
            connection.close()
            return
        connection.close_cursors()
        with self._lock:
            self._release_times[connection] = time.monotonic()

    def close_idle_connections(self, idle_seconds: float) -> None:
        """Close the connections that were released at least `idle_seconds` ago."""
        with self._lock:
            for connection, released_at in list(self._release_times.items()):
                if time.monotonic() - released_at >= idle_seconds:
                    del self._release_times[connection]
                    connection.close()


def create_directory_drop_middleware(get_response: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Create a Django middleware that makes the Import page read a dropped directory completely.

    The page calls `readEntries` once, but Chromium returns at most 100 entries per call.
    """

    def inject_script(request: Any) -> Any:
        response = get_response(request)
        if not response.streaming and response.get("Content-Type", "").startswith("text/html"):
            script = _DIRECTORY_READER_PATCH % getattr(request, "csp_nonce", "")
            response.content = response.content.replace(b"</head>", script.encode(), 1)
        return response

    return inject_script


def create_full_disk_middleware(get_response: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Create a Django middleware that replaces the 500 caused by a full disk with a 507."""

    def report_full_disk(request: Any) -> Any:
        response = get_response(request)
        # A failed write may have released its space. Without any space, the database does not
        # even open, and the response is a generic page.
        if response.status_code == 500 and (
            _FULL_DISK_ERROR.search(response.content)
            or shutil.disk_usage(settings.BASE_DATA_DIR).free < _MIN_FREE_BYTES
        ):
            detail = "The disk that holds Label Studio's data is full. Free some space."
            return JsonResponse({"detail": detail}, status=507)
        return response

    return report_full_disk


def exit_with_parent() -> None:
    """Exit when the launcher has exited, so that the port and the database are released.

    A heartbeat write to stdout fails once the launcher is gone, even after SIGKILL. A blocking read
    would detect that too, but on Windows it blocks the import of numpy.
    """
    with suppress(OSError):
        while os.write(sys.stdout.fileno(), b"\0"):
            time.sleep(0.2)
    os._exit(1)


def configure_sqlite_locking(connection: Any, **_: Any) -> None:
    """Make each transaction wait for the write lock when it begins.

    SQLite fails a deferred transaction that reads and then writes while another one is writing,
    which the backend's requests often are.
    """
    connection.transaction_mode = "IMMEDIATE"
    connection.connection.execute("PRAGMA busy_timeout = 30000")


def pool_sqlite_connections() -> None:
    """Make Django reuse its SQLite connections while requests follow each other closely.

    Idle connections are closed, so that the database file of an idle Label Studio is complete.
    """
    from django.db.backends.sqlite3.base import DatabaseWrapper

    pool, connect = ConnectionPool(), DatabaseWrapper.get_new_connection
    options = {"factory": ReusableConnection, "cached_statements": 1000}
    DatabaseWrapper.get_new_connection = lambda database, parameters: (
        pool.acquire() or connect(database, parameters | options)
    )
    DatabaseWrapper._close = lambda database: pool.release(database.connection)

    def close_periodically() -> None:
        while True:
            time.sleep(_IDLE_CONNECTION_SECONDS)
            pool.close_idle_connections(_IDLE_CONNECTION_SECONDS)

    Thread(target=close_periodically, daemon=True).start()


def configure_large_uploads() -> None:
    """Change Django's settings so that thousands of photos can be uploaded in one request."""
    # The system's temporary directory may be small, and a crash would leave patients' photos there.
    temporary_directory = Path(settings.BASE_DATA_DIR, "arriving")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(mode=0o700, exist_ok=True)
    settings.FILE_UPLOAD_TEMP_DIR = str(temporary_directory)
    settings.FILE_UPLOAD_HANDLERS = [f"{__name__}.{ClosingUploadHandler.__name__}"]
    settings.DATA_UPLOAD_MAX_NUMBER_FILES = MAX_UPLOAD_FILES
    settings.TASKS_MAX_FILE_SIZE = MAX_UPLOAD_BYTES
    # ContextLog serves only the disabled analytics. It buffers each upload in memory, and loses an
    # upload of 250 MB.
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "ContextLog" not in name]
    settings.MIDDLEWARE.append(f"{__name__}.{create_directory_drop_middleware.__name__}")


def restore_access(user: Any, password: str) -> None:
    """Give the first user `password` and a valid legacy token, whatever has changed since."""
    from rest_framework.authtoken.models import Token

    # Setting the password ends the user's sessions, even if it is the same.
    if not user.check_password(password):
        user.set_password(password)
        user.save(update_fields=["password"])
    Token.objects.get_or_create(user=user)
    token_settings = user.active_organization.jwt
    token_settings.legacy_api_tokens_enabled = True
    token_settings.save()


def serialize_task_assignment() -> None:
    """Let one request at a time select and lock its next task.

    Label Studio relies on row locks for this, which SQLite lacks, so concurrent requests could
    select the same task. A thread lock suffices for one process, and delays no other writes.
    """
    from projects.functions import next_task

    lock = Lock()
    next_task.conditional_atomic = lambda **_: lock


def main() -> None:
    """Run Label Studio's command line with the patches above."""
    Thread(target=exit_with_parent, daemon=True).start()
    gc.set_threshold(_GC_THRESHOLD)
    from label_studio import server
    from ldclient.impl.integrations.files import file_data_source

    # The feature flags are JSON, which the YAML parser takes a second to read.
    file_data_source.have_yaml = False
    sys.path.insert(0, server.LS_PATH)  # Label Studio's settings module imports from there.
    configure_large_uploads()
    settings.MIDDLEWARE.insert(0, f"{__name__}.{create_full_disk_middleware.__name__}")
    connection_created.connect(configure_sqlite_locking)
    pool_sqlite_connections()
    # Label Studio would switch to the next port if this one is in use on localhost, even when it
    # binds to another address.
    server.check_port_in_use = lambda *_: False
    create_user = server._create_user

    # Label Studio calls this after Django has loaded, and before it accepts requests.
    def create_user_and_patch(*arguments: Any) -> None:
        restore_access(create_user(*arguments), os.environ["LABEL_STUDIO_PASSWORD"])
        serialize_task_assignment()

    server._create_user = create_user_and_patch
    server.main()


if __name__ == "__main__":
    main()
