"""`%%gpumem --lines` and `track_memory(lines=True)`."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbgpu.analysis import parts
from nbgpu.analysis.replay import Change, Context, Reading, Replay
from nbgpu.record.source import Line
from nbgpu.record.stacks import Place
from nbgpu.units import GIB, MIB

LINES = "{line.source: (line.hits, line.delta / unit, line.peak / unit) for line in m.lines}"
AT_PEAK = "[(each.source, each.size / unit) for each in m.at_peak]"
LIBRARIES = {
    "cupy": ("import cupy\ndef take(n): return cupy.empty(n * unit, 'u1')", GIB),
    "torch": ("import torch\ndef take(n): return torch.empty(n * unit // 4, device='cuda')", GIB),
    "torch on the CPU": ("import torch\ndef take(n): return torch.empty(n * unit // 4)", MIB),
    "kernels": ("from nbgpu.kernels import empty\ndef take(n): return empty(n * unit, 'u1')", MIB),
}
MARKS = {"cupy": pytest.mark.cupy, "kernels": pytest.mark.needs("ziglang")}
STEP = """
def step():
    hidden = take(4)
    wide = [take(8)]
    return take(2)
"""
CELL = """
%%gpumem --lines -v m
del old
kept = []
for _ in range(3):
    kept.append(step())
del kept
"""


def start(kernel, machine, library):
    """`take` is a library's function, so that its memory goes to the line that calls it."""
    source, unit = LIBRARIES[library]
    notebook = kernel(machine("single") if unit == GIB else None)
    notebook.run(f"import nbgpu\nunit = {unit}\nlibrary = dict(unit=unit)")
    notebook.run(f"exec({source!r}, library)\ntake = library['take']")
    return notebook


@pytest.mark.parametrize(
    "library", [pytest.param(n, marks=MARKS.get(n, pytest.mark.torch)) for n in LIBRARIES]
)
def test_each_line_is_exact_on_every_run_and_when_memory_runs_out(kernel, machine, library):
    notebook = start(kernel, machine, library)
    notebook.run(f"weights = take(1)\n{STEP}")
    for _ in range(2):
        notebook.run("old = take(3)")
        reply = notebook.run(CELL)
        assert notebook.value("m.delta / unit, m.peak / unit, m.exact") == (-3, 19, True)
        assert notebook.value(LINES) == {
            "del old": (1, -3, 4),
            "kept = []": (1, 0, 1),
            "for _ in range(3):": (4, 0, 7),
            "kept.append(step())": (3, 6, 19),
            "del kept": (1, -6, 7),
            "hidden = take(4)": (3, 12, 9),
            "wide = [take(8)]": (3, 24, 17),
            "return take(2)": (3, 6, 19),
        }
        assert notebook.value(AT_PEAK) == [
            ("wide = [take(8)]", 8),
            ("return take(2)", 6),
            ("hidden = take(4)", 4),
            ("(allocated earlier)", 1),
        ]
        assert notebook.value("[line.number for line in m.lines[:5]]") == [2, 3, 4, 5, 6]
        assert "at line 6 in step()" in reply.text and "<svg" in reply.html and not reply.stderr

    notebook.run("with nbgpu.track_memory(lines=True) as m:\n    x = take(2)\n    take(5)")
    assert notebook.value(LINES)["take(5)"] == (1, 0, 8)

    reply = notebook.fail("%%gpumem --lines -v m\ny = take(2)\nz = take(2**24) # <b>$1$")
    assert notebook.value("m.failed.number, m.failed.size / unit") == (3, 2**24)
    assert notebook.value(LINES)["y = take(2)"] == (1, 2, 5)
    assert "Out of memory at line 3" in reply.text and "<b>$1" not in reply.html


@pytest.mark.torch
@pytest.mark.cupy
def test_libraries_that_start_in_the_cell_add_up(kernel, machine):
    notebook = kernel(machine("single"))
    notebook.run("""
        %%gpumem --lines -v m
        import cupy, torch
        unit = 2**30
        a = torch.empty(unit // 4, device="cuda")
        b = cupy.empty(2 * unit, "u1")
        torch.empty(unit, device="cuda");
        del a
        cupy.empty(3 * unit, "u1");
    """)
    assert notebook.value("[line.peak / unit for line in m.lines]") == [0, 0, 1, 3, 7, 3, 5]
    # The line that started CUDA could only be read before and after.
    assert notebook.value("m.peak / unit, m.exact") == (7, False)
    notebook.run("%%gpumem --lines -v m\ntorch.empty(unit, device='cuda')\ncupy.empty(unit, 'u1');")
    assert notebook.value("m.peak / unit, m.exact") == (6, True)


@pytest.mark.torch
def test_a_training_step_on_the_cpu_agrees_with_the_profiler_and_gives_way_to_it(kernel):
    notebook = kernel()
    notebook.run("""
        import torch
        from torch import nn
        model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))
        x, weights = torch.ones(1024, 256), sum(p.nbytes for p in model.parameters())
        model(x).sum().backward()
    """)
    step = "model.zero_grad()\nloss = model(x).sum()\nloss.backward()\ndel loss\n"
    reply = notebook.run(f"%%gpumem --lines -v m\n{step}")
    assert not reply.stderr and "PyTorch arrays" in reply.text
    assert notebook.value("m.lines[0].delta == -weights, m.delta, m.exact") == (True, 0, True)
    assert notebook.value("m.lines[1].delta") == 2 * MIB + 4  # the ReLU's output, and the loss

    notebook.run("model.zero_grad()\nprofile = torch.profiler.profile(profile_memory=True)")
    notebook.run(f"%%gpumem --lines -v other\nprofile.start()\n{step}profile.stop()")
    assert notebook.value("other.exact") is False
    assert "started its own profiler" in notebook.value("other.notes")[0]
    notebook.run("""
        def totals(events):
            for event in events:
                yield getattr(event.extra_fields, "total_allocated", 0)
                yield from totals(event.children)
        seen = [n for n in totals(profile.profiler.kineto_results.experimental_event_tree()) if n]
        earlier = m.devices[0].start - weights
    """)
    first = notebook.value("seen[0]") - 2 * MIB  # what the profiler had counted before the step
    assert notebook.value("m.peak - earlier") == notebook.value("max(seen)") - first

    notebook.run("from nbgpu import track_memory")
    notebook.run("%%gpumem --lines -v m\nwith track_memory(lines=True) as inner: x * 2")
    assert notebook.value("m.exact, m.notes, inner.exact, inner.peak == m.peak") == (
        True,
        (),
        True,
        True,
    )


@pytest.mark.cupy
def test_a_small_leak_shows_beside_arrays_of_varying_size(kernel, machine):
    notebook = start(kernel, machine, "cupy")
    notebook.run("""
        %%gpumem --lines -v m
        kept, library["unit"] = {}, 2**20
        for turn in range(30):
            batch = take(8 + turn % 3 * 8)
            kept[turn] = take(1)
            nbgpu.step()
    """)
    assert notebook.value("m.growth, m.leak.line.number, m.leak.holder") == (MIB, 5, "kept")


@pytest.mark.needs("jax")
def test_jaxs_queued_work_counts_for_the_line_that_queued_it(kernel):
    notebook = kernel()
    notebook.run("""
        import jax
        grow = jax.jit(lambda x: jax.numpy.sin(jax.numpy.outer(x, x)))
        x = jax.numpy.arange(4096.0)
        grow(x).block_until_ready();
    """)
    notebook.run("%%gpumem -v m\ny = grow(x)")
    assert notebook.value("m.delta") > 56 * MIB
    notebook.run("%%gpumem --lines -v m\nz = grow(x)\ndone = True")
    assert "highest seen" in notebook.value("str(m)")  # the drawing claims no peak
    first, second = notebook.value("[line.delta for line in m.lines]")
    assert first > 56 * MIB > 8 * MIB > abs(second)


def test_a_stacked_timing_says_that_following_lines_slowed_it(kernel):
    notebook = kernel()
    for timed in ("%%gputime", "%%gputime -r 2 -n 1"):
        assert "[followed]" in notebook.run(f"%%gpumem --lines\n{timed}\npass").text
        assert "[followed]" in notebook.run(f"{timed}\n%%gpumem --lines\npass").text
    for magics in ("%%gpumem\n%%gputime", "%%gputime --trace"):
        assert "[followed]" not in notebook.run(f"{magics}\npass").text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no setitimer")
def test_a_signal_handlers_exception_reaches_the_cell(kernel):
    notebook = kernel()
    notebook.run("""
        import signal, time
        def ring(*_): raise TimeoutError
        def work(): return bytearray(2**16)
        signal.signal(signal.SIGALRM, ring)
        caught = 0
    """)
    for turn in range(20):
        reply = notebook.run(f"""
            %%gpumem --lines
            try:
                signal.setitimer(signal.ITIMER_REAL, {0.001 + turn / 7000})
                end = time.monotonic() + 20
                while time.monotonic() < end:
                    work()
            except TimeoutError:
                caught += 1
        """)
        assert notebook.value("caught") == turn + 1 and "debugger" not in reply.text


def test_a_script_is_followed_on_the_host(script, tmp_path):
    (tmp_path / "job.py").write_text(
        "import nbgpu\n"
        "with nbgpu.track_memory(lines=True) as m:\n"
        "    kept = b'x' * 2**27\n"
        "    for number in range(30):\n"
        "        pass\n"
        "print(m.exact, [(line.hits, round(line.delta / 2**27)) for line in m.lines[:3]])\n"
    )
    printed = script("import runpy; runpy.run_path('job.py')")
    assert printed.strip() == "False [(1, 1), (31, 0), (30, 0)]"


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.integers(1, 99))), st.booleans())
def test_what_was_alive_adds_up_to_the_peak_which_the_curve_keeps(toggles, with_addresses):
    pool, sizes, levels, facts = ("library", "device"), {}, [7], []
    for number, address, size in toggles * 40:
        size = -sizes.pop(address) if address in sizes else sizes.setdefault(address, size)
        levels.append(levels[-1] + size)
        fact = Change(pool, address, size) if with_addresses else Reading(pool, levels[-1])
        facts.append((Context(Place((Line("cell", number, ""),))), fact))
    replay = Replay({pool: 7}, facts)
    index = replay.peak_index(in_detail=True)
    live = parts.live_at(replay, index, max(levels), ())
    assert sum(each.size for each in live) == replay.levels[index] == max(levels)
    assert max(point.high for point in replay.curve()) == max(levels)
    assert len(replay.curve()) <= 100 and replay.deltas.total() == levels[-1] - 7
