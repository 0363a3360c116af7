"""Decides when to retrain a project's model, does so, and saves the result."""

from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock

from ls_backend.annotations.types import Task
from ls_backend.project.serving import RoundEstimates, ServingRecord, read_serving_record
from ls_backend.project.snapshot import Snapshot
from ls_backend.project.state import ProjectDirectory
from ls_backend.settings import BackendSettings
from wsmial_core.errors import DamagedFileError
from wsmial_core.features.store import FeatureStore
from wsmial_core.messages import join_sentences, msg
from wsmial_core.model import Model, Prediction, is_same_model
from wsmial_core.model_files import MANIFEST_NAME, load_model, remove_model, save_model
from wsmial_core.query.strategies import select_shortlist
from wsmial_core.round import Evidence, Round, run_round
from wsmial_core.settings import PRESETS
from wsmial_core.storage import compute_content_key, write_document
from wsmial_core.training.loop import ProgressBar, hide_progress


def configure_threads(settings: BackendSettings) -> None:
    """Set PyTorch's thread count. It affects rounding, so the worker and the export both do."""
    if settings.preset == "default" and torch.get_num_threads() <= 2:
        torch.set_num_threads(1)  # A refit gains little from a second core; Label Studio needs it.


class Learner:
    """Holds one project's model, and trains it on the labels of the snapshots that it is given.

    Attributes:
        round: The last round, or at first one that holds only the model that last served.
        trained_evidence: The input of that round, or None if a round is due in any case.
        fine_tuned: The network that an earlier release fine-tuned for this project. It is retained
            while the initial model serves, and dropped when its training labels change.
    """

    def __init__(
        self, directory: ProjectDirectory, store: FeatureStore, settings: BackendSettings
    ) -> None:
        self._directory, self._backend_settings = directory, settings
        self.store, self.settings = store, PRESETS[settings.preset]
        self._load_error: str | None = None
        self._initial_model_mtime = self._read_initial_model_mtime()
        self._initial_model = self._load_model(directory.initial_model)
        # An export loads these files while the worker may be replacing them.
        self._lock = FileLock(directory.model_lock_file, mode=0o600)
        with self._lock:
            local_model = serving_model = self._load_model(directory.model)
            self._record = read_serving_record(directory)
        if self._record:
            serving_model = self._record.select_model(local_model, self._initial_model)
        elif is_same_model(local_model, self._initial_model):
            local_model = None  # Earlier releases saved a copy of the initial model as their own.
        self.round = self._saved_round = Round(serving_model, [])
        # The paper's trainer creates a new network in each round, so there is none to retain.
        has_fast_rounds = self.settings.has_fast_rounds
        self.fine_tuned = local_model.fine_tuned if local_model and has_fast_rounds else None
        self.trained_evidence: Evidence | None = None

    @property
    def trusted_model(self) -> Model | None:
        """The model, if it is better than predicting the majority class."""
        return self.round.model if self.round.model and self.round.model.trusted else None

    def pop_load_error(self) -> str | None:
        """Return why a saved model could not be loaded, once."""
        error, self._load_error = self._load_error, None
        return error

    def should_retrain(self, snapshot: Snapshot, *, force_retrain: bool = False) -> bool:
        """Load the initial model if it has changed, and return whether a round is due."""
        if (mtime := self._read_initial_model_mtime()) != self._initial_model_mtime:
            was_serving = is_same_model(self.round.model, self._initial_model)
            self._initial_model = self._load_model(self._directory.initial_model)
            self._initial_model_mtime, force_retrain = mtime, True
            if was_serving and not is_same_model(self.round.model, self._initial_model):
                # The next round would take the replaced model for the project's own.
                self.round = self._saved_round = Round(None, [])
        if force_retrain:
            self.trained_evidence = None
        # A trusted model is not replaced by one that lacks labels whose photos are being read.
        is_incomplete = self.trusted_model is not None and snapshot.has_unread_annotated_photos
        return not is_incomplete and snapshot.evidence != self.trained_evidence

    def train(
        self, snapshot: Snapshot, count: int, progress_bar: ProgressBar = hide_progress
    ) -> None:
        """Run a round on the snapshot's labels, and rank `count` unlabeled photos.

        Args:
            progress_bar: Wraps the training steps. If it raises, `round` is unchanged.
        """
        evidence = snapshot.evidence
        if self.fine_tuned:
            pending_count = sum(
                bool(task.annotations) and not snapshot.photos[task.id].key
                for task in snapshot.tasks.values()
            )
            if not self.fine_tuned.is_consistent_with(evidence.labels, pending_count):
                self.store.remove_sidecar_files(self.fine_tuned.cache_suffix)
                self.fine_tuned = None
        shortlist = select_shortlist(evidence.unlabeled, evidence.labels, self.round.probabilities)
        self.round = run_round(
            self.store,
            evidence,
            self.settings,
            count,
            shortlist=shortlist,
            fine_tuned=self.fine_tuned,
            previous_model=self.round.model,
            initial_model=self._initial_model,
            progress_bar=progress_bar,
        )
        self.trained_evidence = evidence

    def reproduce_round(self, snapshot: Snapshot) -> None:
        """Set `round` to what the worker serves for `snapshot`, without saving anything.

        The saved round is restored if its inputs are unchanged. Otherwise a fast round is run,
        which is deterministic, so it gives the worker's model even if the worker is behind or
        stopped. A slow round is always restored, since repeating it would give another model.
        """
        model, record = self.round.model, self._record
        if not model or (self.settings.has_fast_rounds and not self._has_saved_round(snapshot)):
            self.train(snapshot, 0)
        elif record and record.estimates:
            self.round = record.estimates.restore_round(model, snapshot.evidence)

    def save(self) -> None:
        """Save what the last round serves, and evict the features of recipes that no model uses."""
        if self._saved_round is self.round:
            return
        model, record = self.round.model, self._build_record()
        with self._lock:
            if model and record.is_local:
                save_model(model, self._directory.model)
            elif not self.fine_tuned:  # Otherwise the saved model holds the retained network.
                remove_model(self._directory.model)
            if record != self._record:
                write_document(self._directory.serving_file, record)
        if model:
            models_in_use = filter(None, (model, self._initial_model))
            self.store.retain_recipes(used.settings.recipe for used in models_in_use)
        self._saved_round, self._record = self.round, record

    def predict(self, snapshot: Snapshot, tasks: Sequence[Task]) -> list[Prediction]:
        """Predict each task's photo. Without a tongue or a trusted model the result is empty."""
        keys = [snapshot.photos[task.id].tongue_key or "" for task in tasks]
        predictions = {}
        if model := self.trusted_model:
            tongue_keys = list(filter(None, keys))
            predictions = dict(
                zip(tongue_keys, model.predict(self.store, tongue_keys), strict=True)
            )
        return [predictions.get(key, Prediction()) for key in keys]

    def _has_saved_round(self, snapshot: Snapshot) -> bool:
        """Return whether the saved round has the inputs that a round on `snapshot` would have."""
        model, record = self.round.model, self._record
        if not (model and record and record.estimates):
            return False
        has_same_configuration = record.configuration_hash == self._compute_configuration_hash()
        return has_same_configuration and record.estimates.is_valid_for(model, snapshot.evidence)

    def _compute_configuration_hash(self) -> str:
        initial_model = self._initial_model
        initial_state = initial_model and (initial_model.fingerprint, initial_model.grading)
        return compute_content_key(f"{self.settings.model_dump_json()} {initial_state}".encode())

    def _build_record(self) -> ServingRecord:
        settings, model = self._backend_settings, self.round.model
        record = ServingRecord(preset=settings.preset, audit=settings.audit)
        if model and is_same_model(model, self._initial_model):
            record.initial_fingerprint, record.initial_grading = model.fingerprint, model.grading
        else:
            record.is_local = model is not None
        if self.trained_evidence:
            record.configuration_hash = self._compute_configuration_hash()
            record.estimates = RoundEstimates.from_round(self.round, self.trained_evidence)
        return record

    def _read_initial_model_mtime(self) -> int | None:
        manifest = self._directory.initial_model / MANIFEST_NAME
        return manifest.stat().st_mtime_ns if manifest.exists() else None

    def _load_model(self, model_directory: Path) -> Model | None:
        if not (model_directory / MANIFEST_NAME).exists():
            return None
        try:
            model = load_model(model_directory, self._backend_settings.weights)
        except DamagedFileError as error:
            consequence = msg("The backend trains a new model from the labels.")
            self._load_error = join_sentences(str(error), consequence)
            return None
        return model if model.settings.backbone == self.settings.backbone else None
