"""One rank's parts of a Checkpointer, put together. A driver's workers each have these too."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from orchestrator.context import RankContext
from orchestrator.control.session import Session
from orchestrator.control.world import CALLERS, RankInfo, World
from orchestrator.errors import CheckpointError
from orchestrator.launchers import alone, find_reporter
from orchestrator.options import Options
from orchestrator.publish.publisher import Publisher
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.plan import Restorer, Result
from orchestrator.run.calls import Calls
from orchestrator.run.hooks import CommitHook
from orchestrator.run.opening import Introduction, open_run
from orchestrator.run.policy import Policy
from orchestrator.run.reporting import CommitReports
from orchestrator.run.rollbacks import RollbackWatch
from orchestrator.run.schedule import Schedule
from orchestrator.run.sigterm import Sigterm
from orchestrator.run.writer import RunWriter
from orchestrator.save.exporting import ExportArguments
from orchestrator.save.handle import Handle
from orchestrator.save.local import LocalSnapshots
from orchestrator.save.memory import MemorySnapshots
from orchestrator.save.saver import NO_TIER, Saver
from orchestrator.save.tier import SnapshotTier
from orchestrator.save.workspace import Workspace, open_workspace
from orchestrator.state.given import Given
from orchestrator.tiers.local.folder import NodeFolder


class RankCheckpointer:
    def __init__(
        self,
        context: RankContext,
        options: Options,
        given: Mapping[str, Given],
        tokenizer: Any = None,
        tell_workers: Callable[..., None] = lambda method, *arguments: None,
    ) -> None:
        """Meet the other ranks. `tell_workers` has a driver's workers make the same call."""
        storage, timeout = options.storage, options.timeout
        schedule = Schedule(options.save_every, options.snapshot_every)
        has_disks = bool(storage.snapshot_root)

        def prepare(rank: RankInfo) -> tuple[Workspace, Introduction]:
            if schedule.has_snapshots and not (has_disks or context.agents):
                raise CheckpointError(f"snapshot_every needs a place for snapshots. {NO_TIER}")
            alike = (*schedule.steps, has_disks, options.step_timeout)
            return open_workspace(given, tokenizer, options.staging, alike, rank)

        session, workspace, opened = open_run(
            context, storage, timeout, options.step_timeout, prepare
        )
        workspace.state.job_models = opened.models if context.workers else None
        self.context, self.session, self.workspace = context, session, workspace
        self.hook = CommitHook(options.on_commit if context.rank == 0 else None)
        self._tell_workers, self._closing = tell_workers, ExitStack()
        is_driver = bool(context.workers) and context.rank == 0
        is_worker = bool(context.workers) and not is_driver
        self.calls = Calls(context.rank == 0, is_worker, session.clock)
        writer = RunWriter.of(session.rank, storage, opened, options.retention, self.hook)
        callers = len(session.rank.world.groups[CALLERS])
        reporter = find_reporter(callers) if options.reports and not is_worker else None
        self._reports = CommitReports(
            reporter,
            None if is_driver else session,
            opened.elsewhere,
            workspace.state.torch_optimizers,
        )
        self._run = storage.run
        self.policy = Policy(
            self._session_of_driver() if is_driver else session,
            context,
            schedule,
            self.hook,
            RollbackWatch(writer.pooled, opened.job) if context.rank == 0 else None,
            workspace.state.accumulation,
            Sigterm() if is_worker else Sigterm.listen(),  # an actor's signals are its own
        )
        settings = opened.settings(storage, options.retention, bool(options.on_commit))
        # A restore looks in all of these, and snapshots go to the first.
        self._tiers: list[SnapshotTier[Any]] = []
        common = session, writer, self.calls
        if opened.local:
            folder = NodeFolder(context.rank, opened.local, context.mount_nodes, context.writers)
            self._tiers.append(LocalSnapshots(*common, folder, settings))
        if context.agents:
            self._tiers.append(MemorySnapshots(*common, context.agents, settings, opened.is_new))
        self._restorer = Restorer(session, writer)
        tier = next(iter(self._tiers), None)
        self.saver = Saver(
            session, workspace, writer, tier, self.policy, self.calls, self._reports, tell_workers
        )
        self._publisher = Publisher(session, workspace, self.calls)

    def saver_for(self, call: str) -> Saver:
        self._restorer.check_has_not_failed(call)
        self.workspace.state.watch_gradients()
        return self.saver

    def publish(self, step: int, arguments: ExportArguments) -> Handle:
        tell_workers = partial(self._tell_workers, RankCheckpointer.publish, step, arguments)
        self.saver_for("publish")
        return self._publisher.publish(step, arguments, tell_workers)

    def wait(self) -> None:
        """Wait for all that is in flight. If several have failed, a save's failure comes first."""
        self._publisher.join()
        self.saver.wait()
        self._publisher.settle()

    def restore(self, requests: Sequence[RestoreRequest]) -> Result:
        saver = self.saver
        saver.make_way_for_restore()
        self._publisher.forget()  # a restore is the cure for weights that were refused
        given, changed = self._reports.take_given()
        requests = [requests[0].for_trial(self._run, given, changed)] if given else requests
        self._tell_workers(RankCheckpointer.restore, requests)
        sources = [each for tier in self._tiers if (each := tier.source)]
        result = self._restorer.restore(self.workspace.state, sources, requests)
        for tier in self._tiers:
            tier.go_on_from(result.for_tiers)
        saver.prepare_buffers()
        committed = result.done if saver.resume_upload(result.for_tiers) else result.committed
        self.policy.schedule.resume(result.done, committed, result.uptime)
        self.calls.warn(*result.notes)
        return result

    def close(self, failure: str | None) -> None:
        """Wait for all that is in flight, and free the rest. `failure` ended the user's block."""
        reason = f"raised {failure}" if failure else "has closed its Checkpointer"
        # These run from last to first, each whatever becomes of the others.
        with self._closing as steps:
            steps.callback(self._reports.close, has_ended_well=not failure)
            steps.callback(self._free_memory)
            steps.callback(self.policy.close)
            steps.callback(self.hook.wait, self.session.timeout)  # no other rank waits for it
            steps.callback(self.context.release, reason)  # under Ray Train, it raises after a stop
            for tier in self._tiers:
                steps.callback(tier.close, has_ended_well=not failure)
            steps.callback(self.workspace.close)
            steps.callback(self.session.leave, reason)
            self.wait()
            if not failure:  # or the other ranks may not come to the report
                self._reports.send()

    def _free_memory(self) -> None:
        """The user may keep a closed Checkpointer, and these hold the copies of the state."""
        del self.saver, self._publisher, self.workspace

    def _session_of_driver(self) -> Session:
        """Open a session without the workers, so that a step with nothing due waits for none."""
        own = alone()
        session = own.open_session(World(own.nodes), "", self.session.timeout)
        self._closing.callback(own.release, "has closed its Checkpointer")
        self._closing.callback(session.leave, "has closed its Checkpointer")
        return session
