import pickle
import re

import numpy as np
import pytest

from nbgpu import kernels
from nbgpu.errors import DeviceError, NbgpuWarning, UsageError
from nbgpu.kernels import CompileError, Kernel, to_device
from nbgpu.kernels.cpu import compiler
from nbgpu.kernels.program import Program

BUILD_FOR_THE_CPU_ONLY = compiler.build_kernel  # the fixtures add NVRTC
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


def test_an_array_that_a_template_would_misread_gets_a_warning(cpu):
    doubles, counts = kernels.zeros(11, "float64"), kernels.zeros(2, "int32")
    with pytest.warns(NbgpuWarning, match=r"`T\* out` points to float32.* float64 array") as caught:
        Kernel(LIBRARY, "library<float>")(0, 1, (doubles, 2, counts, 0, True))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("before", "name", "dtype"),
    [
        ("typedef unsigned int word; using T = word;", "k", "uint32"),
        ("#define T float  // or double\n", "k", "float32"),
        ("template <int N = 2, typename T = int> static", "k<(1, 3), long long>", "int64"),
        ("typedef int T; template <class T = float>", "k<>", None),
        ("template <class T> T f(T x) { return x; } typedef half T;", "k", "float16"),
        ("#if WIDE\ntypedef double T;\n#else\ntypedef float T;\n#endif\n", "k", None),
        ("typedef float* T;", "k", None),
        ("#if WIDE\ntypedef float T[4];\n#else\ntypedef float T;\n#endif\n", "k", None),
        ("#define T U\n#define U T\n", "k", None),
    ],
)
def test_types_are_read_through_their_other_names(before, name, dtype):
    source = before + " __global__ void k(const T* __restrict__ x, T y, Pair<T> z) {}"
    parameters = Program(source, name).signature.parameters
    found = [None if each.dtype is None else each.dtype.name for each in parameters]
    assert found == [dtype, dtype, None]


def test_reverse_order_exposes_a_missing_barrier(use):
    source = """__global__ void share(int* out) {
      __shared__ int value;
      if (threadIdx.x == 0) value = blockIdx.x + 1;
      out[blockIdx.x * blockDim.x + threadIdx.x] = value;
    }"""
    correct = {}
    for name in ("gpu-plan", "gpu-plan-reversed"):
        use(name)
        out = kernels.empty((2, 4), "int32")
        Kernel(source, "share")(2, 4, (out,))
        correct[name] = out.tolist() == [[1] * 4, [2] * 4]
    assert correct == {"gpu-plan": True, "gpu-plan-reversed": False}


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


@pytest.mark.parametrize(
    ("above", "body", "problem"),
    [
        ("", "__shared__ float n = 2; x[0] = n;", "cannot have an initializer"),
        ("", "if (threadIdx.x = 0) {} x[0] = 2;", "read-only"),
        ("__host__ void f() {}", "x[0] = 2;", "for the host alone"),
        ("#include <stdarg.h>", "x[0] = 2;", "no <stdarg.h>"),
        ("__device__ float __saturatef(float v) { return v; }", "x[0] = __saturatef(2);", "Remove"),
        ("const int warpSize = 2;", "x[0] = warpSize;", "already defines `warpSize`"),
    ],
)
def test_what_only_the_cpu_compiles_runs_with_a_warning(cpu, monkeypatch, above, body, problem):
    monkeypatch.setattr(compiler, "build_kernel", BUILD_FOR_THE_CPU_ONLY)
    x = kernels.zeros(1)
    with pytest.warns(NbgpuWarning, match=f"k would not compile on a GPU: .*{problem}"):
        Kernel(f"{above}\n__global__ void k(float* x) {{ {body} }}", "k")(1, 1, (x,))
    assert x.get()[0] == 2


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
