"""Keeps XLA's random numbers the same whether or not a run is saved and resumed.

torch_xla draws the next seed whenever a step ends, which under the Trainer is whenever its loader
gives a batch. So a step is still open when it is saved.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def keeping_seed(device: torch.device) -> Iterator[None]:
    """Give XLA the seed of the open step back afterwards. On other devices, do nothing."""
    if device.type != "xla":
        yield
        return
    import torch_xla
    from torch_xla.core import xla_model

    # `get_rng_state` has moved on with each random operation. This private call rewinds it.
    torch_xla._XLAC._get_base_seed_as_tensor(str(device))  # noqa: SLF001
    seed = xla_model.get_rng_state()
    yield
    xla_model.set_rng_state(seed)


def end_step(device: torch.device) -> None:
    """Run XLA's open step in one piece, and leave the next seed for the loader to draw."""
    if device.type == "xla":
        import torch_xla

        with keeping_seed(device):
            torch_xla.sync()
