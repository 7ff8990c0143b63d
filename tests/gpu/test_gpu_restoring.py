"""Restores onto GPUs: which device gets what, and how the bytes get there."""

import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from agents import JobWithAgents
from helpers import ROOT, Box, assert_same, flip_byte, on_threads, value_of, warm_start
from safetensors.torch import load_file, save_file
from torch import nn

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, declare, read

MIB = 1 << 20
Pair = namedtuple("Pair", "first second")


def gpu(index):
    return torch.device("cpu") if index is None else torch.device("cuda", index)


class Spanning(nn.Module):
    """Two layers with dropout. Each computes on its own device, or else on the one given."""

    def __init__(self, seed, places, computes_on=None):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(16, 16).to(gpu(place)) for place in places)
        self.computes_on = computes_on
        self.optimizer = torch.optim.AdamW(self.parameters(), foreach=False)

    def steps(self, count=2):
        losses = []
        for _ in range(count):
            values = torch.ones(4, 16)
            for number, layer in enumerate(self.layers):
                values = layer(values.to(layer.weight.device)).to(self.computes_on)
                for _ in range(number + 1):  # so that no two generators are equally far
                    values = nn.functional.dropout(values, 0.2)
            self.zero_grad()
            (loss := values.square().mean()).backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses


def save(run, model, optimizer=None, step=1, **state):
    with Checkpointer(run, model, optimizer, state=state) as checkpoints:
        return Path(checkpoints.save(step).wait())


def restore(run, model, optimizer=None, **state):
    with Checkpointer(run, model, optimizer, state=state) as checkpoints:
        return checkpoints.restore()


def train_and_save(run, model):
    """Return the losses that an unbroken run has after the save."""
    model.steps()
    save(run, model, model.optimizer)
    return model.steps()


def parameters(count, size, index=0, dtype=torch.float32, first=0):
    values = (torch.arange(size) % 251 + first + number for number in range(count))
    return nn.ParameterList(each.to(dtype).to(gpu(index)) for each in values)


def on_host(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


@pytest.mark.gpus(4)
@pytest.mark.parametrize(
    ("before", "after"),
    [((3, 3), (3, 3)), ((3, 3), (0, 0)), ((0, 1), (2, 3)), ((0, 1), (1, 0))],
    ids=str,
)
def test_dropout_resumes_on_whichever_gpus_hold_the_layers(run, before, after):
    unbroken = train_and_save(run, Spanning(1, before))
    restore(run, model := Spanning(2, after), model.optimizer)
    assert model.steps() == unbroken


@pytest.mark.gpus(4)
@pytest.mark.parametrize("places", [(2, 2), (None, None)], ids=str)
def test_a_model_that_spanned_gpus_resumes_on_one_or_none(run, places):
    (saved := Spanning(1, (0, 1))).steps()
    save(run, saved, saved.optimizer)
    expected = torch.rand(4, device="cuda:0").cpu()
    restore(run, model := Spanning(2, places), model.optimizer)
    assert_same(on_host(model.state_dict()), on_host(saved.state_dict()))
    for own, old in zip(model.parameters(), saved.parameters(), strict=True):
        assert model.optimizer.state[own]["exp_avg"].device == own.device
        assert_same(on_host(model.optimizer.state[own]), on_host(saved.optimizer.state[old]))
    assert_same(torch.rand(4, device=gpu(places[0] or 0)).cpu(), expected)


@pytest.mark.gpus(4)
@pytest.mark.parametrize("is_selected", [True, False])
def test_an_offloaded_model_resumes_on_the_gpu_that_computes(run, is_selected):
    def build(seed, index):
        torch.cuda.set_device(index if is_selected else 0)
        return Spanning(seed, (None, None), gpu(index))

    unbroken = train_and_save(run, build(1, 3))
    restore(run, model := build(2, 1 if is_selected else 3), model.optimizer)
    assert model.steps() == unbroken


@pytest.mark.gpus(4)
def test_a_save_from_another_thread_goes_by_the_gpu_that_was_selected(run):
    torch.cuda.set_device(3)
    (model := Spanning(1, (None, None), "cuda")).steps()
    with Checkpointer(run, model, model.optimizer) as checkpoints:
        on_threads(1, lambda _: checkpoints.save(1).wait())
    unbroken = model.steps()
    restore(run, model := Spanning(2, (None, None), "cuda"), model.optimizer)
    assert model.steps() == unbroken


@pytest.mark.gpus(4)
@pytest.mark.parametrize("restores_first", [False, True])
def test_a_model_may_move_after_opening(run, restores_first):
    model = Spanning(1, (None, None))
    with Checkpointer(run, model) as checkpoints:
        model.to(gpu(3)).steps()
        checkpoints.save(1).wait()
    expected, index = torch.rand(4, device=gpu(3)).cpu(), 3 if restores_first else 2
    model = Spanning(2, (None, None))
    with Checkpointer(run, model) as checkpoints:
        model.to(gpu(None if restores_first else index))
        checkpoints.restore()
    assert_same(torch.rand(4, device=gpu(index)).cpu(), expected)


@pytest.mark.gpus(4)
def test_the_generator_of_a_gpu_that_only_holds_state_follows_it(run):
    save(run, model := nn.Linear(2, 2), noise=Box({"last": torch.rand(4, device=gpu(3))}))
    expected = torch.rand(4, device=gpu(3)).cpu()
    restore(run, model, noise=Box({"last": torch.rand(4, device=gpu(1))}))
    assert_same(torch.rand(4, device=gpu(1)).cpu(), expected)


def test_no_call_opens_a_context_on_another_gpu(run, simulator):
    with simulator.watch() as seen:
        (model := Spanning(1, (3, 3))).steps()
        state = {"ema": {"weight": model.layers[0].weight.detach().clone()}}
        with Checkpointer(run, model, model.optimizer, state=state) as checkpoints:
            checkpoints.save(1).wait()
            checkpoints.export(run.parent / "export").wait()
            state["ema"].clear()
            checkpoints.restore()
        # Enough to go round the ring.
        save(run.parent / "large", large := parameters(3, 6 * MIB, 3))
        restore(run.parent / "large", large)
    assert seen.contexts == {3} and state["ema"]["weight"].device == gpu(3)


@pytest.mark.gpus(4)
@pytest.mark.parametrize(
    ("places", "expected"), [((3, 2), (3, 2)), ((2, 2), (2, 2)), ((None, None), (None, None))]
)
def test_state_with_no_counterpart_goes_to_the_matching_device_of_the_model(run, places, expected):
    def state(first, second):
        values = torch.arange(6.0).view(2, 3)
        return {
            "pair": Pair(values.to(first), values.to(second).T),
            "parameter": nn.Parameter(values.to(second)),
            "empty": torch.empty(0, device=first),
            "host": values,
        }

    save(run, Spanning(1, (0, 1)), own=Box(state(gpu(0), gpu(1))), where={"last": gpu(1)})
    restore(run, Spanning(2, places), own=(own := Box()), where=(where := {}))
    assert_same(own.value, wanted := state(*map(gpu, expected)))
    assert own.value["pair"].second.stride() == wanted["pair"].second.stride()
    assert type(own.value["parameter"]) is nn.Parameter and own.value["parameter"].requires_grad
    assert where == {"last": gpu(expected[1])}


@pytest.mark.gpus(4)
@pytest.mark.parametrize(("before", "after"), [(1, 3), (None, 3), (1, None)])
def test_state_goes_where_its_live_counterpart_is(run, before, after):
    def state(index, value):
        return {"sums": [torch.full((3,), value, device=gpu(index))]}

    model, table = Spanning(1, (0, 0)), state(before, 0.0)
    with Checkpointer(run, model, state={"own": Box(state(before, 1.0)), "table": table}) as saver:
        table.update(state(before, 2.0))  # so that it is not filled in place
        saver.save(1).wait()
    restore(run, model, own=(own := Box(state(after, 0.0))), table=(table := state(after, 0.0)))
    assert_same([own.value, table], [state(after, 1.0), state(after, 2.0)])


def test_a_stand_in_or_an_alias_of_the_weights_is_no_counterpart(run):
    def state():
        return {"hidden": torch.empty(0), "best": model.state_dict()}

    model = nn.Linear(2, 2).cuda()
    with Checkpointer(run, model, state={"loop": (saved := state())}) as checkpoints:
        saved.update(hidden=torch.ones(2, device="cuda"), best=on_host(model.state_dict()))
        checkpoints.save(1).wait()
    restore(run, model, loop=(loop := state()))
    assert_same(loop, saved)


@pytest.mark.gpus(4)
def test_ranks_that_differ_only_by_gpu_resume_on_one_rank_with_new_random_numbers(run):
    def state(first, second):
        return {"sums": [torch.ones(2, device=first), torch.ones(2, device=second)], "on": second}

    def save_rank(rank):
        return save(run, models[rank], own=state(gpu(2 * rank), gpu(2 * rank + 1)))

    def draws():
        return [torch.rand(4, device=gpu(index)).tolist() for index in (3, 1)]

    models = [Spanning(1, (0, 1)), Spanning(1, (2, 3))]
    assert all(isinstance(each, Path) for each in on_threads(2, save_rank))
    found = []
    for seed in (1, 1, 2):
        model = Spanning(seed, (3, 1))
        with pytest.warns(CheckpointWarning, match="seeded anew"):
            restore(run, model, own=(own := {}))
        found.append(draws())
        assert own.pop("on") == gpu(1)
        assert_same(own["sums"], state(gpu(3), gpu(1))["sums"])
    torch.manual_seed(1)
    for alike, again, apart, first_steps in zip(*found, draws(), strict=True):
        assert alike == again and alike not in (apart, first_steps)


@pytest.mark.parametrize("index", [0, pytest.param(3, marks=pytest.mark.gpus(4))])
def test_format_2_restores_its_generator_and_its_tensors(run, index):
    """The release saved this from GPU 0, whose generator had seed 11 and offset 8."""
    shutil.copytree(ROOT / "tests/fixtures/format-2/gpu", run)
    restore(run, model := nn.Linear(2, 2).to(gpu(index)), own=(own := {}))
    generator = torch.cuda.default_generators[index]
    assert (generator.initial_seed(), generator.get_offset()) == (11, 8)
    assert_same(own, {"sums": torch.arange(3.0, device=gpu(index)), "host": torch.ones(2)})
    assert value_of(model.parameters()) == 3


@pytest.mark.gpus(4)
@pytest.mark.parametrize("has_all", [False, True])
def test_another_tools_generator_goes_to_the_models_gpu(run, tmp_path, has_all):
    (model := Spanning(1, (2, 2))).steps()
    state = torch.cuda.get_rng_state_all() if has_all else torch.cuda.get_rng_state(2)
    saved = {"model": on_host(model.state_dict()), "step": 2, "rng": {"cuda": state}}
    torch.save(saved, tmp_path / "theirs.pt")
    expected = torch.rand(4, device=gpu(2))
    warm_start(run, Spanning(2, (2, 2)), tmp_path / "theirs.pt", resume=True)
    assert_same(torch.rand(4, device=gpu(2)), expected)


@pytest.mark.parametrize("lacking", ["get_rng_state", "set_rng_state"])
def test_a_device_whose_generator_cannot_be_saved_is_refused(run, monkeypatch, lacking):
    refusal = pytest.raises(CheckpointError, match="generator of cuda:0 cannot be saved")
    with Checkpointer(run, model := nn.Linear(2, 2)) as checkpoints:
        monkeypatch.delattr(torch.cuda, lacking)
        model.cuda()
        with refusal:
            checkpoints.save(1)
    with refusal:
        Checkpointer(run, model)
    Checkpointer(run, nn.Linear(2, 2, device="meta")).close()


def test_more_than_the_ring_holds_streams_through_it(run, simulator):
    save(run, saved := parameters(3, 8 * MIB + 5))
    model = parameters(3, 8 * MIB + 5, first=1)
    with Checkpointer(run, model, memory_budget=1) as checkpoints:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with simulator.watch() as seen:
            checkpoints.restore()
    assert torch.cuda.max_memory_allocated() == held
    assert seen.copied == {"to device, pinned": sum(each.nbytes for each in saved)}
    assert sum(pinning.size for pinning in seen.pinnings) <= 65 * MIB
    assert seen.waits["event"] <= 27  # the chunks of 4 MiB
    assert_same(model.state_dict(), saved.state_dict())


class Layer(nn.BatchNorm1d):
    def __init__(self, value):
        super().__init__(4)
        self.register_buffer("mask", torch.full((4,), -torch.inf))
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.running_mean.fill_(value)


def test_the_waits_do_not_grow_with_the_number_of_tensors(tmp_path, simulator):
    def build(layers, value):
        model = nn.Sequential(*(Layer(value + n) for n in range(layers))).cuda()
        ema = {name: tensor + 1 for name, tensor in model.state_dict().items()}
        return model, torch.optim.AdamW(model.parameters(), fused=True), ema

    def waits(layers):
        model, optimizer, ema = build(layers, 1)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        save(run := tmp_path / str(layers), model, optimizer, ema=ema)
        live, its_optimizer, its_ema = build(layers, 2)
        with Checkpointer(run, live, its_optimizer, state={"ema": its_ema}) as checkpoints:
            with simulator.watch() as seen:
                checkpoints.restore()
        assert_same([live.state_dict(), its_ema], [model.state_dict(), ema])
        assert_same(its_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
        assert "to device, blocking" not in seen.copies
        return seen.waits

    assert waits(2) == waits(12)


def test_only_a_buffer_that_was_finite_when_restored_marks_a_divergence(run, tmp_path):
    save_file(Layer(1).state_dict(), tmp_path / "model.safetensors")
    model = Layer(2).cuda()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.restore(tmp_path / "model.safetensors")
        checkpoints.save(1).wait()
        model.running_mean.fill_(torch.nan)
        with pytest.warns(CheckpointWarning, match="running_mean") as warned:
            checkpoints.save(2).wait()
            checkpoints.close()
    assert "mask" not in str(warned[0].message)


def matrix(values):
    return nn.ParameterDict({"weight": nn.Parameter(values)})


@pytest.mark.parametrize("kind", ["narrowed", "widened", "strided", "resharded", "foreign"])
def test_casts_strides_and_other_sources_take_no_blocking_copy(run, tmp_path, simulator, kind):
    values = torch.randn(1100, 1024).to(torch.bfloat16 if kind == "widened" else torch.float32)
    source = tmp_path / "source"

    def save_columns(rank):
        model = matrix(values[:, 512 * rank :][:, :512].contiguous())
        declare(model["weight"], shape=values.shape, offset=(0, 512 * rank))
        save(source, model)

    if kind == "foreign":
        save_file({"weight": values}, source := tmp_path / "model.safetensors")
    elif kind == "resharded":
        assert on_threads(2, save_columns) == [None, None]
    else:
        save(source, matrix(values))
    dtype = torch.bfloat16 if kind == "narrowed" else torch.float32
    target = torch.zeros(1100, 1024, dtype=dtype, device="cuda")
    model = matrix(target.view(1024, 1100).T if kind == "strided" else target)
    with Checkpointer(run, model) as checkpoints, simulator.watch() as seen:
        checkpoints.restore(source, weights_only=True)
    assert seen.copied == {"to device, pinned": target.nbytes}
    assert_same(model["weight"].detach().cpu(), values.to(dtype))


def test_a_restore_from_memory_takes_no_blocking_copy(run, simulator):
    def snapshot(_):
        with Checkpointer(run, saved) as checkpoints:
            checkpoints.snapshot(1).wait()

    def resume(_):
        with Checkpointer(run, model) as checkpoints, simulator.watch() as seen:
            checkpoints.restore()
            return checkpoints.restored.tier, [*seen.copies]

    job, saved, model = JobWithAgents(), parameters(2, MIB + 1), parameters(2, MIB + 1, first=1)
    job.attempt("a", snapshot)
    assert job.attempt("a", resume) == [("memory", ["to device, pinned"])]
    assert_same(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_restore_follows_queued_work_and_precedes_the_next_step(run, has_own_stream):
    saved = Spanning(1, (0, 0))
    unbroken, model = train_and_save(run, saved), Spanning(2, (0, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else torch.cuda.current_stream()):
        with Checkpointer(run, model, model.optimizer) as checkpoints:
            torch.cuda._sleep(200_000_000)
            for parameter in model.parameters():
                parameter.detach().fill_(7)
            checkpoints.restore()
        assert model.steps() == unbroken


def test_no_copy_outlasts_a_restore_that_meets_damage(run):
    def damage(folder):
        (file,) = (each for each in folder.rglob("*.safetensors") if each.stat().st_size > MIB)
        flip_byte(file, file.stat().st_size - MIB)

    saved, model = parameters(3, MIB), parameters(3, MIB)
    with Checkpointer(run, model) as checkpoints:
        older = Path(checkpoints.save(1).wait())
        model.load_state_dict(parameters(3, MIB, first=5).state_dict())
        damage(Path(checkpoints.save(2).wait()))
    with pytest.warns(CheckpointWarning, match="passed over a damaged checkpoint"):
        assert restore(run, model) == 1
    assert_same(model.state_dict(), saved.state_dict())
    damage(older)
    with pytest.raises(CheckpointError, match="no checkpoint that loads"):
        restore(run, model)
    assert value_of(each.detach().fill_(7).cpu() for each in model) == 7
    torch.cuda.synchronize()
    assert value_of(each.detach().cpu() for each in model) == 7


@pytest.mark.gpus(2)
def test_extra_state_on_a_second_gpu_is_read_as_a_tensor(run):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return self.scale

        def set_extra_state(self, state):
            self.scale = state

    def build(places, value):
        model = nn.Sequential(*(Scaled(2, 2, device=gpu(place)) for place in places))
        for layer in model:
            layer.scale = torch.full((2,), value, device=layer.weight.device)
        return model

    save(run, build((0, 1), 1.0))
    restore(run, model := build((1, 0), 2.0))
    assert_same([layer.scale for layer in model], [layer.scale for layer in build((1, 0), 1.0)])
    assert_same(read(run)["1._extra_state"], torch.ones(2))


@pytest.mark.gpus(4)
def test_a_prompt_encoder_runs_on_its_own_gpu(run, tmp_path, simulator):
    from peft import PromptEncoderConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    config = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    (model := get_peft_model(base, config)).prompt_encoder.to(gpu(3))
    with simulator.watch() as seen:
        folder = save(run, model)
    assert seen.contexts == {3} and seen.kernels["aten::addmm"] == 3  # the encoder's layers
    saved = load_file(folder / "adapter_model.safetensors")["prompt_embeddings"]
    assert_same(saved, model.get_prompt_embedding_to_save("default"))


@pytest.mark.gpus(4)
def test_a_model_that_is_on_the_cpu_only_for_the_save_keeps_its_generator(run):
    with Checkpointer(run, model := nn.Linear(2, 2).to("cuda:3")) as checkpoints:
        torch.rand(4, device="cuda:3")
        model.cpu()
        checkpoints.save(1)
    expected = torch.rand(4, device="cuda:3").tolist()
    with Checkpointer(run, model.to("cuda:3")) as checkpoints:
        checkpoints.restore()
    assert torch.rand(4, device="cuda:3").tolist() == expected


def test_a_generator_of_another_kind_of_device_is_refused_before_any_loading(run):
    model = nn.ParameterList([torch.ones(2)])
    with Checkpointer(run, model, state={"noise": torch.Generator("cuda")}) as checkpoints:
        checkpoints.save(1)
    model[0].data.zero_()
    with Checkpointer(run, model, state={"noise": torch.Generator()}) as checkpoints:
        with pytest.raises(CheckpointError, match="(?s)'noise'.*another kind of device.*skip="):
            checkpoints.restore()
    assert value_of(model.parameters()) == 0
