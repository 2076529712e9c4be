"""PyTorch."""

from collections.abc import Sequence

from nbgpu.errors import UnavailableError
from nbgpu.frameworks.base import Exhausted, is_from
from nbgpu.frameworks.torch.binding import TorchBinding
from nbgpu.frameworks.torch.pools import TorchPools
from nbgpu.frameworks.torch.timing import TorchTiming


class Adapter(TorchTiming, TorchPools, TorchBinding):
    name = "PyTorch"
    module = "torch"

    def private_names(self) -> Sequence[str]:
        in_cuda_builds = ["torch._C:_cuda_isHistoryEnabled"] if self.library.version.cuda else []
        return (
            "torch._C._autograd:SavedTensor.register_hooks",
            "torch._C:_functions.MulBackward0._raw_saved_self",
            "torch._C:DisableTorchFunction",
            "torch.autograd.profiler:KinetoStepTracker._step_dict",
            "torch.autograd.profiler:_is_profiler_enabled",
            "torch.autograd:_enable_record_function",
            "torch.autograd:_profiler_enabled",
            "torch.cuda.memory:_record_memory_history_impl",
            "torch.cuda.memory:_record_memory_history_legacy",
            "torch.cuda.memory:_snapshot",
            "torch.cuda:_lazy_call",
            "torch.nn:Module._call_impl",
            *in_cuda_builds,
        )

    def use_gpu(self) -> object:
        torch = self.library
        if torch.backends.mps.is_available():
            return torch.ones(1, device="mps")
        if not (torch.version.cuda or torch.version.hip):
            raise UnavailableError("this build has no CUDA support")
        return torch.ones(1, device="cuda")

    def ran_out(self, error: BaseException) -> Exhausted | None:
        if is_from(error, "torch", named="OutOfMemoryError"):
            return "device"
        on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator: " in str(error)
        return "host" if on_host else None
