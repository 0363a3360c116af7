"""Latency and memory of the running backend, with a real Label Studio on the same cores."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.data import DATA_DIRECTORY, Labels, Metrics, load_dataset
from benchmarks.speed.backend import BenchmarkBackend
from benchmarks.speed.profiling import measure_seconds, read_peak_megabytes
from tests.support.payloads import make_choice_result
from tests.support.projects import LiveProject
from tests.support.studio import StudioServer

LABEL_COUNT = 300
IDLE_SECONDS = 31
PHOTO_DIRECTORY = DATA_DIRECTORY / "tongues/images"


def measure_loop(directory: Path) -> Metrics:
    """Measure the setup of a new project, the latency of requests, and idle CPU use."""
    labels, metrics = _load_labels_by_name(), Metrics()
    with (
        StudioServer(directory / "studio") as studio,
        BenchmarkBackend(studio, directory / "home") as backend,
    ):
        start_time = time.perf_counter()
        project = backend.run_setup(PHOTO_DIRECTORY)
        metrics["setup to first ranking, s"] = time.perf_counter() - start_time
        project.wait_until_idle(photos_read=len(labels))
        metrics["setup to all photos read, s"] = time.perf_counter() - start_time

        unlabeled_task_ids = _annotate_random_tasks(project)
        metrics["/predict p95, ms"] = _measure_predict_latency(project, unlabeled_task_ids[:200])
        metrics["p99 when idle, ms"] = _measure_route_latencies(project, "NOTHING")
        metrics["p99 during training, ms"] = _measure_route_latencies(project, "START_TRAINING")
        metrics["Submit and next task during training, s"] = _measure_annotation_latency(project)
        project.wait_until_idle()
        process = psutil.Process(backend.process.pid)
        with _suspend_backend(project, process):
            duration = _measure_annotation_latency(project)
        metrics["Submit and next task with no backend, s"] = duration
        project.annotate_next_task(labels)
        project.wait_until_idle(sum(task["is_labeled"] for task in project.list_tasks()))

        metrics["status, s"] = measure_seconds(partial(backend.run_cli, "status"))
        process.cpu_percent()  # The next call reports the usage since this one.
        time.sleep(IDLE_SECONDS)
        metrics["idle, % of a core"] = process.cpu_percent()
    return metrics


def measure_memory(directory: Path) -> Metrics:
    """Measure the backend's peak memory while it reads every photo, trains and predicts."""
    with (
        StudioServer(directory / "studio") as studio,
        BenchmarkBackend(studio, directory / "home") as backend,
    ):
        project = backend.run_setup(PHOTO_DIRECTORY)
        project.wait_until_idle(photos_read=len(_load_labels_by_name()))
        _annotate_random_tasks(project)
        return {"peak MB after reading 1,108": {"now": read_peak_megabytes(backend.process.pid)}}


@cache
def _load_labels_by_name() -> Labels:
    dataset = load_dataset("tongues")
    return {dataset.paths[key].name: label for key, label in dataset.labels.items()}


def _annotate_random_tasks(project: LiveProject) -> list[int]:
    """Annotate `LABEL_COUNT` tasks, wait for the backend, and return the ids of the other tasks."""
    tasks = np.random.default_rng(0).permutation(project.list_tasks()).tolist()
    for task in tasks[:LABEL_COUNT]:
        project.submit(task, make_choice_result(_load_labels_by_name()[task["data"]["file"]]))
    project.wait_until_idle(LABEL_COUNT)
    return [task["id"] for task in tasks[LABEL_COUNT:]]


def _measure_predict_latency(project: LiveProject, task_ids: list[int]) -> float:
    """Measure the 95th percentile of `/predict` for single tasks, in milliseconds."""
    durations = [
        measure_seconds(partial(project.request_predictions, task_id)) for task_id in task_ids
    ]
    return 1000 * float(np.percentile(durations, 95))


def _measure_route_latencies(project: LiveProject, webhook_action: str) -> dict[str, float]:
    """Measure the 99th percentiles in milliseconds, while every 40th webhook sends the action."""
    event = {"action": webhook_action, "project": {"id": project.id}}
    client, durations = project.backend.http, []
    for index in range(400):
        post_webhook = partial(client.post, "/webhook", json=event if index % 40 == 0 else {})
        get_health = partial(client.get, "/health")
        durations.append((measure_seconds(post_webhook), measure_seconds(get_health)))
        time.sleep(0.015)
    percentiles = 1000 * np.percentile(durations, 99, axis=0)
    return dict(zip(("/webhook", "/health"), percentiles, strict=True))


def _measure_annotation_latency(project: LiveProject) -> float:
    """Measure the median time to get the next task and submit its label, in seconds."""
    annotate_next_task, durations = partial(project.annotate_next_task, _load_labels_by_name()), []
    for _ in range(15):
        durations.append(measure_seconds(annotate_next_task))
        time.sleep(0.5)
    return float(np.median(durations))


@contextmanager
def _suspend_backend(project: LiveProject, process: psutil.Process) -> Iterator[None]:
    """Suspend the backend, and deactivate its webhook so that Label Studio does not wait for it."""
    webhook_path = f"/api/webhooks/{project.get_webhook()['id']}/"
    project.api.patch(webhook_path, {"is_active": False})
    process.suspend()
    try:
        yield
    finally:
        process.resume()
        project.api.patch(webhook_path, {"is_active": True})
