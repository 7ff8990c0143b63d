"""Tells the callbacks and the Hub of a `checkpoint-N`, once it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers.trainer
from huggingface_hub import HfApi
from transformers import TrainerCallback

_COMMITS = "step-*_e*_s*/*"
_NOT_FOR_THE_HUB = [".orchestrator*", _COMMITS]


def needs_its_step(callback: Any) -> bool:
    """Whether `on_save` may look at the model, or steer training.

    The reporters that come with transformers read only the folder, so they can be told later.
    """
    method = getattr(callback.on_save, "__func__", callback.on_save)
    is_reporter = getattr(method, "__module__", "").startswith("transformers.integrations.")
    return method is not TrainerCallback.on_save and not is_reporter


def announce(trainer: Any, folder: str, state: Any) -> None:
    """`state` is the Trainer's, as it was at the save."""
    current, trainer.state = trainer.state, state
    try:
        if trainer.args.push_to_hub:
            with keeping_the_run_off_the_hub(trainer.args.output_dir):
                trainer._push_from_checkpoint(folder)  # noqa: SLF001
        handler = trainer.callback_handler
        trainer.control = type(handler).on_save(handler, trainer.args, state, trainer.control)
    finally:
        trainer.state = current


@contextmanager
def keeping_the_run_off_the_hub(output_dir: str) -> Iterator[None]:
    """The Trainer uploads all of `output_dir`, where a save may be in flight."""
    # Older versions of transformers import the function by name.
    owner = transformers.trainer if hasattr(transformers.trainer, "upload_folder") else HfApi
    upload = owner.upload_folder

    def upload_folder(*api: HfApi, **options: Any) -> Any:
        if options.get("folder_path") == output_dir:
            options["ignore_patterns"] = [*options.get("ignore_patterns", ()), *_NOT_FOR_THE_HUB]
        elif options.get("path_in_repo"):  # `last-checkpoint` would gather every commit
            options["delete_patterns"] = [_COMMITS]
        return upload(*api, **options)

    owner.upload_folder = upload_folder
    try:
        yield
    finally:
        owner.upload_folder = upload
