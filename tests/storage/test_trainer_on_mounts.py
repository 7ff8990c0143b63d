"""The Trainer's mixin on each mount. The oracle is the stock Trainer on a disk."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from helpers import ROOT, assert_same, command, contents, exported, free_port
from mounts import KINDS, mounted, only_on
from trainers import LONE, Crash, Managed, folders_in, train

from orchestrator import list_checkpoints
from orchestrator.hf.folders import Folders
from orchestrator.storage.local import LocalPath

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*has not restored")]

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    run = tmp_path_factory.mktemp("stock")
    return run, train(transformers.Trainer, LONE, run)


@pytest.fixture(scope="module")
def best(tmp_path_factory):
    run = tmp_path_factory.mktemp("best")
    return run, train(transformers.Trainer, LONE, run, out=run / "best", **BEST)


def test_it_rotates_resumes_on_another_host_and_loads_the_best(hosts, best, tmp_path):
    first, second, idle = (host / "run" for host in hosts)
    with pytest.raises(AssertionError, match="a failure"):
        train(Managed, LONE, first, out=first / "best", callbacks=[Crash(5)], **BEST)
    shutil.copytree(first / "checkpoint-4", tmp_path / "copy")
    assert train(Managed, LONE, second, 2, True, out=second / "best", **BEST) == best[1]
    assert sorted(os.listdir(idle)) == sorted([".orchestrator", *os.listdir(best[0])])
    for name in os.listdir(best[0]):
        loaded = transformers.GPT2LMHeadModel.from_pretrained(idle / name)
        expected = transformers.GPT2LMHeadModel.from_pretrained(best[0] / name)
        assert_same(loaded.state_dict(), expected.state_dict())
    assert command("verify", idle / "checkpoint-8").exit_code == 0
    assert train(Managed, LONE, tmp_path / "new", 3, str(tmp_path / "copy"), **BEST) == best[1]


class Reader(transformers.TrainerCallback):
    """Holds every file of every checkpoint open, as an evaluation beside the job might."""

    def __init__(self, held):
        self.held = held

    def on_save(self, args, state, control, **others):
        for file in filter(Path.is_file, Path(args.output_dir).glob("checkpoint-*/**/*")):
            self.held.enter_context(file.open("rb"))


@only_on("Nfs", *(pytest.param(kind, marks=pytest.mark.release) for kind in KINDS[1:]))
def test_it_rotates_and_replaces_folders_that_a_reader_has_open(hosts, stock):
    run = hosts[0] / "run"
    with ExitStack() as held:
        train(Managed, LONE, run, callbacks=[Reader(held)], save_total_limit=2)
        assert folders_in(hosts[1] / "run") == [6, 8]
        (run / "checkpoint-8/notes.txt").write_text("mine")
        resume, readers = str(run / "checkpoint-6"), [Reader(held)]
        assert train(Managed, LONE, run, 2, resume, callbacks=readers) == stock[1]
    train(Managed, LONE, run, 2, True)
    assert sorted(os.listdir(hosts[2] / "run")) == [".orchestrator", "checkpoint-6", "checkpoint-8"]
    assert (hosts[2] / "run/checkpoint-8/notes.txt").read_text() == "mine"
    assert_same(exported(hosts[2] / "run/checkpoint-8"), exported(stock[0] / "checkpoint-8"))


class OwnFiles(Managed):
    def _save(self, output_dir=None, state_dict=None):
        Path(output_dir, "head.txt").write_text(str(self.state.global_step))
        Path(output_dir, "config.json").write_text("{}")


@only_on("Mountpoint")
def test_a_subclass_that_writes_files_and_save_only_model(hosts):
    train(OwnFiles, LONE, hosts[0] / "own", max_steps=4, save_total_limit=1)
    assert folders_in(hosts[2] / "own") == [4] and list_checkpoints(hosts[2] / "own/checkpoint-4")
    assert (hosts[2] / "own/checkpoint-4/head.txt").read_text() == "4"
    train(Managed, LONE, hosts[0] / "run", max_steps=4, save_total_limit=1, save_only_model=True)
    assert folders_in(hosts[2] / "run") == [4] and exported(hosts[2] / "run/checkpoint-4")


@only_on("Mountpoint")
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.release)])
def test_a_job_that_dies_while_it_copies_or_deletes_a_folder_resumes(
    hosts, stock, tmp_path, stride
):
    run, states = hosts[0] / "run", []

    def noting(method):
        def call(place, *arguments):
            method(place, *arguments)
            if any(run.rglob("step-*4_e*")) and (files := contents(run)) not in states:
                states.append(files)

        return call

    def watched(method):
        def call(*arguments):
            changes = {"write": noting(LocalPath.write), "remove": noting(LocalPath.remove)}
            with patch.multiple(LocalPath, **changes):
                method(*arguments)

        return call

    with (
        patch.multiple(Folders, publish=watched(Folders.publish), rotate=watched(Folders.rotate)),
        pytest.raises(AssertionError, match="a failure"),
    ):
        train(Managed, LONE, run, save_total_limit=1, callbacks=[Crash(4)])
    assert len(states) > 25
    for number, files in enumerate(states[::stride]):
        crashed = tmp_path / str(number)
        for path, data in files.items():
            (crashed / path).parent.mkdir(parents=True, exist_ok=True)
            (crashed / path).write_bytes(data)
        last, steps = transformers.trainer_utils.get_last_checkpoint(crashed), Steps()
        assert (
            train(Managed, LONE, crashed, 2, last, callbacks=[steps], save_total_limit=1)
            == stock[1]
        )
        assert steps.taken == [5, 6, 7, 8] and folders_in(crashed) == [8]
        assert [*crashed.rglob("step-*")] == [Path(list_checkpoints(crashed)[0].path)]


class Steps(transformers.TrainerCallback):
    def __init__(self):
        self.taken = []

    def on_step_end(self, args, state, control, **others):
        self.taken.append(state.global_step)


ON_A_HOST = """
import os, sys
from pathlib import Path
from mounts import see_at

rank, (home, *kinds) = int(os.environ["RANK"]), map(Path, sys.argv[1:])
for folder in (home, *kinds):
    see_at(folder / "alpha", folder / ("alpha", "beta")[rank])

import transformers
from trainers import Managed, train
from training import Setup

class Loads(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **others):
        type(model).from_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}")

setup = Setup("ddp", model="gpt2")
train(transformers.Trainer, setup, home / "stock", out=home / "stock/out", max_steps=6)
for kind in kinds:
    options = {"max_steps": 6, "save_total_limit": 1, "callbacks": [Loads()]}
    train(Managed, setup, kind / "alpha/run", out=home / "alpha" / kind.name, **options)
    train(Managed, setup, kind / "alpha/each", save_on_each_node=True, **options)
"""


@pytest.mark.release
def test_two_hosts_train_on_each_mount_and_save_the_model_to_disks_of_their_own(tmp_path):
    with ExitStack() as stack:
        for name in (*KINDS, "alpha", "beta"):
            (tmp_path / name).mkdir()
        idle = [stack.enter_context(mounted(kind, tmp_path / kind))[2] for kind in KINDS]
        group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        group |= {
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
        }
        group["PYTHONPATH"] = f"{os.environ['PYTHONPATH']}:{ROOT}/tests/support"
        arguments = [sys.executable, "-c", ON_A_HOST, tmp_path, *(tmp_path / k for k in KINDS)]
        ranks = [subprocess.Popen(arguments, env=os.environ | group | {"RANK": r}) for r in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait() for rank in ranks] == [0, 0]
        expected = exported(tmp_path / "stock/out")
        for kind, host in zip(KINDS, idle, strict=True):
            assert_same(exported(tmp_path / "alpha" / kind), expected)
            for run in (host / "run", host / "each"):
                assert sorted(os.listdir(run)) == [".orchestrator", "checkpoint-6"]
                assert_same(exported(run / "checkpoint-6"), expected)
                assert command("verify", run / "checkpoint-6").exit_code == 0
    assert not os.listdir(tmp_path / "beta")
