"""The ranks' sockets to a coordinator."""

import asyncio
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, patch

import pytest
from helpers import filled, restored_value

from orchestrator import Checkpointer, CheckpointError
from orchestrator.control.context import RankContext
from orchestrator.control.coordinator import Coordinator
from orchestrator.control.messages import Join
from orchestrator.control.questions import Questions
from orchestrator.control.sockets import Port, SocketLink, serve


@pytest.fixture
def served():
    """Starts a server for `ask`, and gives its port."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield lambda ask: asyncio.run_coroutine_threadsafe(serve("127.0.0.1", ask), loop).result()
    loop.call_soon_threadsafe(loop.stop)


def test_ranks_save_over_them(served, run):
    nodes = ("here",) * 3
    questions = Questions(Coordinator(nodes))
    port = served(lambda attempt, message, respond: questions.ask(message, respond))

    def train(rank):
        with RankContext(rank, nodes, SocketLink(port, 0)).activate():
            with Checkpointer(run, filled(7)) as checkpoints:
                checkpoints.save(1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, range(3)))
    with pytest.warns(match="number of ranks"):
        assert restored_value(run) == (1, 7)


def test_an_answer_that_goes_to_many_is_pickled_once(served):
    class Answer:
        def __reduce__(self):
            pickled.append(self)
            return int, (len(pickled),)

    pickled, shared = [], Answer()
    answers = iter([shared, shared, Answer(), None])
    port = served(lambda attempt, message, respond: respond(next(answers)))
    got = [SocketLink(port, 0).request(Join(0, rank, "", 1, ()), 60) for rank in range(4)]
    assert got == [1, 1, 2, None]


def test_large_and_small_messages_keep_their_order(served):
    heard = []

    def ask(attempt, message, respond):
        heard.append((attempt, len(message.run)))
        if respond:
            respond(message.run.upper())

    link, sizes = SocketLink(served(ask), 5), [1, 20 << 20, 0, 3]
    for size in sizes:
        link.send(Join(0, 0, "x" * size, 1, ()))
    assert link.request(Join(0, 0, "y" * (9 << 20), 1, ()), 60) == "Y" * (9 << 20)
    assert heard == [(5, size) for size in (*sizes, 9 << 20)]


def test_nothing_is_unpickled_without_the_secret(served):
    port = served(MagicMock())
    with patch.object(pickle, "loads") as loads:
        with pytest.raises(ConnectionError):
            SocketLink(port._replace(secret=bytes(200)), 0)
    assert not loads.called


def test_a_coordinator_that_is_silent_or_gone_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        linking = pool.submit(SocketLink, Port(*server.getsockname(), b"secret"), 0)
        with server.accept()[0] as connection:
            connection.sendall(b"orchestrator")
            with pytest.raises(CheckpointError, match="has not answered for 0.1 s"):
                linking.result().request(Join(0, 0, "", 1, ()), 0.1)
        with pytest.raises(CheckpointError, match="the coordinator is gone"):
            linking.result().request(Join(0, 0, "", 1, ()), 60)
