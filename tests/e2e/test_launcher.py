"""The Label Studio of `up`: port conflicts, system proxies, a killed launcher, large uploads."""

import io
import json
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from ls_backend.label_config.defaults import build_default_config
from ls_backend.studio.entrypoint import ConnectionPool, ReusableConnection
from tests.support.browsing import open_logged_in_page
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.servers import run_http_server
from tests.support.studio import StudioServer

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs 127.0.0.2 or prlimit")
LAUNCH_SCRIPT = """
import sys, time
from pathlib import Path
from ls_backend.studio.launcher import LocalStudio, Login
studio = LocalStudio(Path(sys.argv[1]), Login.model_validate_json(sys.argv[2]))
studio.start()
print(studio.process.pid, flush=True)
time.sleep(600)
"""


def create_project(studio):
    fields = {"title": "Tongues", "label_config": build_default_config()}
    return studio.api.post("/api/projects/", fields)["id"]


@linux_only
def test_local_studio__keeps_its_port_and_bypasses_the_proxy(studio_factory, monkeypatch):
    def report_health(_):
        return 200, {"Content-Type": "application/json"}, json.dumps({"status": "UP"}).encode()

    loopback_studio = studio_factory()
    login = loopback_studio.login.model_copy(update={"host": "127.0.0.2"})
    with (
        socket.create_server(("127.0.0.1", login.port)),
        run_http_server(report_health) as proxy,
        run_http_server(report_health) as backend,
    ):
        with monkeypatch.context() as patch:
            patch.setenv("http_proxy", proxy.url)
            # The second entry is for the API client of the test.
            patch.setenv("no_proxy", "clinic.example,127.0.0.2")
            studio = StudioServer(loopback_studio.directory, login)
        with studio:
            studio.api.post("/api/ml/", {"project": create_project(studio), "url": backend.url})
    assert backend.requests
    assert proxy.requests == []
    assert "\0" not in studio.log_path.read_text("utf-8")


def test_local_studio__exits_when_its_launcher_is_killed(studio_factory):
    studio = studio_factory()
    command = [
        sys.executable,
        "-c",
        LAUNCH_SCRIPT,
        studio.directory,
        studio.login.model_dump_json(),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        try:
            child = psutil.Process(int(launcher.stdout.readline()))
        finally:
            launcher.kill()

    def has_exited():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    try:
        wait_until(has_exited, timeout=60)
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def test_local_studio__database_file_is_complete_when_idle_and_after_a_stop(
    studio_factory, tmp_path
):
    def count_projects_in_copy():
        path = (studio.directory / "label_studio.sqlite3").copy(tmp_path / "copy.sqlite3")
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT count(*) FROM project").fetchone()[0]

    with studio_factory() as studio:
        create_project(studio)
        wait_until(lambda: not any(studio.directory.glob("*-wal")))
        assert count_projects_in_copy() == 1
        create_project(studio)
    assert count_projects_in_copy() == 2


def test_connection_pool__reuses_no_transaction_or_snapshot(tmp_path):
    pool = ConnectionPool()
    reader, writer = (
        sqlite3.connect(tmp_path / "database", isolation_level=None, factory=ReusableConnection)
        for _ in range(2)
    )
    writer.executescript("PRAGMA journal_mode = WAL; CREATE TABLE ids AS VALUES (1), (2), (3)")
    unfinished_cursor = reader.cursor().execute("SELECT * FROM ids")
    unfinished_cursor.fetchone()
    pool.release(reader)
    writer.executescript("INSERT INTO ids VALUES (4); BEGIN; DELETE FROM ids")
    pool.release(writer)

    assert [pool.acquire(), pool.acquire()] == [reader, None]
    with closing(reader):
        assert reader.execute("SELECT count(*) FROM ids").fetchone() == (4,)


def test_import_page__uploads_every_photo_of_a_dropped_directory(browser, studio, tmp_path):
    # Each of the two directories exceeds the 100 entries that Chromium lists per call.
    directories = tmp_path / "photos", tmp_path / "photos/ward"
    directories[1].mkdir(parents=True)
    for index in range(230):
        Image.new("RGB", (64, 64)).save(directories[index % 2] / f"{index}.jpg")
    with open_logged_in_page(browser, studio) as page:
        page.goto(f"{studio.url}/projects/{create_project(studio)}/data/import")
        drop_zone = page.locator("#holder").bounding_box()
        drag_event = {
            "x": drop_zone["x"] + drop_zone["width"] / 2,
            "y": drop_zone["y"] + 50,
            "data": {"items": [], "files": [str(directories[0])], "dragOperationsMask": 1},
        }
        session = page.context.new_cdp_session(page)
        for event_type in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": event_type, **drag_event})
        expect(page.get_by_text("files uploaded")).to_have_text("230 files uploaded")


@contextmanager
def limit_open_files(studio, limit):
    process = psutil.Process(studio.process.pid)
    original_limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (limit, original_limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, original_limits)


@pytest.fixture
def large_photos(tmp_path):
    """1100 JPEG files of 250 kB each. They are removed afterward, since pytest keeps `tmp_path`."""
    Image.new("RGB", (64, 64), "pink").save(buffer := io.BytesIO(), "JPEG")
    paths = [tmp_path / f"舌{index}.jpg" for index in range(1100)]
    for path in paths:
        path.write_bytes(buffer.getvalue().ljust(250_000, b"\0"))
    yield paths
    for path in paths:
        path.unlink()


@linux_only
def test_import_page__uploads_1100_photos_of_275_megabytes(browser, studio, large_photos):
    project_id, timeout_milliseconds = create_project(studio), TIMEOUT_SECONDS * 1000
    with limit_open_files(studio, 256), open_logged_in_page(browser, studio) as page:
        page.set_default_timeout(timeout_milliseconds)
        page.goto(f"{studio.url}/projects/{project_id}/data/import")
        with page.expect_response(lambda response: "commit_to_project" in response.url) as upload:
            page.set_input_files("#file-input", large_photos)
        assert upload.value.ok, upload.value.text()
        expect(page.get_by_text("1100 files uploaded")).to_be_visible(timeout=timeout_milliseconds)
        with page.expect_response(lambda response: "/reimport" in response.url):
            page.get_by_role("button", name="Finish import").click()
    assert studio.api.get_project(project_id)["task_number"] == 1100
    stored_paths = list(studio.directory.glob(f"media/upload/{project_id}/*"))
    assert [path.stat().st_size for path in stored_paths] == [250_000] * 1100
    assert not list(studio.directory.glob("arriving/*"))
    for path in stored_paths:
        path.unlink()


def test_import_api__accepts_an_svg_that_is_reread_for_sanitizing(studio):
    project_id = create_project(studio)
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><circle r="5"/></svg>'
    studio.api.post(f"/api/projects/{project_id}/import", files={"a.svg": ("a.svg", svg)})
    assert studio.api.get_project(project_id)["task_number"] == 1
