"""Long waits say what they are waiting for."""

import logging
from collections.abc import Callable

NOTICE_SECONDS = 30.0  # until the first notice; each later one comes after twice as long

log = logging.getLogger("orchestrator")


def wait_with_notices(
    is_done: Callable[[float], object], what: str | Callable[[], str], timeout: float
) -> bool:
    """False after `timeout`. `is_done` must wait for up to as many seconds as it is given."""
    waited, until = 0.0, min(NOTICE_SECONDS, timeout)
    while not is_done(until - waited):
        if until == timeout:
            return False
        waited, until = until, min(2 * until, timeout)
        log.warning("waiting for %s (%g s so far)", what() if callable(what) else what, waited)
    return True
