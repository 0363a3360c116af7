import json

import pytest

from ls_backend.project.revision_store import RevisionStore
from tests.support.payloads import make_annotation_json
from wsmial_core.errors import NewerFormatError


def make_revision(user_id, *, day, **fields):
    timestamp = f"2027-01-{day:02}T10:00:00Z"
    return make_annotation_json(1, [day], updated_by=user_id, updated_at=timestamp) | fields


def merge_revision(directory, revision, *, is_writable=True):
    store = RevisionStore(directory, is_writable=is_writable)
    return store.merge_tasks([{"id": 123, "annotations": [revision]}])[1]


@pytest.fixture
def revisions(tmp_path):
    revisions = [make_revision(1, day=4), make_revision(2, day=6), make_revision(3, day=8)]
    for revision in revisions:
        merge_revision(tmp_path, revision)
    return revisions


def test_merge_tasks__read_only_store_adds_a_revision_without_saving_it(tmp_path, revisions):
    update = make_revision(4, day=9)
    assert merge_revision(tmp_path, update, is_writable=False) == [*revisions, update]
    stored = json.loads((tmp_path / "100.json").read_text())
    assert stored == {"format": 1, "revisions": {"1@2027-01-04T10:00:00Z": revisions}}


def test_merge_tasks__restored_backup_drops_later_revisions(tmp_path, revisions):
    assert merge_revision(tmp_path, revisions[1]) == revisions[:2]
    unobserved = make_revision(4, day=5)
    assert merge_revision(tmp_path, unobserved) == [revisions[0], unobserved]


@pytest.mark.usefixtures("revisions")
def test_merge_tasks__reused_id_has_no_earlier_revisions(tmp_path):
    annotation_json = make_revision(4, day=9, created_at="2027-01-09T10:00:00Z")
    assert merge_revision(tmp_path, annotation_json) == [annotation_json]


def test_merge_tasks__same_save_keeps_its_users_and_takes_the_current_result(tmp_path, revisions):
    current = revisions[-1] | {"completed_by": None, "updated_by": None, "result": []}
    assert merge_revision(tmp_path, current)[-1] == revisions[-1] | {"result": []}


def test_merge_tasks__refuses_a_newer_format(tmp_path):
    (tmp_path / "100.json").write_text('{"format": 2}')
    with pytest.raises(NewerFormatError):
        merge_revision(tmp_path, make_revision(1, day=4))
