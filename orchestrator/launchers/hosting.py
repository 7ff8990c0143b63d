"""The coordinator, as rank 0 runs it where there is no Ray."""

from collections.abc import Callable

from orchestrator.control.coordinator import Coordinator
from orchestrator.control.messages import Join, Leave
from orchestrator.control.questions import Questions
from orchestrator.launchers.letters import Answer, Gone, Question


class Host:
    """It has no thread of its own."""

    def __init__(
        self,
        nodes: tuple[str, ...],
        post: Callable[[int, object], None],
        clock: Callable[[], float],
    ) -> None:
        self.coordinator = Coordinator(nodes, clock=clock)
        self._post, self._clock = post, clock
        self._questions = Questions(self.coordinator)
        self._gone: dict[int, str] = {}

    def ask(self, question: Question) -> None:
        number, message = question
        if number is None:
            self._questions.ask(message, None)
        else:
            self._questions.ask(message, lambda it: self._post(message.rank, Answer(number, it)))
        if isinstance(message, Join):
            self._tell_sessions()

    def lose(self, rank: int, reason: str) -> None:
        self._gone.setdefault(rank, reason)
        self._tell_sessions()

    def tick(self) -> None:
        self._questions.tick()

    def say_goodbye(self, reason: str) -> None:
        sessions = self.coordinator.schedulers.items()
        checks = {session: scheduler.agenda.left.get(0, 0) for session, scheduler in sessions}
        for rank in set(range(1, len(self.coordinator.nodes))) - self._gone.keys():
            endings = {
                (session, call): ending
                for session, scheduler in sessions
                for call, ending in scheduler.endings_for(rank).items()
            }
            self._post(rank, Gone(0, reason, endings, checks))

    def is_needed(self) -> bool:
        """By a live rank that has yet to take its last letters from the store."""
        awaited = set(range(1, len(self.coordinator.nodes))) - self._gone.keys()
        for scheduler in self.coordinator.schedulers.values():
            awaited -= set(scheduler.silent_ranks(self._clock(), scheduler.timeout / 2))
        return bool(awaited)

    def _tell_sessions(self) -> None:
        for session, scheduler in list(self.coordinator.schedulers.items()):
            for rank in self._gone.keys() - scheduler.left.keys():
                self.ask(Question(None, Leave(session, rank, self._gone[rank])))
