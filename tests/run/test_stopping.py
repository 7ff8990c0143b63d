"""SIGTERM, and `should_stop`."""

import logging
import os
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch.distributed as dist
from helpers import (
    filled,
    steps_of,
)

from orchestrator import Checkpointer, launch


def stop_when_one_rank_is_signalled(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        for step in range(1, 100):
            if step == 3 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if checkpoints.should_stop():
                checkpoints.save(step)
                return step
    return None


@pytest.mark.ray
def test_sigterm_on_one_rank_stops_all_at_the_same_step(run):
    assert launch(stop_when_one_rank_is_signalled, run, ranks=2) == [3, 3]
    assert steps_of(run) == [3]


def test_sigterm_still_ends_a_job_that_never_asks(run):
    code = (
        "import os, signal, sys, time, torch, orchestrator, orchestrator.run.sigterm\n"
        "orchestrator.run.sigterm._TIMEOUT_SECONDS = 0.2\n"
        "checkpoints = orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1))\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
        "time.sleep(200)"
    )
    assert subprocess.run([sys.executable, "-c", code, run]).returncode == -signal.SIGTERM


LOADING = """
import os, sys, torch, orchestrator
loader = torch.utils.data.DataLoader(range(40), num_workers=1)
early = iter(loader) if sys.argv[2] == "opening" else None
with orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1)) as checkpoints:
    for step, batch in enumerate(early or loader):
        if step == 3:
            os.system("kill -TERM 0; sleep 1")
        if step < 3 or early or step == 9:
            checkpoints.maybe_save(step)
        if checkpoints.stopped:
            checkpoints.wait()
            os._exit(0)
"""


@pytest.mark.parametrize(("workers_precede", "saved"), [("opening", 3), ("nothing", 9)])
def test_a_signal_to_the_data_loaders_workers_too_costs_no_save(run, workers_precede, saved):
    command = [sys.executable, "-c", LOADING, run, workers_precede]
    subprocess.run(command, start_new_session=True, check=True)
    assert steps_of(run) == [saved]


def test_the_users_own_sigterm_handler_still_runs_and_is_put_back(run):
    heard = []
    previous = signal.signal(signal.SIGTERM, mine := lambda *_: heard.append(1))
    try:
        with Checkpointer(run, filled(0)) as checkpoints:
            assert not checkpoints.should_stop()
            signal.raise_signal(signal.SIGTERM)
            assert checkpoints.should_stop()
        assert heard == [1] and signal.getsignal(signal.SIGTERM) is mine
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_signal_reaches_the_checkpointer_that_is_still_open(run):
    first, second = (Checkpointer(run / name, filled(0)) for name in "ab")
    first.close()
    with second:
        signal.raise_signal(signal.SIGTERM)
        assert second.should_stop()


def test_a_signal_after_the_last_check_is_not_dropped_in_silence(run, caplog):
    with patch.object(logging.getLogger("orchestrator"), "propagate", True):
        with Checkpointer(run, filled(0)) as checkpoints:
            assert not checkpoints.should_stop()
            signal.raise_signal(signal.SIGTERM)
    assert "SIGTERM came after" in caplog.text
