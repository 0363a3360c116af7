"""Converts a frozen backbone from PyTorch to int8 in OpenVINO, and runs it on the CPU.

When run as a script, this module performs one conversion. Its argument is a JSON `ConversionSpec`.
"""

import hashlib
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
lazy import nncf

from wsmial_core.errors import WsmialError
from wsmial_core.features.backbones import build_backbone, find_weights
from wsmial_core.features.hardware import READER_THREAD_COUNT, get_fast_dtype
from wsmial_core.features.transforms import RIM_GRID_SIZE, build_views
from wsmial_core.messages import msg
from wsmial_core.photos.synthetic import generate_tongue
from wsmial_core.settings import Recipe
from wsmial_core.storage import read_cache_file, write_cache_file

# OpenVINO sends telemetry to Intel on import, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

# Synthetic tongues calibrate the int8 ranges, so that the ranges are the same on every computer.
_CALIBRATION_SEEDS = range(2_000_000, 2_000_008)
_SMOOTH_QUANT_ALPHA = 0.6


class ConversionSpec(BaseModel):
    """The inputs and the output paths of one conversion."""

    recipe: Recipe
    weights: Path | None
    """The directory of pretrained weights, or None for the model hub."""
    files: tuple[Path, Path]
    """The cache files of the OpenVINO model: its graph (.xml) and its weights (.bin)."""

    @property
    def example_inputs(self) -> tuple[Tensor, Tensor]:
        """Zero-filled pixels and cell indices, with the static input shapes of the model."""
        view_count, size = self.recipe.views, self.recipe.size
        pixels = torch.zeros(view_count, 3, size, size)
        return pixels, torch.zeros(view_count, self.recipe.tokens).long()


class CompiledEncoder:
    """A thread-safe `Encoder` that runs the views of one photo at a time, on one core per call."""

    def __init__(self, spec: ConversionSpec, file_contents: list[bytes | None]) -> None:
        """Compile the model from `file_contents`, the data of `spec.files`."""
        self._view_count = spec.recipe.views
        config = {
            "INFERENCE_PRECISION_HINT": "bf16" if get_fast_dtype() == torch.bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": READER_THREAD_COUNT,
            "NUM_STREAMS": READER_THREAD_COUNT,
            "ENABLE_CPU_PINNING": False,
        }
        core = openvino.Core()
        model = core.compile_model(core.read_model(*file_contents), "CPU", config)
        self._idle_requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(READER_THREAD_COUNT):
            self._idle_requests.put(model.create_infer_request())
        # OpenVINO's Python bindings deadlock if two threads make the first call concurrently.
        self(*spec.example_inputs)

    def __call__(self, pixels: Tensor, cell_indices: Tensor) -> Tensor:
        photo_inputs = zip(
            pixels.split(self._view_count), cell_indices.split(self._view_count), strict=True
        )
        request = self._idle_requests.get()
        try:
            outputs = [
                request.infer([tensor.numpy() for tensor in inputs])[0] for inputs in photo_inputs
            ]
        finally:
            self._idle_requests.put(request)
        return torch.cat([torch.from_numpy(output) for output in outputs])


def compile_backbone(
    recipe: Recipe, weights: Path | None, cache_directory: Path
) -> CompiledEncoder:
    """Compile the int8 encoder of a recipe, after converting its model if that is not yet cached.

    Args:
        recipe: The feature recipe.
        weights: A directory of pretrained weights, or None for the model hub.
        cache_directory: Stores the converted models.

    Raises:
        WsmialError: The weights are missing or damaged, or a conversion fails.
    """
    with Path(find_weights(recipe.backbone, weights)).open("rb") as file:
        weights_hash = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    version = openvino.get_version().split("-")[0]
    stem = cache_directory.resolve() / f"{recipe.cache_name}-int8-{weights_hash}-{version}"
    spec = ConversionSpec(
        recipe=recipe,
        weights=weights and weights.resolve(),
        files=(Path(f"{stem}.xml"), Path(f"{stem}.bin")),
    )
    return CompiledEncoder(spec, _read_or_convert(spec))


def _read_or_convert(spec: ConversionSpec) -> list[bytes | None]:
    """Return the data of `spec.files`, after converting the model if one is missing or damaged."""
    file_contents = [read_cache_file(path) for path in spec.files]
    if None not in file_contents:
        return file_contents
    # A conversion allocates about 1 GB that the process never releases, so a subprocess runs it.
    process = subprocess.run(
        [sys.executable, "-m", "wsmial_core.features.compiled", spec.model_dump_json()],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if process.returncode:
        build_backbone(spec.recipe, spec.weights)  # Raises a specific error for damaged weights.
        raise WsmialError(
            msg(
                "The network could not be prepared in {directory}. Check that this folder can be "
                "written, and that disk and memory have room. The cause: {cause}",
                directory=spec.files[0].parent,
                cause=process.stderr.decode(errors="replace").strip().rpartition("\n")[2],
            )
        )
    return [read_cache_file(path) for path in spec.files]


def _convert_backbone(spec: ConversionSpec) -> None:
    backbone, inputs = build_backbone(spec.recipe, spec.weights), spec.example_inputs
    input_shapes = [list(tensor.shape) for tensor in inputs]
    model = openvino.convert_model(torch.export.export(backbone, inputs), input=input_shapes)
    model = _quantize_model(model, spec.recipe)
    with TemporaryDirectory() as directory:
        graph_path = Path(directory, "model.xml")
        openvino.save_model(model, graph_path, compress_to_fp16=False)
        for path in spec.files:
            write_cache_file(path, graph_path.with_suffix(path.suffix).read_bytes())


def _quantize_model(model: Any, recipe: Recipe) -> Any:
    def build_calibration_inputs(seed: int) -> list[Any]:
        # Use every third cell as the rim, so that the selected tokens span the whole image.
        rim_cell_indices = torch.arange(RIM_GRID_SIZE**2)[seed % 3 :: 3]
        inputs = build_views(recipe, generate_tongue(seed).image, rim_cell_indices)
        return [tensor.numpy() for tensor in inputs]

    parameters = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.DISABLE,  # Only processors without VNNI overflow.
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTH_QUANT_ALPHA),
    )
    return nncf.quantize(
        model,
        nncf.Dataset(list(map(build_calibration_inputs, _CALIBRATION_SEEDS))),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(_CALIBRATION_SEEDS),
        advanced_parameters=parameters,
    )


if __name__ == "__main__":
    _convert_backbone(ConversionSpec.model_validate_json(sys.argv[1]))
