"""verl imports this in each of its processes, by way of VERL_USE_EXTERNAL_MODULES."""

import contextlib
import functools
import types

import torch
import transformers
from verl.plugin.platform import PlatformBase, PlatformRegistry


def nothing(*args, **kwargs):
    pass


class DeviceId(str):
    """verl takes it both for a device, in Tensor.to, and for an index, in f"cpu:{id}"."""

    def __format__(self, spec):
        return "0"


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    # verl calls these without asking whether the device has them.
    device_module = types.SimpleNamespace(
        is_available=lambda: False,
        get_device_name=lambda: "CPU",
        mem_get_info=lambda: (0, 0),
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
        max_memory_allocated=lambda: 0,
        max_memory_reserved=lambda: 0,
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        empty_cache=nothing,
        synchronize=nothing,
    )
    set_device = synchronize = set_allocator_settings = empty_cache = nothing
    manual_seed = manual_seed_all = profiler_start = profiler_stop = cudart = nothing

    def is_available(self):
        return True

    def current_device(self):
        return DeviceId("cpu")

    def device_count(self):
        return 1

    def get_device_capability(self, device_index=0):
        return None, None

    def communication_backend_name(self):
        return "gloo"

    def visible_devices_envvar(self):
        return "CUDA_VISIBLE_DEVICES"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def ray_resource_name(self):
        return "CPU"

    def ray_resource_options(self, num_gpus):
        return {"num_cpus": num_gpus}

    def ray_noset_envvars(self):
        return []

    def is_ipc_supported(self):
        return False


def join_with_gloo():
    """verl asks for "cpu:gloo,cpu:gloo", which torch refuses."""
    from verl.utils import distributed

    stock = distributed.initialize_global_process_group_ray

    def join(timeout_second=None, backend=None):
        if not torch.distributed.is_initialized():
            stock(timeout_second, "cpu:gloo")
            # Unseeded, the critic's new head would differ from run to run.
            transformers.set_seed(torch.distributed.get_rank())

    distributed.initialize_global_process_group_ray = join


def hide_trl():
    """If TRL is there, verl imports a class from it that our version has dropped."""
    from verl.utils import import_utils

    import_utils.is_trl_available = lambda: False


def need_no_gpus():
    from torch.distributed.fsdp import _init_utils
    from verl.single_controller.ray import ResourcePoolManager
    from verl.utils import model

    # verl's own insists on flash attention, whatever the config says.
    def load_critic(local_path, torch_dtype, model_config, trust_remote_code):
        return transformers.AutoModelForTokenClassification.from_pretrained(
            local_path, dtype=torch_dtype, config=model_config
        )

    model.load_valuehead_model = load_critic
    # It counts GPUs and NPUs, whatever the platform.
    ResourcePoolManager._check_resource_available = nothing
    # FSDP1 refuses to broadcast from a CPU, though gloo can.
    _init_utils._check_module_states_for_sync_module_states = nothing
    # verl always offloads the reference model to pinned memory, which takes an accelerator.
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self


def replace_generation():
    from verl.workers.rollout import base, replica

    from verl_rig import generation

    replica.RolloutReplicaRegistry.register("rig", lambda: generation.Replica)
    base._ROLLOUT_REGISTRY["rig", "async"] = "verl_rig.generation.Sender"


def sort_batches():
    """verl trains on answers in the order in which they arrived, which is a race."""
    import transfer_queue
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    stock = ReplayBuffer._materialize_batch

    def materialize(self, *args):
        batch = stock(self, *args)
        fields = transfer_queue.kv_batch_get(batch.keys, batch.partition_id, ["input_ids"])
        rows = [row.tolist() for row in fields["input_ids"].unbind()]
        batch.reorder(sorted(range(len(rows)), key=rows.__getitem__))
        return batch

    ReplayBuffer._materialize_batch = materialize


def poll_often():
    """verl looks for answers every two seconds, and has no option for it."""
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    ReplayBuffer.__init__ = functools.partialmethod(ReplayBuffer.__init__, poll_interval=0.05)


# In this order, since verl's modules bind the platform and these functions as they are imported.
join_with_gloo()
hide_trl()
need_no_gpus()
replace_generation()
sort_batches()
poll_often()
