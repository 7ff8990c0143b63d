"""Letters between ranks, over any of torch.distributed's stores.

A sender stores its letter, adds it to the receiver's index, and rings. It holds no lock or ticket
in between, so one that dies or freezes halfway holds up nobody else.
"""

import json
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

from orchestrator.launchers.rendezvous import peek
from orchestrator.util.threads import spawn

_PART_BYTES = 4 << 20  # a TCPStore refuses values over 8 MiB
_FOR_EVER = timedelta(days=20)  # it logs each wait that times out, and counts in 32-bit ms


class Broken(NamedTuple):
    """Delivered when the store fails."""

    error: Exception


class _Outgoing(NamedTuple):
    to: int
    data: bytes


class Mailboxes:
    """One rank's end. Only its two threads touch the store, since any call to that may block."""

    def __init__(
        self, store: Any, name: str, rank: int, deliver: Callable[[int, Any], None]
    ) -> None:
        self._name, self._rank, self._deliver = name, rank, deliver
        self._outbox: SimpleQueue[_Outgoing | None] = SimpleQueue()
        self._farewell: _Outgoing | None = None
        self._is_closing = False
        self._numbers = count()
        self._receiving = self._start(self._receive, store)
        self._sending = self._start(self._send, store)

    def post(self, to: int, letter: object) -> None:
        """One rank's letters arrive in the order in which they were posted."""
        if to == self._rank:
            self._deliver(to, letter)
        else:
            self._outbox.put(_Outgoing(to, pickle.dumps(letter)))

    def close(self, seconds: float, farewell: object = None) -> None:
        """`farewell` goes to rank 0, which may take the store with it, once we are done with it."""
        self._farewell = _Outgoing(0, pickle.dumps(farewell)) if farewell else None
        self._outbox.put(None)
        wait([self._sending], seconds)

    def _start(self, work: Callable[[Any], None], store: Any) -> Future[None]:
        def run() -> None:
            try:
                # A connection serves one call at a time. The original lives on, as it may be
                # the server.
                work(store.clone())
            except Exception as error:
                self._deliver(self._rank, Broken(error))

        return spawn(run)

    def _send(self, store: Any) -> None:
        while letter := self._outbox.get():
            self._put(store, letter)
        self._is_closing = True
        store.set(self._key(self._rank, "bell"), "")
        self._receiving.result()
        if self._farewell:
            self._put(store, self._farewell)

    def _put(self, store: Any, letter: _Outgoing) -> None:
        parts = []
        for start in range(0, len(letter.data), _PART_BYTES):
            parts.append(f"{self._rank}-{next(self._numbers)}")
            store.set(self._key(letter.to, parts[-1]), letter.data[start : start + _PART_BYTES])
        store.append(self._key(letter.to, "index"), json.dumps([self._rank, parts]) + "\n")
        store.set(self._key(letter.to, "bell"), "")

    def _receive(self, store: Any) -> None:
        bell = self._key(self._rank, "bell")
        while not self._is_closing:
            store.wait([bell], _FOR_EVER)
            store.delete_key(bell)
            for sender, keys in self._take_index(store):
                self._deliver(sender, pickle.loads(b"".join(store.multi_get(keys))))
                for key in keys:
                    store.delete_key(key)

    def _take_index(self, store: Any) -> Iterator[tuple[int, list[str]]]:
        key = self._key(self._rank, "index")
        taken = peek(store, key)
        while longer := store.compare_set(key, taken, ""):
            taken = longer
        for sender, parts in map(json.loads, taken.splitlines()):
            yield sender, [self._key(self._rank, part) for part in parts]

    def _key(self, rank: int, name: str) -> str:
        return f"{self._name}/to-{rank}/{name}"
