"""The plan behind `should_stop`: one answer for all ranks."""

from typing import Any

from orchestrator.control.coordinator import STOP
from orchestrator.control.plan import Decision, Plan, Reports, World
from orchestrator.control.session import Job, Session
from orchestrator.save.plan import ARRIVAL


class ShouldStop(Job):
    def __init__(self, session: Session, is_signalled: bool) -> None:
        super().__init__(session)
        self._is_signalled = is_signalled

    def plan(self) -> Plan:
        return Plan("should_stop()", (ARRIVAL._replace(decide=_anyone),))

    def arrive(self) -> bool:
        return self._is_signalled


def _anyone(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    stop = memory[STOP]
    stop.is_polled = True
    if any(reports.values()):
        stop.is_requested = True
    return Decision(stop.is_requested)
