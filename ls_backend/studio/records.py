"""The payloads of Label Studio's API, and the model version that identifies this backend in them.

Each model declares only the fields that the backend reads. The SDK's types are not used, because
they make every field optional.
"""

import re
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from ls_backend.migrations import is_legacy_model_version
from wsmial_core.messages import msg

Json = dict[str, Any]

MODEL_VERSION = "wsmial-model"
"""The model version of this backend's predictions.

It must differ from the backend's title. Otherwise Label Studio calls the backend each time that it
serves the next task.
"""
SCORE_NOTE = msg(
    "A prediction score under 0.5 is a place in the queue: 0.01 comes next. From 0.5 up, it is "
    "the model's confidence in the pre-filled answer."
)
ANNOTATION_FIELDS = (
    "id,result,was_cancelled,updated_at,parent_prediction,completed_by,"
    "updated_by,lead_time,import_id,ground_truth,created_at,draft_created_at"
)
"""The fields that `parse_annotation` reads, in the syntax of the API's `include` parameter."""


class Record(BaseModel):
    """A row of Label Studio's database."""

    model_config = ConfigDict(frozen=True, from_attributes=True)

    id: int


class Project(Record):
    """A project's texts, settings and counters."""

    title: str
    description: str | None
    expert_instruction: str | None
    created_at: datetime
    label_config: str
    model_version: str | None
    sampling: str | None
    show_collab_predictions: bool
    start_training_on_annotation_update: bool
    evaluate_predictions_automatically: bool
    task_number: int
    finished_task_number: int
    total_annotations_number: int
    skipped_annotations_number: int
    total_predictions_number: int
    read_at: datetime
    """The time of the response, by Label Studio's clock."""

    @property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of tasks, submitted annotations and skips, recomputed for each request."""
        return self.task_number, self.total_annotations_number, self.skipped_annotations_number


class BackendRecord(Record):
    """The registration of an ML backend with a project."""

    url: str
    title: str | None
    model_version: str | None
    state: str | None
    extra_params: Any


class Webhook(Record):
    """A project's webhook."""

    url: str
    headers: dict[str, str] | None
    is_active: bool
    send_payload: bool
    send_for_all_actions: bool


class StoredPrediction(Record):
    """A prediction as Label Studio stores it."""

    task: int
    model_version: str | None
    score: float | None
    result: Any


class SetupRequest(BaseModel):
    """The body of POST /setup."""

    project: Any = None


class TaskReference(BaseModel):
    """A task in the body of POST /predict."""

    id: int = Field(0, ge=0, lt=2**63)
    project: Any = None


class PredictRequest(SetupRequest):
    """The body of POST /predict."""

    tasks: list[TaskReference]

    @property
    def project_id(self) -> int | None:
        """The id of the project that the request names, or else that of its first task."""
        return parse_project_id(self.project or (self.tasks[0].project if self.tasks else None))

    @property
    def task_ids(self) -> list[int]:
        """The ids of the requested tasks, in order."""
        return [task.id for task in self.tasks]


class WebhookRequest(SetupRequest):
    """The body of POST /webhook."""

    action: str = ""


def parse_project_id(project: Any) -> int | None:
    """Parse a project reference: 3, "3.1798901360" or {"id": 3, ...}. Return None if invalid."""
    value = project.get("id") if isinstance(project, dict) else project
    match = re.fullmatch(r"([1-9][0-9]{0,8})(\.[0-9]+)?", str(value))
    return int(match[1]) if match else None


def is_wsmial_model_version(model_version: str | None) -> bool:
    """Return whether any release of this backend uses the name. Other predictions are read-only."""
    return model_version == MODEL_VERSION or is_legacy_model_version(model_version)
