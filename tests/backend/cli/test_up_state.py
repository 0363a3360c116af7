"""`up` leaves no process-wide state behind. The end-to-end tests cover its normal operation."""

import signal

from tests.support.cli import run_cli


def test_up__restores_signal_handlers_and_releases_the_lock(tmp_path):
    expected_handler = signal.getsignal(signal.SIGTERM)
    for _ in range(2):
        result = run_cli(
            "up", tmp_path / "missing", environment={"WSMIAL_HOME": tmp_path}, check=False
        )
        assert result.exit_code == 1
        assert str(tmp_path / "missing") in result.stderr
        assert signal.getsignal(signal.SIGTERM) == expected_handler
