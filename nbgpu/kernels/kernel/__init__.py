"""A kernel of the user's own, and one that only takes time."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbgpu.errors import UsageError
from nbgpu.kernels import checker, checks, selection
from nbgpu.kernels.arrays import to_host
from nbgpu.kernels.checker.report import CheckReport
from nbgpu.kernels.device import Backend, Launcher
from nbgpu.kernels.kernel import arguments, types
from nbgpu.kernels.plan import Plan, launcher
from nbgpu.kernels.program import Program, shipped
from nbgpu.kernels.program.signature import Parameter, find_constants

_MAX_SPIN_S = 3600
_instances = itertools.count()


class Kernel:
    """The `__global__` function `name` of CUDA source, compiled at its first call.

    Args:
        source: CUDA C++.
        name: the function's name, with template arguments if it has any.
        order: what to do with an array in Fortran order, or a transposed one. "C" gives the
            kernel a copy in C order, and "K" passes the array as it lies, as cupy.RawKernel
            does. By default it is an error.

    Raises:
        UsageError: one of these is of the wrong kind.
    """

    def __init__(self, source: str, name: str, order: str | None = None) -> None:
        if not (isinstance(source, str) and isinstance(name, str)):
            raise UsageError("Kernel takes two strings: CUDA source, and a kernel's name.")
        self._source = source.removeprefix("\ufeff")  # as Windows editors begin a file
        self._order = None if order is None else checks.choice("order", order, ("C", "K"))
        self._program = Program(self._source, name)
        self._constants: dict[str, bytes] = {}
        self._filled: set[Backend] = set()  # the devices that have those values
        self._types: dict[tuple[Backend, str], Sequence[Parameter]] = {}

    @property
    def source(self) -> str:
        return self._source

    @property
    def name(self) -> str:
        return self._program.name

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.source, self.name, self._order), self._constants or None

    def __setstate__(self, constants: dict[str, bytes]) -> None:
        if not self._constants:  # equal sources share one loaded copy, and so their constants
            self._program = Program(f"{self.source}\n// {next(_instances)}", self.name)
        self._constants, self._filled = dict(constants), set()

    def set_constant(self, name: str, values: Any) -> None:
        """Fill a `__constant__` variable from its start, for this kernel's later launches.

        As `cudaMemcpyToSymbol` does, it waits for earlier launches. The first call compiles.

        Args:
            name: the variable's name in the source.
            values: numbers or an array, which are converted to the variable's type. For a
                struct, a NumPy array of that type.

        Raises:
            UsageError: there is no such variable, or the values do not suit its type or size.
            CompileError: the source does not compile.
        """
        variables = find_constants(self._program.code)
        if not isinstance(name, str) or name not in variables:
            raise UsageError(
                f"The source has no `__constant__` variable called {name!r}. "
                f"It has: {', '.join(variables) or 'none'}."
            )
        if re.search(r"\b(?:const|constexpr|static)\b", variables[name]):
            raise UsageError(f"{name} cannot be filled while it is declared const or static.")
        host, device = to_host(values), selection.current()
        taker = f"(void (*)(decltype(&{name}), nbgpu_bytes<sizeof({name})>))0"
        variable, whole = self._resolved(device, taker, [Parameter(name, True, True, None)] * 2)
        if whole.size is None:
            raise UsageError(f"{name} must be declared outside every namespace and function.")
        if variable.dtypes and not host.dtype.names:
            host = arguments.numbers(name, host, variable.dtypes[0])
        elif not isinstance(values, np.ndarray | np.generic) or host.dtype.hasobject:
            raise UsageError(f"{name} takes a NumPy array of its type.")
        if not 0 < host.nbytes <= whole.size:
            raise UsageError(f"{name} has {whole.size} bytes, and these values have {host.nbytes}.")
        rest = self._constants.get(name, b"")[host.nbytes :]
        self.__setstate__(self._constants | {name: host.tobytes() + rest})
        self._launcher(device)

    def _launcher(self, device: Backend) -> Launcher:
        compiled = launcher(device, self._program)
        if device not in self._filled:
            for name, data in self._constants.items():
                compiled.fill(name, data)
            self._filled.add(device)
        return compiled

    def _resolved(
        self, device: Backend, function: str, read: Sequence[Parameter]
    ) -> Sequence[Parameter]:
        if (device, function) not in self._types:
            self._types[device, function] = types.resolve(device, self._program, function, read)
        return self._types[device, function]

    def _parameters(self, device: Backend, args: Sequence[Any]) -> Sequence[Parameter]:
        signature = self._program.signature
        if signature and isinstance(args, tuple | list) and len(args) == len(signature.parameters):
            return self._resolved(device, self.name, signature.parameters)
        launcher(device, self._program)  # a syntax error may be what hides or miscounts them
        if signature:
            declared = ", ".join(parameter.declaration for parameter in signature.parameters)
            count = len(signature.parameters)
            raise UsageError(f"{self.name} takes a tuple of {count}: ({declared}).")
        names = ", ".join(kernel.name for kernel in self._program.kernels) or "none"
        raise UsageError(
            f"The source has no `__global__` function called {self.name!r}. It has: {names}."
        )

    def __call__(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[Any] = (),
        shared_mem: int | None = 0,
    ) -> None:
        """Queue the kernel and return at once, as cupy.RawKernel does.

        Args:
            grid: the number of blocks, in one to three dimensions.
            block: the number of threads in a block, likewise.
            args: one for each parameter. A pointer takes an array of any library on the current
                device, or None. Numbers are converted to the parameters' types, a vector type
                takes a tuple, and a struct takes a structured NumPy scalar.
            shared_mem: bytes for the block's `extern __shared__` array.

        Raises:
            UsageError: an argument does not suit its parameter, or exceeds CUDA's limits.
            CompileError: the source does not compile.
        """
        blocks, threads, shared_mem = arguments.configuration(grid, block, shared_mem)
        device = selection.current()
        plan, parameters = Plan(device), self._parameters(device, args)
        values, borrowed = arguments.convert(plan, parameters, args, self._order)
        if not all(blocks):
            return
        compiled = self._launcher(device)
        plan.run()
        compiled(blocks, threads, values, shared_mem)
        if borrowed:
            device.give_back(borrowed)

    def check(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[Any] = (),
        shared_mem: int | None = 0,
    ) -> CheckReport:
        """Run the launch on the CPU with every access watched, and report what a GPU would hide.

        It takes the arguments of a call, waits for the device, and works on copies of the arrays.
        Of a large launch it checks a sample of the blocks, and the report says so.

        Returns:
            A report. Its `faults` are overruns, races, unset values, missed barriers, endless
            loops and statements with no effect, and `ok` says that there are none. Its
            `accesses` count each line's requests to memory and their transactions.

        Raises:
            UsageError: as for a call, or the arrays are too large.
            CompileError: the source does not compile for the CPU.
            DeviceError: the kernel crashed or failed an `assert`, with no fault before that.
            UnavailableError: ziglang is not installed.
        """
        blocks, threads, shared_mem = arguments.configuration(grid, block, shared_mem)
        device = selection.current()
        plan, parameters = Plan(device), self._parameters(device, args)
        values, _ = arguments.convert(plan, parameters, args, self._order)
        compiled = checker.compiled(self._program)
        plan.run()
        return compiled.check(
            device, blocks, threads, parameters, values, shared_mem, self._constants
        )


def spin(seconds: float) -> None:
    """Keep the device busy for `seconds`, and return at once.

    Raises UsageError unless `seconds` is from 0 to 3600.
    """
    duration = float(checks.number("seconds", seconds, checks.FLOATS[1]))
    if not 0 <= duration <= _MAX_SPIN_S:
        raise UsageError(
            f"seconds must be from 0 to {_MAX_SPIN_S}, not {seconds}: nothing can stop a kernel."
        )
    plan = Plan(selection.current())
    plan.launch(shipped("spin"), 1, 1, math.ceil(duration * 1e9))
    plan.run()
