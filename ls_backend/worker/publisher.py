"""Makes Label Studio's predictions match the queue: one per task, updated in place.

A Submit fails if the prediction that filled the editor is gone, so that one is never deleted.
"""

from collections.abc import Iterable, Iterator, Mapping

from ls_backend.annotations.prefills import PrefillHistory, has_prefill_changed, parse_prefill
from ls_backend.annotations.types import DisplayedPrefill, Task
from ls_backend.label_config.schema import LabelSchema
from ls_backend.migrations import is_legacy_model_version
from ls_backend.project.displayed_prefills import identify_new_prefills
from ls_backend.studio.client import StudioClient
from ls_backend.studio.records import MODEL_VERSION, Json, Project, StoredPrediction
from ls_backend.studio.transport import NotFoundError, StudioError
from ls_backend.worker.queue import MAX_CONFIDENCE_SCORE, MIN_CONFIDENCE_SCORE, PredictionUpdate
from wsmial_core.messages import msg

# Skip confidence changes up to this size: each refit shifts all scores, and an update takes 25 ms.
_SCORE_TOLERANCE = 0.045
# A bulk import locks and recounts the whole project. Per 50 tasks, that costs one single write.
_TASKS_PER_SINGLE_WRITE = 50


class Publisher:
    """Caches one project's predictions, and writes only what differs from them.

    Attributes:
        predictions: This backend's predictions, by task id.
        legacy_predictions: The predictions of release 0.1, by prediction id.
    """

    def __init__(self, client: StudioClient, project_id: int, history: PrefillHistory) -> None:
        self._client, self._project_id, self._history = client, project_id, history
        self.predictions: dict[int, StoredPrediction] = {}
        self.legacy_predictions: dict[int, StoredPrediction] = {}
        self._expected_count: int | None = None

    def refresh_predictions(self, project: Project, *, full_sync: bool) -> bool:
        """Fetch the predictions if their count changed unexpectedly, and return whether it did."""
        is_stale = full_sync or project.total_predictions_number != self._expected_count
        if is_stale:
            self._fetch_predictions()
        return is_stale

    def identify_new_prefills(
        self,
        tasks: Iterable[Task],
        recorded_prefills: Mapping[int, DisplayedPrefill],
        schema: LabelSchema,
    ) -> dict[int, DisplayedPrefill]:
        """Return the displayed prefill of each unrecorded annotation, by annotation id."""
        return identify_new_prefills(
            tasks,
            recorded_prefills,
            schema,
            history=self._history,
            predictions=self.predictions,
            legacy_predictions=self.legacy_predictions,
        )

    def publish(self, updates: Mapping[int, PredictionUpdate], schema: LabelSchema) -> None:
        """Create or update the prediction of each task id in `updates`."""
        self._create_predictions(
            {
                task_id: update
                for task_id, update in updates.items()
                if task_id not in self.predictions
            }
        )
        for task_id, update in updates.items():
            if task_id in self.predictions:
                self._update_prediction(self.predictions[task_id], update, schema)

    def delete_legacy_predictions(self) -> Iterator[None]:
        """Delete the predictions of release 0.1, yielding after each."""
        for prediction_id in list(self.legacy_predictions):
            self._client.delete_prediction(prediction_id)
            del self.legacy_predictions[prediction_id]
            self._adjust_expected_count(-1)
            yield

    def _fetch_predictions(self) -> None:
        fetched = self._client.list_predictions(self._project_id)
        self.predictions, self.legacy_predictions, self._expected_count = {}, {}, len(fetched)
        for prediction in sorted(fetched, key=lambda prediction: prediction.id):
            if is_legacy_model_version(prediction.model_version):
                self.legacy_predictions[prediction.id] = prediction
            elif prediction.model_version != MODEL_VERSION:
                continue
            elif prediction.task not in self.predictions:
                self.predictions[prediction.task] = prediction
            else:
                # Label Studio may store a response of /predict while the same prediction is being
                # created. The editor is filled from the older duplicate, so this one can go.
                self._client.delete_prediction(prediction.id)
                self._adjust_expected_count(-1)

    def _create_predictions(self, updates: Mapping[int, PredictionUpdate]) -> None:
        payloads: list[Json] = [
            {
                "task": task_id,
                "model_version": MODEL_VERSION,
                "score": update.score,
                "result": update.result or [],
            }
            for task_id, update in updates.items()
        ]
        if len(payloads) * _TASKS_PER_SINGLE_WRITE <= len(self.predictions):
            for payload in payloads:
                self.predictions[payload["task"]] = self._client.create_prediction(payload)
                self._adjust_expected_count(1)
            return
        created_count = self._client.import_predictions(self._project_id, payloads)
        if created_count != len(payloads):
            raise StudioError(
                msg(
                    "Label Studio kept {created} of {count} predictions. The labelling config may "
                    "have changed; run `wsmial doctor`.",
                    created=created_count,
                    count=len(payloads),
                ).with_web_text(
                    msg(
                        "Label Studio refused some pre-filled answers. If the form was just "
                        "changed, this will pass; else undo the change."
                    )
                )
            )
        self._fetch_predictions()

    def _update_prediction(
        self, current: StoredPrediction, update: PredictionUpdate, schema: LabelSchema
    ) -> None:
        changes: Json = {}
        is_different = update.result is not None and update.result != current.result
        if is_different and has_prefill_changed(current.result, update.result, schema):
            # The history is written first, so that a crash cannot lose the replaced prefill.
            self._history.add_prefill(current.task, parse_prefill(current.result, schema))
            changes = {"result": update.result, "task": current.task}
        if changes or _has_score_changed(current.score, update.score):
            try:
                self.predictions[current.task] = self._client.update_prediction(
                    current.id, score=update.score, **changes
                )
            except NotFoundError:
                self._expected_count = None  # A user has just deleted it, or its task.

    def _adjust_expected_count(self, difference: int) -> None:
        if self._expected_count is not None:
            self._expected_count += difference


def _has_score_changed(old_score: float | None, new_score: float) -> bool:
    if old_score is None:
        return True
    are_confidences = all(
        MIN_CONFIDENCE_SCORE <= score <= MAX_CONFIDENCE_SCORE for score in (old_score, new_score)
    )
    return abs(old_score - new_score) > (_SCORE_TOLERANCE if are_confidences else 1e-9)
