import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_kernels.nvrtc import compile_for_gpu

from nbgpu import kernels
from nbgpu.errors import DeviceError, UsageError
from nbgpu.kernels import CompileError, Kernel, to_device
from nbgpu.kernels.cpu import compiler as cpu_compiler
from nbgpu.kernels.kernel import types
from nbgpu.kernels.program import Program

BUILD_FOR_THE_CPU_ONLY = cpu_compiler.build_kernel  # the fixtures add NVRTC
SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float *__restrict__ y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
"""
BLOCK_SUMS = """
const int SIZE = 64;  // __global__ void decoy(int x) {
static __device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" {
__global__ void __launch_bounds__(SIZE) block_sums(const float x[], float* sums) {
  __shared__ float part[SIZE];
  part[threadIdx.x] = x[global_index()];
  for (int half = SIZE / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
  }
  if (threadIdx.x > 0) return;
  sums[blockIdx.x] = part[0];
}
__global__ void another(float* x) { __syncthreads(); }
}
"""
LIBRARY = """
__constant__ float table[2] = {0.25f, 4};
typedef double real;
template <class T> __global__ void library(T* out, real two, int* counts,
                                           long long int big, bool yes) {
  float4 v = make_float4(1, 2, 3, 4);
  T values[] = {sqrtf(table[1]), (T)exp(two), powf(v.y, v.z), (T)min(3, 2), fmaxf(v.x, v.w),
                rsqrtf(table[0]), tanhf(1), (T)isnan(logf(-v.x)), (T)(big >> 40), (T)yes};
  for (int i = 0; i < 10; i++) out[i] = values[i];
  atomicAdd(&counts[0], 1);
  atomicMax(&counts[1], (int)blockIdx.x);
  atomicAdd(&out[10], 0.5f);
}
"""


def test_numbers_take_the_parameters_types(shipped_device):
    x, y = to_device(np.arange(2000), dtype="float32"), kernels.zeros(1000)
    saxpy = pickle.loads(pickle.dumps(Kernel(SAXPY, "saxpy")))
    saxpy((4,), (256,), (2, x[::2], y, np.int64(1000)))
    saxpy(4, 256, [0.5, x[::2], y, 1000])
    saxpy(0, 256, (1.0, x, y, 1000))
    assert (y.get() == 5 * np.arange(1000)).all()


def test_barriers_and_shared_memory(device):
    x, sums = np.arange(640, dtype=np.float32), kernels.empty(10)
    Kernel(BLOCK_SUMS, "block_sums")(10, 64, (to_device(x), sums))
    assert (sums.get() == x.reshape(10, 64).sum(axis=1)).all()


def test_three_dimensions(device):
    source = """__global__ void place(int* out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      int i = block * blockDim.x * blockDim.y * blockDim.z + thread;
      out[i] += i + gridDim.z;
    }"""
    out = kernels.zeros(3 * 5 * 7 * 24, "int32")
    Kernel(source, "place")((3, 5, 7), (4, 3, 2), (out,))
    assert (out.get() == np.arange(out.size) + 7).all()


def test_mathematics_atomics_and_templates(shipped_device):
    out, counts = kernels.zeros(11), kernels.zeros(2, "int32")
    Kernel(LIBRARY, "library<float>")(500, 64, (out, 2, counts, 3 << 40, True))
    expected = [2, np.exp(2), 8, 2, 4, 2, np.tanh(1), 1, 3, 1, 16000]
    np.testing.assert_allclose(out.get(), expected, rtol=1e-6)
    assert counts.tolist() == [32000, 499]


# Each declaration, and the dtype of the array that it takes.
POINTERS = {
    "const real* a": "float64",
    "T* b": "int16",
    "WORD* c": "uint32",
    "long long unsigned int* d": "uint64",
    "short signed const* e": "int16",
    "unsigned*": "uint32",
    "std::int64_t* __restrict__ f": "int64",
    "input g": "float32",
    "real (*h)[2]": "float64",
    "row* i": "float32",
    "const float4* j": "float32",
    "half2* k": "float16",
    "space::byte l[]": "uint8",
    "const char* m": "uint8",
    "Box<real>::type* n": "float64",
}
SPELLINGS = f"""#include <cuda_fp16.h>
#define WIDE
#ifdef WIDE
typedef double real;
#else
typedef float real;
#endif
#define WORD unsigned
#define N 256
typedef const float *input;
typedef float row[4];
namespace space {{ using byte = unsigned char; }}
template <class U> struct Box {{ using type = U; }};
__constant__ real scale[2];
template <class T> __global__ void spelled({", ".join(POINTERS)}, void* any, real* out, real x) {{
  *out = x * scale[1] + g[1];
}}"""


@pytest.mark.parametrize("compiler", ["clang", pytest.param("NVRTC", marks=pytest.mark.cupy)])
def test_the_compiler_says_what_every_spelling_means(cpu, compiler):
    asked = cpu if compiler == "clang" else SimpleNamespace(compile=compile_for_gpu)
    program = Program(SPELLINGS, "spelled<short>")
    *found, any_, _, x = types.resolve(
        asked, program, "spelled<short>", program.signature.parameters
    )
    assert {each.declaration: each.dtypes[-1] for each in found} == POINTERS
    assert all(each.pointer for each in (*found, any_)) and not any_.dtypes
    assert [each.name for each in found if not each.writable] == ["a", "e", "g", "j", "m"]
    assert (x.pointer, x.dtype, x.size) == (False, "float64", 8)


def test_an_array_that_would_be_misread_is_refused(refused):
    spelled, out = Kernel(SPELLINGS, "spelled<short>"), kernels.zeros(1, "float64")
    good = [to_device([0, 1, 0, 0], dtype=dtype) for dtype in POINTERS.values()]
    wrong = kernels.zeros(4, "int32")
    for position, dtype in enumerate(POINTERS.values()):
        args = *good[:position], wrong, *good[position + 1 :], wrong, out, 0.1
        refused(UsageError, f"{dtype}, not int32", lambda args=args: spelled(1, 1, args))
    spelled.set_constant("scale", np.float32([0, 3]))
    spelled(1, 1, (*good, wrong, out, 0.1))
    assert out.item() == 1.3
    narrow = Kernel("typedef short half; __global__ void k(half* x) {}", "k")
    refused(UsageError, "must be int16", lambda: narrow(1, 1, (kernels.empty(1, "float16"),)))
    doubled = Kernel("#define float double\n" + SAXPY, "saxpy")
    refused(UsageError, "must be float64", lambda: doubled(1, 1, (1, good[7], good[7], 1)))


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (SAXPY.replace("a * x", "b * x"), 4),
        (SAXPY.replace("int n)", "int n"), 2),
        (BLOCK_SUMS.replace("= part[0]", "= prat[0]").replace("block_sums", "saxpy"), 14),
    ],
)
def test_a_compile_error_has_the_users_line_number(shipped_device, source, line):
    x = kernels.empty(1)
    with pytest.raises(CompileError, match=rf"(?s)saxpy does not compile.*kernel\.cu[:(]{line}\b"):
        Kernel(source, "saxpy")(1, 1, (1.0, x, x, 1))


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("__global__ void k() { cudaTextureObject_t t; }", "no textures"),
        ('__global__ void k() { asm("bar.sync 0;"); }', "no inline PTX"),
        ("#include <mma.h>\n__global__ void k() {}", "no tensor cores"),
        ("#include <cub/cub.cuh>\n__global__ void k() {}", "no <cub/cub.cuh>"),
        ("#include <vector>\n__global__ void k() { std::vector<int> v; }", "only mathematics"),
        ("__global__ void k() { __shfl_down(1, 1); }", "ends in `_sync`"),
        ("__global__ void k() { __shfl_down_sync(1, 1); }", "takes a mask first"),
        ("__global__ void k() { int x; atomicAdd(x, 1); }", r"address first.*atomicAdd\(&sums"),
        ("__global__ void k() { half x; }", "needs `#include <cuda_fp16.h>`"),
        ("__global__ void k() { __shared__ int s[blockDim.x]; }", "must be a constant"),
        ("void f() {}\nvoid f() {}\n__global__ void k() {}", ":2: error: redefinition of 'f'"),
        ("__global__ int k() { return 0; }", "must return void"),
        ("__global__ void k() {} int main() { k<<<1, 1>>>(); }", "Leave out the host's code"),
        ("__global__ void k() { extern __shared__ oops s[]; }", r"extern __shared__ oops s\[\]"),
        ("__device__ void f(); __global__ void k() { f(); }", "not defined|undefined"),
    ],
)
def test_what_the_cpu_cannot_run_does_not_compile(cpu, source, pattern):
    with pytest.raises(CompileError, match=pattern):
        Kernel(source, "k")(1, 1)


REFUSED = {
    "cannot have an initializer": ("", "__shared__ float n = 2; x[0] = n;"),
    "Have a thread write": ("", "__shared__ float s[2]{}; x[0] = s[0];"),
    "read-only": ("", "if (threadIdx.x = 0) {}"),
    "for the host alone": ("__host__ void f() {}", ""),
    "no <stdarg.h>": ("#include <stdarg.h>", ""),
    "sizes of a launch": ("", "warpSize = 3;"),
    "indices": ("", "++blockIdx.x;"),
    "outside the function": ("", "__constant__ float c[2]; x[0] = c[0];"),
    "zero size": ("", "float none[0];"),
    "redefinition of 'float3'": ("struct float3 { float x, y, z; };", ""),
    "too much constant data": ("__constant__ float c[16385];", "x[0] = c[(int)x[0]];"),
    "too much shared data: 49,156 bytes": (
        "",
        "__shared__ float s[12289]; s[(int)x[0]] = 1; __syncthreads(); x[0] = s[(int)x[1]];",
    ),
}


@pytest.mark.parametrize("problem", REFUSED)
@pytest.mark.parametrize("compiler", ["clang", pytest.param("NVRTC", marks=pytest.mark.cupy)])
def test_what_a_gpu_refuses_does_not_compile_for_the_cpu(cpu, monkeypatch, compiler, problem):
    monkeypatch.setattr(cpu_compiler, "build_kernel", BUILD_FOR_THE_CPU_ONLY)
    source = "{}\n__global__ void k(float* x) {{ {} }}".format(*REFUSED[problem])
    with pytest.raises(
        CompileError, match=f"(?s)k does not compile.*{problem * (compiler == 'clang')}"
    ):
        if compiler == "clang":
            Kernel(source, "k")(1, 1, (kernels.zeros(2),))
        else:
            compile_for_gpu(Program(source, "k"), "sm_80")


def test_code_that_is_left_out_or_only_looks_refused_compiles(cpu):
    source = """#if 0
    __host__ void f() { __shared__ int s = 0; }
    #endif
    struct Place { uint3 threadIdx; };
    template <bool> struct Word { int bits; };
    __global__ void k(float* x) {
      __device__ __shared__ Word<1 == 1> word;
      const unsigned warpSize = 2;
      Place p;
      p.threadIdx.x = warpSize;
      *x = p.threadIdx.x;
    }"""
    x = kernels.zeros(1)
    Kernel(source, "k")(1, 1, (x,))
    assert x.item() == 2


def test_a_source_may_replace_a_built_in_as_with_nvrtc(shipped_device):
    source = """const int warpSize = 2;
    __device__ float __saturatef(float v) { return v; }
    __global__ void k(float* x) { *x = __saturatef(warpSize); }"""
    x = kernels.zeros(1)
    Kernel(source, "k")(1, 1, (x,))
    assert x.item() == 2


def test_bad_launches_are_refused(refused):
    saxpy, x, integers = Kernel(SAXPY, "saxpy"), kernels.empty(8), kernels.empty(8, "int32")
    good = (1.0, x, x, 8)
    for pattern, call in {
        "two strings": lambda: Kernel(None, "saxpy"),
        "called 'sapxy'. It has: saxpy": lambda: Kernel(SAXPY, "sapxy")(1, 1, good),
        r"a tuple of 4: \(float a, const float\* x": lambda: saxpy(1, 1, good[:3]),
        "x must be float32, not int32": lambda: saxpy(1, 1, (1.0, integers, x, 8)),
        r"to_device\(y\)": lambda: saxpy(1, 1, (1.0, x, np.ones(8, "f4"), 8)),
        "needs a contiguous array": lambda: saxpy(1, 1, (1.0, x, x[::2], 4)),
        "`float a` takes a number, not a CpuArray": lambda: saxpy(1, 1, (x, x, x, 8)),
        "`int n` takes a whole number .* not 8.0": lambda: saxpy(1, 1, (1.0, x[::2], x, 8.0)),
        "takes a number, not 1000": lambda: saxpy(1, 1, (10**400, x, x, 8)),
        "not 2147483648": lambda: saxpy(1, 1, (1.0, x, x, 2**31)),
        "NumPy scalar": lambda: Kernel("struct S {}; __global__ void k(S s) {}", "k")(1, 1, (2.0,)),
        "at most 1024 threads": lambda: saxpy(1, (64, 64), good),
        "block.x must be": lambda: saxpy(1, 0, good),
        "grid.y must be": lambda: saxpy((1, 65536), 1, good),
        "grid.x must be .* not 2.0": lambda: saxpy(8 / 4, 1, good),
        "one, two or three": lambda: saxpy((1, 1, 1, 1), 1, good),
        "from 0 to 3600": lambda: kernels.spin(-1),
        "finite": lambda: kernels.spin(float("nan")),
        "Choose from: .*conv_direct": lambda: kernels.source("../gpu.py"),
    }.items():
        refused(UsageError, pattern, call)


@pytest.mark.parametrize("body", ["x[1ll << 44] = 1;", "__trap();", "x[0] = deep(x);"])
def test_a_kernel_that_crashes_is_an_error_and_the_device_goes_on(cpu, body):
    deep = "__device__ int deep(volatile int* x) { volatile int y = *x; return deep(&y) ^ y; }"
    x = kernels.zeros(1, "int32")
    Kernel(f"{deep} __global__ void wild(int* x) {{ {body} }}", "wild")(50, 1, (x,))
    with pytest.raises(DeviceError, match="wild crashed"):
        x.get()
    assert kernels.zeros(2).tolist() == [0, 0]


def test_the_plain_convolution_can_be_read_and_run_as_a_kernel(cpu):
    source = kernels.source("conv_direct")
    x, y = to_device(np.ones((1, 1, 2, 2), "f4")), kernels.empty(1)
    Kernel(source, "conv_direct")(1, 1, (x, x, y, 1, 1, 1, 2, 2, 2, 2, 1, 1, 1, 1, 0, 0, False))
    assert y.item() == 4
    assert not re.search("^#include", kernels.source("binomial.cu"), re.MULTILINE)
