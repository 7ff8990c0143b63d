"""The plan that opens a Checkpointer: which ranks really see the same storage?"""

import logging
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from orchestrator.context import RankContext
from orchestrator.control import runner
from orchestrator.control.dag import (
    ARRIVE,
    TRAINING,
    Decision,
    DecisionContext,
    from_all_ranks,
    from_first_rank,
)
from orchestrator.control.models import Traits, check_models, join_traits
from orchestrator.control.plan import Plan, PlanBuilder, combine
from orchestrator.control.session import Session
from orchestrator.control.world import FIRST, MAIN, RankInfo, World
from orchestrator.errors import (
    CheckpointError,
    CheckpointWarning,
    describe,
    printable,
)
from orchestrator.formats.ours.generations import Job
from orchestrator.formats.ours.run import CONTROL, Run
from orchestrator.formats.published.versions import Publication
from orchestrator.run.experts import ExpertSamples, check_experts
from orchestrator.storage import (
    Address,
    Location,
    locate_for_writing,
    new_token,
    path_on_other_nodes,
)
from orchestrator.tiers.inventory import RunSettings
from orchestrator.tiers.local.opening import LocalDisks, SnapshotRoot, open_disks_plan
from orchestrator.tiers.retention import Retention
from orchestrator.util.waiting import shortcut

T = TypeVar("T")
Prepare = Callable[[RankInfo], tuple[T, "Introduction"]]

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class StorageOptions:
    """Where a run lies, and how its files are written."""

    run: Location
    elsewhere: str  # its path on other nodes
    is_shared: bool
    replicates: bool
    reuses: bool
    snapshot_root: SnapshotRoot | None = None

    @classmethod
    def parse(
        cls,
        path: Address,
        is_shared: bool,
        replicate: bool,
        reuse: bool,
        snapshot_path: Address | None,
    ) -> "StorageOptions":
        if replicate and is_shared:
            raise CheckpointError(
                "replicate=True is for node-local disks; pass shared_storage=False with it"
            )
        flags = bool(is_shared), bool(replicate), bool(reuse)
        run = locate_for_writing(path)
        root = None if snapshot_path is None else SnapshotRoot.parse(snapshot_path, run)
        return cls(run, path_on_other_nodes(path), *flags, root)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker parses the paths anew, since `~` and links may lead elsewhere on its node."""
        root = self.snapshot_root and self.snapshot_root.elsewhere
        return self.parse, (self.elsewhere, self.is_shared, self.replicates, self.reuses, root)


class Introduction(NamedTuple):
    """What a rank says of itself."""

    samples: ExpertSamples
    devices: str  # where its models are
    settings: tuple[object, ...]  # that must be alike, such as the steps that each rank counts
    models: Mapping[str, Traits] = {}


class Probe(NamedTuple):
    """An empty file that a main rank has put into the run, for the others to look for."""

    token: str
    run: str  # as that rank's node calls it
    is_first: bool  # in a run that had nothing
    is_placed: bool = True  # not in a run that can only be read

    def file_in(self, run: Location) -> Location:
        return run / CONTROL / f"probe-{self.token}"


@dataclass(frozen=True)
class OpenedRun:
    mains: tuple[int, ...]  # as in `World`. Nodes may turn out to share a disk after all.
    folders: dict[str, str]  # the run's path, by node
    token: str
    job: Job
    elsewhere: str  # as rank 0 has it
    is_new: bool
    timeout: float
    is_writable: bool
    models: Mapping[str, Traits]  # of a driver and its workers, and otherwise none
    local: LocalDisks | None = None  # with a `snapshot_path`

    def pooled(self, rank: RankInfo, storage: StorageOptions) -> Run:
        """Return the run as all nodes together have it."""
        return Run(rank.disks.pool(storage.run, self.folders, storage.elsewhere))

    def settings(
        self, storage: StorageOptions, retention: Retention, has_hook: bool
    ) -> RunSettings:
        is_shared = storage.is_shared or not storage.run.is_node_local
        return RunSettings(
            self.elsewhere, self.folders, is_shared, retention, self.job, has_hook, self.timeout
        )


def open_run(
    context: RankContext,
    storage: StorageOptions,
    timeout: float,
    step_timeout: float | None,
    prepare: Prepare[T],
) -> tuple[Session, T, OpenedRun]:
    world, run, session = World(context.nodes, workers=context.workers), storage.run, None
    world = world if storage.is_shared else world.with_a_disk_per_node()
    try:
        session = context.open_session(world, str(run), timeout, step_timeout)
        plan = open_plan(session.rank, run, storage.elsewhere, timeout, prepare)
        prepared, opened = runner.run(session, plan)
        if opened.mains != world.mains:
            session.leave("has found that nodes share a disk")
            world = replace(world, mains=opened.mains)
            session = context.open_session(world, str(run), timeout, step_timeout)
        if root := storage.snapshot_root:
            opened = replace(opened, local=_open_disks(session, storage, opened, root))
    except BaseException as error:
        reason = f"could not open the Checkpointer: {describe(error)}"
        if session:
            session.leave(reason)
        context.release(reason)
        raise
    if storage.replicates and len(session.rank.world.disks) == 1 and context.rank == 0:
        note = "replicate=True makes no copies, since all ranks write to the same disk"
        warnings.warn(note, CheckpointWarning, stacklevel=5)
    return session, prepared, opened


def _open_disks(
    session: Session, storage: StorageOptions, opened: OpenedRun, root: SnapshotRoot
) -> LocalDisks:
    rank, own = session.rank, Run(storage.run) if opened.is_writable else None
    pooled = partial(opened.pooled, rank, storage)
    return runner.run(session, open_disks_plan(rank, own, pooled, opened.elsewhere, root))


def open_plan(
    rank: RankInfo, run: Location, elsewhere: str, timeout: float, prepare: Prepare[T]
) -> Plan[tuple[T, OpenedRun]]:
    """If `prepare` fails on one rank, it does on all. `elsewhere` is the run on other nodes."""
    plan = PlanBuilder(f"Checkpointer({rank.disks.format_path(run)})")
    prepared = plan.step(prepare, rank, name=ARRIVE, thread=TRAINING)
    models = plan.decide(check_ranks, prepared.map(itemgetter(1)))
    placed = plan.step(place_probe, run, on=MAIN, after=[models])
    plan.on_end(partial(remove_probe, run), placed)
    probes = plan.decide(from_all_ranks, placed)
    found = plan.decide(from_all_ranks, plan.step(find_probe, rank, run, probes, timeout))
    read = partial(read_generation, rank, run, elsewhere, timeout)
    opened = plan.step(read, probes, found, models, name="read_generation", on=FIRST)
    return plan.build(
        combine(lambda a, b: (a[0], b), prepared, plan.decide(from_first_rank, opened))
    )


def check_ranks(
    reports: Mapping[int, Introduction], context: DecisionContext
) -> Decision[Mapping[str, Traits]]:
    for rank, own in reports.items():
        if own.settings != reports[0].settings:
            raise CheckpointError(
                f"ranks 0 and {rank} differ in save_every, snapshot_every, snapshot_path or "
                "step_timeout; give all the same"
            )
    models, world = {rank: own.models for rank, own in reports.items()}, context.world
    check_models(models, world)
    check_experts({rank: own.samples for rank, own in reports.items()})
    return Decision(join_traits(models, world) if world.workers else {})


def place_probe(run: Location) -> Probe:
    # Listing comes first, because some object stores create a missing bucket on a write.
    if (is_first := not run.names()) and run.is_file():
        raise CheckpointError(f"{run} is a file; a run needs a folder")
    if not is_first and Publication(run).exists():
        raise CheckpointError(f"{run} holds published weights; a run needs a folder of its own")
    probe = Probe(new_token(), str(run), is_first)
    try:
        run.check_mount()
        check = _check_can_delete if run.is_local else _check_can_fence
        check(probe._replace(token=new_token()).file_in(run))
        probe.file_in(run).write([])
    except (OSError, CheckpointError) as error:
        if not Run(run).commits():
            raise
        log.warning(printable(f"{run} can be restored from, but not saved to ({describe(error)})"))
        return probe._replace(is_placed=False)
    return probe


def _check_can_delete(file: Location) -> None:
    """On a mount, even a commit has a temporary file to get rid of."""
    file.write([])
    try:
        file.remove()
    except PermissionError as error:
        raise CheckpointError(
            f"files in {file.parent} cannot be deleted ({error.strerror}). If this is Mountpoint "
            "for S3, mount it with --allow-delete, or name the run as s3://bucket/folder."
        ) from error


def _check_can_fence(file: Location) -> None:
    """Raise unless the store can claim a file, and then lists it. Fencing relies on both."""
    try:
        if not (file.claim() and file.name in file.parent.names()):
            raise CheckpointError(f"{file} was written, but is not listed; use another store")
    finally:
        with shortcut():
            file.parent.remove_files([file.name])


def remove_probe(run: Location, probe: Probe) -> None:
    if probe.is_placed:
        probe.file_in(run).remove()


def find_probe(rank: RankInfo, run: Location, probes: Mapping[int, Probe], timeout: float) -> int:
    """The first main rank whose probe this rank sees."""
    own, main = probes[rank.main], "the driver" if rank.world.workers else "the main rank"
    if not (own.file_in(run).wait_until_visible(timeout / 2) if own.is_placed else run.names()):
        raise CheckpointError(
            f"{run} is not the folder that {main} sees under that path. "
            "Use storage that every node mounts, or pass shared_storage=False."
        )
    seen = set((run / CONTROL).names())
    return min([rank.main, *(m for m, probe in probes.items() if probe.file_in(run).name in seen)])


def read_generation(
    rank: RankInfo,
    run: Location,
    elsewhere: str,
    timeout: float,
    probes: Mapping[int, Probe],
    found: Mapping[int, int],
    models: Mapping[str, Traits],
) -> OpenedRun:
    mains = tuple(found[main] for main in rank.world.mains)
    folders = {rank.world.nodes[main]: probe.run for main, probe in probes.items()}
    pooled = Run(rank.disks.pool(run, folders, elsewhere))
    job = Job(pooled.latest_generation(), time.time_ns())
    is_new = not job.generation_seen and any(probe.is_first for probe in probes.values())
    is_writable = all(probe.is_placed for probe in probes.values())
    token = probes[0].token
    return OpenedRun(mains, folders, token, job, elsewhere, is_new, timeout, is_writable, models)
