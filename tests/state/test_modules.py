"""A model comes back as through `torch.save` of its `state_dict()` and `load_state_dict()`."""

import io

import pytest
import torch
from helpers import assert_same, exported, on_threads
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings(
    "error::orchestrator.CheckpointWarning", "ignore:.*number of ranks has changed"
)


class WithExtraState(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.note = {"amax": torch.rand(()).item(), "history": torch.rand(2)}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def hooked():
    """A tensor and a number that are plain attributes."""
    module = nn.Linear(3, 3)
    module.scale, module.count = torch.rand(2), torch.randint(999, ()).item()

    def give(module, state, prefix, metadata):
        state.update({f"{prefix}scale": module.scale, f"{prefix}count": module.count})

    def take(module, state, prefix, *others):
        module.scale, module.count = state.pop(f"{prefix}scale"), state.pop(f"{prefix}count")

    module.register_state_dict_post_hook(give)
    module.register_load_state_dict_pre_hook(take)
    return module


class Converting(nn.Linear):
    """Its state dict has the weight as `key`, passed through a function that undoes itself."""

    def __init__(self, key, convert):
        super().__init__(3, 3)
        self.key, self.convert = key, convert

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + self.key] = self.convert(state.pop(f"{prefix}weight"))

    def _load_from_state_dict(self, state, prefix, *others):
        state[f"{prefix}weight"] = self.convert(state.pop(prefix + self.key))
        super()._load_from_state_dict(state, prefix, *others)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.rand(torch.randint(1, 99, ())))

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *others)


def caching():
    module = nn.Linear(3, 3)
    module.doubled = None
    module.register_load_state_dict_post_hook(lambda m, _: setattr(m, "doubled", 2 * m.bias.data))
    return module


def counting():
    """A hook puts a number into a buffer for the save."""
    module = nn.Module()
    module.count = torch.randint(999, ()).item()
    module.register_buffer("stored", torch.tensor(0))
    module.register_state_dict_pre_hook(lambda m, *_: setattr(m, "_", m.stored.fill_(m.count)))
    module.register_load_state_dict_post_hook(lambda m, _: setattr(m, "count", m.stored.item()))
    return module


def tied():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight = module[0].weight
    return module


LEAVES = {
    "linear": lambda: nn.Linear(3, 3),
    "frozen": lambda: nn.Linear(3, 3).requires_grad_(False),
    "half": lambda: nn.Linear(3, 3).bfloat16(),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "tied": tied,
    "twice": lambda: nn.ModuleList([WithExtraState()] * 2),
    "extra state": WithExtraState,
    "hooked": hooked,
    "renamed": lambda: Converting("kernel", lambda weight: weight),
    "negated": lambda: Converting("weight", torch.neg),
    "transposed": lambda: Converting("kernel", torch.t),
    "growing": Growing,
    "caching": caching,
    "counting": counting,
}
trees = st.recursive(st.sampled_from(list(LEAVES)), lambda inner: st.lists(inner, max_size=4))


def build(tree, seed):
    def grow(node):
        return LEAVES[node]() if isinstance(node, str) else nn.ModuleList(map(grow, node))

    torch.manual_seed(seed)
    return grow(tree)


def everything(model):
    names = ("note", "scale", "count", "doubled")
    attributes = [vars(module).get(name) for module in model.modules() for name in names]
    return [dict(model.state_dict()), dict(model.named_parameters()), attributes]


def save(run, model, *optimizer):
    with Checkpointer(run, model, *optimizer) as checkpoints:
        checkpoints.save(1)


def restore(run, model, *source, **options):
    with Checkpointer(run, model) as checkpoints:
        checkpoints.restore(*source, **options)
    return model


@settings(max_examples=60)
@given(trees, st.booleans())
def test_generated_modules(tmp_path_factory, tree, weights_only):
    run, saved, expected = tmp_path_factory.mktemp("run"), build(tree, 1), build(tree, 2)
    torch.save(saved.state_dict(), file := io.BytesIO())
    expected.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    save(run, saved)
    loaded = restore(run, build(tree, 2), weights_only=weights_only)
    assert_same(everything(loaded), everything(expected))


def test_an_export_is_the_state_dict_and_loads_back(run, tmp_path):
    tree = ["renamed", "negated", "transposed", "weight norm"]
    with Checkpointer(run, saved := build(tree, 1)) as checkpoints:
        checkpoints.export(tmp_path / "out")
    assert_same(exported(tmp_path / "out"), dict(saved.state_dict()))
    assert_same(everything(restore(run, build(tree, 2), tmp_path / "out")), everything(saved))


def test_what_the_state_dict_leaves_out_is_neither_saved_nor_touched(run):
    class Student(nn.ModuleDict):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if "teacher" not in k}

    def student(width):
        return Student({"own": nn.Linear(2, 2), "teacher": nn.Linear(width, 2)})

    saved, loaded = student(2), student(5)
    teacher = loaded.teacher.weight.clone()
    save(run, saved, torch.optim.SGD(saved.own.parameters()))
    restore(run, loaded, weights_only=True)
    assert_same([loaded.state_dict(), loaded.teacher.weight], [saved.state_dict(), teacher])


def test_what_is_trained_is_saved_whatever_the_state_dict_says(run):
    class WithoutHead(nn.Sequential):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if k.startswith("0.")}

    saved, loaded = (WithoutHead(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in "ab")
    save(run, saved, torch.optim.SGD(saved.parameters()))
    restore(run, loaded, weights_only=True)
    assert_same(list(loaded.parameters()), list(saved.parameters()))


def test_a_state_dict_of_state_dicts(run, tmp_path):
    class Pair(nn.ModuleDict):
        def state_dict(self):
            return {name: part.state_dict() for name, part in self.items()}

        def load_state_dict(self, state):
            for name, part in self.items():
                part.load_state_dict(state[name])

    saved, loaded = (Pair({"g": build("hooked", n), "d": build("linear", n)}) for n in (1, 2))
    with Checkpointer(run, saved) as checkpoints:
        checkpoints.save(1, export=tmp_path / "out")
    assert_same(everything(restore(run, loaded)), everything(saved))
    assert_same(exported(tmp_path / "out")["d.weight"], saved.d.weight.data)


def test_a_state_dict_that_does_not_work_is_refused_on_opening(run):
    class Stubborn(nn.Linear):
        def state_dict(self):
            return {"w": self.weight}

    with pytest.raises(CheckpointError, match=r"state_dict\(\) of 'model' fails"):
        Checkpointer(run, nn.Sequential(Stubborn(2, 2)))


def test_a_buffer_that_a_silent_load_ignores_is_named(run):
    class Silent(nn.Linear):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict(state, strict)

    (saved := Silent(2, 2)).register_buffer("average", torch.ones(2))
    save(run, saved)
    with pytest.raises(CheckpointError, match="unexpected in the checkpoint: 'average'"):
        restore(run, Silent(2, 2))


def test_entries_that_one_side_lacks_are_named(run, tmp_path):
    save(run, WithExtraState())
    with pytest.raises(CheckpointError, match="unexpected in the checkpoint: '_extra_state'"):
        restore(run, nn.Linear(3, 3))
    save(tmp_path / "plain", nn.Linear(3, 3))
    with pytest.raises(CheckpointError, match="missing from the checkpoint: '_extra_state'"):
        restore(tmp_path / "plain", WithExtraState())
    deaf = hooked()
    deaf._load_state_dict_pre_hooks.clear()
    save(tmp_path / "deaf", deaf)
    restore(tmp_path / "deaf", deaf)  # it has those values already
    deaf.scale = deaf.scale + 1
    with pytest.raises(CheckpointError, match="gives 'scale', but"):
        restore(tmp_path / "deaf", deaf)
    with pytest.raises(CheckpointError, match="unexpected in the checkpoint: 'count', 'scale'"):
        restore(tmp_path / "deaf", caching())


@pytest.mark.parametrize("stages", [[[2], [0, 1]], [[0, 1, 2]], [[1], [2], [0]]])
def test_state_follows_its_layer_to_another_rank(run, stages):
    def stage(layers, seed):
        model = nn.ModuleDict({str(n): build(["extra state", "hooked"], seed + n) for n in layers})
        optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in model.values()])
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
        return model, optimizer

    def by_layer(model, optimizer):
        return {
            name: [everything(layer), [optimizer.state[p] for p in layer.parameters()]]
            for name, layer in model.items()
        }

    def resume(rank):
        with Checkpointer(run, *loaded[rank]) as checkpoints:
            checkpoints.restore()

    saved, loaded = [stage([0, 1], 0), stage([2], 0)], [stage(layers, 9) for layers in stages]
    assert on_threads(2, lambda rank: save(run, *saved[rank])) == [None, None]
    assert not any(on_threads(len(stages), resume))
    after = {name: state for each in loaded for name, state in by_layer(*each).items()}
    assert_same(after, by_layer(*saved[0]) | by_layer(*saved[1]))


def test_a_tie_is_loaded_only_from_halves_that_agree(run, tmp_path):
    halves = {name: tensor.clone() for name, tensor in build("tied", 1).state_dict().items()}
    save_file(halves, tmp_path / "equal.safetensors")
    assert_same(dict(restore(run, tied(), tmp_path / "equal.safetensors").state_dict()), halves)
    halves["1.weight"][2, 2] += 1
    save_file(halves, tmp_path / "other.safetensors")
    with pytest.raises(
        CheckpointError, match="'0.weight' and '1.weight' are tied here, but differ"
    ):
        restore(run, tied(), tmp_path / "other.safetensors")


def test_a_lazy_module_must_have_run(run):
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(CheckpointError, match="'0.weight'.*lazy module.*one forward pass"):
        Checkpointer(run, model)
    model(torch.ones(3))
    save(run, model)
    assert_same(restore(run, nn.Sequential(nn.Linear(3, 2))).state_dict(), model.state_dict())


def test_a_hook_on_a_wrapper_is_not_skipped_in_silence(run):
    wrapper = nn.DataParallel(nn.Linear(2, 2))
    wrapper.register_state_dict_post_hook(lambda *arguments: None)
    with pytest.raises(CheckpointError, match="hooks on a DataParallel"):
        save(run, wrapper)
