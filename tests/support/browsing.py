"""Driving Label Studio in a browser. WSMIAL_TEST_SCREENSHOTS names a directory for screenshots."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

UI_TIMEOUT_MILLISECONDS = 60_000
expect.set_options(timeout=UI_TIMEOUT_MILLISECONDS)
# The laptop's viewport is what a browser leaves of a 1366 x 768 screen.
LAPTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1366, "height": 657}, {"width": 360, "height": 740}

# Htx is the editor's store. The editor ignores input while it loads or submits a task.
_IS_EDITOR_READY_SCRIPT = """taskId => {
  const store = window.Htx, annotation = store?.annotationStore?.selected;
  return annotation && store.task?.id === taskId && !store.isLoading && !store.isSubmitting
    && annotation.objects.every(tag => tag.type !== "image" || tag.imageIsLoaded && tag.stageRef);
}"""


@contextmanager
def open_logged_in_page(browser, studio, **context_options):
    """Yield a blank page that has the manager's session cookie."""
    with browser.new_context(viewport=LAPTOP_VIEWPORT, **context_options) as context:
        context.set_default_timeout(UI_TIMEOUT_MILLISECONDS)
        login_url = f"{studio.url}/user/login/"
        context.request.get(login_url)
        cookies = {cookie["name"]: cookie["value"] for cookie in context.cookies()}
        form = {
            "email": studio.login.email,
            "password": studio.login.password,
            "csrfmiddlewaretoken": cookies["csrftoken"],
        }
        assert context.request.post(login_url, form=form, max_redirects=0).status == 302
        yield context.new_page()


def save_screenshot(page, name, **options):
    if directory := os.environ.get("WSMIAL_TEST_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(directory, f"{name}.jpg"), quality=80, **options)


def wait_for_editor(page, task_id):
    """Wait until the editor has drawn this task, and accepts input."""
    page.wait_for_function(_IS_EDITOR_READY_SCRIPT, arg=task_id)
    expect(page.locator("canvas").first).to_be_visible()
    wait_for_repaint(page)


def wait_for_repaint(page):
    """Wait for two frames. The editor updates the hit regions of its canvas on a frame."""
    page.evaluate(
        "new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
    )


def open_task(page, project, task_id):
    """Open a task as a click in the Data Manager does."""
    page.goto(f"{project.api.url}/projects/{project.id}/data?task={task_id}")
    wait_for_editor(page, task_id)


def start_labeling(page, studio, project_id):
    """Click "Label All Tasks", and return the first task as it was served."""
    page.goto(f"{studio.url}/projects/{project_id}/data")
    return _capture_next_task(page, page.get_by_text("Label All Tasks").click)


def submit_and_get_next_task(page):
    return _capture_next_task(page, lambda: page.keyboard.press("Control+Enter"))


def skip_and_get_next_task(page):
    return _capture_next_task(page, lambda: page.keyboard.press("Control+Space"))


def get_prefilled_choice(task):
    """Return the choice that a served task is prefilled with, or None."""
    result = task["predictions"][0]["result"]
    return result[0]["value"]["choices"][0] if result else None


def assert_choice_selected(page, choice):
    expect(page.locator(f'input[name="{choice}"]')).to_be_checked()
    expect(page.locator("canvas").first).to_be_visible()


def assert_editor_fits_viewport(page):
    """Assert that the photo and the three choices are above the buttons, without scrolling."""
    button = page.get_by_role("button", name=re.compile("submit|update", re.IGNORECASE)).first
    button_top = button.bounding_box()["y"]
    canvas, choices = page.locator("canvas").first, page.locator(".ant-radio-wrapper").all()
    assert len(choices) == 3
    for element in (canvas, *choices):
        expect(element).to_be_in_viewport(ratio=0.99)
        box = element.bounding_box()
        assert 0 < box["y"] < box["y"] + box["height"] < button_top < LAPTOP_VIEWPORT["height"]
    assert canvas.bounding_box()["height"] > 350


def open_status_page(page, backend):
    """Open the status page with a clock that `advance_to_next_refresh` can move."""
    page.clock.install()
    page.goto(backend.page_url)


def advance_to_next_refresh(page):
    """Skip the interval after which the status page updates itself."""
    page.clock.fast_forward(5000)


def _capture_next_task(page, action):
    with page.expect_response(lambda response: "next_task" in response.url) as response_info:
        action()
    task = response_info.value.json()
    wait_for_editor(page, task["id"])
    return task
