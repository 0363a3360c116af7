"""`WsmialModel`, whose shared service runs real worker threads."""

import json
import shutil

import pytest
from label_studio_ml.api import init_app

from ls_backend.label_config.defaults import build_default_config
from ls_backend.model import WsmialModel, get_shared_service
from ls_backend.worker import service
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.projects import LiveProject


@pytest.fixture
def adapter_home(backend, monkeypatch, tmp_path):
    """The home directory of the shared service, whose other settings are those of `backend`."""
    home = tmp_path / "adapter"
    for name, value in (backend.environment | {"WSMIAL_HOME": home}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(service, "_FIRST_CYCLE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    yield home
    get_shared_service().stop()
    get_shared_service.cache_clear()


def test_wsmial_model__predicts_in_the_app_of_label_studio_ml(
    backend, project_factory, adapter_home, tmp_path
):
    def post_json(path, body):
        return client.post(path, data=json.dumps(body), content_type="application/json")

    project = project_factory(backend, photo_count=40, label_count=30)
    backend.run_cli("disconnect", "--project", project.id)
    shutil.copytree(project.directory, adapter_home / "projects" / project.directory.name)
    client = init_app(WsmialModel, model_dir=str(tmp_path)).test_client()
    body = {"project": f"{project.id}.1", "schema": build_default_config()}

    assert post_json("/setup", body).status_code == 200
    tasks = [{**task, "project": project.id} for task in project.list_tasks()]
    results = json.loads(post_json("/predict", body | {"tasks": tasks}).data)["results"]

    assert len(results) == 40
    assert sum(map(bool, results)) > 25


def test_wsmial_model__construction_starts_a_worker_that_ranks_the_project(
    studio, backend, project_id, adapter_home, synthetic_dataset
):
    """label-studio-ml 2 does nothing else on /setup."""
    project, photos = LiveProject(backend, project_id), list(synthetic_dataset.files.values())[:3]
    uploads = {path.name: (path.name, path.read_bytes()) for path in photos}
    studio.api.post(f"{project.api_path}/import", files=uploads)
    # `backend` only responds to Label Studio's checks, and never runs a cycle.
    studio.api.post("/api/ml/", {"project": project_id, "url": backend.url, "title": "Manual"})
    assert get_shared_service().workers == {}

    WsmialModel(project_id=f"{project_id}.1798901360", label_config=build_default_config())

    assert list(get_shared_service().workers) == [project_id]
    worker = get_shared_service().workers[project_id]
    assert worker.ready.wait(TIMEOUT_SECONDS)
    status = worker.status_store.status
    assert (status.error, status.connected, status.photos_read) == (None, True, 3)
    project.assert_one_prediction_per_task()
    assert list(adapter_home.glob(f"projects/{project_id}-*/state.json"))
