"""Random numbers on the device, the same on every device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbgpu.errors import UsageError
from nbgpu.kernels import checks, selection
from nbgpu.kernels.arrays import to_host
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import MAX_INT, Plan, ceil_div
from nbgpu.kernels.program import shipped
from nbgpu.kernels.program.signature import C_TYPES
from nbgpu.kernels.sampling import mrg31k3p
from nbgpu.kernels.sampling.multinomial import COUNT_DTYPES, check_columns, plan_one_hot

MAX_SUBSTREAMS = 2**22
_SUM_TOLERANCE = 1e-4  # of a row of probabilities
_HALF = np.dtype(np.float16)
_MIN_ROUNDS = 32  # draws of one thread, below which jumping ahead costs more than they do


def _probabilities(plan: Plan, p: Any) -> Any:
    """Check `p`. Values on the device are not checked, as reading them would wait."""
    if plan.device.owns(p):
        checks.array(plan.device, "p", p, checks.FLOATS)
        return p
    host = to_host(p)
    if host.dtype.kind not in "biuf" or not ((host >= 0) & (host <= 1)).all():
        raise UsageError("p must hold probabilities, from 0 to 1.")
    return host if host.dtype in checks.FLOATS else host.astype(np.float64)


def _trials(n: Any, dtype: np.dtype[Any]) -> int:
    trials = checks.integer("n", n, 0, MAX_INT)
    if dtype == np.float32 and trials > 2**24:
        raise UsageError(f"float32 cannot count to {trials} exactly. Use dtype='int64'.")
    return trials


def _interval(low: Any, high: Any) -> tuple[Any, Any, Any]:
    """Return the arguments of the kernel `uniform`: the start, the width and the largest value."""
    return low, high - low, np.nextafter(high, low)


class Generator:
    """MRG31k3p random numbers, in `substreams` independent sequences.

    Flat element i of a draw comes from substream i mod `substreams`, and the next draw carries
    on from there. So the numbers depend on the seed and on `substreams`, never on the device.
    `seed` is a whole number from 0 up, which is hashed, or the six words of a state.

    Each method returns a new array on the current device. It raises UsageError for a bad
    argument and OutOfMemoryError if the result does not fit, and then draws nothing.
    """

    def __init__(self, seed: int | Sequence[int] = 12345, substreams: int = 15360) -> None:
        self._start = mrg31k3p.from_seed(seed)
        self._substreams = checks.integer("substreams", substreams, 1, MAX_SUBSTREAMS)
        self._state: Array = None  # made at the first draw, then moved to the device in use

    @property
    def substreams(self) -> int:
        return self._substreams

    def __repr__(self) -> str:
        return f"Generator(seed={self._start}, substreams={self._substreams})"

    def __getstate__(self) -> dict[str, Any]:
        with selection.lock:
            return vars(self) | {"_state": None if self._state is None else to_host(self._state)}

    def jumped(self, jumps: int = 1) -> "Generator":
        """Return a generator at the start of the next stream, or of the one `jumps` further."""
        steps = checks.integer("jumps", jumps, 0, 2**50) * mrg31k3p.STREAM
        return Generator(mrg31k3p.advance(self._start, steps), self._substreams)

    def _draw(
        self,
        plan: Plan,
        name: str,
        count: int,
        *arguments: Any,
        split: bool = True,
        then: Callable[[], None] | None = None,
        **types: Any,
    ) -> None:
        """Add a kernel that draws `count` elements to the plan, call `then`, and run the plan.

        `split` says that every element uses equally many numbers, so that threads can jump ahead.
        """
        tuning, substreams = plan.tuning, self._substreams
        threads, run = tuning.sampling_threads, tuning.substreams_per_thread
        defines = {macro: C_TYPES[dtype] for macro, dtype in types.items()}
        program = shipped(name, exact=True, RUN=run, **defines)
        rounds = each = max(ceil_div(count, substreams), 1)
        if split and tuning.resident_threads:
            parts = min(ceil_div(tuning.resident_threads, substreams), 2**14)
            # A power of two, because each set bit of a jump costs a matrix product.
            each = 1 << (max(rounds // parts, _MIN_ROUNDS).bit_length() - 1)
        grid = ceil_div(min(substreams, count), threads * run), ceil_div(rounds, each)
        with selection.lock:  # from reading the state until the draw is queued
            if self._state is None:
                self._state = mrg31k3p.substream_states(self._start, substreams)
            if not plan.device.owns(self._state):
                self._state = plan.device.upload(to_host(self._state))
            state = self._state
            after = state if grid[1] == 1 else plan.empty(state.shape, state.dtype)
            plan.launch(program, grid, threads, state, after, substreams, each, count, *arguments)
            if then:
                then()
            plan.run()
            self._state = after

    def uniform(
        self,
        size: int | Sequence[int],
        *,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike = np.float32,
    ) -> Array:
        """Return an array of shape `size` drawn from [low, high), in float32 or float64."""
        real = checks.dtype(dtype, checks.FLOATS)
        bounds = checks.number("low", low, real), checks.number("high", high, real)
        if low > high:
            raise UsageError(f"low must not be above high, and {low} is above {high}.")
        checks.number("high - low", float(bounds[1]) - float(bounds[0]), real)
        plan = Plan(selection.current())
        out = plan.empty(checks.shape("size", size), real)
        self._draw(plan, "uniform", out.size, out, *_interval(*bounds), REAL=real)
        return out

    def normal(
        self,
        size: int | Sequence[int],
        *,
        mean: float = 0.0,
        std: float = 1.0,
        dtype: DTypeLike = np.float32,
    ) -> Array:
        """Return an array of shape `size` drawn from a normal distribution, float32 or float64."""
        real = checks.dtype(dtype, checks.FLOATS)
        moments = checks.number("mean", mean, real), checks.number("std", std, real)
        if std < 0:
            raise UsageError(f"std must not be negative, and it is {std}.")
        plan = Plan(selection.current())
        out = plan.empty(checks.shape("size", size), real)
        self._draw(plan, "normal", out.size, out, *moments, REAL=real)
        return out

    def binomial(
        self,
        n: int,
        p: Any,
        size: int | Sequence[int] | None = None,
        *,
        dtype: DTypeLike = np.int64,
    ) -> Array:
        """Count the successes in `n` trials of probability `p`: a number or an array.

        `size` is by default the shape of `p`, and otherwise ends in it.
        """
        counts = checks.dtype(dtype, COUNT_DTYPES)
        trials, plan = _trials(n, counts), Plan(selection.current())
        p = _probabilities(plan, p)
        shape = p.shape if size is None else checks.shape("size", size)
        if p.ndim and shape[-p.ndim :] != p.shape:
            raise UsageError(f"size must end in the shape of p, {p.shape}, and it is {shape}.")
        out = plan.empty(shape, counts)
        if plan.device.owns(p):
            chances, only = plan.contiguous(p), 0.0
        elif p.ndim:
            chances, only = plan.device.upload(p), 0.0
        else:  # pass it as an argument, because an upload would wait for the device
            chances, only = plan.empty((0,)), float(p)
        arguments = out, trials, chances, chances.size, only
        types = {"CHANCE": chances.dtype, "COUNT": counts}
        self._draw(plan, "binomial", out.size, *arguments, split=trials == 1, **types)
        return out

    def multinomial(
        self,
        n: int,
        p: Any,
        size: int | Sequence[int] | None = None,
        *,
        dtype: DTypeLike = np.int64,
    ) -> Array:
        """Make `n` draws from each row of probabilities, and count how often each column came.

        The last axis of `p` holds the columns. With one row, `size` says how many to return.
        """
        counts = checks.dtype(dtype, COUNT_DTYPES)
        trials, plan = _trials(n, counts), Plan(selection.current())
        p = _probabilities(plan, p)
        on_device = plan.device.owns(p)
        if not p.ndim:
            raise UsageError("p must be a row of probabilities, or rows of them.")
        rows, columns = p.shape[:-1], p.shape[-1]
        check_columns(columns)
        if not on_device and (abs(p.sum(-1, np.float64) - 1) > _SUM_TOLERANCE).any():
            raise UsageError("Each row of p must add up to 1.")
        if size is not None:
            rows = checks.shape("size", size)
            if p.ndim > 1 and rows != p.shape[:-1]:
                raise UsageError(f"size must be {p.shape[:-1]}, as p has those rows, not {rows}.")
        out = plan.empty((*rows, columns), counts)
        p = plan.contiguous(p) if on_device else plan.device.upload(p)
        stride = columns if p.ndim > 1 else 0
        if trials == 1:
            u, unit = plan.empty(rows, p.dtype), _interval(p.dtype.type(0), p.dtype.type(1))
            pick = partial(plan_one_hot, plan, p, stride, u, out)
            self._draw(plan, "uniform", u.size, u, *unit, then=pick, REAL=p.dtype)
        else:
            arguments = math.prod(rows), out, trials, p, columns, stride
            self._draw(plan, "multinomial", *arguments, split=False, CHANCE=p.dtype, COUNT=counts)
        return out

    def round(self, x: Array, dtype: DTypeLike = np.float16) -> Array:
        """Round `x` to float16 stochastically: up or down at random, so that the mean is `x`.

        `x` is a float array on the current device, and each element uses one random number.
        Values that float16 holds are unchanged, as are infinities and NaN. Above 65504 the next
        value up counts as 65536, and is stored as infinity. `dtype` must be float16.
        """
        plan, half = Plan(selection.current()), checks.dtype(dtype, [_HALF])
        checks.array(plan.device, "x", x, (*checks.FLOATS, _HALF))
        x = plan.contiguous(x, np.float32 if x.dtype == half else None)
        out = plan.empty(x.shape, half)
        self._draw(plan, "round_to_half", x.size, out, x, REAL=x.dtype)
        return out
