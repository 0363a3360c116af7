"""The source of each box survives an export and its reload."""

import json

import pytest

from ls_backend.annotations.results import build_prediction_result
from ls_backend.datasets.boxes import load_box_corrections
from ls_backend.export.rows import ExportRow
from ls_backend.export.tables import serialize_coco
from ls_backend.label_config.defaults import build_default_config
from ls_backend.label_config.schema import parse_schema
from wsmial_core.boxes import Box, BoxSource, SourcedBox
from wsmial_core.errors import WsmialError
from wsmial_core.model import Prediction

MODEL_BOX, DRAWN_BOX = Box(0, 0, 0.25, 0.5), Box(0.5, 0.5, 0.75, 1)
IMAGE_SIZE = (200, 100)


def make_coco_export():
    boxes = [SourcedBox(MODEL_BOX, BoxSource.MODEL), SourcedBox(DRAWN_BOX, BoxSource.PERSON)]
    return serialize_coco([ExportRow("a.jpg", 1, IMAGE_SIZE, "marked", 0.9, "person", boxes)])


def make_studio_export():
    prediction = Prediction(True, 0.9, (MODEL_BOX, DRAWN_BOX))
    result = build_prediction_result(prediction, IMAGE_SIZE, parse_schema(build_default_config()))
    result[2] |= {"id": "abc", "origin": "manual"}
    task = {"data": {"image": "/data/upload/1/0123abcd-a.jpg"}, "annotations": [{"result": result}]}
    return json.dumps([task]).encode("utf-8-sig")


@pytest.mark.parametrize("make_export", [make_coco_export, make_studio_export])
def test_load_box_corrections__separates_drawn_from_accepted_boxes(tmp_path, make_export):
    path = tmp_path / "boxes.json"
    path.write_bytes(make_export())
    corrections = load_box_corrections(path, photos=["a.jpg"])["a.jpg"]
    assert (corrections.drawn, corrections.accepted) == ((DRAWN_BOX,), (MODEL_BOX,))


def test_load_box_corrections__rejects_unknown_json_structure(tmp_path):
    path = tmp_path / "boxes.json"
    path.write_text('{"images": 3}')
    with pytest.raises(WsmialError, match="neither COCO"):
        load_box_corrections(path, photos=["a.jpg"])
