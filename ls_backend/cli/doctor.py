"""The `doctor` command: checks a project's setup without changing it."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import click

from ls_backend.cli.console import print_result
from ls_backend.cli.options import (
    output_language_option,
    project_option,
    resolve_project_id,
    resolve_studio_settings,
)
from wsmial_core.errors import WsmialError
from wsmial_core.messages import format_truncated_list, join_sentences, msg
lazy from ls_backend.annotations.parser import parse_task
lazy from ls_backend.label_config.schema import LabelSchema
lazy from ls_backend.project import connection
lazy from ls_backend.project.state import ProjectDirectory
lazy from ls_backend.project.status import NO_PHOTOS_MESSAGE, read_status
lazy from ls_backend.settings import BackendSettings, load_settings
lazy from ls_backend.studio.client import StudioClient
lazy from ls_backend.studio.downloads import Downloader
lazy from ls_backend.studio.records import MODEL_VERSION, BackendRecord, Project
lazy from wsmial_core.features.backbones import BACKBONES, Resnet34
lazy from wsmial_core.photos.decoding import decode_photo
lazy from wsmial_core.settings import PRESETS

_MAX_REPORTED_REASONS = 3


@click.command("doctor")
@project_option
@output_language_option
def diagnose_setup(project_id: int | None) -> None:
    """Check the set-up, and say how to fix what is wrong."""
    results = run_checks(resolve_studio_settings(load_settings()), project_id)
    for name, problem in results:
        print_result(
            msg("FAIL  {name}: {problem}", name=name, problem=problem)
            if problem
            else msg("ok    {name}", name=name)
        )
    if failure_count := sum(problem is not None for _, problem in results):
        raise WsmialError(
            msg("{failures} of the checks failed. Fix the first one first.", failures=failure_count)
        )


def run_checks(settings: BackendSettings, project_id: int | None) -> list[tuple[str, str | None]]:
    """Run every check whose prerequisites pass.

    Args:
        settings: The settings with which to reach Label Studio.
        project_id: The project to check, or None for the only project.

    Returns:
        The name of each check that ran, with its error message or None if it passed.
    """
    checker = _SetupChecker(settings, project_id)
    results: list[tuple[str, str | None]] = []

    def run_check(name: str, check: Callable[[], object]) -> bool:
        try:
            check()
        except WsmialError as error:
            results.append((name, str(error)))
            return False
        results.append((name, None))
        return True

    has_valid_token = run_check(msg("Label Studio and token"), checker.check_token)
    if has_valid_token and run_check(msg("project"), lambda: checker.project):
        if run_check(msg("Label Studio reaches the backend"), checker.check_backend):
            run_check(msg("backend reaches Label Studio"), checker.check_worker)
            run_check(msg("webhook"), checker.check_webhook)
        run_check(msg("sampling"), checker.check_project_settings)
        run_check(msg("model version"), checker.check_predictions)
        run_check(msg("labelling config"), lambda: checker.load_schema(strict=True))
        with suppress(WsmialError):  # The previous check has reported an invalid label config.
            schema = checker.load_schema(strict=False)
            run_check(msg("answers"), lambda: checker.check_annotations(schema))
            run_check(msg("photo"), lambda: checker.check_first_photo(schema))
    run_check(msg("weights"), checker.check_weights)
    return results


class _SetupChecker:
    """The checks, which share cached responses. Each raises `WsmialError` if it fails."""

    def __init__(self, settings: BackendSettings, project_id: int | None) -> None:
        self._settings = settings
        self._requested_project_id = project_id

    @cached_property
    def project(self) -> Project:
        project_id = self._requested_project_id
        return self._client.get_project(resolve_project_id(self._settings, project_id))

    @cached_property
    def _client(self) -> StudioClient:
        return StudioClient.from_settings(self._settings)

    @cached_property
    def _backend(self) -> BackendRecord | None:
        # Listing the backends makes Label Studio call each of them, so `state` is up to date.
        return connection.find_backend(self._client, self.project.id)

    @property
    def _directory(self) -> ProjectDirectory:
        return ProjectDirectory.from_project(self._settings.ensure_home_directory(), self.project)

    def load_schema(self, *, strict: bool) -> LabelSchema:
        return connection.load_schema(self.project, self._backend, self._directory, strict=strict)

    def check_token(self) -> None:
        self._client.check_token()

    def check_backend(self) -> None:
        connection.check_backend(self.project, self._backend)

    def check_worker(self) -> None:
        status = read_status(self._directory)
        if status.error:
            raise WsmialError(status.error)
        if not status.connected:
            raise WsmialError(
                msg(
                    "The backend has not read this project. Give it the same LABEL_STUDIO_URL, "
                    "LABEL_STUDIO_API_KEY and WSMIAL_HOME as this command, and restart it."
                )
            )

    def check_webhook(self) -> None:
        if backend := self._backend:
            webhooks = connection.find_webhooks(self._client, self.project.id, backend.url)
            connection.check_webhook(self.project, backend, webhooks, self._settings.authorization)

    def check_project_settings(self) -> None:
        for name, value in connection.find_incorrect_settings(self.project).items():
            raise WsmialError(
                join_sentences(
                    msg("The setting {name} should be {value!r}.", name=name, value=value),
                    connection.suggest_setup(self.project, self._backend),
                )
            )

    def check_predictions(self) -> None:
        project = self.project
        predicted_task_ids = {
            prediction.task
            for prediction in self._client.list_predictions(project.id)
            if prediction.model_version == MODEL_VERSION
        }
        missing_count = project.task_number - len(predicted_task_ids)
        if missing_count > 0:
            problem = msg(
                "{count} tasks lack our predictions, so the queue is random.", count=missing_count
            )
        elif project.task_number and project.model_version != MODEL_VERSION:
            problem = msg("The project does not use our predictions, so the queue is random.")
        else:
            return
        fix = msg("With the backend running, click Start Training on the project's Model page.")
        raise WsmialError(join_sentences(problem, fix))

    def check_annotations(self, schema: LabelSchema) -> None:
        tasks = (
            parse_task(task_json, schema) for task_json in self._client.list_tasks(self.project.id)
        )
        reasons_by_task_id = {
            str(task.id): annotation.unreadable_reason
            for task in tasks
            for annotation in task.annotations
            if annotation.unreadable_reason
        }
        if reasons_by_task_id:
            distinct_reasons = list(dict.fromkeys(reasons_by_task_id.values()))
            raise WsmialError(
                msg(
                    "The answers of {count} tasks cannot be read: {task_ids}. {reasons} Correct "
                    "them in Label Studio, or state what a choice means: `wsmial setup --project "
                    "{project}` with --marked, --unmarked or --unusable.",
                    count=len(reasons_by_task_id),
                    task_ids=format_truncated_list(reasons_by_task_id),
                    reasons=join_sentences(*distinct_reasons[:_MAX_REPORTED_REASONS]),
                    project=self.project.id,
                )
            )

    def check_first_photo(self, schema: LabelSchema) -> None:
        task_json = self._client.get_first_task(self.project.id)
        if task_json is None:
            raise WsmialError(NO_PHOTOS_MESSAGE)
        task = parse_task(task_json, schema)
        if task.image_url is None:
            raise WsmialError(
                msg(
                    "Task {task} has no field {data_key!r}. Import it again.",
                    task=task.id,
                    data_key=schema.data_key,
                )
            )
        downloader = Downloader(self._client, self._settings.browser_url)
        decode_photo(downloader.fetch_photo(task.id, task.image_url))

    def check_weights(self) -> None:
        # Constructing a backbone loads its weights, and downloads them if necessary.
        BACKBONES[PRESETS[self._settings.preset].backbone](self._settings.weights)
        if self._settings.deep:
            Resnet34(self._settings.weights)
