"""Snapshots for testing pure functions. Task n shows the photo `make_key(n)`."""

from ls_backend.annotations.parser import parse_task
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.snapshot import PhotoRef, Snapshot
from tests.support.payloads import make_annotation_json, make_choice_result
from wsmial_core.storage import compute_content_key

SCHEMA = parse_schema(build_default_config())


def make_key(number):
    return compute_content_key(bytes(number))


def make_keys(*numbers):
    return list(map(make_key, numbers))


def make_task(number, *labels, finished=None, skipped=False):
    """Each label is from another annotator, whose id is 10 * number + the label's index."""
    annotations = [
        make_annotation_json(10 * number + index, make_choice_result(marked))
        for index, marked in enumerate(labels)
    ]
    annotations += [make_annotation_json(0, [], was_cancelled=True)] * skipped
    task_json = {
        "id": number,
        "data": {"image": f"{number}.jpg"},
        "annotations": annotations,
        "is_labeled": bool(labels) if finished is None else finished,
    }
    return parse_task(task_json, SCHEMA)


def make_snapshot(tasks, *, keys=(), unread=(), failed=(), no_tongue=(), **fields):
    """`keys` maps task ids to another task's key. The next three are collections of task ids."""
    import_record = fields.setdefault("import_record", ImportRecord())

    def make_photo_ref(task):
        if task.id in failed:
            return PhotoRef.from_task(task, import_record, error="It is damaged.")
        if task.id in unread:
            return PhotoRef.from_task(task, import_record)
        key = dict(keys).get(task.id, make_key(task.id))
        return PhotoRef.from_task(task, import_record, key=key, has_tongue=task.id not in no_tongue)

    photos = {task.id: make_photo_ref(task) for task in tasks}
    return Snapshot(
        fields.pop("schema", SCHEMA), {task.id: task for task in tasks}, photos, **fields
    )
