"""`--trace` inside one long call, with whole models on the stand-in: an exam, and its details."""

import exam
import pytest

pytestmark = pytest.mark.torch
FINDINGS = "{each.id: (each.text, each.advice) for each in t.trace.findings}"


@pytest.fixture(scope="module")
def shell(module_kernel, module_machine):
    started = module_kernel(module_machine({"devices": [{}, {}]}))
    (started.folder / "site-packages").mkdir()
    (started.folder / "site-packages" / "installed.py").write_text(exam.INSTALLED)
    started.run("""
        import sys, time, torch, models, standin, exam.runs, transformers, lightning
        sys.path.append("site-packages")
        for device in (1, 0):
            torch.ones(1, device=device) + 1
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """)
    return started


def trace(shell, code):
    reply = shell.run(f"%%gputime --trace -v t\n{code}")
    return reply.text, shell.value(FINDINGS)


@pytest.mark.parametrize("style", exam.STYLES)
@pytest.mark.parametrize("plant", exam.CAUSES)
def test_the_planted_cause_is_named_with_its_place_and_nothing_else(shell, style, plant):
    id, place, others = exam.CAUSES[plant]
    shell.run(f"train = exam.runs.{style}({plant!r})")
    text, found = trace(shell, "train();")
    assert shell.value("t.trace.steps.count") == 9
    assert set(found) - set(others) == {id} - {None}, text
    if id:
        assert place in found[id][0] and found[id][0] in shell.value("t.trace.summary")
        assert found[id][1] in shell.value("t.trace.advice")
    else:
        assert shell.value("t.trace.verdict") == "device-bound"
        assert "precision" not in text and "float" not in shell.value("t.trace.advice")


def test_the_verdict_does_not_depend_on_the_number_of_steps(shell):
    for steps in (4, 40):
        trace(shell, f"exam.runs.trainer('none', {steps})();")
        assert shell.value("t.trace.verdict, t.trace.steps.count") == ("device-bound", steps)
        assert shell.value("t.trace.steps.median") == pytest.approx(0.08, rel=0.25)


def test_a_host_that_runs_ahead_does_not_make_steps_short(shell):
    shell.run("import nbgpu")
    loop = "for i in range(30):\n    standin.enqueue(50)\n    nbgpu.step()\n"
    for reads in ("", "    if i % 10 == 9: torch.cuda.synchronize()"):
        shell.run(f"%%gputime --trace --steps 3:6 -v t\n{loop}{reads}")
        assert shell.value("t.trace.verdict, t.trace.findings") == ("device-bound", ())
        figures = shell.value("t.trace.steps.median, t.trace.steps.mean")
        assert figures == pytest.approx((0.05, 0.05), rel=0.25)


def test_a_long_run_has_detail_for_a_few_steady_steps(shell):
    shell.run("trainer = models.trainer(steps=30); trainer.args._n_gpu = 1  # no DataParallel")
    text, _ = trace(shell, "trainer.train();")
    first, last = shell.value("t.trace.steps.detailed[0], t.trace.steps.detailed[-1]")
    assert 2 < first <= last < 30 and "by sampling" in text and "transformer.h.*" in text
    layers = shell.value("{l.name: (l.type, l.forward, l.backward) for l in t.trace.layers}")
    block, part = layers["transformer.h.1"], layers["transformer.h.1.mlp.c_fc"]
    assert part[0] == "Conv1D" and block[1] > part[1] > 0 and block[2] > part[2] > 0
    products = "[(o.dtype, len(o.shapes)) for o in t.trace.operations if o.name == 'aten::mm']"
    assert ("float32", 2) in shell.value(products)


PHASES = """
class Work(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: standin.enqueue(20) or x * 1)
    backward = staticmethod(lambda ctx, x: (x * 1, standin.enqueue(40))[0])
class Slow(torch.optim.SGD):
    def step(self):
        standin.enqueue(10)
class Net(torch.nn.Linear):
    def forward(self, x):
        return Work.apply(super().forward(x))
net, x = Net(8, 8).cuda(), torch.ones(8, device="cuda")
optimizers = [Slow([each]) for each in net.parameters()]
def evaluate():
    with torch.no_grad():
        for _ in range(25):
            net(x).sum().item()
def train():
    for step in range(9):
        for _ in range(2):
            net(x).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        if step % 4 == 3:
            evaluate()
"""


def test_accumulation_evaluation_and_two_optimizers_leave_the_phases_right(shell):
    shell.run(PHASES)
    _, found = trace(shell, "train()")
    device = shell.value("{p.name: p.device for p in t.trace.phases}")
    expected = {"data": 0, "forward": 0.04, "backward": 0.08, "optimizer": 0.02, "other": 0}
    assert device == pytest.approx(expected, abs=0.001) and list(found) == ["evaluation"]
    assert shell.value("t.trace.steps.count, t.trace.verdict") == (9, "device-bound")


def test_a_librarys_pause_between_bursts_of_kernels_is_not_launch_bound(shell):
    source = "import time\ndef run(x):\n    for _ in range(5):\n        time.sleep(0.2)\n"
    source += "        for _ in range(100):\n            x + 1"
    (shell.folder / "site-packages" / "bursts.py").write_text(source)
    shell.run("import importlib; importlib.invalidate_caches(); import bursts")
    _, found = trace(shell, "bursts.run(torch.ones(1, device='cuda'))")
    assert shell.value("t.trace.verdict") == "host-bound" and "bursts.py:4" in found["host"][0]


def test_a_stall_in_a_library_has_its_file_and_the_advice_its_setting(shell):
    shell.run("""
        train = exam.runs.trainer("forward")
        train.__self__.args.logging_nan_inf_filter = True
    """)
    _, found = trace(shell, "train();")
    assert "logging_nan_inf_filter=False" in found["reads"][1]
    assert shell.value("t.trace.stalls[0].file").endswith("transformers/trainer.py")


def test_launches_that_only_a_stall_exposes_are_not_blamed(shell):
    shell.run("""
        def train(x=torch.ones(1, device="cuda")):
            for _ in range(12):
                for _ in range(3000):
                    x + 1
                standin.enqueue(200)
                x.item()
                nbgpu.step()
        import nbgpu
    """)
    assert "small-kernels" not in trace(shell, "train()")[1]


def test_following_a_hot_loop_does_not_make_it_the_limit(shell):
    shell.run("""
        def encode(text):
            ids = []
            for letter in text:
                ids.append(ord(letter))
            return ids
    """)
    trace(shell, "for _ in range(10):\n    encode('fox ' * 25_000)\n    standin.enqueue(100)")
    assert shell.value("t.trace.verdict") == "device-bound"


def test_the_advice_knows_of_the_workers(shell):
    shell.run("""
        net = models.ConvNet().cuda()
        batches = torch.utils.data.DataLoader(models.Images(24, 0.1), num_workers=2)
    """)
    _, found = trace(shell, "for images, _ in batches:\n    net(images.cuda())")
    assert "2 workers cannot keep up" in found["data"][1] and "workers" not in found
