"""`ManagedCheckpoint`, which resumes a fit, and then saves between batches and between epochs.

No hook fires at those moments, when validation, the schedulers and every callback are done. So
the callback wraps the loops' own methods.
"""

import copy
import inspect
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.lightning import builtin_callbacks
from orchestrator.lightning.data import FitDataPosition
from orchestrator.lightning.internals import Callback, are_whole, around, check_internals, module_of
from orchestrator.lightning.progress import FitProgress, whole_optimizers

OWN_STATE = ("lightning", "lightning_data")
# They keep no state, and need to hear of an epoch that they join halfway.
_TOLD_OF_EPOCH = {"ProgressBar", "GradientAccumulationScheduler"}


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
        given = checkpointer_arguments.get("state") or ()
        if taken := [name for name in OWN_STATE if name in given]:
            raise CheckpointError(f"state[{taken[0]!r}] is ManagedCheckpoint's own; rename yours")
        self._path, self._options = path, checkpointer_arguments
        self._skip, self._exact_data = resume_skip, exact_data
        self.stopped = False  # whether `fit` has returned early, because it was asked to stop

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Watch the data from now on, since `estimated_stepping_batches` starts the loader."""
        if stage == "fit" and not trainer.fast_dev_run:
            check_internals(trainer)
            self._data = FitDataPosition(trainer.fit_loop, self._exact_data)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Take over the fit loop. Any earlier, the trial runs of a tuner would be saved."""
        if not trainer.fast_dev_run:
            trainer.fit_loop.run = partial(self._run, trainer, self.__dict__.pop("_data"))

    def _run(self, trainer: Any, data: FitDataPosition) -> None:
        """Run the fit. Lightning has loaded any `ckpt_path`, so the run's own checkpoints win."""
        del trainer.fit_loop.run
        with _without_lightnings_sigterm(trainer):
            fit = Fit(trainer, data, self._path, self._options)
            try:
                fit.run(trainer.fit_loop.run, self._skip)
            finally:
                self.stopped = fit.checkpoints.stopped


@contextmanager
def _without_lightnings_sigterm(trainer: Any) -> Iterator[None]:
    """Suspend Lightning's handler, which starts a collective anywhere and ends with no save."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    original = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
    lightnings = signal.signal(signal.SIGTERM, original or signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, lightnings)


class _Stopped(BaseException):
    pass


class Fit:
    """One call of `Trainer.fit`, with its `Checkpointer`."""

    def __init__(
        self, trainer: Any, data: FitDataPosition, path: Any, options: dict[str, Any]
    ) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._progress, self._data = FitProgress(trainer), data
        self._saves_epochs = options.get("save_every") is None
        self._ranks_saves = options.get("keep_best") is not None
        self._overlaps = bool(options.get("overlap"))
        self._has_validated = False  # since the last chance to save
        self._older_metrics: dict[str, Any] = {}  # as they were before the latest step
        self._deepspeed = getattr(trainer.strategy, "deepspeed_engine", None)
        self._is_save_owed = False  # that of an epoch's end, at DeepSpeed's next step
        self._saved_step: int | None = None
        self._resumed: dict[str, Any] | None = None  # until the loops have caught up with it
        own = dict(zip(OWN_STATE, (self._progress, data), strict=True))
        state = {**own, **(options.get("state") or {})}
        builtin_callbacks.check_can_resume(trainer)
        if builtin_callbacks.changes_structure(trainer):
            self._rebuild_structure(path, options | {"state": own})
        optimizers = {str(index): each for index, each in enumerate(trainer.optimizers)}
        options = options | {"state": state}
        self.checkpoints = Checkpointer(path, trainer.strategy.model, optimizers, **options)

    def _rebuild_structure(self, path: Any, options: dict[str, Any]) -> None:
        with (
            warnings.catch_warnings(action="ignore", category=CheckpointWarning),
            Checkpointer(path, self._trainer.strategy.model, **options) as without_optimizers,
        ):
            without_optimizers.restore(strict=False)
        if self._progress.saved:
            builtin_callbacks.rebuild_structure(self._trainer, self._progress.saved)

    def _resume(self, skip: Sequence[str]) -> None:
        trainer = self._trainer
        unrestored = copy.deepcopy([each.state_dict() for each in whole_optimizers(trainer)])
        if self._deepspeed:  # a fit's last save may lack them, as Lightning's own would
            skip = [*([skip] if isinstance(skip, str) else skip), "gradients"]
        step = self.checkpoints.restore(skip=skip)
        if not (saved := self._progress.saved):
            return
        if trainer.ckpt_path and trainer.is_global_zero:
            note = f"the run goes on from its own step {step}, and not from {trainer.ckpt_path}"
            warnings.warn(note, CheckpointWarning, stacklevel=1)
        self._progress.hand_over(saved, unrestored)
        self._resumed = saved

    def run(self, run_loop: Callable[[], None], skip: Sequence[str]) -> None:
        fit, epoch = self._loop, self._loop.epoch_loop
        with self.checkpoints, ExitStack() as wrapped:
            self._resume(skip)
            for loop, name, wrapper in (
                (fit, "on_advance_start", self._begin_epoch),
                (epoch, "on_run_start", self._begin_batches),
                (epoch, "advance", self._train_batch),
                (epoch.val_loop, "run", self._validate),
                (epoch, "on_advance_end", self._end_batch),
                (fit, "on_advance_end", self._end_epoch),
            ):
                wrapped.enter_context(around(loop, name, wrapper))
            with suppress(_Stopped):
                run_loop()
            if self.checkpoints.stopped:
                fit.on_run_end()
            elif self._resumed:  # there was nothing left to train
                builtin_callbacks.finish(self._trainer)

    def _begin_epoch(self, step: Callable[[], None]) -> None:
        fit, trainer = self._loop, self._trainer
        epochs = fit.epoch_progress.total
        if self._resumed and epochs.started == epochs.completed:
            self._data.go_to(self._data.convert(0, self._resumed))
            self._resumed = None
        elif self._resumed:
            stages = module_of(trainer, "loops.fit_loop").RestartStage
            fit._restart_stage = stages.RESTARTED_MID_EPOCH
            for callback in trainer.callbacks:
                if _TOLD_OF_EPOCH & {kind.__name__ for kind in type(callback).__mro__}:
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
        step()

    def _begin_batches(self, step: Callable[[Any], None], fetcher: Any) -> None:
        if self._trainer.current_epoch > 0:  # the first epoch's iterator is made with the loader
            self._data.mark("iter")
        step(fetcher)
        self._data.mark("next")
        if saved := self._resumed:
            self._resumed = None
            self._progress.place_loops(saved)  # the epoch's start has reset them
            done = self._loop.epoch_loop.batch_progress.current
            if (batches := self._data.convert(done.ready, saved)) != done.ready:
                done.ready = done.started = done.processed = done.completed = batches
            self._data.go_to(batches)

    def _train_batch(self, step: Callable[[Any], None], fetcher: Any) -> None:
        before, metrics = self._trainer.global_step, dict(self._trainer.callback_metrics)
        step(fetcher)
        self._progress.metrics.add_to_logged()
        if self._trainer.global_step != before:
            self._older_metrics = metrics

    def _validate(self, step: Callable[[], Any]) -> Any:
        self._has_validated = not self._trainer.sanity_checking
        return step()

    def _end_batch(self, step: Callable[[Any], None], fetcher: Any) -> None:
        step(fetcher)
        epoch = self._loop.epoch_loop
        if epoch._num_ready_batches_reached():
            return
        is_within_step = epoch._should_accumulate()
        # A save has the pending gradients, unless they are sharded.
        can_rank = self._ranks_saves and (are_whole(self._trainer) or not is_within_step)
        if (can_rank and self._has_validated) or (self._is_over() and not is_within_step):
            self._save(is_wanted=True)
        elif not (self._deepspeed_accumulates() if self._deepspeed else is_within_step):
            self._save(is_wanted=self._is_save_owed)
            self._is_save_owed = False

    def _deepspeed_accumulates(self) -> bool:
        """Whether DeepSpeed holds gradients, which no save can have. It may at an epoch's end."""
        engine = self._deepspeed
        return bool(engine and engine.micro_steps % engine.gradient_accumulation_steps())

    def _end_epoch(self, step: Callable[[], None]) -> None:
        step()
        self._progress.metrics.end_epoch()
        trainer = self._trainer
        is_last = self._is_over() or trainer.current_epoch == trainer.max_epochs
        # Lightning also ends an epoch that `max_steps` has cut short. A resume goes on within it.
        is_cut_short = self._is_over() and self._saved_step == trainer.global_step
        if not is_cut_short:
            self._is_save_owed = self._deepspeed_accumulates() and self._saves_epochs
            is_wanted = self._saves_epochs and not self._is_save_owed
            self._save(is_wanted=is_wanted or is_last or self._ranks_saves)

    def _is_over(self) -> bool:
        trainer = self._trainer
        is_stopping = trainer.should_stop and self._loop._can_stop_early
        return bool(is_stopping or 0 <= trainer.max_steps <= trainer.global_step)

    def _save(self, is_wanted: bool) -> None:
        checkpoints, step = self.checkpoints, self._trainer.global_step
        due = checkpoints.due(step)
        self._has_validated = False
        # Lightning keeps a metric until it is logged anew, though it is of earlier weights.
        metrics = {
            name: value
            for name, value in self._trainer.callback_metrics.items()
            if value.numel() == 1 and value is not self._older_metrics.get(name)
        }
        if is_wanted or due == "save":
            with self._progress.with_final_weights() as are_swapped:
                checkpoints.save(step, metrics, overlap=False if are_swapped else None)
            self._saved_step = step
        elif due:  # an overlapping snapshot would still be copying as the weights are swapped back
            with nullcontext() if self._overlaps else self._progress.with_final_weights():
                checkpoints.snapshot(step, metrics)
        if checkpoints.stopped:
            raise _Stopped
