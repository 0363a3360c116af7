"""Collects the facts about each file from a project's snapshot and model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain

from ls_backend.annotations.types import Annotation, Overwrite, Task
from ls_backend.project.snapshot import Snapshot
from wsmial_core.boxes import Box
from wsmial_core.features.hardware import create_reader_pool
from wsmial_core.features.store import FeatureStore
from wsmial_core.messages import msg
from wsmial_core.model import Prediction
from wsmial_core.round import Round

# Three batches must fit in the store's memory cache, or each photo is loaded twice.
_BATCH_SIZE = 256


@dataclass(frozen=True)
class ExportInput:
    """The facts from which one file's row is built.

    Attributes:
        file: The file's name.
        task_id: The id of its task, or None if it was not imported.
        size: The upright photo's width and height in pixels, or None if it was not read.
        annotations: The annotations of every task that shows this photo.
        skipped: Whether any of those tasks was skipped.
        problem: A sentence that says why it could not be read, or that it shows no tongue.
        import_problem: The reason why it has no task.
        replaced: Whether the file with this name now holds another photo.
        file_overwritten: Whether its task now shows another photo, so this one cannot be fetched.
        patient: The patient id.
        prediction: The model's prediction, which is out-of-fold for an annotated photo.
        model_boxes: The model's boxes, even if it predicts that the photo is unmarked. There are
            none if an annotator has deleted a prefilled box.
        photo_key: The content key of the original file, if known.
        overwrites: The answers to this photo that another user saved over.
    """

    file: str
    task_id: int | None = None
    size: tuple[int, int] | None = None
    annotations: Sequence[Annotation] = ()
    skipped: bool = False
    problem: str | None = None
    import_problem: str | None = None
    replaced: bool = False
    file_overwritten: bool = False
    patient: str | None = None
    prediction: Prediction = field(default_factory=Prediction)
    model_boxes: Sequence[Box] = ()
    photo_key: str | None = None
    overwrites: Sequence[Overwrite] = ()


def collect_export_inputs(
    snapshot: Snapshot, round_result: Round, store: FeatureStore
) -> list[ExportInput]:
    """Return an input for each file of each photo, followed by the files that failed to import.

    Raises:
        DamagedFileError: The cached features of one of the snapshot's photos are damaged.
    """
    predictions, sizes = _predict_and_measure_photos(snapshot, round_result, store)
    inputs = []
    for file in snapshot.list_files():
        task, photo = file.task, snapshot.photos[file.task.id]
        file_input = ExportInput(
            file.name,
            task.id,
            annotations=file.annotations,
            replaced=file.is_replaced,
            file_overwritten=file.is_overwritten,
            patient=file.patient,
            photo_key=file.key,
        )
        if not file.is_overwritten:
            duplicates = snapshot.get_duplicates(task)
            has_no_tongue = photo.key and not photo.has_tongue
            prediction = predictions.get(photo.key or "", Prediction())
            file_input = replace(
                file_input,
                size=sizes.get(photo.key or ""),
                skipped=any(duplicate.skip_count for duplicate in duplicates),
                overwrites=[entry for duplicate in duplicates for entry in duplicate.overwrites],
                problem=photo.error or (msg("No tongue found.") if has_no_tongue else None),
                prediction=(
                    _get_out_of_fold_prediction(prediction, round_result, photo.key)
                    if snapshot.get_consensus(task)
                    else prediction
                ),
                model_boxes=() if _has_deleted_boxes(snapshot, task) else prediction.boxes,
            )
        inputs.append(file_input)
    failures = snapshot.import_record.failed.items()
    return inputs + [ExportInput(name, import_problem=reason) for name, reason in failures]


def _has_deleted_boxes(snapshot: Snapshot, task: Task) -> bool:
    """Return whether anyone who labeled the task's photo as marked deleted a prefilled box."""
    return any(
        annotation.compute_corrections(snapshot.get_displayed_prefill(annotation).boxes).deleted
        for annotation in snapshot.get_annotations(task)
        if annotation.marked
    )


def _predict_and_measure_photos(
    snapshot: Snapshot, round_result: Round, store: FeatureStore
) -> tuple[dict[str, Prediction], dict[str, tuple[int, int]]]:
    """Return the predictions and the sizes by key, loading each photo's features once.

    A photo that is labeled as marked gets boxes regardless of its score.
    """
    model, evidence = round_result.model, snapshot.evidence
    predictions, sizes = dict[str, Prediction](), dict[str, tuple[int, int]]()

    def load_sizes(keys: Sequence[str]) -> Sequence[str]:
        sizes.update((key, store.load(key).size) for key in keys)
        return keys

    if model and model.trusted:
        marked_keys = {key for key, is_marked in evidence.labels.items() if is_marked}
        predict_batch = partial(model.predict, store, known_marked=marked_keys)
        batches = map(load_sizes, batched(evidence.photos, _BATCH_SIZE, strict=False))
        # Two batches run at once, since the box search holds the GIL and scoring does not.
        with create_reader_pool() as pool:
            results = chain.from_iterable(pool.map(predict_batch, batches, buffersize=1))
            predictions = dict(zip(evidence.photos, results, strict=True))
    read_keys = {photo.key for photo in snapshot.photos.values() if photo.key}
    load_sizes(list(read_keys - sizes.keys()))
    return predictions, sizes


def _get_out_of_fold_prediction(
    prediction: Prediction, round_result: Round, key: str | None
) -> Prediction:
    """Return the prediction for an annotated photo by a model that was not trained on it."""
    model = round_result.model
    if model is None or key not in round_result.out_of_fold:
        return Prediction(probability=prediction.probability)
    probability = round_result.out_of_fold[key]
    is_marked = bool(model.calibration.predict_labels(probability))
    return Prediction(is_marked if model.trusted else None, probability)
