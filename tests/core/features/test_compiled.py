"""Conversion of a backbone to OpenVINO."""

import subprocess

import pytest
import torch

from tests.support.features import get_weights_directory
from wsmial_core.features import compiled, reader
from wsmial_core.features.backbones import build_backbone
from wsmial_core.features.transforms import RIM_CELL_COUNT, build_views
from wsmial_core.photos.synthetic import generate_tongue
from wsmial_core.settings import RECIPES
from wsmial_core.storage import read_cache_file


@pytest.mark.slow
def test_load_encoder__quantizes_with_fast_int8_and_caches_result(monkeypatch, tmp_path):
    # All blocks have the same structure, so two of them cover the conversion in less time.
    recipe, weights = RECIPES["dinov2"].copy_with(depth=2, int8=True), get_weights_directory()
    monkeypatch.setattr(reader, "has_fast_int8", lambda: True)
    monkeypatch.setattr(reader, "get_device", lambda: torch.device("cpu"))
    encoder = reader.Reader(recipe, weights, tmp_path).load_encoder()
    (graph_path,) = tmp_path.glob("*-int8-*.xml")
    assert b'type="FakeQuantize"' in read_cache_file(graph_path)

    inputs = build_views(recipe, generate_tongue(1).image, torch.arange(RIM_CELL_COUNT))
    actual, expected = encoder(*inputs), build_backbone(recipe, weights)(*inputs).cpu()
    assert actual.shape == expected.shape
    # Without VNNI, int8 products saturate and give about 0.97. Mismatched cells give about 0.79.
    assert torch.cosine_similarity(actual, expected, dim=-1).mean() > 0.9

    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("converted again"))
    cached_encoder = compiled.compile_backbone(recipe, weights, tmp_path)
    assert torch.equal(cached_encoder(*inputs), actual)


@pytest.mark.parametrize(("has_fast_int8", "int8"), [(False, True), (True, False)])
def test_load_encoder__converts_nothing_without_int8(monkeypatch, tmp_path, has_fast_int8, int8):
    monkeypatch.setattr(reader, "has_fast_int8", lambda: has_fast_int8)
    recipe = RECIPES["dinov2"].copy_with(int8=int8)
    encoder = reader.Reader(recipe, get_weights_directory(), tmp_path).load_encoder()
    assert isinstance(encoder, torch.nn.Module)
    assert list(tmp_path.iterdir()) == []
