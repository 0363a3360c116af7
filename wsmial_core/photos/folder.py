"""Lists and reads photo files."""

import os
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from wsmial_core.errors import PhotoError, WsmialError
from wsmial_core.messages import format_truncated_list, join_list, msg
from wsmial_core.photos.decoding import FILE_TOO_LARGE_MESSAGE, MAX_BYTES
from wsmial_core.storage import compute_content_key

PHOTO_SUFFIXES = frozenset(
    [".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"]
) | {".mpo", ".heic", ".heif", ".hif", ".avif"}
# Tables, box files and metadata, which users keep beside their photos.
_SIDECAR_SUFFIXES = frozenset(
    [".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".json", ".xml", ".txt", ".md"]
) | {".yaml", ".yml", ".names", ".html", ".safetensors", ".db", ".ini", ".xmp", ".aae"}
EXPORT_MANIFEST_NAME = "wsmial-photos.csv"
"""The file that marks a directory of exported copies, which must not be listed as new photos."""
_IGNORED_PREFIXES = (
    ".",
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)


def list_photos(source: Path) -> dict[str, Path]:
    """List the photos in a directory tree.

    Args:
        source: A directory, or a single file.

    Returns:
        The path by photo name. A name is the path relative to `source`, with forward slashes.

    Raises:
        WsmialError: `source` does not exist, or contains no photos.
    """
    if source.is_file():
        return {decode_file_name(source.name): source}
    if not source.is_dir():
        raise WsmialError(msg("{source} does not exist. Give a folder of photos.", source=source))
    photos = list_files(source, PHOTO_SUFFIXES, exclusion_marker=EXPORT_MANIFEST_NAME)
    if not photos:
        raise WsmialError(
            msg(
                "{source} holds no photos ({names}).",
                source=source,
                names=join_list(sorted(PHOTO_SUFFIXES)),
            )
        )
    return photos


def describe_unread_files(source: Path) -> list[str]:
    """Return notes on the files that `list_photos(source)` omits, and on additional TIFF pages."""
    files = {decode_file_name(source.name): source}
    if source.is_dir():
        files = list_files(source, None, exclusion_marker=EXPORT_MANIFEST_NAME)
    known_suffixes, notes = PHOTO_SUFFIXES | _SIDECAR_SUFFIXES, list[str]()
    unsupported_names = [
        name
        for name, path in files.items()
        if path.suffix.lower() not in known_suffixes and path != source and not path.is_dir()
    ]
    if unsupported_names:
        note = msg(
            "Left out {count} files that are not in a supported photo format: {names}. Save any "
            "photos among them as JPEG or PNG.",
            count=len(unsupported_names),
            names=format_truncated_list(unsupported_names),
        )
        notes.append(note)
    if multipage_names := [name for name, path in files.items() if _is_multipage_tiff(path)]:
        note = msg(
            "Only the first page of {count} TIFF files is read: {names}. Save any other photo in "
            "them as a file of its own.",
            count=len(multipage_names),
            names=format_truncated_list(multipage_names),
        )
        notes.append(note)
    return notes


def _is_multipage_tiff(path: Path) -> bool:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    # Reading the photo reports why it cannot be opened.
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["TIFF"]) as image,
    ):
        return bool(getattr(image, "is_animated", False))
    return False


def list_files(
    directory: Path, suffixes: Collection[str] | None, exclusion_marker: str = ""
) -> dict[str, Path]:
    """List files recursively in sorted order, skipping hidden and system entries.

    An unreadable directory is listed as a file, so that the attempt to read it reports the cause.

    Args:
        directory: The root of the search.
        suffixes: The accepted suffixes, in lowercase and with the dot, or None for all.
        exclusion_marker: A file name. Subdirectories that contain this file are skipped.

    Returns:
        The path by relative name, with forward slashes.
    """
    paths_by_parts = {}

    def add_unreadable_directory(error: OSError) -> None:
        path = Path(error.filename)
        paths_by_parts[path.relative_to(directory).parts or (directory.name,)] = path

    for parent, subdirectories, file_names in os.walk(directory, onerror=add_unreadable_directory):
        if exclusion_marker in file_names and Path(parent) != directory:
            subdirectories.clear()
            continue
        subdirectories[:] = filter(_is_listed, subdirectories)
        for path in (Path(parent, name) for name in filter(_is_listed, file_names)):
            if suffixes is None or path.suffix.lower() in suffixes:
                paths_by_parts[path.relative_to(directory).parts] = path
    paths_by_name = {}
    for parts in sorted(paths_by_parts):
        name_parts = tuple(map(decode_file_name, parts))
        name = "/".join(name_parts)
        # Two encodings of one name are two files, and neither may hide the other.
        if name in paths_by_name or (name_parts != parts and name_parts in paths_by_parts):
            name = quote(os.fsencode("/".join(parts)))
        paths_by_name[name] = paths_by_parts[parts]
    return paths_by_name


def decode_file_name(name: str) -> str:
    """Return one component of a path as valid NFC text, which can be stored and sent.

    Bytes that are not UTF-8 are decoded as GBK, which a Chinese ZIP archive leaves on Linux. If
    that fails too, they are percent-encoded.
    """
    with suppress(UnicodeEncodeError):
        name.encode()
        # macOS stores file names in NFD, whereas spreadsheets contain NFC.
        return unicodedata.normalize("NFC", name)
    with suppress(UnicodeDecodeError):
        return os.fsencode(name).decode("gbk")
    return quote(os.fsencode(name))


def _is_listed(name: str) -> bool:
    return not name.startswith(_IGNORED_PREFIXES)


def read_photo_file(path: Path) -> bytes:
    """Return the content of a photo file.

    Raises:
        PhotoError: The file is larger than `MAX_BYTES`, or cannot be read.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PhotoError(FILE_TOO_LARGE_MESSAGE)
        return path.read_bytes()
    except OSError as error:
        raise PhotoError(msg("The file cannot be opened: {why}.", why=error.strerror)) from error


def compute_file_key(path: Path) -> str | None:
    """Return the content key of a photo file, or None if it cannot be read."""
    with suppress(PhotoError):
        return compute_content_key(read_photo_file(path))
    return None
