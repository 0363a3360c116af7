"""The migration of imported.json."""

import json

import pytest

from ls_backend.annotations.types import Task
from ls_backend.project.import_record import ImportRecord, edit_import_record
from ls_backend.project.snapshot import PhotoRef
from tests.support.snapshots import make_key, make_snapshot
from wsmial_core.storage import read_document

FILES = {"a.jpg": make_key(1), "copy.jpg": make_key(1), "b.jpg": make_key(2)}
FORMAT_2_FIELDS = {
    "source": "/photos",
    "adopted": [make_key(2)],
    "failed": {"page.jpg": "It is not a photo."},
    "patients": {"a.jpg": "P1", "copy.jpg": "P9", "b.jpg": "P2", "web.jpg": "P3"},
    "patient_field": None,
}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_edit_import_record__migrates_files_and_patients(tmp_path, version):
    fields = FORMAT_2_FIELDS if version > 1 else {}
    (path := tmp_path / "imported.json").write_text(
        json.dumps({"format": version, "files": FILES, **fields})
    )
    tasks = [
        Task(1, f"/data/upload/7/0123abcd-{make_key(1)}.jpg", "a.jpg"),
        Task(2, "/data/upload/7/0123abcd-b.jpg", "b.jpg"),
        Task(3, "https://photos.invalid/web.jpg", "web.jpg"),
    ]
    expected = dict.fromkeys([*FILES, "web.jpg"]) | fields.get("patients", {})

    with edit_import_record(path) as record_before_write:
        pass

    assert json.loads(path.read_text())["format"] == 4
    for record in (record_before_write, read_document(path, ImportRecord)):
        files = make_snapshot(tasks, import_record=record).list_files()
        assert {file.name: file.patient for file in files} == expected
        assert (record.source, record.failed) == (fields.get("source"), fields.get("failed", {}))
        assert record.has_untracked_uploads


def test_retain_names__removes_the_old_name_that_format_3_kept_after_a_rename():
    files = {"old.jpg": make_key(1), "new.jpg": make_key(1)}
    record = ImportRecord(format=3, files=files, patients={"old.jpg": "P1"})
    record.retain_names({"new.jpg"})
    task = Task(1, f"/data/upload/7/0123abcd-{make_key(1)}.jpg", "old.jpg")
    photo = PhotoRef.from_task(task, record)
    assert (photo.file_names, photo.patient) == (("new.jpg",), "P1")


def test_retain_names__keeps_a_failed_file_that_exists_in_another_directory(tmp_path):
    (tmp_path / "kept.jpg").touch()
    paths = {name: str(tmp_path / name) for name in ("kept.jpg", "removed.jpg")}
    record = ImportRecord(failed=dict.fromkeys(paths, "It is not a photo."), failed_paths=paths)
    record.retain_names({"a.jpg"})
    assert list(record.failed) == ["kept.jpg"]
