"""`ManagedCheckpoint`."""

import inspect
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from orchestrator import Checkpointer, CheckpointError
from orchestrator.lightning.data import FitDataPosition
from orchestrator.lightning.fit import OWN_STATE, Fit
from orchestrator.lightning.internals import callback_class, check_internals

Callback: Any = callback_class()


class ManagedCheckpoint(Callback):
    """Has `Trainer.fit` resume from the run at `path`, and save to it.

    `resume_skip` is the `skip` of `restore`. `exact_data=False` accepts a resume that repeats or
    leaves out samples of its epoch. The other arguments are those of `Checkpointer`. Without
    `save_every`, each epoch is saved.
    """

    def __init__(
        self,
        path: Any,
        *,
        resume_skip: Sequence[str] = (),
        exact_data: bool = True,
        **checkpointer_arguments: Any,
    ) -> None:
        inspect.signature(Checkpointer).bind(path, "model", "optimizer", **checkpointer_arguments)
        if taken := [
            name for name in OWN_STATE if name in (checkpointer_arguments.get("state") or ())
        ]:
            raise CheckpointError(f"state[{taken[0]!r}] is ManagedCheckpoint's own; rename yours")
        self._path, self._options = path, checkpointer_arguments
        self._skip, self._exact_data = resume_skip, exact_data
        self.stopped = False  # whether `fit` has returned early, because it was asked to stop

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Early, since `estimated_stepping_batches` starts the loader."""
        if stage == "fit" and not trainer.fast_dev_run:
            check_internals(trainer)
            self._data = FitDataPosition(trainer.fit_loop, self._exact_data)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """No earlier, or the trial runs of a tuner would be saved."""
        if not trainer.fast_dev_run:
            trainer.fit_loop.run = partial(self._run, trainer, self.__dict__.pop("_data"))

    def _run(self, trainer: Any, data: FitDataPosition) -> None:
        """By now Lightning has loaded any `ckpt_path`, so the run's own checkpoints win."""
        del trainer.fit_loop.run
        with _without_lightnings_sigterm(trainer):
            fit = Fit(trainer, data, self._path, self._options)
            try:
                fit.run(trainer.fit_loop.run, self._skip)
            finally:
                self.stopped = fit.checkpoints.stopped


@contextmanager
def _without_lightnings_sigterm(trainer: Any) -> Iterator[None]:
    """Its handler starts a collective wherever the rank is, and ends the fit with no save."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    original = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
    lightnings = signal.signal(signal.SIGTERM, original or signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, lightnings)
