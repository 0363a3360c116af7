"""The method's worked examples, and properties that any implementation of it must have."""

import torch
from pytest import approx
from scipy.stats import wasserstein_distance

from wsmial_core.networks import equations

DETECTION_LOGITS = torch.tensor([[0.0, 2], [0, 0], [0, 0]])
FIRST_LOGITS = torch.tensor([[0.0, 3], [1, 0], [2, 0]])
SECOND_LOGITS = torch.tensor([[0.0, 1], [1, 0], [0, 0]])
MARKED = torch.tensor(1.0)


def test_equations__match_worked_example():
    mean_logits = (FIRST_LOGITS + SECOND_LOGITS) / 2
    instance_scores = equations.compute_instance_scores(DETECTION_LOGITS, mean_logits)
    image_scores = equations.compute_image_scores(DETECTION_LOGITS, mean_logits)
    probability = equations.compute_marked_logit(image_scores).sigmoid()
    assert instance_scores[:, 1].tolist() == approx([0.6932, 0.0286, 0.0286], abs=1e-4)
    assert image_scores.tolist() == approx([0.5271, 0.7505], abs=1e-4)
    assert probability == approx(0.5874, abs=1e-4)
    assert equations.compute_entropy(probability) == approx(0.6778, abs=1e-4)
    assert equations.compute_image_loss(image_scores, MARKED) == approx(1.0360, abs=1e-4)
    for disagreement in equations.compute_disagreement(FIRST_LOGITS, SECOND_LOGITS).T:
        assert disagreement.tolist() == approx([0.0491, 0, 0.1450], abs=1e-4)


def test_compute_image_loss__penalizes_high_scores_for_both_classes():
    logits = torch.tensor([[10.0, 0], [0, 10]]).double()
    image_scores = equations.compute_image_scores(logits, logits)
    assert equations.compute_marked_logit(image_scores).sigmoid() == approx(0.5)
    assert equations.compute_image_loss(image_scores, MARKED) == approx(9.3070, abs=1e-3)


def test_compute_image_scores__is_invariant_to_instance_order():
    order = [2, 0, 1]
    torch.testing.assert_close(
        equations.compute_image_scores(DETECTION_LOGITS[order], FIRST_LOGITS[order]),
        equations.compute_image_scores(DETECTION_LOGITS, FIRST_LOGITS),
    )


def test_compute_sliced_wasserstein__is_zero_for_permuted_set():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(30, 5, generator=generator)
    distance = equations.compute_sliced_wasserstein(points, points.flip(0), generator)
    assert distance == approx(0, abs=1e-9)


def test_compute_sliced_wasserstein__matches_scipy_for_shift_in_one_dimension():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(30, 1, generator=generator)
    expected = wasserstein_distance(points[:, 0], points[:, 0] + 3) ** 2
    actual = equations.compute_sliced_wasserstein(points, points + 3, generator)
    assert actual == approx(expected, rel=1e-4)
