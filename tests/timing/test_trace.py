"""`--trace` on work of known length, with each source of events."""

import time

import pytest

LOAD = """
def load():
    time.sleep(0.05)
"""
LINES = "{line.source: (line.hits, line.host, line.device) for line in t.trace.lines}"
STALLS = "[(stall.source, stall.count) for stall in t.trace.stalls]"


def trace(shell, *lines):
    return shell.run("\n".join(["%%gputime --trace -v t", *lines]))


def verdict(shell):
    return shell.value("t.trace.verdict or t.trace.summary")


def test_one_run_gives_lines_inside_loops_blocks_and_functions(cpu):
    cpu.run(f"import contextlib\n{LOAD}")
    body = "for i in range(3):", "    with contextlib.nullcontext():", "        runs.append(load())"
    reply = trace(cpu, *body, "i")
    assert reply.results == ["2"] and cpu.value("len(runs), t.runs") == (3, 1)
    lines = cpu.value("[(l.function, l.number, l.source, l.hits) for l in t.trace.lines]")
    assert [line[1] for line in lines] == [2, 3, 4, 5, 4]
    assert lines[2] == ("", 4, "runs.append(load())", 3)
    assert lines[4] == ("load", 4, "time.sleep(0.05)", 3)
    assert cpu.value("0.15 <= t.trace.lines[4].host <= t.trace.span == t.total")
    assert "most time in line 4 in load(), `time.sleep(0.05)`" in verdict(cpu)
    assert verdict(cpu).endswith("called from line 4, `runs.append(load())`.")
    assert "<svg" in reply.html and "host |" in reply.text


def test_a_line_also_has_the_time_of_the_functions_that_it_calls(cpu):
    cpu.run("def down(n):\n    if n:\n        return down(n - 1)\n    time.sleep(0.02)")
    reply = trace(cpu, "down(0)", "down(100)", "x = 1")
    rows = cpu.value("[(l.hits, l.host, l.host_with_calls) for l in t.trace.lines]")
    first, second, plain, test, recursion, sleep = rows
    assert (test[0], sleep[0]) == (102, 2) and plain[1] == plain[2]
    assert min(first[2], second[2], recursion[2]) >= 0.02 and second[2] > recursion[2]
    assert first[2] + second[2] + plain[2] == pytest.approx(sum(row[1] for row in rows))
    assert "times in brackets" in reply.text


def test_stacked_with_memory_by_line_it_says_whose_cost_is_included(cpu):
    assert "cost of `%%gpumem" not in trace(cpu, "%pwd").text and list(cpu.value(LINES)) == ["%pwd"]
    reply = trace(cpu, "%%gpumem --lines", "runs.append(1)")
    assert "cost of `%%gpumem --lines`" in reply.text and "get_ipython" not in reply.text
    assert list(cpu.value(LINES)) == ["runs.append(1)"] and cpu.value("runs") == [1]


def test_a_failed_cell_leaves_nothing_behind(cpu):
    cpu.run("import sys, threading; before = sys.gettrace(), threading.active_count()")
    assert "----> 3 1 / 0" in cpu.fail("%%gputime --trace\nx = 1\n1 / 0").traceback
    assert cpu.value("before == (sys.gettrace(), threading.active_count())")


def test_a_with_block_is_traced_and_survives_a_file(cpu):
    cpu.run("with nbgpu.timer(trace=True) as t:\n    time.sleep(0.01)\n    x = 1\ny = 2")
    assert list(cpu.value(LINES)) == ["time.sleep(0.01)", "x = 1"]
    cpu.run("import json; json.dumps(t.to_dict()); t.trace.save('t.json')")
    assert cpu.value("nbgpu.read_trace('t.json').lines == t.trace.lines")
    assert cpu.value("nbgpu.benchmark(int, budget='1ms').trace") is None


def test_very_many_runs_of_lines_are_merged_and_still_counted(cpu):
    cpu.run(
        "from nbgpu.timing.trace import live; most, live.MOST_LINE_RUNS = live.MOST_LINE_RUNS, 500"
    )
    reply = trace(cpu, "for i in range(5000):", "    x = i")
    cpu.run("live.MOST_LINE_RUNS = most")
    assert cpu.value(LINES)["x = i"][0] == 5000 and "were merged" in reply.text
    assert cpu.value("len(t.trace._events.log.times)") <= 501


def test_waits_after_each_line_serve_any_cuda_library(gpu):
    shell = gpu()
    shell.run(LOAD)
    reply = trace(shell, "for i in range(4):", "    load()", "    enqueue(5, FRESH)")
    assert verdict(shell) == "host-bound" and "in load(), `time.sleep(0.05)`" in reply.text
    assert "removed the overlap" in reply.text and shell.value("t.trace.estimated")
    assert shell.value(LINES)["time.sleep(0.05)"][2] == 0

    trace(shell, "for i in range(2):", "    enqueue(200)", "    cuda.cuCtxSynchronize()")
    lines = shell.value(LINES)
    assert verdict(shell) == "device-bound"
    assert lines["enqueue(200)"][2] > 0.3 and lines["cuda.cuCtxSynchronize()"][2] == 0

    # Untraced, the sleep hides behind the work and the GPU never waits.
    trace(shell, "for i in range(2):", "    enqueue(240)", "    time.sleep(0.2)")
    assert "its work may hide most of the host's" in verdict(shell)
    trace(shell, "enqueue(100); cuda.cuCtxSynchronize()")
    assert shell.value("t.trace.verdict") in (None, "device-bound")

    failed = shell.fail("%%gputime --trace\nenqueue(5, error='IllegalAddress')\nx = 1")
    assert (
        failed.error_name == "DeviceError" and shell.value("__import__('sys').gettrace()") is None
    )


def test_a_slow_wait_after_a_long_line_is_not_taken_for_work(gpu):
    shell = gpu("old-driver")  # which cannot say whether it had work
    lines = "enqueue(100)", "time.sleep(0.3)"
    assert any(trace(shell, *lines) and verdict(shell) == "host-bound" for _ in range(5))


def test_work_that_only_the_driver_saw_withholds_the_verdict(gpu):
    shell = gpu()
    shell.run("import types; library = types.SimpleNamespace(fit=cuda.cuCtxSynchronize)")
    trace(shell, "enqueue(50)", "enqueue(2000) or library.fit()")
    assert "cannot see whether the device worked" in verdict(shell)


def test_starting_the_gpu_is_not_blamed_on_the_host(gpu):
    shell = gpu({"devices": [{"context_ms": 400}]}, context=False)
    trace(shell, "use(0)", "enqueue(50)")
    assert "This includes starting it, so run it again" in verdict(shell)


def test_ctrl_c_ends_a_trace(gpu):
    shell = gpu()
    trace(shell, "pass")
    request = shell.start("%%gputime --trace\nenqueue(3_600_000)\nran = True")
    time.sleep(1)
    shell.interrupt()
    assert shell.finish(request).error_name == "KeyboardInterrupt"
    assert shell.value("'ran' in dir(), __import__('sys').gettrace()") == (False, None)


@pytest.mark.cupy
def test_cupy(gpu):
    shell = gpu(context=False)
    shell.run("""
        import cupy
        name = "standin_us_150000"
        work = cupy.RawKernel(f'extern "C" __global__ void {name}() {{}}', name)
        x = cupy.zeros(1); work((1,), (1,), ())
    """)
    trace(shell, "for i in range(2):", "    work((1,), (1,), ())", "    x.get()")
    assert verdict(shell) == "device-bound"
    assert shell.value(LINES)["work((1,), (1,), ())"][2] > 0.2 > shell.value(LINES)["x.get()"][2]


def check_known_work(shell):
    """For a source that sees each kernel, once `kernels` has started its device."""
    reply = trace(shell, "for i in range(4):", "    load()", "    kernels.spin(0.002)")
    assert verdict(shell) == "host-bound" and "`time.sleep(0.05)`" in reply.text
    assert not shell.value("t.trace.estimated") and shell.value("t.trace.busy") >= 0.0079

    trace(shell, "for i in range(3):", "    kernels.spin(0.15)", "    x.get()")
    assert verdict(shell) == "device-bound" and shell.value(STALLS) == [("x.get()", 3)]
    lines = shell.value(LINES)
    assert lines["kernels.spin(0.15)"][2] >= 0.449 > lines["x.get()"][2]
    assert lines["x.get()"][1] > lines["kernels.spin(0.15)"][1]
    assert shell.value(
        "[(o.name, o.kind, o.count) for o in t.trace.operations if o.kind != 'host']"
    )[0] == ("spin", "kernel", 3)

    shell.run("def read():\n    kernels.spin(0.05)\n    x.get()")
    trace(shell, "read()", "read();")
    assert shell.value(STALLS) == [("x.get()", 2)]
    assert shell.value("t.trace.lines[0].device == 0 < 0.049 < t.trace.lines[0].device_with_calls")

    tiny = "for i in range(2000):", "    kernels.spin(1e-6)"
    # Other work on this machine can pause the host for so long that it is rightly blamed.
    assert any(trace(shell, *tiny) and verdict(shell) == "launch-bound" for _ in range(5))


KERNELS = f"""
import time
from nbgpu import kernels
x = kernels.to_device([1.0]); kernels.spin(0.001)
{LOAD}"""


@pytest.mark.needs("ziglang")
def test_the_cpu_device(kernel):
    shell = kernel()
    shell.run(KERNELS)
    check_known_work(shell)


@pytest.mark.gpu
@pytest.mark.needs("cupy", "torch")
def test_cupti_on_a_real_gpu(kernel):
    shell = kernel()
    shell.run(f"import torch; a = torch.ones(4096, 4096, device='cuda'); a @ a\n{KERNELS}")
    check_known_work(shell)
    shell.run("host = torch.ones(2**26); (a @ a).sum().item()")
    trace(shell, "for i in range(20):", "    b = a @ a", "    b.sum().item()")
    assert shell.value(STALLS) == [("b.sum().item()", 20)]
    assert (
        shell.value("next(o.name for o in t.trace.operations if o.kind == 'kernel')") == "aten::mm"
    )
    trace(shell, "for i in range(10):", "    host.cuda()")
    assert verdict(shell) == "copy-bound"


@pytest.mark.gpu
@pytest.mark.needs("cupy")
def test_waits_on_a_real_gpu(kernel):
    shell = kernel()
    shell.run(KERNELS)
    trace(shell, "for i in range(4):", "    load()", "    kernels.spin(0.005)")
    assert verdict(shell) == "host-bound" and shell.value(LINES)["kernels.spin(0.005)"][2] > 0.015
    shell.run("%gputime -v t for i in range(25): kernels.spin(0.01); time.sleep(0.1)")
    assert {"mostly-idle", "shared-gpu"} & set(shell.value("[note.id for note in t.notes]"))


TRAINING = """
import torch
torch.set_num_threads(1)
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, i):
        return torch.ones(8)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(Data(), batch_size=2)
"""
STEP = "for x in loader:", "    model(x).sum().backward()", "    optimizer.step()"


def count(shell, name):
    return shell.value(f"sum(o.count for o in t.trace.operations if o.name == {name!r})")


@pytest.mark.torch
class TestPyTorchOnTheCpu:
    @pytest.fixture
    def shell(self, cpu):
        cpu.run(TRAINING)
        return cpu

    def test_a_training_loop_runs_once_and_shows_its_operators(self, shell):
        for run in (1, 2):
            reply = trace(shell, *STEP)
            assert shell.value("int(optimizer.state[model.bias]['step'])") == 3 * run
            assert count(shell, "aten::addmm") == 3 and reply.stderr == ""
            assert shell.value(LINES)["return torch.ones(8)"][0] == 6
        assert shell.value("t.trace.verdict, t.trace.source") == (None, "PyTorch's profiler")

    def test_the_users_profiler_keeps_its_events(self, shell):
        seen = "[event.name for event in theirs.events()].count('aten::addmm')"
        shell.run("x = torch.ones(8, 8); theirs = torch.profiler.profile(); theirs.start()")
        assert "in use already" in trace(shell, "model(x)").text
        shell.run("theirs.stop()")
        assert shell.value(seen) == 1
        reply = trace(
            shell, "model(x)", "with torch.profiler.profile() as theirs: model(model.weight)"
        )
        assert "stopped early, as the code started its own" in reply.text
        assert (shell.value(seen), count(shell, "aten::addmm")) == (1, 1)
        assert "stopped early" in trace(shell, "with torch.autograd.profiler.emit_itt(): pass").text

    def test_a_loaders_workers_record_nothing(self, shell):
        shell.run("""
            def recorded(_batch):
                torch.eye(1)
                return [e.name() for e in torch.autograd._disable_profiler().events()]
            options = dict(num_workers=1, collate_fn=recorded, multiprocessing_context="fork")
            loader = torch.utils.data.DataLoader(range(1), **options)
        """)
        trace(shell, "for events in loader:", "    pass")
        assert "nbgpu clock" in shell.value("events") and "aten::eye" not in shell.value("events")

    def test_a_failed_cell_stops_the_profiler(self, shell):
        shell.fail("%%gputime --trace\nmodel(torch.ones(3))")
        assert not shell.value("torch.autograd._profiler_enabled()")

    def test_a_compiled_function_stays_compiled(self, shell):
        shell.run("@torch.compile(backend='eager', fullgraph=True)\ndef f(x):\n    return x + 1")
        for notes in (["first-call"], []):
            trace(shell, "y = f(model.bias)")
            assert [note for note in shell.value("ids(t)") if note == "first-call"] == notes
        assert shell.value("[line.function for line in t.trace.lines]") == ["", "f"]

    def test_a_long_run_stops_the_profiler_even_inside_one_call(self, shell):
        shell.run("""
            from unittest import mock
            library = {"torch": torch, "time": time}
            exec('''def train(w, pause):
                for _ in range(10 if pause else 10**7):
                    if not torch.autograd._profiler_enabled():
                        return "stopped"
                    (w * 2).sum().backward() if w.requires_grad else w * 2
                    time.sleep(pause)
            ''', library)
            train, module = library["train"], "nbgpu.frameworks.profiler_limit"
            grown = mock.patch.multiple(module, SHORTEST_RUN_S=0.1, MOST_GROWTH=-2**40)
            fewer = mock.patch("nbgpu.frameworks.torch.profiler.MOST_EVENTS", 1000)
        """)
        run = "with grown, fewer:\n    %gputime --trace -v t how = train({})"
        assert "stopped" not in shell.run(run.format("model.bias, 0.1")).text  # with few events
        for tensor in ("model.bias", "torch.ones(1)"):
            text = shell.run(run.format(f"{tensor}, 0")).text
            assert "stopped early, to save memory" in text and "cover only the first" in text
            assert shell.value("how") == "stopped"
        trace(shell, *STEP)
        assert count(shell, "aten::addmm") == 3


# The stand-in has no CUPTI. This adds what it would: a kernel for each `add`, and the last fill.
CUPTI = """
import json
from nbgpu.frameworks.torch import profiler
profiler._cupti_works, working = None, True
torch.profiler.supported_activities = lambda: {torch.profiler.ProfilerActivity.CUDA}
export = torch.autograd.profiler.profile.export_chrome_trace

def export_with_gpu(profile, path):
    export(profile, path)
    with open(path) as file:
        events = [e for e in json.load(file)["traceEvents"] if e["ph"] == "X"]
    last = max(e["ts"] + e["dur"] for e in events)
    added = [{"ph": "X", "cat": "gpu_memset", "name": "Memset", "tid": 7, "ts": last, "dur": 1}]
    for number, event in enumerate(events, start=1):
        if event["name"] == "aten::add":
            at = {"ts": event["ts"] + event["dur"] / 2, "args": {"correlation": number}}
            added.append(event | at | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0})
            added.append(event | at | {"cat": "kernel", "name": "k", "tid": 7, "dur": 2000})
    with open(path, "w") as file:
        json.dump({"traceEvents": events + added * working}, file)

torch.autograd.profiler.profile.export_chrome_trace = export_with_gpu
"""


@pytest.mark.torch
def test_a_profiler_that_cannot_see_the_gpu_never_reads_as_an_idle_one(gpu):
    shell = gpu(context=False)
    shell.run("import torch; x = torch.ones(3, device='cuda'); x + 1; x.cpu()")
    reply = trace(shell, "for i in range(3):", "    y = x + 1; enqueue(200)", "    y.cpu()")
    assert verdict(shell) == "device-bound" and count(shell, "aten::add") == 3
    assert "CUPTI is missing" in reply.text and reply.stderr == ""

    shell.run(CUPTI)
    starved = "for i in range(3):", "    y = x + 1", "    time.sleep(0.1)"
    assert "CUPTI is now loaded" in trace(shell, *starved).text
    assert verdict(shell) == "host-bound" and not shell.value("t.trace.estimated")
    assert shell.value(f"t.trace.busy, {LINES}['y = x + 1'][2]") == pytest.approx((0.006, 0.006))
    shell.run("working = False")
    trace(shell, *starved)
    assert "could not be recorded" in verdict(shell)
    assert shell.value("t.trace.busy, t.trace.lines[1].device") == (None, None)


@pytest.mark.torch
def test_a_trial_of_cupti_that_fails_leaves_no_profiler_running(cpu):
    cpu.run("""
        import torch
        from unittest import mock
        from nbgpu.frameworks.torch import profiler
        kinds = {torch.profiler.ProfilerActivity.CUDA}
        with (
            mock.patch.object(torch_profiler, "_cupti_works", None),
            mock.patch.object(profiler._Session, "_fill", side_effect=[None, MemoryError]),
            mock.patch("torch.profiler.supported_activities", lambda: kinds),
        ):
            works = profiler._sees_cuda(torch, 0)
    """)
    assert cpu.value("works, torch.autograd._profiler_enabled()") == (False, False)


@pytest.mark.needs("jax")
def test_jax(kernel):
    shell = kernel()
    shell.run("""
        import jax, jax.numpy as jnp, numpy, time
        @jax.jit
        def step(x):
            return jnp.tanh(x @ x)
        x = step(jnp.ones((700, 700))).block_until_ready()
    """)
    trace(shell, "for i in range(5):", "    x = step(x)", "    numpy.asarray(x)")
    lines = shell.value(LINES)
    assert lines["x = step(x)"][2] > 0 == lines["numpy.asarray(x)"][2]
    assert shell.value(STALLS) == [("numpy.asarray(x)", 5)] and count(shell, "jit(step)") == 5
    assert shell.value("t.trace.source") == "JAX's profiler"
    shell.run("small = step(jnp.ones((50, 50)))")
    reply = trace(shell, "for i in range(3):", "    time.sleep(0.1)", "    step(small)")
    assert verdict(shell) == "host-bound" and "It waited for line 3" in reply.text
    trace(shell, "y = step(jnp.ones((51, 51)))")
    assert "Compiling took" in verdict(shell)
    assert "stopped early" in trace(shell, "with jax.profiler.trace('theirs'): step(small)").text
    assert shell.value("len(__import__('glob').glob('theirs/**/*.xplane.pb', recursive=True))") == 1
