"""Tensors of the running job, as the pieces that this rank holds."""

from dataclasses import dataclass

from torch import Tensor

from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.regions import Region

Pieces = list[tuple[Region, Tensor]]  # views of live memory; a span's view is one-dimensional


@dataclass
class LiveTensor:
    """A tensor of the training state, and this rank's pieces of it."""

    info: TensorInfo
    pieces: Pieces
