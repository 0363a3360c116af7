"""The training loop of both the refit and fine-tuning: its schedule, losses and optimizer.

docs/method.md defines the four step types: pre-training, WSL, IUL and IRL.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from wsmial_core.dataset import TrainingTargets
from wsmial_core.errors import WsmialError
from wsmial_core.messages import msg
from wsmial_core.networks import equations
from wsmial_core.networks.mil import Instances, MilNetwork

type StepType = Literal["pretrain", "wsl", "iul", "irl"]
type BatchLoader = Callable[[Tensor, torch.Generator], Tensor]
"""Maps photo indices (batch,) to the features of a random view: (batch, n_cells, input_size)."""
type ProgressBar = Callable[[Iterable[int], int], Iterable[int]]
"""Takes the steps of a long run and their count, and yields the steps while it shows progress."""

_WARMUP_FRACTION = 0.1
# The length of the IUL, IRL and final WSL phases, each relative to the main WSL phase.
_AUXILIARY_PHASE_FRACTION = 1 / 6


def hide_progress(steps: Iterable[int], step_count: int) -> Iterable[int]:
    """Return `steps` unchanged. This is the default `ProgressBar`."""
    return steps


class TrainingLoop:
    """Trains a network in place, one step at a time.

    Attributes:
        schedule: The type of each step, in order.
    """

    def __init__(
        self,
        network: MilNetwork,
        load_batch: BatchLoader,
        targets: TrainingTargets,
        seed: int,
        backbone_parameters: Sequence[nn.Parameter] = (),
    ) -> None:
        """Create the optimizers and the schedule from `network.settings`.

        Args:
            network: The neck and heads to train.
            load_batch: Returns the network's input for photo indices into `targets`.
            targets: The labels and their sampling weights.
            seed: Seeds sampling, augmentation and dropout.
            backbone_parameters: The parameters that `load_batch` uses, which are trained as well.
        """
        self._network, self._load_batch, self._targets = network, load_batch, targets
        self._settings = settings = network.settings
        self._generator = torch.Generator().manual_seed(seed)
        self._extractor_parameters = [*backbone_parameters, *network.neck.parameters()]
        self._head_parameters = list(network.heads.parameters())
        self._backbone_optimizer = AdamW(
            backbone_parameters, settings.backbone_learning_rate, settings.weight_decay
        )
        self._network_optimizer = AdamW(
            network.parameters(), settings.learning_rate, settings.weight_decay
        )
        self.schedule = self._build_schedule()

    def run(self, progress_bar: ProgressBar = hide_progress) -> None:
        """Run the schedule, with linear learning rate warmup and decay."""
        for index in progress_bar(range(len(self.schedule)), len(self.schedule)):
            progress = (index + 0.5) / len(self.schedule)
            factor = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
            self.run_step(self.schedule[index], factor)

    def run_step(self, step_type: StepType, learning_rate_factor: float = 1.0) -> None:
        """Run one optimizer step. IUL freezes the backbone and neck, and IRL freezes the heads.

        Raises:
            WsmialError: The loss is not finite.
        """
        for parameter in self._extractor_parameters:
            parameter.requires_grad_(step_type != "iul")
        for parameter in self._head_parameters:
            parameter.requires_grad_(step_type != "irl")
        loss = self._compute_loss(step_type)
        if not loss.isfinite():
            raise WsmialError(
                msg("Training diverged. The last good model stays; new labels will retry.")
            )
        loss.backward()
        nn.utils.clip_grad_norm_(self._backbone_optimizer.parameters, 1.0)
        self._backbone_optimizer.step(learning_rate_factor)
        self._network_optimizer.step(learning_rate_factor)

    def _build_schedule(self) -> list[StepType]:
        settings = self._settings
        step_count = math.ceil(settings.epochs * self._targets.label_count / settings.batch)
        step_count = max(settings.min_steps, min(step_count, settings.max_steps or step_count))
        schedule: list[StepType] = ["pretrain"] * (step_count * settings.pretrain)
        schedule += ["wsl"] * step_count
        flags: dict[StepType, bool] = {"iul": settings.iul, "irl": settings.irl}
        phases = [step_type for step_type, is_enabled in flags.items() if is_enabled]
        if phases and self._targets.unlabeled_count:
            # A final supervised phase corrects the drift that the adversarial phases cause.
            phases.append("wsl")
            for step_type in phases:
                schedule += [step_type] * math.ceil(step_count * _AUXILIARY_PHASE_FRACTION)
        return schedule

    def _compute_loss(self, step_type: StepType) -> Tensor:
        settings, targets = self._settings, self._targets
        batch_size = min(settings.batch, 2 * len(targets.labels))
        indices = torch.multinomial(
            targets.sampling_weights, batch_size, replacement=True, generator=self._generator
        )
        labeled_instances = self._compute_instances(indices)
        device, smoothing = labeled_instances.features.device, settings.label_smoothing
        labels = (targets.labels[indices] * (1 - 2 * smoothing) + smoothing)[:, None].to(device)
        if step_type == "pretrain":
            losses = compute_pretraining_loss(labeled_instances, labels)
        else:
            losses = compute_supervised_loss(labeled_instances, labels)
        loss = losses.mean()
        if step_type in ("pretrain", "wsl"):
            return loss

        offsets = torch.randint(targets.unlabeled_count, (batch_size,), generator=self._generator)
        unlabeled_instances = self._compute_instances(offsets + len(targets.labels))
        disagreement = unlabeled_instances.compute_uncertainty().sum(-1).mean()
        if step_type == "iul":
            return loss - settings.disagreement_weight * disagreement
        distance = self._compute_wasserstein_distance(labeled_instances, unlabeled_instances)
        return (
            loss
            + settings.disagreement_weight * disagreement
            + settings.wasserstein_weight * distance
        )

    def _compute_wasserstein_distance(self, labeled: Instances, unlabeled: Instances) -> Tensor:
        top_features = [
            instances.select_most_uncertain(self._settings.top_instances)[1]
            for instances in (labeled, unlabeled)
        ]
        first, second = (features.transpose(0, 1).flatten(1, 2) for features in top_features)
        return equations.compute_sliced_wasserstein(first, second, self._generator)

    def _compute_instances(self, photo_indices: Tensor) -> Instances:
        cell_features = self._load_batch(photo_indices, self._generator)
        if dropout_rate := self._settings.channel_dropout:
            batch_size, _, channel_count = cell_features.shape
            noise = torch.rand(batch_size, 1, channel_count, generator=self._generator)
            dropout_mask = (noise > dropout_rate) / (1 - dropout_rate)
            cell_features = cell_features * dropout_mask.to(cell_features)
        instances: Instances = self._network(cell_features)
        return instances


def compute_supervised_loss(instances: Instances, labels: Tensor) -> Tensor:
    """Compute L_sup, of shape (batch, n_members), for labels of shape (batch, 1).

    Each classification branch has its own loss. A loss on their mean would leave their
    difference unconstrained.
    """
    branch_logits = torch.stack([instances.first_logits, instances.second_logits])
    branch_scores = equations.compute_image_scores(instances.detection_logits, branch_logits)
    mil_scores = equations.compute_image_scores(
        instances.classification_logits.detach(), instances.mil_logits
    )
    branch_loss = equations.compute_image_loss(branch_scores, labels).mean(0)
    return branch_loss + equations.compute_image_loss(mil_scores, labels)


def compute_pretraining_loss(instances: Instances, labels: Tensor) -> Tensor:
    """Compute the loss of a linear classifier on the instances' mean: (batch, n_members)."""
    pooled_logits = instances.mil_logits.mean(-2, keepdim=True)
    scores = equations.compute_image_scores(pooled_logits, pooled_logits)
    return equations.compute_image_loss(scores, labels)


class AdamW:
    """PyTorch's fused AdamW, called through its functional interface.

    `torch.optim.AdamW` imports `torch._dynamo`, which costs 150 MB and 2 s.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, weight_decay: float
    ) -> None:
        self.parameters = list(parameters)
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        # The first moment, the second moment and the step count of each parameter.
        self._states = [
            (torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros(()))
            for parameter in self.parameters
        ]

    @torch.no_grad()
    def step(self, learning_rate_factor: float) -> None:
        """Update the parameters that have a gradient, and clear their gradients."""
        rows = [
            (parameter, parameter.grad, *state)
            for parameter, state in zip(self.parameters, self._states, strict=True)
            if parameter.grad is not None
        ]
        if not rows:
            return
        parameters, gradients, first_moments, second_moments, step_counts = map(
            list, zip(*rows, strict=True)
        )
        adamw(
            parameters,
            gradients,
            first_moments,
            second_moments,
            [],
            step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self._learning_rate * learning_rate_factor,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None
