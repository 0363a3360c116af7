"""The time from a Submit to the new queue order in Label Studio, and the time of an export."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import resnet
from benchmarks.data import Labels, Metrics, load_dataset
from benchmarks.speed.backend import TIMEOUT_SECONDS, BenchmarkBackend
from benchmarks.speed.inputs import write_perturbed_features
from benchmarks.speed.profiling import measure_seconds, read_peak_megabytes
from ls_backend.label_config.defaults import build_default_config
from ls_backend.project.photo_index import PhotoIndex
from ls_backend.project.state import ProjectDirectory
from ls_backend.studio.client import StudioClient
from tests.support.payloads import make_choice_result
from tests.support.polling import wait_until
from tests.support.projects import LiveProject
from tests.support.studio import StudioServer
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.storage import compute_content_key, write_document

LABEL_COUNT = 300
ROUND_COUNT = 9
LARGE_TASK_COUNT = 11_000
# A fast annotator, who leaves the backend too little time to update all other predictions.
ANNOTATION_INTERVAL_SECONDS = 4
BURST_TASK_COUNT, BURST_LENGTH, BURST_COUNT = 705, 10, 5
LISTING_INTERVAL_SECONDS = 0.2


def measure_rounds(directory: Path) -> Metrics:
    """Measure rounds and an export in a small and a large project, and the ResNet34 baseline."""
    metrics: Metrics = {"20 epochs of ResNet34, s": _estimate_resnet_training_seconds()}
    with StudioServer(directory / "studio") as studio:
        for task_count in (len(load_dataset("tongues").labels), LARGE_TASK_COUNT):
            home_directory = directory / str(task_count)
            project_id, labels_by_url = _create_cached_project(studio, home_directory, task_count)
            with BenchmarkBackend(studio, home_directory) as backend:
                project = backend.run_setup("--project", project_id)
                round_metrics = _measure_round_latency(project, labels_by_url)
                round_metrics["peak MB"] = read_peak_megabytes(backend.process.pid)
                metrics[f"round at {task_count}"] = round_metrics
                run_export = partial(backend.run_cli, "export", "--out", home_directory / "out")
                metrics[f"export at {task_count}, s"] = measure_seconds(run_export)
    return metrics | measure_bursts(directory / "bursts")


def measure_bursts(directory: Path) -> Metrics:
    """Measure the median of several bursts of Submits, while a client lists the predictions."""
    with StudioServer(directory / "studio") as studio:
        home_directory = directory / "home"
        project_id, labels_by_url = _create_cached_project(studio, home_directory, BURST_TASK_COUNT)
        with BenchmarkBackend(studio, home_directory) as backend:
            project = backend.run_setup("--project", project_id)
            bursts = [
                _measure_burst(project, labels_by_url, LABEL_COUNT + index * BURST_LENGTH)
                for index in range(BURST_COUNT)
            ]
    medians = {name: float(np.median([burst[name] for burst in bursts])) for name in bursts[0]}
    return {f"burst at {BURST_TASK_COUNT}": medians}


def _estimate_resnet_training_seconds() -> float:
    """Time one epoch in float32 after a warm-up, and multiply it by 20."""
    dataset, network = load_dataset("tongues"), resnet.create_network()
    pixels = resnet.load_pixels(list(dataset.paths.values())[:LABEL_COUNT])
    labels = torch.tensor(list(dataset.labels.values())[:LABEL_COUNT]).long()
    fine_tune = partial(resnet.fine_tune_network, network, use_bfloat16=False)
    fine_tune(pixels[:4], labels[:4], epoch_count=2)
    return 20 * measure_seconds(lambda: fine_tune(pixels, labels, epoch_count=1))


def _create_cached_project(
    studio: StudioServer, home_directory: Path, task_count: int
) -> tuple[int, Labels]:
    """Create a project with `LABEL_COUNT` annotations, and fill the backend's cache for it.

    No photo is uploaded. The backend finds each task's URL in its index, so it downloads nothing.

    Returns:
        The project's id, and the true labels by URL, which is also each task's file name.
    """
    dataset, client = load_dataset("tongues"), StudioClient(studio.url, studio.login.token)
    project_id = client.create_project(title="Benchmark", label_config=build_default_config())
    directory = ProjectDirectory.from_project(home_directory, client.get_project(project_id))
    store = FeatureStore(directory.cache, Reader("dinov2"))
    real_keys = list(dataset.labels)[:task_count]
    keys = [*real_keys, *write_perturbed_features(store, task_count - len(real_keys))]
    store.directory.mkdir(parents=True, exist_ok=True)
    for key in real_keys:
        store.get_path(key).hardlink_to(dataset.store.get_path(key))
    urls = [f"/data/upload/{project_id}/{key}.jpg" for key in keys]
    entries = {
        compute_content_key(url.encode()): (key, True) for url, key in zip(urls, keys, strict=True)
    }
    index_path = store.directory.with_name(f"{store.directory.name}.json")
    write_document(index_path, PhotoIndex(photos=entries))

    labels_by_url = dict(zip(urls, cycle(dataset.labels.values()), strict=False))
    tasks: list[dict[str, Any]] = [{"data": {"image": url, "file": url}} for url in urls]
    for index in np.random.default_rng(0).permutation(len(real_keys))[:LABEL_COUNT]:
        tasks[index]["annotations"] = [{"result": make_choice_result(labels_by_url[urls[index]])}]
    studio.api.post(f"/api/projects/{project_id}/import", tasks)
    return project_id, labels_by_url


def _measure_round_latency(project: LiveProject, labels_by_url: Labels) -> dict[str, float]:
    """Submit `ROUND_COUNT` annotations, and time each until its round appears in the status."""
    project.wait_until_idle(LABEL_COUNT)
    total_durations, backend_durations, studio_durations = [], [], []
    for label_count in range(LABEL_COUNT + 1, LABEL_COUNT + ROUND_COUNT + 1):
        time.sleep(ANNOTATION_INTERVAL_SECONDS)
        project.annotate_next_task(labels_by_url)
        start_time = time.perf_counter()
        last_round = _wait_for_round(project, label_count)
        total_durations.append(time.perf_counter() - start_time)
        backend_durations.append(last_round["seconds"] - last_round["studio_seconds"])
        studio_durations.append(last_round["studio_seconds"])
    return {
        "Submit to new order, s": float(np.median(total_durations)),
        "our share, s": float(np.median(backend_durations)),
        "Label Studio's share, s": float(np.median(studio_durations)),
        "slowest, s": max(total_durations),
        "then until idle, s": measure_seconds(project.wait_until_idle),
    }


def _measure_burst(project: LiveProject, labels_by_url: Labels, label_count: int) -> Metrics:
    """Submit `BURST_LENGTH` annotations without a pause, and wait for the order that has them all.

    Args:
        label_count: The number of labels before the burst.
    """
    project.wait_until_idle(label_count)
    process = psutil.Process(project.backend.process.pid)
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    with _list_predictions_repeatedly(project):
        for _ in range(BURST_LENGTH):
            project.annotate_next_task(labels_by_url)
        seconds = measure_seconds(partial(_wait_for_round, project, label_count + BURST_LENGTH))
    return {
        "last Submit to settled order, s": seconds,
        "backend's CPU time, s": sum(process.cpu_times()[:2]) - initial_cpu_seconds,
        "then until idle, s": measure_seconds(project.wait_until_idle),
    }


@contextmanager
def _list_predictions_repeatedly(project: LiveProject) -> Iterator[None]:
    stopped = Event()

    def list_until_stopped() -> None:
        while not stopped.wait(LISTING_INTERVAL_SECONDS):
            project.list_predictions()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(list_until_stopped)
        try:
            yield
        finally:
            stopped.set()
        future.result()


def _wait_for_round(project: LiveProject, label_count: int) -> Any:
    """Wait until the queue head of the round with `label_count` labels is published."""

    def get_round() -> Any:
        last_round = project.get_status()["last_round"]
        return last_round if last_round["labels"] == label_count else None

    return wait_until(get_round, timeout=TIMEOUT_SECONDS, interval=0.03)
