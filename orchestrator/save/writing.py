"""The steps that write a rank's files."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.control.dag import TRAINING
from orchestrator.control.plan import In, Output, PlanBuilder
from orchestrator.formats.ours.manifest import NonFinite
from orchestrator.run.writer import Target
from orchestrator.save.comparing import Unequal
from orchestrator.save.describing import Rendered
from orchestrator.save.files import ShardFile, SmallFile, store
from orchestrator.save.reports import StoredFiles, Written
from orchestrator.save.snapshot import LiveShards, Snapshot
from orchestrator.state.divergence import find_non_finite
from orchestrator.tensors.info import ParameterCount
from orchestrator.util.lease import Leased
from orchestrator.util.threads import prefetch_map, spawn


@dataclass(frozen=True)
class Streamed:
    """Under a memory budget: what was written while training waited, and how long it did."""

    files: StoredFiles
    non_finite: NonFinite
    stall: float = 0


@dataclass(frozen=True)
class SmallFiles:
    files: StoredFiles
    models: dict[str, dict[str, str]]  # as in the manifest, like the next
    parameters: ParameterCount


def add_streaming(
    plan: PlanBuilder,
    unbuffered: Output[LiveShards] | None,
    target: In[Target],
    after: Sequence[Output[object]] = (),
) -> Output[Streamed] | None:
    """Add the steps that write what a memory budget has no room for, while training waits."""
    if not unbuffered:
        return None
    stored = plan.step(write_live, unbuffered, target, after=after)
    return plan.step(resume_training, unbuffered, stored, name="carry_on", thread=TRAINING)


def write_live(shards: LiveShards, target: Target) -> Streamed:
    return Streamed(_store_all(shards.files, target), find_non_finite(shards.tensors))


def resume_training(shards: LiveShards, streamed: Streamed) -> Streamed:
    """Hold up training until `write_live` is done, and record the stall."""
    return replace(streamed, stall=time.monotonic() - shards.called_at)


def write_shards(
    leased: Leased[Snapshot], target: Target, streamed: Streamed | None, unequal: Unequal
) -> Written:
    """Write this rank's shards, and meanwhile look for values that are not finite."""
    with leased.lease() as snapshot:
        streamed = streamed or Streamed(StoredFiles({}), {}, snapshot.stall)
        checking = spawn(partial(snapshot.scan, streamed.non_finite))
        files = StoredFiles.join([streamed.files, _store_all(snapshot.shards, target)])
        return snapshot.report(files, streamed.stall, checking.result(), unequal)


def write_main(leased: Leased[Snapshot], rendered: Rendered | None, target: Target) -> SmallFiles:
    """Write the small files: the catalog, configs, adapters and the tokenizer."""
    with leased.lease() as snapshot:
        files, models = snapshot.describe(rendered)
        return SmallFiles(_store_all(files, target), models, snapshot.assignment.parameters)


def _store_all(files: Mapping[str, ShardFile | SmallFile], target: Target) -> StoredFiles:
    def linked_bytes(name: str) -> int:
        earlier, file = target.previous and target.previous / name, files[name]
        return file.size if store(file, target.folder / name, earlier, target.link_depth) else 0

    reused = sum(prefetch_map(linked_bytes, files, target.folder.readers(1)))
    return StoredFiles({name: file.digest() for name, file in files.items()}, reused)
