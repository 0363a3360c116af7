"""Writes Label Studio exports with Label Studio's converter, for three small photos."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from label_studio_sdk.converter import Converter
from PIL import Image
from pytest import approx

from wsmial_core.photos.folder import list_photos
from wsmial_core.storage import compute_content_key

_CONFIG = """<View><Image name="image" value="$image"/>
<Choices name="label" toName="image"><Choice value="Tooth-marked"/></Choices>
<Choices name="q" toName="image"><Choice value="无"/></Choices>
<Choices name="cracks" toName="image"><Choice value="yes"/></Choices>
<Choices name="grade" toName="image"><Choice value="mild"/></Choices>
<Taxonomy name="tree" toName="image"><Choice value="Tooth-marked"/></Taxonomy>
<RectangleLabels name="marks" toName="image"><Label value="Tooth mark"/></RectangleLabels>
<EllipseLabels name="ellipses" toName="image"><Label value="Tooth mark"/></EllipseLabels>
<PolygonLabels name="polygons" toName="image"><Label value="Tooth mark"/></PolygonLabels>
<Polygon name="outline" toName="image"/>
<Rectangle name="box" toName="image"/>
<Labels name="tags" toName="image"><Label value="Tooth mark"/></Labels></View>"""
_UPLOAD_NAMES = {"舌 1.jpg": "舌_1.jpg", "ward/tongue (2).jpg": "tongue_2.jpg", "c.jpg": "c.jpg"}
_EXIF_ORIENTATION_TAG = 0x0112

FIRST_PHOTO, SECOND_PHOTO, THIRD_PHOTO = _UPLOAD_NAMES
FORMATS_WITH_CHOICES = ["JSON", "JSON_MIN", "CSV", "TSV"]
MARK_CORNERS = approx((0.1, 0.2, 0.4, 0.9), abs=0.01)
"""The normalized corners of `make_rectangle`."""
# A skip retains the prefilled result.
SKIP = {
    "result": [{"from_name": "label", "type": "choices", "value": {"choices": ["Tooth-marked"]}}],
    "was_cancelled": True,
}


def make_choice(value, name="label"):
    return {"from_name": name, "type": "choices", "value": {"choices": [value]}}


def make_taxonomy(*paths):
    return {"from_name": "tree", "value": {"taxonomy": list(paths)}}


def make_rectangle(name="marks", **labels):
    value = {"x": 10, "y": 20, "width": 30, "height": 70, "rotation": 0}
    value |= {"rectanglelabels": ["Tooth mark"]} if name == "marks" and not labels else labels
    size = {"original_width": 200, "original_height": 100}
    return {"id": "r1", "from_name": name, "origin": "manual", "value": value, **size}


def make_ellipse():
    """Return an ellipse with the bounds of `make_rectangle`."""
    value = {"x": 25, "y": 55, "radiusX": 15, "radiusY": 35, "ellipselabels": ["Tooth mark"]}
    return make_rectangle() | {"id": "e1", "from_name": "ellipses", "value": value}


def make_polygon(name="polygons", class_name="Tooth mark"):
    """Return a polygon with the bounds of `make_rectangle`."""
    value = {"points": [[10, 30], [30, 20], [40, 90]]}
    value |= {"polygonlabels": [class_name]} if name == "polygons" else {}
    return make_rectangle() | {"id": "p1", "from_name": name, "value": value}


def save_photo(path, orientation=1, gray_level=0):
    """Save a photo that is 200 x 100 pixels when upright."""
    exif = Image.Exif()
    exif[_EXIF_ORIENTATION_TAG] = orientation
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.new("L", (100, 200) if orientation > 4 else (200, 100), gray_level).save(path, exif=exif)


@dataclass(frozen=True)
class StudioExporter:
    directory: Path
    photos: dict[str, Path]

    @classmethod
    def from_directory(cls, directory):
        """Save the three photos, of which the first has an EXIF rotation."""
        for index, name in enumerate(_UPLOAD_NAMES):
            orientation = 6 if name == FIRST_PHOTO else 1
            save_photo(directory / "photos" / name, orientation, gray_level=50 * index)
        return cls(directory, list_photos(directory / "photos"))

    def write_export(self, export_format, annotations_by_photo, *, uploaded_by_setup=False, **data):
        """Write an export, and return its file or directory.

        Args:
            export_format: A format of the converter.
            annotations_by_photo: Each annotation is a list of result items, or a dict of fields.
            uploaded_by_setup: Whether uploads are named by content key, with a `file` field.
            **data: More fields for each task.
        """
        upload_directory, tasks = self.directory / "upload/1", []
        upload_directory.mkdir(parents=True, exist_ok=True)
        for task_id, (name, annotations) in enumerate(annotations_by_photo.items(), 1):
            content = self.photos[name].read_bytes()
            upload_name = f"{task_id:08x}-" + (
                f"{compute_content_key(content)}.jpg" if uploaded_by_setup else _UPLOAD_NAMES[name]
            )
            (upload_directory / upload_name).write_bytes(content)
            fields = {"image": f"/data/upload/1/{quote(upload_name)}"}
            if uploaded_by_setup:
                fields["file"] = name
            annotations_json = [
                {"id": annotation_id}
                | (annotation if isinstance(annotation, dict) else {"result": annotation})
                for annotation_id, annotation in enumerate(annotations, 1)
            ]
            tasks.append({"id": task_id, "data": fields | data, "annotations": annotations_json})
        tasks_path, output_directory = self.directory / "tasks.json", self.directory / export_format
        tasks_path.write_text(json.dumps(tasks))
        output_directory.mkdir(exist_ok=True)
        converter = Converter(_CONFIG, str(self.directory), upload_dir=str(upload_directory.parent))
        converter.convert(str(tasks_path), str(output_directory), export_format, is_dir=False)
        return next(output_directory.glob("result.*"), output_directory)
