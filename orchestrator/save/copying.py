"""Copies a rank's share of the live state into a snapshot's buffer."""

from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from torch import Tensor

from orchestrator.save.assignment import Assignment
from orchestrator.save.buffer import LivePiece, SnapshotBuffer
from orchestrator.save.capture import Capture
from orchestrator.save.holders import PieceId
from orchestrator.save.overlap import Samples, changed_too_soon, guarded_keys
from orchestrator.tensors.fingerprints import fingerprints
from orchestrator.tensors.info import FROZEN
from orchestrator.tensors.streams import StreamFence, copy_to_host


class Copy(NamedTuple):
    assignment: Assignment
    pieces: list[LivePiece]
    buffer: SnapshotBuffer
    targets: list[tuple[Tensor, LivePiece]]  # of the pieces that the buffer has room for
    done: Future[dict[PieceId, bytes]]  # gives the fingerprints of replicated pieces


class Copier:
    """Makes one call's copy, and begins it early if the rank's pieces are as they were."""

    def __init__(self) -> None:
        self._ahead: Copy | None = None

    def copy_ahead(self, capture: Capture) -> None:
        """Copy while the ranks meet. Another rank's change may yet overturn the assignment."""
        if capture.expected and not capture.request.overlap:
            self._ahead = _copy(capture, capture.expected)

    def copy(self, capture: Capture, assignment: Assignment) -> Copy:
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.assignment is assignment:
            return ahead
        del ahead  # its buffer may have to make way for a larger one
        return _copy(capture, assignment)


def _copy(capture: Capture, assignment: Assignment) -> Copy:
    workspace = capture.request.workspace
    workspace.step_guard.wait()  # a save that failed may still be copying
    pieces = [
        LivePiece(live.info, *piece)
        for live in capture.tensors
        if not live.info.in_adapter
        for piece in assignment.select(live.info.key, live.pieces)
    ]
    buffer = workspace.buffers.take(capture.request.is_for_memory)
    targets = buffer.allocate(pieces)
    return Copy(assignment, pieces, buffer, targets, _fill(capture, assignment, buffer, targets))


def _fill(
    capture: Capture,
    assignment: Assignment,
    buffer: SnapshotBuffer,
    targets: list[tuple[Tensor, LivePiece]],
) -> Future[dict[PieceId, bytes]]:
    """Copy the pieces and fingerprint replicas. With overlap, most of both is left for later."""
    checked = {piece for pieces in assignment.checks.values() for piece in pieces}
    views = {(t.info.key, region): view for t in capture.tensors for region, view in t.pieces}
    guard, overlap = capture.request.workspace.step_guard, capture.request.overlap
    later = guarded_keys(capture.tensors, capture.optimizers, guard) if overlap else set()
    samples = Samples((p.info.key, p.view, target) for target, p in targets if p.info.key in later)
    fence = StreamFence(views.values())
    prints = dict(capture.fingerprints)
    # A device hashes its memory many times faster than the bus moves it.
    frozen = {
        (p.info.key, p.region) for _, p in targets if p.info.role == FROZEN and not p.view.is_cpu
    }
    hashed = (checked | frozen) - prints.keys()
    held = buffer.take_fingerprints()

    def copy(is_later: bool) -> dict[PieceId, bytes]:
        with fence.reading():
            for key, region in hashed:
                if (key in later) == is_later:
                    prints[key, region] = fingerprints([views[key, region]])[0]
            for target, (info, region, view) in targets:
                if (info.key in later) == is_later:
                    piece = (info.key, region)
                    if piece in frozen and held.get(piece) == prints[piece]:
                        continue
                    copy_to_host(target, view)
                    # Or later saves would take other values for those that were hashed.
                    if is_later and piece in frozen and fingerprints([view])[0] != prints[piece]:
                        raise changed_too_soon(info.key)
        if is_later:
            samples.check()
        return prints

    done: Future[dict[PieceId, bytes]] = Future()
    done.set_result(copy(is_later=False))
    if later:
        watched = [(key, view) for (key, _), view in views.items() if key in later]
        done = guard.hold(partial(copy, is_later=True), watched)
    buffer.filled = done
    return done
