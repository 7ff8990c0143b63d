"""How the tests are divided, and how to write one.

A file that you name to pytest runs even if `make test` leaves it out. Add `-m ''` for its slow and
release tests. Only one Ray runs at a time, so a test that starts Ray needs the mark `ray`, which
the fixtures `on_ranks`, `own_actors` and `head` imply. Take the cheapest ranks that will do:

    Simulation      the real rank-side code on a fake clock: time-outs, deaths, orderings
    on_threads      threads of this process: anything without a collective
    on_a_store      threads that meet on a store, as under torchrun: faults of the link
    JobWithAgents   threads with node agents that outlive them: snapshots in memory
    Nodes           threads on nodes that each have a snapshot_path: snapshots on disk
    on_ranks        up to four actors of a shared pool: engines
    own_actors      groups of plain actors, with the test as their driver: workers=
    nodes           processes on hosts made of namespaces: power cuts, partitions (run apart)
"""

import gc
import os
import re
import sys
from collections import Counter
from itertools import chain
from pathlib import Path

import loopback
import pytest
import simulated_gpu
from hypothesis import settings
from startup import sitecustomize

loopback.confine()
os.environ.update(DS_ACCELERATOR="cpu", TOKENIZERS_PARALLELISM="false", RAY_DEDUP_LOGS="0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads spin, and other tests need the cores
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.getenv("PYTHONPATH")])
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("architectures", "helpers")

_GPU_TESTS = Path(__file__).resolve().parent / "gpu"
_START_RAY = (
    "tests/actors/",
    "tests/engines/xla/test_xla.py",
    "tests/hosts/",
    "tests/formats/test_five_ranks.py",
)
# Of the tests on the pool's ranks, `make test` runs these, and `make test-slow` the others.
_QUICK_ON_RANKS = ("tests/actors/", "tests/restore/test_resume_matrix.py::test_fp32")
# `make test-slow` runs these too, which keeps `make test` short.
_LONG_FILES = (
    "tests/export/test_adapters.py",
    "tests/export/test_architectures.py",
    "tests/export/test_own_folders.py",
    "tests/formats/test_malformed_input.py",
    "tests/hf/test_checkpoint_folders.py",
    "tests/hf/test_subclasses.py",
    "tests/libraries/",
    "tests/publish/test_models.py",
    "tests/restore/test_other_runs.py",
    "tests/run/test_stopping.py",
    "tests/test_lightning.py",
)
# `make test-release` runs these, which keeps CI short. CI has a shorter relative of each.
_LONG_VARIANTS = re.compile(
    r"""test_benchmarks.*(recovering|replicating|consolidating|publishing|saving|\[rl)
    | test_crash_sweep.*\[(save.on.two.ranks|export.one.over|export.many.over.one)
    | test_crash_sweep.*\[(save.by.way|snapshot-error|publish-error)
    | test_deepspeed_parallelism.*\[4-
    | test_example.py
    | test_five_ranks
    | test_kills.py
    | test_dcp_statefuls.*(ddp-fsdp2|saved\[titan)
    | test_drivers.*\[(local|storage)
    | test_jobs.*(example_of_a_killed_job|trainer_under_orchestrator_run)
    | test_launchers.*(launcher_to_launcher|example_of_experts)
    | test_nodes.*(test_node_local_disks|the_free_(one|slice)|slice_that_comes|could_grow)
    | test_commands.*(torchrun.*\[0|local_head)
    | test_own_actors.*past_step_timeout
    | test_own_actors.*(half_of_a_step\[groups|from_the_snapshot\[local|writes\[(fsdp2|zero3))
    | test_partitions.*(\[60|not_fenced|broken_strangers)
    | test_package.*from_git\[True
    | test_peft.*what_peft_saves.*fsdp1
    | test_recovery.*(tpu_slice|no_restart|frees_the_memory\[[29]|with_copies)
    | test_stuck_jobs.*hangs_twice
    | test_launchers.*(have_step_timeout.lightning|by_default_a_stuck|snapshot_is_kept.1-gil)
    | test_train_and_tune.*(script|ray_train)
    | test_stores.*(first_page|lasting_failure.*gs)
    | test_xla.*(other_environment|tpu_example)
    """,
    re.VERBOSE,
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="put the helpers' models on a GPU")


def pytest_configure(config):
    paths = (Path(argument).resolve() for argument in config.args)
    if config.getoption("gpu") or any(path.is_relative_to(_GPU_TESTS) for path in paths):
        _find_gpus()
    config.pluginmanager.import_plugin("head")  # only now, since it imports torch


def _find_gpus():
    try:
        simulated_gpu.install()
    except simulated_gpu.Unavailable as error:
        raise pytest.UsageError(error) from None
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(
            "This torch was built for GPUs, and finds none. To simulate them, use its CPU build."
        )


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    is_whole_suite = config.args_source is not config.ArgsSource.ARGS  # a named file runs in full
    for item in items:
        if {"on_ranks", "own_actors", "head"} & {*item.fixturenames} or item.nodeid.startswith(
            _START_RAY
        ):
            item.add_marker("ray")
        if is_whole_suite and _is_left_to_the_slow_suite(item):
            item.add_marker("slow")
        if _LONG_VARIANTS.search(item.nodeid):
            item.add_marker("release")
    # The pool's Ray lasts, and long tests that bring a cluster would mistake it for theirs.
    items.sort(key=lambda item: _is_on_a_pool(item) and _is_long(item))


def _is_left_to_the_slow_suite(item):
    if _is_on_a_pool(item):
        return not item.nodeid.startswith(_QUICK_ON_RANKS)
    return item.nodeid.startswith(_LONG_FILES)


def _is_on_a_pool(item):
    return not {"on_ranks", "own_actors"}.isdisjoint(item.fixturenames)


def _is_long(item):
    return any(mark.name in ("slow", "release") for mark in item.iter_markers())


def pytest_terminal_summary(terminalreporter):
    seconds = Counter()
    for report in chain.from_iterable(terminalreporter.stats.values()):
        if isinstance(report, pytest.TestReport):
            seconds[report.fspath] += report.duration
    if len(seconds) > 1:
        terminalreporter.section("slowest files")
        for file, total in seconds.most_common(20):
            terminalreporter.line(f"{total:.1f}s {file}")


def pytest_collection_finish():
    """Accelerate and Lightning collect garbage often, and would walk all libraries each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def only_marked_tests_start_ray(request):
    """The others run beside them, and two Rays on one machine would get in each other's way."""
    with pytest.MonkeyPatch.context() as patches:
        if not request.node.get_closest_marker("ray"):
            patches.setenv("RAY_ADDRESS", "http:// (this test needs @pytest.mark.ray)")
        yield


@pytest.fixture(autouse=True)
def models_on_a_gpu(request):
    """The tests in tests/gpu choose their own devices."""
    with pytest.MonkeyPatch.context() as patches:
        if request.config.getoption("gpu") and not request.path.is_relative_to(_GPU_TESTS):
            patches.setenv("TEST_DEVICE", "cuda")
        yield


@pytest.fixture(scope="session")
def rank_pool():
    from pool import RankPool  # the GPU tests run without Ray

    return RankPool()


@pytest.fixture(scope="module")
def on_ranks(rank_pool):
    """`on_ranks(2, function, ...)` is `launch` on ranks that are already running."""
    yield rank_pool
    rank_pool.end_if_worn()


@pytest.fixture(scope="module")
def own_actors():
    """`own_actors.groups(2, 1)` gives plain Ray actors, for a Checkpointer's `workers`."""
    from own_actors import ActorPool

    yield (pool := ActorPool())
    pool.close()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
