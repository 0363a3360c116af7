"""The method's equations, one function each. docs/method.md gives their sources.

Logits have shape (..., n_instances, 2), and class 1 is marked.
"""

import torch
from torch import Tensor
from torch.nn import functional

_SCORE_EPSILON = 1e-5
_PROJECTION_COUNT = 128


def compute_class_softmax(logits: Tensor) -> Tensor:
    """Compute the softmax over the two classes as a sigmoid, which is several times faster."""
    return (logits - logits.flip(-1)).sigmoid()


def compute_instance_scores(detection_logits: Tensor, classification_logits: Tensor) -> Tensor:
    """Multiply the softmax over instances by the softmax over classes (equations 1, 3 and 4)."""
    return detection_logits.softmax(-2) * compute_class_softmax(classification_logits)


def compute_image_scores(detection_logits: Tensor, classification_logits: Tensor) -> Tensor:
    """Sum the instance scores (equation 4) to scores in (0, 1), of shape (..., 2)."""
    instance_scores = compute_instance_scores(detection_logits, classification_logits)
    return instance_scores.sum(-2).clamp(_SCORE_EPSILON, 1 - _SCORE_EPSILON)


def compute_marked_logit(image_scores: Tensor) -> Tensor:
    """Compute the logit of y[1] / (y[0] + y[1]), for image scores y of shape (..., 2)."""
    return image_scores[..., 1].log() - image_scores[..., 0].log()


def compute_image_loss(image_scores: Tensor, labels: Tensor) -> Tensor:
    """Compute equation 5 as a sum of binary cross-entropies, one per class.

    The equation as printed is minimal when both scores are 1.

    Args:
        image_scores: Scores of shape (..., 2).
        labels: Target probabilities of the marked class, broadcastable to shape (...).
    """
    targets = torch.stack([1 - labels, labels], -1)
    return -(targets * image_scores.log() + (1 - targets) * (1 - image_scores).log()).sum(-1)


def compute_disagreement(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Compute d, the squared difference between the two classification branches' probabilities."""
    return (compute_class_softmax(first_logits) - compute_class_softmax(second_logits)).square()


def compute_instance_weights(mil_logits: Tensor, classification_logits: Tensor) -> Tensor:
    """Compute w, which is large only for the instances that explain the image's label."""
    return compute_instance_scores(classification_logits.detach(), mil_logits)


def compute_instance_uncertainty(weights: Tensor, disagreement: Tensor) -> Tensor:
    """Average w * d over the classes, to shape (..., n_instances). Its sum is L_dis."""
    return (weights.detach() * disagreement).mean(-1)


def compute_sliced_wasserstein(
    first_points: Tensor, second_points: Tensor, generator: torch.Generator
) -> Tensor:
    """Compute W, the squared sliced Wasserstein distance, from sorted random 1-D projections.

    Args:
        first_points: A point set of shape (..., n_points, n_features).
        second_points: A point set of the same shape.
        generator: Samples the projection directions.
    """
    directions = torch.randn(first_points.shape[-1], _PROJECTION_COUNT, generator=generator)
    directions = functional.normalize(directions, dim=0).to(first_points.device)
    first_sorted, second_sorted = (
        (points @ directions).sort(-2).values for points in (first_points, second_points)
    )
    return (first_sorted - second_sorted).square().mean()


def compute_entropy(probability: Tensor) -> Tensor:
    """Compute the binary entropy H in nats, from the probability of either class."""
    entropy: Tensor = torch.special.entr(probability) + torch.special.entr(1 - probability)
    return entropy
