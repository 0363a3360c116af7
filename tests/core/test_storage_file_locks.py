"""Storage under simulated Windows sharing violations."""

from pathlib import Path

import pytest

from wsmial_core.storage import (
    VersionedDocument,
    read_cache_file,
    read_document,
    remove_file,
    write_cache_file,
    write_document,
)


def inject_permission_errors(monkeypatch, method_name, count):
    """Make a `Path` method fail `count` times, as on Windows while a process has the file open."""
    original_method, failures = getattr(Path, method_name), iter(range(count))

    def call_or_fail(*arguments, **options):
        if next(failures, None) is not None:
            raise PermissionError(13, "The file is being used by another process")
        return original_method(*arguments, **options)

    monkeypatch.setattr(Path, method_name, call_or_fail)


@pytest.mark.parametrize("method_name", ["replace", "read_bytes", "unlink"])
def test_storage__retries_transient_permission_errors(tmp_path, monkeypatch, method_name):
    path = tmp_path / "file"
    inject_permission_errors(monkeypatch, method_name, count=3)
    write_document(path, VersionedDocument())
    assert read_document(path, VersionedDocument) == VersionedDocument()
    inject_permission_errors(monkeypatch, method_name, count=3)
    write_cache_file(path, b"new")
    assert read_cache_file(path) == b"new"
    inject_permission_errors(monkeypatch, method_name, count=3)
    remove_file(path)
    assert not list(tmp_path.iterdir())


def test_write_cache_file__persistent_lock_leaves_only_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "file"
    write_cache_file(path, b"old")
    inject_permission_errors(monkeypatch, "replace", count=1000)
    with pytest.raises(PermissionError):
        write_cache_file(path, b"new")
    assert (read_cache_file(path), list(tmp_path.iterdir())) == (b"old", [path])
