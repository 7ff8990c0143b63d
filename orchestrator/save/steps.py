"""The work behind each step of a save or an export. No step asks whether it is the main rank."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from urllib.parse import quote

from orchestrator.control.plan import ARRIVE, Plan
from orchestrator.control.session import Job, Session
from orchestrator.errors import CheckpointError, printable
from orchestrator.export.steps import Exporting, ExportRequest
from orchestrator.formats.ours.catalog import CATALOG, shard_name, writer_of
from orchestrator.formats.ours.manifest import MANIFEST, Manifest, Metric
from orchestrator.formats.ours.run import Attempt
from orchestrator.formats.ours.shard import FileDigest, checksum
from orchestrator.libraries.companions import is_peft, learns_prompts
from orchestrator.run.writer import RunWriter
from orchestrator.save.assignment import Offer, Written
from orchestrator.save.capture import Capture, Workspace
from orchestrator.save.plan import TRANSFER, save_plan
from orchestrator.save.reports import Beginning, Committed
from orchestrator.save.reuse import ByteCounts
from orchestrator.save.shard_files import ShardFile
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes
from orchestrator.util.threads import prefetch_map
from orchestrator.util.units import format_size

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class SaveRequest:
    step: int
    sequence: int
    metrics: dict[str, Metric]
    overlap: bool = False


class Save(Job):
    """A save, an export, or both. `call` names it in messages and must match on every rank."""

    def __init__(
        self,
        session: Session,
        call: str,
        workspace: Workspace,
        writer: RunWriter,
        save: SaveRequest | None,
        export: ExportRequest | None,
    ) -> None:
        super().__init__(session)
        self._called_at = time.monotonic()
        self._call = call
        self._workspace = workspace
        self._writer = writer
        self._save = save
        self._export = Exporting(export, writer.next_token()) if export else None
        self._capture = Capture(workspace, only=export.model if export and not save else None)
        self._is_lazy = any(engine.is_lazy for engine in self._capture.engines.values())
        self._tally = ByteCounts()
        self._shards: dict[str, FileDigest] = {}
        self._files: dict[str, FileDigest] = {}
        self._models: dict[str, dict[str, str]] = {}

    def plan(self) -> Plan:
        adapted = [engine for engine in self._capture.engines.values() if is_peft(engine.module)]
        return save_plan(
            self._call,
            f"step-{self._save.step}" if self._save else "export",
            lazy=self._is_lazy,
            adapter=bool(adapted),
            sharded=any(engine.is_sharded for engine in adapted),
            prompts=any(learns_prompts(engine.module) for engine in adapted),
            budget=self._workspace.has_budget,
            export=bool(self._export),
            prune=bool(self._save and self._writer.retention),
        )

    def arrive(self) -> tuple[str, Offer | None] | None:
        return None if self._is_lazy else self._offer()

    def transfer(self) -> tuple[str, Offer | None]:
        self._capture.fetch()
        try:
            return self._offer()
        finally:
            self._workspace.state.drop_host_copies()

    def gather(self) -> None:
        self._accept()
        self._capture.gather()

    def prompt_forward(self) -> None:
        self._capture.run_prompt_encoders()

    def snapshot(self) -> float:
        self._accept()
        self._capture.take_snapshot(overlap=bool(self._save and self._save.overlap))
        return self.carry_on()

    def begin(self) -> Beginning:
        epoch, earlier, exported_from = 0, None, {}
        publishes = bool(self._export and self._export.begin())
        if save := self._save:
            epoch = self._writer.begin(save.step, save.sequence, self.progressing).epoch
            earlier = self._writer.reusable()
        if self._export:
            node = self.session.world.nodes[self.session.rank]
            exported_from[node] = str(self._folder_in(epoch))
        created = datetime.now(UTC).isoformat(timespec="seconds")
        return Beginning(epoch, created, earlier, publishes, exported_from)

    def write_live(self) -> None:
        self._write_images(self._capture.streamed_images())

    def carry_on(self) -> float:
        """Training goes on from here. Reports how long it was held up."""
        self._stall = time.monotonic() - self._called_at
        return self._stall

    def write_shards(self) -> Written:
        capture = self._capture
        self._write_images(capture.held_images())
        tally, self._tally = self._tally, ByteCounts()
        return Written(self._shards, capture.fingerprints(), capture.state_digests(), tally)

    def write_main(self) -> ByteCounts:
        tokenizer_files = self._workspace.tokenizer_files
        files = {CATALOG: self._capture.assignment.catalog, **tokenizer_files}
        for index, model in enumerate(self._capture.engines):
            # The first model's files lie at the top, so the folder itself loads as its adapter.
            prefix = f"model-{quote(model, safe='')}/" if index else ""
            self._models[model] = {name: name for name in tokenizer_files}
            for name, data in self._capture.companion_files(model):
                files[prefix + name] = data
                self._models[model][name] = prefix + name
        for name, data in files.items():
            self._store(name, len(data), partial(iter, [data]))
            self._files[name] = FileDigest(len(data), checksum(data))
        return self._tally

    def commit(self) -> Committed:
        shards, shared_state = self.results["write_shards"]
        if self._save:
            self._writer.check_current(self._attempt(self._beginning.epoch))
        self._check_and_sync(shards)
        save = self._save or SaveRequest(0, 0, {})
        manifest = Manifest(
            step=save.step,
            epoch=self._beginning.epoch,
            sequence=save.sequence,
            created=self._beginning.created,
            metrics=save.metrics,
            nodes=list(self.session.world.nodes),
            parameters=self._capture.assignment.parameters,
            models=self._models,
            shared_state=shared_state,
            shards=shards,
            files=self._files,
            timeline=self.timeline or {},
        )
        if self._export and not self._save:
            (self._folder / MANIFEST).write_atomic(manifest.encode())
            return Committed(str(self._export.request.destination), None)
        self._writer.commit(self._attempt(self._beginning.epoch), manifest)
        size, took = format_size(manifest.size), time.monotonic() - self._called_at
        message = "step %d: %s, stall %.3f s, committed after %.2f s, %s"
        log.info(message, save.step, size, self._stall, took, printable(self._folder))
        return Committed(str(self._folder), save.step)

    def consolidate(self) -> None:
        assert self._export
        if self._beginning.publishes:
            folder = self.session.pool(self._folder, self._beginning.exported_from)
            index = self._disk.index(self.session.rank)
            self._export.consolidate(folder, index, len(self._disk), self.progressing)

    def delete_stale(self) -> None:
        assert self._export
        self._export.delete_stale()

    def publish(self) -> None:
        assert self._export
        self._export.publish(self.progressing)
        log.info("exported %s", printable(self._export.request.destination))

    def prune(self) -> None:
        self._writer.prune(self._attempt(self._beginning.epoch), self.progressing)

    def clean_up(self, failed: bool) -> None:
        del self._capture, self._workspace  # a handle may be kept, and must not keep tensors alive
        if failed and self._export:
            self._export.discard()

    def _offer(self) -> tuple[str, Offer | None]:
        request = self._export.request if self._export else None
        return self._capture.offer(
            merged=request.model if request and request.options.merge else None
        )

    def _accept(self) -> None:
        self._capture.accept(self.results[TRANSFER if self._is_lazy else ARRIVE])

    def _write_images(self, images: Mapping[str, ShardFile]) -> None:
        for kind, image in images.items():
            name = shard_name(self.session.rank, kind)
            self._store(name, image.header.file_size, image.chunks)
            self._shards[name] = image.digest()

    def _store(self, name: str, size: int, chunks: Callable[[], Iterable[Bytes]]) -> None:
        commit = self._beginning.earlier
        earlier = self._writer.run.folder / commit / name if commit else None
        self._tally.store(self._folder / name, earlier, size, lambda: self.progressing(chunks()))

    def _check_and_sync(self, shards: Mapping[str, FileDigest]) -> None:
        on_this_disk = set(self._disk)

        def check(name: str) -> None:
            file = self._folder / name
            if not (file.wait_until_visible() and file.size() == shards[name].size):
                raise CheckpointError(f"{file} was written, but is missing or cut short")

        names = (name for name in shards if writer_of(name) in on_this_disk)
        for _ in self.progressing(prefetch_map(check, names, self._folder.readers(1))):
            pass
        for folder in {(self._folder / name).parent for name in self._files}:
            folder.sync()

    def _attempt(self, epoch: int) -> Attempt:
        assert self._save
        return Attempt(epoch, self._save.sequence, self._save.step, self._writer.run.folder)

    def _folder_in(self, epoch: int) -> Location:
        if self._export and not self._save:
            return self._export.scratch(self._disk[0])
        return self._attempt(epoch).folder

    @property
    def _beginning(self) -> Beginning:
        beginning: Beginning = self.results["begin"]
        return beginning

    @cached_property
    def _folder(self) -> Location:
        return self._folder_in(self._beginning.epoch)

    @property
    def _disk(self) -> list[int]:
        """The ranks that share this rank's storage."""
        world = self.session.world
        return world.disks[world.main_of(self.session.rank)]
