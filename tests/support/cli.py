"""Running `wsmial` commands, in the test's process or in another."""

import csv
import os
import subprocess
import sys

from click.testing import CliRunner

lazy from ls_backend.cli import main

_SETTING_PREFIXES = ("WSMIAL_", "LABEL_STUDIO_")


def build_environment(overrides):
    """Build a process environment without the developer's own settings."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "WSMIAL_WEIGHTS" or not name.startswith(_SETTING_PREFIXES)
    }
    return (
        environment | {"LANGUAGE": "en"} | {name: str(value) for name, value in overrides.items()}
    )


def run_cli(*arguments, environment, check=True):
    """Run a command in this process. An unhandled exception fails the test."""
    variables = dict.fromkeys(os.environ) | build_environment(environment)
    result = CliRunner(catch_exceptions=False).invoke(
        main, list(map(str, arguments)), env=variables, prog_name="wsmial"
    )
    assert not check or result.exit_code == 0, result.stderr
    return result


def run_cli_process(*arguments, environment, check=True, source=None):
    """Run a command in a subprocess. `source` is the directory of another release to run."""
    result = subprocess.run(
        [sys.executable, "-m", "ls_backend", *map(str, arguments)],
        env=build_environment(environment),
        cwd=source,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def read_exported_rows(directory):
    """Read an export's labels.csv, by file name."""
    with (directory / "labels.csv").open(encoding="utf-8-sig", newline="") as table:
        return {row["file"]: row for row in csv.DictReader(table)}
