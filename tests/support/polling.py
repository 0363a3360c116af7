"""Waiting for another process."""

import time

# This only guards against a hang. Processors without bfloat16 are several times slower.
TIMEOUT_SECONDS = 300


def wait_until(condition, timeout=TIMEOUT_SECONDS, interval=0.1):
    """Return the first truthy result of `condition`.

    A long wait polls less often, since polling takes CPU time from the work that it waits for.
    """
    started_at = time.monotonic()
    while not (result := condition()):
        elapsed = time.monotonic() - started_at
        assert elapsed < timeout, f"timed out after {timeout} s waiting for {condition}"
        time.sleep(max(interval, min(elapsed / 50, 0.5)))
    return result
