"""Feature recipes, training settings and the presets. Saved models store all of these fields."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

BackboneName = Literal["dinov2", "resnet34"]
PresetName = Literal["default", "paper"]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)

    def copy_with(self, **changes: object) -> Self:
        """Return a validated copy in which `changes` replace the fields of the same names."""
        return self.model_validate({**dict(self), **changes})


class Recipe(_FrozenModel):
    """The parameters of feature extraction. The order of the fields forms the cache name."""

    backbone: BackboneName
    size: int
    """The side length of the backbone's input image, in pixels."""
    grid: int
    """The number of cells along each side of the input image."""
    tokens: int
    """The number of cells that pass through the backbone, nearest to the tongue's rim first."""
    cells: int
    """The number of those cells whose features are cached."""
    depth: int
    """The number of blocks or stages to run. Middle blocks encode shape and texture, whereas later
    blocks encode the object class."""
    views: int
    """1 for the color view only; 2 adds a mirrored grayscale view."""
    stagger: int = 0
    """The second view's offset in pixels, so that its patch borders cross the marks elsewhere."""
    int8: bool = False
    """Whether to quantize the backbone on processors with fast int8 instructions."""
    detector: Literal[1, 2] = 1
    """The detector's version, which determines the crop. Models before format 4 have version 1."""

    @property
    def cache_name(self) -> str:
        """The name of the recipe's caches, which is the backbone's name for a legacy recipe."""
        if self == LEGACY_RECIPES[self.backbone]:
            return self.backbone
        # The caches of release 0.2 have no detector in their name, and its models still use them.
        fields = self.model_dump(exclude={"detector"} if self.detector == 1 else None)
        return "-".join(map(str, fields.values()))


LEGACY_RECIPES: dict[BackboneName, Recipe] = {
    "dinov2": Recipe(backbone="dinov2", size=336, grid=24, tokens=576, cells=240, depth=8, views=2),
    "resnet34": Recipe(
        backbone="resnet34", size=224, grid=7, tokens=49, cells=49, depth=4, views=1
    ),
}
"""The recipes of models in formats 1 and 2, which store only the backbone's name."""

RECIPES: dict[BackboneName, Recipe] = LEGACY_RECIPES | {
    "dinov2": Recipe(
        backbone="dinov2",
        size=280,
        grid=20,
        tokens=240,
        cells=240,
        depth=8,
        views=1,
        int8=True,
        detector=2,
    ),
}
"""The recipe that new models use, by backbone."""


class TrainingSettings(_FrozenModel):
    """The architecture and the optimization hyperparameters of one network."""

    members: int = 5
    """The ensemble size. The members differ in their initial weights."""
    widths: tuple[int, ...] = (24,)
    """The widths of the hidden layers."""
    anchor_instances: bool = False
    """Whether the instances are all anchors of every cell, as in the paper, or the cells."""
    selected: int | None = 18
    """The number of top-scoring instances that the image score sums over; None for all."""
    batch: int = 20
    epochs: float = 3
    min_steps: int = 60
    max_steps: int | None = 300
    learning_rate: float = 2e-2
    backbone_learning_rate: float = 0.0
    weight_decay: float = 1.0
    channel_dropout: float = 0.2
    label_smoothing: float = 0.05
    pretrain: bool = False
    iul: bool = False
    """Whether to apply the paper's instance uncertainty learning."""
    irl: bool = False
    """Whether to apply the paper's instance representative learning."""
    disagreement_weight: float = 0.5
    """The paper's lambda."""
    wasserstein_weight: float = 0.01
    """The paper's mu."""
    top_instances: int = 6
    """The number of top-scoring instances that represent a photo, which is the paper's Rn."""


class PseudoLabelSettings(_FrozenModel):
    """Whether to use pseudo-labels, and the entropy threshold of the paper's trainer."""

    enabled: bool = True
    first_threshold: float = 0.01
    """The initial entropy threshold, which is the paper's delta0."""
    decay: float = 0.001
    """The decrease of the threshold per `labels_per_round` labels, which is the paper's dr."""
    labels_per_round: int = 100
    """The paper's K."""


class Settings(_FrozenModel):
    """All settings of the method."""

    recipe: Recipe = RECIPES["dinov2"]
    components: int = 128
    """The number of PCA components that the cached features are projected to."""
    refit: TrainingSettings = TrainingSettings(iul=True, irl=True)
    """The settings of the ensemble on cached features."""
    deep: TrainingSettings = TrainingSettings(
        members=1,
        widths=(64,),
        selected=None,
        batch=16,
        epochs=8,
        min_steps=60,
        max_steps=2000,
        learning_rate=1e-3,
        backbone_learning_rate=2e-4,
        weight_decay=0.05,
        channel_dropout=0.0,
        label_smoothing=0.03,
    )
    """The settings of the fine-tuned network."""
    trainer: Literal["refit", "paper"] = "refit"
    """The paper's trainer fine-tunes a new network in each round, which is the only predictor."""
    pseudo_labelling: PseudoLabelSettings = PseudoLabelSettings()
    strategy: str = "wsmial"
    """The name of the query strategy."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_legacy_formats(cls, fields: Any) -> Any:
        """Add `recipe` to formats 1 and 2, and convert format 1's `deep_every_round` flag."""
        if not isinstance(fields, dict) or fields.get("backbone") not in LEGACY_RECIPES:
            return fields
        trainer_field = {"trainer": "paper"} if fields.get("deep_every_round") else {}
        return {**fields, **trainer_field, "recipe": LEGACY_RECIPES[fields["backbone"]]}

    @property
    def backbone(self) -> BackboneName:
        return self.recipe.backbone

    @property
    def has_fast_rounds(self) -> bool:
        """Whether a round only refits, which permits extra rounds and separate fine-tuning."""
        return self.trainer == "refit"

    @property
    def needs_previous_model(self) -> bool:
        """Whether a round takes its pseudo-labels from the previous round's model."""
        return self.trainer == "paper" and self.pseudo_labelling.enabled

    def with_method_flags(
        self, iul: bool | None = None, irl: bool | None = None, eal: bool | None = None
    ) -> Self:
        """Return a copy with parts of the paper's method enabled or disabled.

        Args:
            iul: The new `iul` of the network that a round trains, or None for no change.
            irl: The new `irl` of that network, or None for no change.
            eal: Whether to use pseudo-labels, or None for no change.
        """
        flags = {name: value for name, value in (("iul", iul), ("irl", irl)) if value is not None}
        field_name = "deep" if self.trainer == "paper" else "refit"
        changes = {field_name: getattr(self, field_name).copy_with(**flags)}
        if eal is not None:
            changes["pseudo_labelling"] = self.pseudo_labelling.copy_with(enabled=eal)
        return self.copy_with(**changes)


PRESETS: dict[PresetName, Settings] = {
    "default": Settings(),
    "paper": Settings(
        recipe=RECIPES["resnet34"],
        refit=TrainingSettings(selected=6),
        deep=TrainingSettings(
            members=1,
            widths=(1024, 1024),
            anchor_instances=True,
            selected=None,
            batch=32,
            epochs=20,
            min_steps=1,
            max_steps=None,
            learning_rate=1e-4,
            backbone_learning_rate=1e-4,
            weight_decay=1e-4,
            channel_dropout=0.0,
            label_smoothing=0.0,
            pretrain=True,
            iul=True,
            irl=True,
        ),
        trainer="paper",
        strategy="hybrid",
    ),
}
