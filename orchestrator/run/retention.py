"""Which checkpoints of a run may be deleted."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, DamageError
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.manifest import Manifest, Metric
from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.util.threads import prefetch_map

_ALWAYS_REREAD = 16  # of the newest commits


class Verdict(NamedTuple):
    """What retention needs of a manifest."""

    metrics: Mapping[str, Metric]
    non_finite: bool


Verdicts = dict[Attempt, Verdict]


@dataclass(frozen=True)
class Best:
    metric: str
    direction: str = "min"
    count: int = 1

    @classmethod
    def parse(cls, value: Any) -> "Best":
        parts = (value,) if isinstance(value, str) else value
        if isinstance(parts, tuple | list) and 1 <= len(parts) <= 3:
            best = cls(*parts)
            if isinstance(best.metric, str) and best.direction in ("min", "max"):
                _check_count("the count of keep_best", best.count)
                return best
        raise CheckpointError(
            f"keep_best={value!r} is not understood; write it like ('loss', 'min') or "
            "('accuracy', 'max', 3)"
        )

    def pick(self, manifests: Verdicts) -> list[Attempt]:
        sign = 1 if self.direction == "min" else -1
        scored = [
            (sign * score, attempt)
            for attempt, manifest in manifests.items()
            if isinstance(score := manifest.metrics.get(self.metric), int | float)
            and not math.isnan(score)
        ]
        return [attempt for _, attempt in sorted(scored)[: self.count]]


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rules, all stay."""

    last: int | None = None
    best: Best | None = None
    every: int | None = None
    last_is_total: bool = False  # the best count towards `last`, as in the Trainer

    def __post_init__(self) -> None:
        _check_count("keep_total" if self.last_is_total else "keep_last", self.last)
        _check_count("keep_every", self.every)

    @classmethod
    def parse(
        cls, last: int | None, total: int | None, best: Any, every: int | None
    ) -> "Retention":
        """From the `keep_*` arguments."""
        if last is not None and total is not None:
            raise CheckpointError("keep_total takes the place of keep_last; give one of them")
        rule = None if best is None else Best.parse(best)
        return cls(last if total is None else total, rule, every, last_is_total=total is not None)

    def __bool__(self) -> bool:
        return any((self.last, self.best, self.every))

    def expired(
        self, run: Run, corrupt: Collection[Attempt] = (), known: Verdicts | None = None
    ) -> list[Attempt]:
        """`corrupt` are commits that the caller has found damaged.

        In `known` it remembers manifests from call to call, except for the newest and the best:
        those are why others may go.
        """
        if not self:
            return []
        known = {} if known is None else known
        for attempt in (
            *list(known)[-_ALWAYS_REREAD:],
            *(self.best.pick(known) if self.best else ()),
        ):
            known.pop(attempt, None)
        readable, damaged = _manifests(run, corrupt, known)
        known.clear()
        known.update(readable)
        # With none that is finite, the infinities may well be meant.
        intact = {attempt: m for attempt, m in readable.items() if not m.non_finite} or readable
        # Those that have diverged are counted apart, so that they displace no finite one.
        diverged = [attempt for attempt in readable if attempt not in intact]
        surplus, diverged = diverged[: -(self.last or 1)], diverged[-(self.last or 1) :]
        if not intact:
            return []
        recent = list(intact)[-(self.last or 1) :]
        kept = {recent[-1], *(self.best.pick(intact) if self.best else ())}
        for attempt in reversed(recent):
            if not self.last_is_total or len(kept) < len(recent):
                kept.add(attempt)
        if self.every:
            # After a rollback a step is saved twice; the later one stands for it.
            kept.update({a.step: a for a in intact if a.step % self.every == 0}.values())
        # A damaged one takes no place. It stays as evidence until it would have aged out.
        aged_out = [attempt for attempt in damaged + diverged if attempt < recent[0]]
        doomed = [attempt for attempt in intact if attempt not in kept] + aged_out + surplus
        return [attempt for attempt in sorted(doomed) if _is_ours(attempt)]


def debris(attempts: Sequence[Attempt], before: Attempt) -> Iterator[Attempt]:
    """Attempts without a commit. One save is in flight at a time, so earlier ones have ended."""
    return (a for a in attempts if a < before and not a.is_committed() and _is_ours(a))


def prunable(run: Run, retention: Retention) -> tuple[list[Attempt], list[Attempt]]:
    """What anyone may delete beside a live job: expired commits, and debris.

    No job vouches for the newest commit here, so it is read whole before older ones are given up.
    """
    attempts = run.attempts()
    dead = list(debris(attempts, before=attempts[-1])) if attempts else []
    corrupt: list[Attempt] = []
    commits = run.commits()
    if retention.best and commits and not retention.best.pick(_manifests(run)[0]):
        raise CheckpointError(
            f"no checkpoint has a metric {retention.best.metric!r}; `orchestrator list` shows them"
        )
    for commit in reversed(commits) if retention.expired(run) else ():
        try:
            Checkpoint(commit.folder).as_source().verify()
        except (DamageError, FileNotFoundError) as error:
            corrupt.append(commit)
            if len(corrupt) == len(commits) and commit.is_committed():
                raise CheckpointError(f"no commit is whole, so all of them stay: {error}") from None
            continue
        if commit.has_diverged():
            continue
        if not commit.is_marked_damaged():
            expired = retention.expired(run, corrupt)
            return [old for old in expired if old < commit or old.has_diverged()], dead
    return [], dead


def _manifests(
    run: Run, corrupt: Collection[Attempt] = (), known: Mapping[Attempt, Verdict] = {}
) -> tuple[Verdicts, list[Attempt]]:
    """The intact commits with their manifests, and the damaged ones."""
    damaged = []

    def judge(commit: Attempt) -> Verdict | None:
        try:
            if not commit.is_committed():
                return None
            if commit not in corrupt and not commit.is_marked_damaged():
                manifest = Manifest.read(commit.folder)
                return Verdict(manifest.metrics, bool(manifest.non_finite))
        except DamageError:
            pass
        except (CheckpointError, FileNotFoundError):
            return None  # of a newer format, or being deleted: not ours to judge
        damaged.append(commit)
        return None

    verdicts = {commit: known.get(commit) for commit in run.attempts()}
    new = [commit for commit, verdict in verdicts.items() if not verdict]
    verdicts.update(zip(new, prefetch_map(judge, new, run.folder.readers(1)), strict=True))
    return {commit: verdict for commit, verdict in verdicts.items() if verdict}, sorted(damaged)


def _is_ours(attempt: Attempt) -> bool:
    try:
        return attempt.is_ours()
    except FileNotFoundError:
        return False


def _check_count(name: str, value: Any) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise CheckpointError(f"{name} must be a whole number from 1 up, not {value!r}")
