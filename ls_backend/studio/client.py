"""The client for Label Studio's API, with one method per endpoint."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Self, cast

import httpx
from label_studio_sdk import LabelStudio
from label_studio_sdk.core import RequestOptions
from label_studio_sdk.core.api_error import ApiError

from ls_backend.settings import TOKEN_FIX, BackendSettings
from ls_backend.studio.records import (
    ANNOTATION_FIELDS,
    BackendRecord,
    Json,
    Project,
    StoredPrediction,
    Webhook,
)
from ls_backend.studio.transport import (
    NotFoundError,
    ProjectGoneError,
    RefreshingAuth,
    StudioError,
    TokenError,
    Transport,
)
from wsmial_core.messages import msg

_PAGE_SIZE = 2000
_PAGE_TIMEOUT_SECONDS = 60
_BULK_TIMEOUT_SECONDS = 300
_BULK_OPTIONS: RequestOptions = {"timeout_in_seconds": _BULK_TIMEOUT_SECONDS}
# Label Studio applies the same `include` list to a task and to its nested annotations.
_TASK_FIELDS = f"data,is_labeled,overlap,annotations,{ANNOTATION_FIELDS}"
_LOGIN_PATH = "/user/login/"


class StudioClient:
    """A client for one Label Studio server. No other object holds the API token.

    A failed request raises `StudioError` or one of its subclasses.

    Args:
        url: The server's base URL, including any sub-path.
        token: A legacy token or a personal access token.
    """

    def __init__(self, url: str, token: str) -> None:
        self.url = url.rstrip("/")
        self._http = Transport(self.url)
        self._http.auth = RefreshingAuth(self._refresh_authorization)
        try:
            # Without the trailing slash, the SDK drops the sub-path when it refreshes a token.
            self._sdk = LabelStudio(
                base_url=f"{self.url}/", api_key=token, httpx_client=self._http, max_retries=0
            )
        except ApiError:
            raise TokenError(
                msg("The Label Studio token has expired. {token_fix}", token_fix=TOKEN_FIX)
            ) from None

    @classmethod
    def from_settings(cls, settings: BackendSettings) -> Self:
        """Create a client for the configured URL and token."""
        return cls(settings.studio_url, settings.get_token())

    def check_token(self) -> None:
        """Raise `TokenError` if Label Studio rejects the token."""
        self._sdk.users.whoami()

    def get_user_names(self) -> dict[int, str]:
        """Return each user's full name, or else their email address, by user id."""
        return {
            user.id or 0: f"{user.first_name or ''} {user.last_name or ''}".strip()
            or user.email
            or ""
            for user in self._sdk.users.list()
        }

    def get_version(self) -> str:
        """Return Label Studio's release number."""
        return str(self._sdk.versions.get().release)

    def get_invite_path(self) -> str:
        """Return the path at which a new user can sign up."""
        return str(self._request_json("GET", "/api/invite")["invite_url"])

    def get_sub_path(self) -> str:
        """Return the path prefix that browsers see, such as /ls, which `url` may not have."""
        # An anonymous request is redirected to the login page. Unlike `request`, `send` skips the
        # response validation, which rejects redirects.
        self._http.cookies.clear()
        response = self._http.send(self._http.build_request("GET", "/"))
        login_path = httpx.URL(response.headers.get("location", "")).path
        return login_path.removesuffix(_LOGIN_PATH) if login_path.endswith(_LOGIN_PATH) else ""

    def get_project(self, project_id: int) -> Project:
        """Return a project, or raise `ProjectGoneError` if it does not exist."""
        try:
            response = self._sdk.projects.with_raw_response.get(project_id)
        except NotFoundError:
            self.check_token()  # This also gives 404 if the base URL is wrong.
            raise ProjectGoneError(
                msg(
                    "Label Studio has no project {project_id}. Its number is in the project's "
                    "address.",
                    project_id=project_id,
                )
            ) from None
        date_header = response.headers.get("date")
        read_at = parsedate_to_datetime(date_header) if date_header else datetime.now(UTC)
        return Project.model_validate({**dict(response.data), "read_at": read_at})

    def get_project_descriptions(self) -> dict[int, str]:
        """Return the description of every project by its id, oldest project first."""
        page: Any = self._sdk.projects.list(include="id,description", ordering="created_at")
        projects = list(page.items)
        while page.response.next:  # The SDK's iterator would request pages until it gets a 404.
            projects += (page := page.next_page()).items
        return {project.id: project.description or "" for project in projects}

    def create_project(self, **fields: Any) -> int:
        """Create a project, and return its id."""
        return cast(int, self._sdk.projects.create(**fields).id)

    def update_project(self, project_id: int, fields: Json) -> None:
        """Change the given fields of a project."""
        # The SDK has no parameters for some of the project settings.
        self._sdk.projects.update(
            project_id, request_options={"additional_body_parameters": fields}
        )

    def get_prediction_versions(self, project_id: int) -> set[str]:
        """Return the model versions that have predictions, and the project's current version."""
        return set(self._request_json("GET", f"/api/projects/{project_id}/model-versions/"))

    def list_tasks(self, project_id: int, changed_since: datetime | None = None) -> list[Json]:
        """List tasks with their annotations, ordered by id.

        Args:
            project_id: The project's id.
            changed_since: If given, only tasks with a later `updated_at` are listed.
        """
        filters, tasks = [], list[Json]()
        if changed_since:
            # Label Studio's filter fails on a timestamp without microseconds.
            timestamp = f"{changed_since.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
            filters.append(_build_greater_filter("updated_at", "Datetime", timestamp))
        while True:
            # Unlike page numbers, keyset pagination skips no task during concurrent deletions.
            id_filter = _build_greater_filter("id", "Number", tasks[-1]["id"] if tasks else 0)
            page = self._fetch_task_page(project_id, _PAGE_SIZE, *filters, id_filter)
            tasks += map(dict, page.tasks)
            if len(page.tasks) >= page.total or not page.tasks:
                return tasks

    def get_first_task(self, project_id: int) -> Json | None:
        """Return the task with the lowest id, or None if the project has no tasks."""
        return next(map(dict, self._fetch_task_page(project_id, 1).tasks), None)

    def reopen_task(self, task_id: int, annotator_count: int) -> None:
        """Make Label Studio serve a task until `annotator_count` users have annotated it."""
        self._sdk.tasks.update(str(task_id), overlap=annotator_count, is_labeled=False)

    def import_tasks(self, project_id: int, task_data: Sequence[Json]) -> None:
        """Create one task for each `data` object."""
        tasks: Any = [{"data": data} for data in task_data]
        self._sdk.projects.import_tasks(project_id, request=tasks, request_options=_BULK_OPTIONS)

    def upload_files(self, project_id: int, files: Mapping[str, bytes]) -> list[str]:
        """Upload files, given by name, without creating tasks.

        Returns:
            Their paths in Label Studio, possibly together with the paths of earlier uploads.
        """
        path = f"/api/projects/{project_id}/import?commit_to_project=false"
        parts = {name: (name, content) for name, content in files.items()}
        try:
            body = self._request_json("POST", path, files=parts, timeout=_BULK_TIMEOUT_SECONDS)
        except StudioError as error:
            # If the label config has several data keys, Label Studio stores the files and then
            # rejects the tasks that it derives from them, although none were requested.
            if "more than one data key" in str(error):
                return list(self.list_uploads(project_id))
            raise
        uploads = self._sdk.files.list(project_id, ids=json.dumps(body["file_upload_ids"]))
        return [upload.file for upload in uploads]

    def list_uploads(self, project_id: int) -> dict[str, int]:
        """Return the id of each file that the token's user has uploaded, by its path."""
        uploads = self._sdk.files.list(project_id, all_=True, request_options=_BULK_OPTIONS)
        return {upload.file: upload.id for upload in uploads}

    def delete_upload(self, upload_id: int) -> None:
        """Delete an upload. Label Studio stops serving the file, but leaves it in its storage."""
        self._sdk.files.delete(upload_id)

    def stream_download(
        self, path: str, headers: Mapping[str, str] | None = None
    ) -> AbstractContextManager[httpx.Response]:
        """Open an authenticated streaming GET request. The caller must validate the response."""
        return self._http.stream(
            "GET", path, headers={**(headers or {}), **self._get_auth_headers()}
        )

    def create_annotation(self, task_id: int, result: Sequence[Json]) -> None:
        """Create an annotation in the name of the token's user."""
        self._sdk.annotations.create(task_id, result=result)

    def list_predictions(self, project_id: int) -> list[StoredPrediction]:
        """List a project's predictions of all model versions."""
        predictions = self._sdk.predictions.list(project=project_id, request_options=_BULK_OPTIONS)
        return list(map(StoredPrediction.model_validate, predictions))

    def import_predictions(self, project_id: int, predictions: Sequence[Json]) -> int:
        """Create predictions in bulk, and return their count. Invalid ones are silently dropped."""
        response = self._sdk.projects.import_predictions(
            project_id, request=cast(Any, predictions), request_options=_BULK_OPTIONS
        )
        return response.created or 0

    def create_prediction(self, prediction: Json) -> StoredPrediction:
        """Create one prediction, and return it as stored."""
        return StoredPrediction.model_validate(self._sdk.predictions.create(**prediction))

    def update_prediction(self, prediction_id: int, **fields: Any) -> StoredPrediction:
        """Change the given fields of a prediction, and return it as stored."""
        prediction = self._sdk.predictions.update(prediction_id, **fields)
        return StoredPrediction.model_validate(prediction)

    def delete_prediction(self, prediction_id: int) -> None:
        """Delete a prediction. Submit then fails in any editor that was prefilled from it."""
        self._sdk.predictions.delete(prediction_id)

    def list_backends(self, project_id: int) -> list[BackendRecord]:
        """List a project's ML backends. Label Studio first calls /health and /setup on each."""
        return list(map(BackendRecord.model_validate, self._sdk.ml.list(project=project_id)))

    def create_backend(self, **fields: Any) -> int:
        """Register an ML backend, and return the id of its record."""
        return cast(int, self._sdk.ml.create(**fields).id)

    def update_backend(self, backend_id: int, **fields: Any) -> None:
        """Change the given fields of a backend record."""
        self._sdk.ml.update(backend_id, **fields)

    def delete_backend(self, backend_id: int) -> None:
        """Delete a backend record. Its webhook and predictions remain."""
        self._sdk.ml.delete(backend_id)

    def start_training(self, backend_id: int) -> None:
        """Make Label Studio send START_TRAINING to a backend."""
        self._sdk.ml.train(backend_id, use_ground_truth=False)

    def list_webhooks(self, project_id: int) -> list[Webhook]:
        """List a project's webhooks."""
        return list(map(Webhook.model_validate, self._sdk.webhooks.list(project=str(project_id))))

    def create_webhook(self, project_id: int, **fields: Any) -> None:
        """Create a webhook for a project."""
        self._sdk.webhooks.create(project=project_id, **fields)

    def update_webhook(self, webhook_id: int, **fields: Any) -> None:
        """Change the given fields of a webhook."""
        self._sdk.webhooks.update(webhook_id, **fields)

    def delete_webhook(self, webhook_id: int) -> None:
        """Delete a webhook."""
        self._sdk.webhooks.delete(webhook_id)

    def _fetch_task_page(self, project_id: int, page_size: int, *filters: Json) -> Any:
        conditions = {"conjunction": "and", "items": filters}
        return self._sdk.tasks.list(
            project=project_id,
            query=json.dumps({"filters": conditions, "ordering": ["tasks:id"]}),
            include=_TASK_FIELDS,
            page_size=page_size,
            resolve_uri=False,
            request_options={"timeout_in_seconds": _PAGE_TIMEOUT_SECONDS},
        ).response

    def _request_json(self, method: str, path: str, **options: Any) -> Any:
        """Call an endpoint that the SDK lacks, and return the decoded body."""
        return self._http.request(method, path, headers=self._get_auth_headers(), **options).json()

    def _get_auth_headers(self) -> dict[str, str]:
        return {"Authorization": self._sdk._client_wrapper.get_headers()["Authorization"]}

    def _refresh_authorization(self) -> str:
        self._sdk._client_wrapper._tokens_client.discard_access_token()
        return self._get_auth_headers()["Authorization"]


def _build_greater_filter(field: str, field_type: str, value: Any) -> Json:
    """Build the Data Manager filter `task.<field> > value`."""
    return {
        "filter": f"filter:tasks:{field}",
        "operator": "greater",
        "type": field_type,
        "value": value,
    }
