"""An object detector of the size of YOLOv8n with random weights, as a baseline for speed only."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from benchmarks.data import Metrics
from benchmarks.speed.profiling import measure_seconds

INPUT_SIZE = 640
BATCH_SIZE = 8
PHOTOS_PER_EPOCH = 300


def create_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    """Create a convolution followed by batch normalization and SiLU."""
    layer: nn.Module = Conv2dNormActivation(
        in_channels, out_channels, kernel_size, stride, activation_layer=nn.SiLU
    )
    return layer


class C2fBlock(nn.Module):
    """YOLOv8's cross-stage partial block, with `depth` residual bottlenecks."""

    def __init__(self, in_channels: int, out_channels: int, depth: int = 1) -> None:
        super().__init__()
        channels = out_channels // 2
        self.input_projection = create_convolution(in_channels, out_channels, 1)
        self.output_projection = create_convolution((2 + depth) * channels, out_channels, 1)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(*(create_convolution(channels, channels) for _ in range(2)))
            for _ in range(depth)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Transform features of shape (batch, in_channels, height, width)."""
        branches = list(self.input_projection(features).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            branches.append(branches[-1] + bottleneck(branches[-1]))
        output: Tensor = self.output_projection(torch.cat(branches, 1))
        return output


class Detector(nn.Module):
    """A backbone, spatial pyramid pooling, a path aggregation neck, and heads at three scales."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = create_convolution(3, 16, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                create_convolution(channels // 2, channels, stride=2),
                C2fBlock(channels, channels, depth),
            )
            for channels, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.pyramid_input = create_convolution(256, 128, 1)
        self.pyramid_output = create_convolution(512, 256, 1)
        self.upsample = nn.Upsample(scale_factor=2)
        self.fusion_blocks = nn.ModuleList(
            C2fBlock(*channels) for channels in ((384, 128), (192, 64), (192, 128), (384, 256))
        )
        self.downsamplers = nn.ModuleList(
            create_convolution(channels, channels, stride=2) for channels in (64, 128)
        )
        self.heads = nn.ModuleList(
            nn.Sequential(
                create_convolution(in_channels, 64),
                create_convolution(64, 64),
                nn.Conv2d(64, out_channels, 1),
            )
            for in_channels in (64, 128, 256)
            for out_channels in (64, 1)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the flattened head outputs for pixels of shape (batch, 3, height, width)."""
        feature_maps = [self.stem(pixels)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        pooled_maps = [self.pyramid_input(feature_maps[-1])]
        for _ in range(3):
            pooled_maps.append(nn.functional.max_pool2d(pooled_maps[-1], 5, 1, 2))
        # As in the feature pyramid literature, level pN has a stride of 2 ** N.
        p5 = self.pyramid_output(torch.cat(pooled_maps, 1))
        p4 = self.fusion_blocks[0](torch.cat([self.upsample(p5), feature_maps[3]], 1))
        p3 = self.fusion_blocks[1](torch.cat([self.upsample(p4), feature_maps[2]], 1))
        p4 = self.fusion_blocks[2](torch.cat([self.downsamplers[0](p3), p4], 1))
        p5 = self.fusion_blocks[3](torch.cat([self.downsamplers[1](p4), p5], 1))
        head_inputs = zip(self.heads, (p3, p3, p4, p4, p5, p5), strict=True)
        return torch.cat([head(level).flatten(1) for head, level in head_inputs], 1)


def measure_detector(_directory: Path) -> Metrics:
    """Measure one prediction and one epoch, without data loading or box matching.

    The epoch is extrapolated from the fastest of three batches.
    """
    detector, pixels = Detector(), torch.rand(BATCH_SIZE, 3, INPUT_SIZE, INPUT_SIZE)
    optimizer = torch.optim.AdamW(detector.parameters())

    def run_training_step() -> None:
        optimizer.zero_grad()
        detector(pixels).square().mean().backward()
        optimizer.step()

    step_seconds = min(measure_seconds(run_training_step) for _ in range(3))
    detector.eval()
    with torch.inference_mode():
        prediction_seconds = min(measure_seconds(lambda: detector(pixels[:1])) for _ in range(5))
    parameter_count = sum(parameter.numel() for parameter in detector.parameters())
    return {
        "detector, million parameters": parameter_count / 1e6,
        "detector, one prediction, ms": 1000 * prediction_seconds,
        "detector, one epoch on 300, s": step_seconds * PHOTOS_PER_EPOCH / BATCH_SIZE,
    }
