"""Takes a data loader's workers out of the rank's process group.

torchrun sends its SIGTERM to that whole group, and the rank may need more batches before it saves.
The workers keep their signal masks and handlers, and end once their rank has.
"""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress

import psutil

_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


def detach_this_worker() -> None:
    """In a process that multiprocessing has just forked. Any but a loader's worker stays."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__module__", None) in _WORKER_MODULES:
        os.setpgid(0, 0)
        threading.Thread(target=_end_with_the_rank, daemon=True).start()


def _end_with_the_rank() -> None:
    """torch's own watchdog leaves a worker that is stuck, or whose batch nobody reads."""
    if rank := multiprocessing.parent_process():
        rank.join()
        os.killpg(0, signal.SIGKILL)


def detach_running_workers() -> None:
    """Those that were forked earlier, by the name that torch gives them."""
    for child in multiprocessing.active_children():
        with suppress(OSError, psutil.Error):  # it has ended, or was not forked
            if child.pid and psutil.Process(child.pid).name() == "pt_data_worker":
                os.setpgid(child.pid, 0)
