"""Checks that the Trainer still has the private steps that the mixin overrides, and takes them."""

import inspect
from collections.abc import Iterator
from types import CodeType

import transformers

from orchestrator import CheckpointError

TESTED = "transformers>=5.3,<5.28"

# Each with its first parameters, which the mixin passes or takes by position.
_STEPS = {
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
    "_finalize_training": "",
}


def check_seams() -> None:
    stock = vars(transformers.Trainer)
    called = {name for method in stock.values() for name in _names_in(method)}
    for name, expected in _STEPS.items():
        if name not in stock or name not in called:
            raise _moved(f"no longer has or calls {name}()")
        found = list(inspect.signature(stock[name]).parameters)[1:]
        if found[: len(expected.split())] != expected.split():
            raise _moved(f"has other parameters for {name}()")


def _names_in(method: object) -> Iterator[str]:
    if inspect.isfunction(method):
        method = inspect.unwrap(method).__code__
    if isinstance(method, CodeType):
        yield from method.co_names
        for constant in method.co_consts:
            yield from _names_in(constant)


def _moved(how: str) -> CheckpointError:
    return CheckpointError(
        f"the Trainer of transformers {transformers.__version__} {how}, which ManagedSaves relies "
        f"on. Install '{TESTED}', or upgrade ray-checkpoint-orchestrator."
    )
