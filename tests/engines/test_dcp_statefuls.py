"""A DCP user's dict of Stateful objects, as it is."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_refused, assert_same, command, consolidate, exported, on_threads
from torch.distributed.checkpoint import state_dict as states
from training import Setup, Training

import orchestrator
from orchestrator import Checkpointer, CheckpointError

FLAT = states.StateDictOptions(flatten_optimizer_state_dict=True)


class AppState:
    """As in DCP's tutorial."""

    def __init__(self, training):
        self.both = training.model, training.optimizer

    def state_dict(self):
        return dict(zip(("model", "optim"), states.get_state_dict(*self.both), strict=True))

    def load_state_dict(self, state):
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        states.set_state_dict(*self.both, **given)


# These three are built like torchtitan's.


class ModelWrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return states.get_model_state_dict(self.model)

    def load_state_dict(self, state):
        states.set_model_state_dict(self.model, state)


class Optimizers(torch.optim.Optimizer):
    def __init__(self, training):
        self.model, self.optimizers = training.model, [training.optimizer]
        super().__init__([p for p in self.model.parameters() if p.requires_grad], {})

    def __iter__(self):
        return iter(self.optimizers)

    def state_dict(self):
        return states.get_optimizer_state_dict(self.model, self.optimizers[0], options=FLAT)

    def load_state_dict(self, state):
        states.set_optimizer_state_dict(self.model, self.optimizers[0], state, options=FLAT)


class Schedulers:
    def __init__(self, training):
        self.schedulers = [training.scheduler]

    def __iter__(self):
        return iter(self.schedulers)

    def state_dict(self):
        return self.schedulers[0].state_dict()

    def load_state_dict(self, state):
        self.schedulers[0].load_state_dict(state)


def arguments(style, training):
    if style == "app":
        return {"state": {"app": AppState(training), "scheduler": training.scheduler}}
    state, container = {"lr_scheduler": Schedulers(training)}, Optimizers(training)
    if style == "container":
        return {"model": training.model, "optimizer": container, "state": state}
    return {"state": {"model": ModelWrapper(training.model), "optimizer": container, **state}}


def save(style, setup, run, by_dcp=False):
    unbroken = Training(setup, seed=1).steps(1, 4)
    training = Training(setup, seed=1)
    with Checkpointer(run, **(given := arguments(style, training))) as checkpoints:
        assert checkpoints.restore() == 0
        assert training.steps(1, 2) == unbroken[:2]  # so opening has not stepped the optimizer
        dcp.save(given["state"], checkpoint_id=f"{run}-dcp") if by_dcp else checkpoints.save(2)
    return vars(training.full_state()), unbroken[2:]


def restore(style, setup, run, *source, **options):
    training = Training(setup, seed=2)
    with warnings.catch_warnings(), Checkpointer(run, **arguments(style, training)) as checkpoints:
        warnings.simplefilter("error", orchestrator.CheckpointWarning)
        warnings.filterwarnings("ignore", ".*number of ranks has changed")
        assert checkpoints.restore(*source, **options) == 2
    return vars(training.full_state()), training.steps(3, 4)


@pytest.mark.parametrize("style", ["app", "titan", "container"])
def test_sharded_tensors_inside_are_resharded(on_ranks, run, style):
    (saved, unbroken), _ = on_ranks(2, save, style, Setup("fsdp2"), run)
    assert on_ranks(2, restore, style, Setup("fsdp2"), run)[0][1] == unbroken
    assert_same(on_ranks(3, restore, style, Setup("fsdp2"), run)[0][0], saved)
    assert_same(restore(style, Setup("plain"), run)[0], saved)
    if style == "app":
        assert_same(orchestrator.read(run).state("app")["model"], saved["weights"])


@pytest.mark.parametrize(
    ("first", "second"), [("ddp", "fsdp2"), ("fsdp1", "ddp"), ("fsdp2", "fsdp1")]
)
def test_they_resume_under_another_engine(on_ranks, run, first, second):
    (saved, _), _ = on_ranks(2, save, "app", Setup(first), run)
    assert_same(on_ranks(3, restore, "app", Setup(second), run)[0][0], saved)


@pytest.mark.parametrize("style", ["app", "titan"])
def test_they_go_on_from_what_dcp_has_saved(on_ranks, run, style):
    (saved, _), _ = on_ranks(2, save, style, Setup("fsdp2"), run, by_dcp=True)
    restored = on_ranks(3, restore, style, Setup("fsdp2"), run, f"{run}-dcp", resume=True, step=2)
    assert_same(restored[0][0], saved)


def stage_of(layers, value):
    mesh = torch.distributed.device_mesh.init_device_mesh(
        "cpu", (torch.distributed.get_world_size(), 1), mesh_dim_names=("stage", "data")
    )["data"]
    place = torch.distributed.tensor.distribute_tensor
    return {f"layer{n}": place(torch.full((2,), value * n), mesh) for n in layers}


def move_layers(run, split, is_saving):
    weights = stage_of(split[torch.distributed.get_rank()], float(is_saving))
    held = {**weights}
    with Checkpointer(run, state={"weights": weights}) as checkpoints:
        try:
            checkpoints.save(1) if is_saving else checkpoints.restore()
        except CheckpointError as error:
            return str(error)
    return {name: tensor.to_local()[0].item() for name, tensor in held.items()}


def test_layers_may_move_between_stages_but_none_may_be_left_over(on_ranks, run):
    on_ranks(2, move_layers, run, [(1, 2), (3,)], True)
    for split in ([(1,), (2,), (3,)], [(3,), (1, 2)]):
        restored = on_ranks(len(split), move_layers, run, split, False)
        assert restored == [{f"layer{n}": n for n in stage} for stage in split]
    assert (
        "unexpected in the checkpoint: 'weights.layer2'"
        in on_ranks(1, move_layers, run, [(1, 3)], False)[0]
    )


class LazyOptimizer:
    def __init__(self, training):
        self.state_dict = training.optimizer.state_dict
        self.load_state_dict = training.optimizer.load_state_dict


def restore_without_a_template(run):
    for is_saving in (True, False):
        training = Training(Setup("fsdp2"), seed=1)
        with Checkpointer(
            run, training.model, state={"own": LazyOptimizer(training)}
        ) as checkpoints:
            if is_saving:
                training.steps(1, 1)
                checkpoints.save(1)
                continue
            with pytest.raises(CheckpointError, match="has no such tensor yet.*optimizer="):
                checkpoints.restore()


def test_a_tensor_that_the_live_state_lacks_is_refused_where_dcp_would_skip_it(on_ranks, run):
    on_ranks(2, restore_without_a_template, run)


class Holder:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = tensors


def restore_aliases_and_new_layers(run):
    def values(state):
        return [each.tensors["layer1"].to_local()[0].item() for each in state.values()]

    state = {"model": Holder(stage_of([1], 1.0)), "best": Holder(stage_of([1], 2.0))}
    with Checkpointer(run, state=state) as checkpoints:
        checkpoints.save(1)
        state["model"].tensors = state["best"].tensors = stage_of([1], 0.0)
        checkpoints.restore()
        assert values(state) == [1, 2]
        state["model"].tensors = stage_of([1, 2], 0.0)
        with pytest.raises(CheckpointError, match="missing from the checkpoint: 'model.layer2'"):
            checkpoints.restore()


def test_aliases_come_back_apart_and_a_new_layer_is_missed(on_ranks, run):
    on_ranks(1, restore_aliases_and_new_layers, run)


def with_running_means(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model(torch.rand(8, 4) * seed)
    return model


def test_buffers_that_differed_by_rank_are_the_first_ranks(run, tmp_path):
    models = [with_running_means(1), with_running_means(1)]
    models[1](torch.rand(8, 4))

    def save_rank(rank):
        with Checkpointer(run, state={"model": ModelWrapper(models[rank])}) as checkpoints:
            checkpoints.save(1)

    assert on_threads(2, save_rank) == [None, None]
    with Checkpointer(run, state={"model": ModelWrapper(new := with_running_means(2))}) as own:
        with pytest.warns(orchestrator.CheckpointWarning, match="number of ranks"):
            own.restore()
    assert_same(new.state_dict(), models[0].state_dict())

    assert_refused(command("consolidate", run, tmp_path / "out"), "--format dcp")
    consolidate(run, tmp_path / "dcp", "--format", "dcp")
    consolidate(tmp_path / "dcp", tmp_path / "out")
    assert_same(exported(tmp_path / "out"), dict(new.state_dict()))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_models_own_state_dict_is_filled_as_by_dcp_and_never_passed_over(run, tmp_path):
    old, new = with_running_means(1), with_running_means(2)
    dcp.save({"model": old.state_dict()}, checkpoint_id=tmp_path / "old")
    with Checkpointer(run, state={"model": new.state_dict()}) as checkpoints:
        with pytest.raises(CheckpointError, match="given no model. Pass resume=True"):
            checkpoints.restore(tmp_path / "old")
        checkpoints.restore(tmp_path / "old", resume=True, step=1)
    assert_same(new.state_dict(), old.state_dict())
