"""What annotators and managers see in a real browser."""

import json
import sys

import openpyxl
import pytest
from playwright.sync_api import expect

from ls_backend.annotations.parser import parse_annotation
from ls_backend.label_config.defaults import build_default_config, build_instructions
from ls_backend.label_config.schema import parse_schema
from tests.support.backends import run_up
from tests.support.browsing import (
    advance_to_next_refresh,
    assert_choice_selected,
    get_prefilled_choice,
    open_logged_in_page,
    open_status_page,
    open_task,
    save_screenshot,
    skip_and_get_next_task,
    start_labeling,
    submit_and_get_next_task,
)
from tests.support.cli import read_exported_rows, run_cli
from tests.support.payloads import MARKED, UNMARKED, make_choice_result
from tests.support.photo_files import copy_photos, upload_photos
from tests.support.polling import wait_until
from tests.support.projects import LiveProject
from wsmial_core.photos.synthetic import generate_tongue

CHOICES = f'<Choice value="{MARKED}"/><Choice value="{UNMARKED}"/>'
QUESTION = f'<Choices name="label" toName="image">{CHOICES}</Choices>'
LABELS = '<Labels name="marks" toName="image"><Label value="Tooth mark"/></Labels>'
RECTANGLES = LABELS.replace("Labels", "RectangleLabels")
PER_REGION_QUESTION = """<Choices name="depth" toName="image" perRegion="true" required="true">
<Choice value="Light"/><Choice value="Severe"/></Choices>"""
MARKED_GRADES = ("轻度", "重度")


@pytest.fixture
def page(browser, studio):
    with open_logged_in_page(browser, studio) as page:
        yield page


def test_editor__annotator_accepts_and_corrects_prefills(page, studio, backend, project_factory):
    config = build_default_config()
    project = project_factory(
        backend,
        photo_count=100,
        label_count=40,
        expert_instruction=build_instructions(config, "en"),
    )
    task, task_ids = start_labeling(page, studio, project.id), {}
    while len(task_ids) < 2:
        if choice := get_prefilled_choice(task):
            assert_choice_selected(page, choice)
        expect(page.get_by_text(str(task["id"]), exact=False).first).to_be_visible()
        if choice == MARKED and "corrected" not in task_ids:
            save_screenshot(page, "labelling")
            task_ids["corrected"] = task["id"]
        elif choice:
            task_ids["accepted"] = task["id"]
        if task["id"] != task_ids.get("accepted"):
            page.keyboard.press("2")
            assert_choice_selected(page, UNMARKED)
        task = submit_and_get_next_task(page)
        backend.process_events(project)

    accepted, corrected = (
        studio.api.get(f"/api/tasks/{task_ids[name]}/annotations/")[0]["result"]
        for name in ("accepted", "corrected")
    )
    assert {item["origin"] for item in accepted} == {"prediction"}
    choices = [item["value"]["choices"] for item in corrected if item["type"] == "choices"]
    assert choices == [[UNMARKED]]
    assert len(corrected) > 1, "the prefilled boxes remain, and the choice must override them"
    status = project.wait_until_idle(sum(task["is_labeled"] for task in project.list_tasks()))
    assert status["accepted"] == status["prefilled"] - 1

    for item in corrected:
        del item["origin"]
    annotation = parse_annotation({"result": corrected}, parse_schema(config))
    assert annotation.marked is False
    assert annotation.drawn_boxes == (), "the editor's rounding of coordinates is not an edit"


def test_editor__adopted_chinese_project_is_prefilled(page, studio, backend, synthetic_dataset):
    config = build_default_config("zh")
    config = config.replace('name="label"', 'name="判断"').replace("$image", "$舌象")
    fields = {"title": "舌象标注", "label_config": config}
    project = LiveProject(backend, studio.api.post("/api/projects/", fields)["id"])
    paths = list(synthetic_dataset.files.values())[:60]
    upload_photos(project, paths)
    tasks = project.list_tasks()
    for task, path in zip(tasks[:24], paths, strict=False):
        marked = synthetic_dataset.labels_by_name[path.name]
        project.submit(task, make_choice_result(marked, "判断", words=("无齿痕", "有齿痕")))
    backend.run_setup("--project", project.id)
    project.wait_until_idle(24, photos_read=60, prefilling=True)

    unlabeled_ids = {task["id"] for task in tasks[24:]}
    prefills = [
        prediction
        for prediction in project.get_ranking()
        if prediction["result"] and prediction["task"] in unlabeled_ids
    ]
    for prediction in (prefills[0], prefills[-1]):
        # `open_task` would wait for the photo, but the editor resolves only ASCII data keys.
        page.goto(f"{studio.url}/projects/{project.id}/data?task={prediction['task']}")
        assert_choice_selected(page, prediction["result"][0]["value"]["choices"][0])


def test_editor__submit_and_update_succeed_after_the_prefill_is_removed(
    page, studio, backend, project_factory
):
    project = project_factory(backend, photo_count=50, label_count=30)
    annotated_tasks = project.list_tasks()[:30]
    prediction = next(
        prediction
        for prediction in reversed(project.get_ranking())
        if len(prediction["result"]) > 1 and prediction["task"] > annotated_tasks[-1]["id"]
    )
    open_task(page, project, prediction["task"])
    assert_choice_selected(page, MARKED)
    project.remove_prefills(annotated_tasks)
    assert studio.api.get(f"/api/predictions/{prediction['id']}/")["result"] == []

    with page.expect_response(lambda response: "/annotations" in response.url) as response_info:
        page.get_by_text("Submit", exact=True).click()
    assert response_info.value.ok
    annotation_id = response_info.value.json()["id"]
    project.wait_until_idle(31, prefilled=1, accepted=1)

    open_task(page, project, prediction["task"])
    assert_choice_selected(page, MARKED)
    page.locator(f'input[name="{UNMARKED}"]').click()
    update_path = f"/annotations/{annotation_id}?"
    with page.expect_response(lambda response: update_path in response.url) as response_info:
        page.get_by_text("Update", exact=True).click()
    assert response_info.value.ok
    project.wait_until_idle(31, prefilled=1, accepted=0, error=None)
    displayed_prefill = project.read_state()["shown"][str(annotation_id)]
    assert displayed_prefill["marked"] is True
    assert len(displayed_prefill["boxes"]) == len(prediction["result"]) - 1


@pytest.mark.parametrize(
    ("controls", "has_boxes"),
    [
        (f'<Taxonomy name="label" toName="image">{CHOICES}</Taxonomy>{RECTANGLES}', True),
        (f'{QUESTION}<Rectangle name="box" toName="image"/>{LABELS}', True),
        (f"{QUESTION}{RECTANGLES}{PER_REGION_QUESTION}", False),
        (f'<Text name="ward" value="$ward"/>{QUESTION}{RECTANGLES}', True),
    ],
    ids=["taxonomy", "rectangle-and-labels", "required-per-region", "second-data-field"],
)
def test_editor__prefill_round_trips_with_other_label_configs(
    page, backend, project_factory, trained_model, controls, has_boxes
):
    config = f'<View>{controls}<Image name="image" value="$image"/></View>'
    project = project_factory(
        backend, "--model", trained_model.directory, photo_count=16, config=config
    )
    task_id = next(
        prediction["task"]
        for prediction in project.get_ranking()
        if f"'{MARKED}'" in str(prediction["result"])
    )
    open_task(page, project, task_id)
    with page.expect_response(lambda response: "/annotations" in response.url) as response_info:
        page.get_by_role("button", name="Submit").first.click()
    assert project.wait_until_idle(1, prefilled=1, accepted=1)["labels"]["marked"] == 1
    annotation = parse_annotation(response_info.value.json(), parse_schema(config))
    assert (bool(annotation.accepted_boxes), annotation.drawn_boxes) == (has_boxes, ())


def write_grade_table(path, file_names):
    """Write a workbook with a patient for each photo, and a grade for the first 60."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["文件名", "齿痕程度", "患者编号"])
    for seed, name in enumerate(file_names):
        grade = "NA"
        if seed < 60:
            mark_count = len(generate_tongue(seed, full_frame=seed % 5 == 4).marks)
            grade = ("无", *MARKED_GRADES)[(mark_count > 0) + (mark_count > 2)]
        workbook.active.append([name, grade, f"00{seed}"])
    workbook.save(path)
    return path


def perform_graded_actions(page, first_task):
    """Accept a grade, change one, mark a photo unusable and skip one. Return each action's task."""
    task, tasks_by_action = first_task, {}
    while len(tasks_by_action) < 4:
        choice, get_next_task = get_prefilled_choice(task), submit_and_get_next_task
        if choice in MARKED_GRADES and "accepted" not in tasks_by_action:
            assert_choice_selected(page, choice)
            tasks_by_action["accepted"] = task
        elif choice == "无" and "regraded" not in tasks_by_action:
            page.keyboard.press("2")
            assert_choice_selected(page, "重度")
            tasks_by_action["regraded"] = task
        elif "unusable" not in tasks_by_action:
            page.keyboard.press("4")
            assert_choice_selected(page, "照片不可用")
            tasks_by_action["unusable"] = task
        elif "skipped" not in tasks_by_action or not choice:
            tasks_by_action["skipped"], get_next_task = task, skip_and_get_next_task
        task = get_next_task(page)
    return tasks_by_action


@pytest.mark.skipif(sys.platform == "win32", reason="the test sends Ctrl-C as a POSIX signal")
@pytest.mark.usefixtures("feature_directories")
def test_up__graded_chinese_project_from_import_to_export(
    browser, up_studio, synthetic_dataset, tmp_path
):
    home, file_names = up_studio.directory.parent, list(synthetic_dataset.files)[:100]
    environment, output_directory = {"WSMIAL_HOME": home}, tmp_path / "结果"
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "舌象", 100)
    (photo_directory / "坏.jpg").write_text("<html>")
    table = write_grade_table(tmp_path / "表.xlsx", file_names)
    options = "--language", "zh", "--grades", "--labels", table

    def has_status(**expected_fields):
        output = run_cli("status", "--json", environment=environment).stdout
        return expected_fields.items() <= json.loads(output)["projects"][0].items()

    with (
        run_up(home, photo_directory, *options) as (project_id, stderr),
        open_logged_in_page(browser, up_studio) as page,
    ):
        assert "重度：有齿痕，第 2 级（共 2 级）" in stderr
        wait_until(lambda: has_status(photos_read=100, activity="Waiting for answers"))
        tasks = perform_graded_actions(page, start_labeling(page, up_studio, project_id))
        wait_until(lambda: has_status(unusable=1))

    run_cli("export", "--out", output_directory, environment=environment)
    rows = read_exported_rows(output_directory)
    rows_by_action = {action: rows[task["data"]["file"]] for action, task in tasks.items()}
    assert {
        action: (row["label"], row["grade"], row["source"])
        for action, row in rows_by_action.items()
    } == {
        "accepted": ("marked", get_prefilled_choice(tasks["accepted"]), "person"),
        "regraded": ("marked", "重度", "person"),
        "unusable": ("", "", "person"),
        "skipped": ("", "", ""),
    }
    assert rows_by_action["regraded"]["doctor: manager@wsmial.localhost"] == "重度"
    assert "could not be imported" in rows["坏.jpg"]["note"]
    marked_rows = [row for row in rows.values() if row["label"] == "marked"]
    assert {row["source"] for row in marked_rows} == {"person", "model"}
    assert {row["grade"] for row in marked_rows} == set(MARKED_GRADES)
    for row in marked_rows:
        assert {box["source"] for box in json.loads(row["boxes"])} == {"model"}
    sheet = openpyxl.load_workbook(output_directory / "labels.xlsx").active
    patients_by_name = {cells[0]: cells[8] for cells in sheet.values}
    assert patients_by_name[file_names[7]] == "007"

    photo = synthetic_dataset.files[tasks["accepted"]["data"]["file"]]
    result = run_cli(
        "predict", photo, "--model", output_directory / "model", "--json", environment=environment
    )
    assert json.loads(result.stdout)["grade"] in MARKED_GRADES


def test_status_page__shows_statistics_escapes_text_and_refuses_other_origins(
    page, studio, backend, project_factory, synthetic_dataset
):
    labels_by_name = synthetic_dataset.labels_by_name
    project = project_factory(backend, photo_count=120, label_count=40)
    for label_count in range(60, 101, 20):
        for _ in range(20):
            project.annotate_next_task(labels_by_name)
        project.wait_until_idle(label_count)
    disputed_task = project.list_tasks()[1]
    opposite_result = make_choice_result(not labels_by_name[disputed_task["data"]["file"]])
    project.submit(disputed_task, opposite_result, studio.sign_up_annotator("second"))
    assert project.wait_until_idle(99)["second_look"]

    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    open_status_page(page, backend)
    section = page.locator("section", has=page.locator(f'a[href$="/projects/{project.id}"]'))
    expect(section).to_contain_text("rows are wrong")
    expect(section).to_contain_text("Annotators disagree")
    expect(section.locator(f'a[href$="task={disputed_task["id"]}"]').first).to_be_visible()
    assert section.locator("svg image").count() == 8
    save_screenshot(
        page,
        "status",
        clip=section.bounding_box(),
        full_page=True,
        mask=[page.locator(".invite")],
        mask_color="#f1f3f5",
    )

    title = "<img src=x onerror=alert(1)>"
    studio.api.patch(f"{project.api_path}/", {"title": title})
    project.wait_until_idle(title=title)
    advance_to_next_refresh(page)
    expect(section.locator("h2")).to_have_text(title)
    assert all(url.startswith(backend.url) for url in requested_urls)

    page.goto(f"{studio.url}/health")
    script = "url => fetch(url).then(response => response.text(), () => 'refused')"
    assert page.evaluate(script, f"{backend.url}/status") == "refused"
