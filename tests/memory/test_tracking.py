"""`%%gpumem`, `%gpumem track` and `track_memory`."""

import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbgpu import UsageError, track_memory
from nbgpu.analysis.ledger import Ledger, Levels
from nbgpu.frameworks.pools import PoolStats
from nbgpu.units import GIB, MIB

CUPY = "import cupy, nbgpu\ndef take(gib): return cupy.empty(gib << 30, 'u1')"
TORCH = """
import nbgpu, torch
from torch.cuda import memory
def take(gib): return torch.empty(gib << 28, device="cuda")
recording = torch._C._cuda_isHistoryEnabled
"""
FIGURES = "m.delta, m.peak, m.exact"


@pytest.fixture
def gpu_notebook(kernel, machine):
    def start(spec="single", setup=CUPY):
        notebook = kernel(machine(spec))
        notebook.run(setup)
        return notebook

    return start


@pytest.mark.cupy
def test_cupys_peak_is_exact_and_other_processes_do_not_count(gpu_notebook):
    notebook = gpu_notebook()
    reply = notebook.run("""
        %%gpumem -v m
        import standin
        standin.Machine.attach().update(0, processes=[{"pid": 3900101, "mib": 9000}])
        x = take(1)
        take(3)
        "value"
    """)
    assert notebook.value(FIGURES) == (GIB, 4 * GIB, True)
    assert "GPU 0: +1.0 GiB, peak 4.0 GiB" in reply.text and reply.results == ["'value'"]
    assert "GPU 0: -1.0 GiB, peak 1.0 GiB" in notebook.run("%%gpumem\ndel x").text
    notebook.run("%%gpumem\nstandin.enqueue(500);")
    assert notebook.value("cupy.cuda.Stream.null.done")  # it waited for the queued work


@pytest.mark.cupy
def test_blocks_nest_and_survive_a_failed_allocation(gpu_notebook):
    notebook = gpu_notebook()
    reply = notebook.fail("""
        %%gpumem -v m
        take(5)
        with nbgpu.track_memory() as inner:
            take(2)
        take(100)
    """)
    assert reply.error_name == "OutOfMemoryError" and "peak 5.0 GiB" in reply.text
    assert notebook.value(f"{FIGURES}, inner.peak") == (0, 5 * GIB, True, 2 * GIB)
    assert notebook.value("len(cupy.cuda.memory_hook.get_memory_hooks())") == 0


@pytest.mark.cupy
def test_a_peak_that_hooks_cannot_see_is_a_lower_bound(gpu_notebook):
    notebook = gpu_notebook()
    reply = notebook.run("""
        %%gpumem
        import threading
        thread = threading.Thread(target=take, args=[3])
        thread.start(); thread.join()
        x = take(1)
    """)
    assert "+1.0 GiB, peak at least 1.0 GiB" in reply.text
    notebook.run("del x; nbgpu.free_memory(); cupy.cuda.set_allocator(None)")
    assert "+2.0 GiB, peak at least" in notebook.run("%%gpumem\ny = take(2)").text


@pytest.mark.cupy
def test_it_stacks_with_gputime_in_either_order(gpu_notebook):
    notebook = gpu_notebook(setup=f"{CUPY}\nimport standin; take(1);")
    for magics in ("%%gpumem -v m\n%%gputime -v t", "%%gputime -v t\n%%gpumem -v m"):
        notebook.run("m = t = None; runs = []")
        notebook.run(f"{magics}\ntake(2); standin.enqueue(100); runs.append(1)")
        assert notebook.value(f"{FIGURES}, runs") == (0, 2 * GIB, True, [1])
        assert notebook.value("t.total") >= 0.1
        calls = "standin.Machine.attach().calls()['nvmlShutdown']"
        notebook.run(f"{magics.replace('-v t', '-r 3 -n 1')}\nruns.append({calls})")
        assert notebook.value("len(set(runs[1:]))") == 1  # NVML is not opened inside the timing


@pytest.mark.cupy
def test_track_reports_each_cell_until_it_is_turned_off(gpu_notebook):
    notebook = gpu_notebook("container")  # where only the pool can tell what is ours
    notebook.run("%gpumem track on\n%gpumem track on")
    assert notebook.run("x = take(1)").text.startswith("GPU 0: +1.0 GiB, peak 1.0 GiB")
    for cell in ("%%capture\ntake(2);", "%%gpumem\ntake(2);"):
        (line,) = notebook.run(cell).text.splitlines()
        assert line.startswith("GPU 0: +0 B, peak 3.0 GiB")
    assert "peak 1.0 GiB" in notebook.fail("1 / 0").text
    hooks = "cupy.cuda.memory_hook.get_memory_hooks()"
    assert "peak unknown" in notebook.run(f"%gputime -q hooked = bool({hooks})").text
    assert not notebook.value("hooked")
    assert not notebook.run("%gpumem track off").displays
    assert not notebook.run("y = take(1)").text


@pytest.mark.torch
def test_torchs_peak_is_exact_on_every_run_and_its_counters_are_left_alone(gpu_notebook):
    notebook = gpu_notebook(setup=TORCH)
    notebook.run("weights = take(1)")
    for _ in range(2):
        notebook.run("%%gpumem -v m\ntake(40);")
        assert notebook.value(FIGURES) == (0, 41 * GIB, True)
    notebook.run("%%gpumem -v m\ntake(3)\nwith nbgpu.track_memory() as inner: take(2)")
    assert notebook.value(f"{FIGURES}, inner.peak, inner.exact") == (
        0,
        4 * GIB,
        True,
        3 * GIB,
        True,
    )
    assert notebook.value("torch.cuda.max_memory_allocated(), recording()") == (41 * GIB, False)

    notebook.fail("%%gpumem -q -v m\ntake(9); torch.cuda.reset_peak_memory_stats(); take(2); 1 / 0")
    assert notebook.value(FIGURES) == (0, 10 * GIB, True)

    # The user's own recording, begun inside a cell and then running all through one.
    notebook.run("take(50);")
    notebook.run("%%gpumem -v m\ntake(2); memory._record_memory_history(stacks='python'); take(3);")
    assert notebook.value(FIGURES) == (0, 4 * GIB, True)
    notebook.run("%%gpumem -v m\ntake(4);")
    assert notebook.value(FIGURES) == (0, 5 * GIB, True)
    notebook.run(
        "trace = [e for e in memory._snapshot()['device_traces'][0] if e['action'] == 'alloc']"
    )
    assert notebook.value("[(e['size'] >> 30, bool(e['frames'])) for e in trace], recording()") == (
        [(3, True), (4, True)],
        True,
    )
    notebook.run("memory._record_memory_history(None)")

    # The peak comes after the user has stopped their recording, or reset the sums.
    for calls in (
        "memory._record_memory_history(stacks='python'); memory._record_memory_history(None)",
        "torch.cuda.reset_accumulated_memory_stats()",
    ):
        notebook.run(f"%%gpumem -v m\ntake(2)\n{calls}\ntake(5)\ntake(1);")
        assert notebook.value(f"{FIGURES}, recording()") == (0, 6 * GIB, True, False)
        notebook.run(f"%%gpumem --lines -v m\ntake(2)\n{calls}\ntake(5)\ntake(1);")
        peaks = notebook.value("[line.peak >> 30 for line in m.lines[:4]], m.exact")
        assert peaks == ([3, 1, 6, 2], True)

    # A backward pass allocates on a thread of its own. Below the record, only the ring can tell.
    notebook.run("leaf = take(1).requires_grad_()")
    step = "leaf.grad = None\ny = (leaf * 2).sin()\ny.backward(torch.empty_like(y))\ndel y"
    notebook.run(f"%%gpumem --lines -v m\n{step}")
    notebook.run(f"torch.cuda.reset_peak_memory_stats()\n{step}\ndel leaf")
    assert notebook.value("m.exact, m.peak, m.lines[2].peak") == (
        True,
        *[notebook.value("torch.cuda.max_memory_allocated()")] * 2,
    )

    # Odd sizes, whose blocks are larger than asked for, against PyTorch's own counter.
    notebook.run("""
        import random
        def churn(seed):
            chance, held = random.Random(seed), {}
            for _ in range(400):
                size = chance.randrange(1, chance.choice([999, 2**21, 2**25]))
                held[chance.randrange(30)] = torch.empty(size, dtype=torch.uint8, device="cuda")
                if chance.random() < 0.02:
                    torch.cuda.empty_cache()
        agree = []
        for seed in range(8):
            torch.cuda.empty_cache()
            with nbgpu.track_memory() as m:
                torch.cuda.reset_peak_memory_stats()  # so that only the replay can tell
                churn(seed)
            agree.append(m.exact and m.peak == torch.cuda.max_memory_allocated())
    """)
    assert notebook.value("agree") == [True] * 8

    # More allocations than the ring holds, with the peak in the middle.
    notebook.run("from nbgpu.frameworks.torch import peak\npeak.RING_ENTRIES = 12_000; take(50);")
    notebook.run("""
        with nbgpu.track_memory() as m:
            for number in range(15_000):
                torch.empty(2**28 * (7 if number == 7777 else 1), device="cuda")
                if number % 1000 == 0:
                    m._poll()  # as its thread does, unless the machine is busy
    """)
    assert notebook.value(FIGURES) == (0, 8 * GIB, True)
    reply = notebook.run("""
        %%gpumem -v m
        with nbgpu.quiet.measurement():  # during which no thread may read the ring
            for number in range(7000):
                take(1)
    """)
    assert "peak unknown" in reply.text and not notebook.value("m.exact")


@pytest.mark.torch
def test_no_peak_is_lost_to_a_reset_or_made_up_of_two_moments(gpu_notebook):
    notebook = gpu_notebook({"devices": [{}, {}]}, TORCH)
    assert not notebook.value("torch.cuda.is_initialized()")
    notebook.run("%%gpumem -v m\ntake(4)\ntorch.cuda.reset_peak_memory_stats()\nx = take(1)\ndel x")
    assert notebook.value(FIGURES) == (0, 4 * GIB, True)

    in_turn = "take(1)\nwith torch.cuda.device(1): take(1)"
    for _ in range(2):
        reply = notebook.run(f"%%gpumem -v m\n{in_turn}")
        assert notebook.value(FIGURES) == (0, GIB, False) and "at least 1.0 GiB" in reply.text
        assert (
            notebook.value("[(each.peak, each.exact) for each in m.devices]") == [(GIB, True)] * 2
        )
    notebook.run(f"%%gpumem --lines -v m\n{in_turn}")
    assert notebook.value(FIGURES) == (0, GIB, True)


@pytest.mark.cupy
def test_an_interrupt_as_a_tracked_cell_starts_leaves_nothing_behind(gpu_notebook):
    notebook = gpu_notebook()
    notebook.run("""
        import threading
        take(1)
        start = threading.Thread.start
        def interrupted(thread):
            start(thread)
            if thread.name == "nbgpu-peak":
                threading.Thread.start = start
                raise KeyboardInterrupt
        threading.Thread.start = interrupted
        %gpumem track on
    """)
    notebook.finish(notebook.start("pass"))
    assert notebook.value("threading.Thread.start is start")
    assert notebook.value("len(cupy.cuda.memory_hook.get_memory_hooks())") == 0
    assert notebook.value("[t.name for t in threading.enumerate() if 'nbgpu' in t.name]") == []
    assert "peak 2.0 GiB" in notebook.run("take(2);").text


def test_on_the_host_it_follows_the_process(kernel):
    notebook = kernel()
    notebook.run("""
        %%gpumem -o -v m
        import time
        kept, passing = b"x" * 2**26, b"x" * 2**28
        time.sleep(1)
        del passing
    """)
    delta, rise, exact = notebook.value("m.delta, m.peak - m.devices[0].start, m.exact")
    assert 60 * MIB < delta < 128 * MIB and rise > 300 * MIB and not exact


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no ru_maxrss")
def test_a_host_peak_too_short_to_sample_counts_if_it_is_a_record(script):
    code = """
        import nbgpu
        from nbgpu.memory.process import resident_record
        size = resident_record() + 2**26
        with nbgpu.track_memory() as m:
            b"x" * size
        print(m.peak >= size)
    """
    assert script(code).strip() == "True"


@pytest.mark.cupy
def test_what_cannot_be_measured_is_unknown(gpu_notebook):
    notebook = gpu_notebook("wsl", f"{CUPY}\ncupy.cuda.set_allocator(None)")
    assert "unknown" in notebook.run("%%gpumem -v m\nx = take(1)").text
    assert notebook.value(FIGURES) == (None, None, False)


def test_the_figures_are_not_there_before_the_block_ends():
    with track_memory() as tracker, pytest.raises(UsageError, match="once the `with` block"):
        print(tracker.delta)
    public = [name for name in dir(tracker.result) if not name.startswith("_")]
    assert "peak" in public and all(
        getattr(tracker, n) == getattr(tracker.result, n) for n in public
    )


def levels_of(first, *readings):
    ledger = Ledger(first)
    for pools in readings:
        ledger.read(pools)
    return ledger.levels([pool.key for pool in readings[-1]])


@given(st.integers(0, 9), st.lists(st.integers(0, 9), min_size=2), st.none() | st.integers(0, 9))
def test_a_counters_verdict_is_never_too_high_and_exact_only_when_right(earlier, levels, reset_at):
    before = PoolStats("pool", "", levels[0], None, max(earlier, levels[0]), 50)
    ever = 50 + sum(max(0, later - level) for level, later in pairwise(levels))
    counter = max(before.peak, *levels)
    if reset_at is not None and max(levels) <= before.peak:  # the user resets the counter
        counter = max(levels[min(reset_at, len(levels) - 1) :])
    found = levels_of([before], [PoolStats("pool", "", levels[-1], None, counter, ever)])
    assert found.peak == max(levels) if found.exact else found.peak <= max(levels)


def test_a_new_record_below_a_sample_is_not_exact():
    sample, reset_since = PoolStats("pool", "", 5, None), PoolStats("pool", "", 0, None, peak=2)
    assert levels_of([], [sample], [reset_since]) == Levels(0, 0, 5, exact=False)


def test_two_pools_peaks_are_not_added():
    first, second = PoolStats("a", "", 0, None, peak=5), PoolStats("b", "", 0, None, peak=4)
    assert levels_of([], [first, second]) == Levels(0, 0, 5, exact=False)
    steady = PoolStats("b", "", 4, None, peak=4, allocated_ever=4)
    assert levels_of([steady], [first, steady]) == Levels(4, 4, 9, exact=True)


@pytest.mark.needs("ziglang")
def test_the_cpu_devices_peak_is_exact_from_its_first_use(kernel):
    notebook = kernel()
    notebook.run("%%gpumem -v m\nfrom nbgpu import kernels\nkernels.empty(2**20, 'uint8');")
    assert notebook.value(FIGURES) == (0, MIB, True)
