"""A local Label Studio as a child process, with generated credentials and secure settings."""

import importlib.util
import ipaddress
import logging
import os
import re
import secrets
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from threading import Thread
from typing import Any, Self

from pydantic import Field, SecretStr, field_serializer, field_validator
lazy import httpx

from ls_backend.settings import BackendSettings
from wsmial_core.errors import DamagedFileError, WsmialError
from wsmial_core.messages import msg
from wsmial_core.storage import VersionedDocument, read_document, write_document

_START_TIMEOUT_SECONDS = 600
_MAX_LOG_BYTES = 2_000_000
_ENTRYPOINT_PATH = Path(__file__).with_name("entrypoint.py")
_DATABASE_NAME = "label_studio.sqlite3"
_TOKEN_QUERY = "SELECT key FROM authtoken_token JOIN htx_user ON id = user_id WHERE email = ?"
_MIN_FREE_BYTES = 1_000_000
logger = logging.getLogger(__name__)


def generate_password() -> str:
    """Generate a password for Label Studio's first user."""
    return secrets.token_urlsafe(12)


class Login(VersionedDocument):
    """The local Label Studio's credentials, and the options that `wsmial up` reuses on restart."""

    email: str = "manager@wsmial.localhost"
    password: str = Field(default_factory=generate_password)
    token: str = Field(default_factory=lambda: secrets.token_hex(20))
    host: str = "127.0.0.1"
    port: int = 8080
    backend_port: int = 9090
    photos: Path | None = None
    """The last photo directory. It is stored as a file URI if its name is not valid UTF-8."""

    @field_serializer("photos")
    def _serialize_photos(self, path: Path | None) -> str | None:
        if path is None:
            return None
        # Undecodable bytes are lone surrogates, which JSON cannot hold.
        return path.as_uri() if re.search(r"[\ud800-\udfff]", str(path)) else str(path)

    @field_validator("photos", mode="wrap")
    @classmethod
    def _parse_photos(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return Path.from_uri(value) if str(value).startswith("file:") else validate(value)

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        """Read the document at `path`, or write new credentials there if it is missing or damaged.

        The next `LocalStudio.start` makes new credentials valid.
        """
        try:
            return read_document(path, cls)
        except FileNotFoundError:
            pass
        except DamagedFileError:
            logger.warning(
                msg("{path} was damaged, so Label Studio gets a new password.", path=path)
            )
        write_document(path, login := cls())
        return login

    @property
    def url(self) -> str:
        """Label Studio's base URL, for clients on this machine."""
        return f"http://{'127.0.0.1' if self.host == '0.0.0.0' else self.host}:{self.port}"

    @property
    def backend_url(self) -> str:
        """The URL at which Label Studio reaches the backend."""
        return f"http://127.0.0.1:{self.backend_port}"

    def apply_to_settings(self, settings: BackendSettings) -> BackendSettings:
        """Return a copy of `settings` with this Label Studio's URLs and token."""
        changes = {"studio_url": self.url, "studio_token": SecretStr(self.token)}
        has_external_url = settings.studio_invite_url or settings.studio_public_url
        if self.host == "0.0.0.0" and not has_external_url:
            changes["studio_invite_url"] = f"http://{_get_external_host()}:{self.port}"
        return settings.model_copy(update=changes)


class LocalStudio:
    """A Label Studio child process.

    Args:
        data_directory: The directory for its database, uploads and log.
        login: Its address, and the credentials of its first user. `start` updates the token.
        extra_settings: Label Studio settings that override the defaults, by their names without
            the LABEL_STUDIO_ prefix.

    Raises:
        WsmialError: Label Studio is not installed.
    """

    def __init__(
        self, data_directory: Path, login: Login, extra_settings: Mapping[str, str] = {}
    ) -> None:
        if importlib.util.find_spec("label_studio") is None:
            raise WsmialError(msg("Label Studio is not installed. Run: wsmial install-studio"))
        self.url, self._login, self._data_directory = login.url, login, data_directory
        self.log_path = data_directory / "label-studio.log"
        # -P keeps the script's directory off sys.path, where it could shadow Label Studio's
        # top-level modules.
        self._command = [sys.executable, "-P", str(_ENTRYPOINT_PATH), "start", "--no-browser"]
        self._command += ["--internal-host", login.host, "--port", str(login.port)]
        self._command += ["--enable-legacy-api-token", "--log-level", "WARNING"]
        self._environment = _build_environment(data_directory, login, extra_settings)
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the process, and wait until its health check passes.

        The user then has the login's password, and the login has the user's token. A token that
        was reset in Label Studio is not restored, because it may have leaked.

        Raises:
            WsmialError: The process exited, or the start timed out.
        """
        self.log_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            cwd=self.log_path.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._log_thread = Thread(
            target=_write_log, args=(self.process.stdout, self.log_path), daemon=True
        )
        self._log_thread.start()
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        with httpx.Client(trust_env=False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    client.get(f"{self.url}/health").raise_for_status()
                except httpx.HTTPError:
                    time.sleep(0.1)
                else:
                    self._login.token = self._read_token()
                    return
        self.stop()
        raise WsmialError(msg("Label Studio did not start. {cause}", cause=self.explain_exit()))

    def explain_exit(self) -> str:
        """Return the cause of the process's exit, or where to find it."""
        # On a full disk, the log cannot record the cause.
        if shutil.disk_usage(self._data_directory).free < _MIN_FREE_BYTES:
            return msg(
                "The disk that holds {home} is full. Free some space.", home=self._data_directory
            )
        return msg("The cause is at the end of {log}.", log=self.log_path)

    def stop(self) -> None:
        """Terminate the process, if it was started, and wait for it to exit."""
        if self.process:
            self.process.terminate()
            self.process.wait()
            self._log_thread.join(5)
            # The last writes may be only in the write-ahead log. After an error, they stay there.
            with suppress(sqlite3.Error), self._open_database() as database:
                database.execute("PRAGMA wal_checkpoint")

    def _open_database(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self._data_directory / _DATABASE_NAME))

    def _read_token(self) -> str:
        with self._open_database() as database:
            return str(database.execute(_TOKEN_QUERY, [self._login.email]).fetchone()[0])


class _SilentRotatingFileHandler(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Drop the record. On a full disk, the default would print a traceback for each line."""


def all_addresses_but(allowed: str) -> str:
    """Build a value for USER_ADDITIONAL_BANNED_SUBNETS that bans all but one IPv4 address.

    Returns:
        Comma-separated subnets that cover every IPv4 and IPv6 address except `allowed`.
    """
    subnets = ipaddress.IPv4Network("0.0.0.0/0").address_exclude(ipaddress.IPv4Network(allowed))
    return ",".join([*map(str, subnets), "::/0"])


def _build_environment(
    data_directory: Path, login: Login, extra_settings: Mapping[str, str]
) -> dict[str, str]:
    # Unlike command-line arguments, the environment is not visible to other users.
    studio_settings = {
        "USERNAME": login.email,
        "PASSWORD": login.password,
        "USER_TOKEN": login.token,
        "DISABLE_SIGNUP_WITHOUT_LINK": "true",
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "DEBUG": "false",
        "HOST": "",
        # Override any inherited variables that point to the data of another Label Studio.
        "BASE_DATA_DIR": str(data_directory),
        "DJANGO_DB": "sqlite",
        "DATABASE_NAME": str(data_directory / _DATABASE_NAME),
        "STORAGE_TYPE": "",
        "MINIO_SKIP": "true",
        # This enables SQLite's write-ahead log, so that bulk imports do not block readers.
        "AZURE_MOUNT_FIX": "true",
        "USE_DEFAULT_BANNED_SUBNETS": "false",
        "USER_ADDITIONAL_BANNED_SUBNETS": all_addresses_but("127.0.0.1"),
        **extra_settings,
    }
    # A system proxy cannot reach the backend on this machine's loopback interface.
    no_proxy = f"127.0.0.1,{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
    return {
        **os.environ,
        **dict.fromkeys(("no_proxy", "NO_PROXY"), no_proxy),
        # Windows would otherwise use its code page for the log and for Label Studio's files.
        "PYTHONUTF8": "1",
        "PYTHONIOENCODING": "utf-8",
        "DJANGO_SETTINGS_MODULE": "label_studio.core.settings.label_studio",
        # Label Studio gives a name with this prefix precedence over the bare name.
        **{f"LABEL_STUDIO_{name}": value for name, value in studio_settings.items()},
    }


def _get_external_host() -> str:
    """Return this machine's host name, or its IP address if Label Studio would reject the name.

    Windows allows Chinese characters and underscores in a host name, but Label Studio does not.
    """
    name = socket.gethostname()
    with suppress(OSError, UnicodeError):
        return name if re.fullmatch(r"[A-Za-z0-9.-]+", name) else socket.gethostbyname(name)
    return name


def _write_log(lines: Iterable[bytes], path: Path) -> None:
    """Copy the process's output to a rotating log file; Label Studio logs every request."""
    with (
        suppress(OSError),
        closing(
            _SilentRotatingFileHandler(
                path, maxBytes=_MAX_LOG_BYTES, backupCount=1, encoding="utf-8", delay=True
            )
        ) as handler,
    ):
        for line in lines:
            text = line.replace(b"\0", b"").decode(errors="replace")  # NUL bytes are heartbeats.
            handler.emit(logging.makeLogRecord({"msg": text.rstrip()}))
