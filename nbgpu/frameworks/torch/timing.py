"""Waiting for PyTorch, also on the accelerators that the CUDA driver cannot see."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from nbgpu.frameworks.capture import Capture
from nbgpu.frameworks.timing import StepWatch, Timed, Waiter


class TorchTiming(Timed):
    def profiler_rank(self) -> int:
        return 2 if self.library.cuda.is_initialized() else 1

    def record(self, *, device: bool, memory: bool) -> AbstractContextManager[Capture | None]:
        from nbgpu.frameworks.torch import profiler

        return profiler.record(self.library, device=device, memory=memory)

    def watch_steps(self, thread: int, ended: Callable[[str, object], None]) -> StepWatch:
        from nbgpu.frameworks.torch.steps import TorchSteps

        return TorchSteps(self.library, thread, ended)

    def compilations(self) -> int:
        dynamo = sys.modules.get("torch._dynamo.utils")
        return int(dynamo.counters.get("stats", {}).get("unique_graphs", 0)) if dynamo else 0

    def settings(self) -> dict[str, object]:
        torch, cudnn = self.library, self.library.backends.cudnn

        def tf32(new: Any, old: Any) -> object:
            # From 2.9 the old flag raises an error once the new one has been set.
            return new.fp32_precision == "tf32" if hasattr(cudnn, "conv") else old.allow_tf32

        return {
            "TF32 in products": tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul),
            "TF32 in convolutions": tf32(getattr(cudnn, "conv", None), cudnn),
            "cudnn.enabled": cudnn.enabled,
            "cudnn.benchmark": cudnn.benchmark,
            "cudnn.deterministic": cudnn.deterministic,
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "anomaly detection": torch.is_anomaly_enabled(),
            "default dtype": torch.get_default_dtype(),
            "torch's threads": torch.get_num_threads(),
        }

    def waiter(self) -> Waiter | None:
        torch = self.library
        # ROCm uses the torch.cuda names.
        backends = [torch.cuda if torch.version.hip else None, getattr(torch, "xpu", None)]
        waits = [
            partial(backend.synchronize, index)
            for backend in backends
            if hasattr(backend, "memory_reserved") and backend and backend.is_initialized()
            for index in range(backend.device_count())
            if backend.memory_reserved(index)  # waiting on an unused device would start it
        ]
        if torch.backends.mps.is_built() and torch.backends.mps.is_available():
            waits.append(torch.mps.synchronize)

        def wait_for_all() -> None:
            for wait in waits:
                wait()

        return Waiter(wait_for_all, blocks_interrupt=True) if waits else None

    def current_stream(self) -> int | None:
        cuda, native = self.library.cuda, self.library._C
        if not cuda.is_initialized():
            return None
        # The public query would double the cost of a wait. This is the one that Triton uses.
        if hasattr(native, "_cuda_getCurrentRawStream"):
            return int(native._cuda_getCurrentRawStream(native._cuda_getDevice()))
        return int(cuda.current_stream().cuda_stream)
