"""The YOLO data set, as globox and `--boxes` read it."""

import io
import stat
from dataclasses import replace
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

from ls_backend.datasets.boxes import load_box_corrections
from ls_backend.export.inputs import ExportInput
from ls_backend.export.rows import build_rows
from ls_backend.export.writer import OutputWriter
from ls_backend.export.yolo import build_yolo_files
from tests.support.export_rows import make_vote
from tests.support.snapshots import SCHEMA, make_key
from tests.support.yolo import read_yolo_annotations, read_yolo_manifest
from wsmial_core.boxes import Box
from wsmial_core.errors import PhotoError, WsmialError
from wsmial_core.model import Prediction
from wsmial_core.photos.folder import list_photos

LEFT_BOX, RIGHT_BOX = Box(0, 0.5, 0.25, 0.75), Box(0.7123, 0.1, 1, 0.4567)
MARKED_WITH_BOX = [make_vote(1, "marked", drawn=(LEFT_BOX,))]
MARKED_WITH_ACCEPTED_BOX = [make_vote(1, "marked", accepted=(RIGHT_BOX,))]
MARKED_WITH_BOTH_BOXES = [make_vote(1, "marked", drawn=(LEFT_BOX,), accepted=(RIGHT_BOX,))]
MARKED_WITHOUT_BOX = [make_vote(1, "marked")]
UNMARKED = [make_vote(1, "unmarked")]


def encode_photo(image_format="JPEG", orientation=1):
    """Encode 80 x 40 pixels with a white top left quadrant, and a name in the metadata."""
    image, exif, buffer = Image.new("RGB", (80, 40)), Image.Exif(), io.BytesIO()
    image.paste("white", (0, 0, 40, 20))
    exif[0x0112], exif[0x010E] = orientation, "A patient's name"
    image.save(buffer, image_format, exif=exif, comment="A patient's name")
    return buffer.getvalue()


@pytest.fixture
def warnings():
    """The warnings of the last export."""
    return []


@pytest.fixture
def exporter(tmp_path, warnings):
    def export_dataset(inputs, keys=(), fetch_photo=lambda _: encode_photo()):
        task_ids = filter(None, (export_input.task_id for export_input in inputs))
        warnings.clear()
        files = build_yolo_files(
            inputs,
            build_rows(inputs, SCHEMA, annotator_names={}),
            keys_by_task_id={task_id: make_key(task_id) for task_id in task_ids} | dict(keys),
            fetch_photo=fetch_photo,
            staging_archive=ZipFile(io.BytesIO(), "w"),
            warn=warnings.append,
        )
        OutputWriter(tmp_path / "out", "export").write_files(files, remove_stale=True)
        return tmp_path / "out/yolo"

    return export_dataset


def make_inputs(count, annotations):
    return [ExportInput(f"{n}.jpg", n, annotations=annotations) for n in range(1, count + 1)]


def count_boxes(path, photos):
    """Return the numbers of drawn and accepted boxes, by photo."""
    return {
        name: (len(corrections.drawn), len(corrections.accepted))
        for name, corrections in load_box_corrections(path, photos).items()
    }


def test_build_yolo_files__includes_each_photo_or_records_exclusion(exporter, warnings, tmp_path):
    def fetch_photo(task_id):
        if task_id == 12:
            raise PhotoError("It was deleted.")
        return encode_photo()

    tied_votes = [*MARKED_WITH_BOX, make_vote(2, "unmarked")]
    inputs = [
        ExportInput("a.jpg", 1, annotations=MARKED_WITH_BOTH_BOXES),
        ExportInput("a.png", 2, annotations=MARKED_WITHOUT_BOX, model_boxes=(RIGHT_BOX,)),
        ExportInput("二楼/A.jpg", 3, prediction=Prediction(True, 0.9, (LEFT_BOX,))),
        ExportInput("舌.jpg", 4, annotations=UNMARKED, model_boxes=(RIGHT_BOX,)),
        ExportInput(f"CON.{'long' * 60}.jpg", 5, prediction=Prediction(False, 0.1)),
        ExportInput("unusable", 6, annotations=[make_vote(1, "unusable")]),
        ExportInput("tied", 7, annotations=tied_votes),
        ExportInput("outvoted", 8, annotations=[*tied_votes, make_vote(3, "unmarked")]),
        ExportInput("no box", 9, annotations=MARKED_WITHOUT_BOX),
        ExportInput("no model box", 10, prediction=Prediction(True, 0.9)),
        ExportInput("unmarked box", 11, annotations=[make_vote(1, "unmarked", drawn=(LEFT_BOX,))]),
        ExportInput("deleted", 12, annotations=MARKED_WITH_BOX),
        ExportInput("skipped", 13, skipped=True, prediction=Prediction(False, 0.1)),
        ExportInput("not imported", import_problem="It is empty."),
    ]
    directory = exporter(inputs, fetch_photo=fetch_photo).rename(tmp_path / "别处")
    rows, annotations = (
        list(read_yolo_manifest(directory).values()),
        read_yolo_annotations(directory),
    )
    assert len(annotations) == 5
    assert all(name.isascii() and len(name) < 100 for name in annotations)
    expected_boxes = [[LEFT_BOX, RIGHT_BOX], [RIGHT_BOX], [LEFT_BOX], [], []]
    for row, boxes in zip(rows[:5], expected_boxes, strict=True):
        expected = [pytest.approx(box.to_pixels((80, 40)), abs=0.001) for box in boxes]
        assert [box.ltrb for box in annotations[row["image"]].boxes] == expected
    box_counts = [row["person_boxes"] + row["accepted_boxes"] + row["model_boxes"] for row in rows]
    assert box_counts == ["110", "001", "001", *["000"] * 11]
    assert [bool(row["left_out"]) for row in rows] == [False] * 5 + [True] * 9
    assert (rows[11]["left_out"], len(warnings)) == ("It was deleted.", 1)
    for path in (directory, *directory.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


@pytest.mark.parametrize(
    ("image_format", "orientation", "expected_size", "white_quadrants"),
    [
        ("JPEG", 6, (40, 80), [[0, 1], [0, 0]]),
        ("JPEG", 3, (80, 40), [[0, 0], [0, 1]]),
        ("PNG", 8, (40, 80), [[0, 0], [1, 0]]),
        ("WEBP", 6, (80, 40), [[1, 0], [0, 0]]),
    ],
)
def test_build_yolo_files__orients_images_as_browsers_do_and_strips_metadata(
    exporter, image_format, orientation, expected_size, white_quadrants
):
    directory = exporter(
        make_inputs(2, MARKED_WITH_BOX),
        fetch_photo=lambda _: encode_photo(image_format, orientation),
    )
    path = next(directory.glob("images/val/*"))
    with Image.open(path) as image:
        assert (image.format, image.size, dict(image.getexif())) == ("JPEG", expected_size, {})
        assert (np.asarray(image.convert("L").resize((2, 2))) > 128).tolist() == white_quadrants
    assert b"patient" not in path.read_bytes()


def test_build_yolo_files__splits_deterministically_by_patient_and_duplicate(exporter):
    inputs = [
        ExportInput(
            f"{n}.jpg",
            n,
            annotations=MARKED_WITH_BOX if n % 30 < 10 else UNMARKED,
            patient=f"P{n % 30}",
        )
        for n in range(1, 91)
    ]
    # Each duplicate has a second patient id, which has one more photo.
    for n in range(1, 31):
        inputs.append(replace(inputs[n - 1], file=f"copy {n}", task_id=100 + n, patient=f"Q{n}"))
        inputs.append(ExportInput(f"other {n}", 200 + n, annotations=UNMARKED, patient=f"Q{n}"))
    duplicate_keys = {100 + n: make_key(n) for n in range(1, 31)}
    directory = exporter(inputs, keys=duplicate_keys)
    rows = read_yolo_manifest(directory)
    for n in range(1, 31):
        group = f"{n}.jpg", f"{n + 30}.jpg", f"{n + 60}.jpg", f"other {n}"
        assert len({rows[name]["split"] for name in group}) == 1
        assert rows[f"copy {n}"]["image"] == rows[f"{n}.jpg"]["image"]
    annotations = read_yolo_annotations(directory)
    has_boxes = [bool(annotations[name].boxes) for name in annotations if "/val/" in name]
    assert (len(has_boxes), sum(has_boxes)) == (24, 6)
    assert read_yolo_manifest(exporter(inputs[::-1], keys=duplicate_keys)) == rows


@pytest.mark.parametrize(
    "votes", [(MARKED_WITH_BOX, MARKED_WITH_BOX), (MARKED_WITH_BOX, UNMARKED), (UNMARKED, UNMARKED)]
)
def test_build_yolo_files__fills_both_splits_from_two_patients_but_not_one(
    exporter, warnings, votes
):
    inputs = [ExportInput(f"{n}.jpg", n, annotations=votes[n - 1]) for n in (1, 2)]
    annotations = read_yolo_annotations(exporter(inputs))
    has_boxes = [bool(annotations[name].boxes) for name in annotations if "train" in name]
    assert has_boxes == [MARKED_WITH_BOX in votes]
    assert bool(warnings) == (MARKED_WITH_BOX not in votes)
    assert not exporter([replace(export_input, patient="P") for export_input in inputs]).exists()
    assert "two patients" in warnings[0]


def test_write_files__removes_stale_yolo_files_and_retains_user_files(exporter):
    inputs = make_inputs(20, MARKED_WITH_BOX)
    (exporter(inputs) / "labels/train.cache").write_text("written by the trainer")
    directory = exporter(inputs[15:])
    expected_images = {row["image"] for row in read_yolo_manifest(directory).values()}
    assert set(read_yolo_annotations(directory)) == expected_images
    assert len(list(directory.glob("labels/*/*"))) == 5
    exporter([])
    assert [path.name for path in directory.rglob("*")] == ["labels", "train.cache"]


def test_list_photos__skips_yolo_dataset_inside_photo_directory(exporter, tmp_path):
    directory = exporter(make_inputs(2, MARKED_WITH_BOX))
    (tmp_path / "out/new.jpg").write_bytes(encode_photo())
    assert list(list_photos(tmp_path)) == ["out/new.jpg"]
    assert len(list_photos(directory)) == 2


def test_load_box_corrections__attributes_only_drawn_or_moved_boxes_to_person(exporter):
    inputs = [
        ExportInput("=舌.jpg", 1, annotations=MARKED_WITH_BOTH_BOXES),
        ExportInput("a.jpg", 2, annotations=MARKED_WITH_ACCEPTED_BOX),
        ExportInput("a.png", 3, prediction=Prediction(True, 0.9, (LEFT_BOX, RIGHT_BOX))),
        ExportInput("b.jpg", 4, annotations=MARKED_WITH_BOX, replaced=True),
        ExportInput("b.jpg", 5, annotations=UNMARKED),
    ]
    directory, original_names = exporter(inputs), ["=舌.jpg", "a.jpg", "a.png", "b.jpg"]
    for path in (directory, directory / "labels"):
        assert count_boxes(path, original_names) == {"=舌.jpg": (1, 1)}
    exported_photos = list_photos(directory / "images")
    assert sorted(count_boxes(directory, exported_photos).values()) == [(1, 0), (1, 1)]
    label_path = next(directory.glob("labels/*/a_task3.txt"))
    with pytest.raises(WsmialError, match="no box that a person drew"):
        load_box_corrections(label_path, original_names)
    # The second box was moved, and the editor rounded the first when it saved the file.
    label_path.write_text("0 0.126 0.624 0.25 0.25\n0 0.8 0.5 0.2 0.3\n")
    assert count_boxes(label_path, original_names) == {"a.png": (1, 1)}
    (directory / "wsmial-photos.csv").write_text("file,image\na.png,a_task3.jpg")
    with pytest.raises(WsmialError, match="is damaged"):
        load_box_corrections(directory, original_names)


@pytest.mark.parametrize("row_count", [0, 1])
def test_load_box_corrections__rejects_manifest_with_missing_rows(exporter, row_count):
    predicted_input = ExportInput("舌.jpg", 2, prediction=Prediction(True, 0.9, (LEFT_BOX,)))
    directory = exporter([ExportInput("a.jpg", 1, annotations=MARKED_WITH_BOX), predicted_input])
    manifest_path = directory / "wsmial-photos.csv"
    lines = manifest_path.read_bytes().splitlines(keepends=True)
    manifest_path.write_bytes(b"".join(lines[: 1 + row_count]))
    with pytest.raises(WsmialError, match=r"has no row for .*task\d\.txt"):
        load_box_corrections(directory, list_photos(directory / "images"))


def test_load_box_corrections__reads_label_file_added_to_dataset(exporter):
    directory = exporter(make_inputs(2, UNMARKED))
    (directory / "labels/train/added.txt").write_text("0 0.8 0.5 0.2 0.3\n")
    assert count_boxes(directory, ["1.jpg", "2.jpg", "added.jpg"]) == {"added.jpg": (1, 0)}
