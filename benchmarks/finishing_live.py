"""Runs one project through `wsmial up` and Label Studio: `python -m benchmarks.finishing_live`.

Its results should lie within the range of those of `benchmarks.finishing`.
"""

import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import httpx

from benchmarks.data import CACHE_DIRECTORY, DATA_DIRECTORY, Labels, Metrics, record_results
from ls_backend.studio.launcher import Login
from tests.support.backends import create_token_auth, run_up
from tests.support.cli import read_exported_rows, run_cli_process
from tests.support.polling import wait_until
from tests.support.projects import LiveProject
from tests.support.studio import StudioApi
from wsmial_core.photos.folder import list_photos
from wsmial_core.photos.label_table import read_labels

LABELS_PER_ROUND = 8
TIMEOUT_SECONDS = 900
PHOTO_DIRECTORY = DATA_DIRECTORY / "tongues/images"


def connect_to_project(home_directory: Path, project_id: int) -> LiveProject:
    """Connect to a project of the Label Studio and the backend that `wsmial up` runs."""
    login = Login.load_or_create(home_directory / "login.json")
    studio = SimpleNamespace(api=StudioApi(login.url, login.token))
    http = httpx.Client(base_url=login.backend_url, auth=create_token_auth(home_directory))
    backend = SimpleNamespace(studio=studio, http=http)
    return LiveProject(backend, project_id)


def annotate_until_finished(project: LiveProject, labels_by_name: Labels) -> Metrics:
    """Annotate in queue order until the backend reports the table as finished."""
    photo_count, label_count = len(labels_by_name), 0

    def get_current_stopping_result() -> Any:
        finish = project.get_status()["finish"]
        expected_counts = photo_count, photo_count - label_count
        return finish if finish and (finish["rows"], finish["left"]) == expected_counts else None

    while True:
        finish = wait_until(get_current_stopping_result, timeout=TIMEOUT_SECONDS)
        if finish["verdict"] == "finished":
            return {"answers": label_count, "estimate": finish["wrong_rows"]}
        for _ in range(LABELS_PER_ROUND):
            project.annotate_next_task(labels_by_name)
        label_count += LABELS_PER_ROUND


def main() -> None:
    """Finish and export the project, and count the wrong rows of the exported table."""
    labels = read_labels(DATA_DIRECTORY / "tongues/labels.csv", list_photos(PHOTO_DIRECTORY))
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as home_directory:
        with run_up(Path(home_directory), PHOTO_DIRECTORY) as (project_id, _):
            project = connect_to_project(Path(home_directory), project_id)
            metrics = annotate_until_finished(project, labels)
        output_directory, start_time = Path(home_directory, "out"), time.monotonic()
        environment = {"WSMIAL_HOME": home_directory}
        run_cli_process("export", "--out", output_directory, environment=environment)
        metrics["export after up has stopped, s"] = time.monotonic() - start_time
        rows = read_exported_rows(output_directory)
        shutil.copy(output_directory / "report.html", CACHE_DIRECTORY)
    metrics["wrong_rows"] = sum(
        (rows[name]["label"] == "marked") != label for name, label in labels.items()
    )
    record_results("finishing", {"tongues-live": metrics})


if __name__ == "__main__":
    main()
