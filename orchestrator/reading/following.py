"""`follow`."""

import time
import warnings
from collections.abc import Iterator

from orchestrator.errors import CheckpointError, CheckpointWarning
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.formats.detect import run_to_follow
from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.libraries.hf_names import set_of
from orchestrator.reading.opened import Opened
from orchestrator.reading.weights import Weights
from orchestrator.storage import Address, locate

_LOCAL_PAUSE, _REMOTE_PAUSE = 0.05, 1.0  # between looks, in seconds


def follow(
    run: Address,
    model: str | None = None,
    *,
    timeout: float | None = None,
    newest_only: bool = False,
) -> Iterator[Weights]:
    """The run's newest checkpoint, and then each that is committed, named as in an export.

    It ends once it has waited `timeout` seconds for one. With `newest_only`, a consumer that has
    fallen behind skips those in between.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise CheckpointError(f"timeout must be a number of seconds or None, not {timeout!r}")
    return _follow(run_to_follow(locate(run)), model, timeout, newest_only)


def _follow(
    run: Run, model: str | None, timeout: float | None, newest_only: bool
) -> Iterator[Weights]:
    last: Attempt | None = None
    skips, since = True, time.monotonic()
    while True:
        new = [a for a in run.attempts() if (last is None or a > last) and a.is_committed()]
        if not new:
            if timeout is not None and time.monotonic() - since >= timeout:
                return
            skips = newest_only
            time.sleep(_LOCAL_PAUSE if run.folder.is_local else _REMOTE_PAUSE)
            continue
        finite = (each for each in reversed(new) if not each.has_diverged())
        last = next(finite, new[-1]) if skips else new[0]
        if weights := _open(last, model):
            yield weights
            del weights  # which holds files open
            skips, since = newest_only, time.monotonic()


def _open(commit: Attempt, model: str | None) -> Weights | None:
    if commit.has_diverged():
        warnings.warn(f"passed over {commit.folder}, which is not finite", CheckpointWarning, 3)
        return None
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
