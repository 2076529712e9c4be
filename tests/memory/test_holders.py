"""`%gpumem vars` and `memory_holders`. With no GPU the host is the device, and NumPy counts."""

import gc
import itertools
import sys
import tracemalloc
import weakref
from collections import namedtuple
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from nbgpu import UsageError, memory_holders
from nbgpu.frameworks import host_arrays
from nbgpu.holders import Roots, find_holders, walk
from nbgpu.holders.paths import path_to
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.units import GIB, MIB

SIZES = "{holder.name: holder.size for holder in found}"


def search(budget=60, **variables):
    return find_holders(Roots(variables), budget, [DeviceMemory("cpu", "cpu")])


@pytest.fixture
def host(monkeypatch):
    """Search the host, even on a machine with a GPU."""
    usage = SimpleNamespace(devices=[DeviceMemory("cpu", "cpu")])
    monkeypatch.setattr("nbgpu.holders.search.memory_usage", lambda: usage)
    monkeypatch.setattr("nbgpu.holders.parts.memory_usage", lambda: usage.devices)


@pytest.fixture
def work(monkeypatch):
    """Count the objects visited and the arrays sized, and make the clock follow that count."""
    counts = SimpleNamespace(visited=0, sized=0)
    visit, size = walk.Walker._visit, host_arrays.HostArrays.storages

    def counted_visit(walker, batch, *rest):
        counts.visited += len(batch)
        return visit(walker, batch, *rest)

    def counted_size(adapter, array):
        counts.sized += 1
        return size(adapter, array)

    monkeypatch.setattr(walk.Walker, "_visit", counted_visit)
    monkeypatch.setattr(host_arrays.HostArrays, "storages", counted_size)
    monkeypatch.setattr(walk, "thread_time", lambda: counts.visited / 1e6)
    return counts


@pytest.fixture(scope="module")
def on_cpu(module_kernel):
    notebook = module_kernel()
    notebook.run("import torch")
    return notebook


def sizes(found):
    return [(holder.name, holder.size) for holder in found]


def block(size=1000):
    return np.zeros(size, "u1")


def test_largest_first_with_shared_storage_counted_once():
    big = block(5000)
    found = search(batch=[block(), big[:10]], big=big, alias=big, nothing=[1, "a"])
    assert sizes(found) == [("big", 5000), ("batch", 1000), ("alias", 0)]
    assert (found[1].shared, found[1].shared_with, found.total) == (5000, ("big",), 6000)


def test_a_view_is_charged_for_all_that_it_keeps_alive():
    assert sizes(search(tip=block(5000)[:1])) == [("tip", 5000)]


def test_it_looks_inside_containers_objects_and_cycles():
    class Slotted:
        __slots__ = ("held",)

    def closure(array):
        return lambda: array

    slotted, cycle, objects = Slotted(), [block()], np.empty(1, object)
    slotted.held, objects[0] = block(), block()
    cycle.append(cycle)
    deep = block()
    for _ in range(5000):
        deep = [deep]
    roots = {
        "slotted": slotted,
        "cycle": cycle,
        "deep": deep,
        "nested": {"a": ({"b": [block()]},)},
        "closure": closure(block()),
        "generator": (array for array in [block()]),
    }
    assert dict(sizes(search(**roots))) == dict.fromkeys(roots, 1000)
    assert sizes(search(objects=objects)) == [("objects", 1000 + objects.nbytes)]


def test_it_runs_none_of_the_users_code(host):
    calls = []

    def trap(*arguments):
        calls.append(arguments)
        raise AssertionError

    names = "getattribute getattr repr str iter len eq hash bool instancecheck subclasscheck"
    traps = {f"__{name}__": trap for name in names.split()}
    properties = dict.fromkeys(("__class__", "nbytes", "base", "flags", "dtype"), property(trap))
    meta = type("Meta", (type,), traps)
    holder, listing = (meta("Hostile", (base,), traps | properties)() for base in (object, list))
    object.__setattr__(holder, "array", block())
    list.append(listing, block())
    array = type("Array", (np.ndarray,), traps | properties)(1000, "u1")
    found = search(holder=holder, listing=listing, array=array)
    variables = {"all": {"a": holder, 2: listing, 3: array}}
    names = "all", "all['a']", "all['a'].array", "all[2]", "all[2][-1]", "all[3]"
    totals = [memory_holders(variables, name=name).total for name in names]
    assert totals == [3000] + [1000] * 5
    with pytest.raises(UsageError, match="A property would run your code"):
        memory_holders(variables, name="all['a'].nbytes")
    assert (found.total, len(found), len(calls)) == (3000, 3, 0)


@pytest.mark.parametrize("item", [int, lambda n: (n, [n]), lambda _: block(1)])
def test_the_budget_bounds_the_work_and_the_memory_for_a_huge_container(work, item):
    state = {"rows": list(map(item, range(300_000))), "weights": [block()]}
    search()  # imports what it needs
    tracemalloc.start()
    found = search(budget=0.01, state=state, later=[block(2000)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert work.visited < 15_000 and found.unfinished == ("state",)
    assert peak < MIB + 1200 * work.sized  # a copy of the list alone would take 2.3 MiB
    assert dict(sizes(found))["later"] == 2000 and found.total >= 3000


def test_arrays_that_many_lists_share_are_sized_once_and_within_the_budget(work):
    arrays = [block(1) for _ in range(2000)]
    lists = {f"list{number}": list(arrays) for number in range(100)}
    found = search(budget=0.3, **lists)
    assert (work.sized, found[0].name, found[0].size, found.unfinished) == (2000, "list0", 2000, ())
    assert work.visited < 310_000 and found[1].shared == 2000
    assert not found.sharing_complete and "Others may share" in str(found)
    assert len(search(**lists)) == 100


def test_it_says_when_it_stopped_early_and_still_searches_the_rest():
    found = search(budget=0, huge=[[n] for n in range(50_000)], later={"a": [block()]})
    assert (found.unfinished, sizes(found)) == (("huge",), [("later", 1000)])
    assert "Stopped early in huge" in str(found)


def test_a_search_that_stops_early_keeps_nothing_alive(cleanup):
    cleanup.callback(gc.enable)
    gc.disable()
    rows = [block(1)] * 5000
    ghost = weakref.ref(rows[0])
    assert search(budget=0, rows=rows).unfinished
    del rows
    assert ghost() is None and not gc.isenabled()


def test_many_ways_into_one_large_graph_do_not_use_up_the_budget(work):
    figure = [[] for _ in range(20_000)]
    for part in figure:
        part.append(figure)
    axes = {f"axes{n}": figure[n] for n in range(40)}
    found = search(budget=0.6, figure=figure, **axes, last=[block()])
    assert (found.unfinished, found.sharing_complete, sizes(found)) == ((), True, [("last", 1000)])
    assert work.visited < 50_000


def test_a_container_that_changes_meanwhile_is_called_unfinished(monkeypatch):
    growing, ticks = dict.fromkeys(range(5000)), itertools.count()
    monkeypatch.setattr(walk, "thread_time", lambda: growing.setdefault(-next(ticks) - 1, 0))
    assert search(growing=growing).unfinished == ("growing",)


def test_a_modules_globals_are_named_and_not_promised_back(monkeypatch):
    module, kept, mine = ModuleType("helpers"), block(2 * MIB), block(MIB)
    module.__file__, module.cache = "/project/helpers.py", {"kept": kept, "mine": mine}
    module.Pool = type("Pool", (), {"__module__": "helpers", "spare": [block(3 * MIB)]})
    monkeypatch.setitem(sys.modules, "helpers", module)
    roots = Roots({"mine": mine}, outputs=[kept], modules=True)
    found = find_holders(roots, 60, [DeviceMemory("cpu", "cpu")])
    assert [each for each in sizes(found) if each[0].startswith(("helpers", "mine", "the"))] == [
        ("helpers.Pool.spare", 3 * MIB),
        ("helpers.cache", 2 * MIB),
        ("mine", MIB),
    ]
    assert found.freeable == 0


def test_garbage_is_named_and_then_collected(cleanup):
    class Ring:
        def __init__(self):
            self.me, self.array = self, block(2 * MIB)

    gc.collect()
    cleanup.callback(gc.enable)
    gc.disable()
    ghost = weakref.ref(Ring().array)
    found = find_holders(Roots({}, modules=True), 1, [DeviceMemory("cpu", "cpu")])
    assert ("dead Ring objects", 2 * MIB) in sizes(found) and found.leftovers == 2 * MIB
    assert ghost() is None and not gc.garbage and not gc.get_debug()


def test_a_variable_opens_by_attribute_and_key(host):
    class Slotted:
        __slots__ = ("empty", "held")

    slotted, shared = Slotted(), block(500)
    slotted.held = block(3000)
    pair = namedtuple("Pair", "left right")(block(200), block(100))
    run = SimpleNamespace(slotted=slotted, cache={"a b": pair, (1, 2): [shared]}, again=[shared])
    run.hook = SimpleNamespace(owner=run)

    def parts(name):
        return sizes(memory_holders({"run": run, "key": "a b", "other": shared}, name=name))

    assert parts("run") == [("run.slotted", 3000), ("run.cache", 800), ("run.again", 0)]
    assert parts("run.cache") == [("run.cache['a b']", 300), ("run.cache[(1, 2)]", 500)][::-1]
    assert parts("run.cache[key]") == [("run.cache[key].left", 200), ("run.cache[key].right", 100)]
    assert parts('run.cache["a b"][-1]') == [("run.cache['a b'][-1]", 100)]
    assert parts("run.slotted") == [("run.slotted.held", 3000)]
    assert parts("run.hook") == []

    many = memory_holders({"many": [block(1) for _ in range(1500)]}, name="many", budget=60)
    assert (sizes(many)[0], many.total) == (("the rest of many", 500), 1500)
    wrapped = {"x": SimpleNamespace(only={"<b>$1$": block(), "b": block()})}
    found = memory_holders(wrapped, name="x")
    assert [part.name for part in found] == ["x.only['<b>$1$']", "x.only['b']"]
    assert "<b>$1" not in found._repr_html_()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("cahce", "no variable called 'cahce'. Did you mean `cache`"),
        ("cache['x']", "`cache` stores no item 'x'"),
        ("cache['k'][-3]", "stores no item -3"),
        ("cache.clear()", "would run code"),
        ("cache[print(1)]", "must be a number or a string"),
        ("cache['k'][:1]", "must be a number or a string"),
        ("cache[", "is not a name"),
        ("", "is not a name"),
        (5, "Give the name as text"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(name, said):
    with pytest.raises(UsageError, match=said):
        memory_holders({"cache": {"k": [block()]}}, name=name)


def test_names_stay_text():
    found = search(**{"<img src=x>\x1b[2J": block()})
    assert "<img" not in found._repr_html_() and "\x1b" not in str(found)


def test_a_namespace_must_be_a_mapping():
    with pytest.raises(UsageError, match="mapping such as globals"):
        memory_holders([block()])


def test_looking_keeps_nothing_alive(kernel):
    notebook = kernel()
    notebook.run("import gc, weakref, numpy\n%gpumem")
    notebook.run("x = numpy.zeros(1000); ghost = weakref.ref(x); gc.disable()")
    notebook.fail("bytearray(2**60)")
    notebook.run("%gpumem vars")
    notebook.run("%%gpumem\nx.sum();")
    notebook.run("del x")
    assert notebook.value("ghost() is None")


@pytest.mark.cupy
def test_cupy_arrays_and_what_only_the_shell_holds(kernel, machine):
    notebook = kernel(machine("single"))
    notebook.run("""
        import cupy, numpy, sys, types
        sys.modules["__mp_main__"] = sys.modules["__main__"]  # as importing PyTorch leaves it
        def take(gib): return cupy.empty(gib << 30, "u1")
        class Shown:
            def __init__(self, array): self.array = array
        x, on_host = take(2), numpy.zeros(10**6)
        state = types.SimpleNamespace(parts=[x[:5], take(1)])
        cupy.hidden = take(5)
        workspace = cupy.cuda.alloc(6 << 30).mem  # which is no array
    """)
    notebook.run("Shown([take(3), x])")
    notebook.fail("def f():\n    local = take(4)\n    1 / 0\nf()")
    reply = notebook.run("%gpumem vars --budget 1m -v found")
    assert list(notebook.value(SIZES).items()) == [
        ("cupy.hidden", 5 * GIB),
        ("the last traceback", 4 * GIB),
        ("the output cache", 3 * GIB),
        ("x", 2 * GIB),
        ("state", GIB),
    ]
    assert "shares another 2.0 GiB with x" in reply.text and "6.0 GiB more is in use" in reply.text
    assert "would return at most 7.0 GiB" in reply.text

    notebook.run("""
        from ipywidgets import interact
        def explore():
            data = take(4)
            interact(lambda n: data.size and None, n=3)
        for _ in range(3):
            explore()
    """)
    reply = notebook.run("%gpumem vars -v found")
    assert notebook.value("found[0].name, found[0].size") == (
        "ipywidgets.widgets.widget._instances",
        12 * GIB,
    )
    assert "until you call its `close()`" in reply.text


@pytest.mark.torch
@pytest.mark.cupy
def test_torch_modules_gradients_optimizer_state_and_borrowed_memory(kernel, machine):
    notebook = kernel(machine("single"))
    notebook.run("""
        import cupy, torch
        model = torch.nn.Sequential(torch.nn.Linear(2048, 2048, bias=False, device="cuda"))
        model[0].weight.grad = torch.empty_like(model[0].weight)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.step()
        derived, on_host = model[0].weight[:5], torch.zeros(10**6)
        del derived
        lender = cupy.empty(2**22, "f4")
        borrower = [torch.as_tensor(lender[100:], device="cuda")]

        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **options):
                raise SystemExit
        loud = torch.empty(2**20, device="cuda").as_subclass(Loud)
        inner = model[0].weight * 2
    """)
    reply = notebook.run("%gpumem vars -v found")
    expected = {"model": 32, "optimizer": 32, "lender": 16, "inner": 16, "loud": 4, "borrower": 0}
    assert notebook.value(SIZES) == {name: size * MIB for name, size in expected.items()}
    assert "shares another 32.0 MiB with model" in reply.text and not reply.stderr


@pytest.mark.torch
def test_a_loss_is_charged_for_its_graph_but_not_for_the_weights(kernel, machine):
    notebook = kernel(machine("single"))
    notebook.run("""
        import torch
        from torch.autograd.graph import saved_tensors_hooks
        class Stash(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x.clone())
                context.mask = x.clone()
                return x.clone()
        losses, unpacked = [], []
        model = [torch.empty(2**22, device="cuda", requires_grad=True)]
        def loss_of(x):
            with saved_tensors_hooks(lambda t: [t.detach()], unpacked.append):
                x = x.exp()
            return Stash.apply(x).sin()[: 2**18].clone()
        losses += [loss_of(model[0]), loss_of(model[0])]
        loss = losses[-1]
        padded = [torch.empty(2**22 - 2**17, device="cuda") for _ in range(10)]
    """)
    reply = notebook.run("%gpumem vars -v found")
    expected = {"padded": 155, "loss": 65, "losses": 65, "model": 16}
    assert notebook.value(SIZES) == {name: size * MIB for name, size in expected.items()}
    assert "activations 64.0 MiB, other 1.0 MiB; shares another 16.0 MiB with model" in reply.text
    assert notebook.value("found.elsewhere, unpacked") == (0, [])


@pytest.mark.cpu_torch
def test_any_pytorch_shows_what_losses_hold_and_runs_no_hook(on_cpu):
    notebook = on_cpu
    notebook.run("""
        from torch.autograd.graph import saved_tensors_hooks
        from torch.utils.checkpoint import checkpoint
        w, ran = torch.ones(2**20, requires_grad=True), []
        def block(x):
            ran.append("forward")
            return x.exp().exp()
        losses = [block(w).sum() for _ in range(3)]
        class Stash(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x + 1, None)
                return x.sum()
        stashed, spent = Stash.apply(w), block(w).sum()
        torch.autograd.grad(spent, w)
        with saved_tensors_hooks(torch.Tensor.detach, lambda x: ran.append("unpack") or x):
            hooked = w.exp().sum()
        checkpointed = checkpoint(block, w.exp(), use_reentrant=False).sum()
        ran.clear()
    """)
    text = notebook.run("%gpumem vars -v found").text
    graphs = notebook.value("{h.name: (h.size >> 20, bool(h.unsized)) for h in found}")
    assert (graphs["losses"], graphs["spent"]) == ((24, False), (0, False))
    assert graphs["stashed"] == (4, False)
    hidden = notebook.value("bool(torch.__version__ < '2.10')")
    assert graphs["hooked"] == ((0, True) if hidden else (4, False))
    assert graphs["checkpointed"] == (4, hidden)
    assert ("at least 4 B" in text, "Not counted" in text) == (hidden, hidden)
    assert notebook.value("ran") == []
    notebook.run("(sum(losses) + hooked + checkpointed).backward()\ndel w, losses")


@pytest.mark.cpu_torch
def test_a_trainer_opens_into_weights_gradients_optimizer_state_and_activations(on_cpu):
    notebook = on_cpu
    notebook.run("""
        import types
        from torch import nn
        layers = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 1024, bias=False))
        layers.register_buffer("mask", torch.ones(2**16))
        layers[0].requires_grad_(False)
        trainer = types.SimpleNamespace(optimizer=torch.optim.AdamW(layers[1].parameters()))
        trainer.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 5)
        trainer.model, x = layers, torch.ones(4096, 512)
        layers(x).sum().backward()
        trainer.optimizer.step()
        trainer.losses = [layers(x).sum() for _ in range(2)]
    """)

    def roles(name):
        notebook.run(f"%gpumem vars {name} -v found")
        return notebook.value(
            "{part.name: {role: round(size / 2**20, 2) for role, size in part.roles if size > 99}"
            " for part in found if part.size}"
        )

    assert roles("trainer") == {
        "trainer.losses": {"saved activations": 16},
        "trainer.optimizer": {"optimizer state": 4},
        "trainer.model": {"weights": 3, "gradients": 2, "other": 0.25},
    }
    assert roles("trainer.model") == {
        "trainer.model[1]": {"weights": 2, "gradients": 2},
        "trainer.model[0]": {"weights": 1},
        "trainer.model.mask": {"other": 0.25},
    }
    assert roles("trainer.losses")["trainer.losses[1]"] == {"saved activations": 8}
    assert notebook.value("found.total >> 20, found.weights_reached >> 20") == (16, 4)
    assert "Not counted: 4.0 MiB of a model's weights" in notebook.value("str(found)")
    assert roles("layers[-1].weight.grad") == {"layers[-1].weight.grad": {"gradients": 2}}
    assert roles("trainer.optimizer.state")["trainer.optimizer.state[<Parameter 0>]"] == {
        "optimizer state": 4
    }
    reply = notebook.run("%gpumem vars trainer")
    headline = "`trainer` holds 25.3 MiB on CPU. By role: saved activations 16.0 MiB, optimizer"
    assert reply.text.startswith(headline) and not reply.stderr
    assert "one variable at a time" in notebook.fail("%gpumem vars trainer x").traceback


@pytest.mark.needs("jax")
def test_jax_arrays_are_found_and_not_kept_alive(script):
    text = script("""
        import gc, weakref, jax, nbgpu
        from jax._src import xla_bridge
        nbgpu.memory_holders()
        print(xla_bridge.backends_are_initialized())
        x = jax.numpy.ones(2**18)
        params = {"layer": [x, jax.numpy.ones(2**19)], "gone": jax.numpy.ones(2**20)}
        params["gone"].delete()
        print([(holder.name, holder.size >> 20) for holder in nbgpu.memory_holders()])
        gc.disable()
        ghost = weakref.ref(x)
        del x, params
        print(ghost())
        x = jax.numpy.ones(2**18)
        del jax._src.array.ArrayImpl
        print(nbgpu.memory_holders())
    """)
    *found, moved = text.splitlines()
    assert found == ["False", "[('params', 2), ('x', 1)]", "None"]
    assert moved.startswith("The arrays of JAX could not be searched: AttributeError")


def test_the_path_to_a_leak_ends_at_the_container_that_grows(monkeypatch):
    net = SimpleNamespace(weights=block(), log={"kept": [block() for _ in range(4)]})
    module = ModuleType("helpers")
    module.__file__, module.history = "/project/helpers.py", [block(), block()]
    monkeypatch.setitem(sys.modules, "helpers", module)
    net.owner = trainer = SimpleNamespace(net=net)
    namespace = {"_": net, "net": net, "trainer": trainer, "last": net.log["kept"][-1]}

    def path(arrays):
        return path_to([array.ctypes.data for array in arrays], "cpu", namespace, 60)

    assert path(net.log["kept"]) == path(net.log["kept"][:1]) == "net.log['kept']"
    assert (path(module.history), path([block()])) == ("helpers.history", None)
