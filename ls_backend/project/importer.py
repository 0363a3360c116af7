"""Imports a directory's photos, and existing labels, into a project."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from ls_backend.annotations.parser import parse_task
from ls_backend.annotations.results import build_imported_result
from ls_backend.annotations.types import Task, compute_consensus
from ls_backend.label_config.schema import LabelSchema
from ls_backend.progress import ProgressBar, hide_progress
from ls_backend.project.catalog import PhotoCatalog, download_key
from ls_backend.project.import_record import ImportRecord, edit_import_record, format_path
from ls_backend.project.photo_index import read_latest_photo_index
from ls_backend.project.state import ProjectDirectory
from ls_backend.project.uploads import Upload, Uploader
from ls_backend.studio.client import StudioClient
from ls_backend.studio.downloads import Downloader
from wsmial_core.errors import PhotoError, WsmialError
from wsmial_core.labels.vocabulary import Label
from wsmial_core.messages import format_truncated_list, msg
from wsmial_core.photos.folder import read_photo_file
from wsmial_core.storage import compute_content_key

# By default, Label Studio accepts 100 files and 250 MB in one request.
_MAX_BATCH_FILES, _MAX_BATCH_BYTES = 90, 40_000_000


class Importer:
    """Creates tasks and annotations, and records them in the project's `ImportRecord`.

    Args:
        notify: Receives a message for each file or label that is not imported.
    """

    def __init__(
        self,
        client: StudioClient,
        directory: ProjectDirectory,
        schema: LabelSchema,
        notify: Callable[[str], None],
        progress_bar: ProgressBar = hide_progress,
    ) -> None:
        self._client, self._directory, self._schema = client, directory, schema
        self._notify, self._progress_bar = notify, progress_bar
        self._downloader = Downloader(client, client.url)

    def build_catalog(
        self,
        files: Mapping[str, Path],
        table_fingerprint: str | None = None,
        *,
        include_former_names: bool = True,
    ) -> PhotoCatalog:
        """Name the project's photos and `files` for a label source. See `PhotoCatalog`."""
        return PhotoCatalog(
            self._fetch_tasks(),
            self._directory.read_import_record(),
            files,
            index=read_latest_photo_index(self._directory),
            downloader=self._downloader,
            table_fingerprint=table_fingerprint,
            include_former_names=include_former_names,
        )

    def add_photos(
        self, photos: Mapping[str, Path], existing_names: Collection[str] | None = None
    ) -> int:
        """Create one task for each new content, and return the number created.

        A photo whose task was deleted in Label Studio is not imported again.

        Args:
            photos: The files to import, by name.
            existing_names: All names in the directory, if `photos` is only a part of it.
        """
        with edit_import_record(self._directory.import_file) as record:
            tasks = self._fetch_tasks()
            uploader = Uploader(self._client, self._directory, self._schema, record)
            uploader.recover(tasks)
            self._bind_patients_to_tasks(record, tasks)
            created_count, batch, keys_by_name = 0, list[Upload](), dict[str, str]()
            try:
                for upload in self._iterate_uploads(photos, tasks, record, uploader, keys_by_name):
                    batch.append(upload)
                    created_count += 1
                    byte_count = sum(len(upload.data) for upload in batch)
                    if len(batch) >= _MAX_BATCH_FILES or byte_count >= _MAX_BATCH_BYTES:
                        uploader.upload_batch(batch)
                        batch = []
                uploader.upload_batch(batch)
            finally:
                for name, key in keys_by_name.items():
                    if key in uploader.imported_keys:
                        record.assign_name(name, key)
            record.retain_names(photos.keys() if existing_names is None else existing_names)
            uploader.delete_orphans()
        return created_count

    def add_patients(
        self, patients: Mapping[str, str], patient_field: str | None, catalog: PhotoCatalog
    ) -> None:
        """Record patient ids by name in `catalog` and, unless None, the task field for them."""
        with edit_import_record(self._directory.import_file) as record:
            self._bind_patients_to_tasks(record, catalog.tasks)
            patients_by_photo: dict[str, dict[str, str]] = defaultdict(dict)
            for name, patient in patients.items():
                if photo_id := catalog.get_photo_id(name, record):
                    patients_by_photo[photo_id][name] = patient
                else:  # The file could not be imported, and may be repaired later.
                    record.patients[name] = patient
            record.photo_patients |= patients_by_photo
            if patient_field is not None:
                record.patient_field = patient_field

    def record_table(
        self, table_fingerprint: str, names: Collection[str], catalog: PhotoCatalog
    ) -> None:
        """Record that a label file with rows for `names` was imported, and report outdated rows."""
        with edit_import_record(self._directory.import_file) as record:
            if table_fingerprint not in record.tables:
                record.tables.append(table_fingerprint)
        if outdated_names := sorted(name for name in names if catalog.is_outdated(name, record)):
            self._notify(
                msg(
                    "{count} files were replaced after the table was imported, so their rows stay "
                    "with the earlier photos: {names}. To apply the rows to the new photos, save "
                    "the table again.",
                    count=len(outdated_names),
                    names=format_truncated_list(outdated_names),
                )
            )

    def add_labels(self, labels: Mapping[str, Label], catalog: PhotoCatalog | None = None) -> int:
        """Annotate the photos that no person has annotated, and return their number.

        Args:
            labels: The labels by name.
            catalog: Defines the names. By default, they are those of the imported photos.

        Raises:
            WsmialError: Two files with the same content have different labels.
        """
        catalog, record = catalog or self.build_catalog({}), self._directory.read_import_record()
        tasks_by_photo = catalog.group_tasks(self._fetch_tasks(), record)
        file_names_by_task: dict[int, str] = {}
        for name, label in labels.items():
            tasks = tasks_by_photo.get(catalog.get_photo_id(name, record) or "", [])
            annotations = [annotation for task in tasks for annotation in task.annotations]
            task = min(tasks, key=lambda task: not task.annotations, default=None)
            if task is None:
                self._notify(msg("Left out the label of {name}, which has no task.", name=name))
            elif consensus := compute_consensus(annotations):
                if consensus.kind != label.kind or label.grade not in (None, consensus.grade):
                    self._notify(
                        msg(
                            "Kept Label Studio's answer for {name}, which differs from the table. "
                            "To correct it, open task {task} there.",
                            name=name,
                            task=task.id,
                        )
                    )
            elif labels[file_names_by_task.setdefault(task.id, name)] != label:
                raise WsmialError(
                    msg(
                        "{name} and {other} are the same photo with different labels. Correct "
                        "one row, and run setup again.",
                        name=name,
                        other=file_names_by_task[task.id],
                    )
                )
        count = len(file_names_by_task)
        for task_id in self._progress_bar(file_names_by_task, msg("Adding labels"), count):
            result = build_imported_result(labels[file_names_by_task[task_id]], self._schema)
            self._client.create_annotation(task_id, result)
        return count

    def _fetch_tasks(self) -> list[Task]:
        tasks_json = self._client.list_tasks(self._directory.project_id)
        return [parse_task(task_json, self._schema) for task_json in tasks_json]

    def _iterate_uploads(
        self,
        photos: Mapping[str, Path],
        tasks: Sequence[Task],
        record: ImportRecord,
        uploader: Uploader,
        keys_by_name: dict[str, str],
    ) -> Iterator[Upload]:
        """Yield each new content once, and fill `keys_by_name` for all readable files."""
        foreign_tasks, yielded_keys = defaultdict[str, list[Task]](list), set[str]()
        for task in tasks:
            if task.image_url and not record.get_upload_key(task):
                foreign_tasks[PurePosixPath(task.file_name).name].append(task)
        for name, path in self._progress_bar(photos.items(), msg("Importing"), len(photos)):
            try:
                data = read_photo_file(path)
                key = keys_by_name[name] = compute_content_key(data)
                if key in uploader.imported_keys or key in yielded_keys:
                    continue
                # The key of a task that another program created is known only after a download.
                for task in foreign_tasks.pop(PurePosixPath(name).name, ()):
                    if foreign_key := download_key(self._downloader, task):
                        record.adopted.add(foreign_key)
                        uploader.imported_keys.add(foreign_key)
                if key not in uploader.imported_keys:
                    upload = Upload.from_file_content(name, key, data)
                    yielded_keys.add(key)
                    yield upload
            except PhotoError as error:
                self._notify(msg("Left out {name}: {error}", name=name, error=error))
                record.failed[name] = str(error)
                record.failed_paths[name] = format_path(path.absolute())
                if name in keys_by_name:
                    record.release_name(name)

    @staticmethod
    def _bind_patients_to_tasks(record: ImportRecord, tasks: Sequence[Task]) -> None:
        """Attach the patients that earlier formats stored by name to other programs' tasks."""
        for task in reversed(tasks) if record.patients else ():
            if not (record.get_upload_key(task) or task.file_name in record.failed):
                record.bind_patient(task.file_name, task.url_hash)
