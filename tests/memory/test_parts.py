"""`%%gpumem --lines` on models: what the peak is made of, and what leaks."""

import pytest

from nbgpu.analysis import leaks
from nbgpu.units import GIB, MIB

SETUP = """
import gc, nbgpu, models, torch
from torch import nn
net = models.ConvNet(32).to(where)
optimizer = torch.optim.AdamW(net.parameters())
def step(batch=8):
    images = torch.zeros(batch, 3, 34, 34, device=where)
    net(images).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
step()
"""
FIRST_OUTPUT = 8 * 32 * 32 * 32 * 4
KEEP = "hook = net.blocks[0][0].register_forward_hook(lambda _, x, y: net.kept.append(y.detach()))"
GPT = """
from transformers import GPT2Config, GPT2LMHeadModel
sizes = dict(vocab_size=8192, n_layer=2, n_embd=128, n_head=2, bos_token_id=None, eos_token_id=None)
gpt = GPT2LMHeadModel(GPT2Config(**sizes, attn_implementation="eager")).cuda()
adam = torch.optim.AdamW(gpt.parameters())
def learn():
    tokens = torch.zeros(64, 128, dtype=torch.long, device="cuda")
    gpt(tokens, labels=tokens).loss.backward()
    adam.step()
    adam.zero_grad()
learn()
"""


@pytest.fixture(scope="module")
def gpu(module_kernel, module_machine):
    notebook = module_kernel(module_machine("single"))
    notebook.run(f"where = 'cuda'\n{SETUP}")
    return notebook


@pytest.fixture(scope="module")
def cpu(module_kernel):
    notebook = module_kernel()
    notebook.run(f"where = 'cpu'\n{SETUP}")
    return notebook


@pytest.fixture(
    params=[
        pytest.param("gpu", marks=pytest.mark.torch),
        pytest.param("cpu", marks=pytest.mark.cpu_torch),
    ]
)
def notebook(request):
    return request.getfixturevalue(request.param)


def test_the_parts_add_up_and_name_their_layer_line_and_shape(notebook):
    weights = notebook.value("sum(each.nbytes for each in net.parameters())")
    for _ in range(2):
        reply = notebook.run("%%gpumem --lines -v m\nfor _ in range(4):\n    step()")
        roles, peak = notebook.value("dict(m.roles), m.peak")
        assert sum(roles.values()) == notebook.value("sum(p.size for p in m.at_peak)") == peak
        assert roles["weights"] == pytest.approx(weights, abs=8192)
        assert roles["optimizer"] == pytest.approx(2 * weights, abs=16384)
        assert notebook.value("m.exact, m.phase, m.steps, m.growth") == (True, "backward", 4, 0)
        fields = "p.size, p.role, p.shape, p.dtype, p.function, p.file.endswith('models.py')"
        found = notebook.value(f"[({fields}) for p in m.at_peak if p.layer == 'blocks.0.0']")
        assert found == [(FIRST_OUTPUT, "activations", (8, 32, 32, 32), "float32", "forward", True)]
        layers = notebook.value("{each.name: each.size for each in m.layers}")
        assert layers["blocks.0"] == sum(layers[f"blocks.0.{n}"] for n in range(3))
        assert ("cuBLAS's workspace" in reply.text) == bool(notebook.machine)
        assert "in backward at line 9 in step()" in reply.text and "Checkpoint" in reply.text


def test_a_leak_has_its_size_layer_holder_and_end(notebook):
    for steps in (6, 40):
        notebook.run(f"net.kept = []\n{KEEP}")
        reply = notebook.run(f"%%gpumem --lines -v m\nfor _ in range({steps}): step()")
        notebook.run("hook.remove(); del net.kept")
        found = notebook.value("m.growth, m.leak.layer, m.leak.holder, m.leak.line.function")
        assert found == (FIRST_OUTPUT, "blocks.0.0", "net.kept", "forward")
        assert "keeps 1.0 MiB" in reply.text and "Checkpoint" not in reply.text
        if notebook.machine:
            assert notebook.value("m.leak.steps_left") == pytest.approx(79 * GIB / MIB, rel=0.02)


def test_a_leak_is_traced_in_batches_of_varying_size(notebook):
    notebook.run("""
        class Keeper(nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                self.kept.append(y.detach())
                return y * 2
        keeper = Keeper(256, 256).to(where)
        keeper.kept = []
    """)
    notebook.run("""
        %%gpumem --lines --steps 20:25 -v m
        for n in range(40):
            x = torch.zeros(100 + n * 37 % 101, 256, device=where)
            keeper(x).sum().backward()
    """)
    assert notebook.value("m.leak.line.function, m.leak.holder") == ("forward", "keeper.kept")
    notebook.run("del keeper, x")


def test_graphs_that_no_backward_pass_frees_are_activations(notebook):
    notebook.run("losses, x = [], torch.zeros(8, 3, 34, 34, device=where)")
    reply = notebook.run("%%gpumem --lines -v m\nfor _ in range(60): losses.append(net(x).sum())")
    assert notebook.value("m.leak.holder, len(m.detailed) < 60") == ("losses", True)
    assert notebook.value("m.roles['activations'] > 0.95 * m.delta") and "no_grad" in reply.text
    notebook.run("del losses, x")


@pytest.mark.torch
def test_running_out_in_the_first_forward_pass_blames_the_activations(gpu):
    gpu.run("deep = nn.Sequential(*(nn.GELU() for _ in range(12)))")
    gpu.fail("%%gpumem --lines -v m\ndeep(torch.empty(2**31, device=where, requires_grad=True))")
    assert gpu.value("m.roles['activations']") >= 56 * GIB
    gpu.run("%gpumem free")


def test_warm_up_and_batches_of_varying_size_are_no_leak(notebook):
    for sizes in ("range(2, 9)", "[2 + n * 7 % 11 for n in range(40)]"):
        notebook.run("optimizer.state.clear()")
        notebook.run(f"%%gpumem --lines -v m\nfor size in {sizes}: step(size)")
        assert notebook.value("m.growth, m.leak") == (0, None)
    notebook.run("%%gpumem --lines -v m\nx = torch.zeros(9, device=where)")
    assert notebook.value("m.growth, m.step") == (None, None)


def test_following_keeps_no_array_alive(notebook):
    notebook.run("""
        class Learner:
            def fit(self):
                for _ in range(150):
                    out = wide(torch.zeros(256, 2, device=where))
                    out.sum().backward()
                    nbgpu.step()
                gc.collect()
                tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
                return sum(each.shape == out.shape for each in tensors)
        wide = nn.Linear(2, 777).to(where)
    """)
    notebook.run("%%gpumem --lines -q -v m\nalive = Learner().fit()")
    assert notebook.value("alive, len(m.detailed) < 150") == (1, True)
    notebook.run("del wide")


def test_stacked_with_a_trace_both_answers_are_whole(notebook):
    cell = "for _ in range(4): step()"
    notebook.run(f"%%gpumem --lines -v alone\n{cell}")
    magics = ["%%gpumem --lines -v m", "%%gputime --trace -v t"]
    for order in (magics, magics[::-1]):
        notebook.run("\n".join([*order, cell]))
        assert notebook.value("m.roles == alone.roles, m.layers == alone.layers") == (True, True)
        assert notebook.value("m.exact, t.trace.steps.count") == (True, 4)
        assert notebook.value("any(each.backward for each in t.trace.layers)")


@pytest.mark.cpu_torch
def test_a_compiled_model_compiles_nothing_more(cpu):
    cpu.run("""
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward
        compiled = torch.compile(nn.Linear(512, 512), fullgraph=True, backend=backend)
        x = torch.zeros(512, 512)
    """)
    for _ in range(2):
        cpu.run("%%gpumem --lines -v m\nfor _ in range(3): compiled(x).sum().backward()")
        assert cpu.value("len(graphs)") == 1 and cpu.value("m.peak - m.devices[0].start") >= MIB
    cpu.run("del compiled, x")


@pytest.mark.torch
def test_a_peak_in_a_late_step_is_found_and_can_be_taken_apart(gpu):
    gpu.run("import time\nsizes = [4] * 80; sizes[69] = 256")
    cell = "%%gpumem --lines -v m\nfor size in sizes: time.sleep(0.02 * (size > 4)); step(size)"
    for earlier in ("torch.cuda.reset_peak_memory_stats()", "step(512)"):  # a record, and none
        gpu.run(earlier)
        reply = gpu.run(cell)
        assert gpu.value("m.step, m.exact") == (70, True) and "`--steps 70`" in reply.text
    gpu.run("%%gpumem --lines --steps 70 -v again\nfor size in sizes: step(size)")
    assert gpu.value("again.step, again.phase, again.peak == m.peak") == (70, "backward", True)
    assert gpu.value("{each.number for each in again.at_peak if each.role == 'weights'}") == {None}
    assert gpu.value("again.roles['activations'] > m.peak / 2 > m.roles['activations']")


@pytest.mark.torch
def test_fragmentation_is_named_only_when_it_is_the_cause(gpu):
    gpu.run("def take(gib): return torch.empty(gib << 28, device='cuda')")
    assert "Fragmentation" not in gpu.fail("%%gpumem --lines\ntake(90)").text
    gpu.run("take(60)\npieces = [take(10) for _ in range(6)]\ndel pieces[::2]")
    reply = gpu.fail("%%gpumem --lines -v m\ntake(25)")
    assert gpu.value("m.fragments") == pytest.approx(30 * GIB, rel=0.01)
    assert "Fragmentation" in reply.text and "expandable_segments" in reply.text
    gpu.run("del pieces\n%gpumem free")


@pytest.mark.torch
@pytest.mark.needs("transformers")
def test_a_language_models_roles_are_those_of_pytorchs_own_tracker(gpu):
    gpu.run(GPT)
    gpu.run("""
        from torch.distributed._tools.mem_tracker import MemTracker
        theirs = MemTracker()
        theirs.track_external(gpt, adam)
        with theirs:
            learn()
        peak = theirs.get_tracker_snapshot("peak")[torch.device("cuda", 0)]
        torch.cuda.reset_peak_memory_stats()
    """)
    theirs = gpu.value("{getattr(role, 'value', role): size for role, size in peak.items()}")
    reply = gpu.run("%%gpumem --lines -v m\nlearn()")
    assert gpu.value("m.peak == torch.cuda.max_memory_allocated()")
    names = {"weights": "Parameter", "optimizer": "Optstate", "gradients": "Gradient"}
    for ours, name in (names | {"activations": "Activation", "temporary": "Temp"}).items():
        assert gpu.value("m.roles")[ours] == pytest.approx(theirs[name], abs=MIB)
    assert "768 MiB is logits" in reply.text and "2 × NewGELUActivation" in reply.text

    reply = gpu.run("%%gpumem --lines -v m\nmodels.generate(gpt.eval(), 40);")
    # Two layers each keep a key and a value of 128 floats for each token.
    assert gpu.value("m.growth, m.steps") == (pytest.approx(2 * 2 * 128 * 4, rel=0.02), 40)
    assert "as a cache does" in reply.text and "reads any prompt" in reply.text
    # Above 1 MiB, a block's rounding is more than many tokens add.
    gpu.run("""
        %%gpumem --lines -v m
        prompts = torch.ones(16, 200, dtype=torch.long, device=where)
        gpt.generate(prompts, max_new_tokens=20, do_sample=False, **models.ending(220));
    """)
    assert gpu.value("m.growth") == pytest.approx(16 * 2 * 2 * 128 * 4, rel=0.02)
    gpu.run("del gpt, adam, theirs")


@pytest.mark.parametrize(
    ("levels", "rise"),
    [
        ([0, 50, *range(100, 190, 3)], 3),
        ([0, 50, *[100] * 30], 0),
        ([*[100] * 15, *[900] * 15], 0),
        ([*range(0, 100, 10), *[100] * 20], 0),
        ([0, 1, 2], None),
    ],
    ids=["steady", "warm-up", "one jump", "a buffer that fills", "too short"],
)
def test_only_an_even_rise_is_growth(levels, rise):
    assert leaks.slope(list(enumerate(levels, 1))) == rise
