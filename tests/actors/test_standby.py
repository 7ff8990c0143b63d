"""A standby must become the rank that a cold start would have given."""

import os
import subprocess
import textwrap

import pytest
from helpers import eventually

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
        import settings, grouped
        import torch.distributed as dist
        from starter import start
        start("gloo")
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()
        facts = settings.FLAVOUR, os.environ["FLAVOUR"], settings.ARGUMENTS, settings.RANK
        is_warm = settings.IMPORTED_AT < os.path.getmtime("struck") if attempt != "0" else False
        with open(f"report-{attempt}-{rank}", "a") as report:
            print(*facts, grouped.SIZE, is_warm, file=report)
        if attempt == "1":
            import ported
        while attempt != "2" and not os.path.exists(f"fail-{attempt}"):
            time.sleep(0.1)
        sys.exit(attempt != "2")
    """,
    "lib/settings.py": """
        import os, sys, time
        FLAVOUR, RANK, ARGUMENTS = os.environ["FLAVOUR"], os.environ["RANK"], sys.argv[1:]
        IMPORTED_AT, EVERYTHING = time.time(), dict(os.environ)
    """,
    "lib/grouped.py": """
        import torch.distributed as dist
        SIZE = dist.get_world_size() if dist.is_initialized() else 1
    """,
    "lib/starter.py": "from torch.distributed import init_process_group as start",
    "lib/ported.py": "import os; PORT = os.environ.get('MASTER_PORT')",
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
    for attempt, is_warm in enumerate([False, True, False]):
        for rank in (0, 1):
            report = (tmp_path / f"report-{attempt}-{rank}").read_text()
            assert report == f"plain plain ['-x'] {rank} 2 {is_warm}\n"
    assert "standbys cannot import grouped: it uses the process group" in log.read_text()
    assert "no standby for ranks 0, 1: an import has read MASTER_PORT" in log.read_text()
