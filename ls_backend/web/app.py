"""The HTTP routes. The service and PyTorch load in the background, so startup is immediate."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import date
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response

from ls_backend.i18n import Language
from ls_backend.project.status import Status
from ls_backend.settings import BackendSettings
from ls_backend.studio.records import (
    MODEL_VERSION,
    PredictRequest,
    SetupRequest,
    WebhookRequest,
    parse_project_id,
)
from ls_backend.web.link import ensure_page_token
from ls_backend.web.page import SCRIPTS, get_request_language, render_page
from ls_backend.web.security import PAGE_HEADERS, SecurityMiddleware
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
lazy from ls_backend.export.pipeline import build_export
lazy from ls_backend.project.learner import configure_threads
lazy from ls_backend.worker.service import Service

_MAX_REPORTED_VALIDATION_ERRORS = 5
# These need no token, because Label Studio knows only the backend's base URL.
_STUDIO_PATHS = ("/health", "/setup", "/webhook", "/predict", "/versions")


def start_service(settings: BackendSettings) -> Service:
    """Load PyTorch, create the service, and start a worker for each connected project."""
    configure_threads(settings)
    service = Service(settings)
    gc.freeze()  # Each full collection would spend half a second on the libraries' objects.
    service.resume_projects()
    return service


def create_app(
    settings: BackendSettings,
    service_factory: Callable[[BackendSettings], Service] = start_service,
) -> FastAPI:
    """Create the web app, and start loading its service on a background thread.

    Args:
        settings: The backend's settings.
        service_factory: Returns the running service. The app stops the service at shutdown.
    """
    token = ensure_page_token(settings)
    # One thread creates the service and then delivers the events, so none is lost during startup.
    event_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="events")
    service_future = event_executor.submit(service_factory, settings)
    # An exception in a callback is logged, which reports a failed startup.
    service_future.add_done_callback(lambda future: future.result())
    # Exports run sequentially on a dedicated thread, so they cannot exhaust the request threads.
    export_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="exports")

    def deliver_event(event: str, project: Any) -> None:
        if project_id := parse_project_id(project):
            event_executor.submit(lambda: service_future.result().notify(project_id, event))

    def list_statuses() -> list[Status]:
        return service_future.result().list_statuses() if service_future.done() else []

    @asynccontextmanager
    async def stop_service_at_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(lambda: service_future.result().stop())

    app = FastAPI(lifespan=stop_service_at_shutdown, openapi_url=None)
    app.add_middleware(
        SecurityMiddleware,
        authorization=settings.authorization,
        token=token,
        public_paths={*_STUDIO_PATHS, *(f"/{name}" for name in SCRIPTS)},
    )

    @app.exception_handler(RequestValidationError)
    async def report_validation_error(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's default response echoes the request body, which contains Label Studio's tokens.
        details = [
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
            for detail in error.errors()[:_MAX_REPORTED_VALIDATION_ERRORS]
        ]
        return JSONResponse({"detail": details}, 422)

    @app.get("/health")
    async def get_health() -> Response:
        if service_future.done() and service_future.exception():
            return JSONResponse({"status": "DOWN"}, 503)
        return JSONResponse({"status": "UP"})

    @app.post("/setup")
    async def handle_setup(request: SetupRequest) -> dict[str, str]:
        deliver_event("SETUP", request.project)
        return {"model_version": MODEL_VERSION}

    @app.post("/webhook")
    async def handle_webhook(request: WebhookRequest) -> dict[str, str]:
        deliver_event(request.action, request.project)
        return {"status": "ok"}

    @app.post("/predict")
    async def get_predictions(request: PredictRequest) -> Response:
        service = await asyncio.wrap_future(service_future)
        results = await run_in_threadpool(service.predict, request.project_id, request.task_ids)
        return JSONResponse({"results": results})

    @app.get("/versions")
    async def get_versions() -> dict[str, list[str]]:
        return {"versions": [MODEL_VERSION]}

    @app.get("/status")
    def get_status() -> Response:
        return JSONResponse({"projects": [status.to_public_json() for status in list_statuses()]})

    @app.get("/")
    def get_page(request: Request) -> Response:
        page_token = None if settings.credentials else token
        html = render_page(list_statuses(), get_request_language(request), page_token)
        return HTMLResponse(html, headers=PAGE_HEADERS)

    @app.get("/{name}.js")
    async def get_script(name: str) -> Response:
        if script := SCRIPTS.get(f"{name}.js"):
            return Response(script, media_type="text/javascript", headers=PAGE_HEADERS)
        raise HTTPException(404)

    @app.get("/projects/{project_id}/results.zip")
    async def download_export(project_id: int, request: Request) -> Response:
        language = get_request_language(request)
        if all(status.project != project_id for status in list_statuses()):
            message = msg("This project is not connected.")
            return PlainTextResponse(language.translate(message), 404, PAGE_HEADERS)
        try:
            archive = await asyncio.wrap_future(
                export_executor.submit(_build_export_archive, settings, project_id, language)
            )
        except WsmialError as error:
            return PlainTextResponse(language.translate(str(error)), 503, PAGE_HEADERS)
        file_name = f"wsmial-{project_id}-{date.today()}.zip"
        headers = PAGE_HEADERS | {"Content-Disposition": f'attachment; filename="{file_name}"'}
        return Response(archive, media_type="application/zip", headers=headers)

    @app.get("/projects/{project_id}/tongues/{task_id}")
    def get_tongue_crop(project_id: int, task_id: int) -> Response:
        if jpeg := service_future.result().get_tongue_crop(project_id, task_id):
            return Response(jpeg, media_type="image/jpeg", headers=PAGE_HEADERS)
        raise HTTPException(404, "This task's photo has not been read.")

    return app


def _build_export_archive(settings: BackendSettings, project_id: int, language: Language) -> bytes:
    return build_export(settings, project_id, language).to_zip()
