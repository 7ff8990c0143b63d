import os
import sys

import loopback
import pytest
from hypothesis import settings

loopback.confine()
os.environ.update(DS_ACCELERATOR="cpu", TOKENIZERS_PARALLELISM="false", RAY_DEDUP_LOGS="0")
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")
pytest_plugins = ["head"]


class SharedRanks:
    """Rank actors by world size. Starting one takes seconds, so tests take turns on them."""

    def __init__(self):
        self._groups = {}

    def __call__(self, size, function, *arguments, **keywords):
        from orchestrator.actors import cluster
        from orchestrator.actors.group import RankGroup
        from orchestrator.actors.packing import pack
        from orchestrator.actors.placement import ResourceRequest

        cluster.connect()
        if size not in self._groups:
            self._groups[size] = RankGroup("tests", ResourceRequest(size))
        try:
            return self._groups[size].run(pack(function, *arguments, **keywords))
        except BaseException:
            self._groups.pop(size).close()  # some rank may be stuck in a collective
            raise


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(2, function, ...)` is `launch` on ranks that are already running."""
    return SharedRanks()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
