"""Orders our work on an accelerator against training's, and waits for it.

Everything goes by a tensor's own device. A new thread starts on GPU 0, as does a process that never
calls `set_device`, and a call that went by that would open a context there.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor


def accelerators_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    """List the GPUs, or whatever else `torch.accelerator` stands for, that hold some of these."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    return sorted(filter(is_accelerator, devices), key=lambda device: device.index)


@cache
def is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type


@cache
def has_streams(device: torch.device) -> bool:
    """CUDA, ROCm and XPU have streams. On any other device, each copy waits for itself."""
    return is_accelerator(device) and hasattr(torch.get_device_module(device), "current_stream")


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


@cache
def side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


@contextmanager
def using(stream: Any) -> Iterator[None]:
    """Queue this thread's work on `stream`."""
    module = torch.get_device_module(stream.device)
    # Leaving a stream goes back to that of the current device, which would open a context there.
    with module.device(stream.device), module.stream(stream):
        yield


def wait_for_devices(tensors: Iterable[Tensor]) -> None:
    for device in filter(has_streams, accelerators_of(tensors)):
        torch.get_device_module(device).synchronize(device)


def copy_to_host(host: Tensor, live: Tensor) -> None:
    """Copy `live` into `host`. A GPU only queues that, so the caller has to wait for its stream."""
    host.copy_(live, non_blocking=not live.is_cpu and has_streams(live.device))


class StreamFence:
    """A point in the training stream of each GPU. Make it on the training thread."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._streams = [side_stream(d) for d in accelerators_of(tensors) if has_streams(d)]
        for stream in self._streams:
            stream.wait_stream(current_stream(stream.device))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """On any thread, queue work after the fence, and wait for that work on leaving."""
        with torch.no_grad(), ExitStack() as stack:
            for stream in self._streams:
                stack.callback(stream.synchronize)
                stack.enter_context(using(stream))
            yield
