"""Aggregation of a photo's annotations."""

from dataclasses import replace

import pytest

from ls_backend.annotations.types import Annotation, compute_consensus, select_box_annotation
from wsmial_core.boxes import Box, BoxSource, SourcedBox
from wsmial_core.labels.vocabulary import Label, LabelKind


def make_annotations(votes):
    """Parse "annotator:label ..." in chronological order, with ids in the opposite order."""
    annotations = []
    for index, (annotator_id, word) in enumerate(vote.split(":") for vote in votes.split()):
        is_grade = word in ("mild", "severe")
        label = Label(LabelKind.MARKED, word) if is_grade else Label(LabelKind(word))
        annotations.append(
            Annotation(-index, label, annotator_id=annotator_id, updated_at=str(index))
        )
    return annotations


@pytest.mark.parametrize(
    ("votes", "expected_label", "expected_flags"),
    [
        ("1:marked 2:marked 3:unmarked", "marked", "has_disagreement"),
        ("1:marked 1:marked 2:unmarked", None, "is_tie has_disagreement"),
        ("1:marked 1:marked 1:unmarked", "marked", "has_disagreement"),
        ("1:marked 1:unmarked", None, "is_tie has_disagreement"),
        ("1:unusable 2:unusable 3:marked", "unusable", "has_disagreement"),
        ("1:marked 2:marked 3:unreadable", "unreadable", ""),
        ("1:marked 2:copied", "marked", ""),
        ("1:mild 2:severe 3:unmarked", "marked", "is_grade_tie has_disagreement"),
        ("1:mild 2:mild 3:severe", "mild", "has_disagreement"),
        ("1:severe 2:marked", "severe", ""),
        ("1:severe 2:unmarked 3:unmarked", "unmarked", "has_disagreement"),
    ],
)
def test_compute_consensus__one_vote_per_annotator(votes, expected_label, expected_flags):
    consensus = compute_consensus(reversed(make_annotations(votes)))
    assert (consensus.grade or consensus.kind) == expected_label
    flags = ("is_tie", "is_grade_tie", "has_disagreement")
    assert [flag for flag in flags if getattr(consensus, flag)] == expected_flags.split()


@pytest.mark.parametrize(
    ("votes", "drawn_index", "expected_index"),
    [
        ("1:marked 2:marked 3:unmarked", 0, 0),
        ("1:marked 2:marked 3:unmarked", 2, 1),
        ("1:marked 2:unmarked", 0, 0),
        ("1:marked 2:copied", 1, 0),
    ],
)
def test_select_box_annotation__prefers_latest_majority_vote_with_drawn_boxes(
    votes, drawn_index, expected_index
):
    annotations = make_annotations(votes)
    boxes = (SourcedBox(Box(0, 0, 0.5, 0.5), BoxSource.PERSON),)
    annotations[drawn_index] = replace(annotations[drawn_index], boxes=boxes)
    selected = select_box_annotation(reversed(annotations), compute_consensus(annotations))
    assert selected is annotations[expected_index]
