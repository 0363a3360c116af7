"""Atomic, versioned and content-addressed files that only their owner can access."""

import hashlib
import logging
import os
import secrets
import zlib
from itertools import takewhile
from pathlib import Path

from pydantic import BaseModel, ValidationError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from wsmial_core.errors import DamagedFileError, NewerFormatError
from wsmial_core.messages import msg

PARTIAL_SUFFIX = ".partial"
"""The suffix of the temporary file that an atomic write renames."""
_PARTIAL_STEM_LENGTH = 16
_CHECKSUM_SIZE = 4
# Windows denies access to a file while a reader, a writer or a virus scanner has it open.
_retry_on_permission_error = retry(
    retry=retry_if_exception_type(PermissionError),
    stop=stop_after_attempt(8),
    wait=wait_exponential(0.01),
    reraise=True,
)


class VersionedDocument(BaseModel):
    """A JSON document. A subclass increments the default of `format` when its schema changes."""

    format: int = 1


def compute_content_key(data: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 hash of `data`."""
    return hashlib.sha256(data).hexdigest()[:32]


def make_private_directory(directory: Path) -> None:
    """Create `directory` and its missing parents with mode 0o700."""
    # `mkdir(parents=True)` would create the parents with the default mode.
    missing_paths = list(takewhile(lambda path: not path.is_dir(), (directory, *directory.parents)))
    for path in reversed(missing_paths):
        path.mkdir(mode=0o700, exist_ok=True)


def write_private_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace a file atomically, so that a crash or a full disk leaves the previous content.

    Args:
        path: The destination. It gets mode 0o600, and missing parent directories are created.
        data: The new content.
        durable: Whether to call `fsync`. Pass False for a file that can be recomputed.
    """
    make_private_directory(path.parent)
    # On Windows, `mkstemp` retries with new names indefinitely in an unwritable directory.
    temporary_path = path.with_name(secrets.token_hex(_PARTIAL_STEM_LENGTH // 2) + PARTIAL_SUFFIX)
    temporary_path.touch(mode=0o600, exist_ok=False)
    try:
        with temporary_path.open("r+b") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    finally:
        remove_file(temporary_path)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files that a killed `write_private_file` left in `directory`."""
    for path in directory.glob("[0-9a-f]" * _PARTIAL_STEM_LENGTH + PARTIAL_SUFFIX):
        remove_file(path)


@_retry_on_permission_error
def remove_file(path: Path) -> None:
    """Remove the file at `path` if it exists."""
    path.unlink(missing_ok=True)


@_retry_on_permission_error
def _replace_file(source: Path, target: Path) -> None:
    source.replace(target)


@_retry_on_permission_error
def _read_bytes(path: Path) -> bytes:
    return path.read_bytes()


def write_cache_file(path: Path, data: bytes) -> None:
    """Write `data` atomically, prefixed with its CRC-32 checksum."""
    write_private_file(path, _compute_checksum(data) + data, durable=False)


def read_cache_file(path: Path) -> bytes | None:
    """Return the data of a cache file, or None if it is missing or fails its checksum."""
    try:
        content = _read_bytes(path)
    except FileNotFoundError:
        return None
    checksum, data = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    if _compute_checksum(data) == checksum:
        return data
    logging.getLogger(__name__).warning(
        msg("{path} was damaged and will be computed again.", path=path)
    )
    return None


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_SIZE)


def write_document(path: Path, document: VersionedDocument, *, durable: bool = True) -> None:
    """Write `document` as JSON with `write_private_file`."""
    write_private_file(path, document.model_dump_json().encode(), durable=durable)


def read_document_or_default[Document: VersionedDocument](
    path: Path, document_type: type[Document]
) -> Document:
    """Read a document, or return `document_type()` if `path` does not exist."""
    return read_document(path, document_type) if path.exists() else document_type()


def read_document[Document: VersionedDocument](
    path: Path, document_type: type[Document]
) -> Document:
    """Read a JSON document in the current format of `document_type`, or in an older format.

    Raises:
        NewerFormatError: The stored `format` is greater than that of `document_type`.
        DamagedFileError: The content fails validation.
    """
    data = _read_bytes(path)
    current_format = document_type.model_fields["format"].default
    try:
        stored_format = VersionedDocument.model_validate_json(data).format
        if stored_format > current_format:
            raise NewerFormatError(
                msg(
                    "{path} has format {version}, from a newer wsmial. Upgrade wsmial to open it.",
                    path=path,
                    version=stored_format,
                )
            )
        # Validators migrate older formats, so the result always has the current format.
        return document_type.model_validate_json(data).model_copy(update={"format": current_format})
    except ValidationError as error:
        raise DamagedFileError(
            msg(
                "{path} is damaged. Restore it from a backup, or delete it to start it afresh.",
                path=path,
            )
        ) from error
