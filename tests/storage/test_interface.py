"""What a back end must supply is enough for all that we do with storage."""

import safetensors.torch
from dict_storage import DictPath, stored_in
from helpers import assert_same, fill, filled, restored_value

from orchestrator import Checkpointer
from orchestrator.storage import Location


def test_six_methods_are_enough_to_save_prune_export_and_restore():
    assert {name for name in vars(DictPath) if name[0] != "_"} == Location.__abstractmethods__
    assert len(Location.__abstractmethods__) == 6
    root, model = DictPath("store"), filled(0)
    with stored_in(root):
        with Checkpointer("run", model, keep_last=1) as checkpoints:
            checkpoints.export("out", max_shard_size=300).wait()
            for step in (1, 2):
                fill(model, step)
                checkpoints.save(step, export="out").wait()
        assert restored_value("run") == (2, 2)
    assert (root / "run").names() == [".orchestrator", "step-00000002_e1_s2"]
    assert (root / "out").names() == ["model.safetensors"]
    weights = safetensors.torch.load((root / "out/model.safetensors").read())
    assert_same(weights, dict(model.state_dict()))
