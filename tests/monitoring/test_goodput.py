"""Goodput, by its definition."""

from orchestrator.monitoring.goodput import Goodput


def test_stalls_restarts_and_steps_done_again_count_against_it():
    goodput = Goodput(now=0)
    goodput.pause(1, stall=1, is_saved=True, now=10)
    goodput.pause(2, stall=1, is_saved=False, now=20)
    assert goodput.share(20) == 18 / 20
    goodput.stop(25)
    goodput.resume(2, now=30)  # from memory: only the step under way is lost
    assert goodput.share(40) == 28 / 40
    goodput.stop(40)
    goodput.resume(1, now=50)  # from storage
    assert goodput.share(50) == 9 / 50
