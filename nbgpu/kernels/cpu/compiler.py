"""Builds the stream and kernels for this processor, with the clang in the ziglang wheel."""

import ctypes
import hashlib
import inspect
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from nbgpu import log
from nbgpu.errors import UnavailableError
from nbgpu.hardware import host
from nbgpu.kernels.cpu import cache as library_cache
from nbgpu.kernels.cpu import dialect, ir
from nbgpu.kernels.device import USUAL_SHARED
from nbgpu.kernels.errors import CompileError
from nbgpu.kernels.program import Program
from nbgpu.kernels.program.signature import find_constants

HERE = Path(__file__).parent
_X86 = platform.machine().lower() in ("x86_64", "amd64")
TARGET = ("-march=native", "-mprefer-vector-width=512") if _X86 else ("-mcpu=native",)
_COMPILE = (
    *("-O3", "-g0", "-fPIC", "-fvisibility=hidden", "-fdata-sections", "-fomit-frame-pointer"),
    *("-fno-stack-protector", "-fno-sanitize=undefined", "-fno-math-errno", "-Wno-everything"),
    *("-fno-color-diagnostics", "-fno-caret-diagnostics", "-ferror-limit=5"),
)
_CPP = (
    *("-std=c++20", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
    # Otherwise a pun, an endless loop or a missing `return` would run arbitrary instructions.
    *("-fno-strict-aliasing", "-fno-finite-loops", "-fno-strict-return"),
    # CUDA's idiom for a broadcast passes a shuffle a variable that only one lane has set.
    *("-Xclang", "-no-enable-noundef-analysis"),
)
_AS_NVRTC = ("-Werror=vla", "-Werror=register", "-Werror=zero-length-array")
_TO_IR = ("-S", "-emit-llvm", "-nostdinc", f"-I{HERE / 'include'}", *_AS_NVRTC)
_MAX_CONSTANT = 64 * 1024  # bytes
_MAX_FRAME = 100_000  # bytes of local variables: most of a stack in runtime/launch.h
# Linux finds the C library's symbols in the process, which saves zig building stubs for seconds.
_LINK = ("-shared", "-s", *(["-nostdlib"] if sys.platform == "linux" else ["-pthread"]))


def _zig() -> Path:
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise UnavailableError("Kernels on the CPU need a compiler: `pip install ziglang`.")
    return Path(spec.origin).with_name("zig.exe" if os.name == "nt" else "zig")


@cache
def _toolchain() -> str:
    """Identify the compiler and the processor: one home folder may serve unlike machines."""
    features = None
    with log.suppressed("reading the processor's features", OSError):
        features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
    where = features[0] if features else platform.node()
    return repr((_zig().stat().st_size, sys.platform, platform.machine(), host.cpu_name(), where))


@cache
def _own_sources() -> str:
    """Identify nbgpu's part in every build, so that none outlives a change to it."""
    files = [*sorted(HERE.rglob("*.h")), Path(__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _zig_cc(folder: Path, *arguments: str) -> str:
    """Run the compiler, and return its warnings."""
    caches = {
        "ZIG_LOCAL_CACHE_DIR": str(folder),
        "ZIG_GLOBAL_CACHE_DIR": str(folder.parent / "zig"),
    }
    done = subprocess.run(
        [_zig(), "cc", *arguments],
        cwd=folder,
        env=os.environ | caches,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    output = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise CompileError(output)
    return output


def _load(name: str, identity: object, compile_in: Callable[[Path], object]) -> ctypes.CDLL:
    """Load a library from the cache. If it is not there, `compile_in` makes its unit.o."""
    key = hashlib.sha256(ascii((identity, TARGET, _own_sources(), _toolchain())).encode())

    def build(library: Path) -> None:
        compile_in(library.parent)
        # Linked apart, because with -nostdlib zig would not offer its C headers.
        _zig_cc(library.parent, *_LINK, "unit.o", "-o", library.name)

    try:
        return library_cache.load(key.hexdigest()[:32], build)
    except OSError as error:
        if missing := re.search(r"undefined symbol: (\S+)", str(error)):
            raise CompileError(f"it uses {missing[1]}, which is not defined.") from None
        raise UnavailableError(f"Cannot build {name} for the CPU: {error}") from None


def build_runtime(name: str, source: Path) -> ctypes.CDLL:
    """Build one of nbgpu's own C++ files."""
    options = (*_COMPILE, *_CPP, *TARGET, "-D_GNU_SOURCE", "-c", str(source), "-o", "unit.o")
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
    try:
        return _load(name, texts, lambda folder: _zig_cc(folder, *options))
    except CompileError as error:
        raise CompileError(f"Cannot build {name}:\n{error}") from None


def _check_sizes(program: Program, variables: Sequence[ir.Variable]) -> None:
    constants = find_constants(program.code)
    for space, limit, sizes in (
        ("shared", USUAL_SHARED, [each.size for each in variables if each.space == "shared"]),
        ("constant", _MAX_CONSTANT, [each.size for each in variables if each.name in constants]),
    ):
        if sum(sizes) > limit:
            raise CompileError(f"It uses too much {space} data: {sum(sizes):,} bytes of {limit:,}.")


def build_kernel(
    program: Program, flags: Sequence[str], rewrite: Callable[[str, str], str]
) -> ctypes.CDLL:
    """Build a program. `rewrite` gets its IR and its warnings, and returns the IR to optimize."""
    common = (*_COMPILE, *TARGET, f"-ffp-contract={'off' if program.exact else 'fast'}")

    def compile_in(text: str, folder: Path) -> None:
        (folder / "unit.cpp").write_text(text, encoding="utf-8", errors="replace")
        output = _zig_cc(folder, *common, *_CPP, *_TO_IR, *flags, "unit.cpp", "-o", "unit.ll")
        code = rewrite((folder / "unit.ll").read_text(encoding="utf-8"), output)
        if re.search(r"^define internal .*@nbgpu_run\(", code, re.M):  # threads get small stacks
            code = code.replace('"target-cpu"', f'"warn-stack-size"="{_MAX_FRAME}" "target-cpu"')
        (folder / "unit.ll").write_text(code, encoding="utf-8")
        inline = ("-mllvm", "-inline-threshold=10000")  # nearly every call, as on a GPU
        strict = "-Werror=frame-larger-than"
        _zig_cc(folder, *common, *inline, strict, "-c", "unit.ll", "-o", "unit.o")

    rewriters = [Path(inspect.getfile(code)).read_bytes() for code in (dialect, ir, rewrite)]

    def build(own: Sequence[str] = ()) -> ctypes.CDLL:
        text = dialect.translate(program, own)
        identity = text, flags, program.exact, rewriters
        library = _load(program.name, identity, partial(compile_in, text))
        if not program.defines:  # a shipped kernel that is tuned for the CPU may use more
            _check_sizes(program, ir.description(library)["variables"])
        return library

    try:
        return build()
    except CompileError as error:
        if own := dialect.redefined(str(error)):
            with log.suppressed("building with the source's own built-ins", CompileError):
                return build(own)
        raise dialect.explain(program, str(error)) from None
