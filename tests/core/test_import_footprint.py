"""The modules that the core loads. Each test needs a new interpreter."""

import json
import subprocess
import sys

import pytest

IMPORT_CORE_SCRIPT = """
import sys
import wsmial_core.evaluation.learning_curve, wsmial_core.features.compiled, wsmial_core.library
import wsmial_core.localization.search
print(*(name for name, module in sys.modules.items() if module))
"""
RUN_ROUNDS_SCRIPT = """
import json, sys
from pathlib import Path
import ls_backend.worker.service
from wsmial_core.evaluation.simulation import simulate_project
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from tests.support.seeded_cli import SHORT_PRESET
store = FeatureStore(Path(sys.argv[1]), Reader("dinov2"))
steps = simulate_project(store, json.load(sys.stdin), SHORT_PRESET, 0)
next(step for step in steps if step.assessment.finish.wrong_rows)
print(*sys.modules)
"""


def list_loaded_modules(script, *arguments, stdin=""):
    command = sys.executable, "-c", script, *arguments
    return set(subprocess.check_output(command, input=stdin, text=True).split())


@pytest.mark.slow
def test_core__imports_no_backend_telemetry_or_slow_library():
    modules = list_loaded_modules(IMPORT_CORE_SCRIPT)
    prefixes = "label_studio", "ls_backend", "fastapi", "flask", "openvino_telemetry"
    assert "wsmial_core.localization.search" in modules
    assert [name for name in modules if name.startswith(prefixes)] == []
    assert modules & {"torchvision", "sklearn"} == set()


@pytest.mark.slow
def test_backend_rounds__import_no_large_library(synthetic_dataset):
    modules = list_loaded_modules(
        RUN_ROUNDS_SCRIPT,
        synthetic_dataset.store.directory.parent,
        stdin=json.dumps(synthetic_dataset.labels),
    )
    assert "wsmial_core.round" in modules
    assert modules & {"torch._dynamo", "torchvision", "sklearn"} == set()
