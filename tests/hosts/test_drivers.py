"""A driver on the head, and its own actors on other nodes."""

import pytest
import ray
from helpers import eventually, exported, fill, filled, value_of
from nodes import drain
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.actors import agents


@ray.remote
class Worker:
    def __init__(self, name):
        self.model = filled(0)
        orchestrator.attach(name, self.model)

    def fill(self, value):
        fill(self.model, value)

    def value(self):
        return value_of(self.model.parameters())


def start(policy, critic):
    places = (NodeAffinitySchedulingStrategy(each.node_id, soft=False) for each in (policy, critic))
    named = zip(("policy", "critic"), places, strict=True)
    return [Worker.options(scheduling_strategy=at, num_cpus=0).remote(name) for name, at in named]


@pytest.mark.parametrize("tier", ["memory", "local", "storage"])
def test_new_workers_go_on_after_a_power_cut_and_stop_at_a_drain(nodes, tmp_path, tier):
    run, options = tmp_path / "run", {}
    if tier == "local":
        options = {"snapshot_path": nodes.local / "snapshots"}
    elif tier == "storage":
        run, options = nodes.local / "run", {"shared_storage": False, "replicate": True}
    first, second, spare = nodes.add_several(3)
    workers, position = start(first, second), {"step": 1}
    options["state"] = {"position": position}
    with pytest.raises(
        CheckpointError, match=r"rank 0 of 'critic' \(on .*\) has been out of reach"
    ):
        with Checkpointer(run, workers=workers, **options) as checkpoints:
            ray.get([worker.fill.remote(1) for worker in workers])
            (checkpoints.save if tier == "storage" else checkpoints.snapshot)(1).wait()
            assert not [*nodes.local.rglob("rank-0000[12]*")]  # the head takes no copy
            second.power_off()
            checkpoints.save(2)

    earlier, workers, position["step"] = workers, start(spare, first), 0
    with Checkpointer(run, workers=workers, **options) as checkpoints:
        assert (checkpoints.restore(), checkpoints.restored.tier) == (1, tier)
        assert [*ray.get([worker.value.remote() for worker in workers]), position["step"]] == [
            1
        ] * 3
        checkpoints.export(tmp_path / "out", model="critic").wait()
        drain(spare)
        eventually(lambda: checkpoints.maybe_save(2), 30).wait()
        assert checkpoints.stopped
    assert value_of(exported(tmp_path / "out").values()) == 1
    # The agents that serve the nodes' disks last as long as the process that has started them.
    for worker in earlier + workers:
        ray.kill(worker)
    while agents._actors:
        ray.kill(agents._actors.popitem()[1])
