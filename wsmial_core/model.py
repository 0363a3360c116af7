"""Inference: predicts labels, probabilities, boxes and grades for photos in a feature store."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from wsmial_core.boxes import Box
from wsmial_core.calibration import Calibration, FloatArray, Grading
from wsmial_core.features.store import FeatureStore
from wsmial_core.labels.vocabulary import get_label_name
from wsmial_core.localization.box_head import BoxHead
from wsmial_core.localization.outline import load_outlines
from wsmial_core.localization.search import locate_marks
from wsmial_core.networks.finetuned import FineTunedNetwork
from wsmial_core.networks.mil import Scores
from wsmial_core.networks.refit import Refit
from wsmial_core.settings import Settings
from wsmial_core.storage import compute_content_key

# A fine-tuned network is overconfident, so with an equal weight it would dominate the refit.
FINE_TUNED_WEIGHT = 1 / 3


@dataclass(frozen=True)
class Prediction:
    """The model's output for one photo.

    Attributes:
        marked: The predicted class, or None if the photo shows no tongue.
        probability: The probability of the marked class, or None if the photo shows no tongue.
        boxes: The marks of a marked photo, best first.
        grade: The grade of a marked photo, if the model has learned grades.
    """

    marked: bool | None = None
    probability: float | None = None
    boxes: tuple[Box, ...] = ()
    grade: str | None = None

    @property
    def label(self) -> str | None:
        """The name of the predicted class: "marked", "unmarked" or None."""
        return None if self.marked is None else get_label_name(self.marked)


@dataclass(frozen=True)
class Model:
    """A trained and calibrated model.

    Attributes:
        settings: The settings that it was trained with.
        refit: The ensemble on cached features.
        calibration: Maps its logits to probabilities and labels.
        trusted: Whether it is better than predicting the majority class. Prefills require this.
        fine_tuned: The result of deep training or of the paper's trainer.
        box_head: The head that was trained on box corrections.
        weights: The directory of pretrained weights that it was loaded with; None for the hub.
        grading: The cut points between grades.
        trained_on: The keys of its labeled training photos. Format 1 did not record them.
    """

    settings: Settings
    refit: Refit
    calibration: Calibration
    trusted: bool
    fine_tuned: FineTunedNetwork | None = None
    box_head: BoxHead | None = None
    weights: Path | None = None
    grading: Grading | None = None
    trained_on: frozenset[str] | None = None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the calibration, which survives saving and a new `grading`."""
        state_dict = self.refit.state_dict()
        if self.box_head:
            state_dict |= self.box_head.state_dict(prefix="box_head.")
        weights = save({name: tensor.contiguous() for name, tensor in state_dict.items()})
        network_name = self.fine_tuned.name if self.fine_tuned else ""
        description = f"{self.calibration.model_dump_json()} {self.trusted} {network_name}"
        return compute_content_key(weights + description.encode())

    def compute_scores(self, store: FeatureStore, keys: Sequence[str]) -> Scores:
        """Compute the uncalibrated scores of one or more photos, in the order of `keys`."""
        store = store.get_store_for_recipe(self.settings.recipe, keys)
        if self.fine_tuned and self.settings.trainer == "paper":
            return self.fine_tuned.compute_scores(store, keys)
        scores = self.refit.compute_scores(store, keys)
        if self.fine_tuned:
            return blend_scores(scores, self.fine_tuned.compute_scores(store, keys))
        return scores

    def compute_probabilities(self, scores: Scores) -> FloatArray:
        """Convert scores to probabilities of the marked class, of shape (n_photos,)."""
        return self.calibration.compute_probabilities(scores.logit.double().numpy())

    def predict_probabilities(self, store: FeatureStore, keys: Sequence[str]) -> FloatArray:
        """Predict the probability of the marked class for one or more photos with a tongue."""
        return self.compute_probabilities(self.compute_scores(store, keys))

    def predict(
        self, store: FeatureStore, keys: Sequence[str], known_marked: Collection[str] = ()
    ) -> list[Prediction]:
        """Predict each photo, in the order of `keys`.

        Args:
            store: Holds the photos' features, under any recipe of the model's backbone.
            keys: The photos. One without a tongue gets an empty `Prediction`.
            known_marked: Photos that get boxes and a grade regardless of their probability.
        """
        tongue_keys = [key for key in keys if store.load(key).has_tongue]
        predictions = {}
        if tongue_keys:
            scores = self.compute_scores(store, tongue_keys)
            grades = self._predict_grades(store, tongue_keys, scores)
            probabilities = self.compute_probabilities(scores).tolist()
            rows = zip(tongue_keys, probabilities, scores.evidence, strict=True)
            marked_cell_logits = {
                key: cell_logits
                for key, probability, cell_logits in rows
                if key in known_marked or self.calibration.predict_labels(probability)
            }
            boxes = self._predict_boxes(store, marked_cell_logits)
            predictions = {
                key: Prediction(True, probability, boxes[key], grades.get(key))
                if key in boxes
                else Prediction(False, probability)
                for key, probability in zip(tongue_keys, probabilities, strict=True)
            }
        return [predictions.get(key, Prediction()) for key in keys]

    def _predict_grades(
        self, store: FeatureStore, keys: Sequence[str], scores: Scores
    ) -> dict[str, str]:
        if not self.grading:
            return {}
        # The cut points are on the refit's logit, which alone is out-of-fold for every label.
        refit_scores = self.refit.compute_scores(store, keys) if self.fine_tuned else scores
        grades = map(self.grading.predict_grade, refit_scores.logit.tolist())
        return dict(zip(keys, grades, strict=True))

    def _predict_boxes(
        self, store: FeatureStore, cell_logits: Mapping[str, Tensor]
    ) -> dict[str, tuple[Box, ...]]:
        """Locate the marks of each photo whose key is in `cell_logits`."""
        recipe = self.settings.recipe
        store, boxes = store.get_store_for_recipe(recipe), {}
        # The paper's backbone covers the whole photo, so its cells do not indicate the outline.
        outlines = load_outlines(store, list(cell_logits)) if recipe.cells < recipe.grid**2 else {}
        for key, logits in cell_logits.items():
            photo, head_output = store.load(key), None
            if self.box_head:
                cell_features = self.refit.projection(store, [key])[0]
                head_output = self.box_head(cell_features, photo.cell_indices, recipe.grid)
            boxes[key] = locate_marks(photo, outlines.get(key), recipe.grid, logits, head_output)
        return boxes


def is_same_model(first: Model | None, second: Model | None) -> bool:
    """Return whether both models exist, and differ at most in their grading."""
    return first is not None and second is not None and first.fingerprint == second.fingerprint


def blend_scores(refit_scores: Scores, fine_tuned_scores: Scores) -> Scores:
    """Blend the photo logits. The cell logits stay the refit's, whose grid is finer."""
    member_logits = blend_logits(refit_scores.member_logits, fine_tuned_scores.logit[:, None])
    return replace(refit_scores, member_logits=member_logits)


def blend_logits(refit_logits: Tensor, fine_tuned_logits: Tensor) -> Tensor:
    """Return the weighted mean, with `FINE_TUNED_WEIGHT` on `fine_tuned_logits`."""
    return refit_logits.lerp(fine_tuned_logits, FINE_TUNED_WEIGHT)
