"""Finds or creates a project, and applies the options of `wsmial setup` and `wsmial up` to it."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ls_backend.datasets.loader import LabelSource
from ls_backend.i18n import detect_system_language
from ls_backend.label_config.defaults import build_default_config, is_default_config
from ls_backend.label_config.mapping import ChoiceMapping
from ls_backend.label_config.parser import ConfigError
from ls_backend.label_config.schema import LabelSchema, parse_schema
from ls_backend.progress import ProgressBar, hide_progress
from ls_backend.project import connection
from ls_backend.project.catalog import compute_table_fingerprint
from ls_backend.project.discovery import create_project, find_project, record_source
from ls_backend.project.importer import Importer
from ls_backend.project.options import serialize_extra_params, update_project_options
from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import MODEL_VERSION, Project
from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoSource
from wsmial_core.labels.vocabulary import Label, LabelKind, normalize_text
from wsmial_core.labels.votes import LabelSet
from wsmial_core.messages import format_truncated_list, join_lines, join_list, msg
from wsmial_core.patients import conflicting_patients
from wsmial_core.photos.folder import describe_unread_files, list_photos
from wsmial_core.settings import PRESETS
lazy from wsmial_core.model_files import load_model, save_model

FIRST_RANKING_TIMEOUT_SECONDS = 60
NO_BACKEND_URL_MESSAGE = msg(
    "Say where Label Studio reaches the backend: --backend-url http://127.0.0.1:9090"
)


@dataclass(frozen=True)
class SetupOptions:
    """The options that `setup` and `up` share. None leaves a project's option unchanged."""

    labels: LabelSource = field(default_factory=LabelSource)
    model: Path | None = None
    marked: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()
    unusable: tuple[str, ...] = ()
    grades: bool = False
    max_wrong: float | None = None
    second_reading: bool | None = None
    language: str | None = None

    @property
    def mapping(self) -> ChoiceMapping:
        return ChoiceMapping(self.marked, self.unmarked, self.unusable)


def get_or_create_project(
    settings: BackendSettings,
    photos: Path | None,
    options: SetupOptions,
    notify: Callable[[str], None],
) -> Project:
    """Return the project of the directory `photos`, creating it on the first call."""
    client, home = StudioClient.from_settings(settings), settings.ensure_home_directory()
    source, files = (photos.resolve(), list_photos(photos)) if photos else (None, {})
    if (project := find_project(client, home, source, files, notify)) is None:
        language = options.language or detect_system_language()
        label_config = build_default_config(language, options.grades)
        # Invalid labels must fail before anything is created.
        _read_labels(options.labels, files, parse_schema(label_config, options.mapping), ())
        project = create_project(client, source, label_config, language)
    record_source(ProjectDirectory.from_project(home, project), source)
    return project


def configure_project(
    settings: BackendSettings,
    project: Project,
    photos: Path | None,
    backend_url: str | None,
    options: SetupOptions,
    notify: Callable[[str], None],
    *,
    progress_bar: ProgressBar = hide_progress,
    is_adopting: bool = False,
) -> None:
    """Import photos and labels, and connect the backend. Repeating the call is safe.

    Args:
        backend_url: Where Label Studio reaches the backend, or None to keep the recorded URL.
        notify: Receives messages for the user.
        is_adopting: Whether the user created the project, and so should be told which of its
            settings change.
    """
    client, files = StudioClient.from_settings(settings), list_photos(photos) if photos else {}
    backend_url = backend_url and backend_url.rstrip("/")
    backend = connection.find_backend(client, project.id, backend_url)
    if not (backend_url := backend_url or (backend.url.rstrip("/") if backend else None)):
        raise WsmialError(NO_BACKEND_URL_MESSAGE)
    directory = ProjectDirectory.from_project(settings.ensure_home_directory(), project)
    project = connection.update_project_texts(client, project.id, directory, options.language)
    if options.language and not is_default_config(project.label_config):
        notify(msg("The form is your own, so it is left in its language."))
    mapping = connection.get_choice_mapping(backend).merge(options.mapping)
    schema = parse_schema(
        project.label_config, mapping, directory.read_state().readings, project.id
    )
    schema.validate_choices(project.id)
    notify(join_lines(schema.describe_choices()))
    if options.grades and not schema.grades:
        notify(
            msg("--grades is for a new project. Add grades under Settings > Labeling Interface.")
        )
    importer = Importer(client, directory, schema, notify, progress_bar)
    source = options.labels
    table_fingerprint = compute_table_fingerprint(source.labels) if source.labels else None
    # A photo that was moved out of a class directory no longer has that directory's label.
    catalog = importer.build_catalog(
        files, table_fingerprint, include_former_names=not source.from_directories
    )
    task_fields = {field_name for task in catalog.tasks for field_name in task.fields}
    label_set, patient_field = _read_labels(source, catalog.sources, schema, task_fields)
    if options.model:
        _install_initial_model(settings, options.model, directory)

    connection.record_connection(project, directory)
    if photos:
        new_count = importer.add_photos(files)
        notify(msg("Imported {new} new photos, of {count} files.", new=new_count, count=len(files)))
        for note in describe_unread_files(photos):
            notify(note)
    importer.add_patients(label_set.patients, patient_field, catalog)
    _report_label_notes(label_set, schema, notify)
    if labels := _collect_labels(label_set):
        notify(msg("Added {count} labels.", count=importer.add_labels(labels, catalog)))
    if table_fingerprint:
        importer.record_table(table_fingerprint, {*labels, *label_set.patients}, catalog)

    project_options = update_project_options(
        backend, notify, max_wrong=options.max_wrong, second_reading=options.second_reading
    )
    extra_params = serialize_extra_params(mapping, project_options)
    backend_id = connection.register_backend(
        client, settings, project.id, backend, url=backend_url, extra_params=extra_params
    )
    changes = connection.apply_required_settings(client, project, directory)
    client.start_training(backend_id)  # The choice mapping or the initial model may be new.
    if changes and is_adopting:
        changes.append(f"model_version: {project.model_version or None} -> {MODEL_VERSION}")
        notify(msg("Changed these project settings:\n  {changes}", changes="\n  ".join(changes)))
        notify(msg("To restore them: wsmial disconnect --project {project}", project=project.id))


def wait_until_ranked(client: StudioClient, project_id: int) -> bool:
    """Wait for the first ranking, before which Label Studio serves tasks at random.

    Returns:
        False if `FIRST_RANKING_TIMEOUT_SECONDS` passed first.
    """
    deadline = time.monotonic() + FIRST_RANKING_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        project = client.get_project(project_id)
        is_finished = project.finished_task_number == project.task_number
        has_predictions = project.total_predictions_number >= project.task_number
        if is_finished or (has_predictions and project.model_version == MODEL_VERSION):
            return True
        time.sleep(0.5)
    return False


def _read_labels(
    source: LabelSource,
    photos: Mapping[str, PhotoSource],
    schema: LabelSchema,
    task_fields: Collection[str],
) -> tuple[LabelSet, str | None]:
    """Return the labels, and the task field that --patient-column names, if it names one."""
    patient_field, column = None, source.patient_column
    if column and normalize_text(column) in map(normalize_text, task_fields):
        patient_field, source = column, replace(source, patient_column=None)
    elif column and not source.labels:
        raise WsmialError(
            msg(
                "No task has the field {field!r}; they have: {fields}. Give --patient-column one "
                "of those, or give a table with --labels.",
                field=column,
                fields=join_list(sorted(task_fields)) or msg("none"),
            )
        )
    label_set = source.read_labels(photos, schema.vocabulary)
    if label_set.has_labels and schema.question is None:
        raise ConfigError(
            msg("This project has no Choices to hold labels. Add them, or omit --labels.")
        )
    return label_set, patient_field


def _report_label_notes(
    label_set: LabelSet, schema: LabelSchema, notify: Callable[[str], None]
) -> None:
    for note in label_set.notes:
        notify(note)
    for patient, file_names in conflicting_patients(label_set.labels, label_set.patients).items():
        notify(
            msg(
                "The photos of patient {patient} have different labels: {files}.",
                patient=patient,
                files=format_truncated_list(file_names),
            )
        )
    if label_set.grades and not schema.grades:
        notify(
            msg("The form asks no grade, so the grades are exported but not learned. See --grades.")
        )


def _collect_labels(label_set: LabelSet) -> dict[str, Label]:
    kinds = {name: LabelKind.from_marked(marked) for name, marked in label_set.labels.items()}
    kinds |= dict.fromkeys(label_set.unusable, LabelKind.UNUSABLE)
    return {name: Label(kind, label_set.grades.get(name)) for name, kind in kinds.items()}


def _install_initial_model(
    settings: BackendSettings, model_directory: Path, directory: ProjectDirectory
) -> None:
    model = load_model(model_directory, settings.weights)
    if model.settings.backbone != PRESETS[settings.preset].backbone:
        raise WsmialError(
            msg(
                "{model} was trained with another preset. Set WSMIAL_PRESET to that one.",
                model=model_directory,
            )
        )
    if not model.trusted:
        raise WsmialError(
            msg(
                "{model} does no better than guessing. Train it on more labels first.",
                model=model_directory,
            )
        )
    save_model(model, directory.initial_model)
