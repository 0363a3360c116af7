"""A backend process while its Label Studio is suspended or stopped."""

import psutil

from tests.support.backends import BackendProcess
from tests.support.payloads import make_choice_result
from tests.support.polling import wait_until


def test_status__is_accurate_while_label_studio_is_suspended_or_stopped(
    studio_factory, project_factory, tmp_path
):
    with studio_factory() as studio, BackendProcess(studio, tmp_path / "home") as backend:
        project = project_factory(backend, photo_count=30, label_count=10)
        studio_process = psutil.Process(studio.process.pid)
        studio_process.suspend()
        try:
            for action in ("ANNOTATION_UPDATED", "NO_SUCH_EVENT", "ANNOTATION_CREATED"):
                event = {"action": action, "project": {"id": project.id}}
                assert backend.http.post("/webhook", json=event).is_success
            # A running cycle may be listing the predictions, which times out after 300 s.
            wait_until(
                lambda: project.get_status()["activity"] == "Waiting for Label Studio", timeout=340
            )
        finally:
            studio_process.resume()

        backend.stop()
        studio.stop()
        backend.start()
        backend.wait_for_status(
            project, lambda status: status and "does not answer" in (status["error"] or "")
        )
        assert "of 30 photos" in backend.http.get("/").text
        assert "of 30 photos" in backend.run_cli("status").stdout

        studio.start()
        project.submit(project.get_next_task(), make_choice_result(marked=True))
        project.wait_until_idle(11, error=None)
