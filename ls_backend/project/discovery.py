"""Associates a photo directory with its project by the photos in it, since paths are reused."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path

from ls_backend.label_config.defaults import build_project_texts
from ls_backend.project.import_record import ImportRecord, edit_import_record, format_path
from ls_backend.project.state import ProjectDirectory
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import Project
from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import parse_upload_key
from wsmial_core.messages import msg
from wsmial_core.photos.folder import compute_file_key, decode_file_name, list_photos
from wsmial_core.storage import compute_content_key

_COMPARISON_SAMPLE_SIZE = 20
# Of the directory's photos or the project's, whichever are fewer. Two studies may share a few.
_MIN_SHARED_FRACTION = 0.25


def find_project(
    client: StudioClient,
    home: Path,
    source: Path | None,
    files: Mapping[str, Path],
    notify: Callable[[str], None],
) -> Project | None:
    """Find the project that has the photos of a directory, or had them before they were moved.

    Args:
        source: The resolved directory, or None for the project that has no directory.
        files: The photos in `source` by name. It is empty if the directory is gone.
    """
    descriptions = client.get_project_descriptions()
    records = _read_records(client, home, descriptions)
    same_path_ids = [
        project_id for project_id, record in records.items() if record.source == format_path(source)
    ]
    same_path_ids += [
        project_id
        for project_id, description in reversed(descriptions.items())
        if _build_marker(source) in description and project_id not in same_path_ids
    ]

    @cache
    def compute_file_keys() -> set[str]:
        return set(filter(None, map(compute_file_key, files.values())))

    empty_project_id = None
    for project_id in same_path_ids:
        record = records.get(project_id, ImportRecord())
        if not files or _has_same_files(files, record):
            return client.get_project(project_id)
        if not (keys := record.keys or _fetch_upload_keys(client, project_id)):
            empty_project_id = empty_project_id or project_id
        elif len(keys & compute_file_keys()) >= _MIN_SHARED_FRACTION * min(
            len(keys), len(compute_file_keys())
        ):
            return client.get_project(project_id)
    for project_id, record in records.items():
        if (
            files
            and _has_left_source(record)
            and 2 * len(record.names_by_key.keys() & compute_file_keys()) > len(record.names_by_key)
        ):
            notify(
                msg(
                    "{source} holds the photos of project {project_id}, which is resumed.",
                    source=source,
                    project_id=project_id,
                )
            )
            return client.get_project(project_id)
    if empty_project_id:
        return client.get_project(empty_project_id)
    if same_path_ids:
        notify(
            msg(
                "{source} now holds other photos than project {project_id}, so they get a new "
                "project. To add them to the old one instead, run `wsmial setup` on the folder "
                "with --project {project_id}, and delete the new project.",
                source=source,
                project_id=same_path_ids[0],
            )
        )
    return None


def find_last_imported_project(client: StudioClient, home: Path) -> Project | None:
    """Find the project whose import record was written last."""
    candidates = [
        (directory.import_file.stat().st_mtime, directory.project_id)
        for directory in ProjectDirectory.list_all(home)
        if directory.import_file.exists()
    ]
    return client.get_project(max(candidates)[1]) if candidates else None


def create_project(
    client: StudioClient, source: Path | None, label_config: str, language: str
) -> Project:
    """Create a project that is named after the directory `source`, and that is marked as its."""
    name = decode_file_name(source.name) if source else ""
    name = "".join(char if char.isprintable() else "?" for char in name)
    texts = build_project_texts(name, _build_marker(source), label_config, language)
    return client.get_project(client.create_project(label_config=label_config, **texts))


def record_source(directory: ProjectDirectory, source: Path | None) -> None:
    """Save `source` as the project's photo directory."""
    with edit_import_record(directory.import_file) as record:
        record.source = format_path(source)


def _read_records(
    client: StudioClient, home: Path, project_ids: Collection[int]
) -> dict[int, ImportRecord]:
    """Read the import records of existing projects by id, the most recently written first."""
    directories = [
        directory
        for directory in ProjectDirectory.list_all(home)
        if directory.project_id in project_ids
        and directory.import_file.exists()
        and directory
        == ProjectDirectory.from_project(home, client.get_project(directory.project_id))
    ]
    directories.sort(key=lambda directory: directory.import_file.stat().st_mtime_ns)
    return {
        directory.project_id: directory.read_import_record() for directory in reversed(directories)
    }


def _fetch_upload_keys(client: StudioClient, project_id: int) -> frozenset[str]:
    """Return the keys of the photos that wsmial uploaded, for a project without a record."""
    task_data = (task_json["data"] for task_json in client.list_tasks(project_id))
    values = (str(value) for data in task_data for value in data.values())
    return frozenset(filter(None, map(parse_upload_key, values)))


def _has_left_source(record: ImportRecord) -> bool:
    """Return whether a project's photos are no longer in its recorded directory."""
    if record.source == "":  # The project was created without a directory.
        return False
    try:
        return record.source is None or not _has_same_files(
            list_photos(Path(record.source)), record
        )
    except WsmialError:
        return True


def _build_marker(source: Path | None) -> str:
    """Build the tag in the description by which a backend with a new home finds the project."""
    return f"[wsmial {compute_content_key(os.fsencode(source or ''))[:8]}]"


def _has_same_files(files: Mapping[str, Path], record: ImportRecord) -> bool:
    """Return whether most of a sample of the imported files have the same name and content."""
    names = sorted(record.files)
    sample = names[:: max(len(names) // _COMPARISON_SAMPLE_SIZE, 1)]
    matches = [
        compute_file_key(files[name]) == record.files[name] for name in files.keys() & sample
    ]
    return 2 * sum(matches) > len(sample)
