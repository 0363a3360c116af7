"""Measures faces, cutouts, rotations and whole frames: `python -m benchmarks.faces [PART...]`.

`WSMIAL_TEST_PORTRAITS` names the portrait directory that `benchmarks.composites` describes. The
composites use every second tongue, because the detector's constants were chosen on the others.
"""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.box_metrics import compute_rim_fraction
from benchmarks.composites import (
    ImageWithTongueBox,
    generate_portraits,
    generate_scenes,
    make_cutout,
    paste_into_frame,
)
from benchmarks.data import (
    DATA_DIRECTORY,
    FOLD_COUNT,
    Metrics,
    add_images,
    encode_jpeg,
    get_feature_store,
    load_dataset,
    load_mask,
    record_results,
)
from benchmarks.recognition import train_split_model
from wsmial_core.boxes import compute_iou
from wsmial_core.features.detector import Detection, compute_mask_bounds
from wsmial_core.features.reader import Reader
from wsmial_core.features.store import FeatureStore
from wsmial_core.features.transforms import rotate_image
from wsmial_core.photos.folder import list_photos

PORTRAIT_DIRECTORY = Path(os.environ.get("WSMIAL_TEST_PORTRAITS", DATA_DIRECTORY / "portraits"))
IMAGE_MODES = {"colour": "RGB", "grey": "L"}
ROTATION_NAMES = {1: "turned left", 2: "upside down", 3: "turned right"}
MIN_DETECTION_IOU = 0.6


def measure_portraits() -> Metrics:
    """Run the detector on composites with a small tongue, and on faces and scenes without one."""
    crop_paths, frame_paths = _list_paths("tongues")[1::2], _list_paths("frames")[1::2]
    cases = {
        "in faces": generate_portraits(PORTRAIT_DIRECTORY, crop_paths[:480:3] + frame_paths[:40]),
        "in scenes": generate_scenes(PORTRAIT_DIRECTORY, crop_paths[480:520] + frame_paths[:20]),
        "faces alone": generate_portraits(PORTRAIT_DIRECTORY, [None] * 80),
        "scenes alone": generate_scenes(PORTRAIT_DIRECTORY, [None] * 40),
    }
    return {f"portraits, {name}": _count_detections(samples) for name, samples in cases.items()}


def measure_orientation() -> Metrics:
    """Detect the orientation of every real photo, and of a tenth of them in each rotation."""
    results = {}
    for dataset_name in ("tongues", "stream", "frames"):
        paths = _list_paths(dataset_name)
        results[f"upright, {dataset_name}"] = {
            "photos": len(paths),
            "turned": sum(_detect_tongue(Image.open(path)).quarter_turns > 0 for path in paths),
        }
        for quarter_turns, rotation_name in ROTATION_NAMES.items():
            corrections = [
                _detect_tongue(rotate_image(Image.open(path), quarter_turns)).quarter_turns
                for path in paths[quarter_turns::10]
            ]
            results[f"{rotation_name}, {dataset_name}"] = {
                "photos": len(corrections),
                "set_upright": corrections.count(4 - quarter_turns),
                "left_as_it_was": corrections.count(0),
            }
    return results


def measure_cutouts() -> Metrics:
    """Run the detector on real cutouts, and on tongues, faces and scenes cut out by real masks."""
    paths = _list_paths("tongues")[2::8]
    masks = list(map(load_mask, paths))
    cases: dict[str, Iterable[Image.Image]] = {"real": map(Image.open, _list_paths("cutouts"))}
    for background in ("black", "white", "transparent"):
        cases[f"tongues on {background}"] = _make_cutouts(map(Image.open, paths), masks, background)
    for name, generate in {"faces": generate_portraits, "scenes": generate_scenes}.items():
        images = (sample.image for sample in generate(PORTRAIT_DIRECTORY, [None] * 20))
        cases[f"{name} alone"] = _make_cutouts(images, masks, "black")
    return {
        f"cutouts, {name}": _count_detections(map(ImageWithTongueBox, images))
        for name, images in cases.items()
    }


def measure_frames(*, fine_tune: bool) -> Metrics:
    """Compare the predictions for the frames with those for their crops, with each fold's model."""
    paths, results = _list_paths("frames"), {}
    models = [train_split_model(index, fine_tune=fine_tune) for index in range(FOLD_COUNT)]
    for mode_name, mode in IMAGE_MODES.items():
        samples = [
            ImageWithTongueBox(Image.open(path).convert(mode), compute_mask_bounds(load_mask(path)))
            for path in paths
        ]
        with _cache_images_and_crops(samples) as (store, keys):
            predictions_by_model = [model.predict(store, keys) for model in models]
        labels_by_model, rim_fractions = [], []
        for predictions in predictions_by_model:
            labels_by_model.append([prediction.label for prediction in predictions])
            frame_boxes = [prediction.boxes for prediction in predictions[: len(paths)]]
            rim_fractions.append(compute_rim_fraction(dict(zip(paths, frame_boxes, strict=True))))
        results[f"frames, {mode_name}, {'deep' if fine_tune else 'refit'}"] = {
            **_compute_agreement(labels_by_model),
            "on_rim": np.mean(rim_fractions),
        }
    return results


def measure_marked_frames() -> Metrics:
    """Paste real marked tongues into the frames, and predict each with its out-of-fold refit."""
    dataset = load_dataset("tongues")
    marked_keys = [key for key in list(dataset.labels)[1::2] if dataset.labels[key]]
    frame_paths = dict(zip(marked_keys, _list_paths("frames"), strict=False))
    fold_indices = {
        key: fold_index
        for fold_index, (_, test_labels) in enumerate(dataset.iterate_folds())
        for key in test_labels
    }
    samples = [paste_into_frame(path, dataset.paths[key]) for key, path in frame_paths.items()]
    models = [train_split_model(fold_indices[key], fine_tune=False) for key in frame_paths]
    with _cache_images_and_crops(samples) as (store, keys):
        labels = [
            model.predict(store, [key])[0].label
            for model, key in zip(models * 2, keys, strict=True)
        ]
    return {"marked tongues in frames, refit": _compute_agreement([labels])}


def _list_paths(dataset_name: str) -> list[Path]:
    return list(list_photos(DATA_DIRECTORY / dataset_name / "images").values())


def _make_cutouts(
    images: Iterable[Image.Image], masks: Iterable[Image.Image], background: str
) -> Iterator[Image.Image]:
    """Cut out each image with the next mask, and convert every second one to grayscale."""
    for index, (image, mask) in enumerate(zip(images, masks, strict=False)):
        yield make_cutout(image.convert("L") if index % 2 else image, mask, background)


def _detect_tongue(image: Image.Image) -> Detection:
    data = encode_jpeg(image) if image.mode in ("RGB", "L") else _encode_png(image)
    return get_feature_store().reader.detect_tongues([Reader.decode_photo(data).image])[0]


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _count_detections(samples: Iterable[ImageWithTongueBox]) -> dict[str, int]:
    counts = dict.fromkeys(["photos", "called_tongue", "found", "turned"], 0)
    for sample in samples:
        detection = _detect_tongue(sample.image)
        counts["photos"] += 1
        counts["called_tongue"] += detection.is_tongue
        counts["turned"] += detection.quarter_turns > 0
        if sample.tongue_box and detection.is_tongue and not detection.quarter_turns:
            counts["found"] += compute_iou(detection.bounds, sample.tongue_box) >= MIN_DETECTION_IOU
    return counts


@contextmanager
def _cache_images_and_crops(
    samples: Sequence[ImageWithTongueBox],
) -> Iterator[tuple[FeatureStore, list[str]]]:
    """Yield a store with the keys of the images, followed by those of their crops.

    The store is temporary, so that the detector runs on every image in every run.
    """
    images = [sample.image for sample in samples] + [_crop_tongue(sample) for sample in samples]
    with TemporaryDirectory() as cache_directory:
        store = FeatureStore(Path(cache_directory), get_feature_store().reader)
        yield store, add_images(store, dict(enumerate(images)))


def _crop_tongue(sample: ImageWithTongueBox) -> Image.Image:
    """Crop to the tongue's bounds, with a margin of an eighth of their width on each side."""
    assert sample.tongue_box
    corners = np.round(sample.tongue_box.to_pixels(sample.image.size))
    margin = (corners[2] - corners[0]) // 8
    crop_corners = (corners + margin * np.array([-1, -1, 1, 1])).clip(0, sample.image.size * 2)
    return sample.image.crop(tuple(crop_corners.tolist()))


def _compute_agreement(labels_by_model: Sequence[Sequence[str | None]]) -> Metrics:
    """Compare the halves of each model's labels: first the frames, then their crops."""
    frame_labels, crop_labels = np.split(np.array(labels_by_model), 2, axis=1)
    return {
        "agreement": (frame_labels == crop_labels).mean(),
        "marked_crops": (crop_labels == "marked").mean(),
        "marked_crops_kept": (frame_labels[crop_labels == "marked"] == "marked").mean(),
        "tongue_not_found": list(labels_by_model[0]).count(None),
    }


PARTS: dict[str, Callable[[], Metrics]] = {
    "portraits": measure_portraits,
    "cutouts": measure_cutouts,
    "orientation": measure_orientation,
    "frames": partial(measure_frames, fine_tune=False),
    "frames-deep": partial(measure_frames, fine_tune=True),
    "marked-frames": measure_marked_frames,
}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        record_results("faces", PARTS[part_name]())
