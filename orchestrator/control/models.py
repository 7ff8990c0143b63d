"""What all ranks must know of a job's models, even those ranks that hold none of one."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from orchestrator.control.world import World
from orchestrator.errors import CheckpointError, format_names


class Traits(NamedTuple):
    """What decides the steps of a plan, and the meaning of a call's arguments."""

    is_main: bool  # given as a model, and not in `state`
    is_lazy: bool = False
    has_adapters: bool = False
    learns_prompts: bool = False
    writes_own_folder: bool = False


def check_models(names: Mapping[int, Collection[str]], world: World) -> None:
    """Refuse a model that the ranks which make its small files do not have."""
    holders = {name: rank for rank, own in names.items() for name in own}
    for describer in {rank for name in holders for rank in world.describers_of(name)}:
        lacking = holders.keys() - {*names[describer]}
        if lacking := {name for name in lacking if describer in world.describers_of(name)}:
            raise CheckpointError(
                f"rank {holders[min(lacking)]} has the model {format_names(lacking)}, which rank "
                f"{describer} lacks. Give all ranks the same names, with an empty "
                "torch.nn.Module() where a rank has none of a model, and pass every module that "
                "an optimizer trains."
            )


def join_traits(by_rank: Mapping[int, Mapping[str, Traits]], world: World) -> dict[str, Traits]:
    """List the models of a driver and its workers, each as the first rank of its group has it."""
    return {
        name: traits
        for rank, models in sorted(by_rank.items())
        for name, traits in models.items()
        if rank in world.describers_of(name)
    }
