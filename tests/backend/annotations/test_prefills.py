"""Identification of the displayed prefill, and detection of changes to a prefill."""

from datetime import datetime

import pytest

from ls_backend.annotations.parser import parse_annotation
from ls_backend.annotations.prefills import (
    find_displayed_prefill,
    has_prefill_changed,
    parse_prefill,
)
from ls_backend.annotations.results import build_prediction_result, tag_result
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from tests.support.payloads import make_annotation_json, make_choice_result
from wsmial_core.boxes import Box
from wsmial_core.model import Prediction

SCHEMA = parse_schema(build_default_config())
LEFT_BOX, RIGHT_BOX = Box(0.1, 0.1, 0.2, 0.3), Box(0.7, 0.1, 0.8, 0.3)


def make_result(marked, *boxes):
    return tag_result(build_prediction_result(Prediction(marked, 0.5, boxes), None, SCHEMA))


RESULTS = [
    [],
    make_result(True, LEFT_BOX),
    make_result(True, LEFT_BOX, RIGHT_BOX),
    make_result(False),
]


@pytest.fixture
def prefills():
    """`RESULTS`, replaced 300, 200 and 100 seconds before the Submit. The last one is current."""
    submitted_at = datetime.fromisoformat(make_annotation_json(1, [])["created_at"]).timestamp()
    prefills = [parse_prefill(result, SCHEMA) for result in RESULTS]
    for index, prefill in enumerate(prefills[:-1]):
        prefill.replaced_at = submitted_at - 300 + 100 * index
    return prefills


@pytest.mark.parametrize(
    ("result", "fields", "expected_index"),
    [
        (RESULTS[1][:1], {"lead_time": 5}, 1),
        (RESULTS[2][:2], {"lead_time": 999}, 2),
        ([*make_choice_result(True), RESULTS[1][1]], {"lead_time": 150}, 2),
        (make_choice_result(True), {"lead_time": 250}, 1),
        (make_choice_result(True), {"lead_time": 350}, 0),
        (make_choice_result(True), {"lead_time": 5, "draft_created_at": "2027-01-04T09:57:30Z"}, 2),
        (make_choice_result(True), {}, 3),
        ([{**RESULTS[3][0], "id": "wsmial-unknown"}], {}, 0),
    ],
)
def test_find_displayed_prefill__uses_item_ids_then_opening_time(
    prefills, result, fields, expected_index
):
    annotation = parse_annotation(make_annotation_json(1, result, **fields), SCHEMA)
    actual, expected = find_displayed_prefill(annotation, prefills), prefills[expected_index]
    assert (actual.marked, actual.boxes) == (expected.marked, expected.boxes)


def test_has_prefill_changed__ignores_only_small_box_changes():
    new_result = make_result(True, LEFT_BOX.expand_edges(0.1, 0.1))
    renamed = [{**RESULTS[1][0], "value": {"choices": ["Marked"]}}, RESULTS[1][1]]
    old_results = [RESULTS[0], RESULTS[3], make_result(True, RIGHT_BOX), make_result(True), renamed]
    assert all(has_prefill_changed(old_result, new_result, SCHEMA) for old_result in old_results)
    assert not has_prefill_changed(RESULTS[1], new_result, SCHEMA)
