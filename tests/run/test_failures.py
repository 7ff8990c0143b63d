"""A failure is told, and leaves nothing wrong behind."""

import errno
import logging
import signal

import pytest
from helpers import eventually, filled, flip_byte, on_write, save_steps, steps_of

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning


def no_room(chunks):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_background_failure_is_logged_when_it_happens(run, caplog):
    with pytest.raises(CheckpointError), Checkpointer(run, filled(0)) as checkpoints:
        with on_write("rank-00000-model", no_room):
            checkpoints.save(1)
            (record,) = eventually(lambda: caplog.get_records("call"), 20)
    assert record.levelno == logging.ERROR and "No space left" in record.getMessage()


def test_a_failure_is_not_lost_behind_system_exit(run, capsys):
    with on_write("rank-00000-model", no_room), pytest.raises(SystemExit):
        with Checkpointer(run, filled(0)) as checkpoints:
            checkpoints.save(1)
            raise SystemExit(1)
    assert "error: save(step=1) failed" in capsys.readouterr().err


@pytest.mark.parametrize("stop_step", [1, 2])
def test_an_earlier_failure_does_not_cancel_the_save_at_a_stop(run, stop_step):
    with pytest.raises(CheckpointError, match="save.step=1. failed"):
        with Checkpointer(run, filled(0)) as checkpoints:
            with on_write("rank-00000-model", no_room):
                eventually(checkpoints.save(1).done)
            signal.raise_signal(signal.SIGTERM)
            checkpoints.maybe_save(stop_step)
            assert checkpoints.stopped
    assert steps_of(run) == [stop_step]


def test_a_failed_on_commit_does_not_cancel_the_save_at_a_stop(run):
    with pytest.raises(CheckpointError, match="on_commit of step 1"):
        with Checkpointer(run, filled(0), on_commit=lambda c: 1 / (c.step - 1)) as checkpoints:
            checkpoints.save(1).wait()
            eventually(checkpoints._rank.hook.failure)
            signal.raise_signal(signal.SIGTERM)
            checkpoints.maybe_save(2)
    assert steps_of(run) == [1, 2]


def test_after_a_failed_restore_nothing_is_written_until_one_succeeds(run, tmp_path):
    _, second = save_steps(run, [1, 2])
    flip_byte(second / "rank-00000-model.safetensors", -9)
    with Checkpointer(run, filled(0), save_every=1) as checkpoints:
        with pytest.raises(CheckpointError, match="no checkpoint that loads"):
            checkpoints.restore(step=2)
        for call in ("save", "maybe_save", "snapshot", "export"):
            with pytest.raises(CheckpointError, match=r"refused, since restore\(\) has failed"):
                getattr(checkpoints, call)(tmp_path / "out" if call == "export" else 3)
        checkpoints.restore(step=1)
        checkpoints.save(3)
    assert steps_of(run) == [1, 2, 3] and not (tmp_path / "out").exists()


def test_waiting_for_a_snapshot_that_nothing_holds_raises(run):
    with Checkpointer(run, filled(0)) as checkpoints, pytest.warns(CheckpointWarning):
        with pytest.raises(CheckpointError, match="step 4 is not held"):
            checkpoints.snapshot(4).wait()
