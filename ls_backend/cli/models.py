"""The commands that create or use a saved model: `train` and `predict`."""

import gc
import io
from collections.abc import Iterable
from itertools import batched
from pathlib import Path
lazy import json

import click
lazy import numpy as np
lazy from PIL import ImageDraw
lazy from tqdm import tqdm

from ls_backend.cli.console import print_notice, print_result, sanitize_text, show_progress
from ls_backend.cli.options import (
    DIRECTORY,
    EXISTING_PATH,
    add_label_options,
    json_option,
    photos_argument,
    preset_option,
    read_required_labels,
)
from wsmial_core.errors import PhotoError, WsmialError
lazy from ls_backend.datasets.boxes import load_box_corrections
lazy from ls_backend.datasets.loader import LabelSource, extract_tongue_features, open_feature_store
lazy from ls_backend.export.writer import OutputWriter
lazy from ls_backend.settings import load_settings
lazy from wsmial_core.dataset import MIN_LABELS_PER_CLASS
lazy from wsmial_core.deep import deepen
lazy from wsmial_core.library import by_key, labels_by_key, predict_photos
lazy from wsmial_core.model import Model, Prediction
lazy from wsmial_core.model_files import (
    MANIFEST_NAME,
    list_model_files,
    load_model,
    serialize_model,
)
lazy from wsmial_core.patients import conflicting_patients
lazy from wsmial_core.photos.decoding import decode_photo
lazy from wsmial_core.photos.folder import describe_unread_files, list_photos, read_photo_file
lazy from wsmial_core.round import Evidence, Round, run_round
lazy from wsmial_core.settings import PRESETS, PresetName

_OVERLAY_SHORT_SIDE = 1000
# Each write also rewrites the record of all overlays.
_OVERLAYS_PER_WRITE = 64


@click.command("train")
@photos_argument
@add_label_options
@click.option(
    "--out", "output_directory", type=DIRECTORY, required=True, help="The model's folder."
)
@click.option("--boxes", type=EXISTING_PATH, help="Label Studio, COCO, YOLO, VOC or LabelMe boxes.")
@click.option("--box-encoding", help="The encoding of the box files. [default: --encoding]")
@click.option("--quick", is_flag=True, help="Skip deep training: seconds, not minutes.")
@preset_option
def train_model(
    photos: Path,
    labels: LabelSource,
    output_directory: Path,
    boxes: Path | None,
    box_encoding: str | None,
    quick: bool,
    preset: PresetName | None,
) -> None:
    """Train a model without Label Studio.

    Photos with no row are the unlabelled pool.
    """
    settings, writer = load_settings(), _create_model_writer(output_directory)
    method_settings, files = PRESETS[preset or settings.preset], list_photos(photos)
    for note in describe_unread_files(photos):
        print_notice(note)
    if quick:
        method_settings = method_settings.copy_with(trainer="refit")
    label_set = read_required_labels(labels, files)
    box_file = {}
    if boxes:
        encoding = box_encoding or labels.encoding
        box_file = load_box_corrections(boxes, files, encoding, print_notice, labels.box_classes)
    excluded_names = label_set.tied | label_set.unusable
    corrections_by_name = {name: box_file[name] for name in box_file if name not in excluded_names}
    # A photo with boxes is marked, unless the label source states otherwise.
    labels_by_name = dict.fromkeys(corrections_by_name, True) | label_set.labels
    _require_both_classes(Evidence([], labels_by_name))
    for patient, names in conflicting_patients(labels_by_name, label_set.patients).items():
        print_notice(f"Patient {patient} has both marked and unmarked photos: {', '.join(names)}.")

    store = open_feature_store(settings, method_settings)
    usable_files = {name: path for name, path in files.items() if name not in label_set.unusable}
    keys = extract_tongue_features(
        store, usable_files, warn=print_notice, progress_bar=show_progress
    )
    evidence = Evidence(
        photos=list(keys.values()),
        labels=labels_by_key(labels_by_name, keys),
        corrections={
            keys[name]: corrections
            for name, corrections in corrections_by_name.items()
            if name in keys
        },
        grades=by_key(label_set.grades, keys),
        grade_names=label_set.grade_names,
        patients=by_key(label_set.patients, keys),
    )
    _require_both_classes(evidence)
    result = run_round(store, evidence, method_settings, progress_bar=_show_training_progress)
    if method_settings.needs_previous_model and result.probabilities:
        result = run_round(
            store,
            evidence,
            method_settings,
            previous_model=result.model,
            progress_bar=_show_training_progress,
        )
    if result.model and not quick:
        # Save now, so that a model exists even if deep training is interrupted.
        writer.write_files(serialize_model(result.model), remove_stale=True)
        result = deepen(
            store, evidence, method_settings, result, progress_bar=_show_training_progress
        )

    if model := result.model:
        writer.write_files(serialize_model(model), remove_stale=True)
        preposition = "with" if model.fine_tuned else "without"
        print_result(
            f"Saved {output_directory}: {len(evidence.labels)} labels, {preposition} deep training."
        )
        if method_settings.has_fast_rounds:
            accuracy = _compute_out_of_fold_accuracy(model, result, evidence)
            print_result(f"Accuracy on these labels, out of fold: {accuracy:.1%}")
        if model.grading:
            print_result(f"It grades marked photos as {', '.join(model.grading.names)}.")
        if not model.trusted:
            print_notice(
                "The model does no better than guessing the commoner class. Add or check labels."
            )


def _create_model_writer(output_directory: Path) -> OutputWriter:
    """Return the writer for `train --out`, or raise `WsmialError` if it could not write."""
    writer, resolved_directory = OutputWriter(output_directory, "train"), output_directory.resolve()
    exported_names = OutputWriter(resolved_directory.parent, "export").read_record().files
    if f"{resolved_directory.name}/{MANIFEST_NAME}" not in exported_names:
        # Earlier releases and `save_model` write no record, but a manifest identifies its files.
        writer.adopt_files(list_model_files(output_directory))
    writer.check_writable([MANIFEST_NAME])
    return writer


def _require_both_classes(evidence: Evidence) -> None:
    if not evidence.can_train:
        marked_count = sum(evidence.labels.values())
        raise WsmialError(
            f"There are {marked_count} marked and {len(evidence.labels) - marked_count} unmarked "
            f"photos. Label at least {MIN_LABELS_PER_CLASS} of each."
        )


def _show_training_progress(steps: Iterable[int], step_count: int) -> Iterable[int]:
    return show_progress(steps, "Training", step_count)


def _compute_out_of_fold_accuracy(model: Model, result: Round, evidence: Evidence) -> float:
    is_correct = [
        model.calibration.predict_labels(probability) == evidence.labels[key]
        for key, probability in result.out_of_fold.items()
    ]
    return float(np.mean(is_correct))


@click.command("predict")
@photos_argument
@click.option(
    "--model", "model_directory", type=EXISTING_PATH, required=True, help="A saved model's folder."
)
@click.option(
    "--draw", "overlay_directory", type=DIRECTORY, help="Write the photos with their boxes here."
)
@json_option
def predict_labels(
    photos: Path, model_directory: Path, overlay_directory: Path | None, as_json: bool
) -> None:
    """Label photos and box their marks."""
    # These lines import PyTorch. Scanning its objects for garbage, during the import and again at
    # exit, would take a quarter of the time for one photo.
    gc.disable()
    try:
        settings = load_settings()
        files, model = list_photos(photos), load_model(model_directory, settings.weights)
    finally:
        gc.freeze()
        gc.enable()
    if overlay_directory and overlay_directory.resolve().is_relative_to(photos.resolve()):
        raise WsmialError(
            f"The --draw folder {overlay_directory} is inside {photos}, so the drawings would be "
            "mixed with the photos. Choose a folder outside them."
        )
    writer = OutputWriter(overlay_directory, "predict") if overlay_directory else None
    if writer:
        writer.check_writable(map(_build_overlay_name, files))
    for note in describe_unread_files(photos):
        print_notice(note)
    if not model.trusted:
        print_notice(
            "This model did no better than guessing in training. Do not rely on its answers."
        )
    failure_count, has_grades = 0, model.grading is not None
    results = predict_photos(model, photos, settings.weights)
    tracked_results = show_progress(results, "Labelling photos", len(files))
    for batch in batched(tracked_results, _OVERLAYS_PER_WRITE, strict=False):
        overlays = {}
        for name, result in batch:
            # `tqdm.write` keeps the line from overlapping the progress bar.
            tqdm.write(
                _format_json_line(name, result, has_grades=has_grades)
                if as_json
                else sanitize_text(_format_text_line(name, result))
            )
            if isinstance(result, PhotoError):
                failure_count += 1
            elif writer:
                overlays[_build_overlay_name(name)] = _render_overlay(files[name], result)
        if writer and overlays:
            writer.write_files(overlays)
    if failure_count:
        raise WsmialError(
            f"{failure_count} of {len(files)} photos could not be read; see their lines."
        )


def _format_json_line(name: str, result: Prediction | PhotoError, *, has_grades: bool) -> str:
    prediction = Prediction() if isinstance(result, PhotoError) else result
    boxes = [{**box.in_percent(), "score": round(box.score, 4)} for box in prediction.boxes]
    probability = None if prediction.probability is None else round(prediction.probability, 5)
    record = {"file": name, "label": prediction.label, "probability": probability, "boxes": boxes}
    if has_grades:
        record["grade"] = prediction.grade
    if isinstance(result, PhotoError):
        record["error"] = str(result)
    return json.dumps(record)


def _format_text_line(name: str, result: Prediction | PhotoError) -> str:
    if isinstance(result, PhotoError):
        return f"{name}: {result}"
    if result.label is None:
        return f"{name}: no tongue found"
    label = f"{result.label} ({result.grade})" if result.grade else result.label
    return f"{name}: {label}, {result.probability:.0%} likely marked, {len(result.boxes)} boxes"


def _build_overlay_name(photo_name: str) -> str:
    return photo_name if photo_name.endswith(".jpg") else f"{photo_name}.jpg"


def _render_overlay(photo_path: Path, prediction: Prediction) -> bytes:
    """Return a JPEG of the photo with the predicted boxes drawn on it."""
    image = decode_photo(read_photo_file(photo_path), _OVERLAY_SHORT_SIDE).image
    line_width = max(2, image.width // 250)
    for box in prediction.boxes:
        ImageDraw.Draw(image).rectangle(box.to_pixels(image.size), outline="cyan", width=line_width)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
