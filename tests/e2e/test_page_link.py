"""The requests that the status page makes in a browser carry the token of its link."""

from zipfile import ZipFile

from playwright.sync_api import expect

from tests.support.browsing import UI_TIMEOUT_MILLISECONDS, open_status_page


def test_status_page__link_authorizes_crops_updates_languages_and_the_download(
    browser, backend, project_factory
):
    project_factory(backend, photo_count=2)
    with browser.new_context() as context:
        context.set_default_timeout(UI_TIMEOUT_MILLISECONDS)
        page = context.new_page()
        with page.expect_response(lambda response: "/tongues/" in response.url) as crop_info:
            open_status_page(page, backend)
        assert crop_info.value.ok
        page.locator('nav a[lang="zh"]').click()
        expect(page.get_by_text("下载结果")).to_be_visible()
        page.wait_for_load_state()
        page.evaluate("refreshPage()")
        expect(page.locator("#stale")).to_be_hidden()
        with page.expect_download() as download_info:
            page.get_by_text("下载结果").click()
        with ZipFile(download_info.value.path()) as archive:
            assert "labels.csv" in archive.namelist()

        assert page.goto(backend.url).status == 403
        expect(page.locator("body")).to_contain_text("wsmial status")
