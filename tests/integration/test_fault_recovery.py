"""Failed requests, damaged files, and wrong counters in Label Studio."""

import errno
import logging
import stat
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import pytest

from tests.support.payloads import make_choice_result
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.servers import find_free_port, forward_request
from wsmial_core import storage
from wsmial_core.features.reader import Reader
from wsmial_core.model_files import load_model
from wsmial_core.networks import equations


def send_event(project, action):
    project.backend.http.post("/webhook", json={"action": action, "project": project.id})


def corrupt_file(path):
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")


def test_worker__recovers_from_failed_requests_without_webhooks(
    studio, proxy, proxied_backend, project_factory, synthetic_dataset, caplog
):
    def is_prediction_import(request):
        return request.path.endswith("/import/predictions")

    def lose_import_response(request):
        if is_prediction_import(request):
            forward_request(request, studio.url)
            return 500, {}, b""
        return None

    def drop_imported_predictions(request):
        response = 201, {"Content-Type": "application/json"}, b'{"created": 0}'
        return is_prediction_import(request) and response

    def start_outage_at_download(request):
        if request.path.startswith("/data/"):
            proxy.intercept = lambda _: (502, {}, b"")
            return 502, {}, b""
        return None

    caplog.set_level(logging.INFO)
    backend = proxied_backend
    project = project_factory(backend, photo_count=40, label_count=20)
    studio.api.delete(f"/api/webhooks/{project.get_webhook()['id']}/")
    proxy.requests.clear()
    cases = [
        (lambda _: (500, {}, b'{"detail": "database is locked"}'), "answered 500"),
        (lambda _: (401, {}, b'{"detail": "invalid token"}'), "refused the token"),
        (lose_import_response, "answered 500 to POST"),
        (drop_imported_predictions, "kept 0 of"),
        (start_outage_at_download, "answered 502"),
    ]
    for label_count, (intercept, expected_message) in enumerate(cases, 21):
        proxy.intercept = intercept
        project.submit(project.get_next_task(), make_choice_result(marked=False))
        photo = synthetic_dataset.files[f"drawn-{20 + label_count:04}.jpg"]
        upload = {"file": (photo.name, photo.read_bytes())}
        studio.api.post(f"{project.api_path}/import", files=upload)
        backend.advance_to_next_poll()
        status = backend.process_events(project)
        assert expected_message in status["error"]
        assert expected_message in status["last_error"]
        assert status["unreadable"] == []

        proxy.intercept = lambda _: None
        project.wait_until_idle(label_count, error=None, photos_read=20 + label_count)
        project.assert_one_prediction_per_task()

    writes = {request.path for request in proxy.requests if request.command != "GET"}
    assert not [path for path in writes if "/tasks" in path or "/annotations" in path]
    assert "refused the token" in caplog.text
    assert studio.login.token not in caplog.text + backend.http.get("/").text


def test_worker__misses_no_annotation_despite_wrong_counters_and_timestamps(
    studio, backend, project_factory
):
    # The clock stands still, so no poll or full sync can make up for a missed change.
    project = project_factory(backend, photo_count=30, label_count=10)
    tasks = project.list_tasks()
    studio.api.delete(f"/api/webhooks/{project.get_webhook()['id']}/")
    assignments = [
        "total_annotations = 0, is_labeled = 0",  # A concurrent import can leave these values.
        "updated_at = '2001-01-01 00:00:00'",
        "updated_at = datetime('now')",
        "updated_at = datetime('now', '+8 hours')",
    ]
    for label_count, assignment in enumerate(assignments, 11):
        task = tasks[label_count]
        project.submit(task, make_choice_result(marked=True))
        with studio.connect_database() as database:
            database.execute(f"UPDATE task SET {assignment} WHERE id = ?", [task["id"]])
        send_event(project, "ANNOTATION_CREATED")
        project.wait_until_idle(label_count)

    # A correction changes no count, so only its timestamp reveals it.
    marked_count = project.get_status()["labels"]["marked"]
    for correction_count, task in enumerate(tasks[11:13], 1):
        project.update_label(task, marked=False)
        send_event(project, "ANNOTATION_UPDATED")
        assert project.wait_until_idle(14)["labels"]["marked"] == marked_count - correction_count


def test_studio__first_sign_in_waits_for_a_concurrent_write(studio):
    """The first request of a session reads and then creates a policy, in one transaction."""

    def count_policies():
        query = "SELECT count(*) FROM session_policy_sessiontimeoutpolicy"
        return database.execute(query).fetchone()[0]

    invite_path = studio.api.get("/api/invite")["invite_url"]
    with (
        httpx.Client(base_url=studio.url, timeout=TIMEOUT_SECONDS) as http,
        ThreadPoolExecutor(1) as executor,
        studio.connect_database() as database,
    ):
        http.get(invite_path)
        form = {
            "email": "first@example.com",
            "password": "a-long-password-1",
            "csrfmiddlewaretoken": http.cookies["csrftoken"],
            "how_find_us": "Other",
        }
        assert http.post(invite_path, data=form).is_redirect
        assert count_policies() == 0

        database.execute("BEGIN IMMEDIATE")
        first_request = executor.submit(http.get, "/api/current-user/whoami")
        # A deferred transaction would fail at once with "database is locked".
        assert not wait([first_request], timeout=2).done
        database.execute("COMMIT")

        assert first_request.result().json()["email"] == "first@example.com"
        assert count_policies() == 1


def test_worker__recomputes_damaged_features_and_model_and_keeps_them_private(
    backend, project_factory, synthetic_dataset, monkeypatch
):
    project = project_factory(backend, photo_count=40, label_count=30)
    model_directory, keys = project.directory / "model", list(synthetic_dataset.labels)
    store, damaged_key = synthetic_dataset.store, keys[0]
    expected_probabilities = load_model(model_directory).predict_probabilities(store, keys)
    backend.stop()
    (feature_path,) = project.directory.glob(f"cache/*/{damaged_key}.features")
    (weight_path,) = model_directory.glob("refit-*")
    corrupt_file(feature_path)
    corrupt_file(weight_path)
    extracted_keys, extract_features = [], Reader.extract_features

    def record_and_extract(reader, photos):
        extracted_keys.extend(storage.compute_content_key(data) for data, _ in photos)
        return extract_features(reader, photos)

    monkeypatch.setattr(Reader, "extract_features", record_and_extract)

    backend.start()
    assert "cached features were damaged" in backend.process_events(project)["error"]
    status = project.wait_until_idle(30, prefilling=True, error=None)

    assert f"{weight_path} is missing or damaged" in status["last_error"]
    assert extracted_keys == [damaged_key]
    assert storage.read_cache_file(feature_path) == store.load(damaged_key).to_bytes()
    actual_probabilities = load_model(model_directory).predict_probabilities(store, keys)
    assert actual_probabilities == pytest.approx(expected_probabilities, abs=0.01)
    if sys.platform != "win32":
        assert stat.S_IMODE((project.directory / "state.json").stat().st_mode) == 0o600
        assert stat.S_IMODE(model_directory.stat().st_mode) == 0o700


def test_serve__rejects_a_home_directory_that_is_in_use(backend):
    result = backend.run_cli("serve", "--port", find_free_port(), check=False)
    assert "Another backend is using" in result.stderr


def test_worker__removes_the_cache_of_a_deleted_project(studio, backend, project_factory):
    project = project_factory(backend, photo_count=4)
    assert (project.directory / "cache").exists()
    studio.api.delete(f"{project.api_path}/")
    send_event(project, "PROJECT_DELETED")

    backend.run_cycle(project.id)

    assert not (project.directory / "cache").exists()
    assert "No project is connected" in backend.run_cli("status").stdout


def test_worker__last_good_model_serves_after_a_full_disk_or_divergence(backend, project_factory):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def compute_nan_loss(scores, _):
        return scores[..., 0] * float("nan")

    project = project_factory(backend, photo_count=40, label_count=30)
    backend.stop()
    backend.start()
    project.wait_until_idle(30)
    task_ids = [task["id"] for task in project.list_tasks()]
    cases = [
        ((storage, "make_private_directory", raise_disk_full), "full"),
        ((equations, "compute_image_loss", compute_nan_loss), "diverged"),
    ]
    for label_count, (fault, expected_word) in enumerate(cases, 31):
        expected_predictions = project.request_predictions(*task_ids)
        assert any(expected_predictions)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(*fault)
            project.submit(project.get_next_task(), make_choice_result(marked=True))
            assert expected_word in backend.process_events(project)["error"]
            assert project.request_predictions(*task_ids) == expected_predictions
            assert expected_word in backend.run_cli("status").stdout
        project.wait_until_idle(label_count, error=None)
