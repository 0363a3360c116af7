from itertools import groupby

import pytest
import torch

from wsmial_core.dataset import TrainingSet
from wsmial_core.errors import WsmialError
from wsmial_core.networks.anchors import PAPER_ANCHORS
from wsmial_core.networks.mil import MilNetwork
from wsmial_core.settings import PRESETS, TrainingSettings
from wsmial_core.training.loop import AdamW, TrainingLoop

PAPER_TRAINING = PRESETS["paper"].deep
TRAINING_SET = TrainingSet(
    labels={f"labeled-{index}": index % 2 == 0 for index in range(10)},
    unlabeled=[f"unlabeled-{index}" for index in range(6)],
)
CELL_FEATURES = torch.randn(16, 49, 12, generator=torch.Generator().manual_seed(0))


def make_loop(training):
    """Return a loop, its network, and the linear layer that serves as its backbone."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = torch.nn.Linear(12, 12)
    network = MilNetwork(12, training, PAPER_ANCHORS, grid=7)
    loop = TrainingLoop(
        network,
        load_batch=lambda indices, _generator: backbone(CELL_FEATURES[indices]),
        targets=TRAINING_SET.build_targets(),
        seed=0,
        backbone_parameters=list(backbone.parameters()),
    )
    return loop, network, backbone


@pytest.mark.parametrize(
    "training",
    [PAPER_TRAINING.copy_with(widths=(16, 16)), TrainingSettings(backbone_learning_rate=0.01)],
    ids=["paper", "default"],
)
@pytest.mark.parametrize(
    ("step_type", "expected"),
    [
        ("pretrain", {"backbone", "neck", "heads"}),
        ("wsl", {"backbone", "neck", "heads"}),
        ("iul", {"heads"}),
        ("irl", {"backbone", "neck"}),
    ],
)
def test_run_step__updates_only_unfrozen_modules(training, step_type, expected):
    loop, network, backbone = make_loop(training)
    modules = {"backbone": backbone, "neck": network.neck, "heads": network.heads}
    loop.run_step("wsl")  # Momentum must not update a frozen module either.
    before = {name: next(module.parameters()).clone() for name, module in modules.items()}
    loop.run_step(step_type)
    after = {name: next(module.parameters()) for name, module in modules.items()}
    assert {name for name in modules if not before[name].equal(after[name])} == expected


def test_run_step__iul_raises_and_irl_lowers_disagreement():
    def measure_disagreement(step_type):
        training = TrainingSettings(disagreement_weight=50, channel_dropout=0, weight_decay=0)
        loop, network, backbone = make_loop(training)
        for _ in range(25):
            loop.run_step(step_type)
        return network(backbone(CELL_FEATURES[10:])).compute_uncertainty().sum().item()

    iul, wsl, irl = map(measure_disagreement, ("iul", "wsl", "irl"))
    assert iul > 2 * wsl > 2 * irl


def test_run_step__raises_on_non_finite_loss():
    loop, network, _ = make_loop(TrainingSettings())
    network.heads.bias.data.fill_(torch.nan)
    with pytest.raises(WsmialError, match="diverged"):
        loop.run_step("wsl")


def test_schedule__paper_preset_orders_phases_and_ends_supervised():
    loop, _, _ = make_loop(PAPER_TRAINING.copy_with(widths=(8,)))
    phases = [step_type for step_type, _ in groupby(loop.schedule)]
    assert phases == ["pretrain", "wsl", "iul", "irl", "wsl"]


def test_adamw__matches_pytorch_class_when_parameter_is_temporarily_frozen():
    actual, expected = ([torch.nn.Parameter(torch.arange(4.0)) for _ in range(2)] for _ in range(2))
    optimizer = AdamW(actual, learning_rate=0.2, weight_decay=0.5)
    reference_optimizer = torch.optim.AdamW(expected, lr=0.1, weight_decay=0.5)
    for active_count in (2, 1, 2):
        for parameters in (actual, expected):
            torch.stack(parameters[:active_count]).sin().sum().backward()
        optimizer.step(learning_rate_factor=0.5)
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(actual, expected)
