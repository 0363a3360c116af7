"""Checks and repairs a project's connection at the start of each update cycle."""

import logging
from collections.abc import Collection, Mapping

from ls_backend.label_config.defaults import compute_text_updates
from ls_backend.project import connection
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import StatusStore
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import MODEL_VERSION, BackendRecord, Project, Webhook
from ls_backend.studio.transport import StudioError, StudioUnavailableError
from wsmial_core.errors import WsmialError
from wsmial_core.messages import join_messages, join_sentences, msg

logger = logging.getLogger(__name__)


class ConnectionMonitor:
    """Repairs what it can, and reports the rest in the project's status.

    Attributes:
        backend: Label Studio's record of this backend at the last check, if it had one.
        annotator_names: The names of Label Studio's users, by user id.
    """

    def __init__(
        self,
        client: StudioClient,
        settings: BackendSettings,
        directory: ProjectDirectory,
        status_store: StatusStore,
    ) -> None:
        self._client, self._settings = client, settings
        self._directory, self._status_store = directory, status_store
        self.backend: BackendRecord | None = None
        self.annotator_names: Mapping[int, str] = {}

    def ensure_connection(self, project: Project, *, force_check: bool, full_sync: bool) -> None:
        """Check the connection if `force_check` is set or the project's settings look wrong."""
        incorrect_settings = connection.find_incorrect_settings(project)
        was_connected = self.backend is not None and self._directory.is_connected
        is_configured = not incorrect_settings and project.model_version == MODEL_VERSION
        if was_connected and is_configured and not force_check:
            return
        # This request is slow, but a disconnected project's settings must never be changed.
        self.backend = connection.find_backend(self._client, project.id)
        self._status_store.update(connected=self.backend is not None)
        if self.backend:
            self._repair_settings(project)
            if was_connected and incorrect_settings:
                self._status_store.update(notice=_explain_revert(incorrect_settings, project))
        self._status_store.update(link_problem=self._check_and_repair_connection(project))
        if self.backend and (full_sync or not was_connected):
            self.refresh_users()

    def refresh_users(self) -> None:
        """Fetch the users' names and the invite link."""
        try:
            self.annotator_names = self._client.get_user_names()
            invite_link = self._settings.build_invite_link(self._client.get_invite_path())
            self._status_store.update(invite=invite_link)
        except StudioUnavailableError:
            raise
        except StudioError:
            pass  # The token's user may lack the permission.

    def _repair_settings(self, project: Project) -> None:
        for change in connection.apply_required_settings(self._client, project, self._directory):
            logger.info(
                msg("Project {project}: changed {change}", project=project.id, change=change)
            )
        if compute_text_updates(project):
            connection.update_project_texts(self._client, project.id, self._directory, None)

    def _check_and_repair_connection(self, project: Project) -> str | None:
        """Return the problem that remains, if any."""
        backend = self.backend
        webhooks = self._activate_webhooks(project.id, backend) if backend else []
        try:
            connection.check_backend(project, backend)
            if backend:
                connection.check_webhook(project, backend, webhooks, self._settings.authorization)
        except WsmialError as error:
            return str(error)
        return None

    def _activate_webhooks(self, project_id: int, backend: BackendRecord) -> list[Webhook]:
        # Label Studio may deactivate a webhook after failed deliveries, and never reactivates it.
        webhooks = connection.find_webhooks(self._client, project_id, backend.url)
        for webhook in webhooks:
            if not webhook.is_active:
                self._client.update_webhook(webhook.id, is_active=True)
        return [webhook.model_copy(update={"is_active": True}) for webhook in webhooks]


def _explain_revert(setting_names: Collection[str], project: Project) -> str:
    captions = (
        msg('"{name}"', name=connection.REQUIRED_SETTINGS[name][1]) for name in setting_names
    )
    explanation = msg(
        "{time} UTC: {names} was changed in Label Studio's settings. The queue depends on it, so "
        "it was changed back.",
        time=project.read_at.strftime("%Y-%m-%d %H:%M"),
        names=join_messages(msg("{one} and {other}"), captions),
    )
    alternative = msg(
        "To work without the queue and its pre-filled answers, run `wsmial disconnect --project "
        "{project}`.",
        project=project.id,
    )
    return join_sentences(explanation, alternative.with_web_text(""))
