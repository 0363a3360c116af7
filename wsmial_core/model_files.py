"""The saved model format: a directory with `model.json` and safetensors files, and no pickle."""

from pathlib import Path

from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from wsmial_core.calibration import Calibration, Grading
from wsmial_core.errors import DamagedFileError, NewerFormatError, WsmialError
from wsmial_core.localization.box_head import BoxHead
from wsmial_core.messages import msg
from wsmial_core.model import Model
from wsmial_core.networks.finetuned import FineTunedNetwork
from wsmial_core.networks.refit import Refit
from wsmial_core.settings import Settings
from wsmial_core.storage import (
    VersionedDocument,
    compute_content_key,
    read_document,
    remove_file,
    write_private_file,
)

MANIFEST_NAME = "model.json"
_WEIGHT_FILE_PREFIXES = ("refit", "boxes", "tuned")


class FineTunedRecord(BaseModel):
    """The stored description of a `FineTunedNetwork`.

    Attributes:
        name: The network's identifier.
        seen: Its training labels, by key.
        file: The name of its weight file.
    """

    name: str
    seen: dict[str, bool]
    file: str


class Manifest(VersionedDocument):
    """The content of `model.json`. `refit` and `boxes` are the names of weight files."""

    format: int = 4
    settings: Settings
    calibration: Calibration
    trusted: bool
    refit: str
    boxes: str | None = None
    tuned: FineTunedRecord | None = None
    grading: Grading | None = None
    trained_on: list[str] | None = None


def serialize_model(model: Model) -> dict[str, bytes]:
    """Return the files of `model` by name. The manifest is last, as it refers to the others."""
    files = {}

    def add_weights(prefix: str, state_dict: dict[str, Tensor]) -> str:
        name, data = _serialize_weights(prefix, state_dict)
        files[name] = data
        return name

    box_head, fine_tuned, tuned_record = model.box_head, model.fine_tuned, None
    if fine_tuned:
        file_name = add_weights("tuned", fine_tuned.get_state_dict())
        tuned_record = FineTunedRecord(
            name=fine_tuned.name, seen=fine_tuned.training_labels, file=file_name
        )
    manifest = Manifest(
        settings=model.settings,
        calibration=model.calibration,
        trusted=model.trusted,
        refit=add_weights("refit", model.refit.state_dict()),
        boxes=add_weights("boxes", box_head.state_dict()) if box_head else None,
        tuned=tuned_record,
        grading=model.grading,
        trained_on=None if model.trained_on is None else sorted(model.trained_on),
    )
    return files | {MANIFEST_NAME: manifest.model_dump_json().encode()}


def save_model(model: Model, directory: Path) -> None:
    """Save `model` in `directory`, replacing any model there.

    The save is atomic: weight files are content-addressed, and the manifest is written last.
    """
    files = serialize_model(model)
    for name, data in files.items():
        if name == MANIFEST_NAME:
            write_private_file(directory / name, data)
        else:
            _write_weights(directory / name, data)
    remove_stale_weights(directory, *files)


def remove_model(directory: Path) -> None:
    """Remove the files of the model in `directory`, if there is one."""
    remove_file(directory / MANIFEST_NAME)
    remove_stale_weights(directory)


def list_model_files(directory: Path) -> list[str]:
    """List the file names of the model in `directory`. Without a valid manifest there are none."""
    if not (directory / MANIFEST_NAME).is_file():
        return []
    try:
        manifest = read_document(directory / MANIFEST_NAME, Manifest)
    except DamagedFileError, NewerFormatError:
        return []
    weight_names = manifest.refit, manifest.boxes, manifest.tuned.file if manifest.tuned else None
    return [*filter(None, weight_names), MANIFEST_NAME]


def load_model(directory: Path, weights: Path | None = None) -> Model:
    """Load a model that was saved in the current format or an earlier one.

    Args:
        directory: The directory that `save_model` wrote.
        weights: A directory of pretrained weights to use in place of the model hub.

    Raises:
        WsmialError: `directory` has no manifest, a file is damaged, or the format is too new.
    """
    if not (directory / MANIFEST_NAME).is_file():
        raise WsmialError(
            msg(
                "{directory} is not a saved model: it has no {manifest}. Give the folder that "
                "`wsmial train` or `wsmial export` wrote.",
                directory=directory,
                manifest=MANIFEST_NAME,
            )
        )
    manifest = read_document(directory / MANIFEST_NAME, Manifest)
    settings, box_head, fine_tuned = manifest.settings, None, None
    refit = Refit.from_state_dict(settings, _read_weights(directory / manifest.refit))
    if manifest.boxes:
        box_head = BoxHead(settings.components)
        box_head.load_state_dict(_read_weights(directory / manifest.boxes))
    if manifest.tuned:
        record = manifest.tuned
        state_dict = _read_weights(directory / record.file)
        fine_tuned = FineTunedNetwork.from_state_dict(
            record.name, settings.deep, record.seen, state_dict
        )
    return Model(
        settings=settings,
        refit=refit,
        calibration=manifest.calibration,
        trusted=manifest.trusted,
        fine_tuned=fine_tuned,
        box_head=box_head,
        weights=weights,
        grading=manifest.grading,
        trained_on=None if manifest.trained_on is None else frozenset(manifest.trained_on),
    )


def remove_stale_weights(directory: Path, *current_file_names: str) -> None:
    """Remove the weight files in `directory` that are not among `current_file_names`."""
    for prefix in _WEIGHT_FILE_PREFIXES:
        for path in directory.glob(f"{prefix}-{'[0-9a-f]' * 32}.safetensors"):
            if path.name not in current_file_names:
                remove_file(path)


def _serialize_weights(prefix: str, state_dict: dict[str, Tensor]) -> tuple[str, bytes]:
    """Return a weight file's content-addressed name, and its content."""
    data = save({name: tensor.contiguous() for name, tensor in state_dict.items()})
    return f"{prefix}-{compute_content_key(data)}.safetensors", data


def _write_weights(path: Path, data: bytes) -> None:
    if not path.is_file() or path.read_bytes() != data:
        write_private_file(path, data)


def _read_weights(path: Path) -> dict[str, Tensor]:
    data = path.read_bytes() if path.is_file() else b""
    if not path.stem.endswith(compute_content_key(data)):
        raise DamagedFileError(
            msg(
                "{path} is missing or damaged. Copy the whole model folder again, or train anew.",
                path=path,
            )
        )
    return load(data)
