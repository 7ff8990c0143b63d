"""What a subclass of the Trainer saves and loads in methods of its own."""

from typing import Any

from transformers import Trainer

from orchestrator import CheckpointError

MODEL = frozenset({"save_model", "_save"})
# Each step that writes files, with the step that reads them.
STATE = {
    "_save_optimizer_and_scheduler": "_load_optimizer_and_scheduler",
    "_save_scaler": "_load_scaler",
    "_save_rng_state": "_load_rng_state",
}
_SAVES = MODEL | {"_save_checkpoint", *STATE}
_LOADS = {"_load_from_checkpoint", *STATE.values()}
_LOOPS = {"train", "_inner_training_loop"}  # they are given the folder too


def bases_with(mixin: type, bases: tuple[type, ...]) -> tuple[type, ...]:
    """Puts the mixin just before `Trainer`, where each subclass's `super()` arrives."""
    others = [base for base in bases if base is not mixin]
    end = max((at + 1 for at, base in enumerate(others) if issubclass(base, Trainer)), default=0)
    if not end:
        return bases
    return tuple(base for base in (*others[:end], mixin, *others[end:]) if base is not Trainer)


class OwnSteps:
    """The steps that a trainer overrides, unless they are known to need no `checkpoint-N`."""

    def __init__(self, trainer: Any) -> None:
        wanted = _SAVES | _LOADS | _LOOPS
        wanted |= {"_load_best_model"} if trainer.args.load_best_model_at_end else set()
        found = {
            name
            for owner in (trainer, *type(trainer).__mro__)
            for name, method in vars(owner).items()
            if name in wanted and not _needs_no_folder(trainer, name, method)
        }
        self.names = found if found & _SAVES else found - _LOOPS
        self.reads_folder = bool(self.names & (_LOADS | _LOOPS))
        self.writes_model = bool(self.names & MODEL)
        self.writes_model_itself = "_save" in self.names  # in place of an export
        self.state_savers = [save for save, load in STATE.items() if self.names & {save, load}]
        self._owner = type(trainer).__name__

    def check(self, is_remote: bool, takes_snapshots: bool) -> None:
        fault = f"{self._owner} has its own {', '.join(sorted(self.names))}, which need"
        if self.names and is_remote:
            raise CheckpointError(
                f"{fault} checkpoint-N folders, and an object store has none. Use an output_dir "
                "on a disk or a mount."
            )
        if self.reads_folder and takes_snapshots:
            raise CheckpointError(
                f"{fault} a checkpoint-N folder to resume from, and a snapshot has none. Use "
                "save_every in place of snapshot_every."
            )


def _needs_no_folder(trainer: Any, name: str, method: Any) -> bool:
    match (getattr(method, "__module__", None) or "").partition(".")[0]:
        case "orchestrator" | "transformers":
            return True
        case "trl":  # all but these write only a model card, beside the folders
            is_adaptive = getattr(trainer, "use_adaptive_entropy", False)
            return not (is_adaptive or hasattr(trainer, "rollout_worker"))
        case "sentence_transformers":  # they call the model's `save_pretrained`, as an export does
            return name in ("_save", "_load_from_checkpoint")
    return False
