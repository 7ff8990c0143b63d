"""Copies to, from and between devices, which block the host exactly where CUDA's would."""

from functools import partial

import torch

from . import native
from .activity import note
from .kernels import bytes_in, host_view
from .streams import as_the_device, current_queue


def copy(target, source, non_blocking=False):
    with as_the_device():
        if not isinstance(source, torch.Tensor):
            source = torch.tensor(source, dtype=target.dtype)
        source = source.expand(target.shape)
        if target.numel():
            if target.is_cuda and source.is_cuda:
                _on_devices(target, source)
            else:
                _over_the_bus(target, source, non_blocking)
    return target


def _on_devices(target, source):
    """The source's stream does the work. That of another device is ordered before and after it."""
    own, other = current_queue(source.device.index), current_queue(target.device.index)
    name = "on device" if own is other else "between devices"
    note("copy", name, own.device, size=target.nbytes, read=bytes_in(source), written=target.nbytes)
    if own is not other:
        own.follow(other, other.length())
    own.add(partial(host_view(target).copy_, host_view(source)))
    if own is not other:
        other.follow(own, own.length())


def _over_the_bus(target, source, non_blocking):
    on_device, on_host = (target, source) if target.is_cuda else (source, target)
    queue = current_queue(on_device.device.index)
    # Any other copy goes through contiguous memory on both sides, and the host's is not pinned.
    is_direct = target.dtype == source.dtype and _are_dense_alike(target, source)
    is_pinned = native.library().is_pinned(on_host.data_ptr(), on_host.nbytes)
    is_queued = non_blocking and is_pinned and (is_direct or on_host.is_contiguous())

    name = f"to {'device' if target.is_cuda else 'host'}, {'pinned' if is_queued else 'blocking'}"
    moved = {"written" if target.is_cuda else "read": on_host.nbytes}
    note("copy", name, queue.device, size=on_host.nbytes, **moved)
    if not is_direct and not (on_device.is_contiguous() and target.dtype == source.dtype):
        note("kernel", "aten::copy_", queue.device, read=source.nbytes, written=target.nbytes)
    if not is_queued:
        note("wait", "copy", queue.device)

    if target.is_cpu:
        queue.add(partial(target.detach().copy_, host_view(source)))
    elif non_blocking and not is_queued:
        # The driver takes pageable memory at once, but need not wait for the stream.
        queue.add(partial(host_view(target).copy_, source.clone()))
        return
    else:
        queue.add(partial(host_view(target).copy_, source))
    if not is_queued:
        queue.drain()


def _are_dense_alike(first, second):
    order = sorted(range(first.ndim), key=first.stride, reverse=True)
    return first.permute(order).is_contiguous() and second.permute(order).is_contiguous()
