"""The selection of a language for a browser and for log output."""

import subprocess
import sys

import pytest

from ls_backend.i18n import parse_accept_language


@pytest.mark.parametrize(
    ("header", "expected_code"),
    [
        ("zh-CN,zh;q=0.9,en;q=0.8", "zh"),
        ("en;q=0.5, ZH-tw", "zh"),
        ("de,en-GB;q=0.7,zh;q=0.3", "en"),
        ("fr, zh;q=0", "en"),
        ("zh;q=,;;", "zh"),
        ("", "en"),
    ],
)
def test_parse_accept_language__selects_the_best_supported_language(header, expected_code):
    assert parse_accept_language(header) == expected_code


def test_set_terminal_language__translates_logged_warnings(tmp_path):
    (damaged_file := tmp_path / "100%s.features").write_bytes(b"damaged")
    # A subprocess is required, because pytest's log handlers disable `logging.lastResort`.
    script = (
        "import sys, pathlib; from ls_backend import i18n; from wsmial_core import storage;"
        "i18n.set_terminal_language('zh'); storage.read_cache_file(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-c", script, damaged_file]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stderr.startswith(f"{damaged_file} 已损坏")
