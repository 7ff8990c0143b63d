"""Copies a rank's share of the live state into a snapshot's buffer."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from torch import Tensor

from orchestrator.save.assignment import Assignment
from orchestrator.save.buffer import LivePiece, SnapshotBuffer
from orchestrator.save.capture import Capture
from orchestrator.save.holders import PieceId
from orchestrator.save.overlap import Samples, changed_too_soon, guarded_keys
from orchestrator.save.sketching import sketch_pieces
from orchestrator.tensors.fingerprints import Sketch, fingerprints
from orchestrator.tensors.info import FROZEN
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.streams import StreamFence, copy_to_host

Copies = list[tuple[Tensor, LivePiece]]  # each piece after the place that it is copied to


class Copy(NamedTuple):
    assignment: Assignment
    pieces: list[LivePiece]
    buffer: SnapshotBuffer
    done: Future[dict[PieceId, Sketch]]  # gives the sketches of replicated pieces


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
    request, tensors = capture.request, capture.tensors
    request.workspace.step_guard.wait()  # a save that failed may still be copying
    if request.overlap:  # detached, a piece stays where it is if the model is moved or cast
        tensors = [LiveTensor(t.info, [(at, v.detach()) for at, v in t.pieces]) for t in tensors]
    pieces = [
        LivePiece(live.info, region, view)
        for live in tensors
        if not live.info.in_adapter
        for region, view in assignment.select(live.info.key, live.pieces)
    ]
    buffer = request.buffers.take(request.is_for_memory)
    targets = buffer.allocate(pieces)
    return Copy(assignment, pieces, buffer, _fill(capture, tensors, assignment, buffer, targets))


def _fill(
    capture: Capture,
    tensors: list[LiveTensor],
    assignment: Assignment,
    buffer: SnapshotBuffer,
    targets: Copies,
) -> Future[dict[PieceId, Sketch]]:
    """Copy the pieces and sketch the replicas. With overlap, most of both is left for later."""
    guard, overlap = capture.request.workspace.step_guard, capture.request.overlap
    later = guarded_keys(tensors, capture.optimizers, guard) if overlap else set()
    waiting = [(target, piece) for target, piece in targets if later and piece.info.key in later]
    at_once = [each for each in targets if each[1].info.key not in later] if later else targets
    samples = Samples((piece.info.key, piece.view, target) for target, piece in waiting)
    fence = StreamFence(view for live in tensors for _, view in live.pieces)
    sketched, frozen = dict(capture.sketches), _FrozenOnDevice(buffer.take_fingerprints())
    unsketched = assignment.checked - sketched.keys()
    replicas = [
        LivePiece(live.info, region, view)
        for live in (tensors if unsketched else ())
        for region, view in live.pieces
        if (live.info.key, region) in unsketched
    ]

    def copy(is_later: bool) -> dict[PieceId, Sketch]:
        with fence.reading():
            due = frozen.drop_unchanged(waiting if is_later else at_once)
            for target, piece in due:
                copy_to_host(target, piece.view)
            # After the copies, so that the bus is busy while these kernels are being queued.
            sketched.update(sketch_pieces(p for p in replicas if (p.info.key in later) == is_later))
            if is_later:
                frozen.check_still_same(due)
                samples.read()
        if is_later:
            samples.check()
        if is_later or not later:
            buffer.fingerprints = frozen.fingerprints
        return sketched

    done: Future[dict[PieceId, Sketch]] = Future()
    done.set_result(copy(is_later=False))
    if later:
        watched = [(t.info.key, v) for t in tensors if t.info.key in later for _, v in t.pieces]
        done = guard.hold(partial(copy, is_later=True), watched)
    return done


class _FrozenOnDevice:
    """Spares the bus the frozen weights that the buffer has. A device hashes many times faster."""

    def __init__(self, in_buffer: Mapping[PieceId, bytes]) -> None:
        self.fingerprints: dict[PieceId, bytes] = {}
        self._in_buffer = in_buffer

    def drop_unchanged(self, copies: Copies) -> Copies:
        self.fingerprints |= (now := self._hash(copies))
        same = {piece for piece in now if now[piece] == self._in_buffer.get(piece)}
        return [c for c in copies if (c[1].info.key, c[1].region) not in same] if same else copies

    def check_still_same(self, copies: Copies) -> None:
        """Refuse a weight that has changed since it was hashed, which later saves would trust."""
        for (key, region), fingerprint in self._hash(copies).items():
            if fingerprint != self.fingerprints[key, region]:
                raise changed_too_soon(key)

    def _hash(self, copies: Copies) -> dict[PieceId, bytes]:
        pieces = (piece for _, piece in copies if piece.info.role == FROZEN)
        views = {(info.key, region): view for info, region, view in pieces if not view.is_cpu}
        return dict(zip(views, fingerprints([*views.values()]), strict=True))
