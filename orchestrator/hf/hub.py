"""The Trainer's uploads to the Hub."""

import re
import tempfile
from pathlib import PurePath
from typing import Any

import torch
from huggingface_hub import HfApi
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import PushInProgress

from orchestrator.hf.base import TrainerWithRun
from orchestrator.storage import Location, locate

_COMMITS = "step-*_e*_s*/*"
_NOT_UPLOADED = ["_*", "checkpoint-*", ".orchestrator*", _COMMITS]
_MODEL_FILE = re.compile(
    r"(adapter_|generation_)?config\.json"
    r"|(adapter_|pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
)
_hub = HfApi()  # one for all uploads, since it then makes them in order


class HubUploads(TrainerWithRun):
    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model into `output_dir` with a model card, and upload that folder."""
        args, token = self.args, token or self.args.hub_token
        self.callback_handler.on_push_begin(args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, **{} if private is None else {"private": private})
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        name = card.pop("model_name", None) or PurePath(args.hub_model_id or args.output_dir).name
        if (own := getattr(self.model, "model_tags", None)) is not None:
            given = card.get("tags") or []
            card["tags"] = [*dict.fromkeys([*([given] if isinstance(given, str) else given), *own])]
        self.create_model_card(model_name=name, **card)
        self._finish_current_push()
        options = {"token": token, "revision": revision or args.hub_revision}
        return self._upload(args.output_dir, commit_message, run_as_future=not blocking, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, state, folder = self.args, self.state, locate(checkpoint_folder)
        if args.hub_strategy == "end" or not self.is_world_process_zero():
            return
        is_busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if is_busy and not args.hub_always_push:
            return
        self.callback_handler.on_push_begin(args, state, self.control)
        home = locate(args.output_dir)
        for name in filter(_MODEL_FILE.fullmatch, folder.names()):  # an object store has none
            _copy(folder / name, home / name)
        with tempfile.TemporaryDirectory() as scratch:  # the libraries would overwrite files
            if self.processing_class is not None:
                self.processing_class.save_pretrained(scratch)
            torch.save(args, f"{scratch}/{TRAINING_ARGS_NAME}")
            _copy(locate(scratch), home)
        by_steps = args.save_strategy == "steps"
        where = f"step {state.global_step}" if by_steps else f"epoch {int(state.epoch)}"
        message = f"Training in progress, {where}"
        jobs = [self._upload(args.output_dir, message)]
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            name = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            # Or `last-checkpoint` would gather every commit.
            inside = {"path_in_repo": name, "delete_patterns": [_COMMITS], "ignore_patterns": None}
            jobs.append(self._upload(checkpoint_folder, f"{message}, checkpoint", **inside))
        earlier = self.push_in_progress.jobs if is_busy else []
        self.push_in_progress: Any = PushInProgress([*earlier, *jobs])

    def _upload(self, folder: str, message: str | None, **options: Any) -> Any:
        """Upload a folder, without the run's own files.

        The Trainer's uploads would send a save in flight too, and take no patterns to leave out.
        """
        usual = {"token": self.args.hub_token, "revision": self.args.hub_revision}
        options = usual | {"run_as_future": True, "ignore_patterns": [*_NOT_UPLOADED]} | options
        return _hub.upload_folder(
            repo_id=self.hub_model_id, folder_path=folder, commit_message=message, **options
        )


def _copy(source: Location, target: Location) -> None:
    if source.is_file():
        target.remove()
        target.write(source.chunks())
    for name in source.names():
        _copy(source / name, target / name)
