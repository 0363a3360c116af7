"""Writing into a directory that may hold other files."""

import os

import pytest

from ls_backend.export import writer as writer_module
from ls_backend.export.writer import OutputWriter
from ls_backend.migrations import move_legacy_export
from wsmial_core.errors import WsmialError
from wsmial_core.storage import write_private_file


@pytest.fixture
def writer(tmp_path):
    return OutputWriter(tmp_path, "export")


def read_contents(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("[!.]*")
        if path.is_file()
    }


def test_write_files__removes_only_own_unedited_stale_files(writer, tmp_path):
    (tmp_path / "notes.partial").write_bytes(b"user")
    OutputWriter(tmp_path, "simulate").write_files({"curve.png": b"plot"})
    writer.write_files({"labels.csv": b"1", "x.txt": b"1", "model/old.safetensors": lambda: b"1"})
    assert (tmp_path / "model/old.safetensors").read_bytes() == b"1"
    (tmp_path / "x.txt").write_bytes(b"edited")
    (tmp_path / "model/0123456789abcdef.partial").write_bytes(b"left by a kill")
    writer.check_writable(["labels.csv"])
    writer.write_files({"labels.csv": b"2"}, remove_stale=True)
    assert read_contents(tmp_path) == {
        "labels.csv": b"2",
        "notes.partial": b"user",
        "curve.png": b"plot",
        "x.txt": b"edited",
    }
    assert not (tmp_path / "model").exists()


def test_check_writable__refuses_symbolic_link_and_file_of_another_command(writer, tmp_path):
    writer.write_files({"a.png": b"1"})
    (tmp_path / "link.png").symlink_to(tmp_path / "missing")
    with pytest.raises(WsmialError, match=r"a.png is not known.*link.png is not known.*--plot"):
        OutputWriter(tmp_path, "simulate").check_writable(["a.png", "link.png"])


def test_check_writable__refuses_directory_without_permission(writer, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Mode bits do not restrict root.
    with pytest.raises(WsmialError, match="no permission"):
        writer.check_writable(["model/model.json"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("coco.json", "was changed"),
        ("labels.csv", "is not known to be from `wsmial export`"),
        ("model/model.json", "is not known to be from `wsmial export`"),
        ("model", "is a file"),
    ],
)
def test_write_files__writes_nothing_if_file_is_foreign_or_edited(writer, tmp_path, name, cause):
    writer.write_files({"coco.json": b"1", "labels.xlsx": b"1"})
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"user")
    expected_contents = read_contents(tmp_path)
    files = dict.fromkeys(["labels.xlsx", "coco.json", "labels.csv", "model/model.json"], b"2")
    for function in (writer.check_writable, writer.write_files):
        with pytest.raises(WsmialError, match=f"{name} {cause}.*--out"):
            function(files)
    assert read_contents(tmp_path) == expected_contents


def test_write_files__can_be_repeated_after_partial_failure(writer, tmp_path, monkeypatch):
    def write_unless_locked(path, data):
        if path.name == "labels.xlsx":
            raise PermissionError
        write_private_file(path, data)

    names = ["labels.csv", "labels.xlsx"]
    writer.write_files(dict.fromkeys(names, b"1"))
    with monkeypatch.context() as patch:
        patch.setattr(writer_module, "write_private_file", write_unless_locked)
        with pytest.raises(WsmialError, match="open in Excel"):
            writer.write_files(dict.fromkeys(names, b"2"))
    writer.write_files(dict.fromkeys(names, b"3"))
    assert read_contents(tmp_path) == dict.fromkeys(names, b"3")


def test_move_legacy_export__moves_first_release_export_but_not_user_table(writer, tmp_path):
    (tmp_path / "coco.json").write_text("{}")
    (tmp_path / "labels.csv").write_text("file,label\n")
    assert move_legacy_export(tmp_path, writer.record_path.name) is None
    legacy_table = "file,label,probability,source,boxes,task,note\r\na.jpg,marked\r\n"
    (tmp_path / "labels.csv").write_bytes(legacy_table.encode("utf-8-sig"))
    backup_directory = move_legacy_export(tmp_path, writer.record_path.name)
    writer.write_files({"labels.csv": b"new", "coco.json": b"[]"})
    assert (backup_directory / "labels.csv").read_bytes() == legacy_table.encode("utf-8-sig")
