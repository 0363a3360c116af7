"""Label Studio as IT departments run it: under a sub-path behind nginx, and with uploads in S3."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import boto3
import httpx
import pytest

from tests.support.backends import InProcessBackend
from tests.support.cli import read_exported_rows
from tests.support.photo_files import copy_photos, upload_photos
from tests.support.polling import wait_until
from tests.support.servers import find_free_port

pytestmark = pytest.mark.usefixtures("feature_directories")

NGINX_CONFIG = """
daemon off; master_process off; pid {directory}/nginx.pid; error_log stderr; events {{}}
http {{
  access_log {directory}/access.log; client_max_body_size 0;
  client_body_temp_path {directory}; proxy_temp_path {directory}; fastcgi_temp_path {directory};
  uwsgi_temp_path {directory}; scgi_temp_path {directory};
  server {{
    listen 127.0.0.1:{port};
    location /ls/ {{ proxy_pass {studio_url}/; proxy_set_header Host $http_host; }}
    location / {{ return 404; }}
  }}
}}"""
S3_CREDENTIALS = {
    "aws_access_key_id": "test",
    "aws_secret_access_key": "test",
    "region_name": "us-east-1",
}


def find_program(name):
    if not (path := shutil.which(name)):
        pytest.skip(f"{name} is not installed; docs/development.md says how to install it")
    return path


@contextmanager
def run_server(*command, url):
    """Run a program, from when it first responds at `url`."""

    def is_responding():
        try:
            return httpx.get(url)
        except httpx.TransportError:
            return None

    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_responding())
            assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
            yield
        finally:
            process.terminate()


def export_file_names(project, output_directory):
    project.backend.run_cli("export", "--project", project.id, "--out", output_directory)
    return set(read_exported_rows(output_directory))


@pytest.fixture(scope="module")
def sub_path_deployment(studio_factory, tmp_path_factory):
    """A Label Studio whose public URL is the path /ls of a port on which nginx is to listen."""
    nginx, port = find_program("nginx"), find_free_port()
    public_url, document_root = f"http://127.0.0.1:{port}/ls", tmp_path_factory.mktemp("documents")
    with studio_factory(
        HOST=public_url,
        LOCAL_FILES_SERVING_ENABLED="true",
        LOCAL_FILES_DOCUMENT_ROOT=str(document_root),
    ) as studio:
        (local_directory := document_root / "local").mkdir()
        yield SimpleNamespace(
            studio=studio, nginx=nginx, port=port, url=public_url, local_directory=local_directory
        )


@pytest.mark.parametrize("uses_nginx", [True, False], ids=["through-nginx", "direct"])
def test_backend__reads_photos_from_a_studio_under_a_sub_path(
    sub_path_deployment, studio_template, synthetic_dataset, tmp_path, uses_nginx
):
    deployment, studio = sub_path_deployment, sub_path_deployment.studio
    studio.reset(studio_template.database)
    imported_photo, local_photo, uploaded_photo, *_ = synthetic_dataset.files.values()
    shutil.copy(local_photo, deployment.local_directory / "a b.jpg")
    config = NGINX_CONFIG.format(directory=tmp_path, port=deployment.port, studio_url=studio.url)
    (config_path := tmp_path / "nginx.conf").write_text(config)
    nginx_url = f"http://127.0.0.1:{deployment.port}"
    with (
        run_server(deployment.nginx, "-e", "stderr", "-c", config_path, url=nginx_url),
        InProcessBackend(
            studio,
            tmp_path / "home",
            LABEL_STUDIO_API_KEY=studio.api.post("/api/token/", {})["token"],
            LABEL_STUDIO_URL=deployment.url if uses_nginx else studio.url,
        ) as backend,
    ):
        project = backend.run_setup(copy_photos(synthetic_dataset, tmp_path / "photos", 1))
        upload_photos(project, [uploaded_photo])
        storage = studio.api.post(
            "/api/storages/localfiles/",
            {"project": project.id, "path": str(deployment.local_directory), "use_blob_urls": True},
        )
        studio.api.post(f"/api/storages/localfiles/{storage['id']}/sync", {})
        project.wait_until_idle(photos_read=3, unreadable=[])
        expected_names = {imported_photo.name, uploaded_photo.name, "local/a b.jpg"}
        assert export_file_names(project, tmp_path / "export") == expected_names

        browser_url = httpx.URL(nginx_url).join(project.list_tasks()[0]["data"]["image"])
        response = httpx.get(browser_url, headers={"Authorization": f"Token {studio.login.token}"})
        assert response.content == imported_photo.read_bytes()
    _readiness_request, *requests = (tmp_path / "access.log").read_text().splitlines()
    assert [request for request in requests if " /ls/" not in request] == []


def test_backend__reads_uploads_and_a_source_storage_in_s3(
    studio_factory, synthetic_dataset, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3_server = find_program(os.environ.get("WSMIAL_TEST_S3_SERVER") or "moto_server")
    endpoint = f"http://127.0.0.1:{(port := find_free_port())}"
    storage_settings = {
        f"STORAGE_AWS_{name.upper().removeprefix('AWS_')}": value
        for name, value in S3_CREDENTIALS.items()
    } | {"STORAGE_AWS_ENDPOINT_URL": endpoint, "STORAGE_AWS_BUCKET_NAME": "uploads"}
    imported_photo, stored_photo, uploaded_photo, *_ = synthetic_dataset.files.values()
    with (
        run_server(s3_server, "-H", "127.0.0.1", "-p", port, url=endpoint),
        studio_factory(STORAGE_TYPE="s3", **storage_settings) as studio,
        InProcessBackend(studio, tmp_path / "home") as backend,
    ):
        s3 = boto3.client("s3", endpoint_url=endpoint, **S3_CREDENTIALS)
        for bucket in ("uploads", "tongues"):
            s3.create_bucket(Bucket=bucket)
        s3.put_object(Bucket="tongues", Key="ward/a (8).jpg", Body=stored_photo.read_bytes())
        project = backend.run_setup(copy_photos(synthetic_dataset, tmp_path / "photos", 1))
        upload_photos(project, [uploaded_photo])
        storage_fields = {
            "project": project.id,
            "bucket": "tongues",
            "s3_endpoint": endpoint,
            **dict.fromkeys(("use_blob_urls", "recursive_scan", "presign"), True),
            **S3_CREDENTIALS,
        }
        storage = studio.api.post("/api/storages/s3/", storage_fields)
        studio.api.post(f"/api/storages/s3/{storage['id']}/sync", {})
        uploaded_task = studio.api.get(f"/api/tasks/{project.list_tasks()[1]['id']}/")
        resolved_url = uploaded_task["data"]["image"]
        assert "/storage-data/uploaded/" in resolved_url
        studio.api.post(f"{project.api_path}/import", [{"image": resolved_url}])

        project.wait_until_idle(photos_read=4, unreadable=[])
        assert s3.list_objects_v2(Bucket="uploads")["KeyCount"] == 2
        expected_names = {imported_photo.name, uploaded_photo.name, "ward/a (8).jpg"}
        assert export_file_names(project, tmp_path / "export") == expected_names

        new_photo = synthetic_dataset.files["drawn-0005.jpg"]
        for photo in (stored_photo, new_photo):
            s3.put_object(Bucket="tongues", Key="ward/a (8).jpg", Body=photo.read_bytes())
            export_file_names(project, tmp_path / "export")
            row = read_exported_rows(tmp_path / "export")["ward/a (8).jpg"]
            assert row["photo_key"] == synthetic_dataset.keys[photo.name]
