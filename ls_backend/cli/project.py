"""The commands that act on one project: `setup`, `disconnect` and `export`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
lazy import json

import click
lazy from filelock import FileLock, Timeout

from ls_backend.cli.console import print_notice, print_result, show_progress
from ls_backend.cli.options import (
    DIRECTORY,
    EXISTING_PATH,
    add_setup_options,
    json_option,
    output_language_option,
    project_option,
    resolve_project_id,
    resolve_studio_settings,
    should_use_local_studio,
)
from ls_backend.i18n import get_terminal_language
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
lazy from ls_backend.export.destination import check_export_directory, create_export_writer
lazy from ls_backend.export.pipeline import build_export, stage_yolo_dataset
lazy from ls_backend.export.writer import OutputWriter
lazy from ls_backend.migrations import move_legacy_export
lazy from ls_backend.project.connection import disconnect_project
lazy from ls_backend.project.setup import (
    NO_BACKEND_URL_MESSAGE,
    SetupOptions,
    configure_project,
    get_or_create_project,
    wait_until_ranked,
)
lazy from ls_backend.project.state import ProjectDirectory
lazy from ls_backend.settings import BackendSettings, load_settings
lazy from ls_backend.studio.client import StudioClient
lazy from ls_backend.studio.launcher import LocalStudio, Login
lazy from ls_backend.studio.records import Project
lazy from ls_backend.web.server import create_listener


@click.command("setup")
@click.argument("photos", type=EXISTING_PATH, required=False)
@click.option("--backend-url", help="Where Label Studio reaches the backend; needed once.")
@project_option
@add_setup_options
@json_option
def set_up_project(
    photos: Path | None,
    backend_url: str | None,
    project_id: int | None,
    setup_options: SetupOptions,
    as_json: bool,
) -> None:
    """Create or adopt a project, import photos and connect the backend.

    It is safe to repeat.
    """
    settings = load_settings()
    if should_use_local_studio(settings):
        login = Login.load_or_create(settings.login_file)
        settings, backend_url = login.apply_to_settings(settings), backend_url or login.backend_url
    if project_id:
        project = StudioClient.from_settings(settings).get_project(project_id)
    elif backend_url:
        project = get_or_create_project(settings, photos, setup_options, print_notice)
    else:
        raise WsmialError(NO_BACKEND_URL_MESSAGE)
    configure_and_await_ranking(
        settings, project, photos, backend_url, setup_options, is_adopting=bool(project_id)
    )
    url = f"{settings.browser_url}/projects/{project.id}"
    print_result(
        json.dumps({"project": project.id, "url": url}) if as_json else msg("Ready: {url}", url=url)
    )


def configure_and_await_ranking(
    settings: BackendSettings,
    project: Project,
    photos: Path | None,
    backend_url: str | None,
    setup_options: SetupOptions,
    *,
    is_adopting: bool = False,
) -> None:
    """Run `configure_project` with terminal output, and wait for the backend's first ranking."""
    configure_project(
        settings,
        project,
        photos,
        backend_url,
        setup_options,
        print_notice,
        progress_bar=show_progress,
        is_adopting=is_adopting,
    )
    if not wait_until_ranked(StudioClient.from_settings(settings), project.id):
        print_notice(
            msg("The backend has not ranked the photos yet. `wsmial status` says what it is doing.")
        )


@click.command("disconnect")
@project_option
@output_language_option
def disconnect_backend(project_id: int | None) -> None:
    """Take the backend off a project, and restore its settings."""
    settings = resolve_studio_settings(load_settings())
    client = StudioClient.from_settings(settings)
    project = client.get_project(resolve_project_id(settings, project_id))
    directory = ProjectDirectory.from_project(settings.ensure_home_directory(), project)
    for name, value in disconnect_project(client, project, directory).items():
        print_result(msg("Restored {name} to {value!r}.", name=name, value=value))
    print_result(
        msg("The backend is disconnected. Its predictions stay, since someone may have one open.")
    )


@click.command("export")
@project_option
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    default="wsmial-export",
    help="The folder to write.",
)
@click.option(
    "--yolo", "include_yolo", is_flag=True, help="Add yolo/, a set to train a detector on."
)
@output_language_option
def export_results(project_id: int | None, output_directory: Path, include_yolo: bool) -> None:
    """Write every photo's label and boxes, and the model."""
    settings = load_settings()
    project_id = resolve_project_id(settings, project_id)
    record_name = OutputWriter(output_directory, "export").record_path.name
    if backup_directory := move_legacy_export(output_directory, record_name):
        print_notice(
            msg(
                "Moved the export of an earlier release to {directory}, in case you had edited it.",
                directory=backup_directory,
            )
        )
    check_export_directory(output_directory, project_id, include_yolo=include_yolo)
    with _ensure_studio_running(settings) as settings:
        writer = create_export_writer(settings, output_directory, project_id)
        export = build_export(settings, project_id, get_terminal_language(), show_progress)
        if not export.has_model:
            print_notice(
                msg("The model does not beat guessing yet, so only people's answers are exported.")
            )
        if include_yolo:
            with stage_yolo_dataset(
                settings, export, warn=print_notice, progress_bar=show_progress
            ) as yolo_files:
                writer.write_files({**export.files, **yolo_files}, remove_stale=True)
        else:
            writer.write_files(export.files, remove_stale=True)
    print_result(
        msg(
            "Wrote {count} photos to {directory}: {annotated_count} answered by a person.",
            count=len(export.rows),
            directory=output_directory,
            annotated_count=sum(row.source == "person" for row in export.rows),
        )
    )
    if unlabeled_count := sum(row.label is None for row in export.rows):
        print_notice(msg("{count} rows have no label. Their notes say why.", count=unlabeled_count))


@contextmanager
def _ensure_studio_running(settings: BackendSettings) -> Iterator[BackendSettings]:
    """Run the local Label Studio within the context, if it is in use and `up` is not running.

    Yields:
        The settings with which to reach Label Studio.
    """
    studio_settings = resolve_studio_settings(settings)
    with ExitStack() as stack:
        if should_use_local_studio(settings):
            with suppress(Timeout):  # A running `up` holds the lock.
                stack.enter_context(FileLock(settings.lock_file, blocking=False, mode=0o600))
                with create_listener("127.0.0.1", 0) as listener:
                    address = {"host": "127.0.0.1", "port": listener.getsockname()[1]}
                login = Login.load_or_create(settings.login_file).model_copy(update=address)
                studio = LocalStudio(settings.studio_directory, login)
                stack.callback(studio.stop)
                print_notice(msg("Starting Label Studio to read the answers."))
                studio.start()
                studio_settings = login.apply_to_settings(settings)
        yield studio_settings
