"""Boxes from the files of Label Studio and other tools."""

import json

import pytest
from PIL import Image, ImageOps
from pytest import approx

from ls_backend.annotations.results import build_prediction_result
from ls_backend.datasets.boxes import load_box_corrections
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from tests.support.cli import run_cli
from tests.support.studio_exports import (
    FIRST_PHOTO,
    FORMATS_WITH_CHOICES,
    MARK_CORNERS,
    SECOND_PHOTO,
    THIRD_PHOTO,
    StudioExporter,
    make_choice,
    make_ellipse,
    make_polygon,
    make_rectangle,
    make_taxonomy,
    save_photo,
)
from wsmial_core.boxes import Box
from wsmial_core.errors import WsmialError
from wsmial_core.model import Prediction
from wsmial_core.photos.folder import list_photos

LABELME_DOCUMENT = {
    "imagePath": "..\\c.jpg",
    "imageWidth": 200,
    "imageHeight": 100,
    "shapes": [
        {"label": "齿痕", "shape_type": "rectangle", "points": [[80, 90], [20, 20]]},
        {"label": "裂纹", "shape_type": "polygon", "points": [[1, 1], [9, 9], [1, 9]]},
    ],
}
YOLO_LINES = "1 0.5 0.5 0.9 0.9\r\n0 0.25 0.55 0.3 0.7\r\n0 0.5 0.5 0.1 0.1 0.83\r\n\r\n"


@pytest.fixture
def exporter(tmp_path):
    return StudioExporter.from_directory(tmp_path)


def load_drawn_corners(path, photos, **options):
    return {
        name: [box.corners for box in corrections.drawn]
        for name, corrections in load_box_corrections(path, photos, **options).items()
    }


def make_voc(size, corners, class_name="齿痕"):
    edges = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{edge}>{value}</{edge}>" for edge, value in edges)
    return (
        "<annotation><filename>old.jpg</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object><name>{class_name}</name><bndbox>{box}</bndbox></object></annotation>"
    )


def write_files(directory, files, encoding="utf-8-sig"):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding)
    return directory


@pytest.mark.parametrize("uploaded_by_setup", [False, True])
@pytest.mark.parametrize("export_format", [*FORMATS_WITH_CHOICES, "COCO", "YOLO", "VOC"])
def test_load_box_corrections__matches_sanitized_name_of_rotated_photo(
    export_format, uploaded_by_setup, exporter
):
    annotations = {
        FIRST_PHOTO: [[make_rectangle(), make_choice("Tooth-marked")]],
        SECOND_PHOTO: [[make_choice("Not tooth-marked")]],
        THIRD_PHOTO: [],
    }
    path = exporter.write_export(export_format, annotations, uploaded_by_setup=uploaded_by_setup)
    assert load_drawn_corners(path, exporter.photos) == {FIRST_PHOTO: [MARK_CORNERS]}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_load_box_corrections__merges_rectangle_and_labels_tags(export_format, exporter):
    result = [
        make_taxonomy(["Tooth-marked", "Severe"]),
        make_rectangle("box"),
        make_rectangle("tags", labels=["Tooth mark"]),
    ]
    annotations = {FIRST_PHOTO: [result], SECOND_PHOTO: [[make_choice("yes", "cracks")]]}
    path = exporter.write_export(export_format, annotations)
    assert load_drawn_corners(path, exporter.photos) == {FIRST_PHOTO: [MARK_CORNERS]}


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_load_box_corrections__ignores_other_classes(export_format, exporter):
    annotations = {
        FIRST_PHOTO: [[make_rectangle()]],
        SECOND_PHOTO: [[make_rectangle(rectanglelabels=["Crack"])]],
    }
    path = exporter.write_export(export_format, annotations)
    assert list(load_box_corrections(path, exporter.photos)) == [FIRST_PHOTO]


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_load_box_corrections__accepts_rectangles_without_class(export_format, exporter):
    path = exporter.write_export(export_format, {FIRST_PHOTO: [[make_rectangle("box")]]})
    assert load_drawn_corners(path, exporter.photos) == {FIRST_PHOTO: [MARK_CORNERS]}


@pytest.mark.parametrize("export_format", [*FORMATS_WITH_CHOICES, "COCO"])
def test_load_box_corrections__treats_unmodified_prefill_as_accepted(export_format, exporter):
    model_box = Box(0.5123, 0.1321, 0.6234, 0.3456)
    prefill = build_prediction_result(
        Prediction(marked=True, probability=0.9, boxes=(model_box,)),
        image_size=(200, 100),
        schema=parse_schema(build_default_config()),
    )
    annotations = {FIRST_PHOTO: [[*prefill, make_rectangle()]], SECOND_PHOTO: [prefill]}
    path = exporter.write_export(export_format, annotations, uploaded_by_setup=True)
    ((name, corrections),) = load_box_corrections(path, exporter.photos).items()
    assert (name, [box.corners for box in corrections.drawn]) == (FIRST_PHOTO, [MARK_CORNERS])
    assert [box.corners for box in corrections.accepted] == [approx(model_box.corners, abs=1e-3)]


@pytest.mark.parametrize("export_format", FORMATS_WITH_CHOICES)
def test_load_box_corrections__bounds_other_shapes_that_have_a_class(export_format, exporter):
    annotations = {
        FIRST_PHOTO: [[make_ellipse()]],
        SECOND_PHOTO: [[make_polygon()]],
        THIRD_PHOTO: [[make_polygon("outline")]],
    }
    actual = load_drawn_corners(exporter.write_export(export_format, annotations), exporter.photos)
    assert actual == {FIRST_PHOTO: [MARK_CORNERS], SECOND_PHOTO: [MARK_CORNERS]}


def test_load_box_corrections__ignores_boxes_of_unmarked_annotation(exporter):
    annotations = {
        FIRST_PHOTO: [[make_rectangle(), make_choice("Not tooth-marked")]],
        SECOND_PHOTO: [[make_rectangle()]],
    }
    path = exporter.write_export("JSON", annotations)
    assert list(load_box_corrections(path, exporter.photos)) == [SECOND_PHOTO]


def test_load_box_corrections__ignores_boxes_of_copied_prediction(exporter):
    copy = {"completed_by": 4, "updated_by": None, "parent_prediction": 9}
    annotations = {
        FIRST_PHOTO: [copy | {"result": [make_rectangle()]}],
        SECOND_PHOTO: [[make_rectangle()]],
    }
    path = exporter.write_export("JSON", annotations)
    assert list(load_box_corrections(path, exporter.photos)) == [SECOND_PHOTO]


@pytest.mark.parametrize(
    "files",
    [
        {"c.xml": make_voc((200, 100), (20, 20, 80, 90)), "._c.xml": "invalid"},
        {"c.xml": make_voc((100, 50), (10, 10, 40, 45), class_name="Toothmark")},
        {"c.xml": make_voc((0, 0), (20, 20, 80, 90), class_name="teeth_marks")},
        {"c.xml": make_voc(("", ""), (20, 20, 80, 90), class_name="chihenshe")},
        {"c.txt": "0 0.25 0.55 0.3 0.7"},
        {"c.txt": "0.0 0.25 0.55 0.3 0.7\n1.0 0.5 0.5 0.9 0.9", "classes.txt": "齿痕\n舌"},
        {"c.txt": "0 0.1 0.3 0.3 0.2 0.4 0.9\n0 0.5 0.5 0.6 0.5 0.6 0.7 0.83"},
        {"c.txt": YOLO_LINES, "data.yaml": "classes: &all [齿痕, 舌]\nnames: *all"},
        {"c.json": json.dumps(LABELME_DOCUMENT, ensure_ascii=False)},
        {"c.txt": YOLO_LINES, "missing.txt": "", "classes.txt": "tooth_mark\ntongue\n"},
        {
            "labels/train/c.txt": YOLO_LINES,
            "data.yaml": "names: {0: 齿痕, 1: 舌}",
            "README.txt": "Hi",
        },
    ],
)
def test_load_box_corrections__reads_voc_labelme_and_yolo(files, exporter, tmp_path):
    directory = write_files(tmp_path / "boxes", files)
    for path in (directory, directory / next(iter(files))):
        assert load_drawn_corners(path, exporter.photos) == {"c.jpg": [MARK_CORNERS]}


def test_load_box_corrections__selects_requested_class(exporter, tmp_path):
    directory = write_files(tmp_path / "boxes", {"c.txt": YOLO_LINES, "classes.txt": "Dent\nmild"})
    warnings = []
    actual = load_drawn_corners(
        directory, exporter.photos, box_classes=["dent"], warn=warnings.append
    )
    assert actual == {"c.jpg": [MARK_CORNERS]}
    assert "Ignored the boxes of the classes 'mild'" in warnings[0]
    with pytest.raises(WsmialError, match=r"class 'dnet'.*are: 'Dent', 'mild'"):
        load_box_corrections(directory, exporter.photos, box_classes=["dent", "dnet"])


@pytest.mark.parametrize("export_format", [*FORMATS_WITH_CHOICES, "COCO"])
def test_load_box_corrections__requires_option_for_unknown_class_of_export(export_format, exporter):
    annotations = {FIRST_PHOTO: [[make_rectangle(rectanglelabels=["dent"])]]}
    path = exporter.write_export(export_format, annotations)
    with pytest.raises(WsmialError, match=r"are: 'dent'.*--box-class"):
        load_box_corrections(path, exporter.photos)
    actual = load_drawn_corners(path, exporter.photos, box_classes=["dent"])
    assert actual == {FIRST_PHOTO: [MARK_CORNERS]}


def test_load_box_corrections__bounds_labelme_circle_and_reports_line(exporter, tmp_path):
    shapes = [
        {"label": "齿痕", "shape_type": "circle", "points": [[60, 50], [72, 66]]},
        {"label": "齿痕", "shape_type": "line", "points": [[10, 10], [30, 30]]},
    ]
    files = {"c.json": json.dumps(LABELME_DOCUMENT | {"shapes": shapes}), "notes.json": "3"}
    directory, warnings = write_files(tmp_path / "boxes", files), []
    actual = load_drawn_corners(directory, exporter.photos, warn=warnings.append)
    assert actual == {"c.jpg": [approx((0.2, 0.3, 0.4, 0.7))]}
    assert "Left out 1 shapes of" in warnings[0]


@pytest.mark.parametrize(("size", "warning_count"), [((100, 50), 0), ((0, 0), 0), ((100, 100), 1)])
def test_load_box_corrections__reports_size_of_other_shape(size, warning_count, exporter, tmp_path):
    directory, warnings = (
        write_files(tmp_path / "boxes", {"c.xml": make_voc(size, (1, 1, 9, 9))}),
        [],
    )
    load_box_corrections(directory, exporter.photos, warn=warnings.append)
    assert ["the photo is 200 x 100" in warning for warning in warnings] == [True] * warning_count


@pytest.mark.parametrize(
    "files",
    [
        {"c.txt": YOLO_LINES, "classes.txt": "齿痕\n舌"},
        {"c.txt": YOLO_LINES, "data.yaml": "names: [齿痕, 舌]"},
        {"c.xml": make_voc((200, 100), (20, 20, 80, 90))},
        {"c.xml": '<?xml version="1.0" encoding="GBK"?>' + make_voc((200, 100), (20, 20, 80, 90))},
        {"c.json": json.dumps(LABELME_DOCUMENT, ensure_ascii=False)},
    ],
)
def test_load_box_corrections__applies_encoding(files, exporter, tmp_path):
    directory = write_files(tmp_path / "boxes", files, "gbk")
    with pytest.raises(WsmialError, match="--box-encoding gbk"):
        load_box_corrections(directory, exporter.photos)
    assert load_drawn_corners(directory, exporter.photos, encoding="gbk") == {
        "c.jpg": [MARK_CORNERS]
    }


def test_train__passes_box_class_and_box_encoding(exporter, tmp_path):
    boxes = write_files(tmp_path / "boxes", {"c.txt": YOLO_LINES, "classes.txt": "齿印\n舌"}, "gbk")
    write_files(tmp_path, {"labels.csv": f"file,label\n{FIRST_PHOTO},yes"})
    arguments = ["train", tmp_path / "photos", "--labels", tmp_path / "labels.csv"]
    arguments += ["--out", tmp_path / "model", "--boxes", boxes]
    arguments += ["--box-class", "齿印", "--box-encoding", "gbk"]
    # With only one class of labels, the command stops after it has read the boxes.
    result = run_cli(*arguments, environment={"WSMIAL_HOME": tmp_path / "home"}, check=False)
    assert "Ignored the boxes of the classes '舌'" in result.stderr


def test_load_box_corrections__reads_export_as_utf8_despite_encoding(exporter):
    path = exporter.write_export("JSON", {FIRST_PHOTO: [[make_rectangle(labels=["齿痕"])]]})
    path.write_text(json.dumps(json.loads(path.read_bytes()), ensure_ascii=False), "utf-8")
    assert load_drawn_corners(path, exporter.photos, encoding="gbk") == {
        FIRST_PHOTO: [MARK_CORNERS]
    }


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_load_box_corrections__applies_exif_orientation(orientation, tmp_path):
    save_photo(tmp_path / "a.png", orientation)
    image, warnings = Image.open(tmp_path / "a.png"), []
    image.load()
    image.paste(255, (10, 30, 40, 90))
    write_files(tmp_path, {"a.xml": make_voc(image.size, (10, 30, 40, 90))})
    corrections = load_box_corrections(tmp_path, list_photos(tmp_path), warn=warnings.append)
    (box,) = corrections["a.png"].drawn
    assert box.to_pixels((200, 100)) == approx(ImageOps.exif_transpose(image).getbbox())
    assert "Turned" in warnings[0]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"c.txt": YOLO_LINES}, "found are: '0', '1'.*--box-class"),
        ({"c.txt": "0 0.5 0.5 0.8 0.9", "classes.txt": "tongue"}, "are: 'tongue'.*--box-class"),
        ({"c.txt": "0 0.5 0.5 0.1 0.1\n0,0.5,0.5,0.1,0.1"}, "line 2: it needs a class"),
        ({"c.txt": YOLO_LINES, "data.yaml": "names: tongue"}, "not a list of names"),
        ({"c.xml": "<annotations><image/></annotations>"}, "root element is <annotations>"),
        ({"c.txt": "0 20 20 80 90"}, "from 0 to 1"),
        ({"c.txt": "0 0.2 nan 0.1 0.1"}, r"c\.txt cannot be read as YOLO"),
        ({"c.xml": make_voc((100, 200), (1, 1, 9, 9))}, "the photo is 200 x 100"),
        ({"c.xml": make_voc(("nan", 9), (1, 1, 9, 9))}, "not a number"),
        ({"c.xml": '<!DOCTYPE a [<!ENTITY e "e">]><a>&e;</a>'}, "cannot be read as Pascal VOC"),
        ({"c.json": '{"shapes": [3]}'}, r"c\.json"),
        ({"missing.txt": "0 0.5 0.5 0.1 0.1"}, "'missing' is not among"),
    ],
)
def test_load_box_corrections__reports_invalid_file(files, expected_message, exporter, tmp_path):
    with pytest.raises(WsmialError, match=expected_message):
        load_box_corrections(write_files(tmp_path / "boxes", files), exporter.photos)


@pytest.mark.parametrize(
    ("upload_suffix", "expected_corners"),
    [("webp", approx((0.1, 0.1, 0.8, 0.4))), ("jpg", MARK_CORNERS)],
)
def test_load_box_corrections__follows_displayed_orientation_of_webp(
    upload_suffix, expected_corners, tmp_path
):
    """`setup` uploads a rotated WebP as an upright JPEG. A browser displays the WebP unrotated."""
    save_photo(tmp_path / "a.webp", orientation=6)
    task_json = {
        "data": {"file": "a.webp", "image": f"/data/upload/1/0123abcd-a.{upload_suffix}"},
        "annotations": [{"result": [make_rectangle()]}],
    }
    (tmp_path / "export.json").write_text(json.dumps([task_json]))
    actual = load_drawn_corners(tmp_path / "export.json", list_photos(tmp_path))
    assert actual == {"a.webp": [expected_corners]}
