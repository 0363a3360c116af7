"""Earlier releases from the git history, whose stored files must continue to open."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.seeded_cli import REFIT_STEPS

FIRST_RELEASE, SECOND_RELEASE, THIRD_RELEASE = "26c05de", "95716bb", "7df4d93"
REPOSITORY = Path(__file__).parents[2]


def extract_release(directory, commit):
    """Extract a release into `directory`, and return that. Without the history, skip the test."""
    command = ["git", "archive", commit, "ls_backend", "wsmial_core", "label_config.xml", "docs"]
    try:
        archive = subprocess.check_output(command, cwd=REPOSITORY)
    except subprocess.CalledProcessError:
        pytest.skip("this checkout lacks the git history")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory)
    # The first two releases convert their networks with TorchScript, which PyTorch has removed.
    replace_source(
        directory / "wsmial_core/features/compiled.py",
        "(network, example_input=example,",
        "(torch.export.export(network, (example,)),",
    )
    replace_source(
        directory / "wsmial_core/settings.py",
        "refit: Training = Training()",
        f"refit: Training = Training(min_steps={REFIT_STEPS}, max_steps={REFIT_STEPS})",
    )
    return directory


def replace_source(path, old, new):
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
