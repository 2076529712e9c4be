"""Real libraries: CuPy and PyTorch on the stand-in driver, JAX and nbgpu.kernels on the CPU."""

import time

import pytest

CUPY = """
import cupy
def kernel(us):
    name = f"standin_us_{us}"
    raw = cupy.RawKernel(f'extern "C" __global__ void {name}() {{}}', name)
    return lambda: raw((1,), (1,), ())
"""
JAX = """
import jax, jax.numpy as jnp
work = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, a: jnp.tanh(a @ a), x))
"""


@pytest.mark.cupy
def test_cupy(gpu):
    shell = gpu({"devices": [{}, {}]}, context=False)
    shell.run(f"{CUPY}\n%gputime -v idle pass")
    assert shell.value("idle.device") == "CPU" and shell.machine.calls()["cuInit"] == 0
    shell.run("""
        %gputime -v first x = cupy.zeros(3); long = kernel(200_000); long()
        %gputime -v plain long()
        %gputime -v read long(); x[0].item()
        %gputime -v side with cupy.cuda.Stream(non_blocking=True): long()
        with cupy.cuda.Device(1): cupy.empty(1); long()
        %gputime -v second with cupy.cuda.Device(1): long()
    """)
    assert shell.value("first.total >= 0.2 and 'first-call' in ids(first)")
    for name in ("plain", "read", "side", "second"):
        assert shell.value(f"{name}.total") >= 0.2
    assert shell.value("'async' in ids(plain) and read.returned >= 0.2")
    assert shell.value("cupy.cuda.Device().id") == 0


@pytest.mark.cupy
def test_a_full_launch_queue_changes_nothing(gpu):
    shell = gpu()
    shell.run(f"{CUPY}\nshort = kernel(300); short()")
    shell.run("few = nbgpu.benchmark(short, loops=100, samples=9)")
    shell.run("many = nbgpu.benchmark(short, loops=5000, samples=2)")
    assert shell.value("many.returned > many.total / 2 and few.returned < few.total / 2")
    assert shell.value("min(many.samples + few.samples)") >= 300e-6


@pytest.mark.cupy
def test_events_give_the_interval_on_the_current_stream(gpu):
    shell = gpu()
    shell.run(f"{CUPY}\nstream = cupy.cuda.Stream(non_blocking=True).use()")
    reply = shell.run("%gputime --events -v t enqueue(50, stream.ptr); enqueue(400, FRESH)")
    assert shell.value("0.05 <= t.event_interval < t.total - 0.1 and t.total >= 0.4")
    assert "event interval" in reply.text and "idle gaps included" in reply.text
    shell.run("%gputime --events -v gap time.sleep(0.05)")
    shell.run("%gputime --events -r 3 -v many enqueue(2, stream.ptr)")
    shell.run("%gputime --events -v moved cupy.cuda.Stream.null.use()")
    assert shell.value("gap.event_interval >= 0.05 and 0.002 <= many.event_interval <= many.total")
    assert "not-applied" not in shell.value("ids(t)")
    assert shell.value("moved.event_interval, 'not-applied' in ids(moved)") == (None, True)


@pytest.mark.torch
def test_torch(gpu):
    shell = gpu({"devices": [{}, {}]}, context=False)
    shell.run("import torch\n%gputime --events -v idle pass")
    assert shell.value("idle.device, torch.cuda.is_initialized()") == ("CPU", False)
    shell.run("""
        torch.cuda.set_device(1)
        side = torch.cuda.Stream()
        %gputime -v unjoined enqueue(200, side.cuda_stream)
        torch.cuda.set_stream(side)
        %gputime --events -v t enqueue(100, side.cuda_stream)
        cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(side.cuda_stream), 0)
        %gputime -v captured pass
    """)
    assert shell.value("unjoined.total >= 0.2 and t.event_interval >= 0.1")
    assert "capture" in shell.value("ids(captured)")
    assert shell.machine.counters()["contexts_created"] == {1: 1}


@pytest.mark.needs("jax")
def test_jax_is_waited_for_whether_results_are_kept_or_not(kernel):
    shell = kernel(XLA_FLAGS="--xla_force_host_platform_device_count=2")
    shell.run(f"{JAX}\nimport nbgpu, time, numpy\n%gputime -v idle pass")
    assert not shell.value("jax._src.xla_bridge.backends_are_initialized()")
    shell.run("""
        %gputime -v starting x = jnp.ones((600, 600))
        %gputime -v compiling work(x, 1);
        other = jax.device_put(x, jax.devices()[1]); work(other, 1)
        %gputime -v kept y = work(x, 60)
        kept_ready = y.is_ready()
        %gputime -v discarded work(x, 60);
        %gputime -v second work(other, 60);
        %gputime -v blocked work(x, 60).block_until_ready();
        unaligned = numpy.ones(20_000_001, "float32")[1:]
        %gputime z = jax.device_put(unaligned)
        copied = z.is_ready()
    """)
    notes = shell.value("[{n.id: n.text for n in t.notes} for t in (starting, compiling, kept)]")
    assert "starting JAX" in notes[0]["first-call"] and "compiling" in notes[1]["first-call"]
    assert "first-call" not in notes[2] and "async" in notes[2]
    assert shell.value("kept_ready, copied, kept.device") == (True, True, "CPU (JAX)")
    for name in ("kept", "discarded", "second"):
        assert shell.value(f"{name}.total > blocked.total / 5 > {name}.returned")
    assert shell.value("len(jax.live_arrays())") == 4  # x, other, y and z: nbgpu keeps none


@pytest.mark.parametrize(
    ("library", "setup", "argument"),
    [
        pytest.param("JAX", "from jax import jit as make", "1.0", marks=pytest.mark.needs("jax")),
        pytest.param(
            "Numba", "from numba import njit as make", "1", marks=pytest.mark.needs("numba")
        ),
        pytest.param(
            "PyTorch",
            "import torch\n"
            "def make(f): torch.compiler.reset(); return torch.compile(f, backend='eager')",
            "torch.ones(1)",
            marks=pytest.mark.torch,
        ),
    ],
)
def test_compiling_in_every_sample_is_noted(cpu, library, setup, argument):
    cpu.run(f"{setup}\nx = {argument}")
    again = cpu.run("%gputime -r 2 -n 1 --warmup 0 make(lambda x: x + 1)(x);").text
    assert f"[recompiles] {library} compiled again in every sample" in again
    cpu.run("f = make(lambda x: x + 2)\n%gputime -v first f(x)\n%gputime -v second f(x)")
    cpu.run("f = make(lambda x: x + 3)\n%gputime -v many -r 3 --warmup 0 f(x)")
    assert cpu.value("['first-call' in ids(t) for t in (first, second)]") == [True, False]
    assert "recompiles" not in cpu.value("ids(many)")
    assert "JAX" not in cpu.run("%gputime time.sleep(0.001)").text


@pytest.mark.needs("jax")
def test_jax_is_waited_for_under_a_mesh_and_with_jit_off(script):
    code = """
        import jax, nbgpu
        jax.set_mesh(jax.make_mesh((2,), ("x",)))
        jax.config.update("jax_disable_jit", True)
        x = jax.numpy.ones((600, 600))
        with nbgpu.timer() as t:
            y = x @ x @ x
        print(y.is_ready(), t.device)
    """
    text = script(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert text.strip() == "True CPU (JAX)"


@pytest.mark.needs("jax")
def test_ctrl_c_ends_a_wait_for_jax(kernel):
    shell = kernel()
    shell.run(f"{JAX}\nx = jnp.ones((300, 300))\n%gputime work(x, 1);")
    request = shell.start("%gputime work(x, 10**6);")
    time.sleep(0.7)
    shell.interrupt()
    assert "still working" in shell.finish(request).traceback


# What TensorFlow and PyTorch on ROCm, MPS and XPU give: a wait that blocks in native code.
BLOCKING = """
from nbgpu.frameworks import register
from nbgpu.frameworks.timing import Timed
from nbgpu.frameworks.timing import Waiter
class Blocking(Timed):
    name, seconds = "TensorFlow", 0
    def waiter(self):
        return Waiter(self.wait, blocks_interrupt=True)
    def wait(self):
        import hashlib
        rounds, self.seconds = int(self.seconds * 1e7), 0
        hashlib.pbkdf2_hmac("sha256", b"", b"", rounds + 1)
device = Blocking()
register(device)
"""


def test_a_frameworks_own_wait_is_timed_interrupted_and_explained(kernel):
    shell = kernel()
    shell.run(f"{BLOCKING}\n%gputime -v t device.seconds = 0.1")
    assert shell.value("t.device, t.total > 10 * t.returned") == ("TensorFlow", True)
    message = shell.fail("%gputime device.seconds = float('nan')").traceback
    assert "TensorFlow failed in the timed code" in message and "ValueError" in message
    request = shell.start("device.seconds = 0\n%gputime device.seconds = 200")
    time.sleep(0.7)
    shell.interrupt()
    assert "still working" in shell.finish(request).traceback


@pytest.mark.needs("ziglang")
def test_the_cpu_device(kernel):
    shell = kernel()
    shell.run("""
        from nbgpu import kernels
        %gputime -v first kernels.spin(0.2)
        %gputime -v plain kernels.spin(0.2)
        kernels.spin(0.3)
        %gputime -v after --cold --events --bytes 1e15 pass
        %gputime -v many -r 5 kernels.spin(0.005)
    """)
    notes = shell.value("[[n.id for n in t.notes] for t in (first, plain, after)]")
    assert "first-call" in notes[0] and "async" in notes[1] and "first-call" not in notes[1]
    assert {"backlog", "not-applied"} <= set(notes[2]) and "above-bandwidth" not in notes[2]
    assert shell.value("min(first.total, plain.total) >= 0.2 and many.total >= 0.005")
    assert shell.value("plain.device") == "CPU (nbgpu.kernels)"
    assert (
        "queues work"
        in shell.run("""
        %%gputime --lines
        kernels.spin(0.2)
        kernels.to_device([1.0]).get()
    """).text
    )


@pytest.mark.gpu
@pytest.mark.needs("cupy")
def test_a_real_gpu(kernel):
    shell = kernel()
    shell.run("""
        import cupy
        from nbgpu import kernels
        kernels.spin(0.001)
        %gputime --cold --events -v plain kernels.spin(0.2)
        %gputime -v side with cupy.cuda.Stream(non_blocking=True): kernels.spin(0.2)
    """)
    assert shell.value("min(plain.total, plain.event_interval, side.total)") >= 0.19
    assert shell.value("plain.returned < plain.total / 2 and plain.cold")
