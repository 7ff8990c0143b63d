"""Whatever the caller does, a call works or is refused at once, and the next one works."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from helpers import Box, fill, filled, on_threads, on_write, restored_value, steps_of, value_of
from torch.distributed.fsdp import fully_shard

from orchestrator import Checkpointer, CheckpointError
from orchestrator.control.link import Link
from orchestrator.control.messages import Abandon, Heartbeat, Join, Leave
from orchestrator.restore import loading

pytestmark = pytest.mark.timeout(60)


@contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


class Interrupting(Box):
    """Calls its value in the middle of the next save."""

    def state_dict(self):
        action, self.value = self.value, None
        return action and action()


def test_ctrl_c_stops_a_restore_before_it_is_passed_on(run):
    def load_slowly(*chunk):
        if next(calls) == 2:
            send()
        time.sleep(0.02)
        load(*chunk)

    load, calls, model = loading.load_checked, itertools.count(), filled(1, layers=50)
    with Checkpointer(run, model) as checkpoints, handling(signal.default_int_handler) as send:
        checkpoints.save(1).wait()
        fill(model, 0)
        with patch.object(loading, "load_checked", load_slowly), pytest.raises(KeyboardInterrupt):
            checkpoints.restore()
        fill(model, 2)
        time.sleep(0.2)
        assert value_of(model.parameters()) == 2
        assert checkpoints.restore() == value_of(model.parameters()) == 1


def test_ctrl_c_on_one_rank_fails_the_others_at_once(run):
    def press_ctrl_c():
        raise KeyboardInterrupt

    def train(rank):
        box = Interrupting(press_ctrl_c if rank else None)
        with Checkpointer(run, filled(1), state={"box": box}) as checkpoints:
            with pytest.raises((CheckpointError, KeyboardInterrupt)) as raised:
                checkpoints.save(1)
            checkpoints.save(2)
        return raised.value

    first, second = on_threads(2, train)
    assert "abandoned at 'arrive' by rank 1 (on here): KeyboardInterrupt" in str(first)
    assert isinstance(second, KeyboardInterrupt) and steps_of(run) == [2]


def test_a_signal_handler_saves_unless_the_state_is_in_use(run):
    def save(*_):
        try:
            checkpoints.save(100).wait()
        except CheckpointError as error:
            refusals.append(str(error))

    model, box, refusals = filled(1), Interrupting(), []
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(run, model, optimizer, state={"box": box}) as checkpoints:
        with handling(save) as send:
            box.value = send
            checkpoints.save(1)
            optimizer.step(send)
            send()
    inside, stepping = refusals
    assert "while another call" in inside and "middle of the optimizer's step" in stepping
    assert steps_of(run) == [1, 100]


def save_from_handlers_around_a_step(run):
    model = fully_shard(filled(1))
    optimizer, is_first = torch.optim.SGD(model.parameters()), torch.distributed.get_rank() == 0
    with Checkpointer(run, model, optimizer) as checkpoints:
        with handling(lambda *_: checkpoints.save(1)) as send:
            if is_first:
                optimizer.step()
            with pytest.raises(CheckpointError, match="rank 0 has taken more optimizer steps"):
                send()
                time.sleep(5)
            checkpoints.save(2)


def test_handlers_cannot_save_shards_of_different_steps(on_ranks, run):
    on_ranks(2, save_from_handlers_around_a_step, run)
    assert steps_of(run) == [2]


@pytest.mark.timeout(0)  # pytest's own time-out is a signal handler
def test_a_loop_that_skips_a_step_that_raised_goes_on_saving(run):
    model = filled(1)
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(run, model, optimizer, save_every=1) as checkpoints:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        checkpoints.maybe_save(1)
        checkpoints.save(2)
    assert steps_of(run) == [1, 2]


def test_a_step_that_has_raised_can_be_saved_in_the_except_block(run):
    model = filled(1)
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(run, model, optimizer) as checkpoints:
        try:
            optimizer.step(lambda: 1 / 0)
        except ZeroDivisionError:
            checkpoints.save(1)
    assert steps_of(run) == [1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_threads_take_turns(run, ranks):
    def train(rank):
        with Checkpointer(run, filled(1)) as checkpoints, ThreadPoolExecutor(4) as pool:
            return set(pool.map(lambda _: checkpoints.save(1).wait(), range(12)))

    assert [len(folders) for folders in on_threads(ranks, train)] == [12] * ranks
    assert restored_value(run) == (1, 1)


@pytest.mark.parametrize("method", ["send", "request"])
@pytest.mark.parametrize("nth", range(4))
def test_an_error_of_the_transport_ends_the_call_on_all_ranks(run, method, nth):
    def flaky(link, message, *timeout):
        is_of_a_step = not isinstance(message, Abandon | Heartbeat | Join | Leave)
        if is_of_a_step and (message.rank, message.call) == (0, 2) and next(calls) == nth:
            raise ConnectionResetError("by a proxy")
        return real(link, message, *timeout)

    def train(rank):
        with Checkpointer(run, filled(1)) as checkpoints:
            with pytest.raises(CheckpointError, match="rank 0.*ConnectionResetError: by a proxy"):
                checkpoints.save(1).wait()
            checkpoints.save(2)

    real, calls = getattr(Link, method), itertools.count()
    with patch.object(Link, method, flaky):
        assert on_threads(2, train) == [None, None]
    assert steps_of(run) == [2]


def test_the_stall_includes_the_wait_for_the_previous_save(run, caplog):
    def hold(chunks):
        time.sleep(0.8)
        yield from chunks

    with caplog.at_level("INFO", "orchestrator"), patch("logging.Logger.callHandlers") as logged:
        with on_write("rank-00000-model", hold), Checkpointer(run, filled(1)) as checkpoints:
            checkpoints.save(1)
            checkpoints.save(2)
    assert logged.call_args.args[0].args[2] >= 0.3  # at least the sleep, however slow the machine


UNCLOSED = """
import atexit, os, resource, signal, sys, orchestrator, torch
atexit.register(print, "other handlers ran")
checkpoints = orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1024, 1024), reuse=False)
checkpoints.save(1)
if not (child := os.fork()):
    try:
        checkpoints.wait()
    except orchestrator.CheckpointError as error:
        print(error)
    sys.exit(0)
print("the child ended with", os.waitpid(child, 0)[1])
checkpoints.wait()
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
notes = open(sys.argv[1] + "-notes", "w")
notes.write("never flushed")
checkpoints.save(2)
"""


def test_a_forked_child_ends_and_an_unclosed_script_fails_with_its_last_save(run):
    result = subprocess.run([sys.executable, "-c", UNCLOSED, run], capture_output=True, text=True)
    assert "in a forked process" in result.stdout and "the child ended with 0" in result.stdout
    assert result.returncode == 1 and result.stdout.endswith("other handlers ran\n")
    assert "error: save(step=2) failed" in result.stderr and "Traceback" not in result.stderr
    assert steps_of(run) == [1] and run.with_name("run-notes").read_text() == "never flushed"


def test_a_number_in_place_of_metrics_is_explained(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        with pytest.raises(CheckpointError, match="metrics must be a dict, not a float"):
            checkpoints.save(1, 0.5)
