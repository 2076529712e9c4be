"""True times of asynchronous work: wait for every device, run, and wait again."""

from nbgpu.record.wait import synchronize
from nbgpu.timing.once import timer
from nbgpu.timing.recent import history
from nbgpu.timing.repeat import benchmark
from nbgpu.timing.values import Timing

__all__ = ["Timing", "benchmark", "history", "synchronize", "timer"]
