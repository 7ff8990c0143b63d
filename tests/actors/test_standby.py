"""A standby must become the rank that a cold start would have given."""

import os
import subprocess
import sys
import textwrap

import pytest
from helpers import eventually

from orchestrator.actors import standby

pytestmark = pytest.mark.slow

FILES = {
    "train.py": """
        import os, sys
        os.environ["FLAVOUR"] = os.environ.get("FLAVOUR", "") + "plain"
        sys.path.insert(0, "lib")
        import main_loop
    """,
    "lib/main_loop.py": """
        import os, sys, time
        import settings
        import torch.distributed as dist
        import starter
        import grouped
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()
        facts = settings.FLAVOUR, os.environ["FLAVOUR"], settings.ARGUMENTS, settings.RANK
        is_warm = settings.IMPORTED_AT < os.path.getmtime("struck") if attempt != "0" else False
        with open(f"report-{attempt}-{rank}", "a") as report:
            print(*facts, grouped.SIZE, is_warm, file=report)
        assert settings.PORT == os.environ["MASTER_PORT"]
        while attempt != "2" and not os.path.exists(f"fail-{attempt}"):
            time.sleep(0.1)
        sys.exit(attempt != "2")
    """,
    "lib/settings.py": """
        import os, sys, time
        FLAVOUR, RANK, ARGUMENTS = os.environ["FLAVOUR"], os.environ["RANK"], sys.argv[1:]
        IMPORTED_AT, PORT = time.time(), os.environ.get("MASTER_PORT")
    """,
    "lib/grouped.py": """
        import torch.distributed as dist
        SIZE = dist.get_world_size() if dist.is_initialized() else 1
    """,
    "lib/starter.py": "from torch.distributed import init_process_group as start; start('gloo')",
}


def test_a_script_and_its_own_modules(tmp_path):
    (tmp_path / "lib").mkdir()
    for name, code in FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(code))
    run = ["orchestrator", "run", "--ranks", "2", "--standby", "--max-restarts", "2"]
    log, environment = tmp_path / "log", os.environ | {"RAY_ADDRESS": "local"}
    with log.open("w") as errors:
        driver = subprocess.Popen(
            [*run, "train.py", "-x"], cwd=tmp_path, stderr=errors, env=environment
        )
    try:
        for attempt in (0, 1):
            eventually(lambda n=attempt: log.read_text().count("standbys are ready") > n)
            (tmp_path / "struck").touch()
            (tmp_path / f"fail-{attempt}").touch()
        assert driver.wait(90) == 0, log.read_text()
    finally:
        driver.terminate()
    assert "standbys cannot import starter: it makes a process group" in log.read_text()
    for attempt, is_warm in enumerate([False, True, True]):
        for rank in (0, 1):
            report = (tmp_path / f"report-{attempt}-{rank}").read_text()
            assert report == f"plain plain ['-x'] {rank} 2 {is_warm}\n"


def test_a_module_that_names_a_changed_variable_is_found(tmp_path, monkeypatch):
    (tmp_path / "sized.py").write_text("import os; SIZE = os.environ.get('WORLD_SIZE')")
    monkeypatch.syspath_prepend(tmp_path)
    modules = [__import__("sized").__name__, "torch.distributed.distributed_c10d"]
    assert standby._named_in(modules, {"WORLD_SIZE", "RANK"}) == {"WORLD_SIZE"}


RECORD_READS = """
import os, re
read = set()
class Recording(type(os.environ)):
    def __getitem__(self, name):
        read.add(os.fsdecode(name))
        return super().__getitem__(name)
os.environ.__class__ = Recording
import accelerate, deepspeed, orchestrator.checkpointer, torch._dynamo, torch.distributed.fsdp
from transformers import LlamaForCausalLM, Trainer
of_a_rank = re.compile("((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_.*")
assert read and not (found := [*filter(of_a_rank.fullmatch, read)]), found
"""


def test_the_trusted_packages_read_no_rank_variable_on_import():
    assert all(name in RECORD_READS for name in standby.READ_ONLY_IN_CALLS)
    subprocess.run([sys.executable, "-c", RECORD_READS], check=True)
