"""Builds a project's export files, for `wsmial export` and for the status page's download."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from zipfile import ZIP_DEFLATED, ZipFile

from ls_backend.export.inputs import ExportInput, collect_export_inputs
from ls_backend.export.report import REPORT_FILE_NAME, render_report
from ls_backend.export.rows import ExportRow, build_rows
from ls_backend.export.tables import TABLE_FILE_NAMES, serialize_tables
from ls_backend.export.writer import FileContent
from ls_backend.export.yolo import YOLO_FILE_NAMES, build_yolo_files
from ls_backend.i18n import Language
from ls_backend.progress import ProgressBar, hide_progress
from ls_backend.project.connection import find_backend
from ls_backend.project.learner import Learner, configure_threads
from ls_backend.project.serving import apply_worker_settings
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.sync import ProjectSync
from ls_backend.settings import BackendSettings
from ls_backend.studio.client import StudioClient
from ls_backend.studio.downloads import Downloader
from wsmial_core.errors import DamagedFileError, PhotoError
from wsmial_core.model_files import MANIFEST_NAME, serialize_model


@dataclass(frozen=True)
class Export:
    """A project's export, in memory.

    Attributes:
        files: The content of each file, by relative POSIX path.
        rows: One row per photo file.
        inputs: The input of each row.
        has_model: Whether `files` includes a trusted model, which labeled the remaining rows.
        snapshot: The project's state at the time of the export.
        directory: The project's directory in the backend's home.
    """

    files: Mapping[str, bytes]
    rows: Sequence[ExportRow]
    inputs: Sequence[ExportInput]
    has_model: bool
    snapshot: Snapshot
    directory: ProjectDirectory

    def to_zip(self) -> bytes:
        """Return `files` as a ZIP archive."""
        with ZipFile(buffer := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
            for name, content in self.files.items():
                archive.writestr(name, content)
        return buffer.getvalue()


def list_export_file_names(*, include_yolo: bool) -> list[str]:
    """List the paths that are known before an export is built, for `check_writable`."""
    yolo_names = YOLO_FILE_NAMES if include_yolo else ()
    return [*TABLE_FILE_NAMES, REPORT_FILE_NAME, f"model/{MANIFEST_NAME}", *yolo_names]


def build_export(
    settings: BackendSettings,
    project_id: int,
    language: Language,
    progress_bar: ProgressBar = hide_progress,
) -> Export:
    """Fetch a project's tasks, and build its tables, report and model files.

    Only files are shared with the project's worker, so the backend does not have to be running.

    Args:
        settings: Locate Label Studio and the home directory.
        project_id: The Label Studio project.
        language: The language of the workbook and the report.
        progress_bar: Reports one step per photo whose features are not cached.
    """
    client = StudioClient.from_settings(settings)
    project, annotator_names = client.get_project(project_id), client.get_user_names()
    studio_version = client.get_version()
    directory = ProjectDirectory.from_project(settings.ensure_home_directory(), project)
    settings = apply_worker_settings(settings, directory)
    sync = ProjectSync(client, settings, directory)
    backend, store = find_backend(client, project_id), sync.photo_cache.store
    configure_threads(settings)

    def predict_files() -> tuple[Snapshot, Learner, list[ExportInput]]:
        snapshot = sync.build_complete_snapshot(project, backend, progress_bar)
        learner = Learner(directory, store, settings)
        learner.reproduce_round(snapshot)
        return snapshot, learner, collect_export_inputs(snapshot, learner.round, store)

    try:
        snapshot, learner, inputs = predict_files()
    except DamagedFileError:  # A check in advance would load every photo's features twice.
        sync.photo_cache.evict_damaged()
        snapshot, learner, inputs = predict_files()
    rows = build_rows(inputs, snapshot.schema, annotator_names)
    files = serialize_tables(rows, snapshot.schema, annotator_names, language)
    files[REPORT_FILE_NAME] = render_report(
        snapshot,
        learner.round,
        inputs,
        rows,
        annotator_names,
        title=project.title,
        studio_version=studio_version,
        language=language,
    )
    if model := learner.trusted_model:
        files |= {f"model/{name}": data for name, data in serialize_model(model).items()}
    return Export(files, rows, inputs, model is not None, snapshot, directory)


@contextmanager
def stage_yolo_dataset(
    settings: BackendSettings,
    export: Export,
    *,
    warn: Callable[[str], None],
    progress_bar: ProgressBar = hide_progress,
) -> Iterator[dict[str, FileContent]]:
    """Download the export's photos, and yield the YOLO files for `OutputWriter`.

    The images can be read until the context exits. They are staged in one `TemporaryFile`, which
    the operating system deletes even if the process is killed.

    Args:
        settings: Locate Label Studio.
        export: The result of `build_export`.
        warn: Receives a message if photos are missing or the set is not usable for training.
        progress_bar: Reports one step per image.
    """
    client, snapshot = StudioClient.from_settings(settings), export.snapshot
    downloader = Downloader(client, settings.browser_url)

    def fetch_photo(task_id: int) -> bytes:
        try:
            return downloader.fetch_photo(task_id, snapshot.tasks[task_id].image_url or "")
        except PhotoError:
            client.check_token()  # Raises if Label Studio, not the photo, caused the failure.
            raise

    with TemporaryFile(dir=export.directory.cache) as file, ZipFile(file, "w") as staging_archive:
        yield build_yolo_files(
            export.inputs,
            export.rows,
            keys_by_task_id={task_id: photo.key for task_id, photo in snapshot.photos.items()},
            fetch_photo=fetch_photo,
            staging_archive=staging_archive,
            warn=warn,
            progress_bar=progress_bar,
        )
