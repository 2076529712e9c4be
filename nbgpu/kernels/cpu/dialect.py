"""From a user's CUDA to the C++ that clang reads, and from clang's errors back to that CUDA."""

import os
import re
from collections.abc import Collection

from nbgpu.kernels.errors import CompileError
from nbgpu.kernels.program import Program, standard
from nbgpu.kernels.program.signature import VECTORS

# What each of CUDA's headers needs beyond include/cuda.h.
_GROUPS = "cooperative_groups.h"
_HEADERS = dict.fromkeys(
    ("cuda_runtime.h", "device_launch_parameters.h", "math_constants.h", "vector_types.h"), ""
) | {"cuda_fp16.h": "cuda_fp16.h", _GROUPS: _GROUPS}
_HEADERS |= {f"cooperative_groups/{part}.h": _GROUPS for part in ("reduce", "scan")}
_SWITCHES = {
    "NBGPU_ATOMICS": r"atomic",
    "NBGPU_ROUNDING_MODES": r"_r[nzud]\b",
    "NBGPU_REDUCE_H": r"cooperative_groups/reduce\.h",
    "NBGPU_SCAN_H": r"cooperative_groups/scan\.h",
    # A source that asks which GPU it has gets Turing's answer, unless that could lead it to PTX.
    "__CUDA_ARCH__ 750": r"(?s)\A(?!.*\basm\b).*__CUDA_ARCH__\s*[<>]",
}
_EXTERN_SHARED = re.compile(r"\bextern\b[^;(){}]*?\b__shared__|__shared__\s+extern\b")
_INDEX = r"(?:(?:thread|block|grid)(?:Idx|Dim)|warpSize)\b"
# Mistakes that NVRTC refuses, and that are valid C++ here. In doubt, a source passes.
_REFUSED = {
    r"\b__shared__(?:[^;(){}#<\n[]|\[[^]]*\])*(?:=|(?<=\])\s*\{)": (
        "a __shared__ variable cannot have an initializer. Have a thread write to it"
    ),
    rf"(?s)\A(?!.*[\w,&]\s*\b{_INDEX}(?!\.)).*?(?:(?:\+\+|--){_INDEX}"  # unless it is declared
    rf"|(?<![\w.>]){_INDEX}(?:\.[xyz])?\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--))": (
        "the indices and sizes of a launch are read-only. To compare, use `==`"
    ),
    r"\b__global__[^{;]*\{(?:(?!static|extern)[^{}])*?\b__constant__(?!\s+static)": (
        "a __constant__ variable belongs outside the function"
    ),
    r"(?:\A|[;{}])(?![^;{]*__device__)[^;{}]*\b__host__": (
        "a function cannot be for the host alone. Add `__device__`, or leave it out"
    ),
}
_REDEFINED = re.compile(
    r"error: (?:redefinition of|conflicting types for|(?:static )?declaration of|reference to)"
    r" '(\w+)'"
)
_NEEDS_A_GPU = "The CPU device has no {}. This kernel needs a GPU."
_ADVICE = {  # by a sign in the errors, or in their lines
    r"\btex(?:[123]D|Cubemap)|\bsurf[123]D|cuda(?:Texture|Surface)Object_t|\btexture\s*<": (
        _NEEDS_A_GPU.format("textures or surfaces")
    ),
    r"\b(?:__)?asm(?:__)?\b": _NEEDS_A_GPU.format("inline PTX"),
    r"wmma|nvcuda|\bmma\.h": _NEEDS_A_GPU.format("tensor cores"),
    r"bfloat16|cuda_bf16|_fp8": _NEEDS_A_GPU.format("bfloat16 or 8-bit floats"),
    r"\b__v[a-z_]+[24]\b|memcpy_async|__pipeline": _NEEDS_A_GPU.format(
        "SIMD intrinsics or asynchronous copies"
    ),
    r"\b__(?:shfl\w*(?<!_sync)|ballot|any|all)\s*\(|no matching function for call to '__\w+_sync": (
        "A warp function ends in `_sync` and takes a mask first, such as 0xffffffff for the whole "
        "warp: `__shfl_down_sync(0xffffffff, x, 1)`."
    ),
    r"<<<|\bcuda(?:Malloc|Memcpy|Free|DeviceSynchronize|Error_t)|\btorch::": (
        "Leave out the host's code: Python makes the arrays and launches the kernel."
    ),
    r"(?:unknown type name|undeclared identifier) '_*(?:float2)?half": (
        "`half` needs `#include <cuda_fp16.h>`."
    ),
    r"identifier 'std'|in namespace 'std'": (
        "Of `std::`, a kernel has only mathematics and `numeric_limits`."
    ),
    r"variable length array": (
        "An array's size must be a constant. For shared memory that the launch sizes, "
        "declare `extern __shared__ float name[];` and pass `shared_mem=` in bytes."
    ),
    r"no matching function for call to 'atomic": (
        "An atomic function takes an address first, as in `atomicAdd(&sums[i], x)`. What it points "
        "to must not be const, and must have a type that CUDA has the function for."
    ),
}
_DIAGNOSTIC = re.compile(r"^(.+?):(\d+):\d+: (?:fatal )?(error|note): (.*?)(?: \[-W.*)?$", re.M)
_WARNING = re.compile(  # one about a variable that is only sometimes set names its use in a note
    r"^kernel\.cu:(\d+):\d+: warning: (.*) \[-W(.*)\](?:\n .*)*(?:\n.*?:(\d+):.*use occurs)?", re.M
)
_MAX_NOTES = 3  # for one error


def _include(header: str, line: str) -> str:
    if header in standard.HEADERS or header in _HEADERS:
        return ""
    return line if os.path.isabs(header) else f"#error the CPU device has no <{header}>"


def redefined(output: str) -> list[str]:
    """Return the names that are defined twice. NVRTC lets a source replace all but types."""
    return sorted(set(_REDEFINED.findall(output)) - set(VECTORS))


def translate(program: Program, own: Collection[str]) -> str:
    """Return C++ with the source's lines and columns. It defines the built-ins `own` for itself."""
    code = program.code
    headers = sorted({_HEADERS.get(name, "") for name in program.includes} - {""})
    switches = [name for name, sign in _SWITCHES.items() if re.search(sign, program.source)]
    # Unlike thread_local, __thread promises that no constructor has to run first.
    lines = _EXTERN_SHARED.sub(
        lambda found: found[0].replace("__shared__", "__thread  "), program.with_includes(_include)
    ).split("\n")
    for sign, problem in _REFUSED.items():
        if found := re.search(sign, code):  # the compiler knows whether an `#if` leaves it out
            index = code.count("\n", 0, found.end())
            lines[index] = f"#error {problem}\n#line {index + 1}\n{lines[index]}"
    return "\n".join(
        [
            *(f"#define {name}" for name in switches),
            *(f'#include "{name}"' for name in ("cuda.h", *headers, "run_blocks.h")),
            standard.definitions(code, for_nvrtc=False),
            *(f"#define {name} own_{name}" for name in own),
            program.header + "\n".join(lines),
            '\n#line 1 "entry"',
            f"NBGPU_ENTRY({program.name})\n" if program.signature else "",
        ]
    )


def warnings(output: str) -> list[tuple[int, str, str]]:
    """Return the line, clang's name and the text of each warning about the source, once."""
    found = _WARNING.findall(output)
    return sorted({(int(use or line), name, text) for line, text, name, use in found})


def explain(program: Program, output: str) -> CompileError:
    """Return the error for clang's output. It quotes the user's lines, and none of nbgpu's."""
    lines, shown, quoted, notes = program.source.split("\n"), [], [], 0
    for file, number, level, text in _DIAGNOSTIC.findall(output):
        notes = 0 if level == "error" else notes + (file == "kernel.cu")
        if file == "kernel.cu" and notes <= _MAX_NOTES and not re.search("nbgpu|^built-in", text):
            quoted.append(lines[min(int(number), len(lines)) - 1].strip())
            shown.append(f"kernel.cu:{number}: {level}: {text}\n    {quoted[-1]}")
        elif level == "error" and "too many errors" not in text:
            shown.append(f"error: {text}")
    suspect = "\n".join(shown if quoted else [*shown, program.code])
    advice = [text for sign, text in _ADVICE.items() if re.search(sign, suspect)]
    if "undefined template 'nbgpu::Entry" in output:
        shown = ["A kernel must return void."]
    if "stack frame size" in output:
        shown = ["On the CPU, a thread that waits or is checked has 100 kB for local arrays."]
    parts = [f"{program.name} does not compile:", *dict.fromkeys(shown or [output]), *advice]
    return CompileError("\n".join(parts))
