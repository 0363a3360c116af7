"""A local copy of a project's tasks, updated by fetching only those that changed."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from ls_backend.annotations.parser import parse_task
from ls_backend.annotations.types import Task
from ls_backend.label_config.schema import LabelSchema
from ls_backend.project.revision_store import RevisionStore
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import Project

# A transaction that commits late can carry an earlier timestamp than one already fetched.
_CURSOR_OVERLAP = timedelta(seconds=2)


class TaskCache:
    """Always fetches annotations, since Label Studio's counters on a task can be wrong."""

    def __init__(self, client: StudioClient, revision_store: RevisionStore) -> None:
        self._client, self._revision_store = client, revision_store
        self._tasks: dict[int, Task] = {}
        self._schema: LabelSchema | None = None
        self._latest_update: datetime | None = None
        self._cursor: datetime | None = None

    def refresh(
        self, project: Project, schema: LabelSchema, *, full_sync: bool = False
    ) -> Mapping[int, Task]:
        """Return the current tasks by id. The mapping is never modified afterward."""
        if full_sync or schema != self._schema:
            self._fetch_tasks(project, schema, changed_since=None)
        else:
            self._fetch_tasks(project, schema, changed_since=self._cursor)
            if not self._has_consistent_counts(project):
                self._fetch_tasks(project, schema, changed_since=None)
        return self._tasks

    def _fetch_tasks(
        self, project: Project, schema: LabelSchema, changed_since: datetime | None
    ) -> None:
        tasks_json = self._client.list_tasks(project.id, changed_since)
        revisions = self._revision_store.merge_tasks(tasks_json)
        fetched = {
            task_json["id"]: parse_task(task_json, schema, revisions) for task_json in tasks_json
        }
        self._tasks = self._tasks | fetched if changed_since else fetched
        latest_update = max(
            (task_json["updated_at"] for task_json in tasks_json),
            default=self._latest_update if changed_since else None,
        )
        # Either a task's timestamp or a proxy's Date header may lie in the future.
        self._cursor = latest_update and min(latest_update, project.read_at) - _CURSOR_OVERLAP
        self._schema, self._latest_update = schema, latest_update

    def _has_consistent_counts(self, project_before: Project) -> bool:
        """Detect deletions and writes with a wrong timestamp, which only the counts reveal."""
        tasks = self._tasks.values()
        annotation_count = sum(len(task.creator_ids) for task in tasks)
        counts = len(tasks), annotation_count, sum(task.skip_count for task in tasks)
        if counts == project_before.counts:
            return True
        # Annotators may have submitted during the fetch.
        project_after = self._client.get_project(project_before.id)
        ranges = zip(project_before.counts, counts, project_after.counts, strict=True)
        return all(before <= cached <= after for before, cached, after in ranges)
