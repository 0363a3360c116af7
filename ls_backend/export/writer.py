"""Writes the output files of every command, without replacing foreign or edited files."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from wsmial_core.errors import WsmialError
from wsmial_core.messages import join_sentences, msg
from wsmial_core.storage import (
    VersionedDocument,
    read_document_or_default,
    remove_file,
    remove_partial_files,
    write_document,
    write_private_file,
)

type FileContent = bytes | Callable[[], bytes]
"""A file's bytes, or a function that reads them, if all files together may exceed memory."""
type _HashesByName = Mapping[str, Sequence[str]]

_OUTPUT_OPTIONS = {"export": "--out", "train": "--out", "predict": "--draw", "simulate": "--plot"}
_MAX_LISTED_CONFLICTS = 10


class OutputRecord(VersionedDocument):
    """The files that one command wrote into a directory."""

    format: int = 2
    files: dict[str, list[str]] = Field(default_factory=dict)
    """SHA-256 hashes by relative path. During a replacement, a file has the old and the new one."""
    project: str | None = None
    """For an export, the name of the project's directory. Format 1 did not record it."""


@dataclass(frozen=True)
class OutputWriter:
    """Writes one command's files into a directory, which may hold other files.

    A hidden record of hashes identifies the files that the command may replace later. All names
    are POSIX paths relative to `directory`.

    Attributes:
        directory: The output directory, which need not exist.
        command: The command that writes. Each has its own record.
        project: The value of `OutputRecord.project` to write.
    """

    directory: Path
    command: Literal["export", "train", "predict", "simulate"]
    project: str | None = None

    @property
    def record_path(self) -> Path:
        return self.directory / f".wsmial-{self.command}.json"

    def read_record(self) -> OutputRecord:
        """Read the record, or return an empty one."""
        return read_document_or_default(self.record_path, OutputRecord)

    def adopt_files(self, names: Iterable[str]) -> None:
        """Record existing files as this command's own, unless the directory has a record."""
        if not self.record_path.exists():
            hashes = {name: _compute_file_hash(self.directory / name) for name in names}
            if files := {name: [file_hash] for name, file_hash in hashes.items() if file_hash}:
                self._write_record(files)

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise the error that `write_files` would raise for `names`, before any slow work."""
        recorded_hashes = self.read_record().files
        self._check_conflicts(names, recorded_hashes, recorded_hashes)

    def write_files(self, files: Mapping[str, FileContent], *, remove_stale: bool = False) -> None:
        """Write `files`, and record their hashes.

        Args:
            files: The content of each file, by name.
            remove_stale: Also remove the command's other unedited files from the directory.

        Raises:
            WsmialError: If a file is locked or, before anything is written, if a file to be
                replaced is not from this command or was edited.
        """
        recorded_hashes = self.read_record().files
        new_hashes = {
            name: [hashlib.sha256(_read_content(content)).hexdigest()]
            for name, content in files.items()
        }
        allowed_hashes = recorded_hashes | {
            name: recorded_hashes.get(name, []) + hashes for name, hashes in new_hashes.items()
        }
        self._check_conflicts(files, allowed_hashes, recorded_hashes)
        # Record both hashes first, so that both versions of a file are recognized after a crash.
        self._write_record(allowed_hashes)
        # Write JSON last, so that a model's manifest follows the files that it refers to.
        for name in sorted(files, key=lambda name: name.endswith(".json")):
            self._write_file(name, files[name])
        if remove_stale:
            self._remove_stale_files(recorded_hashes, current_names=files)
        self._write_record(new_hashes if remove_stale else recorded_hashes | new_hashes)

    def _write_record(self, files: dict[str, list[str]]) -> None:
        write_document(self.record_path, OutputRecord(files=files, project=self.project))

    def _write_file(self, name: str, content: FileContent) -> None:
        try:
            write_private_file(self.directory / name, _read_content(content))
        except PermissionError:
            raise WsmialError(
                msg(
                    "{path} cannot be replaced. Close it if it is open in Excel or another "
                    "program, or choose another folder with {option}.",
                    path=self.directory / name,
                    option=_OUTPUT_OPTIONS[self.command],
                )
            ) from None

    def _remove_stale_files(
        self, recorded_hashes: _HashesByName, current_names: Mapping[str, object]
    ) -> None:
        """Remove unedited stale files, what a crash left half written, and emptied directories."""
        root = self.directory.resolve()
        names = [name for name in recorded_hashes if (root / name).resolve().is_relative_to(root)]
        for parent in {Path(name).parent for name in names}:
            remove_partial_files(root / parent)
        for name in reversed(names):
            if name in current_names:
                continue
            if _compute_file_hash(root / name) in recorded_hashes[name]:
                remove_file(root / name)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # The directory is not empty.
                    (root / parent).rmdir()

    def _check_conflicts(
        self, names: Iterable[str], allowed_hashes: _HashesByName, recorded_hashes: _HashesByName
    ) -> None:
        """Raise `WsmialError` if any of `names` exists with a hash that is not allowed."""
        paths = {name: self.directory / name for name in names}
        for directory in {path.parent for path in paths.values()}:
            self._check_directory(directory)
        conflicts = [
            name
            for name, path in paths.items()
            if path.exists(follow_symlinks=False)
            and _compute_file_hash(path) not in allowed_hashes.get(name, [])
        ]
        if not conflicts:
            return
        changed = msg("{path} was changed after `wsmial {command}` wrote it.")
        foreign = msg("{path} is not known to be from `wsmial {command}`.")
        causes = [
            (changed if name in recorded_hashes else foreign).with_values(
                path=paths[name], command=self.command
            )
            for name in conflicts[:_MAX_LISTED_CONFLICTS]
        ]
        if unlisted_count := len(conflicts) - len(causes):
            causes.append(msg("{count} more files are in the way.", count=unlisted_count))
        remedy = msg(
            "Nothing was written. Move or delete {them}, or choose another folder with {option}.",
            them=msg("them") if len(conflicts) > 1 else msg("it"),
            option=_OUTPUT_OPTIONS[self.command],
        )
        raise WsmialError(join_sentences(*causes, remedy))

    def _check_directory(self, directory: Path) -> None:
        """Raise `WsmialError` if `directory` can be neither written nor created."""
        existing_path = next(filter(Path.exists, (directory, *directory.parents)))
        if not existing_path.is_dir():
            error = msg(
                "{path} is a file, where a folder is needed. Nothing was written. Move it, or "
                "choose another folder with {option}."
            )
        elif not os.access(existing_path, os.W_OK):
            error = msg(
                "You have no permission to write to {path}. Choose another folder with {option}."
            )
        else:
            return
        option = _OUTPUT_OPTIONS[self.command]
        raise WsmialError(error.with_values(path=existing_path, option=option))


def _read_content(content: FileContent) -> bytes:
    return content() if callable(content) else content


def _compute_file_hash(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
