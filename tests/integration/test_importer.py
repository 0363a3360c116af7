"""`Importer` against a real Label Studio."""

import pytest
from PIL import Image

from ls_backend.project import importer as importer_module
from ls_backend.project.importer import Importer
from ls_backend.project.state import ProjectDirectory
from ls_backend.studio.transport import StudioUnavailableError
from tests.support.payloads import MARKED, UNMARKED, make_choice_result
from wsmial_core.errors import WsmialError
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.photos.folder import list_photos

MARKED_LABEL, UNMARKED_LABEL = Label(LabelKind.MARKED), Label(LabelKind.UNMARKED)


@pytest.fixture
def directory(client, project_id, tmp_path):
    return ProjectDirectory.from_project(tmp_path / "home", client.get_project(project_id))


@pytest.fixture
def notices():
    return []


@pytest.fixture
def importer_factory(client, directory, schema, notices):
    """Return a function that creates an importer, as each run of `setup` does."""
    return lambda: Importer(client, directory, schema, notices.append)


@pytest.fixture
def photos(photo_factory, tmp_path):
    """Three photos with different content."""
    for seed, name in enumerate(["a.jpg", "b.jpg", "c.jpg"]):
        photo_factory(name, seed=seed)
    return list_photos(tmp_path / "photos")


def get_tasks_by_name(client, project_id):
    return {task["data"]["file"]: task for task in client.list_tasks(project_id)}


def test_add_photos__imports_each_content_once_and_not_again_after_deletion(
    studio, client, project_id, directory, importer_factory, photos, photo_factory
):
    photos["copy.jpg"] = photo_factory("copy.jpg", seed=0)
    assert importer_factory().add_photos(photos) == 3
    keys_by_name = directory.read_import_record().files
    assert keys_by_name.keys() == photos.keys()
    assert keys_by_name["copy.jpg"] == keys_by_name["a.jpg"]

    studio.api.delete(f"/api/tasks/{get_tasks_by_name(client, project_id)['b.jpg']['id']}/")
    assert importer_factory().add_photos(photos) == 0
    assert list(get_tasks_by_name(client, project_id)) == ["a.jpg", "c.jpg"]


def test_add_photos__records_an_invalid_file_until_it_is_replaced(
    directory, importer_factory, notices, photos, photo_factory
):
    photos["b.jpg"].write_text("<html>")
    assert importer_factory().add_photos(photos) == 2
    assert list(directory.read_import_record().failed) == ["b.jpg"]
    assert [notice.partition(":")[0] for notice in notices] == ["Left out b.jpg"]

    photo_factory("b.jpg", seed=1)
    assert importer_factory().add_photos(photos) == 1
    assert directory.read_import_record().failed == {}


def test_add_photos__converts_only_formats_that_browsers_cannot_display(
    client, project_id, importer_factory, tmp_path
):
    photos = {name: tmp_path / name for name in ("photo.png", "photo.tiff")}
    for path in photos.values():
        Image.new("RGB", (400, 300), "red").save(path)

    importer_factory().add_photos(photos)

    contents = {}
    for name, task in get_tasks_by_name(client, project_id).items():
        with client.stream_download(task["data"]["image"]) as response:
            contents[name] = response.read()
    assert contents["photo.png"] == photos["photo.png"].read_bytes()
    assert contents["photo.tiff"].startswith(b"\xff\xd8\xff")


def test_add_photos__resumes_after_a_failed_batch(
    client, proxy, project_id, directory, importer_factory, photos, monkeypatch
):
    monkeypatch.setattr(importer_module, "_MAX_BATCH_FILES", 2)
    proxy.intercept = lambda request: b'"c.jpg"' in request.body and (502, {}, b"")
    with pytest.raises(StudioUnavailableError):
        importer_factory().add_photos(photos)
    assert list(directory.read_import_record().files) == ["a.jpg", "b.jpg"]

    proxy.intercept = lambda _: None
    assert importer_factory().add_photos(photos) == 1
    assert [task["data"]["file"] for task in client.list_tasks(project_id)] == list(photos)


def test_add_photos__adopts_the_task_of_a_manual_upload(
    studio, client, project_id, importer_factory, photos
):
    upload = {"file": ("a.jpg", photos["a.jpg"].read_bytes())}
    studio.api.post(f"/api/projects/{project_id}/import", files=upload)
    assert importer_factory().add_photos(photos) == 2
    assert len(client.list_tasks(project_id)) == 3


def test_add_labels__keeps_existing_annotations_and_reports_skipped_labels(
    studio, client, project_id, importer_factory, notices, photos
):
    importer = importer_factory()
    importer.add_photos(photos)
    task_id = get_tasks_by_name(client, project_id)["a.jpg"]["id"]
    studio.api.post(f"/api/tasks/{task_id}/annotations/", {"result": make_choice_result(False)})

    assert importer.add_labels(dict.fromkeys(["a.jpg", "b.jpg", "missing.jpg"], MARKED_LABEL)) == 1

    actual = {
        name: [annotation["result"][0]["value"]["choices"] for annotation in task["annotations"]]
        for name, task in get_tasks_by_name(client, project_id).items()
    }
    assert actual == {"a.jpg": [[UNMARKED]], "b.jpg": [[MARKED]], "c.jpg": []}
    assert len(notices) == 2
    assert "Kept Label Studio's answer for a.jpg" in notices[0]
    assert "missing.jpg, which has no task" in notices[1]
    assert importer.add_labels({"b.jpg": MARKED_LABEL}) == 0


def test_add_labels__conflicting_duplicates_fail_before_any_write(
    client, project_id, importer_factory, photos, photo_factory
):
    importer = importer_factory()
    importer.add_photos(photos | {"copy.jpg": photo_factory("copy.jpg", seed=0)})
    labels = {"b.jpg": MARKED_LABEL, "a.jpg": MARKED_LABEL, "copy.jpg": UNMARKED_LABEL}

    with pytest.raises(WsmialError, match=r"copy\.jpg and a\.jpg are the same photo"):
        importer.add_labels(labels)

    assert client.get_project(project_id).total_annotations_number == 0
