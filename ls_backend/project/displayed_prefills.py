"""Identifies the prefill of each annotation that state.json does not record yet.

The worker stores the result. An export computes it too, since the worker may be behind or stopped.
"""

from collections.abc import Iterable, Mapping

from ls_backend.annotations.prefills import (
    PrefillHistory,
    find_displayed_prefill,
    get_prefill_item_ids,
    parse_prefill,
)
from ls_backend.annotations.types import Annotation, DisplayedPrefill, Task
from ls_backend.label_config.schema import LabelSchema
from ls_backend.migrations import is_legacy_model_version
from ls_backend.project.state import ProjectDirectory
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import MODEL_VERSION, StoredPrediction


def identify_new_prefills(
    tasks: Iterable[Task],
    recorded_prefills: Mapping[int, DisplayedPrefill],
    schema: LabelSchema,
    *,
    history: PrefillHistory,
    predictions: Mapping[int, StoredPrediction],
    legacy_predictions: Mapping[int, StoredPrediction],
) -> dict[int, DisplayedPrefill]:
    """Return the displayed prefill of each unrecorded annotation, by annotation id.

    Args:
        tasks: The project's tasks.
        recorded_prefills: The known prefills, by annotation id.
        schema: Parses the predictions.
        history: The prefills that have been replaced.
        predictions: This backend's predictions, by task id.
        legacy_predictions: The predictions of release 0.1, by prediction id.
    """
    new_prefills = {}
    for task_id, annotation in _list_unrecorded_annotations(tasks, recorded_prefills):
        parent_id, current = annotation.parent_prediction, predictions.get(task_id)
        prefills = []
        if parent_id is not None and parent_id in legacy_predictions:
            prefills = [parse_prefill(legacy_predictions[parent_id].result, schema)]
        elif get_prefill_item_ids(annotation) or (current and current.id == parent_id):
            current_prefill = parse_prefill(current and current.result, schema)
            prefills = [*history.load_prefills(task_id), current_prefill]
        new_prefills[annotation.id] = find_displayed_prefill(annotation, prefills)
    return new_prefills


def fetch_new_prefills(
    tasks: Mapping[int, Task],
    recorded_prefills: Mapping[int, DisplayedPrefill],
    schema: LabelSchema,
    *,
    client: StudioClient,
    directory: ProjectDirectory,
) -> dict[int, DisplayedPrefill]:
    """Run `identify_new_prefills` on the predictions in Label Studio, fetching them if needed."""
    if not _list_unrecorded_annotations(tasks.values(), recorded_prefills):
        return {}
    predictions: dict[int, StoredPrediction] = {}
    legacy_predictions = {}
    fetched_predictions = client.list_predictions(directory.project_id)
    for prediction in sorted(fetched_predictions, key=lambda prediction: prediction.id):
        if is_legacy_model_version(prediction.model_version):
            legacy_predictions[prediction.id] = prediction
        elif prediction.model_version == MODEL_VERSION:
            predictions.setdefault(prediction.task, prediction)  # The oldest fills the editor.
    return identify_new_prefills(
        tasks.values(),
        recorded_prefills,
        schema,
        history=PrefillHistory(directory.prefills),
        predictions=predictions,
        legacy_predictions=legacy_predictions,
    )


def _list_unrecorded_annotations(
    tasks: Iterable[Task], recorded_prefills: Mapping[int, DisplayedPrefill]
) -> list[tuple[int, Annotation]]:
    """List the annotations whose id is new or was reused, each with its task's id."""
    return [
        (task.id, annotation)
        for task in tasks
        for annotation in task.annotations
        if annotation.id not in recorded_prefills
        or recorded_prefills[annotation.id].created_at not in (None, annotation.created_at)
    ]
