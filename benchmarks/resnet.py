"""The fully fine-tuned ResNet34 that is the baseline for accuracy and speed."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

from wsmial_core.features.hardware import get_device

INPUT_SIZE = 224
_BATCH_SIZE = 32
_LEARNING_RATE = 3e-4
_NORMALIZATION = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)
_AUGMENTATION = v2.Compose(
    [
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(15, (0.04, 0.04), (0.9, 1.1), interpolation=v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(0.2, 0.2),
    ]
)


def load_pixels(paths: Sequence[Path], size: int = INPUT_SIZE) -> Tensor:
    """Load whole photos as a uint8 tensor of shape (n_photos, 3, size, size)."""
    images = (Image.open(path).convert("RGB").resize((size, size)) for path in paths)
    return torch.stack([v2.functional.pil_to_tensor(image) for image in images])


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert the result of `load_pixels` to the network's input."""
    inputs: Tensor = _NORMALIZATION(pixels.to(get_device()))
    return inputs.contiguous(memory_format=torch.channels_last)


def create_network() -> Any:
    """Create a ResNet34 with ImageNet weights and two output classes."""
    network: Any = timm.create_model("resnet34.tv_in1k", pretrained=True, num_classes=2)
    return network.to(get_device(), memory_format=torch.channels_last)


def fine_tune_network(
    network: nn.Module, pixels: Tensor, labels: Tensor, *, epoch_count: int, use_bfloat16: bool
) -> None:
    """Train every layer in place with AdamW and a one-cycle schedule.

    Args:
        network: The result of `create_network`. It is left in evaluation mode.
        pixels: The result of `load_pixels`.
        labels: Class indices of shape (n_photos,).
        epoch_count: The number of passes over `pixels`.
        use_bfloat16: Whether the forward pass uses mixed precision.
    """
    batch_count = math.ceil(len(pixels) / _BATCH_SIZE)
    optimizer = torch.optim.AdamW(
        network.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, total_steps=epoch_count * batch_count
    )
    network.train()
    for _ in range(epoch_count):
        for indices in torch.randperm(len(pixels)).tensor_split(batch_count):
            augmented_pixels = torch.stack([_AUGMENTATION(image) for image in pixels[indices]])
            inputs = normalize_pixels(augmented_pixels)
            with torch.autocast(get_device().type, torch.bfloat16, enabled=use_bfloat16):
                logits = network(inputs).float().cpu()
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(logits, labels[indices]))
            optimizer.step()
            scheduler.step()
    network.eval()
