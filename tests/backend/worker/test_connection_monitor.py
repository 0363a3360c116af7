from unittest.mock import Mock

import pytest

from ls_backend.studio.transport import StudioError, StudioUnavailableError
from ls_backend.worker.connection_monitor import ConnectionMonitor


def test_refresh_users__ignores_refusal_but_reports_outage():
    errors = StudioError("forbidden"), StudioUnavailableError("timed out")
    client = Mock(get_user_names=Mock(side_effect=errors))
    monitor = ConnectionMonitor(client, settings=None, directory=None, status_store=None)
    monitor.refresh_users()
    with pytest.raises(StudioUnavailableError):
        monitor.refresh_users()
