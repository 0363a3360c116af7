"""Aggregation of votes by majority."""

from itertools import permutations

import pytest

from wsmial_core.errors import WsmialError
from wsmial_core.labels.vocabulary import Label, LabelKind
from wsmial_core.labels.votes import Vote, VoteCollector, aggregate_votes

MARKED, UNMARKED = Label(LabelKind.MARKED), Label(LabelKind.UNMARKED)
MILD, SEVERE = Label(LabelKind.MARKED, "mild"), Label(LabelKind.MARKED, "severe")
UNUSABLE, UNREADABLE = Label(LabelKind.UNUSABLE), Label(LabelKind.UNREADABLE)
COPIED = Label(LabelKind.COPIED)


@pytest.mark.parametrize(
    ("votes", "expected"),
    [
        pytest.param([(MARKED, 1), (MARKED, 2), (UNMARKED, 3)], MARKED, id="majority"),
        pytest.param([(UNUSABLE, 1), (UNUSABLE, 2), (MARKED, 3)], UNUSABLE, id="unusable majority"),
        pytest.param([(MARKED, 1), (UNMARKED, 2)], None, id="tie"),
        pytest.param([(MARKED, 1), (MARKED, 1), (UNMARKED, 2)], None, id="repeated annotator"),
        pytest.param([(MARKED, "a"), (MARKED, "a"), (UNMARKED, "b")], None, id="string ids"),
        pytest.param([(MARKED, None), (MARKED, None), (UNMARKED, 1)], MARKED, id="no annotator"),
        pytest.param([(MARKED, 1), (MARKED, 1), (UNMARKED, 1)], MARKED, id="annotator's mode"),
        pytest.param([(MARKED, 1), (UNMARKED, 1), (MARKED, 2)], MARKED, id="split annotator"),
        pytest.param([(COPIED, 1), (COPIED, 2), (UNMARKED, 3)], UNMARKED, id="copied"),
        pytest.param([(MILD, 1), (MILD, 2), (UNREADABLE, 3)], UNREADABLE, id="unreadable"),
        pytest.param([(MILD, 1), (MILD, 2), (SEVERE, 3)], MILD, id="grade majority"),
        pytest.param([(MILD, 1), (MILD, 1), (SEVERE, 2)], MARKED, id="grade tie"),
        pytest.param([(MARKED, 1), (MARKED, 2), (SEVERE, 3)], SEVERE, id="ungraded votes"),
        pytest.param([(UNMARKED, 1), (UNMARKED, 2), (SEVERE, 3)], UNMARKED, id="minority grade"),
    ],
)
def test_aggregate_votes__returns_majority_in_any_order(votes, expected):
    expected_fields = (expected.kind, expected.grade) if expected else (None, None)
    for ordered_votes in permutations(Vote(label, annotator_id) for label, annotator_id in votes):
        consensus = aggregate_votes(ordered_votes)
        assert (consensus.kind, consensus.grade) == expected_fields


@pytest.mark.parametrize("votes", [[], [Vote(COPIED, 1)]])
def test_aggregate_votes__returns_none_without_human_votes(votes):
    assert aggregate_votes(votes) is None


def test_aggregate_votes__drops_copied_votes_and_preserves_order():
    votes = [Vote(UNMARKED, 2), Vote(COPIED, 3), Vote(MARKED), Vote(MARKED, 1)]
    consensus = aggregate_votes(iter(votes))
    assert consensus.votes == (votes[0], votes[2], votes[3])
    assert consensus.annotator_ids == {1, 2, None}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([MILD, MARKED], {"marked", "is_resolved"}),
        ([MILD, SEVERE], {"marked", "is_resolved", "is_grade_tie", "has_disagreement"}),
        ([MARKED, UNMARKED], {"is_tie", "has_disagreement"}),
        ([MILD, UNMARKED, UNMARKED], {"is_resolved", "has_disagreement"}),
        ([UNUSABLE], {"is_resolved"}),
        ([MARKED, UNREADABLE], set()),
    ],
)
def test_consensus__properties(labels, expected):
    consensus = aggregate_votes(map(Vote, labels))
    names = "marked", "is_tie", "is_resolved", "is_grade_tie", "has_disagreement"
    assert {name for name in names if getattr(consensus, name)} == expected


def test_vote_collector__aggregates_per_annotator_and_adds_notes():
    votes_by_photo = {
        "tie": [(MARKED, 1), (MARKED, 1), (UNMARKED, 2)],
        "majority": [(MILD, None), (MILD, None), (UNMARKED, None)],
        "unusable": [(UNUSABLE, 1)],
        "grade-tie": [(MILD, 1), (SEVERE, 2)],
        "copied": [(COPIED, 1)],
        "unreadable": [(MARKED, 1), (UNREADABLE, 2)],
    }
    collector = VoteCollector(list(votes_by_photo))
    for name, votes in votes_by_photo.items():
        for label, annotator_id in votes:
            collector.add_vote(name, label, location="task 1", annotator_id=annotator_id)
    label_set = collector.build_label_set()
    assert label_set.labels == {"majority": True, "grade-tie": True}
    assert label_set.grades == {"majority": "mild"}
    assert (label_set.tied, label_set.unusable) == ({"tie"}, {"unusable"})
    assert label_set.notes == (
        "Left 1 photos unlabelled, as their answers tie: tie.",
        "The majority settled 1 photos: majority.",
        "1 photos are called unusable: unusable.",
        "1 photos are marked, but their grades tie: grade-tie.",
    )


def test_add_consistent_vote__breaks_tie_and_rejects_minority_label():
    collector = VoteCollector(["a"])
    for label, annotator_id in [(MARKED, 1), (MARKED, 1), (UNMARKED, 2)]:
        collector.add_vote("a", label, location="task 1", annotator_id=annotator_id)
    collector.add_consistent_vote("a", UNMARKED, source="t.csv", location="row 2")
    assert collector.build_label_set().labels == {"a": False}
    with pytest.raises(WsmialError, match=r"t\.csv, row 3: a has the other label in task 1"):
        collector.add_consistent_vote("a", MARKED, source="t.csv", location="row 3")
