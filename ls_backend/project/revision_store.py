"""The revisions of a project's annotations, of which Label Studio keeps only the last."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path

from pydantic import Field

from ls_backend.annotations.parser import parse_timestamp
from ls_backend.studio.records import Json
from wsmial_core.storage import VersionedDocument, read_document_or_default, write_document

# A Submit rewrites one small file, and the first sync of a large project needs few `fsync` calls.
_TASKS_PER_FILE = 100


class RevisionDocument(VersionedDocument):
    """The contents of one file of a `RevisionStore`."""

    revisions: dict[str, list[Json]] = Field(default_factory=dict)
    """Each annotation's JSON after every observed save, oldest first.

    The key is `<id>@<created_at>`, because Label Studio reuses ids after it is restored from a
    backup. A deleted annotation stays here, since a backup may bring it back.
    """


class RevisionStore:
    """Stores revisions in `directory`, in one file for each range of task ids.

    Args:
        is_writable: Whether new revisions are saved. Only the project's worker may set it.
    """

    def __init__(self, directory: Path, *, is_writable: bool) -> None:
        self._directory, self._is_writable = directory, is_writable

    def merge_tasks(self, tasks_json: Iterable[Json]) -> Mapping[int, list[Json]]:
        """Add the current state of the tasks' annotations, and return their revisions by id.

        Args:
            tasks_json: Tasks as Label Studio has just returned them, ordered by id.
        """
        revisions_by_id: dict[int, list[Json]] = {}
        annotated_tasks = (task_json for task_json in tasks_json if task_json.get("annotations"))
        for path, file_tasks in groupby(annotated_tasks, key=self._get_path):
            stored = read_document_or_default(path, RevisionDocument).revisions
            merged = stored.copy()
            for task_json in file_tasks:
                for current in task_json["annotations"]:
                    if not current.get("was_cancelled"):
                        key = f"{current['id']}@{current['created_at']}"
                        merged[key] = _merge_revision(stored.get(key, []), current)
                        revisions_by_id[current["id"]] = merged[key]
            if self._is_writable and merged != stored:
                write_document(path, RevisionDocument(revisions=merged))
        return revisions_by_id

    def _get_path(self, task_json: Json) -> Path:
        return self._directory / f"{task_json['id'] // _TASKS_PER_FILE * _TASKS_PER_FILE}.json"


def _merge_revision(revisions: list[Json], current: Json) -> list[Json]:
    """Return the revisions up to `current`. Later ones were undone by restoring a backup."""
    for index, revision in enumerate(revisions):
        if revision["updated_at"] == current["updated_at"]:
            # The recorded users stay. Deleting a user clears both fields, and Label Studio sets
            # `updated_by` before it validates an update.
            return [*revisions[:index], revision | {"result": current["result"]}]
    saved_at = parse_timestamp(current["updated_at"]) or 0
    return [
        *(entry for entry in revisions if (parse_timestamp(entry["updated_at"]) or 0) < saved_at),
        current,
    ]
