"""One active learning round: trains a model on the labels, and ranks the unlabeled photos.

The backend, `wsmial train` and `wsmial simulate` all run it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wsmial_core.boxes import BoxCorrections
from wsmial_core.calibration import FloatArray, OutOfSampleLogits
from wsmial_core.dataset import MIN_LABELS_PER_CLASS
from wsmial_core.features.store import FeatureStore
from wsmial_core.model import Model, is_same_model
from wsmial_core.networks.finetuned import FineTunedNetwork
from wsmial_core.patients import PatientMap
from wsmial_core.query.strategies import (
    STRATEGIES,
    Candidates,
    Shortlist,
    Strategy,
    rank_without_model,
)
from wsmial_core.settings import Settings
from wsmial_core.training.initial_model import select_serving_model
from wsmial_core.training.loop import ProgressBar, hide_progress
from wsmial_core.training.trainers import ScoredModel, TrainingInput, train_model

# From this many labels, even an untrusted model ranks the photos: with a rare class, a model can
# rank well long before it is better than the majority class.
_MAX_COLD_START_LABELS = 100


@dataclass(frozen=True)
class Evidence:
    """The input of a round. Photos are identified by their keys in the feature store.

    Attributes:
        photos: The photos that show a tongue, labeled or not, in any order.
        labels: The binary labels, where True is marked.
        corrections: The boxes that annotators drew, deleted and accepted.
        grades: The grades of marked photos. Each is one of `grade_names`.
        grade_names: All grades, mildest first.
        patients: The patient of each photo that has one.
        original_keys: The key of the original file, for each photo that was converted at import.
    """

    photos: Sequence[str]
    labels: Mapping[str, bool]
    corrections: Mapping[str, BoxCorrections] = field(default_factory=dict)
    grades: Mapping[str, str] = field(default_factory=dict)
    grade_names: Sequence[str] = ()
    patients: PatientMap = field(default_factory=dict)
    original_keys: Mapping[str, str] = field(default_factory=dict)

    @property
    def unlabeled(self) -> list[str]:
        """The distinct keys without a label, sorted."""
        return sorted(key for key in dict.fromkeys(self.photos) if key not in self.labels)

    @property
    def can_train(self) -> bool:
        """Whether each class has at least `MIN_LABELS_PER_CLASS` labels."""
        marked_count = sum(self.labels.values())
        return min(marked_count, len(self.labels) - marked_count) >= MIN_LABELS_PER_CLASS

    @property
    def marked_grades(self) -> dict[str, str]:
        """The grades of the photos that are labeled as marked, sorted by key."""
        return {key: grade for key, grade in sorted(self.grades.items()) if self.labels.get(key)}


@dataclass(frozen=True)
class Round:
    """The result of a round.

    Attributes:
        model: The model that serves, or None if there are too few labels and no initial model.
        ranking: The keys of unlabeled photos, most informative first.
        out_of_fold: Each labeled photo's probability, from networks that did not train on it.
            While an initial model serves, the photos that it may have trained on are missing.
        probabilities: The probability of each unlabeled photo in the shortlist.
        pseudo_labels: The pseudo-labels that the round trained on.
        sample: The first keys of `probabilities`: a random sample of the unlabeled photos.
        out_of_sample_logits: The logits that the quality estimates are computed from.
    """

    model: Model | None
    ranking: list[str]
    out_of_fold: dict[str, float] = field(default_factory=dict)
    probabilities: dict[str, float] = field(default_factory=dict)
    pseudo_labels: Mapping[str, bool] = field(default_factory=dict)
    sample: Sequence[str] = ()
    out_of_sample_logits: OutOfSampleLogits | None = None


def run_round(
    store: FeatureStore,
    evidence: Evidence,
    settings: Settings,
    count: int = 0,
    *,
    shortlist: Shortlist | None = None,
    fine_tuned: FineTunedNetwork | None = None,
    previous_model: Model | None = None,
    initial_model: Model | None = None,
    strategy: Strategy | None = None,
    seed: int = 0,
    progress_bar: ProgressBar = hide_progress,
) -> Round:
    """Train on the labels, and rank `count` of the unlabeled photos.

    Args:
        store: Holds the features of every photo in `evidence`.
        evidence: The photos and their annotations.
        settings: A preset, or a modified copy of one.
        count: The maximum length of the ranking.
        shortlist: The unlabeled photos to score; by default all.
        fine_tuned: The result of deep training, to blend with the refit.
        previous_model: The previous round's model. If it was trusted, the new one is trusted more
            readily. The paper's trainer also takes its pseudo-labels from it.
        initial_model: A model that was trained elsewhere. It serves until the new one is better.
        strategy: Overrides the query strategy that `settings` names.
        seed: Seeds training and the query. Equal inputs and seeds give equal results.
        progress_bar: Wraps the training steps. An exception from it cancels the round.
    """
    store = store.get_store_for_recipe(settings.recipe)
    labels = dict(sorted(evidence.labels.items()))
    shortlist = shortlist or Shortlist(evidence.unlabeled)
    sample = list(shortlist.sample)
    unlabeled_keys = [*sample, *shortlist.uncertain]
    count, keys = min(count, len(unlabeled_keys)), [*labels, *unlabeled_keys]

    scored: ScoredModel | None = None
    if evidence.can_train:
        training_input = TrainingInput(
            store=store,
            keys=keys,
            sample_size=len(sample),
            pool_keys=list({*evidence.photos, *labels}),
            labels=labels,
            patients=evidence.patients,
            corrections=evidence.corrections,
            grades=evidence.marked_grades,
            grade_names=evidence.grade_names,
            settings=settings,
            fine_tuned=fine_tuned,
            previous_model=previous_model,
            was_trusted=_is_trusted_local_model(previous_model, initial_model),
            seed=seed,
            progress_bar=progress_bar,
        )
        scored = train_model(training_input)
        # Other projects and `train` have the original files, and not this project's conversions.
        trained_on = frozenset(
            evidence.original_keys.get(key, key) for key in scored.model.trained_on or ()
        )
        scored = replace(scored, model=replace(scored.model, trained_on=trained_on))
    if initial_model and keys:
        scored = select_serving_model(
            initial_model,
            scored,
            store=store,
            keys=keys,
            labels=labels,
            patients=evidence.patients,
            original_keys=evidence.original_keys,
            grades=evidence.marked_grades,
            grade_names=evidence.grade_names,
        )
    if scored is None:
        return Round(None, rank_without_model(store, list(labels), unlabeled_keys, count))

    probabilities = scored.model.compute_probabilities(scored.scores)[len(labels) :]
    is_cold_start = not scored.model.trusted and len(labels) < _MAX_COLD_START_LABELS
    is_default_strategy = not strategy and settings.strategy == "wsmial"
    if not count or not labels or (is_cold_start and is_default_strategy):
        ranking = rank_without_model(store, list(labels), unlabeled_keys, count)
    else:
        candidates = _build_candidates(scored, labels, probabilities)
        strategy = strategy or STRATEGIES[settings.strategy]
        indices = strategy(candidates, count, np.random.default_rng([seed, len(labels)]))
        ranking = [unlabeled_keys[index] for index in indices]
    return Round(
        model=scored.model,
        ranking=ranking,
        out_of_fold=scored.out_of_fold,
        probabilities=dict(zip(unlabeled_keys, probabilities.tolist(), strict=True)),
        pseudo_labels=scored.pseudo_labels,
        sample=sample,
        out_of_sample_logits=scored.out_of_sample_logits,
    )


def _is_trusted_local_model(model: Model | None, initial_model: Model | None) -> bool:
    return model is not None and model.trusted and not is_same_model(model, initial_model)


def _build_candidates(
    scored: ScoredModel, labels: Mapping[str, bool], probabilities: FloatArray
) -> Candidates:
    label_count, embeddings = len(labels), scored.scores.embedding.double().numpy()
    marked_probabilities = scored.out_of_sample_logits.compute_probabilities(labels)
    predicted_labels = scored.model.calibration.predict_labels(probabilities)
    return Candidates(
        probabilities=probabilities,
        disagreements=scored.scores.disagreement[label_count:].double().numpy(),
        embeddings=embeddings[label_count:],
        labeled_embeddings=embeddings[:label_count],
        labels=np.array(list(labels.values()), bool),
        error_probabilities=np.where(
            predicted_labels, 1 - marked_probabilities, marked_probabilities
        ),
    )
