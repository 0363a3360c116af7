"""Importing the photos that arrive in a watched directory."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Event
from types import SimpleNamespace

import pytest

from ls_backend.project.state import ProjectDirectory
from ls_backend.project.watcher import DirectoryScanner, watch_photo_directory
from ls_backend.settings import BackendSettings
from tests.support.polling import wait_until


@pytest.fixture
def settings(studio, proxy, tmp_path):
    return BackendSettings(
        studio_url=proxy.url,
        studio_token=studio.login.token,
        home=tmp_path / "home",
        poll_seconds=0.05,
    )


@pytest.fixture
def photo_directory(tmp_path):
    (directory := tmp_path / "photos").mkdir()
    return directory


@pytest.fixture
def notices():
    return []


@pytest.fixture
def scanner(settings, project_id, photo_directory, notices):
    return DirectoryScanner(settings, project_id, photo_directory, notices.append)


def list_file_names(client, project_id):
    return [task["data"]["file"] for task in client.list_tasks(project_id)]


def test_import_stable_files__waits_until_a_file_stops_changing(
    client, project_id, scanner, notices, photo_factory
):
    photo_factory("complete.jpg", seed=0)
    growing_path = photo_factory("growing.jpg", seed=1)
    content = growing_path.read_bytes()

    for length, expected_names in [
        (5000, []),
        (10_000, ["complete.jpg"]),
        (len(content), ["complete.jpg"]),
    ]:
        growing_path.write_bytes(content[:length])
        assert scanner.import_stable_files()
        assert list_file_names(client, project_id) == expected_names

    assert not scanner.import_stable_files()
    assert list_file_names(client, project_id) == ["complete.jpg", "growing.jpg"]
    with client.stream_download(client.list_tasks(project_id)[1]["data"]["image"]) as response:
        assert response.read() == content
    assert notices == []


def test_import_stable_files__reports_an_outage_and_retries(
    client, proxy, project_id, scanner, notices, photo_factory
):
    photo_factory("a.jpg", seed=0)
    scanner.import_stable_files()
    proxy.intercept = lambda request: request.command == "POST" and (502, {}, b"")
    assert scanner.import_stable_files()
    assert "New photos were not imported: Label Studio answered 502" in notices[0]

    proxy.intercept = lambda _: None
    assert not scanner.import_stable_files()
    assert list_file_names(client, project_id) == ["a.jpg"]


def test_import_stable_files__reports_an_invalid_file_once_and_until_it_is_removed(
    client, settings, project_id, scanner, notices, photo_directory, photo_factory
):
    directory = ProjectDirectory.from_project(settings.home, client.get_project(project_id))
    photo_factory("a.jpg", seed=0)
    (photo_directory / "page.jpg").write_text("<html>")
    assert [scanner.import_stable_files() for _ in range(3)] == [True, False, False]
    assert len(notices) == 1
    assert list(directory.read_import_record().failed) == ["page.jpg"]

    (photo_directory / "page.jpg").unlink()
    scanner.import_stable_files()
    assert directory.read_import_record().failed == {}


def test_watch_photo_directory__imports_new_photos_also_after_the_directory_returns(
    client, settings, project_id, notices, photo_directory, photo_factory, tmp_path
):
    stopped, ticks = Event(), []

    def should_continue():
        ticks.append(None)
        return not stopped.is_set()

    def wait_for_ticks(tick_count):
        expected_count = len(ticks) + tick_count
        wait_until(lambda: watcher.done() or len(ticks) >= expected_count)

    def wait_for_import(*expected_names):
        wait_until(
            lambda: watcher.done() or list_file_names(client, project_id) == list(expected_names)
        )
        assert not watcher.done(), watcher.exception()

    with ThreadPoolExecutor(1) as executor:
        watcher = executor.submit(
            watch_photo_directory,
            settings,
            project_id,
            photo_directory,
            should_continue,
            notices.append,
        )
        try:
            wait_for_ticks(2)
            photo_factory("a.jpg", seed=0)
            wait_for_import("a.jpg")

            moved_directory = photo_directory.rename(tmp_path / "moved")
            wait_for_ticks(3)
            moved_directory.rename(photo_directory)
            wait_for_ticks(3)
            photo_factory("b.jpg", seed=1)
            wait_for_import("a.jpg", "b.jpg")
        finally:
            stopped.set()
    watcher.result()
    assert notices == []


def test_watch_photo_directory__scans_at_an_event_without_waiting_for_the_next_poll(
    settings, photo_directory, monkeypatch
):
    scans, seconds = [], count()
    clock = SimpleNamespace(monotonic=lambda: 0 if scans else next(seconds), sleep=time.sleep)
    monkeypatch.setattr("ls_backend.project.watcher.time", clock)
    monkeypatch.setattr(DirectoryScanner, "import_stable_files", lambda _: scans.append(None))
    ticks = count()

    def should_continue():
        # The clock stops at the first scan, so only this write can cause a second one.
        if (tick := next(ticks)) == 1:
            (photo_directory / "a.jpg").touch()
        return len(scans) < 2 and tick < 20

    watch_photo_directory(settings, 7, photo_directory, should_continue, notify=print)
    assert len(scans) == 2
