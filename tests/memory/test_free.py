"""`%gpumem free`, and the hint that points to it."""

import re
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
    assert "other users and processes 10.0 GiB" in hint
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
    assert "--limit" not in hint and "holders: the last traceback 40.0 GiB. " in hint
    assert "Returned 40.0 GiB" in notebook.run("%gpumem free").text


@pytest.mark.torch
def test_the_hint_counts_a_forward_passs_graph_and_no_cache_that_cannot_return(kernel, machine):
    notebook = kernel(machine(SHARED))
    notebook.run(f"{LIBRARIES['torch'][0]}\ntake(3)[:0].shape\nweights = take(2).requires_grad_()")
    hint = notebook.fail("""
        def forward(x):
            while True:
                x = x.exp()
        forward(weights)
    """).text
    assert "the last traceback 64.0 GiB, `weights` 2.0 GiB" in hint
    assert "would return about 64.0 GiB" in hint
    assert "Returned 64.0 GiB" in notebook.run("%gpumem free").text
    assert "would return" not in notebook.run("%gpumem vars").text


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
@pytest.mark.parametrize("most_scanned", [10**9, 0], ids=["a small heap", "a huge heap"])
def test_running_out_twice_leaves_nothing_behind_either(kernel, machine, most_scanned):
    notebook = kernel(machine(SHARED))
    notebook.run(LIBRARIES["cupy"][0])
    notebook.run("from nbgpu.holders import leftovers")
    notebook.run(f"leftovers._MOST_SCANNED = {most_scanned}")
    notebook.fail(TRAIN)
    notebook.run("import json, sys\njson.kept_by_accident = sys.last_value")
    hint = notebook.fail(TRAIN).text
    if not most_scanned:  # only the modules lead to it then, which may take longer than a hint
        hint = notebook.run("%gpumem vars --budget 1m").text
    assert re.search("earlier tracebacks +40.0 GiB", hint) and "return about 40.0 GiB" in hint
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
    notebook = kernel(machine("single"))
    notebook.run(LIBRARIES["cupy"][0])
    wrapped = "try:\n    take(100)\nexcept MemoryError as error:\n    raise {}"
    assert "GPU 0 has" in notebook.fail(wrapped.format("ValueError from error")).text
    assert "GPU 0 has" in notebook.fail(wrapped.format("MemoryError from None")).text
    assert notebook.fail("bytearray(2**60)").text.startswith("CPU has")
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
