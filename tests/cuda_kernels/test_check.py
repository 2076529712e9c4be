"""Kernel.check finds each kind of mistake once, raises no false alarm, and counts by the rules."""

import platform
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from cuda_kernels.course import LESSONS, source_of

from nbgpu import kernels
from nbgpu.errors import DeviceError, UsageError
from nbgpu.kernels import Kernel, checker

# Cases share a kernel, and so one build. Each has two blocks of 64 threads, and 100 elements.
FRAME = """
__device__ void wait() { __syncthreads(); }
__device__ int down(int n) { return n == -1 ? 0 : down(n / 2); }
__constant__ float table[4], cube[2][3][4];
__device__ int counter;
extern "C" __global__ void cases(int which, float* x, const float* in, char* bytes) {
  __shared__ float s[64], tile[4][8];
  extern __shared__ int dynamic[];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  volatile float* v = s;
  float mine = 0, *nothing = 0;
"""
# The body, and the kind and the words of its one fault, which is on the line marked `//`.
WRONG = {
    "no guard": (
        "x[i] += in[i]; //",
        "out-of-bounds",
        r"Thread 36 of block 1 writes `x\[100\]`, but `x` has 100 elements.* 28 threads.* `in`",
    ),
    "no guard for several lines": (
        "mine = in[i];\nx[i] = mine; //\nbytes[i] = 1;",
        "out-of-bounds",
        r"writes `x\[100\]`.* with `bytes` and `in` and on lines \d+ and \d+",
    ),
    "left neighbour": ("if (i < 100) x[i] = in[i - 1]; //", "out-of-bounds", r"`in\[-1\]`"),
    "unsigned": ("mine = in[threadIdx.x - 1]; //", "out-of-bounds", r"4294967295.*wraps"),
    "far away": ("x[(i + 1ll) << 33] = 1; //", "out-of-bounds", r"writes `x\[8589934592\]`"),
    "shared overrun": ("s[t + 1] = 0; //", "out-of-bounds", r"Thread 63 .*`s\[64\]`"),
    "tile overrun": ("tile[t / 8][t % 8] = 0; //", "out-of-bounds", r"`tile\[4\]\[0\]`.*4 × 8"),
    "little shared_mem": ("dynamic[t] = 0; //", "out-of-bounds", r"`dynamic\[16\]`.*shared_mem"),
    "constant overrun": ("mine = table[t]; //", "out-of-bounds", r"`table\[4\]`"),
    "atomic overrun": ("atomicAdd(x + 100, 1); //", "out-of-bounds", "atomically updates"),
    "long memcpy": ("if (!i) memcpy(x, in, 1 << 20); //", "out-of-bounds", "1048576 bytes from"),
    "null": ("*nothing = 1; //", "out-of-bounds", "address 0x0, which is in no array"),
    "misaligned": ("mine = (float4(*(float4*)(in + 1))).x; //", "out-of-bounds", "multiple of 16"),
    "past the last row's end": ("if (!t) tile[3][8] = 0; //", "out-of-bounds", r"`tile\[3\]\[8\]`"),
    "into the next row": (
        "if (t < 9) tile[1][t] = 0; //",
        "out-of-bounds",
        r"`tile\[1\]\[8\]`, but",
    ),
    "before a row": ("if (!t) tile[2][t - 1] = 0; //", "out-of-bounds", r"\[2\]\[-1\]`.*first thr"),
    "middle axis": (
        "mine = cube[i / 128][t % 4][1]; //",
        "out-of-bounds",
        r"`cube\[0\]\[3\]\[1\]`",
    ),
    "never below zero": (
        "for (int d = 16; d >= 0; d /= 2) { //\nfor (int k = 0; k < 99; k++) mine += 1;\n"
        "mine += __shfl_down_sync(~0u, mine, d); }",
        "endless",
        "does not end: thread .* keeps looping here",
    ),
    "wrong counter": (
        "for (int k = 0; k < 3; k++)\nfor (int j = 0; j < 3; k++) //\nmine += in[j];",
        "endless",
        "what the condition tests",
    ),
    "endless recursion": ("mine = down(t); //", "stack-overflow", "overflows its stack"),
    "same value": ("if (i < 32) *x = 32; //", "race", "^(?!.*atomic).*Let one thread write it"),
    "update in two steps": ("if (i < 2) { mine = *x;\n*x = mine + 1; } //", "race", "atomicAdd"),
    "histogram": ("x[i % 10] += 1; //", "race", r"block 0 writes `x\[\d\]`.*block 1.*atomicAdd"),
    "one word": ("if (!t) counter = i; //", "race", "`counter`, and thread 0 of block 1"),
    "one byte": ("if (i < 2) bytes[3] = i; //", "race", r"`bytes\[3\]`"),
    "part of an element": ("if (i < 2) ((char*)x)[5] = i; //", "race", r"`x\[1\]`"),
    "cast from const": ("if (i < 2) *(float*)in = i; //", "race", r"`in\[0\]`"),
    "in place": ("if (!t) mine = x[i ? 0 : 64];\nif (!t) x[i] = mine; //", "race", "two launches"),
    "read after write": (
        "s[t] = 1;\nif (t) mine = s[t - 1]; //",
        "race",
        r"Thread 31 of block 0 writes `s\[31\]` on line \d+, and thread 32 reads.*__syncthreads",
    ),
    "read comes first": ("s[t] = 1;\nmine = s[63 - t]; //", "race", "Either can come first"),
    "no second barrier": (
        "for (int k = 0; k < 2; k++) {\ns[t] = k;\n__syncthreads();\nmine += s[63 - t]; } //",
        "race",
        "at its end too",
    ),
    "one barrier for two arrays": (
        "s[t] = 1;\nif (t < 16) dynamic[t] = 1;\nmine = s[63 - t]; //\nmine += dynamic[t % 16];",
        "race",
        "The same happens with `dynamic`",
    ),
    "last reader writes": (
        "if (!t) *s = 0; wait(); mine = *s;\nif (t == 63) *s = 1; //",
        "race",
        "",
    ),
    "cleared too late": ("if (!t) *s = 0;\natomicAdd(s, 1); //", "race", "atomically"),
    "read too early": ("atomicAdd(x, 1);\nif (i == 127) mine = *x; //", "race", "atomically"),
    "lockstep": (
        "s[t] = 1; wait(); if (t < 16) {\nv[t] += v[t + 16];\nv[t] += v[t + 8]; //\n}",
        "race",
        "lockstep",
    ),
    "shuffle for a barrier": (
        "s[t] = 1; __shfl_sync(~0u, 1, 0);\nmine = s[t ^ 1]; //",
        "race",
        "lockstep",
    ),
    "half a warp": (
        "s[t] = 1; __syncwarp(t % 32 < 16 ? 0xffff : 0xffff0000);\nmine = s[t ^ 16]; //",
        "race",
        "lockstep",
    ),
    "no fence": (
        "if (!t) { x[i / 64] = 1;\nif (atomicAdd(&counter, 1) == 1) mine = x[0]; } //",
        "race",
        "Blocks run in any order",
    ),
    "reset by the first block": (
        "if (!t) { __threadfence(); atomicAdd(&counter, 1);\nif (!i) counter = 0; } //",
        "race",
        "`counter`",
    ),
    "unwritten": (
        "if (t < 60) s[t] = 1; wait();\nmine = s[63 - t]; //\nmine += s[t];",
        "uninitialized",
        r"reads `s\[63\]`, which no thread in its block wrote",
    ),
    "returned before writing": (
        "if (t >= 60) return; s[t] = 1; wait();\nmine = s[63 - t]; //",
        "uninitialized",
        "left by `return` writes nothing",
    ),
    "written by another block": (
        "if (i < 64) s[t] = 1; wait();\nmine = s[t]; //",
        "uninitialized",
        "Thread 0 of block 1",
    ),
    "shuffle after a return": (
        "if (t >= 40) return;\nx[i / 64 * 40 + t] = __shfl_down_sync(~0u, t, 4); //",
        "uninitialized",
        "Thread 36 of block 0 takes the value of lane 8, which has returned",
    ),
    "atomic in a block": ("atomicAdd_block(x, 1); //", "race", "only within a block"),
    "never cleared": ("atomicAdd(s + t % 4, 1); //", "uninitialized", r"`s\[0\]`"),
    "in a branch": (
        "s[t] = 1;\nif (t < 16) __syncthreads(); //\nmine = s[63 - t];",
        "barrier",
        "Thread 0 of block 0 waits at this barrier, but thread 16 goes past it",
    ),
    "two barriers": (
        "if (t % 2) __syncthreads(); //\nelse __syncthreads();",
        "barrier",
        "at another barrier",
    ),
    "uneven loop": ("for (int k = 0; k < t; k++) __syncthreads(); //", "barrier", "goes past"),
    "different turns": (
        "for (int k = 0; k < 2; k++) if (k == t % 2) __syncthreads(); //",
        "barrier",
        "different turns",
    ),
    "shuffle in a branch": (
        "if (t % 32 < 16) {\nmine = __shfl_down_sync(~0u, mine, 8); //\n__any_sync(~0u, 1); }",
        "barrier",
        "0xffffffff, but thread 16 never joins",
    ),
    "not in the mask": ("__ballot_sync(0xffff, 1); //", "barrier", "Thread 16 .* leaves out its"),
}
RIGHT = {
    "flat through a pointer": "float* flat = &tile[0][0]; if (t < 32) flat[t] = down(-1);",
    "guarded": "if (i < 100) x[i] += in[i] + in[0] + table[t % 4];",
    "returned": "if (t >= 50) return; s[t] = 1; wait(); mine = s[49 - t]; __syncwarp();",
    "returned in turn": "for (int n = 32; n; n /= 2) { wait(); if (t >= n) return; }",
    "uniform branch": "if (blockIdx.x) wait(); else __syncthreads();",
    "continue": "int k = 0; while (k++ < 3) { wait(); if (t % 2) continue; mine++; }",
    "neighbouring bytes": "if (i < 100) bytes[i] = 1, ((char*)x)[i] = 1; ((char*)s)[t] = 1;",
    "warps apart": "s[t] = 1; __syncwarp(); mine = s[t ^ 1]; __syncwarp(); s[t] = 2;",
    "shuffled first": "s[t] = 1; wait(); s[t] = __shfl_xor_sync(~0u, s[t ^ 1], 1);",
    "discarded shuffle": """if (t >= 16) return;
        mine = __shfl_down_sync(~0u, t, 8); if (t < 8) x[i] = mine;""",
    "atomics of a block": "atomicAdd_block(x + blockIdx.x, 1);",
    "active mask": "if (t % 3) mine = __popc(__ballot_sync(__activemask(), 1));",
    "padding": """struct Pair { char a; double b; } *pairs = (Pair*)s;
        if (!t) { pairs->a = 1, pairs->b = 2; Pair copy = *pairs; }""",
    "reset by the last block": """__threadfence(); if (!t) *s = atomicAdd(&counter, 1);
        wait(); if (*s == 1 && t == 5) counter = 0;""",
    "flag": """if (i == 0) x[1] = 5, __threadfence(), *(volatile float*)x = 1;
        if (i == 64) { while (*(volatile float*)x != 1) {} __threadfence(); mine = x[1]; }""",
}
# The body, and for its line and space: requests, transactions, and the fewest that would do.
TRAFFIC = {
    "coalesced": ("mine = in[t];", "global", (4, 16, 16)),
    "shifted": ("mine = in[t + 1];", "global", (4, 20, 16)),
    "strided": ("mine = in[t % 32 * 3];", "global", (4, 48, 16)),
    "broadcast": ("mine = in[0];", "global", (4, 4, 4)),
    "read and write": ("if (i < 8) x[i] += 1;", "global", (2, 2, 2)),
    "float4": ("if (i < 16) float4 four = ((float4*)in)[i];", "global", (1, 8, 8)),
    "float3": ("if (i < 32) float3 three = ((float3*)in)[i];", "global", (3, 36, 12)),
    "bytes": ("mine = bytes[t];", "global", (4, 4, 4)),
    "by turns": (
        "for (int k = 0; k < 2; k++) if (t % 2 == k) mine = in[t];",
        "global",
        (8, 32, 16),
    ),
    "long loop": (
        "for (int k = 0; k < 9999; k++) mine += in[t];",
        "global",
        (39996,) + 2 * (159984,),
    ),
    "all banks": ("s[t] = 1;", "shared", (4, 4, 4)),
    "two to a bank": ("if (t < 32) s[2 * t] = 1;", "shared", (2, 4, 2)),
    "doubles": ("if (t < 32) ((double*)s)[t] = 1;", "shared", (2, 4, 4)),
    "bytes of a word": ("((char*)s)[t] = 1;", "shared", (4, 4, 4)),
}
OTHERS = {
    "endless": "while (t < 64) {}",
    "endless by overrun": "while (in[i] != 1) i++;",
    "asserts": "assert(i != 70);",
    "crashes by overrun": "if (!i) x[0] = 7 / (int)in[100];",
    "two mistakes": "x[i] = 1;\nmine = s[t];",
    "last thread": "if (blockIdx.x + 1 == gridDim.x && t == 63) x[100] = 1;",
    "two names": "if (i < 99) x[i] = in[i];",
}
BODIES = {name: case[0] for name, case in (WRONG | TRAFFIC).items()} | RIGHT | OTHERS
OPENINGS = {name: f"if (which == {number}) {{\n" for number, name in enumerate(BODIES)}
CASES_SOURCE = FRAME + "".join(f"{OPENINGS[name]}{BODIES[name]}\n}}\n" for name in BODIES) + "}"
CASES = Kernel(CASES_SOURCE, "cases")


def line_of(name):
    if name == "endless recursion":
        return FRAME.partition(" down(")[0].count("\n") + 1
    before = CASES_SOURCE.partition(OPENINGS[name])[0] + BODIES[name].partition("//")[0]
    return before.count("\n") + 2


def arguments(name, x=None, source=None):
    x = kernels.zeros(100) if x is None else x
    source = kernels.zeros(100) if source is None else source
    return list(BODIES).index(name), x, source, kernels.zeros(100, "int8")


def check(name, grid=2, **arrays):
    return CASES.check(grid, 64, arguments(name, **arrays), shared_mem=64)


@pytest.fixture(autouse=True)
def device(request, use, monkeypatch):
    monkeypatch.setattr(checker, "MAX_STEPS", 3_000_000)
    monkeypatch.setattr(checker, "MAX_LOOP_STEPS", 3_000_000)
    if not request.node.get_closest_marker("gpu"):
        use("plain")


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_gives_one_fault(name):
    report = check(name)
    _, kind, words = WRONG[name]
    assert [(fault.kind, fault.line) for fault in report.faults] == [(kind, line_of(name))], report
    assert re.search(words, report.faults[0].text) and not report.ok, report


@pytest.mark.parametrize("name", RIGHT)
def test_what_only_looks_wrong_passes(name):
    report = check(name)
    assert report.ok and report.checked_blocks == report.blocks == 2, report


@pytest.mark.parametrize("name", LESSONS)
def test_a_right_kernel_passes_and_its_arguments_stay(name):
    lesson = LESSONS[name]
    args = lesson.on_device()
    report = Kernel(source_of(name), name).check(lesson.grid, lesson.block, args, lesson.shared_mem)
    assert report.ok and report.accesses and not report.remark, report
    assert all(np.array_equal(args[i].get(), lesson.args[i]) for i in lesson.expected)


@pytest.mark.parametrize("name", TRAFFIC)
def test_requests_and_transactions(name):
    _, space, counts = TRAFFIC[name]
    [access] = check(name).accesses
    assert (access.line, access.space) == (line_of(name), space)
    assert (access.requests, access.transactions, access.fewest) == counts


def test_two_mistakes_give_two_faults_as_text_and_html():
    report = check("two mistakes")
    assert [fault.kind for fault in report.faults] == ["out-of-bounds", "uninitialized"]
    for shown in (str(report), report._repr_html_()):
        assert "2 faults in 2 blocks" in shown and "x[i] = 1;" in shown and "not times" in shown
    assert "i &lt; n" in report._repr_html_()
    assert "uncoalesced: 4 would do" in str(check("strided"))


def test_views_have_their_own_bounds_and_can_overlap():
    memory = kernels.zeros(300)
    assert "`x` has 127 elements" in check("two mistakes", x=memory[8:135]).faults[0].text
    assert check("two names", x=memory, source=memory).ok
    assert [fault.kind for fault in check("two names", x=memory, source=memory[1:]).faults] == [
        "race"
    ]
    assert check("coalesced", source=memory[1:]).accesses[0].transactions == 20


def test_constants_and_pointers_in_structs_are_followed():
    source = """__constant__ int last;
    struct Matrix { float* data; };
    __global__ void poke(Matrix m) { m.data[threadIdx.x ? last : 0] = 1; }"""
    poke, x = Kernel(source, "poke"), kernels.zeros(10)
    matrix = np.array((x.data.ptr,), [("data", "u8")])
    kinds = []
    for last in (0, 9, 10):
        poke.set_constant("last", last)
        kinds.append([fault.kind for fault in poke.check(1, 2, (matrix,)).faults])
    assert kinds == [["race"], [], ["out-of-bounds"]] and not x.get().any()


def test_variables_in_a_template_keep_their_names():
    source = """template <int N, int M> __global__ void pair(float (*rows)[N]) {
      { __shared__ float As[N]; As[N] = 0; }
      { __shared__ float As[M]; As[M] = 0; }
      __shared__ float tileE1x[N][M]; tileE1x[N][0] = 0;
    }"""
    faults = Kernel(source, "pair<16, 2>").check(1, 1, (kernels.zeros(16),)).faults
    assert [fault.text.split("`")[1] for fault in faults] == ["As[16]", "As[2]", "tileE1x[16][0]"]


def test_a_large_launch_is_sampled_with_its_end():
    report = check("last thread", grid=2**31 - 1)
    assert 1000 < report.checked_blocks < 10_000 and "block 2147483646" in report.faults[0].text
    assert f"a sample of {report.checked_blocks:,} of its 2,147,483,647 blocks" in str(report)
    assert check("guarded", grid=0).ok


def test_an_endless_loop_is_reported_with_the_faults_before_it():
    report = check("endless by overrun")
    assert [fault.kind for fault in report.faults] == ["endless", "out-of-bounds"]
    assert "does not end" in report.remark and "Endless loop on line" in str(report)


SLIPS = """__device__ float half_of(float v) { if (v > 0) return v / 2;
} // uninitialized: does not return a value
__global__ void slips(float* x, int n) {
  float sum, some, *place;
  for (int k = 0; k < n; k++) sum += x[k]; // uninitialized: `sum`
  if (n > 0) some = 1;
  x[0] = some + half_of(sum); // uninitialized: `some`
  __syncthreads; // no-effect: brackets
  fmaxf(x[0], 0); // no-effect: Assign its result
  max(n, 0); // no-effect: Assign its result
  x[1] == 1; // no-effect: use `=`
  *place = 1; // uninitialized: `place`
}
__device__ int sign(int n) { if (n) return 1; assert(false); }
__global__ void idioms(float* x, int n) {
  float first, mine, whole;
  if (threadIdx.x == 0) first = x[0];
  first = __shfl_sync(~0u, first, 0);
  if (threadIdx.x < n) mine = x[threadIdx.x];
  __syncthreads();
  modff(first, &whole);
  if (threadIdx.x < n) x[threadIdx.x] = mine + whole + sign(n);
}"""


def test_what_the_compiler_knows_is_a_fault_of_the_kernel_that_has_it():
    lines = enumerate(SLIPS.split("\n"), 1)
    expected = [(n, *line.split("// ")[1].split(": ")) for n, line in lines if "//" in line]
    report = Kernel(SLIPS, "slips").check(1, 1, (kernels.zeros(2), 2))
    found = [fault for fault in report.faults if fault.kind != "out-of-bounds"]
    assert [(fault.line, fault.kind) for fault in found] == [each[:2] for each in expected], report
    assert all(each[2] in fault.text for each, fault in zip(expected, found, strict=True)), report
    assert Kernel(SLIPS, "idioms").check(1, 32, (kernels.zeros(2), 2)).ok


def test_what_cannot_be_checked_is_refused(monkeypatch):
    with pytest.raises(DeviceError, match=r"assert\(i != 70\).* thread \(6, 0, 0\) of block \(1"):
        check("asserts")
    if platform.machine() == "x86_64":  # where dividing by zero traps
        report = check("crashes by overrun")
        assert len(report.faults) == 1 and "crashed" in report.remark and not report.checked_blocks
    with pytest.raises(UsageError, match="x must be float32"):
        check("guarded", x=kernels.zeros(100, "int32"))
    monkeypatch.setattr(checker.memory, "MAX_BYTES", 1 << 20)
    with pytest.raises(UsageError, match="too large to check"):
        check("guarded", x=kernels.zeros(100_000))
    assert check("guarded", source=kernels.zeros(100_000)).ok


def test_ctrl_c_ends_an_endless_check(kernel):
    notebook = kernel()
    notebook.run(
        f"""from nbgpu import kernels
from nbgpu.kernels import checker
checker.MAX_LOOP_STEPS = 2**60
x, cases = kernels.zeros(100), kernels.Kernel({CASES_SOURCE!r}, "cases")
def check(which): return cases.check(1, 64, (which, x, x, x.astype("int8")))
check(0)"""
    )
    request = notebook.start(f"check({arguments('endless')[0]})")
    time.sleep(1)
    notebook.interrupt()
    assert notebook.finish(request).error_name == "KeyboardInterrupt"
    assert "cases: no faults in 1 block." in notebook.run("check(0)").text


@pytest.mark.cupy
def test_arrays_on_a_gpu_are_checked_on_the_cpu(script, machine):
    script(
        """
        import numpy as np, pytest, standin
        from nbgpu import kernels

        source = '''struct Box { int* p; };
        __global__ void k(const int* at, int* x, Box b) { x[at[threadIdx.x]] = b.p ? *b.p : 0; }'''
        def kinds(at, pointer=0):
            args = kernels.to_device(at, dtype="int32"), x, np.array((pointer,), [("p", "u8")])
            return [fault.kind for fault in kernels.Kernel(source, "k").check(1, 2, args).faults]

        x, other = (kernels.to_device([7, 7], dtype="int32") for _ in range(2))
        assert kernels.current_device().on_gpu
        assert [kinds([0, 1]), kinds([1, 1]), kinds([0, 2])] == [[], ["race"], ["out-of-bounds"]]
        assert x.tolist() == [7, 7] and not standin.Machine.attach().counters()["launches"].get(0)
        with pytest.raises(ValueError, match="cannot follow a pointer"):
            kinds([0, 1], other.data.ptr)
        """,
        machine("single"),
    )


# What compute-sanitizer can see as well: it looks for races in shared memory alone, and CuPy's
# pool hides small overruns. The tables stand for the checker, so that this needs no ziglang.
SANITIZED = {
    "memcheck": ("out-of-bounds", ["far away", "unsigned", "guarded"]),
    "racecheck": ("race", ["read after write", "no second barrier", "lockstep", "warps apart"]),
    "synccheck": ("barrier", ["not in the mask", "uniform branch", "warps apart"]),
}


@pytest.mark.gpu
@pytest.mark.needs("cupy")
@pytest.mark.parametrize("tool", SANITIZED)
def test_compute_sanitizer_agrees(tool, environment):
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if not sanitizer:
        pytest.skip("needs compute-sanitizer")
    kind, names = SANITIZED[tool]
    ours, theirs = {}, {}
    for name in names:
        ours[name] = name in WRONG and WRONG[name][1] == kind
        # Using the result keeps the GPU's compiler from dropping the reads.
        source = f"{FRAME}{BODIES[name]}\nif (mine == 12345) atomicAdd(x, mine); }}"
        code = f"""from nbgpu import kernels
x, source, text = kernels.zeros(100), kernels.zeros(100), kernels.zeros(100, "int8")
kernels.Kernel({source!r}, "cases")(2, 64, (0, x, source, text), shared_mem=64)
print("launched", flush=True)
x.get()"""
        command = [sanitizer, "--tool", tool, sys.executable, "-c", code]
        output = subprocess.run(command, env=environment(), capture_output=True, text=True).stdout
        summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", output)
        assert summary and "launched" in output, output
        found = {"memcheck": "Invalid __", "racecheck": "Race reported", "synccheck": "Barrier err"}
        theirs[name] = found[tool] in output
    assert ours == theirs
