"""One fit: it resumes first, and then saves between batches and between epochs.

No hook fires at those moments, when validation, the schedulers and every callback are done. So
this wraps the loops' own steps.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from orchestrator import Checkpointer
from orchestrator.lightning.data import DataPlace
from orchestrator.lightning.finetuning import unfreeze_as_saved
from orchestrator.lightning.internals import around, module_of
from orchestrator.lightning.progress import Progress

OWN_STATE = ("lightning", "lightning_data")
# They keep no state, and need to hear of an epoch that they join halfway.
_TOLD_OF_EPOCH = {"ProgressBar", "GradientAccumulationScheduler"}


class _Stopped(BaseException):
    pass


class Fit:
    def __init__(self, trainer: Any, data: DataPlace, path: Any, options: dict[str, Any]) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._progress, self._data = Progress(trainer), data
        self._saves_epochs = options.get("save_every") is None
        self._saved_step: int | None = None
        self._resumed: dict[str, Any] | None = None  # until the loops have caught up with it
        own = dict(zip(OWN_STATE, (self._progress, data), strict=True))
        state = {**own, **(options.get("state") or {})}
        unfreeze_as_saved(trainer, path, options | {"state": own}, self._progress)
        optimizers = {str(index): each for index, each in enumerate(trainer.optimizers)}
        options = options | {"state": state}
        self.checkpoints = Checkpointer(path, trainer.strategy.model, optimizers, **options)

    def run(self, run_loop: Callable[[], None]) -> None:
        fit, epoch = self._loop, self._loop.epoch_loop
        with self.checkpoints, ExitStack() as wrapped:
            self.checkpoints.restore()
            if saved := self._progress.saved:
                self._progress.hand_over(saved)
                self._resumed = saved
            for loop, name, wrapper in (
                (fit, "on_advance_start", self._begin_epoch),
                (epoch, "on_run_start", self._begin_batches),
                (epoch, "on_advance_end", self._end_batch),
                (fit, "on_advance_end", self._end_epoch),
            ):
                wrapped.enter_context(around(loop, name, wrapper))
            with suppress(_Stopped):
                run_loop()
            if self.checkpoints.stopped:
                fit.on_run_end()

    def _begin_epoch(self, step: Callable[[], None]) -> None:
        fit, trainer = self._loop, self._trainer
        epochs = fit.epoch_progress.total
        if self._resumed and epochs.started == epochs.completed:
            self._resumed = None
            self._data.go_to(0)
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
            self._data.go_to(self._rescale_batches(saved))

    def _rescale_batches(self, saved: dict[str, Any]) -> int:
        """With another global batch size, the same share of the epoch is another number of them."""
        trainer, done = self._trainer, self._loop.epoch_loop.batch_progress.current
        before, now = saved["batches_per_epoch"], trainer.num_training_batches
        if math.inf in (before, now):  # then take each rank's batch size to be as it was
            before, now = trainer.world_size, saved["world_size"]
        if before != now or saved["world_size"] != trainer.world_size:
            batches = done.ready * now // before
            batches -= batches % trainer.accumulate_grad_batches
            done.ready = done.started = done.processed = done.completed = batches
            self._data.saved = {}
        return int(done.ready)

    def _end_batch(self, step: Callable[[Any], None], fetcher: Any) -> None:
        step(fetcher)
        epoch = self._loop.epoch_loop
        if not (epoch._num_ready_batches_reached() or epoch._should_accumulate()):
            self._save(is_wanted=self._is_over())

    def _end_epoch(self, step: Callable[[], None]) -> None:
        step()
        trainer = self._trainer
        is_last = self._is_over() or trainer.current_epoch == trainer.max_epochs
        # Lightning also ends an epoch that `max_steps` has cut short. A resume goes on within it.
        is_cut_short = self._is_over() and self._saved_step == trainer.global_step
        if not is_cut_short:
            self._save(is_wanted=is_last or self._saves_epochs)

    def _is_over(self) -> bool:
        trainer = self._trainer
        is_stopping = trainer.should_stop and self._loop._can_stop_early
        return bool(is_stopping or 0 <= trainer.max_steps <= trainer.global_step)

    def _save(self, is_wanted: bool) -> None:
        checkpoints, step = self.checkpoints, self._trainer.global_step
        due = checkpoints.due(step)
        metrics = {name: v for name, v in self._trainer.callback_metrics.items() if v.numel() == 1}
        if is_wanted or due == "save":
            checkpoints.save(step, metrics)
            self._saved_step = step
        elif due:
            checkpoints.snapshot(step, metrics)
        if checkpoints.stopped:
            raise _Stopped
