"""Detection of a photo that is still being copied into the watched directory."""

import os

from ls_backend.project.watcher import _list_file_versions


def test_list_file_versions__detects_content_change_at_constant_size(tmp_path):
    """Windows gives a copied file its final size before it writes the content."""
    photo_path = tmp_path / "a.jpg"
    photo_path.write_bytes(bytes(5))
    os.utime(photo_path, (1, 1))
    previous_versions = _list_file_versions(tmp_path)
    photo_path.write_bytes(b"photo")
    assert len(previous_versions.keys() | _list_file_versions(tmp_path).keys()) == 2
