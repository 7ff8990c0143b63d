"""Reading a run that is damaged, read-only, or being pruned, and naming what is left unread."""

import errno
import os
import re
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from helpers import (
    ROOT,
    Box,
    assert_refused,
    command,
    exported,
    fill,
    filled,
    restored_value,
    save_steps,
    value_of,
)
from safetensors.torch import save_file

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.formats.ours import shard
from orchestrator.storage.local import LocalPath

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


@pytest.mark.parametrize("bit", range(8))
def test_a_flipped_bit_in_the_version_is_damage(run, bit):
    manifest = save_steps(run, [1, 2])[1] / "manifest.json"
    data = bytearray(manifest.read_bytes())
    data[re.search(rb'"version": (\d)', data).start(1)] ^= 1 << bit
    manifest.write_bytes(data)
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert restored_value(run) == (1, 1)


@contextmanager
def pruned_at_read(run, number, times=1):
    """At a reader's read of that number, a job commits a newer step and prunes."""
    read, reads, steps = LocalPath.read_into, [], iter(range(2, 2 + times))
    job = Checkpointer(run, model := filled(0), keep_last=1)
    job.restore()

    def read_or_prune(file, offset, out):
        reads.append(file)
        if len(reads) == number and (step := next(steps, None)):
            with patch.object(LocalPath, "read_into", read):
                fill(model, step)
                job.save(step).wait()
            reads.clear()
        read(file, offset, out)

    with job, patch.object(LocalPath, "read_into", read_or_prune):
        # Without windows, each of the tiny tensors takes a read, as a large one would.
        with (
            patch.object(LocalPath, "readers", lambda *_: 1),
            patch.object(shard, "SMALL_BYTES", 0),
        ):
            with patch("orchestrator.formats.source.default_workers", lambda: 1):
                yield


@pytest.mark.parametrize("number", [1, 2, 3, 5, 10])
def test_a_reader_moves_on_to_the_newer_checkpoint(tmp_path, number):
    runs = [tmp_path / name for name in ("restore", "verify", "consolidate")]
    for run in runs:
        save_steps(run, [1])
    with pruned_at_read(runs[0], number):
        assert restored_value(runs[0]) == (2, 2)
    with pruned_at_read(runs[1], number):
        assert "step-00000002" in command("verify", runs[1]).stdout
    with pruned_at_read(runs[2], number):
        assert command("consolidate", runs[2], tmp_path / "out").exit_code == 0
    assert value_of(exported(tmp_path / "out").values()) == 2


def test_a_reader_that_can_never_keep_up_says_so(run):
    save_steps(run, [1])
    with pruned_at_read(run, 3, times=50):
        assert_refused(command("verify", run), "faster than they can be read")
        with pytest.raises(CheckpointError, match="faster than they can be read"):
            restored_value(run)


def test_a_read_only_run_restores_and_refuses_to_save(run, tmp_path):
    save_steps(run, [1])
    with patch.object(LocalPath, "write", side_effect=OSError(errno.EROFS, "Read-only")):
        with Checkpointer(run, model := filled(0)) as checkpoints:
            assert checkpoints.restore() == value_of(model.parameters()) == 1
            with pytest.raises(CheckpointError, match="Read-only"):
                checkpoints.save(2).wait()
        with pytest.raises(CheckpointError, match="Read-only"):
            Checkpointer(tmp_path / "new", model)


def test_one_of_the_runs_own_checkpoints_is_loaded_by_its_path(run):
    first, _ = save_steps(run, [1, 2])
    (run / "best").symlink_to(first.name)
    assert restored_value(run, source=first) == restored_value(run, source=run / "best") == (1, 1)
    assert restored_value(run, source=run, step=1) == (1, 1)
    with pytest.raises(CheckpointError, match="not a committed checkpoint; its run has: 2, 1"):
        restored_value(run, source=run / "step-00000009_e1_s9")


def test_what_was_saved_and_is_not_asked_for_is_named(run):
    model = filled(1)
    state = {"ema": filled(2), "box": Box(1)}
    with Checkpointer(run, model, torch.optim.Adam(model.parameters()), state=state) as checkpoints:
        checkpoints.save(1)
    with pytest.warns(CheckpointWarning, match="also holds 'box', 'ema', 'optimizer'"):
        restored_value(run)
    assert restored_value(run, weights_only=True) == (1, 1)


def test_another_tools_optimizer_is_not_dropped_in_silence(run, tmp_path):
    model, source = filled(1), tmp_path / "checkpoint-5"
    source.mkdir()
    save_file(model.state_dict(), source / "model.safetensors")
    with Checkpointer(run, model, torch.optim.Adam(model.parameters())) as checkpoints:
        checkpoints.restore(source)
        (source / "optimizer.pt").touch()
        checkpoints.restore(source, weights_only=True)
        with pytest.warns(CheckpointWarning, match="optimizer is another tool's"):
            checkpoints.restore(source)
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    model.register_buffer("ids", torch.arange(2))
    with Checkpointer(run, model, torch.optim.Adam(model.parameters())) as checkpoints:
        with pytest.warns(CheckpointWarning, match="optimizer is another tool's"):
            checkpoints.restore(ROOT / "tests/fixtures/foreign/zero3")


@pytest.mark.parametrize("name", ["list", "inspect", "verify"])
def test_a_name_outside_the_terminals_encoding_is_escaped(tmp_path, name):
    save_steps(run := tmp_path / "実験", [1])
    variables = os.environ | {"PYTHONIOENCODING": "latin-1"}
    result = subprocess.run(["orchestrator", name, run], env=variables, capture_output=True)
    assert result.returncode == 0 and rb"\u5b9f\u9a13" in result.stdout
