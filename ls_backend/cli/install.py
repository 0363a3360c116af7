"""The `install-studio` command: installs Label Studio without its incompatible version pins."""

import sys
from collections.abc import Iterable
lazy import json
lazy import subprocess
lazy from importlib.metadata import requires

import click
lazy from packaging.requirements import Requirement

from ls_backend.cli.console import print_result
from ls_backend.cli.options import output_language_option
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg

STUDIO_REQUIREMENT = "label-studio>=1.23.2,<1.24"
_PIN_REPLACEMENTS = {
    # The pinned release calls an API that Python has removed.
    "django-environ": ["django-environ>=0.12"],
    # The pinned release requires numpy 2.2, and wsmial requires a later SDK.
    "label-studio-sdk": [],
    # The pinned release has no wheel for this Python, and Label Studio never imports it.
    "pyarrow": [],
}


@click.command("install-studio")
@output_language_option
def install_studio() -> None:
    """Install the Label Studio that `up` runs."""
    report = _run_pip_install(
        "--dry-run", "--ignore-installed", "--no-deps", "-q", "--report=-", STUDIO_REQUIREMENT
    )
    studio_requirements = json.loads(report)["install"][0]["metadata"]["requires_dist"]
    print_result(msg("Installing Label Studio. This takes a few minutes."))
    # With wsmial's requirements included, pip selects versions that satisfy both packages.
    _run_pip_install(
        "--no-warn-conflicts",
        *_replace_incompatible_pins(studio_requirements),
        *requires("wsmial") or [],
    )
    # Label Studio is installed last, so that an interrupted installation does not look complete.
    _run_pip_install("--no-deps", STUDIO_REQUIREMENT)
    print_result(msg("Label Studio is installed. Start it with: wsmial up"))


def _replace_incompatible_pins(requirements: Iterable[str]) -> list[str]:
    """Drop the requirements whose markers do not apply, and apply `_PIN_REPLACEMENTS`."""
    return [
        replacement
        for requirement in map(Requirement, requirements)
        if not requirement.marker or requirement.marker.evaluate()
        for replacement in _PIN_REPLACEMENTS.get(requirement.name, [str(requirement)])
    ]


def _run_pip_install(*arguments: str) -> bytes:
    """Run `pip install` and return its stdout. Its stderr goes to the terminal."""
    command = [sys.executable, "-m", "pip", "install", *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if process.returncode:
        raise WsmialError(
            msg(
                "pip could not install Label Studio; its reason is above. Check the connection to "
                "PyPI or your mirror, and run this again."
            )
        )
    return process.stdout
