"""Whether two times can be told apart. benchmarks/comparing.py tries the rule for steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.analysis.steps import STEADY_FACTOR, Steps
from nbgpu.timing.notes import FEWEST_FOR_SPREAD
from nbgpu.timing.values import Timing, quartiles

SMALLEST_DIFFERENCE = 0.02  # separate runs differ by this much, however tight their samples
HOST_SHARE = 0.05  # and the host's part of a step by this much more
CROWDING = 0.5  # of the extra wait for a core: neighbours also slow the core, through its caches
TRACING = 2  # times its estimate, which is what steps in detail may still hold of measuring


class Time(NamedTuple):
    """The time of a step or of a run. Another run of the same code may give `usual` times."""

    median: float
    samples: Sequence[float]
    usual: tuple[float, float]
    floor: float = 0.0  # what the measurement reads for no work at all
    delay: float = 0.0  # of a step, waiting for a CPU core
    worker_delay: float = 0.0  # the same for a library's thread, which may or may not hold it up
    overhead: float = 0.0  # of measuring a step, which has been taken off

    @property
    def iqr(self) -> float | None:
        lower, upper = quartiles(self.samples or [self.median])
        return upper - lower if len(self.samples) > 1 else None


def of_run(timing: Timing) -> Time:
    usual = quartiles(timing.samples or [timing.total])
    return Time(timing.total, timing.samples, usual, timing.floor)


def of_steps(steps: Steps) -> Time:
    """Steps in a row are alike, or come in bursts, so the means of a few stretches are the samples.

    The load drifts between runs too, which no spread shows. So the wait for a core is left out.
    """
    own = np.subtract(steps.steady, steps.delays)
    # An epoch's last step may be short, as its batch is small or was fetched ahead.
    own = own[own >= np.percentile(own, 25) / STEADY_FACTOR]
    stretches = np.array_split(own, min(FEWEST_FOR_SPREAD, len(own)))
    # A host that runs ahead ends its steps sooner than the device does.
    means = [max(float(each.mean()), steps.busy) for each in stretches]
    margin = SMALLEST_DIFFERENCE * max(means) + HOST_SHARE * (max(means) - steps.busy)
    usual, delay = (min(means), max(means) + margin), float(np.mean(steps.delays))
    overhead = steps.overhead * (1 - delay / (float(np.mean(steps.steady)) or 1))
    return Time(steps.median, steps.steady, usual, 0.0, delay, steps.worker_delay, overhead)


def within_noise(one: Time, other: Time) -> bool | None:
    """Return whether two times cannot be told apart, or None with too few samples to say."""
    fast, slow = sorted((one, other), key=lambda time: time.median)
    if slow.median - fast.median <= max(SMALLEST_DIFFERENCE * fast.median, one.floor, other.floor):
        return True
    if min(len(one.samples), len(other.samples)) < FEWEST_FOR_SPREAD:
        return None
    # More work waits longer at the same load, so only the wait beyond that is a handicap.
    more = slow.usual[1] / (fast.usual[1] or 1)
    crowding = CROWDING * (slow.delay - fast.delay * more)
    crowding += max(0, slow.worker_delay - fast.worker_delay)
    tracing = TRACING * (slow.overhead - fast.overhead)
    # Either may double a step, and no more: a large change is told at any load.
    handicap = sum(min(max(each, 0), fast.usual[1]) for each in (crowding, tracing))
    return slow.usual[0] - handicap <= fast.usual[1]
