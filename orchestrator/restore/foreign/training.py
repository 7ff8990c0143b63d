"""Matches all that is no weight: the step, optimizers, `state=`, engines and random state."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, parsing
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.source import Source
from orchestrator.restore.foreign.optimizers import match_foreign_optimizers
from orchestrator.restore.foreign.state import match_state
from orchestrator.restore.foreign.values import loaded
from orchestrator.restore.match import Match
from orchestrator.restore.targets import Targets
from orchestrator.state.training_state import RNG

_GENERATORS = {
    "python": ("python", "random", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("torch", "cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}
_RANDOM = ("rng", "rng_state", "rng_states", "torch_rng_state", "random_state")


def match_training(
    found: Match, rank: RankInfo, targets: Targets, source: Source, step: int | None
) -> None:
    """Once the models are matched. `step` is for a source that records none."""
    scheduled, places = match_foreign_optimizers(found, targets, source)
    path, recorded = found.restored.path, progress.recorded_step(source)
    if None not in (recorded, step) and step != recorded:
        raise CheckpointError(f"{path} is of step {recorded}, not {step}; name another")
    if step is None and (step := progress.step_of(source)) is None:
        raise CheckpointError(f"{path} does not say which step it is of; pass step=")
    found.restored = replace(found.restored, step=step)
    match_state(found, targets, source, scheduled, places, rank.world.size)
    for name in targets.documents:
        if name.startswith("engine/"):
            found.documents[name] = _engine_state(source, found.restored.step)
    if RNG in targets.documents:
        random = _random_state(found, rank, source, targets.documents[RNG].state_dict())
        found.documents |= {RNG: random} if random else {}
        found.branches_rng = not random


def _engine_state(source: Source, step: int | None) -> dict[str, Any]:
    """For a DeepSpeed engine, which takes the counters that it knows."""
    saved = {n: source.state[n]() for n in ("global_samples", "skipped_steps") if n in source.state}
    scaler = source.state["loss_scaler"]() if "loss_scaler" in source.state else {}
    return {"counters": saved | {"global_steps": step}, "scaler": scaler}


def _random_state(found: Match, rank: RankInfo, source: Source, live: dict[str, Any]) -> Any:
    states = source.random_states or [source.state[n] for n in _RANDOM if n in source.state][:1]
    if len(states) != rank.world.size:
        found.mismatches.has_new_seeds = bool(states)
        return None
    saved = states[rank.index]() or {}
    saved = saved if isinstance(saved, dict) else {"torch": saved} if trees.is_tensor(saved) else {}
    with parsing(f"the random state in {source.folder}"):
        own = {
            ours: loaded(RNG, saved[n])
            for ours, names in _GENERATORS.items()
            for n in names
            if n in saved
        }
        if "python" in own:
            version, words, gauss = own["python"]
            own["python"] = (version, np.array(words, np.uint32), gauss)
        if isinstance(own.get("cuda"), list | tuple):  # one for each GPU of the node
            own["cuda"] = (
                own["cuda"][torch.cuda.current_device() % len(own["cuda"])]
                if "cuda" in live
                else None
            )
    return live | {name: value for name, value in own.items() if name in live}
