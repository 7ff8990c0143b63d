"""Other tools' checkpoints from more ranks than `make test` keeps running."""

import foreign
import pytest
import ray
from helpers import assert_same, command, exported
from training import Setup

from orchestrator import launch

pytestmark = pytest.mark.slow

ENGINES = [("zero", "zero2"), ("zero", "zero3"), ("dcp", "fsdp2"), ("dcp-hf", "fsdp2")]


def write_all(folder):
    return [foreign.write(t, Setup(engine, 5), folder / f"{t}-{engine}") for t, engine in ENGINES]


def test_output_is_bit_exact(tmp_path):
    try:
        weights, *_ = launch(write_all, tmp_path, ranks=5)
    finally:
        ray.shutdown()  # later tests bring clusters of their own
    for (tool, engine), expected in zip(ENGINES, weights, strict=True):
        assert (
            command("consolidate", tmp_path / f"{tool}-{engine}", tmp_path / "out").exit_code == 0
        )
        assert_same(exported(tmp_path / "out"), expected)
