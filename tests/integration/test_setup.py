"""Setting up, adopting and disconnecting a project."""

import json

from PIL import Image

from ls_backend.studio.records import MODEL_VERSION
from tests.support.payloads import make_choice_result
from tests.support.projects import LiveProject
from tests.support.servers import run_http_server

AMBIGUOUS_CONFIG = """<View><Image name="pic" value="$photo"/>
<Choices name="q" toName="pic"><Choice value="A"/><Choice value="B"/></Choices></View>"""


def test_setup__imports_each_photo_once_and_is_idempotent(
    backend_factory, synthetic_dataset, photo_factory, tmp_path
):
    # An audited duplicate would be served in place of its original.
    backend = backend_factory(WSMIAL_AUDIT="false")
    sources, photo_directory = list(synthetic_dataset.files.values()), tmp_path / "photos"
    for seed, name in enumerate(["a/1.jpg", "b/1.jpg", "50% #1 舌.JPG", "wrong.png"]):
        photo_factory(name, seed=seed)
    photo_factory("copy.jpg", seed=0)
    Image.open(sources[5]).save(photo_directory / "scan.tiff")
    Image.open(sources[6]).save(photo_directory / "phone.heic")
    Image.new("RGB", (400, 300), "white").save(photo_directory / "0 wall.jpg")
    (photo_directory / "truncated.jpg").write_bytes(sources[7].read_bytes()[:5000])
    for name in ("Thumbs.db", "._1.jpg", "page.jpg"):
        (photo_directory / name).write_text("<html>")

    project = backend.run_setup(photo_directory)
    status = project.wait_until_idle(photos_read=7)
    names = {task["id"]: task["data"]["file"] for task in project.list_tasks()}
    assert len(names) == 8
    assert {"a/1.jpg", "b/1.jpg", "50% #1 舌.JPG", "phone.heic"} < set(names.values())
    assert all(task["data"]["image"].endswith(".jpg") for task in project.list_tasks())
    assert [entry["file"] for entry in status["unreadable"]] == ["truncated.jpg"]
    assert [entry["file"] for entry in status["no_tongue"]] == ["0 wall.jpg"]

    upload = {"file": ("duplicate.jpg", sources[1].read_bytes())}
    project.api.post(f"{project.api_path}/import", files=upload)
    project.wait_until_idle(photos_read=8)
    ranked_names = [names.get(stored["task"], "duplicate.jpg") for stored in project.get_ranking()]
    assert ranked_names[-3:] == ["0 wall.jpg", "duplicate.jpg", "truncated.jpg"]

    project.api.delete(f"/api/tasks/{min(names)}/")
    remaining_tasks = project.list_tasks()
    assert backend.run_setup(photo_directory).id == project.id
    assert project.list_tasks() == remaining_tasks
    assert len(remaining_tasks) == 8
    assert len(project.api.get("/api/webhooks/", project=project.id)) == 1


def test_worker__reads_photos_from_every_source_and_sends_the_token_only_to_label_studio(
    studio, backend_factory, synthetic_dataset, photo_factory
):
    sources = list(synthetic_dataset.files.values())
    personal_token = studio.api.post("/api/token/", {})["token"]
    backend = backend_factory(LABEL_STUDIO_API_KEY=personal_token, WSMIAL_PASSWORD="secret")
    bodies = {"/late.jpg": b"<html>Sign in</html>", "/plain.jpg": sources[0].read_bytes()}

    def serve_photo(request):
        if request.path == "/moved":
            return 302, {"Location": "/plain.jpg"}, b""
        return 200, {}, bodies[request.path]

    def poll_project(**expected_fields):
        backend.advance_to_next_poll()
        return project.wait_until_idle(**expected_fields)

    with run_http_server(serve_photo) as photo_server:
        project = backend.run_setup()
        local_directory = photo_factory("a b.jpg", seed=1).parent
        storage = studio.api.post(
            "/api/storages/localfiles/",
            {"project": project.id, "path": str(local_directory), "use_blob_urls": True},
        )
        studio.api.post(f"/api/storages/localfiles/{storage['id']}/sync", {})
        urls = [
            f"{photo_server.url}/moved",
            f"{photo_server.url}/late.jpg",
            sources[2].as_uri(),
            "/api/current-user/token",
        ]
        studio.api.post(f"{project.api_path}/import", [{"image": url} for url in urls])
        assert len(project.wait_until_idle(photos_read=2)["unreadable"]) == 3

        bodies["/late.jpg"] = sources[3].read_bytes()
        poll_project(photos_read=3)
        task = next(task for task in project.list_tasks() if task["data"]["image"] == urls[2])
        new_data = {"image": f"{photo_server.url}/plain.jpg"}
        studio.api.patch(f"/api/tasks/{task['id']}/", {"data": new_data})
        poll_project(photos_read=4)

        unknown_task = {"id": 10**8, "data": {"image": f"{photo_server.url}/unknown"}}
        body = {"project": project.id, "tasks": [unknown_task]}
        assert backend.http.post("/predict", json=body).json() == {"results": [[]]}
        poll_project(photos_read=4)

    assert "/unknown" not in {request.path for request in photo_server.requests}
    assert not any(request.headers["authorization"] for request in photo_server.requests)
    assert project.get_webhook()["headers"]["Authorization"].startswith("Basic ")


def test_disconnect__restores_a_project_that_was_connected_manually(
    studio, backend, project_id, synthetic_dataset
):
    project, photos = LiveProject(backend, project_id), list(synthetic_dataset.files.values())[:5]
    uploads = {path.name: (path.name, path.read_bytes()) for path in photos}
    studio.api.post(f"{project.api_path}/import", files=uploads)
    studio.api.post("/api/ml/", {"project": project_id, "url": backend.url, "title": "Manual"})
    project.wait_until_idle(0)
    project.assert_one_prediction_per_task()
    fields = studio.api.get_project(project_id)
    assert (fields["sampling"], fields["model_version"]) == ("Uncertainty sampling", MODEL_VERSION)
    assert fields["title"] in backend.run_cli("status").stdout

    backend.run_cli("disconnect", "--project", project_id)
    backend.process_events(project)
    fields = studio.api.get_project(project_id)
    assert (fields["sampling"], fields["model_version"]) == ("Sequential sampling", "")
    assert studio.api.get("/api/ml/", project=project_id) == []
    assert studio.api.get("/api/webhooks/", project=project_id) == []
    assert project.get_status() is None
    assert fields["title"] not in backend.run_cli("status").stdout + backend.http.get("/").text

    foreign_version = {"model_version": "another-model"}
    prediction = {"task": project.list_tasks()[0]["id"], "result": make_choice_result(marked=True)}
    studio.api.post("/api/predictions/", prediction | foreign_version)
    studio.api.patch(f"{project.api_path}/", foreign_version)
    backend.run_cli("disconnect", "--project", project_id)
    assert studio.api.get_project(project_id)["model_version"] == "another-model"


def test_setup__ambiguous_config_fails_until_a_choice_is_mapped(studio, backend):
    fields = {"title": "Ambiguous", "label_config": AMBIGUOUS_CONFIG}
    project_id = studio.api.post("/api/projects/", fields)["id"]
    arguments = "setup", "--project", project_id, "--backend-url", backend.url

    assert "--marked" in backend.run_cli(*arguments, check=False).stderr
    assert studio.api.get_project(project_id)["sampling"] == "Sequential sampling"
    assert "sampling: Sequential" in backend.run_cli(*arguments, "--marked", "B").stderr


def test_worker__prefills_mapped_choices_and_a_box_control_that_is_added_later(
    studio, backend, project_factory
):
    project = project_factory(
        backend, "--marked", "B", photo_count=40, label_count=30, config=AMBIGUOUS_CONFIG
    )
    prefills = [prediction["result"] for prediction in project.get_ranking()]
    assert {result[0]["value"]["choices"][0] for result in prefills if result} == {"A", "B"}
    assert json.loads(project.get_backend_record()["extra_params"])["marked"] == ["B"]

    box_control = '<RectangleLabels name="r" toName="pic"><Label value="x"/></RectangleLabels>'
    config = AMBIGUOUS_CONFIG.replace("</View>", f"{box_control}</View>")
    studio.api.patch(f"{project.api_path}/", {"label_config": config})
    project.wait_until_idle(30)
    assert any(len(prediction["result"]) > 1 for prediction in project.get_ranking())
