"""One model of one checkpoint, with the training state that goes with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_names, reading
from orchestrator.export.asking import check_complete
from orchestrator.export.selection import select
from orchestrator.formats.detect import checkpoints_of, is_ours, open_resolved
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.foreign.progress import SavedOptimizer
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.manifest import MANIFEST
from orchestrator.reading import optimizers
from orchestrator.restore.upgrade import open_state
from orchestrator.storage import Location
from orchestrator.tensors.devices import load
from orchestrator.tensors.regions import Box


class NotThereError(CheckpointError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote it


class Opened:
    def __init__(
        self, path_chain: Sequence[Location], model: str | None, option: str = "model="
    ) -> None:
        self.place = path_chain[-1]
        own = checkpoints_of(self.place)[0] if is_ours(self.place) else None
        self.checkpoint = own and Checkpoint(own, hold=True)
        self.source = self.checkpoint.as_source() if self.checkpoint else open_resolved(path_chain)
        self.model = select(self.source, model, option)
        check_complete(self.source)

    @contextmanager
    def verified(self) -> Iterator[None]:
        """Around every read."""
        try:
            with reading():
                yield
                self.source.verify_reads()
        except DamageError:
            if self.checkpoint and not (self.place / MANIFEST).is_file():
                raise CheckpointError(
                    f"{self.place} was deleted while it was read. Have the job keep more "
                    "checkpoints, with keep_last."
                ) from None
            raise

    @cached_property
    def step(self) -> int | None:
        with self.verified():
            return progress.step_of(self.source)

    @cached_property
    def optimizers(self) -> list[SavedOptimizer]:
        """Those that train the model, with its names for their parameters."""
        with self.verified():
            if self.checkpoint:
                return optimizers.of_ours(self.checkpoint, self.model)
            return optimizers.of_another_tool(self.source, self.model)

    @property
    def state_names(self) -> list[str]:
        return (
            open_state(self.checkpoint).under("state/") if self.checkpoint else [*self.source.state]
        )

    def state(self, name: str) -> Any:
        """Where it differed by rank, the first one's."""
        with self.verified():
            if self.checkpoint and name in self.state_names:
                documents = open_state(self.checkpoint)
                return documents.read(key := f"state/{name}", [*documents.versions(key), 0][0])
            if len(named := progress.entries_named(self.source, name)) == 1:
                return loaded(named[0])
        names = format_names(self.state_names) or "none"
        raise NotThereError(f"{self.place} has no state {name!r}; it has: {names}")


def loaded(value: Any) -> Any:
    return trees.map_tensors(lambda tensor: load(tensor, Box.whole(tensor.shape)), value)
