"""The label-studio-ml adapter for the service that `wsmial serve` also runs."""

import multiprocessing
from functools import cache
from typing import Any

from label_studio_ml.model import LabelStudioMLBase

from ls_backend.settings import load_settings
from ls_backend.studio.records import MODEL_VERSION, PredictRequest, parse_project_id
from ls_backend.worker.service import EVENTS, Service


@cache
def get_shared_service() -> Service:
    """Return this process's service, and start it on the first call."""
    service = Service(load_settings())
    service.resume_projects()
    return service


class WsmialModel(LabelStudioMLBase):  # type: ignore[misc]
    """A stateless adapter, because label-studio-ml's `init_app` recreates it at any time.

    The Label Studio URL and token in requests are ignored. Both come from the environment.
    """

    TRAIN_EVENTS = EVENTS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        # label-studio-ml 2 sends no event for /setup. It only constructs a model for the project.
        if project_id := parse_project_id(kwargs.get("project_id") or next(iter(args), None)):
            get_shared_service().ensure_worker(project_id)

    def setup(self) -> None:
        """Set the version that label-studio-ml 2 reports, which identifies the backend's record."""
        self.set("model_version", MODEL_VERSION)

    def predict(self, tasks: list[dict[str, Any]], project: Any = None, **_: Any) -> list[Any]:
        """Return the predictions that the project's worker has computed for `tasks`."""
        request = PredictRequest.model_validate({"project": project, "tasks": tasks})
        return get_shared_service().predict(request.project_id, request.task_ids)

    def fit(self, *args: Any, event: str = "", data: Any = None, **_: Any) -> dict[str, Any]:
        """Notify the project's worker of a webhook event.

        label-studio-ml 1 passes `event` and `data` as keywords, and version 2 positionally.
        """
        if len(args) == 2:
            event, data = args
        project_id = parse_project_id(data.get("project") if isinstance(data, dict) else None)
        # label-studio-ml 1 calls this in a child process that exits immediately. The workers in
        # the parent process then detect the change at their next poll.
        if project_id is not None and not multiprocessing.parent_process():
            get_shared_service().notify(project_id, event)
        return {"project": project_id}
