from types import SimpleNamespace

import pytest
from torch import nn

from wsmial_core.networks.finetuned import FineTunedNetwork

LABELS = {str(index): index % 2 == 0 for index in range(100)}


@pytest.fixture
def network():
    backbone = SimpleNamespace(network=nn.Identity())
    return FineTunedNetwork("name", LABELS, backbone, nn.Identity())


def flip_labels(labels, count):
    return labels | {key: not labels[key] for key in list(labels)[:count]}


@pytest.mark.parametrize(("changed_count", "expected"), [(2, True), (3, False), (100, False)])
def test_is_consistent_with__tolerates_two_percent_changed(network, changed_count, expected):
    assert network.is_consistent_with(flip_labels(LABELS, changed_count)) == expected


def test_is_consistent_with__does_not_count_pending_photos_as_removed(network):
    first_half = dict(list(LABELS.items())[:50])
    assert not network.is_consistent_with(first_half)
    assert network.is_consistent_with(first_half, pending_count=50)
    assert not network.is_consistent_with(flip_labels(first_half, 50), pending_count=50)
