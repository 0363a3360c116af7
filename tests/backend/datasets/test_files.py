"""The limits on what JSON, XML and YAML files expand to."""

import pytest

from ls_backend.datasets.boxes import load_box_corrections
from ls_backend.datasets.loader import LabelSource
from wsmial_core.errors import WsmialError

YOLO_LINE = "0 0.5 0.5 0.1 0.1"


def make_alias_chain(template):
    """Return YAML in which the anchor `a30` refers to `a0` 2**30 times."""
    lines = [f"a{level + 1}: &a{level + 1} {template.format(level)}" for level in range(30)]
    return "\n".join(["a0: &a0 {x: y}", *lines, ""])


@pytest.mark.parametrize(
    ("element", "repeat_count", "message"),
    [
        ("[", 200_000, "neither COCO"),
        ("[],", 6_000_000, "too many values"),
        ("{},", 50_001, "50,000 rows"),
    ],
)
def test_read_json__rejects_excessive_document(element, repeat_count, message, tmp_path):
    (path := tmp_path / "export.json").write_text(f"[{element * repeat_count}{{}}]")
    with pytest.raises(WsmialError, match=message):
        LabelSource(path).read_labels(["a.jpg"])
    with pytest.raises(WsmialError, match=message):
        load_box_corrections(tmp_path, ["a.jpg"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.yaml", "names: " + "[" * 1000 + "]" * 1000, "cannot be read as YAML"),
        ("data.yaml", make_alias_chain("[*a{0}, *a{0}]") + "names: *a30", "not a list of names"),
        ("classes.txt", "\n" * 100_001, "over 100 kB"),
        ("a.xml", "<annotation>" * 100_000, "over 1000 kB"),
    ],
    ids=["nested YAML", "YAML aliases", "class list", "nested XML"],
)
def test_load_box_corrections__rejects_excessive_file(name, text, message, tmp_path):
    (tmp_path / "a.txt").write_text(YOLO_LINE)
    (tmp_path / name).write_text(text)
    with pytest.raises(WsmialError, match=message):
        load_box_corrections(tmp_path, ["a.jpg"])


def test_load_box_corrections__does_not_expand_yaml_merge_keys(tmp_path):
    (tmp_path / "a.txt").write_text(YOLO_LINE)
    text = make_alias_chain("{{<<: [*a{0}, *a{0}]}}") + "names: [Tooth mark]"
    (tmp_path / "data.yaml").write_text(text)
    assert list(load_box_corrections(tmp_path, ["a.jpg"])) == ["a.jpg"]
