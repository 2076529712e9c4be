"""Asks the device's compiler what types stand behind typedefs, macros, templates and `#if`.

NVRTC cannot run code for the host, so the answer is read from an error that names a class.
"""

import re
from collections.abc import Sequence

from nbgpu import log
from nbgpu.kernels.device import Backend
from nbgpu.kernels.errors import CompileError
from nbgpu.kernels.program import Program
from nbgpu.kernels.program.signature import NUMBERS, VECTORS, Parameter

_DEFINITION = re.compile(r"(?:#\s*define|\busing)\s+(\w+)|\btypedef\b[^;]*?(\w+)\s*;")
_TYPES = ["void", *NUMBERS, *VECTORS]  # the first stands for every other type
_TELL = "constexpr __device__ long long"
_NUMBERED = "\n".join(
    f"{_TELL} nbgpu_type(const volatile {name}*) {{ return {number}; }}"
    for number, name in enumerate(_TYPES)
)
# A parameter's answer has the digits: size, two for its type, writable, pointer.
_QUESTION = f"""struct __half; struct __half2;
{_NUMBERED}
template <class T, int N> {_TELL} nbgpu_type(T (*)[N]) {{ return nbgpu_type((T*)0); }}
{_TELL} nbgpu_use(volatile void*) {{ return 11; }}
{_TELL} nbgpu_use(const volatile void*) {{ return 1; }}
template <class T> {_TELL} nbgpu_code(T* p) {{ return 100 * nbgpu_type(p); }}
template <class T> {_TELL} nbgpu_code(T**) {{ return nbgpu_code((T*)0) + nbgpu_use((T*)0); }}
template <int N> struct nbgpu_bytes {{ char bytes[N]; }};
template <long long...> struct nbgpu_answer {{}};
template <class... P> __device__
nbgpu_answer<10000 * sizeof(P) + nbgpu_code((P*)0)...> nbgpu_ask(void (*)(P...));"""


def _answered(parameter: Parameter, answer: int) -> Parameter:
    name = _TYPES[answer // 100 % 100]
    writable, pointer = map(bool, divmod(answer % 100, 10))
    dtype, vector = NUMBERS.get(name), VECTORS.get(name)
    return Parameter(parameter.declaration, pointer, writable, dtype, vector, answer // 10000)


def resolve(
    device: Backend, program: Program, function: str, parameters: Sequence[Parameter]
) -> Sequence[Parameter]:
    """Return the parameters of `function`, a C++ expression, with their true types."""
    defined = {macro or alias for macro, alias in _DEFINITION.findall(program.code)}
    words = re.findall(r"\w+", " ".join(each.declaration.partition("[")[0] for each in parameters))
    if defined.isdisjoint(words) and all(each.dtype is not None for each in parameters):
        return parameters
    last = f"using nbgpu_t = decltype(nbgpu_ask({function}))::nbgpu_t;"
    try:
        device.compile(Program(f"{_QUESTION}\n{program.source}\n\n{last}", program.name))
    except CompileError as error:
        if found := re.search(r"nbgpu_answer<([\dL,\s]+)>", str(error)):
            answers = map(int, re.findall(r"\d+", found[1]))
            return [_answered(*pair) for pair in zip(parameters, answers, strict=False)]
    device.compile(program)  # to raise the source's own error
    log.debug("the compiler did not name the types of %s", function)
    return parameters
