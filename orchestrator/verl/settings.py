"""Turns verl's config into a Checkpointer's arguments, or refuses what the plug-in cannot do."""

from typing import Any

from omegaconf import OmegaConf

from orchestrator import CheckpointError

MODE = "orchestrator"
_ENGINES = ("fsdp", "fsdp2")
_CONTENTS = {"model", "optimizer", "extra"}
_OFF = "set trainer.v1.trainer_mode=sync to use verl's own checkpoints"


def trained_models(config: Any, has_critic: bool) -> dict[str, Any]:
    """Give the section of each model that is trained, by its key."""
    keys = ["actor_rollout_ref.actor", *["critic"] * has_critic]
    return {key: OmegaConf.select(config, key) for key in keys}


def check(config: Any, has_critic: bool) -> None:
    """Refuse before any worker starts."""
    for key, model in trained_models(config, has_critic).items():
        if model.strategy not in _ENGINES:
            raise CheckpointError(
                f"{key}.strategy is {model.strategy!r}, and the plug-in covers only fsdp and "
                f"fsdp2. Choose one of those, or {_OFF}."
            )
        for option in ("save_contents", "load_contents"):
            if {*model.checkpoint.get(option, _CONTENTS)} != _CONTENTS:
                raise CheckpointError(
                    f"{key}.checkpoint.{option} is set, but a checkpoint always holds the whole "
                    "state. Leave it at its default. For a Hugging Face folder, run `orchestrator "
                    "consolidate RUN OUT --select actor`."
                )
    if config.trainer.default_hdfs_dir:
        raise CheckpointError(
            "trainer.default_hdfs_dir is set, but the plug-in writes to one place. Name that in "
            "trainer.default_local_dir, which may be a URI."
        )
    if config.trainer.resume_mode not in ("auto", "disable", "resume_path"):
        raise CheckpointError("trainer.resume_mode must be auto, disable or resume_path")
    if config.trainer.resume_mode == "resume_path" and not config.trainer.resume_from_path:
        raise CheckpointError("trainer.resume_mode=resume_path needs trainer.resume_from_path")


def check_is_not_chosen(config: Any) -> None:
    """Refuse our mode under verl's legacy trainer."""
    if OmegaConf.select(config, "trainer.v1.trainer_mode") == MODE:
        raise CheckpointError(
            f"verl's legacy trainer cannot use the plug-in. Set trainer.use_v1=True, or {_OFF}."
        )


def options_of(config: Any, has_critic: bool) -> dict[str, Any]:
    """Keep the actors that verl would keep. `trainer.orchestrator` may add any argument."""
    trainer = config.trainer
    actors, critics = (
        max(trainer.get(f"max_{n}_ckpt_to_keep") or 0, 0) for n in ("actor", "critic")
    )
    keep = max(actors, critics * has_critic) if actors else None  # no critic is of use alone
    options = {
        "keep_last": 1 if trainer.get("remove_previous_ckpt_in_save") else keep,
        "save_frozen": not config.actor_rollout_ref.actor.checkpoint.get("save_lora_only"),
    }
    own = trainer.get("orchestrator")
    return options | (OmegaConf.to_container(own, resolve=True) if own else {})
