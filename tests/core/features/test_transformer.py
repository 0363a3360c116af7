"""The DINOv2 implementation, with timm's as the reference."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.support.features import get_weights_directory
from wsmial_core.errors import WsmialError
from wsmial_core.features.backbones import WEIGHTS_FILE_NAME, Dinov2, Dinov2Detector, find_weights
from wsmial_core.features.transforms import to_tensor
from wsmial_core.photos.synthetic import generate_tongue
from wsmial_core.settings import RECIPES


def make_pixels(size):
    images = [generate_tongue(seed).image.resize((size, size)) for seed in range(2)]
    return torch.stack([to_tensor(image) for image in images])


@torch.no_grad()
def encode_with_timm(pixels, depths, cell_indices=slice(None)):
    overlay = {"file": find_weights("dinov2", get_weights_directory())}
    network = timm.create_model(
        Dinov2.hub_name, pretrained=True, pretrained_cfg_overlay=overlay, img_size=pixels.shape[-1]
    ).eval()
    mean, std = (
        torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    tokens = network._pos_embed(network.patch_embed((pixels / 255 - mean) / std))
    prefix, patches = tokens.tensor_split([network.num_prefix_tokens], 1)
    tokens = torch.cat([prefix, patches[:, cell_indices]], 1)
    outputs = [network.norm(network.blocks[:depth](tokens)) for depth in depths]
    return torch.cat(outputs, -1)[:, network.num_prefix_tokens :]


def test_dinov2__matches_timm_on_selected_cells():
    recipe, pixels = RECIPES["dinov2"].copy_with(size=280, depth=8), make_pixels(280)
    cell_indices = torch.arange(400).flip(0)[::7]
    actual = Dinov2(get_weights_directory(), recipe)(pixels, cell_indices.repeat(2, 1)).cpu()
    expected = encode_with_timm(pixels, [8], cell_indices)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("size", "depths"), [(168, [10, 12]), (112, [6, 8])])
def test_dinov2_detector__matches_timm(size, depths):
    pixels = make_pixels(size)
    actual = Dinov2Detector(get_weights_directory())(pixels).cpu()
    torch.testing.assert_close(actual, encode_with_timm(pixels, depths), atol=1e-3, rtol=0)


def test_dinov2_detector__bfloat16_approximates_float32():
    weights, pixels = get_weights_directory(), make_pixels(112)
    actual = Dinov2Detector(weights, torch.bfloat16)(pixels)
    expected = Dinov2Detector(weights)(pixels)
    assert not torch.equal(actual, expected)
    assert torch.cosine_similarity(actual, expected, dim=-1).min() > 0.99


def test_dinov2__shares_weights_with_detector():
    weights = get_weights_directory()
    assert set(Dinov2(weights).parameters()) == set(Dinov2Detector(weights).parameters())


@pytest.mark.parametrize("is_other_network", [False, True])
def test_dinov2__reports_invalid_weights_file(tmp_path, is_other_network):
    path = tmp_path / WEIGHTS_FILE_NAME
    path.write_bytes(b"These are not weights.")
    if is_other_network:
        save_file({"cls_token": torch.zeros(1, 1, 384)}, path)
    with pytest.raises(WsmialError, match="is damaged or does not hold vit_small"):
        Dinov2(tmp_path)
