"""What the real Ray Train and Tune are told of commits."""

from pathlib import Path

import pytest
import ray
import torch
from helpers import value_of
from ray import train, tune
from ray.train.torch import TorchTrainer
from ray.tune.schedulers import PopulationBasedTraining

import orchestrator

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def own_ray():
    ray.init("local", num_cpus=2, include_dashboard=False)
    yield
    ray.shutdown()


def test_the_result_of_ray_train_loads_and_holds_no_copy(run, tmp_path):
    def loop():
        model = torch.nn.Linear(300, 300)
        with orchestrator.Checkpointer(run, model, save_every=2, keep_last=1) as checkpoints:
            for step in range(1, 7):
                model.weight.data[:] = model.bias.data[:] = step
                checkpoints.maybe_save(step, {"loss": 1 / step})

    result = TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=str(tmp_path / "results")),
    ).fit()
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [2, 4, 6]
    assert result.metrics["loss"] == 1 / 6
    assert value_of(orchestrator.read(result.checkpoint).values()) == 6
    with result.checkpoint.as_directory() as folder:
        assert sum(file.stat().st_size for file in Path(folder).iterdir()) < 1000
        assert orchestrator.read(folder).step == 6
    with pytest.raises(orchestrator.CheckpointError, match="step 2 .* pruned"):
        orchestrator.read(result.best_checkpoints[0][0])


@pytest.mark.parametrize("reporter", ["checkpointer", "script"])
def test_population_based_training_clones_a_trial_with_a_new_rate(tmp_path, reporter):
    """Each step adds the rate to the weight, so a clone shows in the weight."""

    def trial(config):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), config["lr"])
        run = tmp_path / tune.get_context().get_trial_id()
        with orchestrator.Checkpointer(run, model, optimizer, keep_last=3) as checkpoints:
            for step in range(checkpoints.restore() + 1, 7):
                model.weight.grad = -torch.ones(1, 1)
                optimizer.step()
                metrics = {"weight": model.weight.item()}
                if reporter == "script":
                    checkpoints.save(step).wait()
                    checkpoints.maybe_save(step)  # a later call, which finds the commit
                    tune.report(metrics)
                else:
                    checkpoints.save(step, metrics)

    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=4,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: {"lr": 1000},
        synch=True,
    )
    results = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search([1, 10])},
        tune_config=tune.TuneConfig("max", "weight", scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path / "results"), verbose=0),
    ).fit()
    assert not results.errors
    weights = [orchestrator.read(each.checkpoint)["weight"].item() for each in results]
    assert weights == [each.metrics["weight"] for each in results] == [4 * 10 + 2 * 1000, 6 * 10]
    clone, donor = (
        orchestrator.list_checkpoints(tmp_path / r.metrics["trial_id"]) for r in results
    )
    assert clone[-1].forked_from.id in {commit.id for commit in donor}
