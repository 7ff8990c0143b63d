"""Which checkpoints of a run may be deleted."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import CheckpointError, DamageError
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.history import History, Record
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.util.units import parse_count

_BEST = re.compile(r"(.+?)\s*:\s*(min|max)(?:\s*:\s*([0-9]{1,9}))?", re.IGNORECASE)


@dataclass(frozen=True)
class Best:
    metric: str
    direction: str
    count: int = 1

    @classmethod
    def parse(cls, value: Any) -> "Best":
        """From `("loss", "min", 3)` or `"loss:min:3"`, with or without the count."""
        parts = value
        if isinstance(value, str) and (found := _BEST.fullmatch(value.strip())):
            parts = found[1], found[2], int(found[3] or 1)
        match parts:
            case [str(metric), str(direction), *count] if len(count) < 2:
                if (direction := direction.lower()) in ("min", "max"):
                    number = parse_count("the count of keep_best", count[0] if count else 1)
                    return cls(metric, direction, number)
        raise CheckpointError(
            f"keep_best={value!r} must name a metric and say whether its lowest or highest value "
            "is best. Write it like 'loss:min', or 'accuracy:max:3' for the best three."
        )

    def score(self, commit: Record) -> float | None:
        """Lower is better. None if the commit cannot be ranked."""
        value = commit.metrics.get(self.metric)
        if not (isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))):
            return None
        return value if self.direction == "min" else -value

    def pick(self, commits: Sequence[Record]) -> list[Record]:
        scored = [(s, i) for i, each in enumerate(commits) if (s := self.score(each)) is not None]
        return [commits[index] for _, index in sorted(scored)[: self.count]]

    def unranked(self, commits: Sequence[Record]) -> Sequence[Record]:
        """Those since the last one that was ranked. With a mistyped metric, that is all of them."""
        ranked = (index for index, each in enumerate(commits, 1) if self.score(each) is not None)
        return commits[max(ranked, default=0) :]


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rules, all stay."""

    last: int | None = None
    best: Best | None = None
    every: int | None = None
    last_is_total: bool = False  # the best count towards `last`, as in the Trainer

    @classmethod
    def parse(cls, last: Any, total: Any, best: Any, every: Any) -> "Retention":
        """From the `keep_*` arguments."""
        if last is not None and total is not None:
            raise CheckpointError("keep_total replaces keep_last; pass only one of them")
        given = {"keep_last": last, "keep_total": total, "keep_every": every}
        last, total, every = (None if v is None else parse_count(k, v) for k, v in given.items())
        return cls(last or total, None if best is None else Best.parse(best), every, bool(total))

    def __bool__(self) -> bool:
        return any((self.last, self.best, self.every))

    def kept(self, line: Sequence[Record]) -> list[Record]:
        """What the rules keep of a line's sound commits. Both lists have the oldest first."""
        if not (self and line):
            return list(line)
        recent = self._recent(line)
        kept = {recent[0], *(self.best.pick(line) if self.best else ())}
        for commit in recent:
            if not self.last_is_total or len(kept) < len(recent):
                kept.add(commit)
        kept.update(self.best.unranked(line) if self.best else (), self._milestones(line))
        kept.update([commit for commit in line if not commit.lacks_gradients][-1:])
        # Commits of one group share files, so damage to one file could take them all.
        if len(kept) > 1 and len(groups := {commit.link_group for commit in kept}) == 1:
            kept.update([commit for commit in line if commit.link_group not in groups][-1:])
        return [commit for commit in line if commit in kept]

    def deletable(
        self,
        history: History,
        is_spared: Callable[[SaveAttempt], bool] = lambda attempt: False,
        corrupt: Collection[Record] = (),
    ) -> Iterator[SaveAttempt]:
        """The commits that no rule or pin keeps, and for which no call of `on_commit` is owed.

        `corrupt` are commits that the caller has found damaged.
        """
        for attempt in self._expired(history, corrupt):
            if not (is_spared(attempt) or history.run.hook_marker(attempt.name).is_file()):
                yield attempt

    def _expired(self, history: History, corrupt: Collection[Record]) -> list[SaveAttempt]:
        if not (self and (head := history.head)):
            return []
        # The others are from before a job that never restored, or of a newer format.
        own = [c for c in history.oldest_first if c.lineage and c.lineage.run == head.run]
        readable = [commit for commit in own if not (commit.is_damaged or commit in corrupt)]
        line = [commit for commit in readable if history.is_current(commit)]
        finite = [commit for commit in line if commit.is_finite]
        # With none that is finite, the infinities may well be meant.
        if not (sound := finite or line):
            return []
        kept, last = set(self.kept(sound)), self.last or 1

        # What a rollback left behind has only the places that the line does not need yet.
        abandoned = [c for c in reversed(readable) if c.is_finite and history.is_abandoned(c)]
        spare = max(last - len(kept if self.last_is_total else sound), 0)
        kept.update(abandoned[:spare] if finite else abandoned)

        # Damaged and diverged commits take no place. They are evidence until they would age out.
        judged = {*sound, *abandoned}
        damaged = set(own).difference(readable)
        diverged = [commit for commit in readable if commit not in judged][-last:]
        oldest_recent = sound[-last:][0].attempt
        kept.update(c for c in (*damaged, *diverged) if c.attempt > oldest_recent)
        return [c.attempt for c in own if not (c in kept or c.is_pinned) and _is_ours(c.attempt)]

    def _recent(self, line: Sequence[Record]) -> list[Record]:
        """The `last` newest, newest first. A step that is saved again pushes out no other step."""
        latest = {commit.step: commit for commit in line}
        repeats_first = sorted(line, key=lambda commit: latest[commit.step] is commit)
        return repeats_first[::-1][: self.last or 1]

    def _milestones(self, line: Sequence[Record]) -> Collection[Record]:
        """For each multiple of `every`, the first commit at or past it."""
        firsts: dict[int, Record] = {}
        for commit in line if self.every else ():
            interval = commit.step // (self.every or 1)
            # Of a step that was saved twice, the later commit stands for it.
            if (interval or not commit.step) and commit.step <= firsts.get(interval, commit).step:
                firsts[interval] = commit
        return firsts.values()


def incomplete(attempts: Sequence[SaveAttempt], before: SaveAttempt) -> Iterator[SaveAttempt]:
    """Attempts without a commit. One save is in flight at a time, so earlier ones have ended.

    An attempt that is there twice is left alone, since a Trainer may be moving it by a copy.
    """
    copies = Counter(attempts)
    single = (attempt for attempt in attempts if attempt < before and copies[attempt] == 1)
    return (attempt for attempt in single if not attempt.is_committed() and _is_ours(attempt))


def prunable(run: Run, retention: Retention) -> tuple[list[SaveAttempt], list[SaveAttempt]]:
    """What anyone may delete beside a live job: expired commits, and incomplete checkpoints.

    No job vouches for the newest and the best here, so they are read before others are given up.
    """
    history = History(run)
    dead = (
        list(incomplete(history.attempts, before=history.attempts[-1])) if history.attempts else []
    )
    line = [*history.line()] if retention else []
    if (best := retention.best) and line and not best.pick(line):
        raise CheckpointError(
            f"no checkpoint has a metric {best.metric!r}; `orchestrator list` shows them"
        )
    if not any(retention.deletable(history)):
        return [], dead
    corrupt = _corrupt(line, best)
    if not any(c.is_finite and not c.is_damaged and c not in corrupt for c in line):
        return [], dead
    return [*retention.deletable(history, corrupt=corrupt)], dead


def _corrupt(line: Sequence[Record], best: Best | None) -> list[Record]:
    """Reads the newest and the best commits, and the next ones in the place of any that fail."""
    whole: list[Record] = []
    corrupt: list[Record] = []
    while True:
        sound = [c for c in reversed(line) if c.is_finite and not c.is_damaged and c not in corrupt]
        needed = [*sound[-1:], *(best.pick(sound) if best else ())]
        if not (commit := next((each for each in needed if each not in whole), None)):
            return corrupt
        try:
            Checkpoint(commit.attempt.folder).as_source().verify()
            whole.append(commit)
        except (DamageError, FileNotFoundError) as error:
            corrupt.append(commit)
            if len(sound) == 1 and commit.attempt.is_committed():
                raise CheckpointError(
                    f"every checkpoint is damaged, so none is deleted: {error}"
                ) from None


def _is_ours(attempt: SaveAttempt) -> bool:
    try:
        return attempt.is_ours()
    except FileNotFoundError:
        return False
