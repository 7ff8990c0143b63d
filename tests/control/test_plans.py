"""Plans that could hang are refused, and the scheduler ends every rank the same way."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from orchestrator import CheckpointError
from orchestrator.control import messages
from orchestrator.control.plan import Plan, Step, World, first_report
from orchestrator.control.scheduler import Scheduler
from orchestrator.save.plan import ARRIVAL, BACKGROUND, EVERY, MAIN, TRAINING, load_plan, save_plan

TIMEOUT = 10


def collective(name="gather", who=EVERY, thread=TRAINING, after="arrive"):
    return Step(name, who, thread, (after,), collective=True)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([collective(who=MAIN)], "must run on the training thread of every rank"),
        ([collective(thread=BACKGROUND)], "must run on the training thread of every rank"),
        ([collective(), collective("forward")], "has no fixed order with 'gather'"),
        ([collective(after="forward"), collective("forward", after="gather")], "must come before"),
        ([collective(), collective()], "appears twice"),
        ([Step("write", MAIN, BACKGROUND)], "could run before every rank"),
    ],
)
def test_a_plan_that_could_hang_is_refused(steps, reason):
    with pytest.raises(CheckpointError, match=reason):
        Plan("save", (ARRIVAL, *steps))


def random_plan(rng):
    features = ("lazy", "adapter", "sharded", "prompts", "budget", "export", "prune")
    plan = save_plan("call", **{feature: rng.random() < 0.5 for feature in features})
    plan = load_plan("call", lazy=False) if rng.random() < 0.2 else plan
    return Plan("call", tuple(s._replace(decide=first_report) for s in plan.steps), plan.result)


class Simulation:
    """Ranks are generators that yield how long they pause, on a clock of our own."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        nodes = tuple(sorted(rng.choices("abc", k=rng.randint(1, 7))))
        self.world = World.with_a_disk_per_node(nodes) if rng.random() < 0.5 else World(nodes)
        self.scheduler = Scheduler(self.world, TIMEOUT)
        self.plan = random_plan(rng)
        self.fault_rate = rng.choice([0, 0.02, 0.1])
        self.now, self.faulty, self.dead, self.outcomes, self.finished = (
            0,
            set(),
            set(),
            {},
            Counter(),
        )

    def send(self, kind, rank, *fields):
        message = kind(0, rank, *fields)
        self.scheduler.receive(message, self.now)
        return self.scheduler.answer(message, self.now)

    def wait(self, rank, step):
        while (reply := self.send(messages.Poll, rank, 1, step)) is None:
            yield self.rng.uniform(0.1, 1)
        return reply

    def fault(self, rank, *kinds):
        if self.rng.random() < self.fault_rate:
            self.faulty.add(rank)
            return self.rng.choice(kinds)
        return None

    def rank(self, rank):
        yield self.rng.uniform(0, TIMEOUT / 2)
        fault = self.fault(rank, "die", "leave", "late", "other call", "raise")
        if fault in ("die", "leave"):
            self.dead.add(rank)
            fault == "leave" and self.send(messages.Leave, rank, "left")
            return
        yield 3 * TIMEOUT * (fault == "late")
        plan = (
            Plan(f"call {rank}", self.plan.steps, self.plan.result)
            if fault == "other call"
            else self.plan
        )
        self.send(messages.Arrive, rank, 1, plan, None, "raised" if fault == "raise" else None)
        for step in self.plan.steps[1:]:
            if rank not in self.world.ranks(step.who):
                continue
            if (yield from self.wait(rank, step.name)).failure:
                break
            for needed in step.after:
                assert (
                    self.finished[needed] == len(self.world.ranks(self.plan[needed].who))
                    or needed == "arrive"
                )
            for _ in range(self.rng.choice([1, 1, 1, 12])):  # slow, but moving
                yield self.rng.uniform(0, TIMEOUT / 3)
                self.send(messages.Heartbeat, rank, self.rng.getrandbits(60), None)
            fault = self.fault(rank, "die", "freeze", "raise")
            if fault == "die":
                self.dead.add(rank)
                return
            yield 10 * TIMEOUT * (fault == "freeze")
            if fault == "raise":
                self.send(messages.Failed, rank, 1, step.name, "raised")
                break
            self.finished[step.name] += 1
            self.send(messages.Finished, rank, 1, step.name, None)
        self.outcomes[rank] = (yield from self.wait(rank, None)).failure

    def run(self):
        order = itertools.count()
        queue = [(0, next(order), self.rank(rank)) for rank in range(self.world.size)]
        while queue:
            self.now, _, rank = heapq.heappop(queue)
            assert self.now < 500 * TIMEOUT, "some rank never ends"
            if (pause := next(rank, None)) is not None:
                heapq.heappush(queue, (self.now + pause, next(order), rank))
        return self


def test_every_rank_ends_and_all_with_the_same_outcome():
    endings = Counter()
    for seed in range(1000):
        done = Simulation(seed).run()
        assert done.outcomes.keys() == set(range(done.world.size)) - done.dead, seed
        assert len(set(done.outcomes.values())) <= 1, seed
        failure = next(iter(done.outcomes.values()), None)
        if not done.faulty:
            assert failure is None, seed
        if done.dead and done.outcomes:
            assert failure, seed
        if failure and len(done.faulty) == 1:
            named = failure.message.replace(",", " ").split()
            assert str(*done.faulty) in named or any("-" in word for word in named), seed
        endings[failure and failure.message.split(" ", 1)[1][:9]] += 1
    assert endings.keys() >= {None, "timed out", "failed at", "cannot pa", "was calle"}
