"""Each stream is a queue of work, which runs as late as CUDA's rules allow."""

import os
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial

import torch

from . import native
from .activity import note

_LONGEST_QUEUE = 4096  # a driver's queue is finite too, and queued work holds on to memory
_lock = threading.RLock()
_queues = {}

os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
)


@contextmanager
def as_the_device():
    """Hide this thread's autograd, autocast and modes, of which a device knows nothing."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


class Queue:
    def __init__(self, device):
        self.device = device
        self.captured = None  # a list, which takes all work while a CUDA graph is recorded
        self._waiting = deque()
        self._done = 0

    def length(self):
        """Count all work that was ever queued."""
        with _lock:
            return self._done + len(self._waiting)

    def add(self, work):
        native.library().use_context(self.device)
        with _lock:
            (self._waiting if self.captured is None else self.captured).append(work)
            self.run_to(self.length() - _LONGEST_QUEUE)

    def follow(self, other, count):
        """Let later work run only after the first `count` pieces of work of another queue."""
        self.add(partial(other.run_to, count))

    def run_to(self, count):
        with _lock:
            if self._done < count:
                with as_the_device():
                    while self._done < count:
                        self._done += 1
                        self._waiting.popleft()()

    def drain(self):
        if self.captured is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.run_to(self.length())

    def poll(self, count):
        """Say whether so much is done. Each call makes a little progress, so that polling ends."""
        with _lock:
            is_done = self._done >= count
            self.run_to(min(count, self._done + 1))
            return is_done


def queue_of(device, stream):
    return _queues.get((device, stream)) or _queues.setdefault((device, stream), Queue(device))


def current_queue(device):
    return queue_of(device, native.library().get_stream(device))


@native.handler
def length(device, stream):
    return queue_of(device, stream).length()


@native.handler
def wait_event(device, stream, other_device, other_stream, count):
    queue_of(device, stream).follow(queue_of(other_device, other_stream), count)


@native.handler
def query(device, stream, count):
    return queue_of(device, stream).poll(count)


@native.handler
def is_capturing(device, stream):
    return queue_of(device, stream).captured is not None


@native.handler
def synchronize_event(device, stream, count):
    note("wait", "event", device)
    queue_of(device, stream).run_to(count)


@native.handler
def synchronize_stream(device, stream):
    note("wait", "stream", device)
    queue_of(device, stream).drain()


@native.handler
def synchronize_device(device):
    note("wait", "device", device)
    # The newest stream goes first, so that it overtakes any older one that it fails to wait for.
    for (own, _), queue in sorted(_queues.copy().items(), reverse=True):
        if own == device:
            queue.drain()
