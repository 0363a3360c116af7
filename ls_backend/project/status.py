"""The document behind the status page and `wsmial status`. This module must import quickly."""

import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator

from ls_backend.i18n import ENGLISH, ENGLISH_CONTEXT, StoredMessage
from ls_backend.migrations import migrate_activity
from ls_backend.project.state import ProjectDirectory
from ls_backend.studio.records import SCORE_NOTE
from wsmial_core.errors import DamagedFileError
from wsmial_core.messages import msg
from wsmial_core.storage import VersionedDocument, read_document, write_document

METRIC_NAMES = {"accuracy": msg("Accuracy"), "recall": msg("Recall"), "precision": msg("Precision")}
NO_PHOTOS_MESSAGE = msg(
    "The project has no photos. Import some with `wsmial setup PHOTOS`."
).with_web_text(msg("The project has no photos. Open it in Label Studio, and click Import."))
_PUBLIC_JSON_FORMAT = 1
_PRIVATE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("doctors", "not_imported", "link_problem", "project_problem"), True),
    "overwritten_answers": {"__all__": {"note"}},  # The notes name annotators.
}
_PROGRESS_WRITE_INTERVAL_SECONDS = 1


class Activity(StrEnum):
    """What a project's worker is doing. The values are stored in status.json."""

    STARTING = auto()
    READING_PHOTOS = auto()
    TRAINING = auto()
    UPDATING_PREDICTIONS = auto()
    IDLE = auto()
    NOT_CONNECTED = auto()
    WAITING_FOR_STUDIO = auto()
    RETRYING = auto()
    PROJECT_DELETED = auto()
    UNKNOWN = auto()

    @property
    def message(self) -> str:
        """The translatable text. In English it is also the `activity` of the public JSON."""
        return _ACTIVITY_MESSAGES[self]


_ACTIVITY_MESSAGES = {
    Activity.STARTING: msg("Starting"),
    Activity.READING_PHOTOS: msg("Reading photos"),
    Activity.TRAINING: msg("Training"),
    Activity.UPDATING_PREDICTIONS: msg("Updating predictions"),
    Activity.IDLE: msg("Waiting for answers"),
    Activity.NOT_CONNECTED: msg("Not connected: run `wsmial setup`").with_web_text(
        msg("Not connected")
    ),
    Activity.WAITING_FOR_STUDIO: msg("Waiting for Label Studio"),
    Activity.RETRYING: msg("Stopped by an error; trying again"),
    Activity.PROJECT_DELETED: msg("Label Studio no longer has this project"),
    Activity.UNKNOWN: msg("Unknown"),
}


class TaskNote(BaseModel):
    """An entry in one of the status page's task lists."""

    task: int
    file: str
    note: StoredMessage


class QueueEntry(TaskNote):
    """A task at the head of the queue."""

    boxes: list[dict[str, float]] = Field(default_factory=list)
    """The prefilled boxes, in percent of the tongue crop."""


class AnnotatorCount(BaseModel):
    """The number of annotations by one annotator, and how many of them say marked."""

    name: StoredMessage
    answers: int = 0
    marked: int = 0


class LastRound(BaseModel):
    """The size and duration of the last published round."""

    finished_at: str
    labels: int
    seconds: float
    studio_seconds: float
    """The part of `seconds` that was spent on requests to Label Studio."""
    version: str | None
    pseudo_labels: int
    deep: bool
    """Whether the model includes a fine-tuned network."""


class Status(VersionedDocument):
    """The contents of status.json."""

    format: int = 3
    project: int = 0
    title: str = ""
    """Empty until the first sync, and so are the counts."""
    url: str = ""
    activity: Activity = Activity.STARTING
    progress: tuple[int, int] | None = None
    """The completed and the total steps of the activity."""
    connected: bool = False
    """Whether Label Studio had a record of this backend at the last check."""
    tasks: int = 0
    photos_read: int = 0
    labels: dict[str, int] = Field(default_factory=lambda: {"marked": 0, "unmarked": 0})
    unusable: int = 0
    prefilling: bool = False
    last_round: LastRound | None = None
    error: StoredMessage | None = None
    """The error that currently stops the update cycle."""
    last_error: StoredMessage | None = None
    notice: StoredMessage | None = None
    """Tells the manager that the backend reverted her change to a required setting."""
    unreadable: list[TaskNote] = Field(default_factory=list)
    unreadable_answers: list[TaskNote] = Field(default_factory=list)
    overwritten_answers: list[TaskNote] = Field(default_factory=list)
    no_tongue: list[TaskNote] = Field(default_factory=list)
    finish: dict[str, Any] | None = None
    prevalence: dict[str, Any] | None = None
    second_reading: StoredMessage | None = None
    estimate: dict[str, Any] | None = None
    curve: list[dict[str, Any]] = Field(default_factory=list)
    can_stop: bool = False
    advice: StoredMessage = msg("Keep labelling: there is no model yet.")
    queue: list[QueueEntry] = Field(default_factory=list)
    prefilled: int = 0
    accepted: int = 0
    second_look: list[TaskNote] = Field(default_factory=list)
    score_note: StoredMessage = SCORE_NOTE
    doctors: list[AnnotatorCount] = Field(default_factory=list)
    not_imported: dict[str, StoredMessage] = Field(default_factory=dict)
    """The reason that a file has no task, by file name."""
    link_problem: StoredMessage | None = None
    project_problem: StoredMessage | None = None
    invite: str | None = Field(None, exclude=True)
    """Anyone with this link can sign up, so it is never serialized and only the page shows it."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_activity(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "activity" in fields:
            return fields | {"activity": migrate_activity(fields["activity"], fields.get("format"))}
        return fields

    @property
    def problems(self) -> list[str]:
        """The problems that, unlike `error`, do not stop the update cycle."""
        return list(filter(None, (self.link_problem, self.project_problem, self.notice)))

    @property
    def label_summary(self) -> str:
        """The label and photo counts as a phrase."""
        unusable = msg(", and {count} unusable", count=self.unusable) if self.unusable else ""
        return msg(
            "{marked} marked and {unmarked} unmarked{unusable}, of {count} photos ({read} read)",
            **self.labels,
            unusable=unusable,
            count=self.tasks,
            read=self.photos_read,
        )

    @property
    def task_lists(self) -> dict[str, Sequence[TaskNote]]:
        """The lists of tasks that need attention, by heading."""
        return {
            msg("Answers that cannot be read"): self.unreadable_answers,
            msg("Answers that a colleague saved over"): self.overwritten_answers,
            msg("Worth a second look"): self.second_look,
            msg("Photos that could not be read"): self.unreadable,
            msg("Photos without a tongue"): self.no_tongue,
        }

    def to_public_json(self) -> dict[str, Any]:
        """Return the JSON of `status --json` and /status, which is versioned separately."""
        fields = self.model_dump(mode="json", exclude=_PRIVATE_FIELDS, context=ENGLISH_CONTEXT)
        activity = ENGLISH.translate(self.activity.message)
        return fields | {"format": _PUBLIC_JSON_FORMAT, "activity": activity}


class StatusStore:
    """Holds a worker's status. HTTP handlers read `status`, and commands read its file."""

    def __init__(self, project_id: int, url: str) -> None:
        self._project_id, self._url = project_id, url
        self.status = Status(project=project_id, url=url)
        self.directory: ProjectDirectory | None = None
        self._saved_at = 0.0

    def open(self, directory: ProjectDirectory) -> None:
        """Continue from the counts and estimates last saved in `directory`, and save there."""
        initial_fields = {
            "project": self._project_id,
            "url": self._url,
            "activity": Activity.STARTING,
            "score_note": SCORE_NOTE,
            **dict.fromkeys(("progress", "error", "last_error", "notice")),
        }
        self.status = read_status(directory).model_copy(update=initial_fields)
        self.directory = directory

    def update(self, **changes: Any) -> None:
        """Change fields and save. A change of `progress` alone is saved at most once a second."""
        previous, self.status = self.status, self.status.model_copy(update=changes)
        field_names = changes.keys() - {"progress"}
        has_changed = any(getattr(previous, name) != changes[name] for name in field_names)
        if has_changed or time.monotonic() > self._saved_at + _PROGRESS_WRITE_INTERVAL_SECONDS:
            with suppress(OSError):
                self.save()

    def save(self) -> None:
        """Write status.json, and raise `OSError` if it cannot be replaced."""
        self._saved_at = time.monotonic()
        if self.directory is None:
            return
        try:
            write_document(self.directory.status_file, self.status, durable=False)
        except OSError:
            # On a full disk an in-place write can reuse the file's blocks, and so report the error.
            self.directory.status_file.write_text(self.status.model_dump_json(), "utf-8")
            raise


def read_status(directory: ProjectDirectory) -> Status:
    """Read a project's last saved status. A damaged file gives a status that reports it."""
    try:
        return read_document(directory.status_file, Status)
    except FileNotFoundError:
        return Status(project=directory.project_id)
    except DamagedFileError:
        error = msg(
            "{path} could not be written. Check that the disk has free space.",
            path=directory.status_file,
        )
        return Status(
            project=directory.project_id, activity=Activity.UNKNOWN, error=error, last_error=error
        )


def is_listed(directory: ProjectDirectory | None, status: Status) -> bool:
    """Return whether to show a project. Disconnected and deleted ones keep their directories."""
    is_deleted = status.activity is Activity.PROJECT_DELETED
    return not is_deleted and (directory is None or directory.is_connected)


def read_statuses(home: Path) -> list[Status]:
    """Read the statuses of the connected projects in `home`."""
    return [
        status
        for directory in ProjectDirectory.list_all(home)
        if is_listed(directory, status := read_status(directory))
    ]
