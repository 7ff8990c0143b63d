"""What a call that goes on in the background gives its caller."""

import logging
from concurrent.futures import Future

from orchestrator.control.runner import CallFuture
from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.run.calls import Calls, public
from orchestrator.save.reports import Outcome

log = logging.getLogger("orchestrator")


class Handle:
    """A save, a snapshot, an export or a version that is being written in the background."""

    def __init__(self, future: CallFuture[Outcome], calls: Calls) -> None:
        self._future, self._calls = future, calls
        self._has_warned = False
        self._snapshot_call = future  # a save has its own, and `wait` covers that too

    @public(takes_turns=False)
    def wait(self) -> str:
        """Return the folder once it is committed, or raise CheckpointError.

        For a snapshot, it returns once that would survive the loss of a node.
        """
        self._snapshot_call.join()
        return self._result()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.done() and self._snapshot_call.done()

    def _settle(self) -> None:
        """Wait, and raise a failure that nothing has. A worker leaves that to its driver."""
        self._future.join()
        if not (self._future.raised_on or self._calls.is_worker):
            self._result()

    def _result(self) -> str:
        outcome = self._future.result()
        if reason := outcome.without_copy:
            raise CheckpointError(f"{outcome.path} would not survive its node: {reason}")
        has_warned, self._has_warned = self._has_warned, True
        self._calls.warn(*() if has_warned else outcome.warnings)
        return outcome.path


def log_failure(outcome: Future[Outcome]) -> None:
    """Log a background failure now, since the call that raises it may come much later."""
    if error := outcome.exception():
        log.error("\n".join(map(printable, describe(error).splitlines())))
