"""Hugging Face's Trainer, Lightning and an imported loop, each in one line under the magics."""

import collections

import pytest

STEPS = 8
# style: (what is typed first, the line that trains, a layer of the model)
STYLES = {
    "Trainer": (
        f"trainer = models.trainer({STEPS}); model = trainer.model",
        "trainer.train()",
        "transformer.h.1.mlp",
    ),
    "Lightning": (
        f"trainer, model = models.lightning({STEPS})",
        "trainer.fit(model)",
        "net.blocks.1",
    ),
    "module": (
        "model = models.ConvNet().to(device)",
        f"models.train(model, {STEPS})",
        "blocks.1",
    ),
}
each_style = pytest.mark.parametrize(("set_up", "train", "layer"), STYLES.values(), ids=STYLES)
IMPORTS = "import gc, torch, models, nbgpu, standin\n"
PHASES = "{phase.name: (phase.host, phase.device) for phase in t.trace.phases}"


def totals(rows):
    """Return the number of rows, and the sum of each column of numbers."""
    sums = collections.Counter(rows=len(rows))
    for row in rows:
        sums.update({name: cell for name, cell in row.items() if isinstance(cell, int | float)})
    return sums


@pytest.fixture(scope="module")
def gpu(module_kernel, module_machine, tmp_path_factory):
    """A kernel on a shared server, where only GPU 6 is free."""
    server = module_machine("server8")
    server.update(3, processes=[{"pid": 3900999, "mib": 70000}])
    compiled = tmp_path_factory.mktemp("compiled")
    shell = module_kernel(server, TORCHINDUCTOR_CACHE_DIR=compiled, TORCHINDUCTOR_COMPILE_THREADS=1)
    shell.run("%gpu auto")
    shell.run(IMPORTS + "device = 'cuda'")
    return shell


@pytest.fixture(scope="module")
def cpu(module_kernel):
    shell = module_kernel(OMP_NUM_THREADS=1)
    shell.run("%gpu auto")
    shell.run(IMPORTS + "device = 'cpu'")
    return shell


@pytest.mark.torch
@each_style
def test_a_trace_has_the_steps_phases_and_layers(gpu, set_up, train, layer):
    for _ in range(2):
        gpu.run(set_up)
        reply = gpu.run(f"%%gputime --trace -v t\n{train}")
        assert gpu.value("t.trace.steps.count, t.trace.estimated") == (STEPS, False)
        phases = gpu.value(PHASES)
        assert all(min(phases[name]) > 0 for name in ("forward", "backward", "optimizer"))
        layers = gpu.value("{each.name: (each.forward, each.backward) for each in t.trace.layers}")
        assert min(layers[layer]) > 0
        for view in reply.html, reply.text:
            assert "GPU 6 stream" in view and "GPU 0" not in view
    assert gpu.machine.counters()["contexts_created"] == {6: 1}

    gpu.run("t.trace.save('run.json.gz'); again = nbgpu.read_trace('run.json.gz')")
    again, first = gpu.value("again.to_dict(), t.trace.to_dict()")
    assert again["verdict"] == first["verdict"] and again["steps"]["count"] == STEPS
    assert again["busy"] == pytest.approx(first["busy"], abs=1e-7)
    for table in ("findings", "phases", "layers", "operations", "lines", "stalls"):
        assert totals(again[table]) == pytest.approx(totals(first[table]), abs=1e-6), table


@pytest.mark.torch
@each_style
def test_the_peak_is_pytorchs_and_is_taken_apart(gpu, set_up, train, layer):
    for _ in range(2):
        gpu.run(f"{set_up}\ngc.collect(); torch.cuda.reset_peak_memory_stats()")
        reply = gpu.run(f"%%gpumem --lines -v m\n{train}")
        peak, roles = gpu.value("m.peak, dict(m.roles)")
        assert gpu.value("m.exact") and peak == gpu.value("torch.cuda.max_memory_allocated()")
        assert sum(roles.values()) == peak
        assert roles["weights"] >= gpu.value("sum(each.nbytes for each in model.parameters())")
        assert gpu.value("m.steps, m.growth") == (STEPS, 0)
        assert layer in gpu.value("[each.name for each in m.layers]")
        assert "GPU 6" in reply.text and "GPU 0" not in reply.text


@pytest.mark.torch
def test_a_first_step_that_overfills_its_window_is_still_taken_apart(gpu):
    gpu.run("trainer = models.trainer(3, model=models.gpt2(layers=6))")
    for _ in range(2):
        gpu.run("%%gpumem --lines -v m\ntrainer.train()")
        assert gpu.value("m.steps, sum(m.roles.values()) - m.peak") == (3, 0)


@pytest.mark.torch
def test_busy_time_is_the_stand_ins_own(gpu):
    def trace(steps):
        gpu.run(f"""
            %%gputime --trace -v t
            before = standin.queued()
            models.train(model, {steps})
            true = standin.queued() - before
        """)
        return gpu.value("true.busy")

    gpu.run("model = models.ConvNet().cuda()")
    for _ in range(2):
        assert trace(2) == pytest.approx(gpu.value("t.trace.busy"), rel=1e-3)
        # Only a few of these steps are recorded in detail, and they must stand for the rest.
        true = trace(60)
        assert gpu.value("len(t.trace.steps.detailed)") < 30
        in_a_step = gpu.value("sum(phase.device for phase in t.trace.phases)")
        assert 60 * in_a_step == pytest.approx(true, rel=0.03)


@pytest.mark.torch
@pytest.mark.cupy
def test_every_librarys_kernels_are_named_and_counted(gpu):
    work = "fused(x); y + 1; x @ x; x.cpu(); y.fill(0)"
    gpu.run(f"""
        import cupy
        fused = torch.compile(lambda x: x.sin() + 1, fullgraph=True)
        x, y = torch.ones(64, 64, device="cuda"), cupy.zeros(64)
        {work}
    """)
    for _ in range(2):
        gpu.run(f"""
            %%gputime --trace -v t
            before = standin.queued()
            for _ in range(3):
                {work}
            true = standin.queued() - before
        """)
        rows = gpu.value("t.trace.to_dict()['operations']")
        counts = {row["name"]: row["count"] for row in rows if row["kind"] != "host"}
        assert sum(counts.values()) == gpu.value("true.kernels + true.copies + true.fills") == 15
        for name in ("triton_poi_fused", "cupy_add", "aten::mm"):
            assert [count for each, count in counts.items() if name in each] == [3]


@pytest.mark.torch
def test_each_token_of_generate_is_a_step(gpu):
    gpu.run("model = models.gpt2().cuda().eval()")
    for _ in range(2):
        gpu.run("%%gputime --trace -v t\ntokens = models.generate(model, 12)")
        assert gpu.value("t.trace.steps.count, tokens.shape[1]") == (12, 4 + 12)


@pytest.mark.cpu_torch
@each_style
def test_both_magics_at_once_on_the_cpu(cpu, set_up, train, layer):
    weights = []
    for magics in ("", *["%%gputime --trace -v t\n%%gpumem --lines -v m\n"] * 2):
        cpu.run(f"torch.manual_seed(0); {set_up}")
        cpu.run(magics + train)
        weights.append(cpu.value("[each.sum().item() for each in model.parameters()]"))
        if magics:
            assert cpu.value("t.trace.steps.count, m.steps, m.growth") == (STEPS, STEPS, 0)
            phases = cpu.value(PHASES)
            assert all(phases[name][0] > 0 for name in ("forward", "backward", "optimizer"))
            assert layer in cpu.value("[each.name for each in t.trace.layers]")
            assert cpu.value("m.roles['gradients'] + m.roles['activations']") > 0
    assert weights[0] == weights[1] == weights[2]
