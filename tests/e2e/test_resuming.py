"""Finding a project again: after a restored backup, among many others, or after a move."""

import json
import sys

import pytest

from tests.support.backends import run_up
from tests.support.photo_files import copy_photos


def test_backend__survives_the_restore_of_an_empty_and_an_older_database(
    studio, studio_template, backend, synthetic_dataset, trained_model, tmp_path
):
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "photos", 6)
    project = backend.run_setup(photo_directory, "--model", trained_model.directory)
    project.wait_until_idle(0, photos_read=6)
    studio.api.delete(f"/api/tasks/{project.list_tasks()[0]['id']}/")
    older_database = studio.back_up_database(tmp_path / "older.sqlite3")
    audit_seed = project.read_state()["audit_seed"]
    backend.run_setup(copy_photos(synthetic_dataset, photo_directory, 10, start=6))
    project.wait_until_idle(0, photos_read=9)

    studio.restore_database(studio_template.database)
    backend.http.post("/webhook", json={"action": "TASKS_CREATED", "project": project.id})
    backend.run_cycle(project.id)
    assert not (project.directory / "cache").exists()
    assert not list(project.directory.rglob("*.features"))

    studio.restore_database(older_database)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ls_backend.project.state.generate_audit_seed", lambda: "regenerated")
        assert backend.run_setup(photo_directory).id == project.id
        project.wait_until_idle(0, photos_read=9, prefilling=True)
    file_names = [task["data"]["file"] for task in project.list_tasks()]
    assert file_names == list(synthetic_dataset.files)[1:10]
    assert project.read_state()["audit_seed"] == audit_seed
    project.assert_one_prediction_per_task()


def test_setup__finds_its_project_beyond_the_first_page_in_either_order(
    studio, backend, synthetic_dataset, tmp_path
):
    def create_other_projects():
        for index in range(101):
            studio.api.post("/api/projects/", {"title": f"Other {index}"})

    photo_directory = copy_photos(synthetic_dataset, tmp_path / "photos", 2)
    create_other_projects()
    project = backend.run_setup(photo_directory)
    create_other_projects()
    result = backend.run_cli(
        *("setup", photo_directory, "--backend-url", backend.url, "--json"),
        WSMIAL_HOME=tmp_path / "empty-home",
    )
    assert json.loads(result.stdout)["project"] == project.id


@pytest.mark.skipif(sys.platform == "win32", reason="the test sends Ctrl-C as a POSIX signal")
@pytest.mark.usefixtures("feature_directories")
def test_up__resumes_after_the_description_is_edited_and_the_photos_are_moved(
    up_studio, synthetic_dataset, tmp_path
):
    home, api = up_studio.directory.parent, up_studio.api
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "photos", 4)
    with run_up(home, photo_directory) as (project_id, _):
        api.patch(f"/api/projects/{project_id}/", {"description": "Ward 2"})

    moved_directory = photo_directory.rename(tmp_path / "moved")
    with run_up(home, photo_directory) as (resumed_id, stderr):
        assert resumed_id == project_id
        assert f"no photos in {photo_directory}" in stderr

    copy_photos(synthetic_dataset, moved_directory, 5, start=4)
    with run_up(home, moved_directory) as (resumed_id, _):
        assert resumed_id == project_id
        (project,) = api.get("/api/projects/")["results"]
        assert project["task_number"] == 5
