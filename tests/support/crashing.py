"""Runs `wsmial`, and kills it with SIGKILL at a call of the function that CRASH_AT names.

CRASH_AT is "<key of CRASH_POINTS>,<call number, from 1>,<before or after>".
"""

import itertools
import os
import signal

from ls_backend.cli import main
from ls_backend.studio.client import StudioClient
from ls_backend.worker.publisher import Publisher
from tests.support.seeded_cli import patch_backend
from wsmial_core.features.reader import Reader
from wsmial_core.training.loop import TrainingLoop

CRASHING_PROGRAM = ("-m", "tests.support.crashing")
# The function's owner, its name, and a predicate on its arguments that selects the calls to count.
CRASH_POINTS = {
    "reading": (Reader, "extract_features", lambda *_: True),
    "training": (TrainingLoop, "run_step", lambda *_: True),
    "saving": (os, "fsync", lambda *_: True),
    "creating": (Publisher, "_create_predictions", lambda _, updates: bool(updates)),
    "updating": (StudioClient, "update_prediction", lambda *_: True),
    "switching": (StudioClient, "update_project", lambda _, __, fields: "model_version" in fields),
}


def install_crash(crash_point, call_number, phase):
    owner, name, should_count = CRASH_POINTS[crash_point]
    original, call_numbers = getattr(owner, name), itertools.count(1)

    def call_and_crash(*arguments, **options):
        if not should_count(*arguments) or next(call_numbers) != int(call_number):
            return original(*arguments, **options)
        if phase == "after":
            original(*arguments, **options)
        return os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, call_and_crash)


if __name__ == "__main__":
    patch_backend()
    install_crash(*os.environ["CRASH_AT"].split(","))
    main(prog_name="wsmial")
