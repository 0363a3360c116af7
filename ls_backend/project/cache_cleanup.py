"""Removal of the cached tongue crops of projects that were disconnected or deleted."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import Activity, Status
from ls_backend.studio.client import StudioClient
from ls_backend.studio.transport import ProjectGoneError
from wsmial_core.errors import WsmialError
from wsmial_core.storage import write_document


def remove_cache(directory: ProjectDirectory) -> None:
    """Remove a project's crops and features. They are rebuilt if they are needed again."""
    shutil.rmtree(directory.cache, ignore_errors=True)


def remove_orphaned_cache(client: StudioClient, directory: ProjectDirectory) -> None:
    """Remove the cache of a project that Label Studio does not have, and mark it as deleted.

    Its other files stay, in case a backup is restored. A project that is connected to another
    Label Studio is left unchanged.
    """
    with suppress(WsmialError, OSError):
        if not directory.is_connected or directory.read_state().studio_url == client.url:
            remove_cache(directory)
            status = Status(project=directory.project_id, activity=Activity.PROJECT_DELETED)
            write_document(directory.status_file, status)


def sweep_orphaned_caches(client: StudioClient, home: Path, skipped_ids: Collection[int]) -> None:
    """Look up the project of each cache in `home`, and remove the caches of deleted projects.

    Args:
        skipped_ids: The projects whose workers detect a deletion themselves.
    """
    for directory in ProjectDirectory.list_all(home):
        if directory.project_id not in skipped_ids and directory.cache.exists():
            with suppress(WsmialError, OSError):
                if _is_project_deleted(client, home, directory):
                    remove_orphaned_cache(client, directory)


def _is_project_deleted(client: StudioClient, home: Path, directory: ProjectDirectory) -> bool:
    try:
        project = client.get_project(directory.project_id)
    except ProjectGoneError:
        return True
    return ProjectDirectory.from_project(home, project) != directory
