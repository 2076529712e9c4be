"""The background loop."""

import math
import threading
from contextlib import ExitStack

import pytest

from nbgpu import quiet

PATIENCE_S = 60


def running(name):
    return name in [thread.name for thread in threading.enumerate()]


def test_a_loop_outlives_a_failure_and_ends_with_its_stack():
    runs = threading.Semaphore(0)

    def fail():
        runs.release()
        raise RuntimeError("the driver has gone")

    with ExitStack() as stack:
        loop = quiet.repeat(stack, "failing", fail, 0.001)
        assert all(runs.acquire(timeout=PATIENCE_S) for _ in range(3))
    loop._thread.join(PATIENCE_S)
    assert not running("failing")


@pytest.mark.parametrize(("takes_turns", "expected"), [(True, ["after"]), (False, ["in", "after"])])
def test_a_requested_run_keeps_out_of_a_measurement_unless_told(takes_turns, expected):
    runs = []
    with ExitStack() as stack:
        loop = quiet.repeat(stack, "asked", lambda: runs.append(when), takes_turns=takes_turns)
        with quiet.measurement():
            when = "in"
            loop.request()
            loop.wait(PATIENCE_S)
        when = "after"
        loop.request()
        loop.wait(PATIENCE_S)
    assert runs == expected


def test_a_resting_loop_takes_up_its_new_pace():
    asked, ran, pause = threading.Event(), threading.Event(), [math.inf]

    def pace(_cost):
        answer = pause[0]
        asked.set()
        return answer

    with ExitStack() as stack:
        loop = quiet.repeat(stack, "resting", ran.set, pace)
        assert asked.wait(PATIENCE_S) and not ran.is_set()
        pause[0] = 0.001
        loop.reschedule()
        assert ran.wait(PATIENCE_S)
