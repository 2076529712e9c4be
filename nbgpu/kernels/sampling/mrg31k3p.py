"""Seeding and jumping ahead for MRG31k3p (L'Ecuyer and Touzin, 2000), on the host.

A state is six words: the last three values of each of two recurrences, newest first.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbgpu.errors import UsageError
from nbgpu.kernels import checks

MODULI = (2**31 - 1, 2**31 - 21069)
STREAM = 2**134  # steps between streams
SUBSTREAM = 2**72

Words: TypeAlias = NDArray[np.uint64]  # three products of 31-bit words add up to under 2**64

_MODULI = np.array(MODULI, np.uint64).reshape(2, 1, 1)
_STEP = np.array(
    [[[0, 2**22, 129], [1, 0, 0], [0, 1, 0]], [[2**15, 0, 32769], [1, 0, 0], [0, 1, 0]]], np.uint64
)


def _product(matrices: Words, columns: Words) -> Words:
    return (matrices @ columns % _MODULI).astype(np.uint64, copy=False)


@lru_cache(maxsize=64)
def jump_matrices(steps: int) -> Words:
    """Return the two recurrences' step matrices to the power `steps`."""
    result, square = np.array([np.eye(3)] * 2, np.uint64), _STEP
    for bit in reversed(f"{steps:b}"):
        if bit == "1":
            result = _product(square, result)
        square = _product(square, square)
    return result


def _as_columns(state: Sequence[int]) -> Words:
    return np.array(state, np.uint64).reshape(2, 3, 1)


def from_seed(seed: Any) -> tuple[int, ...]:
    if not np.iterable(seed):
        # The recurrences are linear, so related states would give related numbers for ever.
        hashed = np.random.SeedSequence(checks.integer("seed", seed, 0)).generate_state(6)
        return tuple(1 + int(word) % (MODULI[i // 3] - 1) for i, word in enumerate(hashed))
    words = checks.items(seed, 6)
    if len(words) != 6:
        raise UsageError(f"seed must be one whole number or six, not {seed!r}.")
    state = tuple(
        checks.integer(f"seed[{i}]", word, 0, MODULI[i // 3] - 1) for i, word in enumerate(words)
    )
    if not (any(state[:3]) and any(state[3:])):
        raise UsageError("Neither the first three words of a seed nor the last may all be 0.")
    return state


def advance(state: Sequence[int], steps: int) -> tuple[int, ...]:
    return tuple(map(int, _product(jump_matrices(steps), _as_columns(state)).flat))


def substream_states(state: Sequence[int], count: int) -> NDArray[np.uint32]:
    """Return the starts of `count` substreams, as an array of (6, count)."""
    states, jump = _as_columns(state), jump_matrices(SUBSTREAM)
    while (known := states.shape[2]) < count:
        states = np.concatenate([states, _product(jump, states[..., : count - known])], axis=2)
        jump = _product(jump, jump)
    return states.reshape(6, count).astype(np.uint32)
