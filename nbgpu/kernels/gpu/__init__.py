"""A GPU, through CuPy: its current device, stream and memory pool."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbgpu import log
from nbgpu.errors import DeviceError, UnavailableError, UsageError
from nbgpu.kernels import tuning
from nbgpu.kernels.device import USUAL_SHARED, Array, Backend, Launcher, Shape
from nbgpu.kernels.errors import CompileError, gist, out_of_memory
from nbgpu.kernels.gpu import cupy_wheel
from nbgpu.kernels.program import Program, standard
from nbgpu.kernels.program.signature import C_TYPES

_INSUFFICIENT_DRIVER = 35  # a cudaError_t
_DLPACK_CUDA = (2, 13)  # device and managed memory


def _unusable(cause: str) -> UnavailableError:
    log.debug("%s", cause)
    return UnavailableError(
        f"{cause}.\n{cupy_wheel.remedy()} and restart Python, or begin with `%gpu cpu`."
    )


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = "" if error.name == "cupy" else f", which fails to load ({gist(error)})"
        raise _unusable(f"Kernels on a GPU need CuPy{cause}") from None
    try:
        cupy.cuda.runtime.getDevice()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _INSUFFICIENT_DRIVER:
            raise
        raise _unusable("This CuPy was built for a newer CUDA than the driver runs") from None
    return cupy


def compiler_options(program: Program) -> tuple[str, ...]:
    return ("--std=c++20", *(["--fmad=false"] if program.exact else []))


def compiler_text(program: Program) -> str:
    source = program.with_includes(lambda name, line: "" if name in standard.HEADERS else line)
    return standard.definitions(program.code, for_nvrtc=True) + program.header + source


def _for_cupy(argument: Any) -> Any:
    """CuPy passes a NumPy array of one element by value, whatever its type."""
    if isinstance(argument, bytes):
        return np.frombuffer(argument, [("bytes", np.uint8, len(argument))])
    return argument.view(np.uint16) if isinstance(argument, np.float16) else argument


class _GpuLauncher(Launcher):
    def __init__(self, cupy: Any, module: Any, program: Program) -> None:
        self._cupy, self._module, self._name = cupy, module, program.name
        self._current_gpu = cupy.cuda.runtime.getDevice
        self._functions: dict[int, Any] = {}  # a loaded function belongs to one GPU
        self._constants: dict[str, bytes] = {}
        parameters = program.signature.parameters if program.signature else ()
        self._converts = any(
            not each.pointer and (each.dtype not in C_TYPES or each.dtype == np.float16)
            for each in parameters
        )

    def _load(self) -> Any:
        """Return the function on the current GPU, after filling its constants there."""
        function = self._module.get_function(self._name)
        for name, data in self._constants.items():
            variable = self._cupy.ndarray(len(data), np.uint8, self._module.get_global(name))
            variable.set(np.frombuffer(data, np.uint8))
            self._cupy.cuda.get_current_stream().synchronize()
        self._functions[self._current_gpu()] = function
        return function

    def __call__(
        self, grid: Shape, block: Shape, arguments: Sequence[Any], shared_mem: int = 0
    ) -> None:
        function = self._functions.get(self._current_gpu()) or self._load()
        if shared_mem and shared_mem + function.shared_size_bytes > USUAL_SHARED:
            try:
                function.max_dynamic_shared_size_bytes = shared_mem
            except self._cupy.cuda.driver.CUDADriverError:
                raise UsageError(
                    f"This GPU cannot give a block shared_mem={shared_mem}. Use smaller tiles."
                ) from None
        values = tuple(map(_for_cupy, arguments) if self._converts else arguments)
        function(grid, block, values, shared_mem=shared_mem)

    def fill(self, name: str, data: bytes) -> None:
        self._constants[name] = data
        self._functions.clear()
        self._load()


class GpuDevice(Backend):
    tuning = tuning.GPU
    has_blas = True

    def __init__(self) -> None:
        self._cupy = _import_cupy()

    def name(self) -> str:
        runtime = self._cupy.cuda.runtime
        return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())

    def owns(self, array: object) -> bool:
        return isinstance(array, self._cupy.ndarray) and (
            array.device.id == self._cupy.cuda.runtime.getDevice()
        )

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        try:
            return self._cupy.empty(shape, dtype)
        except MemoryError:
            raise out_of_memory(math.prod(shape) * dtype.itemsize, self.name()) from None

    def upload(self, host: NDArray[Any]) -> Array:
        array = self.empty(host.shape, host.dtype)
        if array.size:
            array.set(np.asarray(host, order="C"))
            # From pinned memory the copy is asynchronous, and the caller may change `host` next.
            self.wait()
        return array

    def clear(self, array: Array) -> None:
        array.data.memset_async(0, array.nbytes)

    def copy(self, target: Array, source: Array) -> None:
        self._cupy.copyto(target, source)

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def compile(self, program: Program) -> Launcher:
        mangled = not (program.signature and program.signature.unmangled)
        module = self._cupy.RawModule(
            code=compiler_text(program),
            options=compiler_options(program),
            name_expressions=[program.name] if mangled and program.signature else None,
        )
        try:
            module.compile()
        except self._cupy.cuda.compiler.CompileException as error:
            if "invalid value for --gpu-architecture" in str(error):
                raise _unusable(f"CuPy's compiler does not support the {self.name()}") from None
            raise CompileError(f"{program.name} does not compile:\n{error}".strip()) from None
        except (ImportError, OSError, RuntimeError) as error:
            if type(error).__name__.startswith("CUDA"):  # the device's fault, not the compiler's
                raise
            raise _unusable(f"CuPy cannot run its compiler ({gist(error)})") from None
        return _GpuLauncher(self._cupy, module, program)

    def borrow(self, foreign: Any) -> Array | None:
        if hasattr(foreign, "__dlpack_device__"):  # its library then orders the two streams
            on_a_gpu = foreign.__dlpack_device__()[0] in _DLPACK_CUDA
            array = self._cupy.from_dlpack(foreign) if on_a_gpu else None
        else:
            on_a_gpu = hasattr(foreign, "__cuda_array_interface__")
            array = self._cupy.asarray(foreign) if on_a_gpu else None
        return array if self.owns(array) else None

    def give_back(self, foreign: Sequence[Any]) -> None:
        torch, ours = sys.modules.get("torch"), self._cupy.cuda.get_current_stream().ptr
        on_our_stream = torch and all(
            isinstance(each, torch.Tensor)
            and torch.cuda.current_stream(each.device).cuda_stream == ours
            for each in foreign
        )
        if not on_our_stream:
            self.wait()

    def array_at(self, address: int) -> None:
        runtime = self._cupy.cuda.runtime
        with log.suppressed("asking about a pointer", runtime.CUDARuntimeError, OverflowError):
            if runtime.pointerGetAttributes(address).type:  # the GPU's, but of unknown length
                raise UsageError(
                    "On a GPU, `check` cannot follow a pointer that is stored in a struct or an "
                    "array. Pass that array as an argument too, or check under `%gpu cpu`."
                )

    def matmul(self, left: Array, right: Array, out: Array) -> None:
        try:
            self._cupy.matmul(left, right, out=out)
        except MemoryError:
            raise out_of_memory(left.nbytes + right.nbytes, self.name()) from None
        except ImportError:
            # Its text names whichever library the loader missed first, which need not be cuBLAS.
            log.debug("loading cuBLAS failed")
            raise UnavailableError(
                "method='gemm' needs cuBLAS, which CuPy cannot load.\n"
                f"{cupy_wheel.remedy()} and restart Python, or use method='tiled'."
            ) from None
        except (OSError, RuntimeError) as error:
            raise DeviceError(f"cuBLAS failed ({gist(error)}). Try method='tiled'.") from None

    def check_torch(self, torch: Any, shape: Shape) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"method='torch' needs a PyTorch that can use this GPU, and {torch.__version__} "
                "cannot. Install a CUDA build of it, or use method='tiled'."
            )
        if not (torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled):
            raise UnavailableError(
                "method='torch' needs cuDNN, which this PyTorch lacks or has turned off "
                "(torch.backends.cudnn.enabled). Use method='tiled'."
            )

    @contextmanager
    def lend_to_torch(self, torch: Any, *arrays: Array) -> Iterator[list[Any]]:
        # On CuPy's stream both libraries' work, and both their pools' reuse, stay in order.
        gpu, handle = self._cupy.cuda.runtime.getDevice(), self._cupy.cuda.get_current_stream().ptr
        stream = (
            torch.cuda.ExternalStream(handle, gpu) if handle else torch.cuda.default_stream(gpu)
        )
        with torch.cuda.stream(stream):
            yield [torch.from_dlpack(array) for array in arrays]

    def take_from_torch(self, tensor: Any) -> Array:
        return self._cupy.asarray(tensor)  # a view, which keeps the tensor alive
