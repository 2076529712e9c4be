"""What would lower a peak, from its parts. Each piece of advice has the bytes at stake."""

import math
from collections.abc import Iterable, Iterator

from nbgpu.analysis.parts import (
    ACTIVATIONS,
    EARLIER,
    GRADIENTS,
    OTHER,
    STATE,
    TEMPORARY,
    WEIGHTS,
    LiveMemory,
)
from nbgpu.frameworks.landmarks import FORWARD, OPTIMIZER
from nbgpu.memory.change import MemoryChange
from nbgpu.units import MIB, format_size

_WORTHWHILE = 0.15  # of the peak
_SMALLEST = MIB
_MOST = 3
_LOSS_OPERATORS = ("cross_entropy", "log_softmax", "nll_loss")
_FEWEST_CLASSES = 1000  # in logits that are worth computing in chunks


def _total(parts: Iterable[LiveMemory]) -> int:
    return sum(each.size for each in parts)


def _logits(live: Iterable[LiveMemory]) -> int:
    """Return the bytes that the loss made, and those of the same number of elements."""
    parts = [each for each in live if each.shape and each.role in (ACTIVATIONS, TEMPORARY, OTHER)]
    counts = {
        math.prod(each.shape)
        for each in parts
        if each.shape
        and each.shape[-1] >= _FEWEST_CLASSES
        and any(name in (each.operator or "") for name in _LOSS_OPERATORS)
    }
    return _total(each for each in parts if math.prod(each.shape or ()) in counts)


def _is_attention(part: LiveMemory) -> bool:
    shape, operator = part.shape or (), part.operator or ""
    return len(shape) > 2 and shape[-1] == shape[-2] and "softmax" in operator


def _candidates(change: MemoryChange) -> Iterator[tuple[int, str, str]]:
    """Yield bytes, what they are, and what to do."""
    live, roles = change.at_peak, change.roles
    logits = _logits(live)
    yield (
        logits,
        "logits and their loss",
        "Compute the loss in chunks, or use a fused cross-entropy.",
    )
    squares = {each.shape for each in live if _is_attention(each)}
    yield (
        _total(each for each in live if each.shape in squares),
        "attention's scores",
        "`scaled_dot_product_attention` does not store them.",
    )
    advice = "Checkpoint the largest layers, or accumulate gradients over smaller batches."
    saved = [each for each in live if each.role == ACTIVATIONS]
    single = _total(each for each in saved if each.dtype == "float32")
    halved = any(each.dtype in ("float16", "bfloat16") for each in saved)
    if single > 0.8 * roles[ACTIVATIONS] and not halved:
        advice += " `torch.autocast` halves most of them."
    if not change.trains and not change.failed:
        advice = "No backward pass used them: run it under `torch.no_grad()`."
    yield roles[ACTIVATIONS] - _logits(saved), "activations, saved for backward", advice
    advice = "An 8-bit optimizer needs a quarter, and frozen weights need none."
    if not change.trains and not change.failed:
        advice = "This cell does not train, so the optimizer can go."
    yield roles[STATE], "the optimizer's state", advice
    yield (
        _total(each for each in live if each.role == TEMPORARY and each.phase == OPTIMIZER),
        "the optimizer's temporaries",
        "Give it `fused=True` or `foreach=False`.",
    )
    if change.phase == FORWARD:
        yield (
            roles[GRADIENTS],
            "gradients, during the forward pass",
            "Unless they accumulate, call `zero_grad()` before it.",
        )
    if not change.trains and not roles[ACTIVATIONS]:
        single = _total(each for each in live if each.role == WEIGHTS and each.dtype == "float32")
        yield single, "weights in float32", "In bfloat16 they take half."
    earlier = _total(each for each in live if each.role == OTHER and each.source == EARLIER)
    yield earlier, "other memory from before", "`%gpumem vars` says what holds it."


def advice(change: MemoryChange) -> list[tuple[str, str]]:
    """Return the largest parts that something can be done about, each with what."""
    least = max(_SMALLEST, _WORTHWHILE * (change.peak or 0))
    pooled = change.roles and any(device.libraries for device in change.devices)
    found = sorted(_candidates(change), reverse=True) if pooled else []
    return [
        (f"{format_size(size)} is {what}.", how)
        for size, what, how in found[:_MOST]
        if size >= least
    ]
