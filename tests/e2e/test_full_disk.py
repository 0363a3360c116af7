"""The Label Studio of `up` on a small file system that only its process sees."""

import shutil
import subprocess
from pathlib import Path

import pytest

from ls_backend.label_config.defaults import build_default_config
from ls_backend.studio.client import StudioClient
from ls_backend.studio.transport import StudioUnavailableError
from tests.support.polling import wait_until

NAMESPACE_COMMAND = ["unshare", "--user", "--map-root-user", "--mount"]
MOUNT_SCRIPT = 'mount -t tmpfs -o size=32m tmpfs "$1" && cp "$2" "$1/label_studio.sqlite3"'


@pytest.fixture
def small_studio(studio_factory, studio_template):
    studio = studio_factory()
    arguments = ["sh", studio.directory, studio_template.database]
    mount_command = [*NAMESPACE_COMMAND, "sh", "-c", MOUNT_SCRIPT, *arguments]
    if not shutil.which("unshare") or subprocess.run(mount_command).returncode:
        pytest.skip("this system does not let a user mount a tmpfs in a namespace")
    script = f'{MOUNT_SCRIPT} && shift 2 && exec "$@"'
    studio._command[:0] = [*NAMESPACE_COMMAND, "sh", "-c", script, *arguments]
    with studio:
        yield studio


def fill_disk(studio, *, free_bytes):
    """Create a file that leaves `free_bytes` on the file system, and return its path."""
    path = Path(f"/proc/{studio.process.pid}/root{studio.directory}/filler")
    # Closing the idle connections removes the write-ahead log, which would free more space.
    studio.api.get("/api/projects/")
    wait_until(lambda: not any(path.parent.glob("*-wal")))
    path.write_bytes(bytes(shutil.disk_usage(path.parent).free - free_bytes))
    return path


def test_local_studio__reports_a_full_disk_and_recovers(small_studio):
    client = StudioClient(small_studio.url, small_studio.login.token)
    project_id = client.create_project(title="Tongues", label_config=build_default_config())
    for free_bytes, send_request in [
        (2_000_000, lambda: client.import_tasks(project_id, [{"image": "x" * 100_000}] * 30)),
        (2_000_000, lambda: client.upload_files(project_id, {"a.jpg": bytes(3_000_000)})),
        # This is last, since a connection that fails to open keeps the log until it is collected.
        (0, lambda: client.import_tasks(project_id, [{"image": "x" * 100_000}] * 30)),
    ]:
        filler = fill_disk(small_studio, free_bytes=free_bytes)
        with pytest.raises(StudioUnavailableError, match="Label Studio's data is full"):
            send_request()
        filler.unlink()
    assert client.upload_files(project_id, {"a.jpg": bytes(3_000_000)})
