"""The Trainer's private hooks: those that the mixin overrides, and those that a subclass does."""

import inspect
import re
from typing import Any

import transformers
from transformers import Trainer

from orchestrator import CheckpointError

MODEL = frozenset({"save_model", "_save"})
# Each hook that writes files, with the hook that reads them.
STATE = {
    "_save_optimizer_and_scheduler": "_load_optimizer_and_scheduler",
    "_save_scaler": "_load_scaler",
    "_save_rng_state": "_load_rng_state",
}
_SAVES = MODEL | {"_save_checkpoint", *STATE}
_LOADS = {"_load_from_checkpoint", *STATE.values()}
_LOOPS = {"train", "_inner_training_loop"}  # they are given the folder too

TESTED = "transformers>=5.3,<5.28"

# Each with its first parameters, which the mixin passes or takes by position.
_OVERRIDDEN = {
    "_inner_training_loop": "batch_size args resume_from_checkpoint",
    "set_initial_training_values": "args dataloader",
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
    ),
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_scaler": "checkpoint",
    "_run_epoch": "model epoch",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_scaler": "output_dir",
    "_save_rng_state": "output_dir",
    "_load_rng_state": "checkpoint",
    "_load_best_model": "",
    "_push_from_checkpoint": "checkpoint_folder",
    "_finish_current_push": "",
    "_finalize_training": "",
}


def check_overridden_hooks() -> None:
    """Refuse a version of the Trainer that no longer has and calls what the mixin overrides."""
    stock, source = vars(Trainer), inspect.getsource(transformers.trainer)
    called = set(re.findall(r"self\.(\w+)", source))
    for name, expected in _OVERRIDDEN.items():
        if name not in stock or name not in called:
            raise _moved(f"no longer has or calls {name}()")
        found = list(inspect.signature(stock[name]).parameters)[1:]
        if found[: len(expected.split())] != expected.split():
            raise _moved(f"has other parameters for {name}()")


def bases_with(mixin: type, bases: tuple[type, ...]) -> tuple[type, ...]:
    """Put the mixin just before `Trainer`, where each subclass's `super()` arrives."""
    others = [base for base in bases if base is not mixin]
    end = max((at + 1 for at, base in enumerate(others) if issubclass(base, Trainer)), default=0)
    if not end:
        return bases
    return tuple(base for base in (*others[:end], mixin, *others[end:]) if base is not Trainer)


class SubclassHooks:
    """The hooks that a subclass overrides, unless they are known to need no `checkpoint-N`."""

    def __init__(self, trainer: Any) -> None:
        wanted = _SAVES | _LOADS | _LOOPS
        wanted |= {"_load_best_model"} if trainer.args.load_best_model_at_end else set()
        wanted -= {"_save"} if trainer.args.device.type == "xla" else set()  # it is never called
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
                "save_every in place of snapshot_every and snapshot_path."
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


def _moved(how: str) -> CheckpointError:
    return CheckpointError(
        f"the Trainer of transformers {transformers.__version__} {how}, which ManagedSaves relies "
        f"on. Install '{TESTED}', or upgrade ray-checkpoint-orchestrator."
    )
