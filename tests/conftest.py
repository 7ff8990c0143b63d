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
pytest.register_assert_rewrite("architectures", "helpers")
pytest_plugins = ["head"]


def pytest_collection_modifyitems(items):
    """The pool's Ray lasts, and slow tests that bring a cluster would mistake it for theirs."""
    items.sort(key=lambda item: "on_ranks" in item.fixturenames and "slow" in item.keywords)


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(2, function, ...)` is `launch` on ranks that are already running."""
    from pool import RankPool  # the GPU tests run without Ray

    return RankPool()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
