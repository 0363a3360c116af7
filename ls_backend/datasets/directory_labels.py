"""Derives labels from the names of the directories that contain the photos."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import PurePosixPath

from wsmial_core.errors import WsmialError
from wsmial_core.labels.vocabulary import TOOTH_MARK_NAMES, Label, LabelVocabulary, normalize_text
from wsmial_core.labels.votes import VoteCollector
from wsmial_core.messages import Message, format_truncated_list, msg

_NUMBER_PREFIX = re.compile(r"^\d+[\s._、-]*(?=[^\W\d])")


def add_directory_labels(collector: VoteCollector, photos: Collection[str]) -> None:
    """Add a vote for each photo that is in a class directory.

    Args:
        collector: Receives the votes and notes.
        photos: POSIX paths relative to the photo directory.

    Raises:
        WsmialError: If no directory names a class, or a marked directory is nested in another
            class's directory.
    """
    labels_by_photo = dict(_parse_directory_labels(photos, collector.vocabulary))
    if not any(labels_by_photo.values()):
        directory_names = dict.fromkeys(
            directory_name for photo in photos for directory_name in _get_directory_names(photo)
        )
        raise WsmialError(
            msg(
                "No folder is named after a class (found: {directories}). Sort the photos into "
                "folders such as marked/ and unmarked/, or 有齿痕/ and 无齿痕/.",
                directories=format_truncated_list(directory_names) or msg("none"),
            )
        )
    for photo, labels in labels_by_photo.items():
        directory = _format_parent_directory(photo)
        if not labels:
            collector.add_note(
                msg("These folders name no class, and give no labels: {items}."), directory
            )
            continue
        innermost = labels[-1]
        # "tooth marks/unmarked" is valid, since the outer directory may name the study.
        # "unmarked/marked" is a contradiction.
        if innermost.marked and not all(label.marked for label in labels):
            raise WsmialError(
                msg(
                    "The folder {directory} names two classes. Rename one of its parts.",
                    directory=directory,
                )
            )
        graded_labels = (label for label in reversed(labels) if label.grade and innermost.marked)
        location = msg("the folder {directory}", directory=directory)
        collector.add_consistent_vote(
            photo, next(graded_labels, innermost), msg("The photos"), location
        )


def suggest_directory_labels(
    photos: Collection[str], vocabulary: LabelVocabulary
) -> Message | None:
    """Return a hint at `--labels-from-folders` if both classes have a directory."""
    directories_by_class = {
        labels[-1].marked: _format_parent_directory(photo)
        for photo, labels in _parse_directory_labels(photos, vocabulary)
        if labels
    }
    if not {True, False} <= directories_by_class.keys():
        return None
    return msg(
        "The folders {marked} and {unmarked} look like classes. "
        "Add --labels-from-folders to use them as labels.",
        marked=directories_by_class[True],
        unmarked=directories_by_class[False],
    )


def _parse_directory_labels(
    photos: Collection[str], vocabulary: LabelVocabulary
) -> Iterator[tuple[str, list[Label]]]:
    """Yield each photo with the labels of its directories, outermost first."""

    @cache
    def parse_name(name: str) -> Label | None:
        return vocabulary.parse_label(name) or vocabulary.parse_label(_NUMBER_PREFIX.sub("", name))

    candidates = {name for photo in photos for name in _get_directory_names(photo)}
    numeric_names = set(filter(str.isdecimal, candidates))
    # 0/ and 1/ are classes only if they cannot be two of many patient or visit numbers.
    class_names = set(filter(parse_name, candidates - numeric_names))
    if {"0", "1"} <= numeric_names:  # In "toothmark/0", the outer directory names the study.
        class_names = {name for name in class_names if normalize_text(name) not in TOOTH_MARK_NAMES}
    if class_names or not all(map(parse_name, numeric_names)):
        candidates -= numeric_names
    for photo in photos:
        names = (name for name in _get_directory_names(photo) if name in candidates)
        yield photo, [label for label in map(parse_name, names) if label]


def _get_directory_names(photo: str) -> tuple[str, ...]:
    return PurePosixPath(photo).parent.parts


def _format_parent_directory(photo: str) -> str:
    return f"{PurePosixPath(photo).parent}/"
