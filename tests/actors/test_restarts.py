"""Which endings are followed by another attempt."""

from orchestrator.actors.outcomes import Ending
from orchestrator.actors.restarts import Restarts

STOPPED = Ending(None, 0, has_stopped=True)


def test_stops_are_free_for_as_long_as_the_job_gets_on():
    restarts = Restarts(1)
    assert all(restarts.after(STOPPED, step) for step in range(20)) and not restarts.used
    assert [bool(restarts.after(STOPPED, 19)) for _ in range(6)] == [True] * 5 + [False]


def test_a_stop_is_final_without_restarts_or_if_the_driver_is_stopped():
    assert not Restarts(0).after(STOPPED, 1)
    assert not Restarts(9, is_stopped=True).after(Ending(ValueError(), 0), None)
    assert Restarts(0).after(Ending(None, 0, has_stopped=True, is_resized=True), 1)
