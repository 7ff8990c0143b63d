"""QLoRA, and torchao's weights. A resume starts from another base, so scales must come back."""

import pytest
import torch
from helpers import assert_refused, assert_same, command, consolidate, exported
from safetensors.torch import load_file
from splits import Split, check_export, check_outputs, check_resumes, cross_entropy, resume, tokens
from torch import nn
from training import adapted

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("bases")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    for seed in (1, 2):
        torch.manual_seed(seed)
        config = LlamaConfig(vocab_size=24, num_attention_heads=2, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder / str(seed))
    return folder


def quantized(folder, kind):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_((model := AutoModelForCausalLM.from_pretrained(folder)), Int8WeightOnlyConfig())
        return model
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**nf4 if kind == "4-bit" else {"load_in_8bit": True})
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


class QLora(Split):
    def __init__(self, seed, bases, kind):
        torch.manual_seed(seed)
        self.model = adapted(quantized(bases / str(seed), kind), "lora").train()
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.02)
        if torch.distributed.is_initialized():
            self.model = nn.parallel.DistributedDataParallel(self.model, init_sync=False)

    def loss(self, batch):
        return cross_entropy(self.model(batch).logits, batch)


KINDS = ["4-bit", "8-bit", "torchao"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_qlora_resumes_at_another_size_and_exports_its_adapter(on_ranks, tmp_path, bases, kind):
    from peft import PeftModel

    loss = check_resumes(on_ranks, tmp_path, (2, QLora, bases, kind), (1, QLora, bases, kind))
    whole = PeftModel.from_pretrained(quantized(bases / "1", kind), tmp_path / "export")
    check_outputs(whole.train(), loss)


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_base_can_be_left_out(run, bases, kind):
    def checkpointer(training):
        return Checkpointer(run, training.model, training.optimizer, save_frozen=False)

    with checkpointer(training := QLora(1, bases, kind)) as checkpoints:
        training.steps(1, 2)
        before = {name: t.clone() for name, t in training.model.state_dict().items()}
        with torch.no_grad():  # with AVX-512, this rearranges a 4-bit weight and rounds its scales
            training.model.eval()(tokens(0))
        checkpoints.save(2)
        now = training.model.state_dict() if kind == "4-bit" else {}
        rounded = {f"model/{name}" for name in now if not torch.equal(now[name], before[name])}
        training.model.train()
        unbroken = training.steps(3, 4)
    saved = {name for file in run.glob("*/*-frozen.safetensors") for name in load_file(file)}
    assert saved - {"__checksums__"} == rounded
    with checkpointer(training := QLora(1, bases, kind)) as checkpoints:
        checkpoints.restore()
    assert training.steps(3, 4) == unbroken
    with checkpointer(QLora(2, bases, kind)) as checkpoints:
        with pytest.raises(CheckpointError, match="on a base with other values"):
            checkpoints.restore()


@pytest.mark.parametrize("kind", ["4-bit", "8-bit"])
def test_a_model_of_bitsandbytes_exports_as_its_library_saves_it(tmp_path, bases, kind):
    (model := quantized(bases / "1", kind)).save_pretrained(tmp_path / "theirs")
    with Checkpointer(tmp_path / "run", model) as checkpoints:
        checkpoints.export(tmp_path / "ours")
    assert_same(exported(tmp_path / "ours"), exported(tmp_path / "theirs"))


@pytest.mark.parametrize("kind", KINDS)
def test_plain_weights_are_not_cast_into_quantized_ones(run, bases, kind):
    from transformers import AutoModelForCausalLM

    with Checkpointer(run, AutoModelForCausalLM.from_pretrained(bases / "1")) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, quantized(bases / "2", kind)) as checkpoints:
        with pytest.raises(CheckpointError, match="does not fit.*_proj.weight"):
            checkpoints.restore()


def layers():
    hidden = [nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)]
    return nn.Sequential(nn.Embedding(24, 32), nn.Sequential(*hidden), nn.Linear(32, 24))


class Subclassed(Split):
    def __init__(self, seed, kind, is_sharded):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torchao import float8, quantization

        torch.manual_seed(seed)
        self.model = layers()
        if kind == "float8":
            config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
            float8.convert_to_float8_training(self.model[1], config=config)
        elif kind == "int8":
            quantization.quantize_(self.model[1], quantization.Int8WeightOnlyConfig())
        elif kind == "nf4":
            for layer in self.model[1][::2]:
                layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.data, 16, 4), False)
        if is_sharded:
            size = torch.distributed.get_world_size()
            fully_shard(self.model, mesh=init_device_mesh("cpu", (size,)))
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.02)


@pytest.mark.slow
def test_training_in_float8_is_saved_as_plain_weights(on_ranks, tmp_path):
    shapes = [(ranks, Subclassed, "float8", ranks > 1) for ranks in (1, 2)]
    loss = check_resumes(on_ranks, tmp_path, *shapes, (1, Subclassed, None, False), tolerance=0.03)
    check_export(tmp_path, layers(), loss, tolerance=0.03)


class ShardedFourBit(Split):
    def __init__(self, seed, engine):
        from bitsandbytes.nn import Linear4bit
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        torch.manual_seed(seed)
        frozen = Linear4bit(64, 64, bias=False, quant_storage=torch.float32).to("cpu")
        self.model = nn.Sequential(nn.Embedding(24, 64), frozen, nn.Linear(64, 24))
        if engine == "fsdp2":
            size = torch.distributed.get_world_size()
            fully_shard(self.model, mesh=init_device_mesh("cpu", (size,)))
        elif engine == "fsdp1":
            cpu = torch.device("cpu")
            self.model = FullyShardedDataParallel(self.model, use_orig_params=True, device_id=cpu)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2"])
def test_sharded_4_bit_weights_keep_their_scales(on_ranks, tmp_path, engine):
    shapes = [(2, ShardedFourBit, engine), (4, ShardedFourBit, engine), (1, ShardedFourBit, None)]
    check_resumes(on_ranks, tmp_path, *shapes, export=False)


class Scaled(torch.Tensor):
    def __new__(cls, data, scale):
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=torch.float32)

    def __init__(self, data, scale):
        self.integers, self.scale = data, scale

    def __tensor_flatten__(self):
        return ["integers"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Scaled(inner["integers"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        own, *others = arguments
        return Scaled(function(own.integers, *others, **keywords or {}), own.scale)


def test_a_scale_that_is_no_tensor_must_be_the_same(run):
    def holding(value, scale):
        weight = Scaled(torch.full((2, 2), value, dtype=torch.int8), scale)
        return nn.ParameterDict({"weight": nn.Parameter(weight, requires_grad=False)})

    with Checkpointer(run, holding(3, 0.5)) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, fresh := holding(0, 0.5)) as checkpoints:
        checkpoints.restore()
    assert fresh["weight"].integers.tolist() == [[3, 3], [3, 3]]
    with Checkpointer(run, holding(0, 9.0)) as checkpoints:
        with pytest.raises(CheckpointError, match="'weight"):
            checkpoints.restore()


def refusal(*arguments):
    with pytest.raises(CheckpointError) as refused:
        resume(*arguments)
    return str(refused.value)


@pytest.mark.slow
def test_shards_of_a_quantized_weight_resume_on_their_own_layout_alone(on_ranks, tmp_path):
    check_resumes(on_ranks, tmp_path, (2, Subclassed, "nf4", True), export=False)
    assert "1.0.weight" in on_ranks(1, refusal, Subclassed, ("nf4", False), tmp_path)[0]


def test_an_export_of_such_weights_says_what_to_do(tmp_path):
    with Checkpointer(tmp_path / "run", Subclassed(1, "int8", False).model) as checkpoints:
        with pytest.raises(CheckpointError, match="'1.0.weight'.*use its own library"):
            checkpoints.export(tmp_path / "out").wait()


@pytest.mark.parametrize("save_frozen", [False, True])
def test_qlora_merges_into_the_model_that_its_base_was_made_from(tmp_path, bases, save_frozen):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = adapted(quantized(bases / "1", "4-bit"), "lora")
    with Checkpointer(tmp_path / "run", model, save_frozen=save_frozen) as checkpoints:
        adapter = checkpoints.save(1).wait()
    refused = command("consolidate", tmp_path / "run", tmp_path / "ours", "--merge-adapter")
    assert_refused(refused, "--base")
    consolidate(tmp_path / "run", tmp_path / "ours", "--merge-adapter", "--base", bases / "1")
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(bases / "1"), adapter)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(ours.state_dict(), theirs.merge_and_unload().state_dict())
