"""Fine-tunes a ResNet34."""

from collections.abc import Mapping

import torch
from torch import Tensor

from wsmial_core.boxes import BoxCorrections
from wsmial_core.dataset import TrainingSet
from wsmial_core.features.store import FeatureStore
from wsmial_core.features.transforms import augment_image
from wsmial_core.localization.box_head import collect_drawn_shapes
from wsmial_core.networks.anchors import PAPER_ANCHORS, cluster_anchors
from wsmial_core.networks.finetuned import FineTunedNetwork, encode_images
from wsmial_core.settings import TrainingSettings
from wsmial_core.training.loop import ProgressBar, TrainingLoop, hide_progress


def fine_tune_network(
    store: FeatureStore,
    training_set: TrainingSet,
    corrections: Mapping[str, BoxCorrections],
    training: TrainingSettings,
    seed: int = 0,
    progress_bar: ProgressBar = hide_progress,
) -> FineTunedNetwork:
    """Train a network from the pretrained weights.

    Args:
        store: Holds the crops of the training photos.
        training_set: The photos to train on.
        corrections: Their drawn boxes, if there are enough, replace the paper's anchors.
        training: The architecture and hyperparameters.
        seed: Seeds initialization, sampling and augmentation.
        progress_bar: Wraps the training steps.
    """
    shapes = collect_drawn_shapes(store, corrections)
    anchors = cluster_anchors(shapes) if len(shapes) >= len(PAPER_ANCHORS) else PAPER_ANCHORS
    fine_tuned = FineTunedNetwork.from_pretrained(
        store.reader.weights, training, training_set.labels, anchors, seed
    )
    _build_training_loop(fine_tuned, store, training_set, seed).run(progress_bar)
    return fine_tuned


def _build_training_loop(
    fine_tuned: FineTunedNetwork, store: FeatureStore, training_set: TrainingSet, seed: int
) -> TrainingLoop:
    keys, backbone = training_set.keys, fine_tuned.backbone
    backbone_parameters = list(backbone.parameters())

    def load_batch(photo_indices: Tensor, generator: torch.Generator) -> Tensor:
        photos = [store.load(keys[index]) for index in photo_indices.tolist()]
        # An IUL step freezes the backbone, including its batch normalization statistics.
        backbone.train(backbone_parameters[0].requires_grad)
        images = [augment_image(photo.decode_pixels(), generator) for photo in photos]
        return encode_images(backbone, images)

    targets = training_set.build_targets()
    return TrainingLoop(fine_tuned.network, load_batch, targets, seed, backbone_parameters)
