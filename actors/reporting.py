"""Reports commits to Ray Train and Tune. Each gets a folder with a pointer, and no copy."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.actors.workers import train_context
from orchestrator.context import Reporter
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.pointer import POINTER, Pointer
from orchestrator.storage import locate


def find_reporter(callers: int) -> Reporter | None:
    """Return None unless the ranks that call the Checkpointer are all of Ray's workers."""
    if train := train_context():
        return _Train(train.get_world_rank()) if train.get_world_size() == callers else None
    # Tune has no public way to ask whether this is a trial.
    module = sys.modules.get("ray.train._internal.session")
    session = module and module.get_session()
    return _Tune(session) if session and session.world_rank is None and callers == 1 else None


class _Train:
    def __init__(self, rank: int) -> None:
        self._rank = rank

    def report(self, commit: Pointer | None, step: int, metrics: Mapping[str, Metric]) -> None:
        from ray import train

        is_wanted = self._rank == 0 and not _is_the_scripts(train.get_checkpoint())
        with _checkpoint(train.Checkpoint, commit if is_wanted else None) as checkpoint:
            train.report({"step": step, **metrics}, checkpoint)

    def given(self) -> None:
        """After a failure, the run's own newest state is at least as new as Ray Train's."""

    def close(self, has_ended_well: bool) -> None:
        pass


class _Tune:
    """If the script makes reports of its own, each commit goes with the next of those.

    A further report would count as an iteration, and might lack the metric that Tune insists on.
    Tune has no hook for a trial's reports, so this stands in for its session's method.
    """

    def __init__(self, session: Any) -> None:
        self._session, self._report = session, session.report
        self._is_script_reporting = self._is_ended = False
        self._metrics: Mapping[str, Any] = {}  # of the last report
        self._unsent: Pointer | None = None
        session.report = self._pass_on

    def report(self, commit: Pointer | None, step: int, metrics: Mapping[str, Metric]) -> None:
        self._unsent = commit or self._unsent
        if not self._is_script_reporting and (known := metrics or self._metrics):
            # Tune's error for a missing metric shows the report, and so where it came from.
            self._metrics = {**known, "step": step, "reported_by": "Checkpointer(report=True)"}
            self._flush()

    def close(self, has_ended_well: bool) -> None:
        self._session.report = self._report
        if has_ended_well and self._unsent and self._metrics:
            self._flush()

    def _pass_on(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
        self._is_script_reporting, self._metrics = True, {**metrics}
        self._send(metrics, checkpoint) if checkpoint else self._flush()

    def _flush(self) -> None:
        from ray import tune

        commit, self._unsent = self._unsent, None
        is_wanted = commit and not _is_the_scripts(tune.get_checkpoint())
        with _checkpoint(tune.Checkpoint, commit if is_wanted else None) as checkpoint:
            self._send({**self._metrics}, checkpoint)

    def _send(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        """Tune ends a trial by `sys.exit` in a report, and would never answer another."""
        if not self._is_ended:
            try:
                self._report(metrics, checkpoint=checkpoint)
            except SystemExit:
                self._is_ended = True
                raise

    def given(self) -> Pointer | None:
        from ray import tune

        return _pointer_in(checkpoint) if (checkpoint := tune.get_checkpoint()) else None


@contextmanager
def _checkpoint(kind: Any, commit: Pointer | None) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            (locate(folder) / POINTER).write([commit.encode()])
        yield kind.from_directory(folder) if commit else None


def _is_the_scripts(latest: Any) -> bool:
    """A script that reports checkpoints of its own expects to get those back."""
    return bool(latest) and not _pointer_in(latest)


def _pointer_in(checkpoint: Any) -> Pointer | None:
    path = f"{checkpoint.path}/{POINTER}"
    with suppress(FileNotFoundError), checkpoint.filesystem.open_input_stream(path) as file:
        return Pointer.decode(file.read(), path)
    return None
