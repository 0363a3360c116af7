"""Speed of the library and of the commands that need no Label Studio."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benchmarks.data import CACHE_DIRECTORY, DATA_DIRECTORY, Metrics, load_dataset
from benchmarks.speed import throughput
from benchmarks.speed.inputs import write_perturbed_features, write_uncached_photos
from benchmarks.speed.profiling import measure_seconds, read_peak_megabytes
from tests.support.cli import build_environment, run_cli_process
from wsmial_core.evaluation.assessment import assess
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.query.strategies import select_shortlist
from wsmial_core.round import Evidence, run_round
from wsmial_core.settings import PRESETS

LABEL_COUNT = 300
RANKING_POOL_SIZES = 10_000, 100_000
ASSESSMENT_POOL_SIZES = 1108, 11_000
_AVX2_ENVIRONMENT = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_DATASET_ARGUMENTS = (
    DATA_DIRECTORY / "tongues/images",
    "--labels",
    DATA_DIRECTORY / "tongues/labels.csv",
)


def measure_reading(directory: Path) -> Metrics:
    """Measure feature extraction on several types of photo."""
    warm_up_directory = write_uncached_photos(directory / "warm-up", 4, size=(600, 500))
    small_set = write_uncached_photos(directory / "small-set", 40)
    large_set = write_uncached_photos(directory / "large-set", 200)
    high_resolution_set = write_uncached_photos(directory / "12-megapixels", 24, size=(4000, 3000))
    cases = {
        "read": (large_set, {}),
        "read whole frames": (DATA_DIRECTORY / "frames/images", {}),
        "read 12 megapixels": (high_resolution_set, {}),
        "read with AVX2 alone": (small_set, _AVX2_ENVIRONMENT),
    }
    metrics: Metrics = {}
    for name, (photo_directory, environment) in cases.items():
        rate = _run_throughput_process([warm_up_directory, photo_directory], environment)
        metrics[f"{name}, photos/s"] = {"now": rate}
    dataset = load_dataset("tongues")
    file_sizes = [dataset.store.get_path(key).stat().st_size for key in dataset.labels]
    return metrics | {"cache, KB a photo": median(file_sizes) / 1000}


def measure_predicting(directory: Path) -> Metrics:
    """Measure the `predict` command and `predict_photos`, without and with deep training."""
    warm_up_directory = write_uncached_photos(directory / "warm-up", 4)
    small_set = write_uncached_photos(directory / "small-set", 100)
    large_set = write_uncached_photos(directory / "large-set", 400)
    values = {}
    for name, fine_tune in {"refit": False, "deep": True}.items():
        model_directory = _train_cached_model(name, fine_tune=fine_tune)
        predict = partial(run_cli_process, "predict", "--model", model_directory, environment={})
        durations = [
            measure_seconds(partial(predict, path)) for path in warm_up_directory.iterdir()
        ]
        values[f"predict 1, {name}, s"] = median(durations[1:])
        values[f"predict 400, {name}, s"] = measure_seconds(partial(predict, large_set))
        values[f"library, {name}, photos/s"] = _run_throughput_process(
            [warm_up_directory, small_set, model_directory], environment={}
        )
    return {name: {"now": value} for name, value in values.items()}


def measure_commands(directory: Path) -> Metrics:
    """Measure whole commands, including start-up, on photos with cached features."""
    (directory / "cache").symlink_to(CACHE_DIRECTORY)
    simulate_arguments = "simulate", *_DATASET_ARGUMENTS, "--repeats", 1
    commands = {
        "train --quick, cached": (
            "train",
            *_DATASET_ARGUMENTS,
            "--quick",
            "--out",
            directory / "model",
        ),
        "simulate 3 rounds, cached": (*simulate_arguments, "--budget", 300),
        "simulate --finish, cached": (*simulate_arguments, "--finish"),
        "--help": ("--help",),
    }
    run_command = partial(run_cli_process, environment={"WSMIAL_HOME": directory})
    return {
        f"{name}, s": measure_seconds(partial(run_command, *arguments))
        for name, arguments in commands.items()
    }


def measure_large_pools(directory: Path) -> Metrics:
    """Measure a round that scores a whole large pool, and `assess` on a shortlisted one."""
    store = FeatureStore(directory, Reader("dinov2"))
    keys = write_perturbed_features(store, max(RANKING_POOL_SIZES))
    labels = dict(zip(keys[:LABEL_COUNT], load_dataset("tongues").labels.values(), strict=False))
    metrics: Metrics = {}
    for pool_size in RANKING_POOL_SIZES:
        # A new process for each size, since the peak memory of a process never decreases.
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            future = executor.submit(
                _measure_ranking, directory, Evidence(keys[:pool_size], labels)
            )
            metrics[f"rank {pool_size}"] = future.result()
    for pool_size in ASSESSMENT_POOL_SIZES:
        evidence = Evidence(keys[:pool_size], labels)
        shortlist = select_shortlist(evidence.unlabeled, labels, probabilities={})
        result = run_round(store, evidence, PRESETS["default"], shortlist=shortlist)
        assess_round = partial(assess, result, evidence, audit_keys=keys[:pool_size:7])
        duration = min(measure_seconds(assess_round) for _ in range(3))
        metrics[f"stop estimate at {pool_size}"] = {"s": duration}
    return metrics


def _measure_ranking(cache_directory: Path, evidence: Evidence) -> dict[str, float]:
    store = FeatureStore(cache_directory, Reader("dinov2"))
    duration = measure_seconds(lambda: run_round(store, evidence, PRESETS["default"], count=100))
    return {"s": duration, "peak MB": read_peak_megabytes(os.getpid())}


def _run_throughput_process(paths: Sequence[Path], environment: Mapping[str, str]) -> float:
    command = [sys.executable, "-m", throughput.__name__, *map(str, paths)]
    return float(subprocess.check_output(command, env=build_environment(environment)))


def _train_cached_model(name: str, *, fine_tune: bool) -> Path:
    """Return the directory of a model of all of Tongues, and train it if it does not exist."""
    home_directory = CACHE_DIRECTORY / "speed-models"
    model_directory = home_directory / name
    manifest_path = model_directory / "model.json"
    if not manifest_path.exists():
        options = ["--out", model_directory, *([] if fine_tune else ["--quick"])]
        environment = {"WSMIAL_HOME": home_directory}
        run_cli_process("train", *_DATASET_ARGUMENTS, *options, environment=environment)
    # Deep training can reject the fine-tuned network, and the timing would then be the refit's.
    assert bool(json.loads(manifest_path.read_text())["tuned"]) == fine_tune
    return model_directory
