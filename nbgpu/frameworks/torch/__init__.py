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
        return (
            "torch._C._autograd:_enable_profiler",
            "torch._C._profiler:_ExtraFields_Allocation",
            "torch._C:DisableTorchFunction",
            "torch._C:_current_graph_task_id",
            "torch.autograd.profiler:KinetoStepTracker._step_dict",
            "torch.autograd.profiler:_prepare_profiler",
            "torch.autograd:_enable_record_function",
            "torch.autograd:_get_sequence_nr",
            "torch.autograd:_profiler_enabled",
            "torch.cuda.memory:_record_memory_history",
            "torch.cuda.memory:_snapshot",
            "torch.cuda:_lazy_call",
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
