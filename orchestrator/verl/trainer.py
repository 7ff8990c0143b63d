"""verl's synchronous trainer, with one checkpoint for its actor, its critic and its data."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.utils import need_critic
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

from orchestrator import Checkpointer, CheckpointError, list_checkpoints
from orchestrator.storage import locate
from orchestrator.verl import engines, settings
from orchestrator.verl.engines import ACTOR, CRITIC


class OrchestratorTrainer(PPOTrainerSync):
    def __init__(self, config: Any) -> None:
        settings.check(config, need_critic(config))
        config.trainer.v1.trainer_mode = "sync"  # verl takes any other mode for asynchronous
        super().__init__(config)
        self._options = settings.options_of(config, self.use_critic)
        self._exit = ExitStack()

    def init(self) -> None:
        with self._exit:  # a failure here closes the Checkpointer too
            super().init()
            self._exit = self._exit.pop_all()

    def fit(self, agent_loop_manager: Any) -> None:
        with self._exit:  # which waits for the last save
            super().fit(agent_loop_manager)

    def on_step_end(self) -> None:
        if self._options.keys() & {"save_every", "snapshot_every"}:
            self.checkpoints.maybe_save(self.global_steps)
            if self.checkpoints.stopped:
                raise CheckpointError(
                    f"a node is draining, so training stops. Step {self.global_steps} is saved; "
                    "submit the job again."
                )
        super().on_step_end()

    def _save_checkpoint(self) -> None:
        self.checkpoints.save(self.global_steps)

    def _load_checkpoint(self) -> None:
        trainer = self.config.trainer
        groups = [self.actor_rollout_wg, *([self.critic_wg] if self.use_critic else [])]
        self._workers = [*{worker: None for group in groups for worker in group.workers}]
        has_scaler = any(self._on_workers(engines.attach_engines))
        state = {"loader": self.train_dataloader}
        if controller := getattr(self, "kl_ctrl_in_reward", None):
            state["kl"] = vars(controller)
        self.checkpoints = self._exit.enter_context(
            Checkpointer(
                trainer.default_local_dir,
                workers=self._workers,
                state=state,
                tokenizer=self.processor or self.tokenizer,
                on_commit=self._on_commit if trainer.get("checkpoint_callback_class") else None,
                **self._options,
            )
        )
        self.global_steps = 0 if trainer.resume_mode == "disable" else self._restore(has_scaler)
        self._on_workers(engines.place_optimizers)

    def _restore(self, has_scaler: bool) -> int:
        trainer = self.config.trainer
        source = trainer.resume_from_path if trainer.resume_mode == "resume_path" else None
        source = source or _newest_of_verl(trainer.default_local_dir)
        if not (source and ACTOR in (folder := locate(source)).names()):
            return self.checkpoints.restore(source)
        sources = {name: str(folder / name) for name in (ACTOR, *[CRITIC] * self.use_critic)}
        skip = ["scaler"] * has_scaler  # verl does not save it
        step = self.checkpoints.restore(sources, resume=True, skip=skip)
        if self.checkpoints.restored and self.checkpoints.restored.path in sources.values():
            position = io.BytesIO((folder / "data.pt").read())
            self.train_dataloader.load_state_dict(torch.load(position, weights_only=True))
        return step

    def _on_commit(self, commit: Any) -> None:
        self.checkpoint_callback.on_save(
            trainer=self, global_step=commit.step, checkpoint_dir=commit.path, async_save=False
        )

    def _on_workers(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call the function on each worker's event loop, where verl's own methods run."""
        calls = [worker.execute_with_func_generator.remote(function) for worker in self._workers]
        return [call.future().result() for call in calls]


register_trainer(settings.MODE)(OrchestratorTrainer)


_open_legacy = RayPPOTrainer.__init__


@wraps(_open_legacy)
def _open_legacy_unless_chosen(self: Any, config: Any, *others: Any, **keywords: Any) -> None:
    """verl's legacy trainer has no hook. It would ignore our mode, and start again from step 0."""
    settings.check_is_not_chosen(config)
    _open_legacy(self, config, *others, **keywords)


RayPPOTrainer.__init__ = _open_legacy_unless_chosen


def _newest_of_verl(run: str) -> str | None:
    """Find verl's own newest checkpoint, unless the run has gone on from it."""
    if not (theirs := find_latest_ckpt_path(str(locate(run)))):
        return None
    ours = [commit.step for commit in list_checkpoints(run) if not commit.is_abandoned]
    if ours and int(theirs.rpartition("_")[2]) > ours[-1]:
        raise CheckpointError(
            f"verl's own {theirs} is newer than step {ours[-1]}, which the plug-in saved there. To "
            "go on from it, name a new trainer.default_local_dir, and set "
            f"trainer.resume_mode=resume_path trainer.resume_from_path={theirs}"
        )
    return None if ours else str(theirs)
