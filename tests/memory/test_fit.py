"""`%%gpumem --fit` and `nbgpu.fit`."""

import time

import pytest

from nbgpu.analysis import curves
from nbgpu.units import GIB, MIB

MODELS = """
import nbgpu, models, torch
from torch import nn

class Transformer(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.words, self.positions = nn.Embedding(512, 64), nn.Embedding(positions, 64)
        self.qkv, self.head = nn.Linear(64, 192), nn.Linear(64, 512)
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))

    def forward(self, tokens):
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1], device=where))
        q, k, v = self.qkv(x).chunk(3, -1)
        x = x + (q @ k.mT).softmax(-1) @ v
        return self.head(x + self.mlp(x)).flatten(0, 1)

net, gpt = models.ConvNet(16).to(where), Transformer(2**16).to(where)
optimizer = torch.optim.AdamW([*net.parameters(), *gpt.parameters()])

def update(logits):
    nn.functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long)).backward()
    optimizer.step()
    optimizer.zero_grad()

def images(batch): update(net(torch.zeros(batch, 3, 64, 64, device=where)))
def text(batch, length): update(gpt(torch.zeros(batch, length, dtype=torch.long, device=where)))

def true_peak(work, n):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work(n)
    return torch.cuda.max_memory_allocated()

n = 16
"""
CUPY = """
import cupy, nbgpu
def take(mib): return cupy.empty(mib << 20, "u1")
held = lambda: cupy.get_default_memory_pool().total_bytes()
n = 16
"""


@pytest.fixture(scope="module")
def gpu(module_kernel, module_machine):
    notebook = module_kernel(module_machine("single"))
    notebook.run(f"where = 'cuda'\n{MODELS}")
    return notebook


@pytest.fixture(scope="module")
def cupy(module_kernel, module_machine):
    notebook = module_kernel(module_machine("single"))
    notebook.run(CUPY)
    return notebook


@pytest.mark.torch
@pytest.mark.parametrize("cell", ["images(n)", "text(n, 128)", "text(4, n)"])
def test_the_prediction_is_within_two_percent_and_the_answer_is_near_the_edge(gpu, cell):
    reply = gpu.run(f"%%gpumem --fit n -v f\n{cell}")
    largest = gpu.value("f.largest")
    assert gpu.value("n, f.confirmed, len(f.runs) <= 8") == (16, True, True)
    assert reply.text.startswith("The cell runs up to 8 times")
    assert f"`n = {largest}` is the largest" in reply.text and "is fixed" in reply.text
    assert ("half way" in reply.text) == (cell == "text(4, n)") and "<svg" in reply.html
    for size in (largest // 50, largest // 3, largest):
        true = gpu.value(f"true_peak(lambda n: {cell}, {size})")
        assert gpu.value(f"f.predict({size})") == pytest.approx(true, rel=0.02)
    error = gpu.fail(f"true_peak(lambda n: {cell}, {int(largest * 1.12)})").error_name
    assert error == "OutOfMemoryError"
    gpu.run("optimizer.zero_grad()\n%gpumem free")


@pytest.mark.torch
def test_a_length_past_the_positions_is_stopped_on_the_host(gpu):
    gpu.run("import standin\nshort = Transformer(64).cuda()")
    reply = gpu.run("""
        %%gpumem --fit n -v f
        if n > 64:
            standin.answer(True)  # the comparison that a GPU would make
        short.positions(torch.arange(n, device=where))
    """)
    assert "IndexError: an index is past the 64 rows" in reply.text
    assert gpu.value("f.confirmed, len(nn.modules.module._global_forward_pre_hooks)") == (False, 0)


@pytest.mark.torch
def test_it_keeps_to_pytorchs_own_limit(gpu):
    gpu.run("torch.cuda.set_per_process_memory_fraction(0.1)\nf = nbgpu.fit(images)")
    gpu.run("torch.cuda.set_per_process_memory_fraction(1.0)")
    assert gpu.value("f.confirmed") and 7 * GIB < gpu.value("f.predict(f.largest)") < 8 * GIB


@pytest.mark.cpu_torch
def test_on_the_cpu_it_is_an_estimate_from_small_runs(kernel):
    notebook = kernel()
    notebook.run(f"where = 'cpu'\n{MODELS}")
    reply = notebook.run("%%gpumem --fit n --within 16GB -v f\nimages(n)")
    assert "an estimate from the CPU" in reply.text and not notebook.value("f.confirmed")
    assert notebook.value("max(run.peak or 0 for run in f.runs)") < 200 * MIB
    assert notebook.value("f.predict(f.largest) <= 2**34 < f.predict(f.largest + 1)")
    notebook.run("with nbgpu.track_memory(lines=True) as m: images(200)")
    assert notebook.value("f.predict(200)") == pytest.approx(notebook.value("m.peak"), rel=0.02)


@pytest.mark.cupy
def test_cupy_within_a_card_beside_other_users_and_under_a_limit(cupy, kernel):
    cell = "a = take(100)\nb = take(3 * n)\ntake(n)\nprint('once')\ndisplay('a bar')"
    for _ in range(2):
        reply = cupy.run(f"%%gpumem --fit n -v f\n{cell}")
        assert cupy.value("f.confirmed, f.predict(1000)") == (True, 4100 * MIB)
        assert 76 * GIB < cupy.value("f.predict(f.largest)") < 79 * GIB
        assert "100 MiB is fixed, and each further item costs 4.0 MiB" in reply.text
        assert reply.text.count("once\n") == reply.text.count("a bar") == 1
        assert cupy.value("n, 'a' in globals(), held()") == (16, False, 0)

    for size, confirmed in ((16, True), (160, False)):
        cupy.run(f"%%gpumem --fit n --within {size}GB -v f\n{cell}")
        assert 0.93 * size * GIB < cupy.value("f.predict(f.largest)") < size * GIB
        assert cupy.value("f.confirmed") == confirmed

    cupy.machine.update(0, processes=[{"pid": 3900101, "mib": 60 << 10}])
    cupy.run(f"%%gpumem --fit n -v f\n{cell}")
    cupy.machine.update(0, processes=[])
    assert 17 * GIB < cupy.value("f.predict(f.largest)") < 19 * GIB
    assert cupy.value("[run.peak is None for run in f.runs].count(True)") == 1  # the warm-up

    limited = kernel(cupy.machine)
    limited.run(f"%gpu 0 --limit 4GB\n{CUPY}")
    assert "the limit on GPU 0" in limited.run(f"%%gpumem --fit n -v f\n{cell}").text
    assert limited.value("f.confirmed and 3.8 < f.predict(f.largest) / 2**30 <= 4")


@pytest.mark.cupy
@pytest.mark.parametrize(
    ("line", "cell", "words", "largest"),
    [
        ("", "take(5)", "does not depend on `n`", None),
        ("", "take(min(n, 300) * 10)", "cannot be predicted", None),
        ("", "take(500 if n % 4 else 100 + n)", "cannot be predicted", None),
        ("--within 1GB", "take(2000 + n)", "No value of `n` fits", 0),
        ("", "take(50_000 * n)", "`n = 1` is the largest", 1),
        ("", "assert n > 9\ntake(1000 * n)", "`n = 79` is the largest", 79),
        ("", "cupy.empty((n, n, n))", "A run confirmed it", 2180),
        ("--within 160GB", "cupy.empty(2 ** min(n, 40))", "Memory ran out at", None),
    ],
    ids=["constant", "levels off", "erratic", "none", "one", "least size", "cube", "exponential"],
)
def test_it_says_what_there_is_no_curve_for(cupy, line, cell, words, largest):
    assert words in cupy.run(f"%%gpumem --fit n {line} -v f\n{cell}").text
    assert cupy.value("f.largest, len(f.runs) <= 8") == (largest, True)


@pytest.mark.cupy
def test_a_peak_that_was_not_seen_is_not_called_constant(cupy):
    cupy.run("from concurrent.futures import ThreadPoolExecutor")
    reply = cupy.run("""
        %%gpumem --fit n
        a = take(5)
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: take(n).size)
    """)
    assert "does not depend" not in reply.text and "lower bounds" in reply.text


@pytest.mark.cupy
def test_after_running_out_it_keeps_the_largest_value_that_ran(cupy):
    cupy.run("""
        def scattered(n):  # it needs a little more than small runs show, and fails near the top
            take(10**6 if n > 78_000 else n + 100 * (n > 70_000) + 500 * (n > 74_000))
    """)
    cupy.run("f = nbgpu.fit(scattered)")
    assert cupy.value("f.confirmed, f.limit") == (True, "fragments")
    assert cupy.value("f.largest == max(run.size for run in f.runs if run.peak)")


@pytest.mark.cupy
def test_variables_come_back_after_an_error_and_after_ctrl_c(cupy):
    cupy.run("a = 'mine'")
    reply = cupy.fail("%%gpumem --fit n\na = take(n)\n1 / 0")
    assert reply.error_name == "ZeroDivisionError" and "nbgpu/" not in reply.traceback
    assert cupy.value("n, a, held()") == (16, "mine", 0)

    request = cupy.start("""
        %%gpumem --fit n
        a = take(n)
        if n > 16:
            open("large", "w").close()
            __import__("time").sleep(100)
    """)
    while not (cupy.folder / "large").exists():
        time.sleep(0.05)
    cupy.interrupt()
    assert cupy.finish(request).error_name == "KeyboardInterrupt"
    assert cupy.value("n, a, held()") == (16, "mine", 0)
    assert cupy.value("len(cupy.cuda.memory_hook.get_memory_hooks())") == 0


def test_a_workspace_between_two_close_runs_does_not_bend_the_curve():
    peaks = {2: 2, 20: 20, 240: 240, 250: 252}
    found = curves.curves({n: curves.Run(gib * GIB, {"a": gib * GIB}) for n, gib in peaks.items()})
    assert curves.predict(found, 100) == pytest.approx(100 * GIB, rel=0.02)
