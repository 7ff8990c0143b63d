"""The plan of `publish`, and the steps in which each rank compares and writes its files."""

from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.control.dag import from_first_rank
from orchestrator.control.plan import Plan, PlanBuilder, combine
from orchestrator.control.world import FIRST, RankInfo
from orchestrator.errors import CheckpointError
from orchestrator.formats.containers.safetensors import tensors_in
from orchestrator.formats.ours.catalog import CATALOG, FILE_KINDS, shard_name
from orchestrator.formats.ours.checkpoint import STATE
from orchestrator.formats.ours.run import SaveAttempt
from orchestrator.formats.published.chain import Link
from orchestrator.formats.published.versions import Publication, Version, stored_name
from orchestrator.publish.casting import CastShard
from orchestrator.publish.choosing import Begun, Choice, Compared, Narrowing, choose
from orchestrator.publish.copies import Copies, Updated
from orchestrator.publish.describing import Described, describe
from orchestrator.publish.writer import VersionWriter
from orchestrator.run.writer import Target
from orchestrator.save.buffer import LivePiece
from orchestrator.save.capture import CaptureRequest
from orchestrator.save.commit import Contents, make_manifest
from orchestrator.save.comparing import Unequal
from orchestrator.save.describing import Rendered, add_describing
from orchestrator.save.exporting import ExportArguments
from orchestrator.save.files import SmallFile
from orchestrator.save.plan import add_snapshot
from orchestrator.save.reports import Outcome, Scanned, StoredFiles
from orchestrator.save.snapshot import LiveShards, Snapshot, add_fingerprints
from orchestrator.save.writing import SmallFiles
from orchestrator.storage.base import COPY_BYTES, Bytes
from orchestrator.tensors.derived import cast
from orchestrator.tensors.pieces import read_raw
from orchestrator.tensors.regions import Box
from orchestrator.util.lease import Leased
from orchestrator.util.threads import prefetch_map
from orchestrator.util.units import format_size
from orchestrator.util.waiting import track_progress


class Files(NamedTuple):
    """One rank's files of a version, before they are written."""

    updated: dict[str, Updated]
    report: Compared


@dataclass(frozen=True)
class PublishRequest:
    rank: RankInfo
    step: int
    arguments: ExportArguments
    is_adapter: bool
    writer: VersionWriter
    copies: Copies

    def describe(self, leased: Leased[Snapshot], rendered: Rendered | None) -> Described | None:
        """Every rank has this step, so that rank 0 can go on to `compare` with its result."""
        is_first = self.rank.index == 0
        return describe(self.arguments, self.is_adapter, leased, rendered) if is_first else None

    def compare(
        self,
        leased: Leased[Snapshot],
        begun: Begun,
        narrowing: Narrowing | None,
        described: Described | None,
        unequal: Unequal,
    ) -> Files:
        """Cast this rank's pieces, and make the patches from the last version's."""
        assert narrowing
        self._check_sees_destination(begun)
        self.copies.begin(begun.base.sequence if begun.base else None)
        with leased.lease() as snapshot:
            files = self._update_shards(snapshot, narrowing)
            shards = StoredFiles({name: file.digest for name, file in files.items()})
            written = snapshot.report(shards, snapshot.stall, Scanned({}, {}), unequal)
        for name, data in described.files.items() if described else ():
            files[name] = self.copies.update_file(name, data, SmallFile(data).digest())
        self.copies.end(begun.sequence, files)
        sizes = {name: len(file.data) for name, file in files.items()}
        patches = {name: file.patch_digest() for name, file in files.items() if file.patch}
        replaced = [name for name, file in files.items() if file.patch is None]
        return Files(files, Compared(written, begun, narrowing.dtype, sizes, patches, replaced))

    def version(self, begun: Begun, choice: Choice) -> Version:
        position, home = (begun.generation, begun.sequence), self.arguments.destination
        return Version(*position, self.step, begun.publisher, choice.is_full, home)

    def write(self, files: Files, choice: Choice, version: Version) -> None:
        due: dict[str, list[Bytes]] = {}
        for name, (data, _, patch) in files.updated.items():
            if choice.is_full or patch is None:
                starts = range(0, len(data), COPY_BYTES)
                due[stored_name(name)] = [data.data[at : at + COPY_BYTES] for at in starts]
            if choice.has_patches and patch:
                due[stored_name(name, is_patch=True)] = patch

        def write(name: str) -> None:
            (version.folder / name).write(track_progress(due[name]))

        deque(prefetch_map(write, due, version.folder.readers(1)), maxlen=0)

    def commit_version(
        self, described: Described | None, files: Files, choice: Choice, version: Version
    ) -> Outcome:
        assert described and choice.ranks and choice.published
        digests = StoredFiles({name: files.updated[name].digest for name in described.files})
        models = {self.arguments.model: {name: name for name in described.files if name != CATALOG}}
        contents = Contents(choice.ranks, SmallFiles(digests, models, described.parameters))
        attempt = SaveAttempt(version.generation, version.sequence, self.step, version.home)
        target = replace(Target.scratch(version.home), attempt=attempt)
        manifest = make_manifest(self.rank, target, contents, None, {})
        manifest = replace(manifest, published=choice.published)
        self.writer.commit(version, Link(version.folder, manifest, choice.published))
        return Outcome(str(version.folder))

    def _update_shards(self, snapshot: Snapshot, narrowing: Narrowing) -> dict[str, Updated]:
        by_file: dict[str, list[LivePiece]] = defaultdict(list)
        for piece in snapshot.pieces:
            if info := narrowing.apply(piece.info):
                name = shard_name(self.rank.index, FILE_KINDS[info.role])
                by_file[name].append(piece._replace(info=info))
        files = {n: self.copies.update_shard(n, CastShard(pieces)) for n, pieces in by_file.items()}
        name = shard_name(self.rank.index, STATE)  # with the modules' extra state
        if not self.is_adapter and (state := snapshot.shards.get(name)):
            data = b"".join(map(bytes, state.chunks()))
            for entry, tensor in tensors_in(name, data).items():  # readers cast these, so try it
                read_raw(
                    cast(tensor, narrowing.dtype, entry.partition(":")[2]), Box.whole(tensor.shape)
                )
            files[name] = self.copies.update_file(name, data, state.digest())
        return files

    def _check_sees_destination(self, begun: Begun) -> None:
        folder = self.arguments.destination
        if folder.is_node_local and not Publication(folder).has_generation(begun.generation):
            raise CheckpointError(
                f"{folder} is not the folder that {self.rank.world.label([0])} sees under that "
                "path. Publish to a bucket, or to storage that every node mounts."
            )


def publish_plan(call: str, wanted: CaptureRequest, request: PublishRequest) -> Plan[Outcome]:
    plan, writer = PlanBuilder(call, label="publish"), request.writer
    snapshot, _, unbuffered = add_snapshot(plan, request.rank, wanted)
    fits = [plan.step(check_budget, unbuffered)] if unbuffered else []
    begun = plan.decide(from_first_rank, plan.step(writer.begin, on=FIRST, after=[snapshot, *fits]))
    described = plan.step(request.describe, snapshot, add_describing(plan, request.rank, snapshot))
    narrowing = plan.decide(from_first_rank, described.map(lambda own: own and own.narrowing))
    unequal = add_fingerprints(plan, snapshot)
    files = plan.step(request.compare, snapshot, begun, narrowing, described, unequal)
    choice = plan.decide(choose, files.map(lambda files: files.report))
    version = combine(request.version, begun, choice)
    written = plan.step(request.write, files, choice, version)
    committed = plan.step(
        request.commit_version, described, files, choice, version, on=FIRST, after=[written]
    )
    outcome = plan.decide(from_first_rank, committed)
    plan.step(writer.prune, version, on=FIRST, after=[committed])
    return plan.build(outcome)


def check_budget(unbuffered: LiveShards) -> None:
    if unbuffered.files:
        size = format_size(sum(file.size for file in unbuffered.files.values()))
        raise CheckpointError(f"{size} of this rank's weights do not fit memory_budget; raise that")
