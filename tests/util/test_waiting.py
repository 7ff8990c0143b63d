"""Waits that are not steps of a plan."""

import pytest

from orchestrator.util.waiting import wait_with_notices


@pytest.mark.parametrize(
    ("takes", "timeout", "told_at"),
    [(5, 600, []), (70, 600, [30, 60]), (999, 200, [30, 60, 120]), (999, 20, [])],
)
def test_a_long_wait_says_what_it_is_for_and_ends_on_time(caplog, takes, timeout, told_at):
    waits = []

    def is_done(seconds):
        waits.append(seconds)
        return sum(waits) >= takes

    assert wait_with_notices(is_done, "the disk", timeout) == (takes < timeout)
    assert caplog.messages == [f"waiting for the disk ({at} s so far)" for at in told_at]
    assert takes < timeout or sum(waits) == timeout
