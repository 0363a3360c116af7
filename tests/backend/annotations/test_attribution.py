"""Attribution of answers, from the revisions that `parse_task` receives."""

import pytest

from ls_backend.annotations.parser import parse_annotation, parse_task
from ls_backend.annotations.results import build_imported_result
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from tests.support.forms import make_choice_item, make_item, make_rectangle_item
from wsmial_core.labels.vocabulary import Label, LabelKind

SCHEMA = parse_schema(build_default_config(grades=True))
TABLE_RESULT = build_imported_result(Label(LabelKind.MARKED, "mild"), SCHEMA)
NONE, MILD, SEVERE = "unmarked", "Mild", "Severe"


def make_result(answer):
    if isinstance(answer, list):
        return answer
    return [make_choice_item("label", "None" if answer == NONE else answer)]


def parse_saves(*saves, recorded_from=0, **first_fields):
    """Parse a task after `saves`, each (annotation id, user, answer), a minute apart.

    Saves before the index `recorded_from` are unknown, except for each annotation's last one.
    """
    revisions_by_id = {}
    for index, (annotation_id, user, answer) in enumerate(saves):
        timestamp = f"2027-01-04T10:{index:02}:00Z"
        creation = {"id": annotation_id, "completed_by": user, "created_at": timestamp}
        revisions = revisions_by_id.setdefault(annotation_id, [])
        revision = (revisions[0] if revisions else creation) | {
            "updated_at": timestamp,
            "updated_by": user,
            "result": make_result(answer),
            **(first_fields if index == 0 else {}),
        }
        revisions[:] = [revision] if index < recorded_from else [*revisions, revision]
    annotations_json = [revisions[-1] for revisions in revisions_by_id.values()]
    return parse_task({"data": {}, "annotations": annotations_json}, SCHEMA, revisions_by_id)


def list_answers(task):
    return sorted(
        ("imported" if answer.is_imported else answer.annotator_id or "?", answer.display_label)
        for answer in task.annotations
    )


def list_overwrites(task):
    return [(overwrite.author_id, overwrite.editor_id) for overwrite in task.overwrites]


@pytest.mark.parametrize(
    ("saves", "expected_answers", "expected_overwrites"),
    [
        pytest.param([(1, "A", NONE), (1, "A", MILD)], [("A", MILD)], [], id="own correction"),
        pytest.param(
            [(1, "A", NONE), (2, "B", NONE), (2, "A", MILD)],
            [("A", MILD), ("B", NONE)],
            [("B", "A")],
            id="correction in a colleague's annotation",
        ),
        pytest.param(
            [(1, "A", MILD), (2, "B", NONE), (2, "C", MILD)],
            [("A", MILD), ("B", NONE), ("C", MILD)],
            [("B", "C")],
            id="third answer",
        ),
        pytest.param(
            [(1, "A", MILD), (2, "B", NONE), (2, "A", NONE)],
            [("A", MILD), ("B", NONE)],
            [],
            id="unchanged save",
        ),
        pytest.param(
            [(1, "B", NONE), (1, "A", MILD), (1, "M", MILD), (1, "C", SEVERE)],
            [("A", MILD), ("B", NONE), ("C", SEVERE)],
            [("B", "A"), ("A", "C")],
            id="several overwrites",
        ),
        pytest.param(
            [(1, "A", NONE), (2, "B", NONE), (2, "A", MILD), (1, "A", SEVERE)],
            [("A", SEVERE), ("B", NONE)],
            [("B", "A")],
            id="later correction of her own annotation",
        ),
        pytest.param(
            [(1, "A", NONE), (2, "B", NONE), (2, "A", MILD), (1, "M", NONE)],
            [("A", MILD), ("B", NONE)],
            [("B", "A")],
            id="unchanged save of a superseded answer",
        ),
        pytest.param(
            [(1, "A", NONE), (2, "B", NONE), (2, "A", MILD), (1, "A", MILD), (2, "A", NONE)],
            [("A", MILD), ("B", NONE)],
            [],
            id="undo",
        ),
        pytest.param(
            [(1, "B", NONE), (1, "A", MILD), (1, "B", MILD)],
            [("A", MILD), ("B", MILD)],
            [],
            id="author agrees",
        ),
        pytest.param(
            [(1, "B", NONE), (1, "A", MILD), (1, "B", SEVERE), (1, "B", MILD)],
            [("A", MILD), ("B", MILD)],
            [],
            id="author agrees later",
        ),
        pytest.param(
            [(1, "B", NONE), (1, "A", MILD), (2, "B", SEVERE)],
            [("A", MILD), ("B", SEVERE)],
            [],
            id="author answers again",
        ),
        pytest.param(
            [(1, "A", NONE), (2, "A", MILD)], [("A", MILD), ("A", NONE)], [], id="repeated answer"
        ),
        pytest.param([(1, "B", []), (1, "M", MILD)], [("M", MILD)], [], id="unreadable answer"),
        pytest.param(
            [(1, "M", TABLE_RESULT), (1, "A", NONE)], [("A", NONE)], [], id="corrected table label"
        ),
        pytest.param(
            [(1, "M", TABLE_RESULT), (1, "M", NONE), (1, "A", SEVERE)],
            [("A", SEVERE), ("M", NONE)],
            [("M", "A")],
            id="table label corrected twice",
        ),
        pytest.param(
            [(1, "M", TABLE_RESULT), (1, "M", MILD)],
            [("imported", MILD)],
            [],
            id="confirmed table label",
        ),
    ],
)
def test_attribute_answers__credits_each_change_to_its_saver(
    saves, expected_answers, expected_overwrites
):
    task = parse_saves(*saves)
    assert (list_answers(task), list_overwrites(task)) == (expected_answers, expected_overwrites)
    assert len(task.creator_ids) == len({annotation_id for annotation_id, *_ in saves})
    assert task.has_import is (saves[0][2] is TABLE_RESULT)


def test_attribute_answers__edit_of_boxes_is_no_vote_but_edit_of_another_question_is():
    box = make_rectangle_item("marks", rectanglelabels=["Tooth mark"])
    (answer,) = parse_saves((1, "B", MILD), (1, "M", [*make_result(MILD), box])).annotations
    assert (answer.annotator_id, len(answer.drawn_boxes), answer.is_updated) == ("B", 1, True)

    task = parse_saves((1, "B", MILD), (1, "A", [*make_result(MILD), make_item("n", number=2)]))
    answers = {answer.annotator_id: answer.other_answers for answer in task.annotations}
    assert answers == {"B": {}, "A": {"n": "2"}}


def test_attribute_answers__copied_prediction_becomes_the_answer_of_its_saver():
    task = parse_saves((1, "M", MILD), (1, "A", MILD), updated_by=None, parent_prediction=5)
    assert (list_answers(task), task.overwrites) == ([("A", MILD)], ())


def test_attribute_answers__answer_imported_with_its_task_survives_an_overwrite():
    task = parse_saves((1, "B", MILD), (1, "A", NONE), updated_by=None)
    assert list_answers(task) == [("A", NONE), ("imported", MILD)]


def test_attribute_answers__unrecorded_answer_is_reported_until_its_author_answers_again():
    saves = [(1, "A", NONE), (2, "B", NONE), (2, "A", MILD)]
    task = parse_saves(*saves, recorded_from=3)
    # A may have saved the label of B unchanged, so it does not supersede her own.
    assert list_answers(task) == [("A", MILD), ("A", NONE)]
    assert [overwrite.describe({}) for overwrite in task.overwrites] == [
        "A saved over the answer of B, which was not recorded. Ask B to answer again."
    ]
    assert parse_saves(*saves, (3, "B", NONE), recorded_from=3).overwrites == ()


@pytest.mark.parametrize(("choice", "expected"), [("Mild", "imported"), ("Severe", "A")])
def test_attribute_answers__unrecorded_table_label_is_compared_with_its_meta(choice, expected):
    result = [TABLE_RESULT[0] | {"value": {"choices": [choice]}}]
    task = parse_saves((1, "M", TABLE_RESULT), (1, "A", result), recorded_from=2)
    assert (list_answers(task), task.overwrites) == ([(expected, choice)], ())
    assert task.has_import


def test_attribute_answers__unknown_users_do_not_supersede_each_other():
    task = parse_saves((1, None, NONE), (2, None, NONE), (2, "A", MILD))
    assert list_answers(task) == [("?", NONE), ("?", NONE), ("A", MILD)]


@pytest.mark.parametrize(
    ("fields", "is_imported"),
    [
        ({"completed_by": 1}, True),
        ({"completed_by": None}, False),
        ({"completed_by": None, "import_id": 7}, True),
        ({"completed_by": 1, "updated_at": "2027-01-05T10:00:00Z"}, False),
    ],
)
def test_parse_annotation__deleted_user_does_not_imply_an_import(fields, is_imported):
    timestamps = dict.fromkeys(["created_at", "updated_at"], "2027-01-04T10:00:00Z")
    annotation_json = {"result": make_result(MILD), "updated_by": None} | timestamps | fields
    assert parse_annotation(annotation_json, SCHEMA).is_imported is is_imported
