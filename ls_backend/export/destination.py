"""Checks that an export directory is free for a project, before the export is built."""

import csv
from collections.abc import Mapping
from pathlib import Path

from ls_backend.annotations.types import Task
from ls_backend.export.pipeline import list_export_file_names
from ls_backend.export.writer import OutputWriter
from ls_backend.project.connection import find_backend
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.sync import ProjectSync
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg


def check_export_directory(output_directory: Path, project_id: int, *, include_yolo: bool) -> None:
    """Run the checks that need no Label Studio, which may take long to start.

    Raises:
        WsmialError: The directory holds another project's export, or a foreign or edited file.
    """
    writer = OutputWriter(output_directory, "export")
    record = writer.read_record()
    is_other_id = record.project and ProjectDirectory(Path(record.project)).project_id != project_id
    if is_other_id and _has_export(writer):
        raise _build_project_error(output_directory, project_id)
    yolo_names = [name for name in record.files if include_yolo and name.startswith("yolo/")]
    writer.check_writable([*list_export_file_names(include_yolo=include_yolo), *yolo_names])


def create_export_writer(
    settings: BackendSettings, output_directory: Path, project_id: int
) -> OutputWriter:
    """Return the writer of a project's export.

    Raises:
        WsmialError: The directory holds an export of another project, which may be a project with
            the same id in another Label Studio.
    """
    client = StudioClient.from_settings(settings)
    project = client.get_project(project_id)
    directory = ProjectDirectory.from_project(settings.ensure_home_directory(), project)
    writer = OutputWriter(output_directory, "export", project=directory.path.name)
    recorded_project = writer.read_record().project
    if recorded_project == writer.project or not _has_export(writer):
        return writer
    if recorded_project is None:
        _, tasks = ProjectSync(client, settings, directory).fetch_tasks(
            project, find_backend(client, project_id), directory.read_state()
        )
        if _is_table_of_tasks(output_directory / "labels.csv", tasks):
            return writer
    raise _build_project_error(output_directory, project_id)


def _has_export(writer: OutputWriter) -> bool:
    """Return whether a recorded file exists. `rm DIR/*` leaves only the hidden record."""
    return any((writer.directory / name).exists() for name in writer.read_record().files)


def _is_table_of_tasks(table_path: Path, tasks: Mapping[int, Task]) -> bool:
    """Return whether at least half of a table's tasks are in `tasks`, by both id and file name.

    Release 0.2 did not record an export's project, and some tasks may have been deleted since.
    """
    if not table_path.is_file():
        return False
    with table_path.open(encoding="utf-8-sig", newline="") as file:
        exported_pairs = {(row["task"], row["file"]) for row in csv.DictReader(file) if row["task"]}
    matching_pairs = exported_pairs & {(str(task.id), task.file_name) for task in tasks.values()}
    return 2 * len(matching_pairs) >= len({task_id for task_id, _ in exported_pairs})


def _build_project_error(output_directory: Path, project_id: int) -> WsmialError:
    return WsmialError(
        msg(
            "{directory} holds an export that is not known to be from project {project}. Nothing "
            "was written. Move that export, or choose another folder with --out.",
            directory=output_directory,
            project=project_id,
        )
    )
