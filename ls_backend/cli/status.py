"""The `status` command. It reads the backend's files, so it works while the backend is down."""

from collections.abc import Iterator, Sequence
lazy import json

import click
lazy from filelock import FileLock, Timeout

from ls_backend.cli.console import print_result
from ls_backend.cli.options import json_option, output_language_option, project_option
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
lazy from ls_backend.project.status import METRIC_NAMES, Status, read_statuses
lazy from ls_backend.settings import BackendSettings, load_settings
lazy from ls_backend.web.link import read_page_link

_MAX_LIST_ENTRIES = 10


@click.command("status")
@project_option
@output_language_option
@json_option
def show_status(project_id: int | None, as_json: bool) -> None:
    """Show what the backend is doing, and how good the model is."""
    settings = load_settings()
    statuses = [
        status
        for status in read_statuses(settings.ensure_home_directory())
        if project_id in (None, status.project)
    ]
    if project_id and not statuses:
        raise WsmialError(
            msg(
                "Project {project} is not connected to the backend of {home}. Run `wsmial setup`.",
                project=project_id,
                home=settings.home,
            )
        )
    is_running = _is_backend_running(settings)
    if as_json:
        projects = [status.to_public_json() for status in statuses]
        click.echo(json.dumps({"running": is_running, "projects": projects}))
        return
    if not is_running:
        print_result(
            msg("The backend is not running. Start it with `wsmial up` or `wsmial serve`.")
        )
    elif (link := read_page_link(settings)) and link.url:
        print_result(msg("The backend and its status page are at {url}", url=link.url))
    if not statuses:
        print_result(msg("No project is connected yet. Run `wsmial up` or `wsmial setup`."))
    for status in statuses:
        print_result("")
        for line in filter(None, _format_status(status, is_running=is_running)):
            print_result(line)


def _is_backend_running(settings: BackendSettings) -> bool:
    try:
        with FileLock(settings.lock_file, blocking=False, mode=0o600):
            return False
    except Timeout:
        return True


def _format_status(status: Status, *, is_running: bool) -> Iterator[str | None]:
    """Yield the lines of one project's status, with None for a line that does not apply."""
    yield msg(
        "Project {project}: {title}  {url}",
        project=status.project,
        title=status.title,
        url=status.url,
    )
    yield from (status.advice, status.second_reading)
    if is_running and status.progress:
        completed, total = status.progress
        yield msg(
            "Now: {activity} ({completed} of {total})",
            activity=status.activity.message,
            completed=completed,
            total=total,
        )
    elif is_running:
        yield msg("Now: {activity}", activity=status.activity.message)
    if status.title:
        yield msg("Labels: {labels}", labels=status.label_summary)
    for annotator in status.doctors:
        yield msg("  {name}: {text}", name=annotator.name, text=annotator.answers)
    yield from status.problems
    if last_round := status.last_round:
        yield msg(
            "Last round: {time}, {labels} labels, {seconds} s",
            time=last_round.finished_at,
            labels=last_round.labels,
            seconds=last_round.seconds,
        )
    if status.error:
        yield msg("Error: {error}", error=status.last_error)
    elif status.last_error:
        yield msg("Last error, now past: {error}", error=status.last_error)
    yield from _format_model_quality(status)
    yield from _format_photo_lists(status)
    yield status.score_note


def _format_model_quality(status: Status) -> Iterator[str]:
    for metric, name in METRIC_NAMES.items():
        if estimate := (status.estimate or {}).get(metric):
            yield msg(
                "{name}: {value:.0%} ({low:.0%} to {high:.0%}, from {count} blind answers)",
                name=name,
                **estimate,
            )
    if status.prefilled:
        yield msg(
            "Pre-filled answers kept: {accepted} of {count}",
            accepted=status.accepted,
            count=status.prefilled,
        )


def _format_photo_lists(status: Status) -> Iterator[str]:
    for heading, notes in [(msg("Next in the queue"), status.queue), *status.task_lists.items()]:
        entries = [
            msg("  task {task}, {file}: {note}", task=note.task, file=note.file, note=note.note)
            for note in notes
        ]
        yield from _format_list(heading, entries)
    entries = [
        msg("  {name}: {text}", name=name, text=reason)
        for name, reason in status.not_imported.items()
    ]
    yield from _format_list(msg("Files that could not be imported"), entries)


def _format_list(heading: str, entries: Sequence[str]) -> Iterator[str]:
    if entries:
        yield msg("{heading}:", heading=heading)
    yield from entries[:_MAX_LIST_ENTRIES]
    if len(entries) > _MAX_LIST_ENTRIES:
        yield msg("  and {count} more on the status page", count=len(entries) - _MAX_LIST_ENTRIES)
