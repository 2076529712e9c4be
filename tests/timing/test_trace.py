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
    assert cpu.value("0.15 <= t.trace.lines[4].host <= t.trace.span")
    assert cpu.value("t.trace.span") == pytest.approx(cpu.value("t.total"), abs=0.1)
    assert " at line 4 in load(), `time.sleep(0.05)`" in verdict(cpu)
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


@pytest.mark.parametrize("order", [1, -1])
def test_stacked_with_memory_by_line_both_answer_in_full(cpu, order):
    assert trace(cpu, "%pwd") and list(cpu.value(LINES)) == ["%pwd"]
    magics = ["%%gputime --trace -v t", "%%gpumem --lines -v m"][::order]
    reply = cpu.run("\n".join([*magics, "runs.append(1)", "data = bytes(range(256)) * 2**18"]))
    sources = ["runs.append(1)", "data = bytes(range(256)) * 2**18"]
    assert list(cpu.value(LINES)) == cpu.value("[line.source for line in m.lines]") == sources
    assert "get_ipython" not in reply.text and cpu.value("runs") == [1]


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


def test_a_hot_loop_is_left_alone_and_the_next_line_is_followed(cpu):
    cpu.run("def count(n):\n    for i in range(n):\n        x = i\n    return x")
    reply = trace(cpu, "for _ in range(2):", "    count(10**6)", "    y = 1")
    lines = cpu.value(LINES)
    assert "hot loop" in reply.text and lines["x = i"][0] < 10**5 and lines["y = 1"][0] == 2


def test_the_detail_is_bounded_and_samples_cover_the_rest(cpu):
    cpu.run(LOAD)
    body = "for i in range(60_000):", "    sorted(range(900))", "    if i == 59_999: load()"
    reply = trace(cpu, *body)
    lines = cpu.value(LINES)
    assert 0 < lines["sorted(range(900))"][0] < 60_000 and "by sampling" in reply.text
    assert lines["time.sleep(0.05)"][0] == 0 and lines["time.sleep(0.05)"][1] > 0.02


def test_step_ends_a_step_in_any_loop(cpu):
    cpu.run(f"{LOAD}\nnbgpu.step()")  # which does nothing here
    loop = "time.sleep(0.2)", "for i in range(6):", "    load()", "    nbgpu.step()"
    assert "6 steps of" in trace(cpu, *loop).text
    steps = cpu.value("vars(t.trace.steps) | {'detailed': [*t.trace.steps.detailed]}")
    assert steps["setup"] >= 0.2 and min(steps["median"], steps["first"]) >= 0.049
    assert steps["detailed"] == [1, 2, 3, 4, 5, 6]
    cpu.run("\n".join(["%%gputime --trace --steps 3:5 -v t", *loop]))
    assert cpu.value("[*t.trace.steps.detailed]") == [3, 4]
    assert cpu.value(LINES)["time.sleep(0.05)"][0] == 2
    assert (
        "ended before step 30" in cpu.run("\n".join(["%%gputime --trace --steps 30", *loop])).text
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trace --steps 5:5", "Cannot read '5:5' as steps"),
        ("--trace --steps 0:3", "count from 1"),
        ("--trace --follow no_such_package", "no package 'no_such_package'"),
        ("--steps 2:4", "Add --trace"),
    ],
)
def test_a_bad_option_is_refused_before_the_cell_runs(cpu, options, message):
    assert message in cpu.fail(f"%%gputime {options}\nruns.append(1)").traceback
    assert cpu.value("runs") == []


def test_own_files_and_scripts_are_followed_and_packages_on_request(cpu):
    source = (
        "import time\ndef work():\n    time.sleep(0.05)\nif __name__ == '__main__':\n    work()"
    )
    (cpu.folder / "site-packages").mkdir()
    for name in ("own.py", "site-packages/theirs.py"):
        (cpu.folder / name).write_text(source)
    cpu.run("import sys; sys.path.append('site-packages'); import own, theirs")
    files = "[(l.file.rpartition('/')[2], l.number, l.hits) for l in t.trace.lines if l.function]"
    for cell in ("own.work()", "%run own.py"):
        trace(cpu, cell)
        assert cpu.value(files) == [("own.py", 3, 1)]
    trace(cpu, "theirs.work()")
    assert cpu.value(files) == [] and "at theirs.py:3 in work()" in verdict(cpu)
    cpu.run("%gputime --trace --follow theirs -v t theirs.work()")
    assert cpu.value(files) == [("theirs.py", 3, 1)]


ALARM = """
import signal
def ring(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, ring)
def busy(seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        for i in range(10**6):
            sorted(range(300))
    except TimeoutError:
        runs.append(True)
"""


@pytest.mark.parametrize("magic", ["gputime --trace", "gpumem --lines"])
def test_an_exception_from_a_signals_handler_reaches_the_users_code(gpu, magic):
    shell = gpu()  # whose waits after each line are the likeliest to swallow it
    shell.run(f"runs = []\n{ALARM}")
    for number in range(15):
        assert "debugger" not in shell.run(f"%%{magic}\nbusy({0.2 + number / 777})").text
    assert shell.value("len(runs)") == 15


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
    assert "cannot see whether it worked within a line" in verdict(shell)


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
    shell.run("big = cupy.zeros(2**26, 'float32')")
    reply = trace(shell, "for i in range(4):", "    host = big.get()", "    float(x[0])")
    assert verdict(shell) == "copy-bound" and "import a CUDA build of PyTorch" in reply.text
    assert shell.value(STALLS) == [("host = big.get()", 4), ("float(x[0])", 4)]
    assert shell.value("'get' in vars(cupy.ndarray)") is False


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


@pytest.mark.cpu_torch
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
        phases = shell.value("[(p.name, p.host > 0, p.device) for p in t.trace.phases]")
        names = ("data", "forward", "backward", "optimizer", "other")
        assert phases == [(name, True, None) for name in names]
        assert shell.value("[(l.name, l.forward > 0 < l.backward) for l in t.trace.layers]") == [
            ("Linear", True)
        ]

    def test_measuring_changes_no_result_and_leaves_no_hook(self, shell):
        shell.run("""
            import io, random
            def run():
                torch.manual_seed(0), random.seed(0)
                net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
                net(torch.ones(8))
                torch.save(net, saved := io.BytesIO())
                optimizer = torch.optim.SGD(net.parameters())
                for _ in range(300):
                    net(torch.rand(8)).sum().backward()
                    optimizer.step()
                return net[0].bias.tolist(), random.random(), b"nbgpu" in saved.getvalue()
        """)
        trace(shell, "measured = run()")
        assert shell.value("measured == run(), t.trace.steps.count") == (True, 300)
        assert not shell.value("bool(torch.nn.modules.module._global_forward_pre_hooks)")

    @pytest.mark.parametrize(
        "turn",
        [
            "optimizer.step(); other.step()",
            "model(x), model(x); optimizer.step()",
            "optimizer.step(lambda: other.step())",
            "torch.nn.MSELoss()(model(x), x[:1])",
            "model(second(x))",
        ],
    )
    def test_optimizers_or_models_that_take_turns_make_one_step(self, shell, turn):
        shell.run("x, second = torch.ones(8), torch.nn.Linear(8, 8)")
        shell.run("other = torch.optim.SGD(second.parameters())")
        trace(shell, "for _ in range(7):", f"    {turn}")
        assert shell.value("t.trace.steps.count") == 7

    def test_a_fused_layer_keeps_its_fast_path(self, shell):
        shell.run("layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()")
        trace(shell, "with torch.no_grad():", "    layer(torch.ones(1, 2, 8));")
        assert count(shell, "aten::_transformer_encoder_layer_fwd") == 1

    @pytest.mark.parametrize("name", ["_enable_profiler", "_disable_profiler"])
    def test_ctrl_c_while_the_profiler_starts_or_stops(self, shell, name):
        shell.run(f"""
            import signal, unittest.mock
            native = torch.autograd.profiler.{name}
            def interrupted(*arguments):
                signal.raise_signal(signal.SIGINT)
                return native(*arguments)
            patch = unittest.mock.patch("torch.autograd.profiler.{name}", interrupted)
        """)
        failed = shell.fail("with patch:\n    %gputime --trace model.bias + 1")
        assert failed.error_name == "KeyboardInterrupt"
        trace(shell, *STEP)
        assert count(shell, "aten::addmm") == 3

    def test_a_range_of_the_users_may_span_windows(self, shell):
        body = "    for _ in range(400):", "        model(model.weight).sum().backward()"
        trace(
            shell, "with torch.profiler.record_function('all'):", *body, "        optimizer.step()"
        )
        assert shell.value("t.trace.steps.count") == 400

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
        if shell.value("torch.profiler.itt.is_available()"):
            reply = trace(shell, "with torch.autograd.profiler.emit_itt(): pass")
            assert "stopped early" in reply.text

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

    def test_measuring_compiles_nothing_more(self, kernel):
        shell = kernel()  # its own, as `%reset` can fail once a cell's function is compiled
        shell.run(TRAINING)
        shell.run("""
            graphs, x = [], torch.ones(8)
            def backend(graph, _inputs):
                graphs.append(str(graph.graph))
                return graph
            torch.compiler.reset()
            whole = torch.compile(lambda x: model(x) + 1, backend=backend, fullgraph=True)
            module = torch.compile(torch.nn.Linear(8, 8), backend=backend, fullgraph=True)
            @torch.compile(backend=backend)
            def step(x):
                model(x * 2).sum().backward()
                optimizer.step()
            def run():
                for _ in range(3):
                    module(x), whole(x), step(x)
            def forget():
                torch.compiler.reset(), graphs.clear(), torch._dynamo.utils.counters.clear()
            run()
        """)
        compiled = "len(graphs), torch._dynamo.utils.counters['frames']['total']"
        shell.run("forget(); run(); forget(); run()")
        graphs, frames = shell.value(compiled)
        for magic in ("gputime --trace", "gpumem --lines"):
            shell.run("forget()")
            for cell in (f"%%{magic}\nrun()", "run()", f"%%{magic}\nrun()"):
                assert "Warning" not in shell.run(cell).stderr
                # The frames include those that PyTorch only looks at, and 2.6 looks at one fewer.
                assert shell.value(compiled) in ((graphs, frames), (graphs, frames - 1))

    def test_a_long_call_stops_the_profiler_even_if_it_calls_no_python(self, shell):
        shell.run("""
            library = {"torch": torch}
            exec('''def train(w):
                for _ in range(10**7):
                    if not torch.autograd._profiler_enabled():
                        return "stopped"
                    (w * 2).sum().backward() if w.requires_grad else w * 2
            ''', library)
        """)
        for tensor in ("model.bias", "torch.ones(1)"):
            trace(shell, f"how = library['train']({tensor})")
            assert shell.value("how") == "stopped"
        trace(shell, *STEP)
        assert count(shell, "aten::addmm") == 3


@pytest.mark.torch
def test_tracing_starts_no_cuda_and_without_cupti_waits(kernel, machine):
    shell = kernel(machine("server8", cupti=False))
    shell.run("import torch; from standin import enqueue")
    assert "left off until CUDA started" in trace(shell, "torch.ones(3) + 1").text
    shell.run("%%gpumem --lines\ntorch.ones(3) + 1")
    assert "cuInit" not in shell.machine.calls(shell.pid)
    shell.run("%gpu auto\nx = torch.ones(3, device='cuda'); x + 1; x.cpu()")
    reply = trace(shell, "for i in range(3):", "    y = x + 1; enqueue(200)", "    y.cpu()")
    assert verdict(shell) == "device-bound" and count(shell, "aten::add") == 3
    assert "CUPTI is missing" in reply.text and reply.stderr == ""
    trace(shell, "for i in range(3):", "    enqueue(200) or (x + 1).cpu()")
    assert shell.value("t.trace.verdict") != "host-bound"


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
    assert verdict(shell) == "host-bound" and "for the host, at line 3" in reply.text
    trace(shell, "y = step(jnp.ones((51, 51)))")
    assert "Compiling took" in verdict(shell)
    assert "stopped early" in trace(shell, "with jax.profiler.trace('theirs'): step(small)").text
    (packed,) = shell.folder.glob("theirs/**/*.trace.json.gz")
    for path in ("theirs", str(packed)):
        names = shell.value(
            f"[o.name for o in __import__('nbgpu').read_trace({path!r}).operations]"
        )
        assert "jit(step)" in names
    trace(shell, "for i in range(3):", "    time.sleep(0.1)", "    step(small)")
    assert shell.value("t.trace.source") == "JAX's profiler"
