"""Finishing a table: the stopping advice, and second annotations."""

import pytest
from PIL import Image

from tests.support.cli import read_exported_rows
from tests.support.payloads import make_choice_result
from wsmial_core.query.audit import draw_audit_sample

SECOND_ANNOTATION_SCORE = 0.005


def get_reopened_task_ids(project):
    return {
        prediction["task"]
        for prediction in project.get_queue_head()
        if prediction["score"] == SECOND_ANNOTATION_SCORE
    }


def test_stopping_advice__appears_at_the_target_survives_a_restart_and_follows_changes(
    backend, project_factory, synthetic_dataset, tmp_path
):
    project = project_factory(backend, "--max-wrong", 5, photo_count=100)
    labels, label_count = synthetic_dataset.labels_by_name, 0
    while not (status := project.wait_until_idle(label_count))["can_stop"]:
        for _ in range(10):
            project.annotate_next_task(labels)
        label_count += 10
    stopping_result = status["finish"]
    assert stopping_result["wrong_rows"]["high"] <= stopping_result["target"] == 5
    assert stopping_result["left"] == 100 - label_count > 0
    assert backend.run_cli("status").stdout.splitlines()[2].startswith("You can stop. About")

    backend.run_cli("export", "--out", tmp_path / "out")
    rows = read_exported_rows(tmp_path / "out")
    assert sum((row["label"] == "marked") != labels[name] for name, row in rows.items()) <= 5
    report = (tmp_path / "out/report.html").read_text()
    assert "This table meets its target." in report
    prevalence = status["prevalence"]["in_population"]
    assert f"{prevalence['value']:.1%} (95% interval {prevalence['low']:.1%}" in report

    backend.stop()
    backend.start()
    assert project.wait_until_idle(label_count)["finish"] == stopping_result

    backend.run_setup("--project", project.id, "--max-wrong", 0)
    new_photos = list(synthetic_dataset.files.values())[100:]
    uploads = {path.name: (path.name, path.read_bytes()) for path in new_photos}
    project.api.post(f"{project.api_path}/import", files=uploads)
    status = project.wait_until_idle(label_count)
    assert (status["finish"]["rows"], status["finish"]["target"]) == (120, 0)
    assert not status["can_stop"]


def test_stopping_advice__waits_for_the_photos_without_a_detected_tongue(
    backend, photo_factory, synthetic_dataset, trained_model, tmp_path
):
    names, labels = list(synthetic_dataset.files)[80:], synthetic_dataset.labels_by_name
    for seed, name in enumerate(names, 80):
        photo_factory(name, seed=seed)
    for color in ("gray", "navy"):
        Image.new("RGB", (320, 240), color).save(tmp_path / f"photos/{color}.jpg")
    project = backend.run_setup(
        tmp_path / "photos", "--model", trained_model.directory, "--max-wrong", 20
    )
    status = project.wait_until_idle(0, photos_read=42)
    no_tongue_ids = [entry["task"] for entry in status["no_tongue"]]
    assert [entry["task"] for entry in project.get_ranking()[-2:]] == no_tongue_ids

    for task in project.list_tasks()[:34]:
        project.submit(task, make_choice_result(labels[task["data"]["file"]]))
    status = project.wait_until_idle(34, can_stop=False)
    assert status["finish"]["wrong_rows"]["high"] <= status["finish"]["target"]
    assert (status["finish"]["rows"], status["finish"]["answers_needed"]) == (40, 2)
    assert [entry["task"] for entry in status["queue"][:2]] == no_tongue_ids
    assert "Such photos left: 2." in backend.run_cli("status").stdout
    assert "此类照片还剩 2 张" in backend.run_cli("status", "--language", "zh").stdout
    assert "Such photos left: 2." in backend.http.get("/").text
    assert "此类照片还剩 2 张" in backend.http.get("/", params={"language": "zh"}).text
    backend.run_cli("export", "--out", tmp_path / "out")
    report = (tmp_path / "out/report.html").read_text()
    assert "This table is not finished." in report
    assert "Such photos left: 2." in report

    answered_task = project.get_next_task()
    assert (answered_task["id"], answered_task["predictions"][0]["result"]) == (
        no_tongue_ids[0],
        [],
    )
    project.submit(answered_task, make_choice_result(marked=True))
    previous_prevalence = status["prevalence"]["in_table"]["value"]
    status = project.wait_until_idle(34, can_stop=False)
    assert (status["finish"]["rows"], status["finish"]["answers_needed"]) == (41, 1)
    prevalence = status["prevalence"]["in_table"]["value"]
    assert prevalence == pytest.approx((40 * previous_prevalence + 1) / 41)

    skipped_task = project.get_next_task()
    assert skipped_task["id"] == no_tongue_ids[1]
    project.submit(skipped_task, [], was_cancelled=True)
    project.wait_until_idle(34, can_stop=True)
    backend.run_cli("export", "--out", tmp_path / "out")
    rows = read_exported_rows(tmp_path / "out")
    assert (rows["gray.jpg"]["label"], rows["gray.jpg"]["source"]) == ("marked", "person")
    assert rows["navy.jpg"]["label"] == ""
    report = (tmp_path / "out/report.html").read_text()
    assert "This table meets its target." in report
    assert f"{prevalence:.1%} (95% interval" in report


def test_second_reading__second_annotator_gets_no_prefill_and_a_third_breaks_a_tie(
    studio, backend, project_factory, trained_model
):
    project = project_factory(
        backend, "--second-reading", "--model", trained_model.directory, photo_count=80
    )
    tasks = {task["id"]: task for task in project.list_tasks()}
    audit_ids = set(draw_audit_sample(tasks, project.read_state()["audit_seed"])[:2])
    for task_id in audit_ids:
        project.submit(tasks[task_id], make_choice_result(marked=True))

    assert "Invite one more" in project.wait_until_idle(2)["second_reading"]
    assert get_reopened_task_ids(project) == audit_ids
    assert project.get_next_task()["id"] not in audit_ids

    second_annotator = studio.sign_up_annotator("second")
    for marked in (True, False):
        task = project.get_next_task(second_annotator)
        assert task["id"] in audit_ids
        assert (task["predictions"][0]["result"], task["annotations"]) == ([], [])
        project.submit(task, make_choice_result(marked), second_annotator)
    project.wait_until_idle()
    assert studio.api.get(f"/api/tasks/{task['id']}/")["overlap"] == 3
    assert get_reopened_task_ids(project) == {task["id"]}

    third_annotator = studio.sign_up_annotator("third")
    assert project.get_next_task(third_annotator)["id"] == task["id"]
    project.submit(task, make_choice_result(marked=False), third_annotator)
    status = project.wait_until_idle(2, second_reading=None)
    assert not {entry["task"] for entry in status["second_look"]} & audit_ids
