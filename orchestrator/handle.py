"""What `save`, `snapshot` and `export` return."""

import warnings

from orchestrator.control.callers import Callers, guarded
from orchestrator.control.runner import CallFuture
from orchestrator.errors import CheckpointError, CheckpointWarning
from orchestrator.save.reports import Outcome


class Handle:
    """A call that goes on in the background."""

    def __init__(self, future: CallFuture[Outcome], callers: Callers) -> None:
        self._future = future
        self._callers = callers
        self._has_warned = False

    @guarded(takes_turns=False)
    def wait(self) -> str:
        """Return the folder once it is committed, or raise CheckpointError.

        For a snapshot, it returns once that would survive the loss of a node.
        """
        return self._result(stacklevel=4)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.done()

    def _result(self, stacklevel: int) -> str:
        outcome = self._future.result()
        if reason := outcome.without_copy:
            raise CheckpointError(f"{outcome.path} would not survive its node: {reason}")
        has_warned, self._has_warned = self._has_warned, True
        for note in () if has_warned else outcome.warnings:
            warnings.warn(note, CheckpointWarning, stacklevel=stacklevel)
        return outcome.path
