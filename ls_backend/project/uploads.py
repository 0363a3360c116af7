"""Creates the tasks of new photos, so that an interruption leaves no upload without a task."""

import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from ls_backend.annotations.types import Task
from ls_backend.label_config.schema import LabelSchema
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.state import ProjectDirectory
from ls_backend.studio.client import StudioClient
from wsmial_core.labels.matching import parse_upload_key
from wsmial_core.photos.decoding import decode_photo, get_exif_orientation, open_photo
from wsmial_core.storage import write_document

_BROWSER_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp", "BMP": "bmp"}
# Label Studio's random prefix and the content key, which every form of an upload's URL contains.
_UPLOAD_NAME = re.compile(r"[0-9a-f]{8}-[0-9a-f]{32}")


@dataclass(frozen=True)
class Upload:
    """A photo in a format that a browser displays as `decode_photo` decodes it."""

    file_name: str
    key: str
    """The content key of the original file, before any conversion."""
    suffix: str
    data: bytes

    @classmethod
    def from_file_content(cls, file_name: str, key: str, data: bytes) -> Self:
        """Convert a file's content if necessary, or raise `PhotoError` if it is not a photo."""
        image = open_photo(data)
        suffix = _BROWSER_SUFFIXES.get(image.format or "")
        # Browsers agree on the EXIF orientation only in JPEG.
        if suffix == "jpg":
            return cls(file_name, key, suffix, data)
        upright_image = decode_photo(data).image
        if suffix and get_exif_orientation(image) == 1:
            return cls(file_name, key, suffix, data)
        upright_image.save(buffer := io.BytesIO(), "JPEG", quality=97, subsampling=0)
        return cls(file_name, key, "jpg", buffer.getvalue())


class Uploader:
    """Uploads batches during one import. The caller holds the lock on `record`.

    A deleted task and an interrupted import both leave an upload without a task. To distinguish
    them, each batch is recorded before it is sent.

    Attributes:
        imported_keys: The photos that have a task, or whose task a user deleted.
    """

    def __init__(
        self,
        client: StudioClient,
        directory: ProjectDirectory,
        schema: LabelSchema,
        record: ImportRecord,
    ) -> None:
        self._client, self._directory, self._schema = client, directory, schema
        self._record, self.imported_keys = record, set[str]()
        self._unused_uploads: dict[str, tuple[str, int]] = {}

    def recover(self, tasks: Sequence[Task]) -> None:
        """Reconcile the record with the project's tasks and uploads. Call this first."""
        record = self._record
        names_by_key = {
            key: task.file_name for task in tasks if (key := record.get_upload_key(task))
        }
        # Label Studio creates a batch's tasks in one transaction, so one of them proves the rest.
        if names_by_key.keys().isdisjoint(record.pending_files.values()):
            record.orphan_keys.update(record.pending_files.values())
        else:
            self._commit_pending_files()
        record.pending_files = {}
        # Earlier formats, and a lost record, lack photos that have a task.
        unrecorded_keys = names_by_key.keys() - record.keys
        for key, name in reversed(names_by_key.items()):
            if key in unrecorded_keys:
                record.add_missing_photo(name, key)
        record.orphan_keys -= names_by_key.keys()
        missing_keys = record.keys - names_by_key.keys() - record.adopted
        if missing_keys or record.orphan_keys or record.has_untracked_uploads:
            self._find_unused_uploads(tasks, names_by_key)
        # Deleting a task leaves its upload behind. Restoring an older backup removes both.
        deleted_keys = missing_keys.intersection(self._unused_uploads) - record.orphan_keys
        self.imported_keys = {*names_by_key, *record.adopted, *deleted_keys}

    def upload_batch(self, batch: Collection[Upload]) -> None:
        """Create a task for each photo, and reuse the uploads of an interrupted import."""
        if not batch:
            return
        project_id, record = self._directory.project_id, self._record
        record.pending_files = {upload.file_name: upload.key for upload in batch}
        write_document(self._directory.import_file, record)
        paths_by_key: dict[str | None, str] = {}
        # Uploads are named by content, so that no character of a file name can break the URL.
        files = {}
        for upload in batch:
            if upload.key in self._unused_uploads:
                paths_by_key[upload.key] = self._unused_uploads.pop(upload.key)[0]
            else:
                files[f"{upload.key}.{upload.suffix}"] = upload.data
        for path in self._client.upload_files(project_id, files) if files else ():
            paths_by_key.setdefault(parse_upload_key(path), path)
        url_prefix = f"{self._client.get_sub_path()}/data"
        task_data = [
            self._schema.build_task_data(
                f"{url_prefix}/{paths_by_key[upload.key]}", {"file": upload.file_name}
            )
            for upload in batch
        ]
        self._client.import_tasks(project_id, task_data)
        self._commit_pending_files()

    def delete_orphans(self) -> None:
        """Delete the uploads of an interrupted import that this one has not reused."""
        for key in self._record.orphan_keys.intersection(self._unused_uploads):
            self._client.delete_upload(self._unused_uploads.pop(key)[1])
        self._record.orphan_keys.clear()

    def _commit_pending_files(self) -> None:
        record = self._record
        for name, key in record.pending_files.items():
            record.assign_name(name, key)
            record.orphan_keys.discard(key)
            self.imported_keys.add(key)
        record.pending_files = {}

    def _find_unused_uploads(self, tasks: Sequence[Task], task_keys: Collection[str]) -> None:
        """Index one upload for each key that has no task, and delete known surplus uploads."""
        record = self._record
        urls = (url for task in tasks for url in (task.image_url or "", *task.fields.values()))
        used_names = {name for url in urls for name in _UPLOAD_NAME.findall(url)}
        for path, upload_id in self._client.list_uploads(self._directory.project_id).items():
            key = parse_upload_key(path)
            if key is None or used_names.intersection(_UPLOAD_NAME.findall(path)):
                continue
            if key in task_keys:
                is_surplus = record.has_untracked_uploads
            else:
                is_surplus = key in record.orphan_keys and key in self._unused_uploads
                self._unused_uploads.setdefault(key, (path, upload_id))
            if is_surplus:
                self._client.delete_upload(upload_id)
        record.has_untracked_uploads = False
