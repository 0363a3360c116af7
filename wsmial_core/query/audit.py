"""The audit sample: a random subset of the photos that is annotated without a prefill.

A prefill biases the annotator toward the prediction, so model metrics use only this sample.
"""

import hashlib
from collections import deque
from collections.abc import Container, Iterable, Sequence

AUDIT_FRACTION = 0.15
AUDIT_INTERVAL = 6
"""One item in this many is a scheduled audit item."""
MIN_SCHEDULED = 40
MAX_SCHEDULED = 200


def draw_audit_sample[Item: (int, str)](items: Iterable[Item], seed: str) -> list[Item]:
    """Draw about `AUDIT_FRACTION` of the items, in a pseudo-random order.

    Membership and order depend only on a hash of `seed` and the item, so adding or removing other
    items never removes one from the sample.
    """
    hashed_items = ((_compute_hash_fraction(item, seed), item) for item in items)
    return [item for _, item in sorted(pair for pair in hashed_items if pair[0] < AUDIT_FRACTION)]


def select_scheduled_audits[Item: (int, str)](audit_sample: Sequence[Item]) -> Sequence[Item]:
    """Select the prefix of the audit sample that is queued regardless of the model's confidence.

    The other audit items are queued only when the ranking reaches them, because the label of an
    easy photo carries little information.
    """
    return audit_sample[: min(max(len(audit_sample) // 3, MIN_SCHEDULED), MAX_SCHEDULED)]


def build_queue[Item: (int, str)](
    ranking: Iterable[Item],
    audit_sample: Sequence[Item],
    *,
    available: Container[Item],
    served: Iterable[Item],
) -> list[Item]:
    """Interleave the scheduled audit items with the ranking, one in every `AUDIT_INTERVAL`.

    The phase is derived from `served`, so the interval holds however often the queue is rebuilt.
    An overdue audit item may be open in an annotator's editor, so the next one also moves forward.

    Args:
        ranking: Items in the order of the query strategy. It may include audit items.
        audit_sample: The whole result of `draw_audit_sample`.
        available: The items that may be queued. All others are dropped from both inputs.
        served: The items that were annotated so far, oldest first.

    Returns:
        The queue, without duplicates.
    """
    scheduled_audits = dict.fromkeys(select_scheduled_audits(audit_sample))
    count_since_audit = 0
    for item in served:
        count_since_audit = 0 if item in scheduled_audits else count_since_audit + 1

    pending_ranked: deque[Item] = deque(item for item in ranking if item in available)
    pending_audits: deque[Item] = deque(item for item in scheduled_audits if item in available)
    queue: list[Item] = []
    while pending_ranked and pending_audits:
        if count_since_audit >= AUDIT_INTERVAL - 1:
            queue.append(pending_audits.popleft())
            count_since_audit -= AUDIT_INTERVAL - 1
        else:
            queue.append(pending_ranked.popleft())
            count_since_audit += 1
    queue += pending_ranked + pending_audits
    return list(dict.fromkeys(queue))


def _compute_hash_fraction(item: int | str, seed: str) -> float:
    """Map an item to a uniformly distributed value in [0, 1)."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{item}".encode()).digest()[:6]) / 2**48
