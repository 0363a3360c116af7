import pytest

from wsmial_core.query.audit import (
    MAX_SCHEDULED,
    build_queue,
    draw_audit_sample,
    select_scheduled_audits,
)


def test_draw_audit_sample__is_stable_when_items_are_added():
    small_sample = draw_audit_sample(range(500), seed="s")
    medium_sample = draw_audit_sample(range(900), seed="s")
    assert [item for item in medium_sample if item < 500] == small_sample
    assert set(draw_audit_sample(range(20_000), seed="s")) > set(medium_sample)


def test_draw_audit_sample__depends_on_seed():
    assert draw_audit_sample(range(500), seed="s") != draw_audit_sample(range(500), seed="other")


def test_select_scheduled_audits__is_capped_for_large_sample():
    audit_sample = draw_audit_sample(range(20_000), seed="s")
    assert len(select_scheduled_audits(audit_sample)) == MAX_SCHEDULED


@pytest.mark.parametrize("served_count", [0, 300])
def test_build_queue__keeps_audit_interval_when_rebuilt_after_every_annotation(served_count):
    ranking, audit_sample = range(400), range(1000, 1040)
    served = list(range(served_count))
    for _ in range(60):
        available = {*ranking, *audit_sample}.difference(served)
        served.append(build_queue(ranking, audit_sample, available=available, served=served)[0])
    assert sum(item in audit_sample for item in served) == 10


def test_build_queue__queues_ranked_audit_item_early_and_once():
    actual = build_queue([7, 1, 2], audit_sample=[8, 7], available=range(10), served=[])
    assert actual == [7, 1, 2, 8]


def test_build_queue__moves_next_audit_item_forward_when_one_is_overdue():
    actual = build_queue(
        range(4), audit_sample=[10, 11, 12], available=range(20), served=range(100, 109)
    )
    assert actual == [10, 0, 11, 1, 2, 3, 12]


def test_build_queue__drops_unavailable_and_unscheduled_items():
    actual = build_queue([1, 2], audit_sample=range(100, 150), available={2, 139, 140}, served=[])
    assert actual == [2, 139]
