"""A real Label Studio on the loopback interface, and a client of its API."""

import shutil
import sqlite3
from contextlib import closing

import httpx

from ls_backend.studio.launcher import LocalStudio, Login
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.servers import find_free_port

# The ids differ between tables, so that code which confuses two kinds of id fails. On SQLite,
# Label Studio numbers imported tasks itself, from 1.
_LAST_IDS = {"project": 6, "task_completion": 20_000, "prediction": 40_000}


class StudioApi:
    """Label Studio's API as a user's script calls it, independent of the backend's client."""

    def __init__(self, url, token):
        headers = {"Authorization": f"Token {token}", "Connection": "close"}
        self.url = url
        self._http = httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT_SECONDS)

    def get(self, path, **params):
        return self._send("GET", path, params=params)

    def post(self, path, body=None, **options):
        return self._send("POST", path, json=body, **options)

    def patch(self, path, body):
        return self._send("PATCH", path, json=body)

    def delete(self, path):
        return self._send("DELETE", path)

    def get_project(self, project_id):
        return self.get(f"/api/projects/{project_id}/")

    def _send(self, method, path, **options):
        response = self._http.request(method, path, **options)
        if not response.is_success:
            message = f"{response.status_code} to {method} {path}: {response.text[:400]}"
            raise httpx.HTTPStatusError(message, request=response.request, response=response)
        return response.json() if response.content else None


class StudioServer(LocalStudio):
    """Runs while it is used as a context manager. `extra_settings` are Label Studio's."""

    def __init__(self, directory, login=None, **extra_settings):
        self.directory, self.login = directory, login or Login(port=find_free_port())
        super().__init__(directory, self.login, extra_settings)
        self.api = StudioApi(self.url, self.login.token)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def connect_database(self):
        path = self.directory / "label_studio.sqlite3"
        return closing(sqlite3.connect(path, timeout=30, isolation_level=None))

    def offset_ids(self):
        """Make the ids of an empty database start at a different number in each table."""
        with self.connect_database() as database:
            for table, last_id in _LAST_IDS.items():
                database.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table])
                database.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", [table, last_id])

    def back_up_database(self, path):
        with self.connect_database() as source, closing(sqlite3.connect(path)) as target:
            source.backup(target)
        return path

    def restore_database(self, path):
        self.directory.mkdir(exist_ok=True)
        with closing(sqlite3.connect(path)) as source, self.connect_database() as target:
            source.backup(target)

    def reset(self, empty_database):
        """Remove all projects, uploads, exports and added users, without a restart."""
        self.restore_database(empty_database)
        shutil.rmtree(self.directory / "media/upload", ignore_errors=True)
        for path in self.directory.glob("export/*"):
            path.unlink()

    def sign_up_annotator(self, name):
        """Sign a new user up through the invite link, and return her API client."""
        invite_path = self.api.get("/api/invite")["invite_url"]
        with httpx.Client(
            base_url=self.url, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as http:
            http.get(invite_path)
            form = {
                "email": f"{name}@example.com",
                "password": "a-long-password-1",
                "csrfmiddlewaretoken": http.cookies["csrftoken"],
                "how_find_us": "Other",
            }
            http.post(invite_path, data=form)
            return StudioApi(self.url, http.get("/api/current-user/token").json()["token"])
