"""Reports commits to Ray Train and Tune. Each gets a folder with a pointer, and no copy."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.actors.workers import train_context
from orchestrator.context import Reporter
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.pointer import POINTER, Pointer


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


class _Tune:
    def __init__(self, session: Any) -> None:
        self._session, self._reports = session, session.iteration
        self._metrics: Mapping[str, Metric] = {}

    def report(self, commit: Pointer | None, step: int, metrics: Mapping[str, Metric]) -> None:
        """Tune fails a trial whose report lacks its metric, which only the script knows."""
        from ray import tune

        self._metrics = metrics or self._metrics
        if self._metrics and self._session.iteration == self._reports:  # it has made none itself
            self._reports += 1
            with _checkpoint(tune.Checkpoint, commit) as checkpoint:
                tune.report({"step": step, **self._metrics}, checkpoint=checkpoint)

    def given(self) -> Pointer | None:
        from ray import tune

        return _pointer_in(checkpoint) if (checkpoint := tune.get_checkpoint()) else None


@contextmanager
def _checkpoint(kind: Any, commit: Pointer | None) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            Path(folder, POINTER).write_bytes(commit.encode())
        yield kind.from_directory(folder) if commit else None


def _is_the_scripts(latest: Any) -> bool:
    """A script that reports checkpoints of its own expects to get those back."""
    return bool(latest) and not _pointer_in(latest)


def _pointer_in(checkpoint: Any) -> Pointer | None:
    path = f"{checkpoint.path}/{POINTER}"
    with suppress(FileNotFoundError), checkpoint.filesystem.open_input_stream(path) as file:
        return Pointer.decode(file.read(), path)
    return None
