"""The paper's recognition baselines, implemented as closely as their descriptions allow.

There are no true boxes. The two multiple-instance methods therefore embed crops along the mask's
outline with a frozen ImageNet ResNet34, whereas the originals fine-tune a network on doctors'
boxes. Each public function is a `benchmarks.recognition.Method`.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from torch import Tensor, nn
from torchvision.ops import roi_align

from benchmarks import resnet
from benchmarks.data import Labels, load_dataset, load_mask
from wsmial_core.calibration import (
    BoolArray,
    CalibrationPrior,
    FloatArray,
    fit_platt_scaling,
    select_threshold,
)
from wsmial_core.dataset import select_fine_tuning_labels
from wsmial_core.features.hardware import create_autocast, get_fast_dtype
from wsmial_core.networks import equations

Predictions = tuple[FloatArray, BoolArray]
"""The probabilities and the predicted labels, each of shape (n_photos,)."""

EPOCH_COUNT = 12
_SVM_ITERATION_COUNT = 5
_CROPS_PER_SIDE = 9
_CROP_SIZE = 64
_BAG_IMAGE_SIZE = 448


def predict_with_resnet34(
    split_index: int, training_labels: Labels, test_keys: list[str]
) -> Predictions:
    """Train a whole-image classifier (Wang 2020), and calibrate it on a validation set."""
    torch.manual_seed(split_index)
    network = resnet.create_network()
    fine_tuning_labels = select_fine_tuning_labels(training_labels)
    resnet.fine_tune_network(
        network,
        _load_pixels(fine_tuning_labels),
        torch.tensor(list(fine_tuning_labels.values())).long(),
        epoch_count=EPOCH_COUNT,
        use_bfloat16=get_fast_dtype() == torch.bfloat16,
    )

    @torch.no_grad()
    def compute_logits(keys: Iterable[str]) -> FloatArray:
        batches = _load_pixels(keys).split(16)
        logits = torch.cat([network(resnet.normalize_pixels(batch)) for batch in batches])
        return np.asarray((logits[:, 1] - logits[:, 0]).double().cpu())

    validation_keys = [key for key in training_labels if key not in fine_tuning_labels]
    validation_logits = compute_logits(validation_keys)
    validation_labels = np.array([training_labels[key] for key in validation_keys])
    calibration = fit_platt_scaling(validation_logits, validation_labels, CalibrationPrior())
    calibration.threshold = select_threshold(calibration.compute_probabilities(validation_logits))
    probabilities = calibration.compute_probabilities(compute_logits(test_keys))
    return probabilities, calibration.predict_labels(probabilities)


def predict_with_mi_svm(
    split_index: int, training_labels: Labels, test_keys: list[str]
) -> Predictions:
    """Train an MI-SVM (Li 2018), which represents each positive bag by its top instance."""
    training_bags, test_bags = (
        bags.numpy() for bags in _build_standardized_bags(training_labels, test_keys)
    )
    labels, channel_count = np.array(list(training_labels.values())), training_bags.shape[-1]
    negative_instances = training_bags[~labels].reshape(-1, channel_count)
    positive_bags = training_bags[labels]
    witnesses = positive_bags.mean(1)
    targets = np.arange(len(witnesses) + len(negative_instances)) < len(witnesses)
    for _ in range(_SVM_ITERATION_COUNT):
        instances = np.concatenate([witnesses, negative_instances])
        weights = LinearSVC(C=1 / channel_count).fit(instances, targets).coef_[0]
        top_indices = (positive_bags @ weights).argmax(1)
        witnesses = positive_bags[np.arange(len(positive_bags)), top_indices]
    # Negative instances far outnumber the witnesses, so the threshold is refitted on bag scores.
    training_scores, test_scores = (
        (bags @ weights).max(1)[:, None] for bags in (training_bags, test_bags)
    )
    classifier = LogisticRegression().fit(training_scores, labels)
    return _convert_to_predictions(classifier.decision_function(test_scores))


def predict_with_two_branch_detector(
    split_index: int, training_labels: Labels, test_keys: list[str]
) -> Predictions:
    """Train detection and classification branches (Zhou 2022) on crops along both edges."""
    torch.manual_seed(split_index)
    training_bags, test_bags = _build_standardized_bags(training_labels, test_keys)
    labels = torch.tensor(list(training_labels.values())).float()
    head = nn.Sequential(
        nn.Dropout(0.3), nn.Linear(training_bags.shape[-1], 256), nn.ReLU(), nn.Linear(256, 4)
    )
    optimizer = torch.optim.AdamW(head.parameters(), 3e-4, weight_decay=0.1)
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(training_bags)).split(32):
            scores = equations.compute_image_scores(*head(training_bags[indices]).chunk(2, -1))
            optimizer.zero_grad()
            equations.compute_image_loss(scores, labels[indices]).mean().backward()
            optimizer.step()
    scores = equations.compute_image_scores(*head.eval()(test_bags).detach().chunk(2, -1))
    return _convert_to_predictions(equations.compute_marked_logit(scores).double().numpy())


def _convert_to_predictions(logits: FloatArray) -> Predictions:
    return expit(logits), logits > 0


def _load_pixels(keys: Iterable[str], size: int = resnet.INPUT_SIZE) -> Tensor:
    paths = load_dataset("tongues").paths | load_dataset("stream").paths
    return resnet.load_pixels([paths[key] for key in keys], size)


@cache
def _get_frozen_network() -> Any:
    return resnet.create_network().eval()


@cache
@torch.no_grad()
def _extract_bag(key: str) -> Tensor:
    """Extract features of shape (n_crops, n_channels), L2-normalized for each of stages 2 and 3."""
    mask_image = load_mask(load_dataset("tongues").paths[key])
    mask = np.asarray(mask_image.resize((_BAG_IMAGE_SIZE, _BAG_IMAGE_SIZE))) > 127
    tongue_rows = np.flatnonzero(mask.any(1))
    rows = tongue_rows[(np.linspace(0.1, 0.99, _CROPS_PER_SIDE) * len(tongue_rows)).astype(int)]
    centers = torch.tensor(
        [(np.flatnonzero(mask[row])[edge_index], row) for row in rows for edge_index in (0, -1)]
    ).float()
    boxes = [torch.cat([centers - _CROP_SIZE / 2, centers + _CROP_SIZE / 2], 1)]
    with create_autocast():
        feature_maps = _get_frozen_network().forward_intermediates(
            resnet.normalize_pixels(_load_pixels([key], _BAG_IMAGE_SIZE)),
            indices=[2, 3],
            stop_early=True,
            intermediates_only=True,
        )
    stage_features = []
    for feature_map in feature_maps:
        spatial_scale = feature_map.shape[-1] / _BAG_IMAGE_SIZE
        pooled = roi_align(feature_map.float().cpu(), boxes, 1, spatial_scale, aligned=True)
        stage_features.append(nn.functional.normalize(pooled.flatten(1)))
    return torch.cat(stage_features, 1)


def _build_standardized_bags(
    training_keys: Iterable[str], test_keys: Iterable[str]
) -> tuple[Tensor, Tensor]:
    """Build bags of shape (n_photos, n_crops, n_channels), scaled by the training statistics."""
    training_bags, test_bags = (
        torch.stack([_extract_bag(key) for key in keys]) for keys in (training_keys, test_keys)
    )
    std, mean = torch.std_mean(training_bags, (0, 1))
    return (training_bags - mean) / (std + 1e-4), (test_bags - mean) / (std + 1e-4)
