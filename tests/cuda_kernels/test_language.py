"""The CUDA of a course gives the same results on both devices, and the call is RawKernel's."""

import math
import pickle

import numpy as np
import pytest
from cuda_kernels.course import LESSONS, SOURCE, source_of

from nbgpu import kernels
from nbgpu.errors import DeviceError, UsageError
from nbgpu.kernels import Kernel, to_device

HEADERS = "cmath cstdio cstdint float.h limits.h stdlib.h math_constants.h cuda_fp16.h"
HEADERS += " algorithm iostream limits cublas_v2.h torch/extension.h"  # left over from host code
ABOVE_ONE = float(np.nextafter(np.float32(1), np.float32(2)))
# `a` is 0.75f and `n` is 5, from memory, so that the compiler cannot work these out itself.
EXACT = {
    "dim3(2, 2).z": 1,
    "INFINITY": math.inf,
    "isnan(NAN + a)": 1,
    "FLT_MAX": float(np.finfo("f4").max),
    "DBL_EPSILON": 2**-52,
    "std::numeric_limits<float>::lowest()": float(np.finfo("f4").min),
    "-std::numeric_limits<double>::infinity()": -math.inf,
    "std::numeric_limits<int>::max() - n": 2**31 - 6,
    "UINT32_MAX + (int64_t)INT_MIN": 2**31 - 1,
    "__saturatef(a * 2) + __saturatef(-a) + __saturatef(NAN)": 1,
    "min(n, 2u) + max(0, a) + fminf(NAN, a) + std::abs(-n)": 8.5,
    "__clz(n) * 100 + __clz(n - 5)": 2932,
    "__clzll(n) + __ffs(n + 3) + __popc(n) + __ffsll(1ll << (35 + n))": 108,
    "__brev(n)": 0xA0000000,
    "__fns(0xb4, 0, n - 2) * 10 + __fns(0xb4, 6, -2)": 54,
    "__byte_perm(0x33221100, 0x77665544, 0x7050 + n)": 0x77005555,
    "__umulhi(n << 28, 48) + __mulhi(-n, 2) + __mul24(n, -3)": 2**32 - 1,
    "__umul64hi(1ull << 63, n)": 2,
    "__sad(n, 9, 1) + __hadd(n, 2) + __rhadd(n, 2)": 12,
    "__funnelshift_l(0x80000000, 1, n)": 48,
    "__dp4a(0x01020304, 0x010101ff, n) + __dp2a_hi(0x00020003, 0x01040000, n)": 26,
    "__fadd_ru(1, a * 1e-9f)": ABOVE_ONE,
    "__fadd_rd(1, a * 1e-9f) + __fmul_rz(a, 2)": 2.5,
    "__double2float_ru(1 + a * 1e-12)": ABOVE_ONE,
    "__float2int_rn(a * 6) + __float2int_ru(a) + __float2int_rd(-a) + __float2uint_rz(-a)": 4,
    "__float2int_rz(a * 1e20f)": 2**31 - 1,
    "__float_as_int(a)": 0x3F400000,
    "rintf(a * 6) + roundf(a * 6) + floorf(-a) + lroundf(a)": 9,
    "sinpif(n) + cospif(n)": -1,
    "ldexpf(a, n) + fmodf(n, 2) + copysignf(1, -a) + fdimf(a, n)": 24,
    "frexpf(n, &whole) + whole * 0 + modff(n + a, &s)": 1.375,
    "(float)__float2half(a / 9)": float(np.float16(np.float32(0.75) / 9)),
    "(float)__float2half_rz(a * 1e6f)": 65504,
    "(float)(half(a) * half(n) + half(1))": 4.75,
    "__high2float(__hcmadd(half2(a, n), half2(2, 1), half2(0, 1)))": 11.75,
    "__hgt2_mask(half2(a, n), half2(1, 1))": 0xFFFF0000,
    "(atomicInc(word, n), atomicInc(word, n), atomicInc(word, 2), *word)": 0,
    "(atomicDec(word, n), atomicSub(word, 1), atomicXor(word, 7), atomicExch(word, 9))": 3,
    "(atomicCAS(word, 8, 1), atomicCAS(word, 9, 6), atomicMin(word, 7), atomicAnd(word, 3))": 6,
    "(start = clock64(), __nanosleep(1000), clock64() > start && clock() != 0)": 1,
}
CLOSE = {
    "(sincosf(a, &s, &c), s / c)": math.tan(0.75),
    "(__sincosf(a, &s, &c), s + c)": math.sin(0.75) + math.cos(0.75),
    "__powf(a, 2.5f) + __expf(a) + __logf(a)": 0.75**2.5 + math.exp(0.75) + math.log(0.75),
    "exp10f(a) + log1pf(a) + cbrtf(a)": 10**0.75 + math.log(1.75) + 0.75 ** (1 / 3),
    "sqrt(n) + pow(n, 2) + std::sqrt(a) + rsqrtf(a)": 5**0.5 + 25 + 0.75**0.5 + 0.75**-0.5,
    "atan2f(a, -n) / M_PI": math.atan2(0.75, -5) / math.pi,
    "erfinvf(erff(a)) + normcdfinv(normcdf(-n))": -4.25,
    "erfcxf(a) + tgammaf(n) + lgamma(n)": math.exp(0.5625) * math.erfc(0.75) + 24 + math.log(24),
    "norm3df(2, 3, n + 1) + rhypotf(3, n - 1)": 7.2,
    "cyl_bessel_i0(a)": float(np.i0(0.75)),
    "j0f(n)": -0.17759677,
}
OPTIONAL = """__global__ void add(int* x, const int* bias, bool careless) {
  x[threadIdx.x] += bias || careless ? bias[threadIdx.x] : 7;
}"""
GATHER = """extern "C" __global__ void gather(const float* x, float* y) {
  y[threadIdx.x] = x[threadIdx.x];
}"""


# On the CPU a thread that polls keeps its turn, so only a check can run that lesson.
@pytest.mark.parametrize("name", [name for name in LESSONS if name != "waits_for_a_later_warp"])
def test_a_courses_kernels(shipped_device, name):
    lesson = LESSONS[name]
    args = lesson.on_device()
    Kernel(source_of(name), name)(lesson.grid, lesson.block, args, shared_mem=lesson.shared_mem)
    for position, expected in lesson.expected.items():
        np.testing.assert_array_equal(args[position].get(), expected)


def test_built_ins(shipped_device):
    source = "".join(f"#include <{name}>\n" for name in HEADERS.split())
    source += """#if __CUDA_ARCH__ < 600
    #error "a source that asks for the architecture must get a modern one"
    #endif
    __constant__ float lowest = -INFINITY;
    __global__ void built_ins(double* out, unsigned* word) {
      float a = out[0], s, c;
      int n = out[1], whole = 0;
      long long start;
    """
    source += "".join(f"*out++ = {expression};\n" for expression in EXACT | CLOSE) + "}"
    out = to_device(np.resize([0.75, 5], len(EXACT | CLOSE)))
    Kernel(source, "built_ins")(1, 1, (out, kernels.zeros(1, "uint32")))
    found = dict(zip(EXACT | CLOSE, out.tolist(), strict=True))
    assert {name: found[name] for name in EXACT} == EXACT
    assert {name: found[name] for name in CLOSE} == pytest.approx(CLOSE, rel=1e-5)


def test_names_and_pointers_to_rows(shipped_device):
    source = """namespace course {
      template <int N> __global__ void corner(float (*rows)[N]) { rows[1][N - 1] = N; }
    }"""
    x = kernels.zeros((2, 3))
    Kernel(source, "course::corner<3>")(1, 1, (x,))
    assert x.tolist() == [[0, 0, 0], [0, 0, 3]]


def test_a_file_may_begin_with_a_byte_order_mark(shipped_device):
    x, y = to_device([3], dtype="float32"), kernels.zeros(1)
    Kernel("\ufeff" + GATHER, "gather")(1, 1, (x, y))
    assert y.item() == 3


def test_none_is_a_null_pointer(shipped_device):
    x = to_device([1, 2], dtype="int32")
    add = Kernel(OPTIONAL, "add")
    add(1, 2, (x, None, False))
    assert x.tolist() == [8, 9]


def test_a_check_finds_the_use_of_a_null_pointer(cpu):
    add, x = Kernel(OPTIONAL, "add"), kernels.zeros(2, "int32")
    assert add.check(1, 2, (x, None, False)).ok
    [fault] = add.check(1, 2, (x, None, True)).faults
    assert fault.line == 2 and "The pointer is null" in fault.text


def test_order_says_what_becomes_of_a_transposed_array(shipped_device):
    x, y = to_device(np.arange(6, dtype="f4").reshape(2, 3)).T, kernels.zeros(6)
    for args in ((x, y), (y, x), (x[::2], y)):
        with pytest.raises(UsageError, match=r'in Fortran order.*order="C".*order="K"'):
            Kernel(GATHER, "gather")(1, 4, args)
    for order, expected in (("K", [0, 1, 2, 3, 4, 5]), ("C", [0, 3, 1, 4, 2, 5])):
        pickle.loads(pickle.dumps(Kernel(GATHER, "gather", order=order)))(1, 6, (x, y))
        assert y.tolist() == expected
    Kernel(GATHER, "gather", order="K")(1, 6, (y, x))
    assert x.T.tolist() == [[0, 3, 1], [4, 2, 5]]
    with pytest.raises(UsageError, match="x has gaps"):
        Kernel(GATHER, "gather", order="K")(1, 3, (y[::2], x))
    with pytest.raises(UsageError, match="order must be 'C' or 'K'"):
        Kernel(GATHER, "gather", order="F")


def test_a_fortran_array_stays_one(shipped_device):
    host, y = np.asfortranarray(np.arange(6).reshape(2, 3)), kernels.zeros(6)
    x, gather = to_device(host, dtype="float32"), Kernel(GATHER, "gather", order="K")
    for same in (x, to_device(host).astype("float32"), to_device(to_device(host), dtype="float32")):
        gather(1, 6, (same, y))
        assert y.tolist() == [0, 3, 1, 4, 2, 5] and same.tolist() == host.tolist()
    assert x.copy().flags.c_contiguous and to_device(host[:, ::2]).flags.c_contiguous


def test_each_kernel_has_its_own_constants(shipped_device):
    source = """__constant__ float mask[3];
    __global__ void show(float* x) { x[threadIdx.x] = mask[threadIdx.x]; }"""
    one, other, x, y = Kernel(source, "show"), Kernel(source, "show"), *kernels.zeros((2, 3))
    one.set_constant("mask", [1, 2, 3])
    one(1, 3, (x,))
    one.set_constant("mask", [4])
    other(1, 3, (y,))
    assert (x.tolist(), y.tolist()) == ([1, 2, 3], [0, 0, 0])
    with pytest.raises(UsageError, match="mask has 12 bytes, and these values have 16"):
        one.set_constant("mask", [5, 6, 7, 8])
    with pytest.raises(UsageError, match="It has: mask"):
        one.set_constant("filter", [1])
    pickle.loads(pickle.dumps(one))(1, 3, (x,))
    assert x.tolist() == [4, 2, 3]


def test_values_of_the_wrong_size_are_refused(refused):
    lesson, by_value = LESSONS["by_value"], Kernel(SOURCE, "by_value")
    out, spring, shift, shape = lesson.on_device()
    packed = np.zeros((), [("tag", "i1"), ("rest", "f8"), ("pull", "f4", 3)])
    for pattern, args in {
        "has 32 bytes, and its argument has 21.*align=True": (out, packed, shift, shape),
        "`float2 shift` takes 2 numbers": (out, spring, (1, 2, 3), shape),
        "takes uint32 numbers": (out, spring, shift, (1, 2, -3)),
    }.items():
        refused(UsageError, pattern, lambda args=args: by_value(1, 1, args))
    refused(UsageError, "shared_mem must be", lambda: by_value(1, 1, (), shared_mem=2**20))


def test_a_failed_assert_names_its_line_and_thread(cpu):
    source = "#include <assert.h>\n__global__ void strict(int n) {\nassert(threadIdx.x < n); }"
    Kernel(source, "strict")(1, 8, (7,))
    with pytest.raises(DeviceError, match=r"`assert\(threadIdx.x < n\)` on line 3, in thread \(7,"):
        cpu.wait()


@pytest.mark.needs("ziglang")
def test_stray_writes_do_not_end_python(script):
    output = script(
        """
        import gc, nbgpu
        from nbgpu import kernels

        stray = kernels.Kernel('''__device__ int deep(volatile int* x) {
          volatile int y = *x; return deep(&y) ^ y; }
        __global__ void stray(int* x, int where, long long step) {
          __shared__ int s[8];
          int local[8], i = blockIdx.x * blockDim.x + threadIdx.x;
          volatile int* target = where == 0 ? x : where == 1 ? s : local;
          if (where == 3) *x = deep(x); else target[(i + 1) * step] = -1;
          __syncthreads();
        }''', "stray")
        for where, steps in enumerate([(-1, 1, -999, 999, 2**32), (-1, 1), (-1, 1), (1,)]):
            for step in steps:
                x = kernels.zeros(10, "int32")
                stray(4, 256, (x, where, step))
                try:
                    x.get()
                except nbgpu.DeviceError:
                    pass
                del x
                gc.collect()
        print(kernels.to_device([1, 2]).copy().tolist())
        """
    )
    assert output == "[1, 2]\n"


@pytest.mark.needs("torch", "jax", "ziglang")
def test_other_libraries_arrays_need_no_copy(script):
    script(
        f"""
        import jax.numpy as jnp, pytest, torch
        from nbgpu import kernels

        gather, y = kernels.Kernel({GATHER!r}, "gather"), torch.zeros(5)
        gather(1, 3, (torch.arange(3.0, requires_grad=True), y[2:]))
        assert y.tolist() == [0, 0, 0, 1, 2]
        gather(1, 2, (jnp.ones(2), y))
        assert y.tolist() == [1, 1, 0, 1, 2]
        assert "`y` has 3 elements" in gather.check(1, 4, (torch.ones(4), y[2:])).faults[0].text
        with pytest.raises(ValueError, match="immutable"):
            gather(1, 2, (y, jnp.ones(2)))
        with pytest.raises(ValueError, match="x must be float32, not float64"):
            gather(1, 2, (y.double(), y))
        """
    )


@pytest.mark.cupy
@pytest.mark.torch
def test_the_call_reaches_a_gpu(script, machine):
    script(
        """
        import cupy, pytest, standin, torch
        from cuda_kernels.course import LESSONS, source_of
        from nbgpu import kernels

        for name in ("scan", "by_value", "halves"):
            lesson = LESSONS[name]
            kernel = kernels.Kernel(source_of(name), name)
            kernel(lesson.grid, lesson.block, lesson.on_device(), shared_mem=lesson.shared_mem)

        class Module(cupy.RawModule):  # the stand-in has no variables in modules
            def get_global(self, name):
                return variables[name].data

        cupy.RawModule, variables = Module, {"c": cupy.empty(2, "int32")}
        show = kernels.Kernel("__constant__ int c[2]; __global__ void k(int* x) { *x = *c; }", "k")
        show.set_constant("c", [1, 2])
        assert variables["c"].tolist() == [1, 2]
        tensor = torch.empty(1 << 20, dtype=torch.int32, device="cuda")
        before = cupy.get_default_memory_pool().total_bytes()
        show(1, 1, (tensor,))
        assert cupy.get_default_memory_pool().total_bytes() == before
        assert standin.Machine.attach().counters()["launches"] == {0: 4}
        with pytest.raises(ValueError, match="not an array on the current device"):
            show(1, 1, (torch.zeros(1, dtype=torch.int32),))
        """,
        machine("single"),
    )


@pytest.mark.gpu
@pytest.mark.needs("cupy", "torch")
def test_a_gpu_writes_into_a_tensor_on_any_stream(use):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    use("gpu")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x, y = torch.arange(4.0, device="cuda") * 2, torch.zeros(4, device="cuda")
            Kernel(GATHER, "gather")(1, 4, (x, y))
            assert y.tolist() == [0, 2, 4, 6]
