"""A step's time on the device, from the host's clock in a simulated loop."""

import math

import pytest

from speedtune.script.timings import BatchTimings


def watched(load, host, device, run_ahead, steps=16):
    timings, ends, now = BatchTimings(), [0.0], 0.0
    for _ in range(steps):
        timings.fetched(load)
        start = now = now + load
        ends.append(max(ends[-1], now + host) + device)
        now = max(now + host, ends[-1 - run_ahead] if len(ends) > run_ahead else 0.0)
        timings.stepped(now - start, 0.0)
    timings.synchronized(ends[-1] - now, steps // 2)
    return timings.window(steps // 2)


@pytest.mark.parametrize("run_ahead", [1, 2, 4, math.inf])
@pytest.mark.parametrize("load", [0.0, 0.07, 0.095, 0.15, 1.0])
def test_only_the_device_s_idle_time_is_waiting(load, run_ahead):
    seen = watched(load, 0.001, 0.1, run_ahead)
    assert seen.seconds == pytest.approx(max(load, 0.1), rel=0.02)
    assert seen.wait_seconds == pytest.approx(max(0.0, load - 0.1), abs=0.002)


def test_a_step_that_waits_for_the_device_hides_nothing():
    seen = watched(0.07, 0.001, 0.1, run_ahead=0)
    assert (seen.wait_seconds, seen.step.seconds) == pytest.approx((0.07, 0.101))


def test_a_step_that_compiled_is_left_out():
    timings = BatchTimings()
    for seconds in (30, 0.02, 30, 0.02):
        timings.fetched(0.1)
        timings.stepped(seconds, seconds, compiled=seconds == 30)
    assert timings.window(4).step.seconds == pytest.approx(0.02)
