"""`follow`."""

import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from itertools import takewhile

from orchestrator.errors import CheckpointError, CheckpointWarning
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.formats.detect import run_to_follow
from orchestrator.formats.ours.history import History, Record
from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.libraries.hf_names import set_of
from orchestrator.reading.opened import Opened
from orchestrator.reading.weights import Weights
from orchestrator.storage import Address, locate
from orchestrator.util.units import parse_duration

_LOCAL_PAUSE, _REMOTE_PAUSE = 0.05, 1.0  # between looks, in seconds


def follow(
    run: Address,
    model: str | None = None,
    *,
    timeout: float | str | timedelta | None = None,
    newest_only: bool = False,
) -> Iterator[Weights]:
    """The run's newest checkpoint, and then each that is committed, named as in an export.

    It ends once it has waited `timeout` seconds for one. With `newest_only`, a consumer that has
    fallen behind skips those in between.
    """
    seconds = None if timeout is None else parse_duration("timeout", timeout)
    return _follow(run_to_follow(locate(run)), model, seconds, newest_only)


def _follow(
    run: Run, model: str | None, timeout: float | None, newest_only: bool
) -> Iterator[Weights]:
    last: Attempt | None = None
    skips, since = True, time.monotonic()
    while True:
        if not (new := _newer_than(last, run, skips)):
            if timeout is not None and time.monotonic() - since >= timeout:
                return
            skips = newest_only
            time.sleep(_LOCAL_PAUSE if run.folder.is_local else _REMOTE_PAUSE)
            continue
        last = new.attempt
        if not new.is_finite:
            warnings.warn(f"passed over {last.folder}, which is not finite", CheckpointWarning, 2)
        elif weights := _open(last, model):
            yield weights
            del weights  # which holds files open
            skips, since = newest_only, time.monotonic()


def _newer_than(last: Attempt | None, run: Run, skips: bool) -> Record | None:
    """The current line's next commit or, with `skips`, its newest finite one."""
    if last and not any(attempt > last for attempt in run.attempts()):
        return None
    history = History(run)
    found: list[Record] = []
    for commit in takewhile(lambda commit: not last or commit.attempt > last, history):
        if history.is_current(commit):
            if skips and commit.is_finite:
                return commit
            found.append(commit)
    return found[0 if skips else -1] if found else None


def _open(commit: Attempt, model: str | None) -> Weights | None:
    try:
        opened = Opened([commit.folder], model)
        files = lay_out(opened.model, ExportOptions(live_dtypes=True)).weights
    except (CheckpointError, OSError):
        if commit.is_committed():
            raise
        return None  # a job has pruned it
    main = min((set_of(file.name) or file.name for file in files), key=lambda n: n.count("/"))
    own = (file for file in files if (set_of(file.name) or file.name) == main)
    return Weights(opened, {name: tensor for file in own for name, tensor in file.tensors.items()})
