"""Reads JSON and small text files, within limits on the memory that parsing them takes."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg

_MAX_JSON_BYTES = 100_000_000
_MAX_PARSED_JSON_BYTES = 750_000_000
# Estimates of the bytes that the parser allocates for each punctuation character.
_PARSED_BYTES_BY_CHARACTER = {"{": 130, "[": 90, ",": 60, ":": 60}


def read_json(path: Path, labelme_encoding: str = "utf-8") -> Any:
    """Parse a JSON file.

    Args:
        path: The file.
        labelme_encoding: The encoding of a LabelMe file, which LabelMe writes in that of the
            system. The other formats are Unicode.

    Raises:
        WsmialError: If the file is too large, or cannot be decoded or parsed.
    """
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise WsmialError(
            msg(
                "{path} is over {limit} MB. Export only annotated tasks.",
                path=path,
                limit=_MAX_JSON_BYTES // 10**6,
            )
        )
    with wrap_export_errors(path):
        content = path.read_bytes()
        if b'"shapes"' in content and b'"imagePath"' in content:
            text = _decode_box_file(path, content, labelme_encoding)
        else:
            text = content.decode(json.detect_encoding(content))
        del content
        check_json_size(path, text)
        return json.loads(text)


def check_json_size(path: Path, text: str) -> None:
    """Raise `WsmialError` if parsing the JSON `text`, from `path`, would take too much memory."""
    parsed_bytes = sum(
        text.count(character) * byte_count
        for character, byte_count in _PARSED_BYTES_BY_CHARACTER.items()
    )
    if sys.getsizeof(text) + parsed_bytes > _MAX_PARSED_JSON_BYTES:
        raise WsmialError(
            msg("{path} contains too many values. Export only annotated tasks.", path=path)
        )


def read_box_text(path: Path, encoding: str, max_bytes: int) -> str:
    """Read a box file or a class list, without its byte order mark.

    Raises:
        WsmialError: If the file is larger than `max_bytes`, or cannot be decoded.
    """
    if path.stat().st_size > max_bytes:
        raise WsmialError(
            msg(
                "{path} is over {limit} kB, which is too large for one photo's boxes or for a "
                "class list. Move it away.",
                path=path,
                limit=max_bytes // 1000,
            )
        )
    return _decode_box_file(path, path.read_bytes(), encoding)


def _decode_box_file(path: Path, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError, LookupError:
        raise WsmialError(
            msg(
                "{path} cannot be read in the encoding {encoding}. Save it as UTF-8, or name its "
                "encoding, as in `train --box-encoding gbk`.",
                path=path,
                encoding=encoding,
            )
        ) from None


@contextmanager
def wrap_export_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a document of another structure causes to a `WsmialError`."""
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise WsmialError(
            msg(
                "{path} is neither COCO nor a Label Studio export ({cause}: {error}). Export the "
                "project again as JSON.",
                path=path,
                cause=type(error).__name__,
                error=error,
            )
        ) from None
