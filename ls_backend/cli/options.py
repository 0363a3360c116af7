"""The options that several commands share, and their resolution to settings and IDs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from ls_backend.cli.console import print_notice
from ls_backend.i18n import LANGUAGES, set_terminal_language
from wsmial_core.errors import WsmialError
from wsmial_core.messages import join_list, msg
lazy from ls_backend.datasets.loader import LabelSource
lazy from ls_backend.project.setup import SetupOptions
lazy from ls_backend.project.state import ProjectDirectory
lazy from ls_backend.project.status import read_statuses
lazy from ls_backend.settings import BackendSettings
lazy from ls_backend.studio.launcher import Login
lazy from wsmial_core.labels.votes import LabelSet

type _Callback = Callable[..., None]

EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
POSITIVE_INTEGER = click.IntRange(1)


def _apply_language(_: click.Context, __: click.Parameter, code: str | None) -> str | None:
    set_terminal_language(code)
    return code


def _reject_nan(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    """Reject NaN, which `click.FloatRange` accepts because every comparison with it is false."""
    if value is not None and math.isnan(value):
        raise click.BadParameter(f"{value} is not a number.")
    return value


_language_option = partial(
    click.option, "--language", type=click.Choice(list(LANGUAGES)), callback=_apply_language
)
_choice_option = partial(click.option, multiple=True, metavar="CHOICE")

photos_argument = click.argument("photos", type=EXISTING_PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
project_option = click.option(
    "--project", "project_id", type=POSITIVE_INTEGER, help="The number in the project's address."
)
preset_option = click.option(
    "--preset", type=click.Choice(["default", "paper"]), help="Method settings."
)
max_wrong_option = click.option(
    "--max-wrong",
    type=click.FloatRange(0, 100),
    callback=_reject_nan,
    metavar="PERCENT",
    help="The percentage of wrong rows to finish at. [default: 3]",
)
output_language_option = _language_option(
    expose_value=False, help="The language of the output. [default: the system's]"
)


def add_label_options(callback: _Callback) -> _Callback:
    """Add the options for existing labels, and pass them to `callback` as `labels: LabelSource`."""

    @click.option(
        "--labels",
        type=EXISTING_FILE,
        help="CSV or Excel with file,label; or a Label Studio export.",
    )
    @click.option(
        "--labels-from-folders",
        "from_directories",
        is_flag=True,
        help="Take labels from folders such as marked/ and unmarked/.",
    )
    @click.option("--file-column", metavar="NAME", help="The column of photos' names.")
    @click.option("--label-column", metavar="NAME", help="The column of labels or grades.")
    @click.option("--patient-column", metavar="NAME", help="The column of patients' IDs.")
    @click.option(
        "--encoding", default="utf-8", help="The encoding of text files; gbk for Chinese Excel."
    )
    @click.option(
        "--box-class",
        "box_classes",
        multiple=True,
        metavar="NAME",
        help="A class of boxes that are tooth marks, if it has another name.",
    )
    @wraps(callback)
    def call_with_label_source(**parameters: Any) -> None:
        values = {field.name: parameters.pop(field.name) for field in fields(LabelSource)}
        callback(labels=LabelSource(**values), **parameters)

    return call_with_label_source


def add_setup_options(callback: _Callback) -> _Callback:
    """Add the options of `up` and `setup`, and pass them as `setup_options: SetupOptions`."""

    @add_label_options
    @click.option(
        "--model", type=EXISTING_PATH, help="A saved model to pre-fill from the first photo."
    )
    @_choice_option(
        "--marked", help="A choice that means tooth-marked; repeat from mild to severe."
    )
    @_choice_option("--unmarked", help="A choice that means not tooth-marked.")
    @_choice_option("--unusable", help="A choice that means that the photo is of no use.")
    @click.option("--grades", is_flag=True, help="A new project asks none, mild or severe.")
    @max_wrong_option
    @click.option(
        "--second-reading/--no-second-reading",
        default=None,
        help="Two doctors read the audit sample, and a third settles disputes.",
    )
    @_language_option(help="The language of the output and of the project, even an existing one.")
    @wraps(callback)
    def call_with_setup_options(**parameters: Any) -> None:
        values = {field.name: parameters.pop(field.name) for field in fields(SetupOptions)}
        callback(setup_options=SetupOptions(**values), **parameters)

    return call_with_setup_options


def should_use_local_studio(settings: BackendSettings) -> bool:
    """Return whether `up` has created a Label Studio and the environment names no other one."""
    is_configured = bool({"studio_token", "studio_url"} & settings.model_fields_set)
    return not is_configured and (
        settings.login_file.exists() or settings.studio_directory.exists()
    )


def resolve_studio_settings(settings: BackendSettings) -> BackendSettings:
    """Return `settings`, with the URL and token of the local Label Studio if that is in use."""
    if should_use_local_studio(settings):
        return Login.load_or_create(settings.login_file).apply_to_settings(settings)
    return settings


def resolve_project_id(settings: BackendSettings, project_id: int | None) -> int:
    """Return `project_id` if it is given, or else the ID of the only project.

    Connected projects take precedence over disconnected ones.

    Raises:
        WsmialError: If `project_id` is None and there is not exactly one candidate.
    """
    if project_id:
        return project_id
    home = settings.ensure_home_directory()
    connected_ids = {status.project for status in read_statuses(home)}
    candidate_ids = sorted(
        connected_ids or {directory.project_id for directory in ProjectDirectory.list_all(home)}
    )
    if len(candidate_ids) != 1:
        hint = (
            msg("one of {projects}", projects=join_list(map(str, candidate_ids)))
            if candidate_ids
            else msg("the number in the project's address")
        )
        raise WsmialError(msg("Say which project with --project: {hint}.", hint=hint))
    return candidate_ids[0]


def read_required_labels(source: LabelSource, files: Mapping[str, Path]) -> LabelSet:
    """Read the labels for a command that cannot run without them, and print their notes.

    Args:
        source: The values of the label options.
        files: The photo files by name.

    Raises:
        click.UsageError: If the options name no source of labels.
    """
    label_set = source.read_labels(files, labels_required=True)
    if not source:
        hint = " ".join(label_set.notes) or "Give --labels FILE, or --labels-from-folders."
        raise click.UsageError(f"No labels were given. {hint}")
    for note in label_set.notes:
        print_notice(note)
    return label_set
