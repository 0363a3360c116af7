"""Runs the app with uvicorn on a socket, under the lock of the home directory."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout
lazy import uvicorn

from ls_backend.settings import BackendSettings
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
from wsmial_core.storage import PARTIAL_SUFFIX, remove_file
lazy from ls_backend.web.app import create_app


@contextmanager
def lock_home_directory(settings: BackendSettings) -> Iterator[None]:
    """Hold the exclusive lock on the home directory, and delete partial files left by a crash.

    Raises:
        WsmialError: If another backend holds the lock.
    """
    try:
        lock = FileLock(settings.lock_file, timeout=1, mode=0o600).acquire()
    except Timeout:
        raise WsmialError(
            msg(
                "Another backend is using {home}. Stop it, or set another WSMIAL_HOME.",
                home=settings.home,
            )
        ) from None
    with lock:
        for path in settings.ensure_home_directory().glob(f"projects/**/*{PARTIAL_SUFFIX}"):
            remove_file(path)
        yield


def create_listener(host: str, port: int) -> socket.socket:
    """Create a listening TCP socket. Port 0 selects any free port.

    Raises:
        WsmialError: If the address cannot be bound.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise WsmialError(
            msg(
                "Cannot listen on {host}:{port} ({error}). Stop what uses it, or choose another "
                "port.",
                host=host,
                port=port,
                error=error,
            )
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(settings: BackendSettings) -> uvicorn.Server:
    """Create the app and its server. Start the server with `run([listener])`."""
    config = uvicorn.Config(
        create_app(settings), log_level="warning", ws="none", timeout_graceful_shutdown=5
    )
    return uvicorn.Server(config)
