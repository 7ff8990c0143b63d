"""SIGTERM, and `should_stop`."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from helpers import (
    filled,
    steps_of,
)
from torch.utils.data import DataLoader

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


@pytest.mark.usefixtures("on_ranks")  # to run among the tests that leave an embedded Ray behind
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
import os, signal, sys, time, torch, orchestrator
from torchdata.stateful_dataloader import StatefulDataLoader
early = iter(torch.utils.data.DataLoader(range(40), num_workers=1))
next(early)
with orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1)) as checkpoints:
    checkpoints.maybe_save(0)
    kinds = torch.utils.data.DataLoader, StatefulDataLoader
    loaders = [kind(range(40), num_workers=1) for kind in kinds]
    for step, batches in enumerate(zip(early, *loaders)):
        if step == 3:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.5)
        if step == 9:  # beyond what was fetched ahead
            checkpoints.maybe_save(step)
            break
"""


def test_a_signal_to_the_whole_process_group_costs_no_batch_and_no_save(run):
    subprocess.run([sys.executable, "-c", LOADING, run], start_new_session=True, check=True)
    assert steps_of(run) == [9]


SPAWNING = """
import os, signal, sys, time, torch, orchestrator
with orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1)) as checkpoints:
    checkpoints.maybe_save(0)
    for _ in torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="spawn"):
        os.killpg(0, signal.SIGTERM)
        time.sleep(1)  # in which the worker dies
        checkpoints.maybe_save(1)
        break
"""


def test_a_worker_that_the_signal_ends_does_not_cost_the_save(run):
    subprocess.run([sys.executable, "-c", SPAWNING, run], start_new_session=True, check=True)
    assert steps_of(run) == [1]


KILLED = """
import os, signal, sys, time, torch, orchestrator
def stuck(batch):
    print("loading", flush=True)
    os.killpg(os.getppid(), signal.SIGKILL)
    time.sleep(200)
with orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1)):
    list(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=stuck))
"""


def test_a_stuck_worker_ends_when_its_ranks_group_is_killed(run):
    command = [sys.executable, "-c", KILLED, run]
    # The output ends only once the worker has.
    result = subprocess.run(command, start_new_session=True, capture_output=True, timeout=150)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, b"loading\n")


def signals_here(_=None):
    """As the kernel has them, also for a program that this process starts, and as Python has."""
    own = Path("/proc/thread-self/status").read_text()
    started = subprocess.check_output(["cat", "/proc/self/status"], text=True)
    handlers = [repr(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGCHLD)]
    return re.findall("Sig(?:Blk|Ign|Cgt):.*", own + started), handlers


def signals_of_children():
    (of_a_loader,) = DataLoader([0], num_workers=1, collate_fn=signals_here)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return of_a_loader, pool.submit(signals_here).result(), pool.submit(os.getpgrp).result()


@pytest.fixture(params=[signal.SIG_DFL, signal.SIG_IGN, print], ids=["default", "ignored", "own"])
def any_handler(request):
    previous = signal.signal(signal.SIGTERM, request.param)
    yield
    signal.signal(signal.SIGTERM, previous)


def test_children_have_the_signals_that_they_would_have_without_us(run, any_handler):
    signals_of_children()  # torch sets its handler of SIGCHLD with the first loader
    without = signals_of_children()
    with Checkpointer(run, filled(0)) as checkpoints:
        assert signals_of_children() == without
        checkpoints.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert signals_of_children() == without


def test_a_child_that_is_terminated_as_it_starts_ends(run):
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray may have set its own
    try:
        with Checkpointer(run, filled(0)):
            for _ in range(5):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, previous)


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
    with Checkpointer(run, filled(0)) as checkpoints:
        assert not checkpoints.should_stop()
        signal.raise_signal(signal.SIGTERM)
    assert "SIGTERM came after" in caplog.text
