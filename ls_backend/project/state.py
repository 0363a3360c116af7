"""A project's directory, and the documents in it that cannot be rebuilt from Label Studio."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ls_backend.annotations.types import DisplayedPrefill
from ls_backend.label_config.mapping import ChoiceHistory
from ls_backend.migrations import is_legacy_connection
from ls_backend.studio.records import Project
from wsmial_core.storage import (
    VersionedDocument,
    read_document,
    read_document_or_default,
    write_document,
)
lazy from ls_backend.project.import_record import ImportRecord


def generate_audit_seed() -> str:
    """Generate the seed of a new project's audit sample."""
    return secrets.token_hex(8)


class ProjectState(VersionedDocument):
    """The contents of state.json. Only the project's worker writes it."""

    format: int = 2
    studio_url: str = ""
    audit_seed: str = Field(default_factory=lambda: generate_audit_seed())
    shown: dict[int, DisplayedPrefill] = Field(default_factory=dict)
    """The prefill that each annotator saw, by annotation id."""
    readings: ChoiceHistory = Field(default_factory=ChoiceHistory)
    """The labels of past choices, for annotations made before a choice was renamed."""
    history: list[dict[str, Any]] = Field(default_factory=list)
    """The points of the learning curve."""
    outdated_since: float | None = None
    """The Unix time at which the predictions of release 0.1 were last served."""


class ConnectionRecord(VersionedDocument):
    """The contents of connection.json."""

    connected: bool


class StateStore:
    """Holds a `ProjectState`, and writes it whenever it changes."""

    def __init__(self, path: Path, studio_url: str) -> None:
        self._path = path
        stored_state = read_document_or_default(path, ProjectState)
        self.state = stored_state.model_copy(update={"studio_url": studio_url})
        write_document(path, self.state)

    def update(self, **changes: object) -> None:
        """Change fields of the state. If the write fails, the state in memory is unchanged."""
        state = self.state.model_copy(update=changes)
        if state != self.state:
            write_document(self._path, state)
            self.state = state


@dataclass(frozen=True)
class ProjectDirectory:
    """The paths under `projects/<id>-<creation time>` in the home directory."""

    path: Path

    @classmethod
    def from_project(cls, home: Path, project: Project) -> Self:
        """Return the directory of `project`, which need not exist yet."""
        (home / "projects").mkdir(mode=0o700, parents=True, exist_ok=True)
        # The creation time distinguishes projects of two Label Studios that have the same id.
        return cls(home / "projects" / f"{project.id}-{int(project.created_at.timestamp())}")

    @classmethod
    def list_all(cls, home: Path) -> list[Self]:
        """List the project directories in `home`, including those of disconnected projects."""
        return [cls(path) for path in sorted(home.glob("projects/[0-9]*-[0-9]*"))]

    @property
    def project_id(self) -> int:
        return int(self.path.name.partition("-")[0])

    @property
    def state_file(self) -> Path:
        return self.path / "state.json"

    @property
    def connection_file(self) -> Path:
        return self.path / "connection.json"

    @property
    def original_settings_file(self) -> Path:
        return self.path / "earlier-settings.json"

    @property
    def import_file(self) -> Path:
        return self.path / "imported.json"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def text_lock_file(self) -> Path:
        return self.path / "wording.lock"

    @property
    def prefills(self) -> Path:
        return self.path / "prefills"

    @property
    def revisions(self) -> Path:
        return self.path / "revisions"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def serving_file(self) -> Path:
        return self.path / "serving.json"

    @property
    def model_lock_file(self) -> Path:
        return self.path / "model.lock"

    @property
    def initial_model(self) -> Path:
        return self.path / "starting-model"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def is_connected(self) -> bool:
        """Whether the project has been connected to the backend, and not disconnected since."""
        if self.connection_file.exists():
            return read_document(self.connection_file, ConnectionRecord).connected
        return is_legacy_connection(self.path)

    def set_connected(self, connected: bool) -> None:
        """Record whether the backend should resume this project at its next start."""
        if not self.connection_file.exists() or self.is_connected != connected:
            write_document(self.connection_file, ConnectionRecord(connected=connected))

    def read_state(self) -> ProjectState:
        """Read state.json, or return the state of a new project."""
        return read_document_or_default(self.state_file, ProjectState)

    def read_import_record(self) -> ImportRecord:
        """Read imported.json, or return an empty record."""
        return read_document_or_default(self.import_file, ImportRecord)
