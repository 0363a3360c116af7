from dataclasses import replace

from ls_backend.annotations.parser import parse_annotation
from ls_backend.annotations.types import Task
from ls_backend.project.import_record import ImportRecord
from ls_backend.project.snapshot import PhotoRef
from tests.support.payloads import make_annotation_json, make_choice_result
from tests.support.snapshots import SCHEMA, make_key, make_snapshot, make_task


def test_confirmed_keys__second_annotator_or_second_save():
    resaved_json = make_annotation_json(
        30, make_choice_result(True), updated_at="2027-01-04T11:00:00Z"
    )
    resaved_task = replace(
        make_task(3, True), annotations=(parse_annotation(resaved_json, SCHEMA),)
    )
    snapshot = make_snapshot([make_task(1, True), make_task(2, True, True), resaved_task])
    assert snapshot.confirmed_keys == {make_key(2), make_key(3)}


def test_evidence__aggregates_the_votes_on_duplicates_and_omits_ties_and_skips():
    tasks = [make_task(1, True), make_task(2, False, False), make_task(3, True, False)]
    tasks += [make_task(4, skipped=True), make_task(5)]
    evidence = make_snapshot(tasks, keys={2: make_key(1)}).evidence
    assert evidence.labels == {make_key(1): False}
    assert set(evidence.photos) == {make_key(1), make_key(5)}


def test_photo_ref__finds_copies_and_their_patient_by_the_upload_key():
    task = Task(1, f"/data/upload/7/0123abcd-{make_key(1)}.jpg", "a.jpg", fields={"file": "a.jpg"})
    files = {"a.jpg": make_key(1), "copy.jpg": make_key(1), "b.jpg": make_key(2)}
    photo = PhotoRef.from_task(
        task, ImportRecord(format=3, files=files, patients={"copy.jpg": "P7"})
    )
    assert (photo.file_names, photo.patient) == (("a.jpg", "copy.jpg"), "P7")
    assert not photo.is_replaced
    assert PhotoRef.from_task(task, ImportRecord(files={"a.jpg": make_key(2)})).is_replaced
