"""From the arguments of an export to its request, and to the text by which ranks compare them."""

from typing import Any

from orchestrator.errors import CheckpointError, format_names
from orchestrator.export.layout import DEFAULT_SHARD_SIZE, ExportOptions
from orchestrator.export.staging import Staging
from orchestrator.export.steps import ExportRequest
from orchestrator.save.own_export import own_export
from orchestrator.save.workspace import Workspace
from orchestrator.storage import Address, locate_for_writing
from orchestrator.tensors.dtypes import parse_float_type
from orchestrator.util.units import parse_size


def export_request(
    workspace: Workspace,
    token: str,
    dst: Address,
    model: str | None = None,
    dtype: Any = None,
    merge: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> ExportRequest:
    dtype = None if dtype is None else parse_float_type(dtype)
    options = ExportOptions(dtype, True, merge, parse_size(max_shard_size))
    state = workspace.state
    state.refresh()
    if model is None and len(state.main_models) == 1:
        model = state.main_models[0]
    if model is None or model not in state.engines:
        choices = format_names(state.engines)
        raise CheckpointError(f"say which model to export with export(model=...): {choices}")
    own = None if merge else own_export(workspace, model)
    return ExportRequest(Staging(locate_for_writing(dst), token), model, options, own)


def format_options(options: ExportOptions, model: str | None, max_shard_size: int | str) -> str:
    given: dict[str, Any] = {"model": model, "dtype": options.dtype, "merge": options.merge}
    if options.max_shard_size != DEFAULT_SHARD_SIZE:
        given["max_shard_size"] = max_shard_size
    return "".join(f", {name}={value!r}" for name, value in given.items() if value)
