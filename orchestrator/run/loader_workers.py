"""Keeps a data loader's workers alive through a SIGTERM that is meant for the job.

torchrun and Slurm signal every process of a rank. The rank may need one more batch before it saves.
"""

import os
import signal
import sys
import threading
import traceback


def outlive_sigterm() -> None:
    """In a process that has just been forked. A worker still ends when its rank does."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    if sys.platform == "linux" and "torch.utils.data.dataloader" in modules:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey, args=(os.getppid(),), daemon=True).start()


def _obey(rank: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank:
        pass
    os._exit(0)  # as torch's own handler does
