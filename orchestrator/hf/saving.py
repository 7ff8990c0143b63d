"""The Trainer's hooks that save."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from orchestrator import CheckpointError
from orchestrator.hf import xla
from orchestrator.hf.base import InFlight, TrainerWithRun
from orchestrator.hf.progress import metrics_of, state_as_json


class SaveHooks(TrainerWithRun):
    _deferred: BaseException | None = None  # a failure that has let the save at a stop go first

    def _after_step(
        self,
        log_save_evaluate: Callable[..., None],
        loss: Any,
        grad_norm: Any,
        model: Any,
        trial: Any,
        *others: Any,
        **keywords: Any,
    ) -> None:
        """Save what is due. This runs after every step, and once more at an epoch's end."""
        assert self._checkpoints
        step, handler = self.state.global_step, self.callback_handler
        if self.stopped:  # the epoch's end is left to the job that resumes
            return
        if step == self._last_step:
            self._progress.data.end_epoch()
        self._last_step = step
        with around(handler, "on_save", self._tell_unless_ours):
            log_save_evaluate(loss, grad_norm, model, trial, *others, **keywords)
        self.control.should_save = False
        due = self._checkpoints.due(step)
        self.stopped = self._checkpoints.stopped
        is_saved = self._saved_steps[-1:] == [step]
        if due and (self.stopped or not is_saved):  # at a stop, that save has failed or is partial
            # A restart must not go back to the folder that this job was started from.
            is_first = not self._saved_steps and (self._resume.stock or self._resume.copy)
            if due == "save" or is_first:
                self._save_checkpoint(model, trial)
                self._tell_unless_ours(handler.on_save, self.args, self.state, self.control)
                self.control.should_save = False  # or the epoch's end would save again
            else:
                xla.end_step(self.args.device)
                self._checkpoints.snapshot(step)
        published = self._in_flight.published if self._in_flight else None
        if published and published.done() and not published.exception():
            self._finish_save()  # a failure is left to `due`, where all ranks raise it
        self.control.should_training_stop |= self.stopped

    def _tell_unless_ours(self, on_save: Any, args: Any, state: Any, control: Any) -> Any:
        """Call `on_save` only for a folder that a subclass wrote. `_announce` tells of ours."""
        is_ours = self._saved_steps[-1:] == [state.global_step]
        return control if is_ours else on_save(args, state, control)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not (checkpoints := self._checkpoints):
            raise CheckpointError("checkpoints are saved only during train(); use save_model()")
        checkpoints.should_stop()  # so that the last save's failure does not cancel a stop's
        xla.end_step(self.args.device)
        self._finish_save()
        self.control.should_save = True  # which telling of the last save has cleared
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        state, step, folders, own = self.state, self.state.global_step, self._folders, self._own
        tends_folders, is_cleared = self._tends_folders, self._run_save_hooks(step)
        self._saved_steps.append(step)
        best = state.best_global_step
        if best in self._saved_steps and (best == step or best in folders.by_step()):
            state.best_model_checkpoint = folders.path_of(best)
        export = None if folders.is_remote or own.writes_model else str(folders.staged(step))
        handle = None
        if is_whole := checkpoints.stopped or folders.is_remote or not self.args.save_only_model:
            handle = checkpoints.save(step, metrics_of(state), export=export)
        elif export:
            handle = checkpoints.export(export)
        text, state = state_as_json(self), copy.deepcopy(state)
        # The save that has failed may be the one that the state names as the best.
        limit = 0 if self._deferred else self.args.save_total_limit or 0

        def publish() -> None:
            path = handle.wait() if handle else None
            if not tends_folders:
                return
            folders.publish(step, text, path if is_whole else None, is_cleared)
            if limit > 0:
                spared = [folders.path_of(step), state.best_model_checkpoint]
                folders.rotate(limit, spared, self._is_own_step)

        self._in_flight = InFlight(state, handle, self._worker.submit(publish))
        if self._uses_folders:
            self._wait_for_folder()

    def _run_save_hooks(self, step: int) -> bool:
        """Let a subclass write into `checkpoint-N`, as without us. Return whether one did."""
        assert self._checkpoints
        own, folders = self._own, self._folders
        savers = [] if self.args.save_only_model else own.state_savers
        if not (own.writes_model or savers):
            return False
        is_saved = step in (self._first_step, *self._saved_steps)  # then it has this very state
        if self._tends_folders and not is_saved:
            folders.clear(step)
        self._barrier()
        folders.of(step).make_folder()  # on Mountpoint, an empty folder is one host's alone
        if own.writes_model:
            self.save_model(folders.path_of(step), _internal_call=True)
        for name in savers:
            getattr(self, name)(folders.path_of(step))
        self._barrier()
        return True

    def _is_own_step(self, step: int) -> bool:
        """Whether this job has saved that step, or has resumed a run that had come so far."""
        return step <= self._first_step or step in self._saved_steps

    def _wait_for_folder(self) -> None:
        if self._in_flight:
            self._in_flight.join().result()
        self._barrier()

    def _finish_save(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight and (failure := in_flight.join().exception()):
            if not (self._checkpoints and self._checkpoints.stopped):
                raise failure
            self._deferred = self._deferred or failure
        elif in_flight:
            if self._folders.is_remote:
                self._find_best()
            is_current = in_flight.state.global_step == self.state.global_step
            self._announce(self.state if is_current else in_flight.state)

    def _announce(self, state: Any) -> None:
        """Tell the callbacks and the Hub of a whole `checkpoint-N`. `state` is that of the save."""
        current, self.state = self.state, state
        try:
            if not self._folders.is_remote:  # a mount may remember the folder as absent
                self._folders.of(state.global_step).names()
            if self.args.push_to_hub:
                self._push_from_checkpoint(self._folders.path_of(state.global_step))
            handler = self.callback_handler
            self.control = type(handler).on_save(handler, self.args, state, self.control)
        finally:
            self.state = current

    def _finalize_training(self, *arguments: Any) -> Any:
        self._wait_for_folder()
        self._finish_save()
        if self._deferred:
            raise self._deferred
        self._progress.hand_over()  # if there was no epoch left
        # With a limit of 1, the Trainer would delete all but the best: what a resume needs, and
        # the folders of other jobs.
        limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
        if limit == 1 and best and not (self.stopped or self._folders.is_remote):
            if self._tends_folders:
                self._folders.rotate(1, [best], self._is_own_step, spares_finite=False)
            self._barrier()
        self.args.save_total_limit = None if limit == 1 else limit
        try:
            return super()._finalize_training(*arguments)
        finally:
            self.args.save_total_limit = limit


@contextmanager
def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have one object call `wrapper(method, ...)` in place of one of its methods."""
    own = vars(owner).get(name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update({name: own} if own else {})
