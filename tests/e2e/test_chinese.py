"""The annotator's and the manager's workflows in Chinese, in a real browser."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from zipfile import ZipFile

import httpx
import openpyxl
import pytest
from playwright.sync_api import expect

from ls_backend.label_config.defaults import build_default_config
from tests.support.backends import InProcessBackend, run_up
from tests.support.browsing import (
    LAPTOP_VIEWPORT,
    PHONE_VIEWPORT,
    advance_to_next_refresh,
    assert_choice_selected,
    assert_editor_fits_viewport,
    get_prefilled_choice,
    open_logged_in_page,
    open_status_page,
    open_task,
    save_screenshot,
    start_labeling,
    submit_and_get_next_task,
    wait_for_repaint,
)
from tests.support.cli import read_exported_rows, run_cli
from tests.support.payloads import MARKED, UNMARKED, make_choice_result
from tests.support.photo_files import copy_photos
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.servers import forward_request, run_http_server

CHINESE_CHOICES = "无齿痕", "有齿痕"
INVALID_PHOTO_NAME = "门诊 2027/IMG_20270104-093015.jpg"
TRUNCATED_PHOTO_NAME = "半张.jpg"


@pytest.fixture
def editor_page(browser, studio):
    with open_logged_in_page(browser, studio, locale="zh-CN") as page:
        yield page


@pytest.fixture
def translated_project(backend, synthetic_dataset, tmp_path):
    """A project that was switched to Chinese after 30 annotations, so it stores English values."""
    project = backend.run_setup(copy_photos(synthetic_dataset, tmp_path / "舌象", 56))
    for task in project.list_tasks()[:30]:
        marked = synthetic_dataset.labels_by_name[task["data"]["file"]]
        project.submit(task, make_choice_result(marked))
    backend.run_cli("setup", "--project", project.id, "--language", "zh")
    project.wait_until_idle(30, photos_read=56, prefilling=True)
    return project


def test_editor__has_chinese_instructions_hotkeys_and_validation(
    editor_page, studio, translated_project
):
    page, project = editor_page, translated_project
    task = start_labeling(page, studio, project.id)
    assert_editor_fits_viewport(page)

    page.get_by_text("Instructions", exact=True).click()
    instructions = page.locator(".lsf-modal-ls__content")
    for text in ("1 选“有齿痕”", "什么算齿痕", "没有预填答案", "Skip", "按 4", "Backspace"):
        expect(instructions).to_contain_text(text)
    instructions.get_by_text("怎样作答").hover()
    page.mouse.wheel(0, 2000)
    expect(page.get_by_text("项目列表中的分数")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(instructions).to_be_hidden()

    if choice := get_prefilled_choice(task):
        assert_choice_selected(page, CHINESE_CHOICES[choice == MARKED])
        page.keyboard.press("1" if choice == MARKED else "2")  # This clears the choice.
    page.keyboard.press("Control+Enter")
    warning = page.get_by_text("请先选择答案：按 1、2 或 4")
    expect(warning).to_be_visible()
    page.get_by_role("button", name="OK").click()
    expect(warning).to_be_hidden()

    page.keyboard.press("2")
    assert_choice_selected(page, "无齿痕")
    submit_and_get_next_task(page)
    (annotation,) = studio.api.get(f"/api/tasks/{task['id']}/annotations/")
    assert {"choices": [UNMARKED]} in [item["value"] for item in annotation["result"]]
    project.wait_until_idle(31)


def get_box_center(page, box):
    """Convert the center of a box in percent of the photo to viewport coordinates."""
    canvas = page.locator("canvas").first.bounding_box()
    return (
        canvas["x"] + canvas["width"] * (box["x"] + box["width"] / 2) / 100,
        canvas["y"] + canvas["height"] * (box["y"] + box["height"] / 2) / 100,
    )


def select_box(page, item):
    page.mouse.click(*get_box_center(page, item["value"]))
    script = "id => Htx.annotationStore.selected.selectedRegions[0]?.cleanId === id"
    page.wait_for_function(script, arg=item["id"])
    wait_for_repaint(page)


def drag_mouse(page, x, y, *, offset):
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + offset, y + offset, steps=5)
    page.mouse.up()
    wait_for_repaint(page)


def test_editor__boxes_are_deleted_moved_and_drawn_as_instructed(
    editor_page, backend, translated_project, tmp_path
):
    page, project = editor_page, translated_project
    unlabeled_ids = {task["id"] for task in project.list_tasks() if not task["is_labeled"]}
    prediction = next(
        prediction
        for prediction in reversed(project.get_ranking())
        if len(prediction["result"]) > 2 and prediction["task"] in unlabeled_ids
    )
    open_task(page, project, prediction["task"])
    assert_choice_selected(page, "有齿痕")
    assert_editor_fits_viewport(page)
    save_screenshot(page, "labelling-zh")

    deleted, *_, moved = sorted(prediction["result"][1:], key=lambda item: item["value"]["x"])
    select_box(page, deleted)
    page.keyboard.press("Backspace")
    select_box(page, moved)
    drag_mouse(page, *get_box_center(page, moved["value"]), offset=-12)
    page.keyboard.press("Escape")
    page.keyboard.press("3")
    drag_mouse(page, *get_box_center(page, {"x": 45, "y": 8, "width": 0, "height": 0}), offset=40)
    with page.expect_response(lambda response: "/annotations" in response.url) as response_info:
        page.keyboard.press("Control+Enter")
    origins = {item["id"]: item["origin"] for item in response_info.value.json()["result"]}
    assert deleted["id"] not in origins
    assert origins[moved["id"]] == "prediction-changed"

    project.wait_until_idle(31)
    backend.run_cli("export", "--project", project.id, "--out", tmp_path / "export")
    rows = read_exported_rows(tmp_path / "export").values()
    row = next(row for row in rows if row["task"] == str(prediction["task"]))
    assert (row["label"], row["source"]) == ("marked", "person")
    assert [box["source"] for box in json.loads(row["boxes"])].count("person") == 2


@pytest.fixture
def protected_backend(studio, feature_directories, tmp_path):
    with InProcessBackend(studio, tmp_path / "home", WSMIAL_PASSWORD="pw") as backend:
        yield backend


@pytest.fixture
def status_page(browser):
    credentials = {"username": "wsmial", "password": "pw"}
    with browser.new_context(
        viewport=LAPTOP_VIEWPORT, locale="zh-CN", http_credentials=credentials
    ) as context:
        yield context.new_page()


def test_status_page__manager_follows_a_project_to_the_download(
    status_page, studio, protected_backend, project_factory, synthetic_dataset, tmp_path
):
    page, backend = status_page, protected_backend
    project = project_factory(
        backend, photo_count=120, config=build_default_config("zh"), title="齿痕舌标注：门诊"
    )
    (project.photo_directory / INVALID_PHOTO_NAME).parent.mkdir()
    (project.photo_directory / INVALID_PHOTO_NAME).write_text("<html>")
    photo_bytes = next(iter(synthetic_dataset.files.values())).read_bytes()
    (project.photo_directory / TRUNCATED_PHOTO_NAME).write_bytes(photo_bytes[:5000])
    backend.run_setup(project.photo_directory, "--project", project.id)
    annotator = studio.sign_up_annotator("li")
    annotator_id = annotator.get("/api/current-user/whoami")["id"]
    annotator.patch(f"/api/users/{annotator_id}/", {"first_name": "李医生"})

    def annotate_tasks(count, user):
        for _ in range(count):
            task = project.get_next_task(user)
            marked = synthetic_dataset.labels_by_name[task["data"]["file"]]
            project.submit(task, make_choice_result(marked, words=CHINESE_CHOICES), user)
        return project.wait_until_idle()

    annotate_tasks(10, user=None)
    open_status_page(page, backend)
    expect(page.locator(".advice")).to_contain_text("请继续标注")
    expect(page.locator(".not-imported")).to_contain_text(f"{INVALID_PHOTO_NAME}这不是可识别格式")
    expect(page.locator("li", has_text=TRUNCATED_PHOTO_NAME)).to_contain_text("照片不完整或已损坏")
    invite_url = studio.url + studio.api.get("/api/invite")["invite_url"]
    expect(page.locator(".invite")).to_have_text(invite_url)
    assert "Keep labelling" in backend.http.get("/", headers={"Accept-Language": "en"}).text
    status_json = backend.http.get("/status", headers={"Accept-Language": "zh"}).content
    assert status_json.count(b"Keep labelling") == 1

    # Updates preserve the focus and the scroll position.
    link = page.get_by_role("link", name=TRUNCATED_PHOTO_NAME)
    link.focus()
    link.evaluate("link => link.scrollIntoView({block: 'center'})")
    link_y = link.bounding_box()["y"]
    for _ in range(4):
        status = annotate_tasks(10, annotator)
        advance_to_next_refresh(page)
    assert status["last_round"]["labels"] == 50
    expect(page.locator("tr", has_text="李医生").locator("td").nth(1)).to_have_text("40")
    expect(page.locator(".figures")).to_contain_text("50 / 121")
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(link_y, abs=10)

    while not status["can_stop"]:
        status = annotate_tasks(5, annotator)
    advance_to_next_refresh(page)
    expect(page.locator(".advice")).to_contain_text("可以停止标注了")
    assert page.locator(".completion > progress").evaluate("bar => bar.position") == 1
    page.set_viewport_size({"width": 992, "height": 657})
    link.blur()
    save_screenshot(
        page, "status-zh", mask=[page.locator(".invite")], mask_color="#f1f3f5", full_page=True
    )
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    heights = [span.bounding_box()["height"] for span in page.locator(".file span").all()]
    assert 0 < max(heights) < 30, "a component of a file name wraps onto a second line"

    with page.expect_download(timeout=TIMEOUT_SECONDS * 1000) as download_info:
        page.get_by_text("下载结果").click()
    with ZipFile(download_info.value.path()) as archive:
        archive.extractall(download_directory := tmp_path / "download")
    backend.run_cli("export", "--out", tmp_path / "export")
    assert read_exported_rows(download_directory) == read_exported_rows(tmp_path / "export")
    assert "本结果表已达到目标" in (download_directory / "report.html").read_text("utf-8")
    assert (download_directory / "model/model.json").exists()
    sheet = openpyxl.load_workbook(download_directory / "labels.xlsx").active
    assert sheet["A1"].value == "照片文件"

    path = f"/projects/{project.id}/results.zip"
    assert httpx.get(backend.url + path).status_code == 401
    assert backend.http.get(path, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert backend.http.get(f"/projects/{project.id + 1000}/results.zip").status_code == 404


def test_status_page__reports_problems_until_they_are_fixed(
    status_page, studio, protected_backend, project_factory
):
    page, backend, config = status_page, protected_backend, build_default_config("zh")
    project = project_factory(backend, photo_count=8, label_count=4, config=config)
    open_status_page(page, backend)
    problems = page.locator(".problems")

    studio.api.delete(f"/api/webhooks/{project.get_webhook()['id']}/")
    ambiguous_config = config.replace("</Choices>", '<Choice value="再看看"/></Choices>')
    studio.api.patch(f"{project.api_path}/", {"label_config": ambiguous_config})
    backend.advance_to_next_poll()
    backend.process_events(project)
    advance_to_next_refresh(page)
    expect(problems).to_contain_text("没有把新标注通知给模型")
    expect(problems).to_contain_text("“再看看”的含义不明")
    assert not set("`[{") & set(problems.inner_text())
    doctor_output = backend.run_cli("doctor", "--language", "zh", check=False).stdout
    assert "异常  新标注通知" in doctor_output
    assert "异常  标注表单" in doctor_output

    studio.api.patch(f"{project.api_path}/", {"label_config": config})
    backend.run_setup("--project", project.id)
    backend.process_events(project)
    advance_to_next_refresh(page)
    expect(problems.locator("p")).to_have_count(0)

    backend.stop()
    advance_to_next_refresh(page)
    expect(page.get_by_text("wsmial 没有响应")).to_be_visible()
    page.get_by_text("下载结果").click()
    expect(page.locator("output")).to_contain_text("下载失败")


def test_download__does_not_block_training(studio, project_factory, synthetic_dataset, tmp_path):
    export_started, export_released = Event(), Event()

    def block_export(request):
        if request.path.startswith("/api/version"):  # Only an export requests this.
            export_started.set()
            export_released.wait(TIMEOUT_SECONDS)
        return forward_request(request, studio.url)

    with (
        run_http_server(block_export) as proxy,
        InProcessBackend(studio, tmp_path / "home", LABEL_STUDIO_URL=proxy.url) as backend,
        ThreadPoolExecutor() as pool,
    ):
        project = project_factory(backend, photo_count=12, label_count=6)
        download = pool.submit(backend.http.get, f"/projects/{project.id}/results.zip")
        try:
            assert export_started.wait(TIMEOUT_SECONDS)
            project.annotate_next_task(synthetic_dataset.labels_by_name)
            project.wait_until_idle(7)
            assert not download.done()
        finally:
            export_released.set()
        table = ZipFile(io.BytesIO(download.result().content)).read("labels.csv")
    assert table.count(b",person,") == 7


@pytest.mark.skipif(sys.platform == "win32", reason="the test sends Ctrl-C as a POSIX signal")
@pytest.mark.usefixtures("feature_directories")
def test_up__switches_to_chinese_and_stops_reporting_a_removed_invalid_file(
    up_studio, synthetic_dataset, tmp_path
):
    home = up_studio.directory.parent
    photo_directory = copy_photos(synthetic_dataset, tmp_path / "photos", 1)
    (photo_directory / "坏.jpg").write_text("<html>")
    with run_up(home, photo_directory) as (project_id, _):
        assert up_studio.api.get_project(project_id)["title"] == "Tooth marks: photos"

    def get_status_text():
        return run_cli("status", "--language", "zh", environment={"WSMIAL_HOME": home}).stdout

    with run_up(home, "--language", "zh", WSMIAL_POLL_SECONDS=1) as (resumed_id, stderr):
        assert resumed_id == project_id
        assert "正在启动 Label Studio" in stderr
        assert "这是齿痕舌吗" in up_studio.api.get_project(project_id)["label_config"]
        wait_until(lambda: "坏.jpg：这不是可识别格式" in get_status_text())
        (photo_directory / "坏.jpg").unlink()
        wait_until(lambda: "坏.jpg" not in get_status_text())
