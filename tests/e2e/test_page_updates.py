"""Updates of the status page preserve the focus, selection and scroll position in a browser."""

import pytest
from playwright.sync_api import expect

from ls_backend.i18n import Language
from ls_backend.project.status import AnnotatorCount, QueueEntry, Status, TaskNote
from ls_backend.web.page import SCRIPTS, render_page
from ls_backend.web.security import PAGE_HEADERS
from tests.support.servers import run_http_server

LAPTOP_VIEWPORT = {"width": 1366, "height": 657}


def make_notes(task_ids, note_type=TaskNote):
    return [
        note_type(task=task_id, file=f"photo-{task_id}.jpg", note="A note") for task_id in task_ids
    ]


SHORT_STATUS = Status(
    title="Ward 2",
    invite="http://127.0.0.1/invite",
    doctors=[AnnotatorCount(name="Li")],
    unreadable=make_notes(range(100, 130)),
    queue=make_notes(range(200, 208), QueueEntry),
)
LONG_STATUS = SHORT_STATUS.model_copy(
    update={
        "second_reading": "Three photos wait for a second doctor.",
        "doctors": [AnnotatorCount(name="Li"), AnnotatorCount(name="Wang")],
        "second_look": make_notes(range(3)),
    }
)
parametrize_transitions = pytest.mark.parametrize(
    ("old_status", "new_status"),
    [(SHORT_STATUS, LONG_STATUS), (LONG_STATUS, SHORT_STATUS)],
    ids=["growing", "shrinking"],
)


@pytest.fixture(params=[True, False], ids=["with-moveBefore", "without-moveBefore"])
def page(browser, request):
    """A blank page. Idiomorph preserves more state with `moveBefore`, which some browsers lack."""
    with browser.new_context(viewport=LAPTOP_VIEWPORT) as context:
        if not request.param:
            context.add_init_script("delete Element.prototype.moveBefore")
        yield context.new_page()


@pytest.fixture
def show_status(page):
    """A function that opens `page` with a status, or makes the open page update to it."""
    statuses = []

    def handle_request(request):
        if script := SCRIPTS.get(request.path.removeprefix("/")):
            return 200, PAGE_HEADERS | {"Content-Type": "text/javascript"}, script
        html = render_page(statuses, Language("en", web=True))
        return 200, PAGE_HEADERS | {"Content-Type": "text/html"}, html.encode()

    def show_status(status):
        statuses[:] = [status]
        if page.url == "about:blank":
            page.goto(server.url)
        page.evaluate("refreshPage()")
        expect(page.locator("#stale")).to_be_hidden()
        expect(page.locator(".doctors td:first-child")).to_have_count(len(status.doctors))

    with run_http_server(handle_request) as server:
        yield show_status


def get_viewport_y(locator):
    return locator.bounding_box()["y"]


def scroll_to_viewport_y(locator, y):
    locator.evaluate("(element, y) => scrollBy(0, element.getBoundingClientRect().top - y)", y)
    assert get_viewport_y(locator) == pytest.approx(y, abs=1)


@parametrize_transitions
def test_refresh_page__focused_link_keeps_its_position(page, show_status, old_status, new_status):
    show_status(old_status)
    link = page.get_by_role("link", name="photo-100.jpg")
    link.focus()
    scroll_to_viewport_y(link, 400)
    show_status(new_status)
    expect(link).to_be_focused()
    assert get_viewport_y(link) == pytest.approx(400, abs=2)


@parametrize_transitions
def test_refresh_page__visible_content_keeps_its_position_if_focus_is_offscreen(
    page, show_status, old_status, new_status
):
    show_status(old_status)
    page.get_by_text("Label photos").focus()
    link = page.get_by_role("link", name="photo-110.jpg")
    scroll_to_viewport_y(link, 100)
    show_status(new_status)
    assert get_viewport_y(link) == pytest.approx(100, abs=2)


@parametrize_transitions
def test_refresh_page__invite_link_stays_selected(page, show_status, old_status, new_status):
    show_status(old_status)
    page.locator(".invite").click()
    show_status(new_status)
    assert page.evaluate("getSelection().toString()").strip() == SHORT_STATUS.invite


def test_refresh_page__new_problem_is_visible_at_the_top(page, show_status):
    show_status(SHORT_STATUS)
    page.get_by_text("Label photos").focus()
    show_status(SHORT_STATUS.model_copy(update={"error": "The disk is full."}))
    expect(page.get_by_text("The disk is full.")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") == 0


@pytest.mark.parametrize("task_ids", [(3, 2, 1), (2, 9, 3, 1), (3, 1, 2), (9, 2), (1, 3)])
def test_refresh_page__reorders_a_list_and_keeps_the_focus(page, show_status, task_ids):
    show_status(SHORT_STATUS.model_copy(update={"queue": make_notes((1, 2, 3), QueueEntry)}))
    page.get_by_role("link", name="photo-2.jpg").focus()
    show_status(SHORT_STATUS.model_copy(update={"queue": make_notes(task_ids, QueueEntry)}))
    expected_names = [f"photo-{task_id}.jpg" for task_id in task_ids]
    expect(page.locator(".queue a")).to_have_text(expected_names)
    expect(page.locator("a:focus")).to_have_text(["photo-2.jpg"] if 2 in task_ids else [])


def test_refresh_page__keeps_the_download_message(page, show_status):
    show_status(SHORT_STATUS)
    page.locator("output").evaluate("output => { output.value = 'Preparing'; }")
    show_status(LONG_STATUS)
    expect(page.locator("output")).to_have_text("Preparing")


def test_refresh_page__error_response_keeps_the_content_and_shows_a_warning(page, show_status):
    show_status(SHORT_STATUS)
    page.route(page.url, lambda route: route.fulfill(status=500, body="Internal Server Error"))
    page.evaluate("refreshPage()")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.get_by_role("link", name="Ward 2")).to_be_visible()
