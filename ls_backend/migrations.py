"""Recognition and migration of the data that earlier releases stored.

The texts and fingerprints here are literal copies of what was released. They must not change when
the current texts do.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path

# Fingerprints of the default label configs of earlier releases. Before changing the text of a
# default config, add its current fingerprint here (see `label_config.defaults`).
LEGACY_CONFIG_FINGERPRINTS = frozenset(
    {
        "4bc8859632aa",  # 0.1
        "4cdf81e06392",  # 0.1, Chinese
        "8dbf18dd8901",  # With "Unusable photo"
        "47a647671631",  # With "Unusable photo", grades
        "c326b04e33e5",  # With "Unusable photo", Chinese
        "94ee5f2cb914",  # With "Unusable photo", grades, Chinese
    }
)
# The language of each set of default instructions that an earlier release wrote, by fingerprint.
LEGACY_INSTRUCTION_LANGUAGES = {
    "5a1cf330e152": "en",  # For a custom config
    "7a0e370e0a71": "en",
    "9b5b34da0b08": "en",  # With grades
    "73404c60d5dd": "zh",  # For a custom config
    "f541b4494ae1": "zh",
    "3751578e5183": "zh",  # With grades
}
INCORRECT_SCORE_NOTE = (
    "In the Data Manager, the prediction score is the place in the queue (lowest first), "
    "and not a confidence."
)
"""A released note that no longer describes the scores, so it is replaced wherever it occurs."""
LEGACY_SCORE_NOTES = (
    INCORRECT_SCORE_NOTE,
    "A prediction score under 0.5 is a place in the queue: 0.01 comes next. From 0.5 up, it is "
    "the model's confidence in the pre-filled answer.",
)
"""Earlier releases wrote one of these as both a project's description and its instructions."""

_LEGACY_MODEL_VERSION = re.compile(r"wsmial-(queue|opened|held)-\d+-\w+")
_LEGACY_CSV_HEADER = "file,label,probability,source,boxes,task,note\r\n".encode("utf-8-sig")
_ACTIVITIES_BY_LEGACY_TEXT = {
    "Starting": "starting",
    "Reading photos": "reading_photos",
    "Training": "training",
    "Updating predictions": "updating_predictions",
    "Deep training": "training",
    "Waiting for answers": "idle",
    "Not connected: run `wsmial setup`": "not_connected",
    "Waiting for Label Studio": "waiting_for_studio",
    "Stopped by an error; trying again": "retrying",
    "Label Studio no longer has this project": "project_deleted",
}


def is_legacy_model_version(model_version: str | None) -> bool:
    """Return whether release 0.1, which created a model version per round, wrote this name."""
    return bool(_LEGACY_MODEL_VERSION.fullmatch(model_version or ""))


def is_legacy_connection(project_path: Path) -> bool:
    """Return whether an earlier release left the project in this directory connected.

    Those releases had no connection.json. They wrote earlier-settings.json when connecting, and
    removed it when disconnecting.
    """
    return (project_path / "earlier-settings.json").exists()


def migrate_activity(stored_activity: object, status_format: object) -> object:
    """Convert the activity in status.json to a value of the `Activity` enum.

    Formats 1 and 2 stored English text, either as a string or as a serialized message.
    """
    if status_format not in (1, 2):
        return "training" if stored_activity == "deep_training" else stored_activity
    text = stored_activity.get("template") if isinstance(stored_activity, dict) else stored_activity
    return _ACTIVITIES_BY_LEGACY_TEXT.get(str(text), "unknown")


def remove_legacy_caches(cache_directory: Path) -> None:
    """Remove release 0.2's checkpoints of deep training, and the full photos that it staged."""
    for directory in (cache_directory / "deep", *cache_directory.glob("tmp*/")):
        shutil.rmtree(directory, ignore_errors=True)


def move_legacy_export(output_directory: Path, manifest_name: str) -> Path | None:
    """Move an export of release 0.1 into the subdirectory earlier-export.

    That release wrote no manifest of file hashes, so user edits to its files cannot be detected,
    and the files must not be overwritten.

    Args:
        output_directory: The directory that a new export is about to be written to.
        manifest_name: The file name of the manifest that later releases write there.

    Returns:
        The subdirectory, or None if nothing was moved.
    """
    table_path, coco_path = output_directory / "labels.csv", output_directory / "coco.json"
    backup_directory = output_directory / "earlier-export"
    if (output_directory / manifest_name).exists() or backup_directory.exists():
        return None
    if not (table_path.is_file() and coco_path.is_file()):
        return None
    if not table_path.read_bytes().startswith(_LEGACY_CSV_HEADER):
        return None
    backup_directory.mkdir(mode=0o700)
    for path in (table_path, coco_path, output_directory / "model"):
        with suppress(FileNotFoundError):
            path.rename(backup_directory / path.name)
    return backup_directory
