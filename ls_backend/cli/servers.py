"""The commands that run servers: `serve` and `up`."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread
lazy import socket

import click

from ls_backend.cli.console import log_to_terminal, print_notice, print_result
from ls_backend.cli.options import add_setup_options, output_language_option
from ls_backend.cli.project import configure_and_await_ranking
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
lazy from ls_backend.label_config.parser import ConfigError
lazy from ls_backend.project.discovery import find_last_imported_project, find_project
lazy from ls_backend.project.setup import SetupOptions, get_or_create_project
lazy from ls_backend.project.state import ProjectDirectory
lazy from ls_backend.project.watcher import watch_photo_directory
lazy from ls_backend.settings import BackendSettings, load_settings
lazy from ls_backend.studio.client import StudioClient
lazy from ls_backend.studio.launcher import LocalStudio, Login, generate_password
lazy from ls_backend.studio.records import Project
lazy from ls_backend.web.link import record_page_url
lazy from ls_backend.web.security import is_loopback, require_credentials
lazy from ls_backend.web.server import create_listener, create_server, lock_home_directory
lazy from wsmial_core.photos.folder import list_photos
lazy from wsmial_core.photos.synthetic import write_synthetic_dataset
lazy from wsmial_core.storage import write_document

DEMO_PHOTO_COUNT = 120
_LOOPBACK = "127.0.0.1"
_PORT = click.IntRange(1, 65535)


@click.command("serve")
@click.option("--host", default=_LOOPBACK, help="Any other host requires WSMIAL_PASSWORD.")
@click.option("--port", type=_PORT, default=9090)
@output_language_option
def run_backend(host: str, port: int) -> None:
    """Run the backend alone."""
    settings = load_settings()
    require_credentials(settings, host)
    settings.get_token()  # Fails early if the token is missing.
    with (
        lock_home_directory(settings),
        create_listener(host, port) as listener,
        log_to_terminal(),
        suppress(KeyboardInterrupt),
    ):
        page_url = record_page_url(settings, host, port)
        print_notice(msg("The backend and its status page are at {url}", url=page_url))
        create_server(settings).run([listener])


@click.command("up")
# The path need not exist, because a project is resumed even if its directory is missing.
@click.argument("photos", type=click.Path(path_type=Path), required=False)
@click.option("--host", default=_LOOPBACK, help="This machine's address, to let others in.")
@click.option("--port", type=_PORT, help="Label Studio's port. [default: 8080]")
@click.option("--backend-port", type=_PORT, help="The backend's port. [default: 9090]")
@click.option("--reset-password", is_flag=True, help="Replace the password that `up` prints.")
@add_setup_options
def run_servers(
    photos: Path | None,
    host: str,
    port: int | None,
    backend_port: int | None,
    reset_password: bool,
    setup_options: SetupOptions,
) -> None:
    """Start Label Studio and the backend, and set up a project.

    Run it again to resume. With no PHOTOS the first time, it shows synthetic tongues.
    """
    settings = load_settings()
    with _stop_on_signal(), lock_home_directory(settings), log_to_terminal(), ExitStack() as stack:
        login = Login.load_or_create(settings.login_file)
        login.photos = login.photos or _find_last_photo_directory(settings)
        source = photos.resolve() if photos else login.photos or _create_demo_photos(settings)
        is_previous_source = source == login.photos
        try:
            list_photos(source)
            login.photos, source_error = source, None
        except WsmialError as error:
            if not login.photos:
                raise
            source_error = error

        listener = stack.enter_context(
            _listen_on_available_port(_LOOPBACK, backend_port, login.backend_port)
        )
        login.host = host
        login.port = select_studio_port(host, port, login.port)
        login.backend_port = listener.getsockname()[1]
        if reset_password:
            login.password = generate_password()
        write_document(settings.login_file, login)
        page_url = record_page_url(settings, _LOOPBACK, login.backend_port)

        studio = LocalStudio(settings.studio_directory, login)
        stack.callback(studio.stop)
        print_notice(msg("Starting Label Studio. The first start takes a minute or two."))
        studio.start()
        write_document(settings.login_file, login)  # `start` has updated the token.
        settings = login.apply_to_settings(settings)
        stack.enter_context(_serve_in_background(settings, listener))

        if source_error:
            project = _find_project_without_photos(
                settings, source, source_error, is_previous_source=is_previous_source
            )
        else:
            project = get_or_create_project(settings, source, setup_options, print_notice)
        try:
            configure_and_await_ranking(
                settings,
                project,
                None if source_error else source,
                login.backend_url,
                setup_options,
            )
        except ConfigError as error:
            # Keep running, because the label config can be corrected only in Label Studio.
            print_notice(
                msg("\nThe project is not set up, until this is put right:\n{error}", error=error)
            )
        _print_login_instructions(settings, login, project.id, page_url)
        watch_photo_directory(
            settings,
            project.id,
            source,
            should_continue=lambda: studio.process is not None and studio.process.poll() is None,
            notify=print_notice,
        )
        raise WsmialError(msg("Label Studio stopped. {cause}", cause=studio.explain_exit()))
    print_notice(msg("Stopped. Run the same command to resume."))


def select_studio_port(host: str, requested_port: int | None, preferred_port: int) -> int:
    """Return a port on which Label Studio can listen.

    Args:
        host: The value of `--host`.
        requested_port: The value of `--port`. If it is given, no other port is tried.
        preferred_port: The port to try first otherwise.

    Raises:
        WsmialError: If `host` is empty or an IPv6 address, or `requested_port` is in use.
    """
    if ":" in host or not host:
        raise WsmialError(
            msg(
                "--host takes an IPv4 address or a name, not {host!r}. 0.0.0.0 lets everyone in.",
                host=host,
            )
        )
    # The backend reaches a server on 0.0.0.0 through the loopback address. Windows and macOS allow
    # binding 0.0.0.0 while another process has the same port on loopback, so check both.
    connect_host = _LOOPBACK if host == "0.0.0.0" else host
    with _listen_on_available_port(connect_host, requested_port, preferred_port) as listener:
        port = listener.getsockname()[1]
    with _listen_on_available_port(host, requested_port, port) as listener:
        return int(listener.getsockname()[1])


def _listen_on_available_port(
    host: str, requested_port: int | None, preferred_port: int
) -> socket.socket:
    """Listen on `requested_port` if it is given, or else on `preferred_port` or any free port."""
    try:
        return create_listener(host, requested_port or preferred_port)
    except WsmialError:
        if requested_port:
            raise
        return create_listener(host, 0)


@contextmanager
def _stop_on_signal() -> Iterator[None]:
    """Exit the context without an error on SIGINT or SIGTERM."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # SIGINT is set too, because a background process may inherit it as ignored.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(signal_number, signal.default_int_handler)
            stack.callback(signal.signal, signal_number, previous_handler)
        yield


@contextmanager
def _serve_in_background(settings: BackendSettings, listener: socket.socket) -> Iterator[None]:
    server = create_server(settings)
    thread = Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _find_last_photo_directory(settings: BackendSettings) -> Path | None:
    """Find the directory of the last import, for a login.json that had to be created again."""
    if not settings.studio_directory.exists():
        return None
    directories = [
        directory
        for directory in ProjectDirectory.list_all(settings.ensure_home_directory())
        if directory.import_file.exists()
    ]
    directories.sort(key=lambda directory: directory.import_file.stat().st_mtime, reverse=True)
    sources = (directory.read_import_record().source for directory in directories)
    return next((Path(source) for source in sources if source), None)


def _create_demo_photos(settings: BackendSettings) -> Path:
    directory = settings.ensure_home_directory() / "drawn-tongues"
    print_notice(msg("No photo folder was given, so this project shows synthetic tongues."))
    write_synthetic_dataset(directory, DEMO_PHOTO_COUNT)
    return directory


def _find_project_without_photos(
    settings: BackendSettings, source: Path, source_error: WsmialError, *, is_previous_source: bool
) -> Project:
    """Find the project to resume when the photo directory is missing or empty.

    Args:
        settings: The settings of the running Label Studio.
        source: The photo directory.
        source_error: The error from listing `source`, which is raised if no project is found.
        is_previous_source: Whether the previous `up` used `source`. If so, the project with the
            most recent import is the fallback.
    """
    client, home = StudioClient.from_settings(settings), settings.ensure_home_directory()
    project = find_project(client, home, source, {}, print_notice)
    if not (project or is_previous_source):
        raise source_error
    print_notice(
        msg(
            "There are no photos in {source} any more. The project is resumed with those that it "
            "has. If you moved or renamed the folder, run `wsmial up NEW_FOLDER` to have it "
            "watched again.",
            source=source,
        )
    )
    if project := project or find_last_imported_project(client, home):
        return project
    raise source_error


def _print_login_instructions(
    settings: BackendSettings, login: Login, project_id: int, page_url: str
) -> None:
    print_result(
        msg(
            '\nOpen {url}/projects/{project} and click "Label All Tasks".',
            url=settings.browser_url,
            project=project_id,
        )
    )
    print_result(
        msg(
            "  Email:    {email}\n  Password: {password}",
            email=login.email,
            password=login.password,
        )
    )
    print_result(msg("  Progress, problems and results: {url}", url=page_url))
    if not is_loopback(login.host):
        link = settings.build_invite_link(StudioClient.from_settings(settings).get_invite_path())
        print_result(msg("  Invite other doctors with: {link}", link=link))
    print_result(msg("Ctrl-C stops both programs."))
