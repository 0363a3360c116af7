"""Reading an exported YOLO data set with an independent parser."""

import csv

import yaml
from globox import AnnotationSet


def read_yolo_manifest(directory):
    with (directory / "wsmial-photos.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def read_yolo_annotations(directory):
    """Read the data set with globox, and return each image's annotation by its relative path."""
    config, annotations = yaml.safe_load((directory / "data.yaml").read_text()), {}
    assert (config["names"], config.get("path")) == (["Tooth mark"], None)
    for image_path in (config["train"], config["val"]):
        label_directory = directory / image_path.replace("images", "labels")
        split = AnnotationSet.from_yolo_v5(label_directory, image_folder=directory / image_path)
        assert len(split) == len(list((directory / image_path).iterdir())) > 0
        annotations |= {f"{image_path}/{annotation.image_id}": annotation for annotation in split}
    return annotations
