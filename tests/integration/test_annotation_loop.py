"""The loop of serving, annotating and retraining."""

import json
import shutil

from tests.support.features import copy_cached_features
from tests.support.payloads import MARKED, make_choice_result


def test_annotation_loop__serves_real_photos_in_order_and_prefills_labels_and_boxes(
    real_dataset, backend, tmp_path
):
    photos, labels = list(real_dataset.files.values())[::2][:130], real_dataset.labels_by_name
    for path in photos:
        shutil.copy(path, tmp_path)
    project = backend.run_setup(tmp_path)
    copy_cached_features(real_dataset.store.directory, project.directory, photos[10:])
    project.wait_until_idle(0, photos_read=130)
    first_ranking = project.get_ranking()
    assert not any(prediction["result"] for prediction in first_ranking)

    for label_count in range(1, 9):
        expected_task_id = project.get_queue_head()[0]["task"]
        assert project.annotate_next_task(labels)["id"] == expected_task_id
        project.wait_until_idle(label_count)
    # The annotator now outpaces the backend, and exhausts the queue head between rounds.
    for label_count in range(9, 71):
        assert project.annotate_next_task(labels)["predictions"]
        if label_count % 25 == 0:
            project.wait_until_idle(label_count)

    assert project.wait_until_idle(70)["prefilling"]
    ranking = project.get_ranking()
    first_ids = {prediction["id"] for prediction in first_ranking}
    assert {prediction["id"] for prediction in ranking} == first_ids
    prefills = [prediction["result"] for prediction in ranking if prediction["result"]]
    marked_prefills = [result for result in prefills if result[0]["value"]["choices"] == [MARKED]]
    assert len(prefills) > len(ranking) / 2
    assert marked_prefills
    for result in marked_prefills:
        assert {item["type"] for item in result} == {"choices", "rectanglelabels"}


def test_annotation_loop__trains_only_on_the_current_submitted_annotations(
    backend, project_factory, synthetic_dataset
):
    project = project_factory(backend, photo_count=60, label_count=30)
    initial_counts = project.get_status()["labels"]
    skipped_task = project.get_next_task()
    project.submit(skipped_task, make_choice_result(marked=True), was_cancelled=True)
    drafted_task = project.get_next_task()
    draft = {"result": make_choice_result(marked=True)}
    project.api.post(f"/api/tasks/{drafted_task['id']}/drafts", draft)
    assert project.wait_until_idle(30)["labels"] == initial_counts
    assert skipped_task["id"] not in {prediction["task"] for prediction in project.get_queue_head()}

    annotation = project.submit(drafted_task, make_choice_result(marked=True))
    assert project.wait_until_idle(31)["labels"]["marked"] == initial_counts["marked"] + 1
    project.update_label(drafted_task, marked=False)
    assert project.wait_until_idle(31)["labels"]["unmarked"] == initial_counts["unmarked"] + 1
    project.api.delete(f"/api/annotations/{annotation['id']}/")
    assert project.wait_until_idle(30)["labels"] == initial_counts

    first_task = project.list_tasks()[0]
    key = synthetic_dataset.keys[first_task["data"]["file"]]
    (feature_path,) = project.directory.glob(f"cache/*/{key}.features")
    project.api.delete(f"/api/tasks/{first_task['id']}/")
    previous_round = project.wait_until_idle(29, tasks=59)["last_round"]
    assert not feature_path.exists()

    backend.clock.advance(1)
    project.start_training()
    assert project.wait_until_idle(29)["last_round"]["finished_at"] > previous_round["finished_at"]


def test_annotation_loop__deleted_box_is_known_from_the_displayed_prefill(backend, project_factory):
    project = project_factory(backend, photo_count=70, label_count=40)
    unlabeled_ids = {task["id"] for task in project.list_tasks() if not task["is_labeled"]}
    prediction = next(
        prediction
        for prediction in project.get_ranking()
        if len(prediction["result"]) > 1 and prediction["task"] in unlabeled_ids
    )
    *kept_items, deleted_box = prediction["result"]

    annotation = project.submit({"id": prediction["task"], "predictions": [prediction]}, kept_items)

    project.wait_until_idle(41, prefilled=1, accepted=1)
    assert deleted_box["id"] in project.read_state()["shown"][str(annotation["id"])]["boxes"]
    assert json.loads((project.directory / "model/model.json").read_text())["boxes"]
