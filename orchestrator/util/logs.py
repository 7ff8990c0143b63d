"""Where a rank's log lines go."""

import logging
import sys


def log_to_stdout() -> None:
    """Each save's line then reaches the job's log, unless the user has set up the logger."""
    log = logging.getLogger("orchestrator")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
        log.propagate = False
