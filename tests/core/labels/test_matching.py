"""Matching of references that state their photo's content key."""

import pytest

from wsmial_core.errors import WsmialError
from wsmial_core.labels.matching import PhotoMatcher, attach_key, qualify_name

FIRST_KEY, SECOND_KEY, ABSENT_KEY = "1" * 32, "2" * 32, "3" * 32


def test_find_matches__follows_the_key_after_two_files_swap_names():
    matcher = PhotoMatcher({"a.jpg": lambda: SECOND_KEY, "b.jpg": lambda: FIRST_KEY})
    assert matcher.find_matches(attach_key("a.jpg", FIRST_KEY)) == ["b.jpg"]
    assert matcher.find_matches(attach_key("a.jpg", "1.11E+31")) == ["a.jpg"]
    assert matcher.is_replaced(attach_key("a.jpg", ABSENT_KEY))
    assert not matcher.is_replaced(attach_key("c.jpg", ABSENT_KEY))


def test_find_matches__uses_the_name_if_keys_are_unavailable_unless_it_was_reused():
    matcher = PhotoMatcher(["a.jpg"])
    assert matcher.find_matches(attach_key("a.jpg", FIRST_KEY)) == ["a.jpg"]
    assert matcher.is_replaced(attach_key("a.jpg", FIRST_KEY, is_replaced=True))
    assert matcher.is_replaced(attach_key("a.jpg", None, is_replaced=True))


def test_resolve_name__is_ambiguous_only_between_different_contents():
    names = [qualify_name("ward/a.jpg", task_id) for task_id in (1, 2)]
    matcher = PhotoMatcher(dict.fromkeys(names, lambda: FIRST_KEY))
    assert matcher.resolve_name("ward/a.jpg", "row 2") == names[0]
    matcher = PhotoMatcher({names[0]: lambda: FIRST_KEY, names[1]: lambda: SECOND_KEY})
    assert matcher.resolve_name(names[1], "row 2") == names[1]
    with pytest.raises(WsmialError, match=r"\(task 1\).*\(task 2\)"):
        matcher.resolve_name("ward/a.jpg", "row 2")
