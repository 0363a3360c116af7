import pytest
import torch

from wsmial_core.networks.anchors import PAPER_ANCHORS, cluster_anchors, compute_pooling_weights


def test_compute_pooling_weights__averages_cells_for_441_paper_instances():
    weights = compute_pooling_weights(PAPER_ANCHORS, grid=7)
    assert weights.shape == (441, 49)
    assert weights.sum(1).tolist() == pytest.approx([1] * 441)
    # The last anchor, of 32 x 90 pixels, on the center cell.
    actual = weights[24 * 9 + 8].view(7, 7)[2:5, 3].tolist()
    assert actual == pytest.approx([29 / 90, 32 / 90, 29 / 90], abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_cluster_anchors__recovers_shapes_from_noisy_samples(seed):
    expected = torch.tensor([[0.05, 0.1], [0.2, 0.08], [0.2, 0.3]])
    noise = 1 + 0.03 * torch.randn(60, 2, generator=torch.Generator().manual_seed(seed))
    actual = cluster_anchors(expected.repeat(20, 1) * noise, count=3)
    torch.testing.assert_close(actual, expected, rtol=0.04, atol=0)
