import pytest
import torch
from sklearn.metrics import roc_auc_score

from wsmial_core.networks.linear import LinearMil, build_inputs
from wsmial_core.training.linear import compute_held_out_logits, fit_weight

PHOTO_COUNT, CELL_COUNT, COMPONENT_COUNT = 120, 64, 32
LABELS = (torch.arange(PHOTO_COUNT) % 2).float()
SINGLE_PHOTO_GROUPS = [[index] for index in range(PHOTO_COUNT)]


def make_cells(mark_strength, seed=0):
    """Make noise with an offset per photo. Six cells of each marked photo show a mark."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randn(PHOTO_COUNT, CELL_COUNT, COMPONENT_COUNT, generator=generator)
    cells += torch.randn(PHOTO_COUNT, 1, COMPONENT_COUNT, generator=generator) / 2
    cells[:, :6, :4] += mark_strength * LABELS[:, None, None]
    return cells


def fit_and_hold_out(cells, labels, groups):
    context = LinearMil(COMPONENT_COUNT).fit_context(cells)
    weight = fit_weight(cells, context, labels)
    return context, weight, compute_held_out_logits(cells, context, labels, weight, groups)


@pytest.mark.parametrize("group_size", [1, 4])
def test_compute_held_out_logits__approximates_fit_without_group(group_size):
    cells, groups = make_cells(1.5), torch.arange(PHOTO_COUNT).view(-1, group_size).tolist()
    context, weight, actual = fit_and_hold_out(cells, LABELS, groups)
    expected = []
    for group in groups[: 20 // group_size]:
        others = [index for index in range(PHOTO_COUNT) if index not in group]
        refitted = fit_weight(cells[others], context[others], LABELS[others])
        expected += (build_inputs(cells[group], context[group], refitted) @ refitted).tolist()
    in_sample = build_inputs(cells, context, weight) @ weight
    error, in_sample_error = (
        (logits[:20] - torch.tensor(expected)).abs().mean() for logits in (actual, in_sample)
    )
    assert error < in_sample_error / 3


def test_fit_weight__converges_with_many_labels():
    """The first pooling of the top cells saturates every probability."""
    cells, labels = torch.cat([make_cells(0, seed) for seed in range(12)]), LABELS.repeat(12)
    cells[..., 0] += (labels[:, None] - 0.5) + 4 * (torch.arange(CELL_COUNT) % 2 - 0.5)
    context = LinearMil(COMPONENT_COUNT).fit_context(cells)
    weight = fit_weight(cells, context, labels)
    assert roc_auc_score(labels, build_inputs(cells, context, weight) @ weight) > 0.85
    assert weight.norm() < 30


def test_compute_held_out_logits__separates_classes_only_with_marks():
    def measure_auc(mark_strength, seed):
        logits = fit_and_hold_out(make_cells(mark_strength, seed), LABELS, SINGLE_PHOTO_GROUPS)[2]
        return roc_auc_score(LABELS, logits)

    assert measure_auc(2, seed=0) > 0.9
    assert sum(measure_auc(0, seed) for seed in range(8)) / 8 < 0.53


def test_compute_held_out_logits__does_not_learn_from_same_patient():
    labels = LABELS[:40].repeat_interleave(3)

    def measure_auc(groups):
        samples = (make_cells(0, seed)[:40].repeat_interleave(3, 0) for seed in range(8))
        logits = [fit_and_hold_out(cells, labels, groups)[2] for cells in samples]
        return roc_auc_score(labels.repeat(8), torch.cat(logits))

    assert measure_auc(SINGLE_PHOTO_GROUPS) > 0.8
    assert measure_auc(torch.arange(PHOTO_COUNT).view(-1, 3).tolist()) < 0.56
