"""The copying of Label Studio's output to its log file."""

import sys
from pathlib import Path

import pytest

from ls_backend.studio import launcher


@pytest.mark.skipif(sys.platform != "linux", reason="requires /dev/full")
def test_write_log__full_disk_drains_the_output_silently(capfd):
    lines = iter([b"a request"] * 3)
    launcher._write_log(lines, Path("/dev/full"))
    assert list(lines) == []
    assert capfd.readouterr().err == ""
