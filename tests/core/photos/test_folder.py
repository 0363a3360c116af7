"""Listing of photo files."""

import os
import sys

import pytest
from PIL import Image

from wsmial_core.errors import PhotoError
from wsmial_core.photos.folder import describe_unread_files, list_photos, read_photo_file


def test_list_photos__lists_unreadable_directory_as_unreadable_file(tmp_path, monkeypatch):
    def deny_ward_directory(path, scandir=os.scandir):  # File modes do not restrict root.
        if path.endswith("ward"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    (tmp_path / "ward").mkdir()
    (tmp_path / "a.jpg").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_ward_directory)
        photos = list_photos(tmp_path)
    assert list(photos) == ["a.jpg", "ward"]
    with pytest.raises(PhotoError, match="cannot be opened"):
        read_photo_file(photos["ward"])


def test_list_photos__skips_hidden_and_system_files(tmp_path):
    for name in ["A.JPG", "x/a.jpg", "y/a.jpg", "._a.jpg", "Thumbs.db", "__MACOSX/b.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(list_photos(tmp_path)) == ["A.JPG", "x/a.jpg", "y/a.jpg"]


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems reject these names")
def test_list_photos__gives_each_file_a_distinct_valid_name(tmp_path):
    contents_by_name = {
        "病房/舌象.jpg": "病房/".encode() + "舌象.jpg".encode("gbk"),
        "caf%E9.jpg": "café.jpg".encode("latin-1"),
        "舌.jpg": "舌.jpg".encode(),
        "%C9%E0.jpg": "舌.jpg".encode("gbk"),
    }
    (tmp_path / "病房").mkdir()
    for raw_name in contents_by_name.values():
        (tmp_path / os.fsdecode(raw_name)).write_bytes(raw_name)
    actual = {name: path.read_bytes() for name, path in list_photos(tmp_path).items()}
    assert actual == contents_by_name


def test_describe_unread_files__counts_unsupported_files_and_additional_pages(tmp_path):
    for name in ["a.mpo", "camera.HIF", "scan.dcm", "IM0001", "labels.csv", "Thumbs.db", "bad.tif"]:
        (tmp_path / name).touch()
    page = Image.new("RGB", (40, 40))
    page.save(tmp_path / "one.tif")
    page.save(tmp_path / "two.tif", save_all=True, append_images=[page])
    assert list(list_photos(tmp_path)) == ["a.mpo", "bad.tif", "camera.HIF", "one.tif", "two.tif"]
    format_note, page_note = describe_unread_files(tmp_path)
    assert "2 files that are not in a supported photo format: IM0001, scan.dcm." in format_note
    assert "1 TIFF files is read: two.tif." in page_note
