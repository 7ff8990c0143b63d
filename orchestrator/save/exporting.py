"""Makes an export's request, and exports a model that has a `save_pretrained` of its own."""

import tempfile
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from orchestrator.errors import CheckpointError, format_names
from orchestrator.export.layout import DEFAULT_SHARD_SIZE, ExportOptions
from orchestrator.export.plan import ExportRequest
from orchestrator.export.staging import Staging
from orchestrator.formats.source import Model
from orchestrator.libraries import files_in, own_folder
from orchestrator.save.workspace import Workspace
from orchestrator.state.training_state import TrainingState
from orchestrator.storage import Address, Location, locate, locate_for_writing, path_on_other_nodes
from orchestrator.tensors.derived import cast
from orchestrator.tensors.devices import load, to_host
from orchestrator.tensors.dtypes import parse_float_type
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.regions import Box
from orchestrator.util.units import parse_size
from orchestrator.util.waiting import track_progress


class ExportArguments(NamedTuple):
    """Those of `export` or `publish`, parsed."""

    destination: Location
    elsewhere: str  # its path on other nodes
    model: str
    options: ExportOptions
    as_typed: str  # the options, by which the ranks compare their calls

    @classmethod
    def parse(
        cls,
        state: TrainingState,
        dst: Address,
        model: str | None = None,
        dtype: Any = None,
        merge: bool = False,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
        call: str = "export",
    ) -> "ExportArguments":
        dtype = None if dtype is None else parse_float_type(dtype)
        options = ExportOptions(dtype, True, merge, parse_size(max_shard_size))
        as_typed = _format_options(options, model, max_shard_size)
        state.refresh()
        choices = state.traits()
        if model is None and len(usual := state.main_models or [*choices]) == 1:
            model = usual[0]
        if not choices:
            raise CheckpointError(
                f"there is nothing to {call}, since the Checkpointer has no model"
            )
        if model is None or model not in choices:
            names = format_names(choices)
            wrong = f"there is no model {model!r}; " if model else ""
            raise CheckpointError(
                f"{wrong}say which model to {call} with {call}(model=...): {names}"
            )
        return cls(locate_for_writing(dst), path_on_other_nodes(dst), model, options, as_typed)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker finds the destination anew, since `~` may lead elsewhere on its node."""
        return _on_this_node, self[1:]

    def request(self, workspace: Workspace, token: str) -> ExportRequest:
        is_own = workspace.state.traits()[self.model].writes_own_folder and not self.options.merge
        own = partial(_write, workspace) if is_own else None
        return ExportRequest(Staging(self.destination, token), self.model, self.options, own)


def _on_this_node(path: str, *others: Any) -> ExportArguments:
    return ExportArguments(locate(path), path, *others)


def _format_options(options: ExportOptions, model: str | None, max_shard_size: int | str) -> str:
    given: dict[str, Any] = {"model": model, "dtype": options.dtype, "merge": options.merge}
    if options.max_shard_size != DEFAULT_SHARD_SIZE:
        given["max_shard_size"] = max_shard_size
    return "".join(f", {name}={value!r}" for name, value in given.items() if value)


def _write(workspace: Workspace, stored: Model, request: ExportRequest) -> list[str]:
    live = workspace.state.model(request.model)
    module, outline, dtype = live.engine.module, live.outline(), request.options.dtype
    members = {member.info.name: member for member in live.members}
    uncast = own_folder.uncast(module, list(members), dtype) if dtype else set()

    def values(info: TensorInfo) -> Tensor:
        if info.name in outline.stored_as:
            tensor = stored.tensors[outline.stored_as[info.name]]
            wanted = None if info.name in uncast else dtype or info.live_dtype
            return load(cast(tensor, wanted, info.name), Box.whole(info.shape))
        pieces = members[info.name].pieces  # its state dict leaves this one out, or computes on it
        if [region for region, _ in pieces] != [Box.whole(info.shape)]:
            raise CheckpointError(f"{info.name!r} is sharded, and not in the model's state_dict()")
        return to_host(pieces[0][1])

    size = request.options.max_shard_size
    wishes = {} if size == DEFAULT_SHARD_SIZE else {"max_shard_size": size}
    with tempfile.TemporaryDirectory() as folder:
        own_folder.save_pretrained(module, outline.members, values, folder, **wishes)
        if not (files := files_in(folder)):
            raise CheckpointError(f"{type(module).__name__}.save_pretrained wrote nothing")
        for name, path in files.items():
            request.staging.write(name, track_progress(locate(path).chunks()))
    # A tokenizer that the model has written itself prevails, as a whole.
    tokenizer = {} if files.keys() & workspace.tokenizer.files else workspace.tokenizer.files
    for name, data in tokenizer.items():
        request.staging.write(name, [data])
    return [*files, *tokenizer]
