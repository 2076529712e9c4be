"""`%gpumem free`, and the hint that points to it."""

import sys

import pytest

from nbgpu.units import GIB, MIB

SHARED = {"devices": [{"processes": [{"pid": 3900101, "mib": 10240}]}]}
LIBRARIES = {
    "cupy": (
        "import cupy\ndef take(gib): return cupy.empty(gib << 30, 'u1')",
        "cupy.get_default_memory_pool().free_all_blocks()",
    ),
    "torch": (
        "import torch\ndef take(gib): return torch.empty(gib << 28, device='cuda')",
        "torch.cuda.empty_cache()",
    ),
}
TRAIN = """
def train():
    activations = take(40)
    return take(40)
train()
"""
GHOSTS = """
import weakref
import numpy
class Thing:
    def __init__(self): self.array = numpy.empty(2**21, "u1")
ghosts = []
def make():
    thing = Thing()
    ghosts.append(weakref.ref(thing))
    return thing
"""
ALIVE = "[ghost() is not None for ghost in ghosts]"


@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in LIBRARIES]
)
def test_memory_returns_in_the_same_cell_after_running_out(kernel, machine, library):
    setup, usual_recipe = LIBRARIES[library]
    notebook = kernel(machine(SHARED))
    notebook.run(f"import gc, nbgpu\n{setup}\nweights = take(2)")

    hint = notebook.fail(TRAIN).text
    assert "other users and processes 10.0 GiB" in hint and hint.startswith("Largest holders")
    assert "the last traceback 40.0 GiB, `weights` 2.0 GiB" in hint
    assert "`%gpumem free` would return about 40.0 GiB" in hint

    notebook.run(f"gc.collect(); {usual_recipe}")
    assert notebook.value("nbgpu.memory_usage()[0].own") > 42 * GIB

    reply = notebook.run("%gpumem free -v freed\nafter = nbgpu.memory_usage()[0]")
    assert notebook.value("freed.returned, after.in_use, after.cached") == (40 * GIB, 2 * GIB, 0)
    assert notebook.value("after.own") < 3 * GIB
    assert "Returned 40.0 GiB" in reply.text and "`%debug` is gone" in reply.text

    # A small array cut from a large cached block keeps all of it.
    notebook.run("take(30); small = take(1)")
    text = notebook.run("%gpumem vars -v found").text
    assert "`small` pins 29.0 GiB" in text and "would return" not in text
    hint = notebook.fail("def f():\n    a, b = take(20), take(35)\n    take(70)\nf()").text
    assert "would return about 35.0 GiB" in hint and "`small` pins 29.0 GiB" in hint
    assert "Returned 35.0 GiB" in notebook.run("%gpumem free").text

    notebook.run("del small, weights\n%gpumem free\n%gpu auto --share --limit 1GB")
    assert "`--limit` caps each library's pool at 1.0 GiB" in notebook.fail("take(2)").text
    notebook.run("%gpu auto --share\ntake(2);")

    # Neither an imported get_ipython nor a logger, in a cell that awaits, takes the blame.
    notebook.run("""
        import asyncio, logging
        from IPython import get_ipython
        logging.basicConfig()
        logger = logging.getLogger("training")
    """)
    hint = notebook.fail(f"await asyncio.sleep(0){TRAIN}").text
    assert "--limit" not in hint and "holders: the last traceback 40.0 GiB.\n" in hint
    assert "Returned 40.0 GiB" in notebook.run("%gpumem free").text


@pytest.fixture(scope="module")
def _with_torch(module_kernel, module_machine):
    notebook = module_kernel(module_machine(SHARED))
    notebook.run(f"import gc\n{LIBRARIES['torch'][0]}\nkept = {{*globals(), 'kept'}}")
    return notebook


@pytest.fixture
def with_torch(_with_torch):
    """A kernel that earlier tests have left no variable, garbage or cache in."""
    _with_torch.run("""
        [globals().pop(name) for name in {*globals()} - kept if name[0] != "_"]
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch._C._cuda_clearCublasWorkspaces()
        %gpumem free
    """)
    return _with_torch


@pytest.mark.torch
def test_the_hint_says_why_and_counts_no_cache_that_cannot_return(with_torch):
    notebook = with_torch
    notebook.run("""
        weights = take(2).requires_grad_()
        def forward(x):
            while True:
                x = x.exp()
    """)
    assert notebook.fail("forward(weights)").text.splitlines() == [
        "In use: saved activations 64.0 GiB, weights 2.0 GiB, temporaries 2.0 GiB. "
        "Largest holders: the last traceback 66.0 GiB, `weights` 2.0 GiB.",
        "The traceback's largest locals: `x` in forward() 66.0 GiB with its graph.",
        "GPU 0 has 864 MiB free of 80.0 GiB: this kernel holds 68.4 GiB, "
        "other users and processes 10.0 GiB.",
        "A request for 2.0 GiB failed at line 4 in forward(), `x = x.exp()`.",
        "`%gpumem free` would return about 66.0 GiB. "
        "`%%gpumem --fit NAME` finds the largest batch size, or other variable, that fits.",
    ]
    again = notebook.fail("forward(weights)").text
    assert "holders: earlier tracebacks 66.0 GiB" in again and "--fit" not in again
    assert "Returned 66.0 GiB" in notebook.run("%gpumem free").text
    assert "would return" not in notebook.run("%gpumem vars").text


@pytest.mark.torch
def test_the_hint_names_fragmentation(with_torch):
    with_torch.run("""
        take(60)
        pieces = [take(6) for _ in range(10)]
        del pieces[::2]
    """)
    hint = with_torch.fail("take(20)").text
    assert hint.startswith("The pool is fragmented: its free 30.0 GiB had no piece large enough.")
    pin = "`pieces` pins 30.0 GiB of a pool's free space: its 30.0 GiB is cut from blocks of 60.0"
    assert pin in hint


@pytest.mark.torch
def test_garbage_is_not_called_cache(with_torch):
    notebook = with_torch
    notebook.run("""
        class Box:
            def __init__(self):
                self.data, self.me = take(4), self
        def fill(count):
            boxes = [Box() for _ in range(count)]
            gc.collect()  # which makes them old, so that no chance collection frees them
    """)
    notebook.run("fill(5)")
    text = notebook.run("%gpumem vars").text
    assert "Garbage held 20.0 GiB: dead `Box` objects" in text and "caches" not in text
    hint = notebook.fail("fill(10)\ntake(40)").text
    assert "Garbage held 40.0 GiB: dead `Box` objects" in hint and "--fit" not in hint


@pytest.mark.torch
def test_a_cycle_through_an_autograd_hook_is_named(with_torch):
    notebook = with_torch
    notebook.run("""
        w = take(1).requires_grad_()
        class Keeper:
            def __init__(self):
                self.kept = w * 2
                self.handle = self.kept.grad_fn.register_hook(lambda *_: self.kept)
        for _ in range(5):
            Keeper()
    """)
    text = notebook.run("%gpumem vars -v found").text
    assert notebook.value("found[0].name, found[0].size") == ("live Keeper objects", 5 * GIB)
    assert "hook on an autograd graph" in text and "would return" not in text
    assert "Largest holders: live Keeper objects 5.0 GiB" in notebook.run("%gpumem free").text
    listing = text.split("`")[-2]
    notebook.run(f"[keeper.handle.remove() for keeper in {listing}];")
    assert "Returned 5.0 GiB" in notebook.run("%gpumem free").text


@pytest.mark.torch
@pytest.mark.needs("transformers")
def test_a_trainer_is_explained_in_its_own_names(with_torch):
    notebook = with_torch
    notebook.run("import models\ntrainer = models.trainer(2, model=models.gpt2(2, 512))")
    notebook.run("trainer.train();")
    text = notebook.run("%gpumem vars trainer -v found").text
    assert notebook.value("[(p.name, p.roles[0][0]) for p in found if p.size > 99]") == [
        ("trainer.optimizer", "optimizer state"),
        ("trainer.model", "weights"),
    ]
    assert " 0 B" not in text and "Stopped early" not in notebook.run("%gpumem vars").text

    notebook.run("""
        class Wide(torch.nn.Linear):
            def forward(self, x, labels):
                logits = super().forward(x)
                return {"loss": logits.sum(), "logits": logits}
        trainer = models.trainer(model=Wide(8, 2**13))
        trainer.compute_metrics = lambda predictions: {}
        data = [{"x": torch.zeros(512, 8), "labels": torch.zeros(512).long()}] * 800
        torch.cuda.set_per_process_memory_fraction(0.03)
    """)
    hint = notebook.fail("trainer.evaluate(data)").text
    assert hint.startswith("The library caps its pool at 2.4 GiB")
    assert "largest locals: `all_preds` in " in hint and "evaluation_loop() " in hint
    assert "failed at trainer_pt_utils.py:" in hint and "line 1, `trainer.evaluate(data)`" in hint
    assert "eval_accumulation_steps" in hint and "--fit" not in hint


@pytest.mark.parametrize("reserved", [None, 60 * GIB], ids=["as TensorFlow", "as JAX"])
def test_what_stays_in_a_pool_is_not_called_returned(kernel, machine, reserved):
    notebook = kernel(machine("single"))
    notebook.run(f"""
        import nbgpu
        from nbgpu.frameworks import register
        from nbgpu.frameworks.pools import Pooled, PoolStats
        uuid = nbgpu.memory_usage()[0].uuid
        class Keeper(Pooled):
            def pools(self):
                return [PoolStats("Keeper", uuid, {GIB} * (1 + len(Out)), {reserved})]
        register(Keeper())
        "an output"
    """)
    assert notebook.run("%gpumem free -v freed").text.startswith("Freed 1.0 GiB, which its library")
    assert notebook.value("freed.returned, freed.usage[0].cached") == (0, reserved and 59 * GIB)


@pytest.mark.cupy
def test_running_out_twice_leaves_nothing_behind_either(kernel, machine):
    notebook = kernel(machine(SHARED))
    notebook.run(LIBRARIES["cupy"][0])
    notebook.fail(TRAIN)
    notebook.run("import json, sys\njson.kept_by_accident = sys.last_value")
    hint = notebook.fail(TRAIN).text
    assert "earlier tracebacks 40.0 GiB" in hint and "return about 40.0 GiB" in hint
    assert "Returned 40.0 GiB" in notebook.run("%gpumem free").text


@pytest.mark.parametrize("free", ["%gpumem free", "import nbgpu; print(nbgpu.free_memory())"])
def test_outputs_and_chained_tracebacks_die_in_the_same_cell(kernel, free):
    notebook = kernel(load=free.startswith("%"))
    notebook.run(GHOSTS)
    notebook.run("make()")
    notebook.run("make()")
    notebook.fail("""
        def inner():
            local = make()
            1 / 0
        def outer():
            local = make()
            try:
                inner()
            except ZeroDivisionError as error:
                raise ValueError from error
        outer()
    """)
    assert notebook.value(ALIVE) == [True] * 4
    reply = notebook.run(f"{free}\nprint({ALIVE})")
    assert str([False] * 4) in reply.stdout and "Dropped 2 cached outputs" in reply.text
    notebook.run("41 + 1")
    assert notebook.value("_, list(Out.values())") == (42, [42])


def test_no_variable_is_touched(kernel):
    notebook = kernel()
    notebook.run(GHOSTS)
    notebook.run("import sys; sys.modules['__mp_main__'] = sys.modules['__main__']")
    notebook.run("kept = make(); kept")
    notebook.run("_, _2, _99 = make(), make(), make()")
    notebook.fail("""
        def f():
            local = make()
            1 / 0
        errors = [[]]
        crowd = [(number, number) for number in range(2 * 10**6)]  # too many for a quick search
        try:
            f()
        except ZeroDivisionError as error:
            errors[0].append(error)
            raise
    """)
    notebook.run("%gpumem free")
    assert notebook.value(ALIVE) == [True] * 5
    assert notebook.value("[type(v).__name__ for v in (kept, _, _2, _99)]") == ["Thing"] * 4


def test_an_error_that_a_module_or_a_running_function_stored_keeps_its_locals(kernel):
    notebook = kernel()
    (notebook.folder / "helpers.py").write_text("errors = []")
    notebook.run(f"import helpers, json, nbgpu{GHOSTS}")
    notebook.fail("""
        def caught():
            local = make()
            try:
                1 / 0
            except ZeroDivisionError as error:
                return error
        helpers.errors.append(caught())
        json.kept_by_accident = caught()
        1 / 0
    """)
    notebook.run("%gpumem vars -v found")
    assert notebook.value("{each.name: each.size >> 20 for each in found}") == {
        "helpers.errors": 2,
        "earlier tracebacks": 2,
    }
    notebook.run(f"""
        def retry():
            error = caught()
            nbgpu.free_memory()
            return {ALIVE}
        alive = retry()
    """)
    assert notebook.value("alive") == [True, False, True]


def test_an_output_that_the_user_assigned_to_underscore_stays(kernel):
    notebook = kernel()
    notebook.run(f"{GHOSTS}model = make()")
    for assignment in ("_ = model", "%%time\n_, other = model, 1"):
        notebook.run("_ = get_ipython().displayhook._\nmodel")
        notebook.run(assignment)
        notebook.run("%gpumem free")
        assert notebook.value("_ is model")
    notebook.run("_ = get_ipython().displayhook._\nmake()")
    notebook.run("squares = [0 for _ in range(3)]")
    notebook.run(f"%gpumem free\nalive = {ALIVE}\nfor _ in range(3): pass")
    assert notebook.value("alive") == [True, False]
    notebook.run("import nbgpu\n_ = get_ipython().displayhook._\nmake()")
    notebook.run(f"[_, alive] = [nbgpu.free_memory(), {ALIVE}]")
    assert notebook.value("alive") == [True, False, False]


def test_after_an_error_it_walks_no_variable(kernel):
    notebook = kernel()
    notebook.run("""
        from nbgpu.holders import walk
        rows, visited, visit = [[n] for n in range(100_000)], [], walk.Walker._visit
        def counted(walker, batch, found):
            visited.append(any(each is rows for each in batch))
            visit(walker, batch, found)
        walk.Walker._visit = counted
    """)
    notebook.fail("1 / 0")
    assert "Dropped the last traceback" in notebook.run("%gpumem free").text
    assert not notebook.value("any(visited)")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_it_works_after_a_real_memory_error(script):
    text = script("""
        import resource, sys, nbgpu, psutil
        rows, free = [[n] for n in range(10**6)], nbgpu.free_memory
        limit = psutil.Process().memory_info().vms + 2**26
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        def fill():
            held = None
            for size in (2**20, 2**12):
                try:
                    while True:
                        held = held, bytes(size)
                except MemoryError as error:
                    sys.last_value = error
        fill()
        print(free().traceback_dropped, len(bytes(2**25)))
    """)
    assert text.split() == ["True", str(2**25)]


def test_a_suspended_generator_in_the_traceback_lives_on(kernel):
    notebook = kernel()
    notebook.fail("""
        import sys
        def batches():
            try:
                1 / 0
            except ZeroDivisionError as error:
                yield error
            yield "next batch"
        sys.loader = batches()
        raise next(sys.loader)
    """)
    notebook.run("%gpumem free")
    assert notebook.value("next(sys.loader)") == "next batch"


def test_with_nothing_to_free_it_claims_nothing(kernel, machine):
    text = kernel(machine("single")).run("%gpumem free").text
    assert text.startswith("Nothing came back.") and "%debug" not in text


@pytest.mark.cupy
def test_a_script_gets_its_cache_back(script, machine):
    code = "import cupy, nbgpu; cupy.empty(2**30, 'u1'); print(nbgpu.free_memory().returned)"
    assert int(script(code, machine("single"))) == GIB


@pytest.mark.cupy
def test_the_hint_sees_through_wrappers_tells_the_host_apart_and_can_be_turned_off(kernel, machine):
    notebook = kernel(machine(SHARED))
    notebook.run(LIBRARIES["cupy"][0])
    assert notebook.fail("take(75)").text.startswith("GPU 0 has")  # others hold most
    wrapped = "try:\n    take(100)\nexcept MemoryError as error:\n    raise {}"
    assert "GPU 0 has" in notebook.fail(wrapped.format("ValueError from error")).text
    assert "GPU 0 has" in notebook.fail(wrapped.format("MemoryError from None")).text
    notebook.run("cupy.get_default_memory_pool().set_limit(2**30)")
    assert "caps its pool at 1.0 GiB" in notebook.fail("take(2)").text
    assert "CPU has" in notebook.fail("bytearray(2**60)").text
    notebook.run("%config GpuMemMagic.hint = False")
    assert not notebook.fail("take(100)").displays


@pytest.mark.needs("ziglang")
def test_the_cpu_device_takes_part_in_all_of_it(kernel):
    notebook = kernel()
    notebook.run("""
        import numpy
        from nbgpu import kernels
        def take(mib): return kernels.to_device(numpy.zeros(mib << 20, "u1"))
        take(1);
    """)
    line = notebook.run("%%gpumem -v m\nx = take(8); take(32);").text
    assert notebook.value("m.delta, m.peak, m.exact") == (8 * MIB, 40 * MIB, True), line
    hint = notebook.fail("""
        def f():
            local = take(64)
            kernels.Generator().uniform(2**42)
        f()
    """).text
    assert "the last traceback 64.0 MiB, `x` 8.0 MiB" in hint
    notebook.run("%gpumem free -v freed")
    assert notebook.value("freed.returned") >= 64 * MIB
    assert notebook.value("freed.usage[0].in_use") == 8 * MIB
