import json

import pytest

from ls_backend.project.state import ProjectDirectory
from ls_backend.project.status import Activity, StatusStore, read_status, read_statuses


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "projects/7-1").mkdir(parents=True)
    return ProjectDirectory(path)


@pytest.mark.parametrize("activity", Activity)
def test_status__stores_the_enum_value_and_publishes_the_text(directory, activity):
    store = StatusStore(project_id=7, url="")
    store.open(directory)
    store.update(activity=activity, tasks=3)
    assert json.loads(directory.status_file.read_text())["activity"] == activity.value
    public_json = read_status(directory).to_public_json()
    assert (public_json["format"], public_json["activity"]) == (1, activity.message)


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("activity", Activity)
def test_read_status__migrates_the_activity_text(directory, format_version, activity):
    text = activity.message
    stored = text if format_version == 1 else {"template": text, "values": {}, "plain": None}
    document = {"format": format_version, "project": 7, "tasks": 12, "activity": stored}
    directory.status_file.write_text(json.dumps(document))
    status = read_status(directory)
    assert (status.activity, status.tasks, status.error) == (activity, 12, None)


@pytest.mark.parametrize(
    ("format_version", "stored"),
    [(1, "Deep training"), (2, {"template": "Deep training"}), (3, "deep_training")],
)
def test_read_status__reports_deep_training_as_training(directory, format_version, stored):
    document = {"format": format_version, "project": 7, "tasks": 12, "activity": stored}
    directory.status_file.write_text(json.dumps(document))
    status = read_status(directory)
    assert (status.activity, status.tasks, status.error) == (Activity.TRAINING, 12, None)


def test_read_statuses__lists_a_project_that_an_earlier_release_connected(directory, tmp_path):
    assert read_statuses(tmp_path) == []
    directory.original_settings_file.write_text('{"format": 1, "values": {}}')
    assert [status.project for status in read_statuses(tmp_path)] == [7]
    directory.set_connected(False)
    assert read_statuses(tmp_path) == []
