"""The work behind each step of a save or an export. No step asks whether it is the main rank."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote

from orchestrator.control.plan import ARRIVE, Plan
from orchestrator.control.session import Job, Session
from orchestrator.engines.companions import is_peft, learns_prompts
from orchestrator.errors import CheckpointError
from orchestrator.export.layout import Options, lay_out
from orchestrator.export.staging import Staging, new_token
from orchestrator.formats.catalog import CATALOG, shard_name, writer_of
from orchestrator.formats.manifest import MANIFEST, Manifest, Metric
from orchestrator.formats.ours import Checkpoint
from orchestrator.formats.run import Attempt
from orchestrator.formats.shard import Seal, checksum
from orchestrator.jobs.assignment import Offer, Written
from orchestrator.jobs.capture import Capture, Workspace
from orchestrator.jobs.plans import save_plan
from orchestrator.jobs.run_writer import RunWriter
from orchestrator.sizes import format_size
from orchestrator.storage import Location

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class SaveOrder:
    step: int
    sequence: int
    metrics: dict[str, Metric]


@dataclass(frozen=True)
class ExportOrder:
    destination: Location
    model: str
    options: Options


@dataclass(frozen=True)
class Beginning:
    epoch: int
    token: str
    created: str


class Save(Job):
    """A save, an export, or both. `call` names it in messages and must match on every rank."""

    def __init__(
        self,
        session: Session,
        call: str,
        workspace: Workspace,
        writer: RunWriter,
        tokenizer_files: Mapping[str, bytes],
        save: SaveOrder | None,
        export: ExportOrder | None,
    ) -> None:
        super().__init__(session)
        self._call = call
        self._writer = writer
        self._tokenizer_files = tokenizer_files
        self._save = save
        self._export = export
        self._capture = Capture(workspace, only=export.model if export and not save else None)
        self._called_at = time.monotonic()
        self._begun: Staging | None = None
        self._files: dict[str, Seal] = {}
        self._models: dict[str, dict[str, str]] = {}

    def plan(self) -> Plan:
        adapted = [engine for engine in self._capture.engines.values() if is_peft(engine.module)]
        return save_plan(
            self._call,
            adapter=bool(adapted),
            sharded=any(engine.is_sharded for engine in adapted),
            prompts=any(learns_prompts(engine.module) for engine in adapted),
            export=bool(self._export),
            prune=bool(self._save and self._writer.retention),
        )

    def arrive(self) -> tuple[str, Offer | None]:
        export = self._export
        return self._capture.offer(merged=export.model if export and export.options.merge else None)

    def gather(self) -> None:
        self._capture.accept(self.told[ARRIVE])
        self._capture.gather()

    def prompt_forward(self) -> None:
        self._capture.run_prompt_encoders()

    def snapshot(self) -> None:
        self._capture.accept(self.told[ARRIVE])
        self._capture.take_snapshot()
        self._stall = time.monotonic() - self._called_at

    def begin(self) -> Beginning:
        epoch, token = 0, new_token()
        if self._export:
            self._begun = Staging(self._export.destination, token)
            self._begun.begin()
        if save := self._save:
            epoch = self._writer.begin(save.step, save.sequence, self.progressing).epoch
        return Beginning(epoch, token, datetime.now(UTC).isoformat(timespec="seconds"))

    def write_shards(self) -> Written:
        shards = {}
        for kind, image in self._capture.shard_images().items():
            name = shard_name(self.session.rank, kind)
            (self._folder / name).write(self.progressing(image.chunks()))
            shards[name] = image.seal()
        return Written(shards, self._capture.fingerprints, self._capture.state_digests())

    def write_main(self) -> None:
        files = {CATALOG: self._capture.assignment.catalog, **self._tokenizer_files}
        for index, model in enumerate(self._capture.engines):
            # The first model's files lie at the top, so the folder itself loads as its adapter.
            prefix = f"model-{quote(model, safe='')}/" if index else ""
            self._models[model] = {name: name for name in self._tokenizer_files}
            for name, data in self._capture.companion_files(model):
                files[prefix + name] = data
                self._models[model][name] = prefix + name
        for name, data in self.progressing(files.items()):
            (self._folder / name).write([data])
            self._files[name] = Seal(len(data), checksum(data))

    def commit(self) -> str:
        shards, shared_state = self.told["write_shards"]
        on_this_disk = set(self._disk)
        for name, seal in self.progressing(shards.items()):
            file = self._folder / name
            if writer_of(name) in on_this_disk and not (
                file.appears() and file.size() == seal.size
            ):
                raise CheckpointError(f"{file} was written, but is missing or cut short")
        for folder in {(self._folder / name).parent for name in self._files}:
            folder.sync()
        save = self._save or SaveOrder(0, 0, {})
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
        )
        if self._save:
            self._writer.commit(self._attempt, manifest)
            size, took = format_size(manifest.size), time.monotonic() - self._called_at
            message = "step %d: %s, stall %.3f s, committed after %.2f s, %s"
            log.info(message, save.step, size, self._stall, took, self._folder)
        else:
            (self._folder / MANIFEST).write_whole(manifest.encode())
        return str(self._folder if self._save else self._staging.destination)

    def consolidate(self) -> None:
        assert self._export
        model = Checkpoint(self._folder, just_written=True).model(self._export.model)
        self._layout = lay_out(model, self._export.options)
        share = self._layout.share(self._disk.index(self.session.rank), len(self._disk), workers=1)
        for name, chunks in share.items():
            self._staging.write(name, self.progressing(chunks))

    def delete_stale(self) -> None:
        self._staging.delete_stale(self._layout.names)

    def publish(self) -> None:
        self._staging.publish(self._layout.names, self.progressing)
        log.info("exported %s", self._staging.destination)

    def prune(self) -> None:
        self._writer.prune(self._attempt, self.progressing)

    def wind_up(self, failed: bool) -> None:
        del self._capture  # a handle may be kept for long, and must not keep tensors alive
        if failed and self._begun:
            self._begun.discard()

    @property
    def _beginning(self) -> Beginning:
        beginning: Beginning = self.told["begin"]
        return beginning

    @property
    def _attempt(self) -> Attempt:
        assert self._save
        run = self._writer.run.folder
        return Attempt(self._beginning.epoch, self._save.sequence, self._save.step, run)

    @property
    def _staging(self) -> Staging:
        assert self._export
        return Staging(self._export.destination, self._beginning.token)

    @property
    def _folder(self) -> Location:
        return self._attempt.folder if self._save else self._staging.scratch

    @property
    def _disk(self) -> list[int]:
        """The ranks that share this rank's storage."""
        return next(ranks for ranks in self.session.world.disks if self.session.rank in ranks)
