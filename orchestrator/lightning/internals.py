"""Lightning's private parts. It comes as two packages, so they are found by the trainer at hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from orchestrator import CheckpointError

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_NEEDED = (
    "fit_loop._load_combined_loader_states",
    "fit_loop._restart_stage",
    "fit_loop.on_advance_end",
    "fit_loop.on_advance_start",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.on_run_start",
    "_checkpoint_connector._loaded_checkpoint",
    "_signal_connector._original_handlers",
)


# At import, so that this error comes before that of a missing torchmetrics.
_BASES = [import_module(name).Callback for top, name in _PACKAGES.items() if find_spec(top)]
if not _BASES:
    raise CheckpointError("orchestrator.lightning needs Lightning: pip install lightning")
Callback: Any = type("Callback", tuple(_BASES), {})  # for the trainers of either package


def module_of(trainer: Any, name: str) -> Any:
    top = type(trainer.fit_loop.epoch_progress).__module__.partition(".")[0]
    return import_module(f"{_PACKAGES[top]}.{name}".rstrip("."))


def check_internals(trainer: Any) -> None:
    for path in _NEEDED:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise CheckpointError(
                f"ManagedCheckpoint needs Trainer.{path}, which Lightning "
                f"{module_of(trainer, '').__version__} lacks. Install 'lightning>=2.5.6,<2.7'."
            ) from None


def are_whole(trainer: Any) -> bool:
    """Whether the weights are unsharded. Hooks never see sharded ones, which need gathering."""
    wrapped = trainer.strategy.model
    return wrapped is trainer.lightning_module or isinstance(wrapped, DistributedDataParallel)


@contextmanager
def around(loop: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have the loop call `wrapper(method, ...)` in place of one of its methods."""
    setattr(loop, name, partial(wrapper, getattr(loop, name)))
    try:
        yield
    finally:
        delattr(loop, name)
