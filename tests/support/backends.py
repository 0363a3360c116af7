"""The backend under test: in the test's process with synchronous cycles, or as a subprocess."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event, Thread
from unittest.mock import patch

import httpx
import torch
import uvicorn

from ls_backend.project import setup
from ls_backend.project.learner import configure_threads
from ls_backend.settings import BackendSettings, load_settings
from ls_backend.web.app import create_app
from ls_backend.web.link import TOKEN_PARAMETER, read_page_link
from ls_backend.web.server import create_listener, lock_home_directory
from ls_backend.worker.service import Service
from tests.support.cli import build_environment, run_cli, run_cli_process
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.projects import LiveProject
from tests.support.releases import REPOSITORY
from tests.support.servers import find_free_port

SEEDED_PROGRAM = ("-m", "tests.support.seeded_cli")
_FLUSH_EVENT = "FLUSH"
_MAX_CYCLE_COUNT = 100


class FakeClock:
    """A clock that moves only when a test advances it, so no time budget expires by itself."""

    def __init__(self):
        self._elapsed_seconds, self._started_at = 0.0, time.time()

    def monotonic(self):
        return 1000 + self._elapsed_seconds

    def time(self):
        return self._started_at + self._elapsed_seconds

    def advance(self, seconds):
        self._elapsed_seconds += seconds


class SynchronousService(Service):
    """A service whose workers have no thread. The test runs their cycles."""

    def __init__(self, settings, clock):
        super().__init__(settings, clock=clock)
        self.flushed = Event()

    def notify(self, project_id, event):
        if event == _FLUSH_EVENT:
            self.flushed.set()
        super().notify(project_id, event)

    def _start_worker(self, worker):
        worker.ready.set()


def read_page_query(home):
    """Return the query parameters that the status page requires. Earlier releases have none."""
    link = read_page_link(BackendSettings.model_construct(home=home))
    return {TOKEN_PARAMETER: link.token} if link else {}


def create_token_auth(home):
    """Create an `auth` for httpx that adds the token which is stored in `home` at that time."""

    def add_token(request):
        request.url = request.url.copy_merge_params(read_page_query(home))
        return request

    return add_token


class _Backend:
    """`environment` overrides the backend's variables. Use it as a context manager."""

    def __init__(self, studio, home, **environment):
        self.studio, self.home, self.port = studio, Path(home), find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "LABEL_STUDIO_URL": studio.url,
            "LABEL_STUDIO_API_KEY": studio.login.token,
            "WSMIAL_HOME": home,
            "WSMIAL_DEEP": "false",
            **environment,
        }
        password = environment.get("WSMIAL_PASSWORD")
        auth = ("wsmial", password) if password else create_token_auth(self.home)
        self.http = httpx.Client(base_url=self.url, auth=auth, timeout=100)

    @property
    def page_url(self):
        """The link to the status page, with the token unless a password is set."""
        has_password = "WSMIAL_PASSWORD" in self.environment
        return str(
            httpx.URL(f"{self.url}/", params={} if has_password else read_page_query(self.home))
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def run_cli(self, *arguments, check=True, **environment):
        """Run a command with this backend's settings, in the test's process."""
        return run_cli(*arguments, environment=self.environment | environment, check=check)

    def run_setup(self, *arguments):
        """Run `wsmial setup` against this backend, and return the project."""
        result = self.run_cli("setup", *arguments, "--backend-url", self.url, "--json")
        return LiveProject(self, json.loads(result.stdout)["project"])


class InProcessBackend(_Backend):
    """The real web app on a loopback port, since Label Studio calls it. No cycle runs by itself.

    Attributes:
        clock: The clock of the workers. Advance it to reach a poll, a retry or a deadline.
    """

    def __init__(self, studio, home, **environment):
        super().__init__(studio, home, **environment)
        self.clock, self._exit_stack = FakeClock(), ExitStack()

    def start(self, **environment):
        with patch.dict(
            "os.environ", build_environment(self.environment | environment), clear=True
        ):
            self.settings = load_settings()
        stack = self._exit_stack
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        configure_threads(self.settings)
        stack.enter_context(lock_home_directory(self.settings))
        self.service = SynchronousService(self.settings, self.clock)
        self.service.resume_projects()
        app = create_app(self.settings, service_factory=lambda _: self.service)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
        listener = stack.enter_context(create_listener("127.0.0.1", self.port))
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)

    def stop(self):
        self._exit_stack.close()

    def run_cli(self, *arguments, **options):
        # `setup` would wait for a ranking, which comes only when the test runs a cycle.
        with patch.object(setup, "FIRST_RANKING_TIMEOUT_SECONDS", 0):
            return super().run_cli(*arguments, **options)

    def run_cycle(self, project_id):
        """Run one cycle for the events so far, and return the seconds until the next is due."""
        # The app delivers events in order on another thread, so this one arrives last.
        self.service.flushed.clear()
        self.http.post("/webhook", json={"action": _FLUSH_EVENT, "project": project_id})
        assert self.service.flushed.wait(TIMEOUT_SECONDS)
        return self.service.workers[project_id].run_once()

    def process_events(self, project):
        """Run cycles until no work is pending, and return the status. An error also ends them."""
        for _ in range(_MAX_CYCLE_COUNT):
            if self.run_cycle(project.id) > 0:
                return project.get_status()
        raise AssertionError(f"work is still pending: {project.get_status()}")

    def advance_to_next_poll(self):
        self.clock.advance(self.settings.poll_seconds)

    def wait_for_status(self, project, predicate):
        status = self.process_events(project)
        assert predicate(status), f"unexpected status: {status}"
        return status


class BackendProcess(_Backend):
    """`wsmial serve` in a subprocess, for what needs real threads, signals or another release.

    Attributes:
        source: The directory of another release to run, or None.
    """

    def __init__(self, studio, home, **environment):
        super().__init__(studio, home, **environment)
        self.log_path = self.home.with_suffix(".log")
        self.process, self.source = None, None

    def start(self, program=SEEDED_PROGRAM, **environment):
        program = ("-m", "ls_backend") if self.source else program
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, *program, "serve", "--port", str(self.port)],
                env=build_environment(self.environment | environment),
                cwd=self.source or REPOSITORY,
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: self.process.poll() is not None or self._is_healthy())

    def stop(self):
        """Kill the process without warning."""
        self.process.kill()
        self.process.wait()

    def run_cli(self, *arguments, check=True, **environment):
        if self.source is None:
            return super().run_cli(*arguments, check=check, **environment)
        environment = self.environment | environment
        return run_cli_process(*arguments, environment=environment, check=check, source=self.source)

    def wait_for_status(self, project, predicate):
        try:
            return wait_until(lambda: predicate(status := project.get_status()) and status)
        except AssertionError:
            log = self.log_path.read_text()[-3000:]
            raise AssertionError(f"unexpected status: {project.get_status()}\n{log}") from None

    def _is_healthy(self):
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


@contextmanager
def run_up(home, *arguments, **environment):
    """Run `wsmial up`, and yield the project id and what it has printed to stderr."""
    log_path = home / "up.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [sys.executable, *SEEDED_PROGRAM, "up", *arguments],
            env=build_environment({"WSMIAL_HOME": home, **environment}),
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):
        try:
            welcome = b"".join(process.stdout.readline() for _ in range(2)).decode()
            assert "/projects/" in welcome, log_path.read_text()
            yield int(welcome.split("/projects/")[1].split()[0]), log_path.read_text("utf-8")
        finally:
            process.send_signal(signal.SIGINT)
