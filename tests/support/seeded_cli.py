"""The settings of backends under test. As a script, it runs `wsmial` with them in a subprocess."""

import os

from ls_backend.cli import main
from ls_backend.project import state
from wsmial_core.settings import PRESETS
lazy from tests.support.features import Reader, build_memoized_extractor

AUDIT_SEED = "tests"
FEATURES_VARIABLE = "TEST_FEATURE_DIRECTORIES"
# Synthetic tongues are learned as well in these steps as in the default 160.
REFIT_STEPS = 40
SHORT_PRESET = PRESETS["default"].copy_with(
    refit=PRESETS["default"].refit.copy_with(min_steps=REFIT_STEPS, max_steps=REFIT_STEPS)
)


def patch_backend():
    state.generate_audit_seed = lambda: AUDIT_SEED
    PRESETS["default"] = SHORT_PRESET
    if directories := os.environ.get(FEATURES_VARIABLE):
        Reader.extract_features = build_memoized_extractor(directories.split(os.pathsep))


def run_seeded():
    patch_backend()
    main(prog_name="wsmial")


if __name__ == "__main__":
    run_seeded()
