"""The backend record, the webhook and the settings that connect a project to this backend."""

from collections.abc import Iterable
from typing import Any

import httpx
from filelock import FileLock
from pydantic import Field

from ls_backend.label_config.defaults import compute_text_updates
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.schema import LabelSchema, parse_schema
from ls_backend.project.cache_cleanup import remove_cache
from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import (
    BackendRecord,
    Json,
    Project,
    Webhook,
    is_wsmial_model_version,
)
from ls_backend.studio.transport import StudioError, StudioUnavailableError
from wsmial_core.errors import WsmialError
from wsmial_core.messages import join_lines, join_sentences, msg
from wsmial_core.storage import (
    VersionedDocument,
    make_private_directory,
    read_document_or_default,
    remove_file,
    write_document,
)

_BACKEND_TITLE = "WSMIAL"
# Each setting's required value, and its caption in Label Studio.
REQUIRED_SETTINGS: dict[str, tuple[Any, str]] = {
    "sampling": ("Uncertainty sampling", "Task Sampling"),
    "show_collab_predictions": (True, "Use predictions to prelabel tasks"),
    # These two only add blocking calls: to every Submit, and to every task listing.
    "start_training_on_annotation_update": (False, "Start model training on submission"),
    "evaluate_predictions_automatically": (False, "Retrieve predictions when loading a task"),
}
_UNREACHABLE_BACKEND_FIX = msg(
    "Check that `wsmial serve` is running, that the address is the one at which Label Studio "
    "reaches it, and that WSMIAL_PASSWORD is the same for both. Label Studio refuses local "
    "addresses unless USE_DEFAULT_BANNED_SUBNETS is set; see docs/installing.md."
)
_RESTART_FIX = msg(
    "Stop wsmial and start it again. With a Label Studio of your own, repeat its setup."
)


class OriginalSettings(VersionedDocument):
    """The contents of earlier-settings.json: a project's settings before it was connected."""

    values: dict[str, Any] = Field(default_factory=dict)


def find_backend(
    client: StudioClient, project_id: int, url: str | None = None
) -> BackendRecord | None:
    """Find Label Studio's record of this backend by its URL, title or model version."""
    for backend in client.list_backends(project_id):
        is_named = backend.title == _BACKEND_TITLE or is_wsmial_model_version(backend.model_version)
        if is_named or backend.url.rstrip("/") == url:
            return backend
    return None


def find_webhooks(client: StudioClient, project_id: int, *backend_urls: str) -> list[Webhook]:
    """List the project's webhooks that call a backend at one of `backend_urls`."""
    webhook_urls = {f"{url.rstrip('/')}/webhook" for url in backend_urls}
    return [
        webhook
        for webhook in client.list_webhooks(project_id)
        if webhook.url.replace("//webhook", "/webhook") in webhook_urls
    ]


def get_choice_mapping(backend: BackendRecord | None) -> ChoiceMapping:
    """Return the choice mapping in a backend record's extra params."""
    return ChoiceMapping.from_extra_params(backend and backend.extra_params)


def load_schema(
    project: Project,
    backend: BackendRecord | None,
    directory: ProjectDirectory,
    *,
    strict: bool = False,
) -> LabelSchema:
    """Parse the project's label config with its stored choice mapping and history.

    Raises:
        ConfigError: The config is ambiguous or, with `strict`, has a choice of unknown meaning.
    """
    history = directory.read_state().readings
    schema = parse_schema(project.label_config, get_choice_mapping(backend), history, project.id)
    if strict:
        schema.validate_choices(project.id)
    return schema


def register_backend(
    client: StudioClient,
    settings: BackendSettings,
    project_id: int,
    backend: BackendRecord | None,
    *,
    url: str,
    extra_params: str,
) -> int:
    """Create or update the backend record and its webhook, and return the record's id.

    Args:
        backend: The existing record, if any.
        url: Where Label Studio reaches the backend, without a trailing slash.
        extra_params: The JSON that Label Studio's Model page displays.
    """
    fields: Json = {"project": project_id, "url": url, "extra_params": extra_params}
    fields["auth_method"] = "BASIC_AUTH" if settings.credentials else "NONE"
    if settings.credentials:
        fields["basic_auth_user"], fields["basic_auth_pass"] = settings.credentials
    try:
        if backend:
            client.update_backend(backend.id, **fields)
            backend_id = backend.id
        else:
            backend_id = client.create_backend(title=_BACKEND_TITLE, **fields)
    except StudioUnavailableError:
        raise
    except StudioError as error:
        raise WsmialError(join_lines([str(error), _UNREACHABLE_BACKEND_FIX])) from None

    webhook_fields: Json = {
        "url": f"{url}/webhook",
        # Label Studio does not copy the backend's credentials to the webhook that it creates.
        "headers": {"Authorization": settings.authorization} if settings.authorization else {},
        **dict.fromkeys(("is_active", "send_payload", "send_for_all_actions"), True),
    }
    webhooks = find_webhooks(client, project_id, url, backend.url if backend else url)
    for duplicate in webhooks[1:]:
        client.delete_webhook(duplicate.id)
    if webhooks:
        client.update_webhook(webhooks[0].id, **webhook_fields)
    else:
        client.create_webhook(project_id, **webhook_fields)
    return backend_id


def find_incorrect_settings(project: Project) -> dict[str, Any]:
    """Return the required value of each project setting that differs from it."""
    return {
        name: required_value
        for name, (required_value, _) in REQUIRED_SETTINGS.items()
        if getattr(project, name) != required_value
    }


def record_connection(project: Project, directory: ProjectDirectory) -> None:
    """Mark the project as connected, and save its settings unless they were saved before."""
    saved = read_document_or_default(directory.original_settings_file, OriginalSettings).values
    values = project.model_dump(include={*REQUIRED_SETTINGS, "model_version"}) | saved
    if values != saved:
        write_document(directory.original_settings_file, OriginalSettings(values=values))
    directory.set_connected(True)


def apply_required_settings(
    client: StudioClient, project: Project, directory: ProjectDirectory
) -> list[str]:
    """Record the connection, correct the project's settings, and describe each change."""
    record_connection(project, directory)
    changes = find_incorrect_settings(project)
    if changes:
        client.update_project(project.id, changes)
    return [f"{name}: {getattr(project, name)} -> {value}" for name, value in changes.items()]


def update_project_texts(
    client: StudioClient, project_id: int, directory: ProjectDirectory, language: str | None
) -> Project:
    """Upgrade the texts that the backend wrote, or switch their language.

    Returns:
        The project with the changes applied.
    """
    make_private_directory(directory.path)
    # After an upgrade, the worker and `up --language` both call this.
    with FileLock(directory.text_lock_file, mode=0o600):
        project = client.get_project(project_id)
        if changes := compute_text_updates(project, language):
            client.update_project(project_id, changes)
    return project.model_copy(update=changes)


def disconnect_project(
    client: StudioClient, project: Project, directory: ProjectDirectory
) -> dict[str, Any]:
    """Delete the backend record and its webhooks, and restore the project's original settings.

    The cached crops are removed too, since no worker will notice when their tasks are deleted.

    Returns:
        The restored values by setting name.
    """
    if backend := find_backend(client, project.id):
        for webhook in find_webhooks(client, project.id, backend.url):
            client.delete_webhook(webhook.id)
        client.delete_backend(backend.id)
    values = read_document_or_default(directory.original_settings_file, OriginalSettings).values
    original_version = values.pop("model_version", None) or ""
    # A model version that the manager has selected since then stays.
    uses_backend_title = backend is not None and project.model_version == backend.title
    if uses_backend_title or is_wsmial_model_version(project.model_version):
        # Label Studio accepts only a version that has predictions, or a backend's title.
        versions = client.get_prediction_versions(project.id)
        versions |= {record.title or "" for record in client.list_backends(project.id)}
        is_valid = original_version in versions and not is_wsmial_model_version(original_version)
        values["model_version"] = original_version if is_valid else ""
    if values:
        client.update_project(project.id, values)
    if directory.is_connected:
        directory.set_connected(False)
    remove_file(directory.original_settings_file)
    remove_cache(directory)
    return values


def suggest_setup(project: Project, backend: BackendRecord | None) -> str:
    """Build the advice to run `wsmial setup` again for this project."""
    url = backend.url if backend else "URL"
    command = f"wsmial setup --project {project.id} --backend-url {url}"
    return msg("Run `{command}`.", command=command).with_web_text(_RESTART_FIX)


def check_backend(project: Project, backend: BackendRecord | None) -> None:
    """Raise `WsmialError` if the backend record is missing, or Label Studio cannot reach it."""
    if not backend:
        problem = msg("The project has no WSMIAL backend.").with_web_text(
            msg("The model was removed from this project, so nothing is pre-filled.")
        )
        raise WsmialError(join_sentences(problem, suggest_setup(project, backend)))
    if backend.state in ("DI", "ER"):  # Label Studio's codes for disconnected and error.
        problem = msg("No answer from {url}. {fix}", url=backend.url, fix=_UNREACHABLE_BACKEND_FIX)
        web_text = msg("Label Studio cannot reach the model at {url}.", url=backend.url)
        raise WsmialError(problem.with_web_text(join_sentences(web_text, _RESTART_FIX)))


def check_webhook(
    project: Project, backend: BackendRecord, webhooks: Iterable[Webhook], authorization: str | None
) -> None:
    """Raise `WsmialError` unless a webhook delivers all events with the `authorization` header."""
    for webhook in webhooks:
        is_authorized = authorization in (None, httpx.Headers(webhook.headers).get("authorization"))
        sends_all_events = webhook.send_payload and webhook.send_for_all_actions
        if is_authorized and webhook.is_active and sends_all_events:
            return
    problem = msg("It is missing, off, or lacks the backend's password.").with_web_text(
        msg("Label Studio does not report new answers, so the model learns of them late.")
    )
    raise WsmialError(join_sentences(problem, suggest_setup(project, backend)))
