"""The record of which model a project's worker serves, for a restart and for the export."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from wsmial_core.calibration import CalibrationPrior, Grading, OutOfSampleLogits
from wsmial_core.errors import DamagedFileError
from wsmial_core.model import Model
from wsmial_core.round import Evidence, Round
from wsmial_core.settings import PresetName
from wsmial_core.storage import VersionedDocument, compute_content_key, read_document


class RoundEstimates(BaseModel):
    """The fields of a `Round` that its model cannot reproduce.

    Attributes:
        model_fingerprint: Identifies the round's model.
        evidence_hash: Identifies the round's input.
    """

    model_fingerprint: str
    evidence_hash: str
    out_of_fold: dict[str, float]
    probabilities: dict[str, float]
    sample: list[str]
    labeled_logits: dict[str, float]
    unlabeled_logits: list[float]
    prior: CalibrationPrior

    @classmethod
    def from_round(cls, result: Round, evidence: Evidence) -> Self | None:
        """Extract the estimates of a round on `evidence`, or return None if it has no model."""
        logits = result.out_of_sample_logits
        if not (result.model and logits):
            return None
        return cls(
            model_fingerprint=result.model.fingerprint,
            evidence_hash=_compute_evidence_hash(evidence),
            out_of_fold=result.out_of_fold,
            probabilities=result.probabilities,
            sample=list(result.sample),
            labeled_logits=dict(logits.labeled),
            unlabeled_logits=logits.unlabeled.tolist(),
            prior=logits.prior,
        )

    def is_valid_for(self, model: Model, evidence: Evidence) -> bool:
        """Return whether the round was trained on `evidence`, and gave `model`."""
        has_same_model = model.fingerprint == self.model_fingerprint
        return has_same_model and _compute_evidence_hash(evidence) == self.evidence_hash

    def restore_round(self, model: Model, evidence: Evidence) -> Round:
        """Return a round of `model`, with those estimates that are valid for `evidence`."""
        if model.fingerprint != self.model_fingerprint:
            return Round(model, [])
        if not self.is_valid_for(model, evidence):
            return Round(model, [], self.out_of_fold)
        logits = OutOfSampleLogits(self.labeled_logits, np.array(self.unlabeled_logits), self.prior)
        return Round(
            model,
            ranking=[],
            out_of_fold=self.out_of_fold,
            probabilities=self.probabilities,
            sample=self.sample,
            out_of_sample_logits=logits,
        )


class ServingRecord(VersionedDocument):
    """The contents of serving.json. Only the project's worker writes it.

    Attributes:
        preset: The worker's `BackendSettings.preset`.
        audit: The worker's `BackendSettings.audit`.
        is_local: Whether the project's own model serves.
        initial_fingerprint: The fingerprint of the initial model, if that serves.
        initial_grading: The initial model's grading, as adapted to the project.
        estimates: Those of the last round.
        configuration_hash: Identifies that round's settings and initial model.
    """

    preset: PresetName
    audit: bool
    is_local: bool = False
    initial_fingerprint: str | None = None
    initial_grading: Grading | None = None
    estimates: RoundEstimates | None = None
    configuration_hash: str | None = None

    def select_model(self, local_model: Model | None, initial_model: Model | None) -> Model | None:
        """Return the model that serves, or None if none does or it has since been replaced."""
        if initial_model and initial_model.fingerprint == self.initial_fingerprint:
            return replace(initial_model, grading=self.initial_grading)
        return local_model if self.is_local else None


def read_serving_record(directory: ProjectDirectory) -> ServingRecord | None:
    """Read serving.json. Return None if it is missing or damaged; the next round writes it."""
    with suppress(FileNotFoundError, DamagedFileError):
        return read_document(directory.serving_file, ServingRecord)
    return None


def apply_worker_settings(
    settings: BackendSettings, directory: ProjectDirectory
) -> BackendSettings:
    """Return `settings` with the worker's preset and audit flag, which another shell may lack."""
    record = read_serving_record(directory)
    if record is None:
        return settings
    return settings.model_copy(update={"preset": record.preset, "audit": record.audit})


def _compute_evidence_hash(evidence: Evidence) -> str:
    return compute_content_key(json.dumps(evidence, default=vars, sort_keys=True).encode())
