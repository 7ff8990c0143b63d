"""One file from `torch.save`: a state dict, a training loop's dict, or Lightning's `.ckpt`."""

import re
from typing import Any

from orchestrator.errors import CheckpointError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archives, is_legacy
from orchestrator.formats.containers.values import value_of
from orchestrator.formats.foreign import trees
from orchestrator.formats.source import Source, models_in
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable

NAME = re.compile(r".+\.(bin|pt|pth|ckpt|pth\.tar)")


def is_its_file(file: Location) -> bool:
    if NAME.fullmatch(file.name):
        return True  # so that damage is called damage
    head = file.read(0, min(file.size(), 320))  # the first record's header, with its name
    return (head.startswith(b"PK") and b"/data.pkl" in head) or is_legacy(file)


def load(file: Location, archives: Archives) -> Any:
    archive = archives.open(file)
    return value_of(archive, archive.root)


def load_state_dict(file: Location, archives: Archives) -> dict[str, Readable]:
    root = load(file, archives)
    entries = root.items() if isinstance(root, dict) else ()
    tensors = {str(name): value for name, value in entries if trees.is_tensor(value)}
    if not tensors and root != {}:
        raise CheckpointError(f"{file} holds no plain state dict; give it another name, as x.pt")
    return tensors


def read_file(file: Location) -> Source:
    archives = Archives()
    root = load(file, archives)
    with parsing(file):
        nodes = {trees.dotted(path): (path, node) for path, node in trees.walk(root) if path}
        tensors = {key: node for key, (_, node) in nodes.items() if trees.is_tensor(node)}
        limits.check_count(len(tensors))
        models = models_in(tensors, {key: path for key, (path, _) in nodes.items()})
    if not any("F" in tensor.dtype for tensor in tensors.values()):
        raise CheckpointError(f"{file} holds no weights; name the file that has them")
    entries = root if isinstance(root, dict) else dict(enumerate(root))
    is_lightnings = "pytorch-lightning_version" in entries
    return Source(
        format="Lightning" if is_lightnings else "torch.save",
        folder=file.parent,
        tensors=tensors,
        models=models,
        file=file,
        own_files=[file.name],
        state=trees.lazy(entries),
        archives=archives,
    )
