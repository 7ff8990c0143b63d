"""Run verl's own main on CPUs: run.py WORK [OPTION ...] [HYDRA_OVERRIDE ...]

By default it makes four steps of PPO with a critic, on two ranks under FSDP2. Useful overrides:

    trainer.n_gpus_per_node=3
    trainer.save_freq=2
    actor_rollout_ref.actor.strategy=fsdp
    algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=2

It makes WORK/model and WORK/prompts.parquet unless they exist. verl writes WORK/checkpoints, and
one file in WORK/metrics for each run. With RAY_ADDRESS set it joins that Ray, which needs three
CPUs more than there are ranks. Modules in VERL_USE_EXTERNAL_MODULES load after the rig's.
"""

import argparse
import gc
import os
import sys
import tempfile
from pathlib import Path

SUPPORT = str(Path(__file__).resolve().parents[1])


def base_config(work):
    config = {
        "data.train_files": work / "prompts.parquet",
        "data.val_files": work / "prompts.parquet",
        "+data.cache_dir": work / "cache",
        # It divides among two ranks and among three.
        "data.train_batch_size": 6,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 6,
        "data.max_prompt_length": 16,
        "data.max_response_length": 6,
        "data.dataloader_num_workers": 0,
        "data.seed": 1,
        "actor_rollout_ref.actor.strategy": "fsdp2",
        "critic.strategy": "${actor_rollout_ref.actor.strategy}",
        "actor_rollout_ref.actor.use_dynamic_bsz": True,
        "actor_rollout_ref.ref.fsdp_config.use_torch_compile": False,
        "actor_rollout_ref.rollout.name": "rig",
        # One server for all ranks.
        "actor_rollout_ref.rollout.tensor_model_parallel_size": "${trainer.n_gpus_per_node}",
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": "pkg://verl_rig.inputs",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": 2,
        "trainer.total_training_steps": 4,
        "trainer.val_before_train": False,
        "trainer.logger": "[file]",
        "trainer.default_local_dir": work / "checkpoints",
        "hydra.run.dir": work / "hydra",
    }
    for model, engine, optimizer in [
        (
            "actor_rollout_ref.model",
            "actor_rollout_ref.actor.fsdp_config",
            "actor_rollout_ref.actor.optim",
        ),
        ("critic.model", "critic.fsdp", "critic.optim"),
    ]:
        config |= {
            f"{model}.path": work / "model",
            f"+{model}.override_config.attn_implementation": "sdpa",
            f"{model}.use_remove_padding": False,
            f"{model}.enable_gradient_checkpointing": False,
            f"{engine}.use_torch_compile": False,
            f"{optimizer}.lr": 1e-2,
            # So that a lost schedule shows in the weights.
            f"{optimizer}.lr_warmup_steps": 8,
            f"{optimizer}.zero_indexed_step": False,
        }
    return config


def environment(work):
    """What each process needs. A Ray that is already running does not inherit it from us."""

    def extended(name, first, separator):
        return {name: separator.join(filter(None, [first, os.environ.get(name)]))}

    # verl's file logger would overwrite the log of the run before.
    runs = len(list(work.glob("metrics/*.jsonl")))
    return {
        **extended("PYTHONPATH", SUPPORT, os.pathsep),
        **extended("VERL_USE_EXTERNAL_MODULES", "verl_rig.external", ","),
        "VERL_PLATFORM": "cpu",
        # verl registers its FSDP engines under this name, though they work on any device.
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_FILE_LOGGER_PATH": str(work / "metrics" / f"{runs:03}.jsonl"),
        "HF_DATASETS_CACHE": str(work / "cache"),
        # Where `kernels` is installed, transformers refuses the meta device that verl loads on.
        "USE_HUB_KERNELS": "0",
        # Pools of threads do not survive a fork.
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--width", type=int, default=32, help="of a new model")
    parser.add_argument("--layers", type=int, default=2, help="of a new model")
    parser.add_argument("--no-fork", action="store_true", help="let Ray start each worker anew")
    arguments = parser.parse_intermixed_args()
    work = arguments.work.resolve()
    (work / "metrics").mkdir(parents=True, exist_ok=True)
    variables = environment(work)
    os.environ.update(variables)
    sys.path[0] = SUPPORT

    # Collecting garbage slows the imports, and would copy the pages that forks share.
    gc.disable()
    import forking
    import transformers.models.llama.modeling_llama
    import verl.workers.engine  # noqa: F401
    from verl.trainer import main_ppo

    from verl_rig import inputs

    # Each rank would do this, and it imports the config of every architecture.
    transformers.AutoModelForCausalLM._model_mapping.keys()
    gc.freeze()
    gc.enable()

    ray_init = {f"runtime_env.env_vars.{name}": f"'{value}'" for name, value in variables.items()}
    if os.environ.get("RAY_ADDRESS", "local") == "local":
        # Workers that start ahead of need would lack our environment, and go unused.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        ray_init |= {"address": "local", "num_cpus": 8, "include_dashboard": False}
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.no_fork:
            ray_init["runtime_env.py_executable"] = f"'{forking.start_server(f'{folder}/fork')}'"
        if not (work / "model").exists():
            inputs.make_model(work / "model", arguments.width, arguments.layers)
        if not (work / "prompts.parquet").exists():
            inputs.make_dataset(work / "prompts.parquet")
        config = base_config(work)
        config |= {f"++ray_kwargs.ray_init.{name}": value for name, value in ray_init.items()}
        sys.argv[1:] = [*(f"{key}={value}" for key, value in config.items()), *arguments.overrides]
        main_ppo.main()


if __name__ == "__main__":
    main()
