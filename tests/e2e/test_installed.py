"""`wsmial up` outside the checkout, from an installed package."""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.cli import build_environment
from tests.support.polling import wait_until
from tests.support.releases import REPOSITORY
from tests.support.servers import find_free_port
from tests.support.studio import StudioApi

SOURCE_DIRECTORIES = ["ls_backend", "wsmial_core"]
SOURCE_FILES = ["pyproject.toml", "README.md", "label_config.xml", ".gitignore"]


def build_requirement(method, source):
    """Return what pip must be given to install `source` by `method`, "git" or "wheel"."""
    if method == "wheel":
        command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
        subprocess.run(command, check=True, capture_output=True)
        return next(source.glob("dist/*.whl"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


def install_package(method, directory):
    """Install into a new environment that shares only the dependencies, and return `wsmial`."""
    source, environment = directory / "source", directory / "environment"
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(REPOSITORY / name, source / name)
    for name in SOURCE_FILES:
        shutil.copy(REPOSITORY / name, source)
    requirement = build_requirement(method, source)
    venv.create(environment)
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    Path(paths["purelib"], "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    scripts = Path(paths["scripts"])
    options = ["--no-deps", "--ignore-installed", "--no-build-isolation", "-q"]
    subprocess.run([scripts / "python", "-m", "pip", "install", *options, requirement], check=True)
    shutil.rmtree(source, ignore_errors=True)
    return scripts / "wsmial"


@contextmanager
def run_until_ctrl_c(command, **options):
    """Yield the login instructions that `up` prints, and assert that it exits cleanly."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield "".join(process.stdout.readline() for _ in range(6))
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def assert_sign_up_requires_invite(studio_url):
    with httpx.Client(base_url=studio_url) as client:
        client.get("/user/signup/")
        form = {
            "email": "uninvited@example.com",
            "password": "a-long-password-1",
            "csrfmiddlewaretoken": client.cookies["csrftoken"],
        }
        assert client.post("/user/signup/", data=form).status_code == 403


@pytest.mark.skipif(sys.platform == "win32", reason="the test sends Ctrl-C as a POSIX signal")
def test_up__runs_from_a_wheel_stops_on_ctrl_c_and_resumes_from_a_git_install(
    synthetic_dataset, tmp_path
):
    (photo_directory := tmp_path / "photos").mkdir()
    home, other_studio_directory = tmp_path / "home", tmp_path / "other-studio"
    studio_port, backend_port = find_free_port(), find_free_port()
    studio_url, backend_url = (f"http://127.0.0.1:{port}" for port in (studio_port, backend_port))
    other_studio_variables = {
        "LABEL_STUDIO_BASE_DATA_DIR": other_studio_directory,
        "DJANGO_DB": "default",
        "DATABASE_NAME": other_studio_directory,
        "POSTGRE_HOST": tmp_path,
    }
    variables = {"WSMIAL_HOME": home, "WSMIAL_POLL_SECONDS": 1, **other_studio_variables}
    process_options = {"cwd": tmp_path, "env": build_environment(variables)}
    unused_photos = iter(synthetic_dataset.files.values())

    def install_and_run(method, arguments, expected_task_count):
        program = install_package(method, tmp_path / method)
        shutil.copy(next(unused_photos), photo_directory)
        with run_until_ctrl_c([program, "up", *map(str, arguments)], **process_options) as output:
            login = json.loads((home / "login.json").read_text())
            assert f"{studio_url}/projects/1" in output
            assert login["password"] in output
            api = StudioApi(studio_url, login["token"])
            assert api.get_project(1)["task_number"] == expected_task_count
            assert api.post("/api/dm/actions?id=next_task&project=1", {})["predictions"]
            page_url = next(word for word in output.split() if word.startswith(f"{backend_url}/?"))
            assert httpx.get(backend_url).status_code == 403
            wait_until(lambda: "Next in the queue" in httpx.get(page_url).text)
            assert "下载结果" in httpx.get(page_url, headers={"Accept-Language": "zh"}).text
            for script in ("page.js", "idiomorph.min.js"):
                assert httpx.get(f"{backend_url}/{script}").is_success

            shutil.copy(next(unused_photos), photo_directory)
            for field in ("task_number", "total_predictions_number"):
                wait_until(lambda field=field: api.get_project(1)[field] == expected_task_count + 1)
            assert_sign_up_requires_invite(studio_url)
            assert not other_studio_directory.exists()
            subprocess.run([program, "doctor"], check=True, **process_options)
        for url in (studio_url, backend_url):
            with pytest.raises(httpx.ConnectError):
                httpx.get(f"{url}/health")

    first_arguments = [photo_directory, "--port", studio_port, "--backend-port", backend_port]
    install_and_run("wheel", first_arguments, expected_task_count=1)
    install_and_run("git", [], expected_task_count=3)
