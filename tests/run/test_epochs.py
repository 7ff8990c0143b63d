"""Two jobs on one run: the newer one fences the older."""

import threading

import pytest
from helpers import (
    filled,
    on_write,
    restored_value,
    save_steps,
    steps_of,
)

from orchestrator import Checkpointer, CheckpointError


def test_a_resubmitted_job_fences_its_predecessor(run):
    with Checkpointer(run, filled(1), keep_last=1) as old:
        old.save(1).wait()
        with Checkpointer(run, filled(2)) as new:
            new.save(2).wait()
            with pytest.raises(CheckpointError, match="superseded"):
                old.save(9).wait()
            new.save(3)
    assert steps_of(run) == [1, 2, 3]


def test_a_predecessor_that_is_overtaken_while_it_writes_does_not_commit(run):
    writing, overtaken = threading.Event(), threading.Event()

    def pause_once(chunks):
        if not writing.is_set():
            writing.set()
            overtaken.wait(60)
        yield from chunks

    with on_write("rank-00000-state", pause_once), Checkpointer(run, filled(1), keep_last=1) as old:
        handle = old.save(9)
        writing.wait(60)
        save_steps(run, [2])
        overtaken.set()
        with pytest.raises(CheckpointError, match="superseded"):
            handle.wait()
    assert len(list(run.glob("step-*"))) == 1
    assert steps_of(run) == [2] and restored_value(run) == (2, 2)


@pytest.mark.parametrize("first_to_save", ["older", "newer"])
def test_the_job_that_opened_last_wins_whichever_saves_first(run, first_to_save):
    older, newer = (Checkpointer(run, filled(value), keep_last=1) for value in (1, 2))
    if first_to_save == "older":
        older.save(1).wait()
    newer.save(500).wait()
    with Checkpointer(run, filled(0)) as evaluator:  # which fences nobody
        evaluator.restore()
    for _ in range(2):
        with pytest.raises(CheckpointError, match="superseded"):
            older.save(2).wait()
    newer.save(600)
    newer.close(), older.close()
    assert steps_of(run) == ([1, 600] if first_to_save == "older" else [600])
