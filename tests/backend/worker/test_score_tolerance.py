"""The score changes that justify updating a stored prediction."""

import pytest

from ls_backend.worker.publisher import _has_score_changed


@pytest.mark.parametrize(
    ("old_score", "new_score", "expected"),
    [
        (0.8, 0.83, False),
        (0.01, 0.01, False),
        (0.8, 0.85, True),
        (0.01, 0.02, True),
        (0.99, 0.992, True),
        (None, 0.5, True),
    ],
)
def test_has_score_changed__tolerates_only_small_confidence_changes(old_score, new_score, expected):
    assert _has_score_changed(old_score, new_score) is expected
