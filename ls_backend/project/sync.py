"""Builds a project's `Snapshot`, for both the worker and the export."""

from collections.abc import Mapping

from ls_backend.annotations.types import Task
from ls_backend.clock import SYSTEM_CLOCK, Clock
from ls_backend.label_config.schema import LabelSchema, parse_schema
from ls_backend.progress import ProgressBar, hide_progress
from ls_backend.project.connection import get_choice_mapping
from ls_backend.project.displayed_prefills import fetch_new_prefills
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.options import ProjectOptions
from ls_backend.project.photo_cache import PhotoCache
from ls_backend.project.revision_store import RevisionStore
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.state import ProjectDirectory, ProjectState
from ls_backend.project.task_cache import TaskCache
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import BackendRecord, Project
from wsmial_core.messages import msg
from wsmial_core.query.audit import draw_audit_sample


class ProjectSync:
    """Fetches one project's tasks and photos.

    Args:
        should_record_revisions: Whether to save the revisions of annotations, which only the
            project's worker may do. Otherwise, only the project's cache is written.
    """

    def __init__(
        self,
        client: StudioClient,
        settings: BackendSettings,
        directory: ProjectDirectory,
        clock: Clock = SYSTEM_CLOCK,
        *,
        should_record_revisions: bool = False,
    ) -> None:
        self._client, self._settings, self._directory = client, settings, directory
        revision_store = RevisionStore(directory.revisions, is_writable=should_record_revisions)
        self._task_cache = TaskCache(client, revision_store)
        self.photo_cache = PhotoCache(client, settings, directory, clock)
        self._import_record = ImportRecord()

    def fetch_tasks(
        self,
        project: Project,
        backend: BackendRecord | None,
        state: ProjectState,
        *,
        full_sync: bool = False,
    ) -> tuple[LabelSchema, Mapping[int, Task]]:
        """Return the project's schema and its tasks by id.

        Args:
            full_sync: Fetch every task, and not only those that changed since the last call.
        """
        mapping = get_choice_mapping(backend)
        schema = parse_schema(project.label_config, mapping, state.readings, project.id)
        return schema, self._task_cache.refresh(project, schema, full_sync=full_sync)

    def build_snapshot(
        self,
        schema: LabelSchema,
        tasks: Mapping[int, Task],
        backend: BackendRecord | None,
        state: ProjectState,
    ) -> Snapshot:
        """Combine the result of `fetch_tasks` with the photos that have been read so far."""
        # An unchanged record is reused, since it caches its indices.
        if (stored_record := self._directory.read_import_record()) != self._import_record:
            self._import_record = stored_record
        import_record = self._import_record
        tasks, photos = self.photo_cache.identify_photos(tasks, import_record)
        # Imported labels are not a random sample, so their tasks stay out of the audit.
        eligible_ids = [
            task.id for task in tasks.values() if self._settings.audit and not task.has_import
        ]
        return Snapshot(
            schema=schema,
            tasks=tasks,
            photos=photos,
            audit_sample=draw_audit_sample(eligible_ids, state.audit_seed),
            displayed_prefills=state.shown,
            import_record=import_record,
            options=ProjectOptions.from_backend(backend),
        )

    def build_complete_snapshot(
        self,
        project: Project,
        backend: BackendRecord | None,
        progress_bar: ProgressBar = hide_progress,
    ) -> Snapshot:
        """Fetch the tasks, read every unread photo, and build the snapshot."""
        state = self._directory.read_state()
        schema, tasks = self.fetch_tasks(project, backend, state)
        new_prefills = fetch_new_prefills(
            tasks, state.shown, schema, client=self._client, directory=self._directory
        )
        state = state.model_copy(update={"shown": state.shown | new_prefills})
        stored_tasks = self.photo_cache.select_unchecked(tasks.values())
        checks = self.photo_cache.check_stored_photos(stored_tasks)
        list(progress_bar(checks, msg("Checking the storage for changes"), len(stored_tasks)))
        pending_tasks = self.photo_cache.select_pending(tasks.values())
        steps = self.photo_cache.read_photos(pending_tasks)
        list(progress_bar(steps, msg("Reading photos"), len(pending_tasks)))
        return self.build_snapshot(schema, tasks, backend, state)
