"""What `%%gpumem`, `%gpumem vars` and `%gpumem free` cost, each beside a peer in the same run.

    python benchmarks/memory.py [--quick] [allocations | lines | parts | fit | searches]

With no GPU, all but the last need the stand-in driver, whose figures are host costs only:

    PYTHONPATH=tests python -m standin run single python benchmarks/memory.py

Times are the processor time of all threads, the least of several rounds, and include reading the
result. The peer for `--lines` is pytorch_memlab, if it is installed. `parts` needs transformers,
and `fit` Lightning too.
"""

import argparse
import gc
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
from printing import text_table

import nbgpu
from nbgpu.hardware import host
from nbgpu.holders import Roots, find_holders
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.units import GIB, MIB, format_duration, format_size


def seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def least(cases, rounds):
    """Run the cases in turn, so that a busy spell affects them all."""
    times = [[seconds(case) for case in cases.values()] for _ in range(rounds)]
    return dict(zip(cases, map(min, zip(*times, strict=True)), strict=True))


def on_gpu(name):
    """Return a library, if it is installed and has a GPU."""
    library = import_module(name) if find_spec(name) else None
    if library and library.cuda.is_available():
        return library
    print(f"{name} with a GPU is missing, so its rows are left out.")
    return None


@contextmanager
def pytorchs_recording(torch, context):
    memory = torch.cuda.memory
    memory._record_memory_history(context=context, stacks="python")
    yield
    memory._snapshot()
    memory._record_memory_history(None)


def allocations(quick):
    count, rounds = (10_000, 2) if quick else (200_000, 5)
    rows = [[f"{count:,} allocations, each freed", "each", "added", "peak"]]

    def compare(take, cases):
        exact = {}

        def case(label, around):
            def run():
                with around() as tracked:
                    for _ in range(count):
                        take()
                exact[label] = exact.get(label, True) and getattr(tracked, "exact", None)

            return run

        times = least({label: case(label, around) for label, around in cases.items()}, rounds)
        plain = next(iter(times.values()))
        for label, spent in times.items():
            added = f"{(spent - plain) / count * 1e6:+.2f} µs" if spent is not plain else ""
            peak = {True: "exact", False: "LOWER BOUND", None: ""}[exact[label]]
            rows.append([label, format_duration(spent / count), added, peak])

    if torch := on_gpu("torch"):

        def tracked_after(size):
            torch.cuda.reset_peak_memory_stats()
            torch.empty(size, dtype=torch.uint8, device="cuda")
            return nbgpu.track_memory()

        cases = {
            "PyTorch": nullcontext,
            "  %%gpumem, a cell that runs again": lambda: tracked_after(1024),
            "  %%gpumem, below an earlier record": lambda: tracked_after(GIB // 2),
            "  PyTorch's recording, no stacks": lambda: pytorchs_recording(torch, None),
        }
        device = torch.device("cuda")
        compare(lambda: torch.empty(256, device=device), cases)
    if cupy := on_gpu("cupy"):
        cases = {"CuPy": nullcontext, "  %%gpumem": nbgpu.track_memory}
        cases["  a hook that does nothing"] = cupy.cuda.MemoryHook
        compare(lambda: cupy.empty(256, "f4"), cases)
    return rows


def lines(quick):
    steps, rounds = (100, 2) if quick else (500, 5)
    rows = [[f"{steps:,} turns of a loop of three lines", "each line", "of --lines"]]
    if not (torch := on_gpu("torch")):
        return rows

    def loop():
        for _ in range(steps):
            hidden = torch.empty(2**20, device="cuda")
            hidden = [hidden, torch.empty(2**18, device="cuda")]

    def by_line():
        with nbgpu.track_memory(lines=True) as tracked:
            loop()
        assert tracked.exact and str(tracked)

    def recorded():
        with pytorchs_recording(torch, "all"):
            loop()

    def memlab():
        with import_module("pytorch_memlab").LineProfiler(loop) as profiler:
            loop()
        str(profiler.display())

    cases = {"%%gpumem --lines": by_line, "not measured": loop}
    cases["PyTorch's recording with stacks, not added up"] = recorded
    if find_spec("pytorch_memlab"):
        cases["pytorch_memlab"] = memlab
    else:
        print("pytorch_memlab is missing, so its row is left out.")
    times = least(cases, rounds)
    ours = times["%%gpumem --lines"]
    return rows + [
        [label, format_duration(spent / steps / 3), f"{spent / ours:.2f}x"]
        for label, spent in times.items()
    ]


def language_model(torch, quick):
    """Return a GPT-2, and a function that gives its loss on a batch of some size."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1 if quick else 6, attn_implementation="eager"))

    def loss(batch):
        tokens = torch.zeros(batch, 256, dtype=torch.long, device="cuda")
        return model(tokens, labels=tokens).loss

    return model.cuda(), loss


def parts(quick):
    roles = {"weights": "Parameter", "gradients": "Gradient", "optimizer": "Optstate"}
    roles |= {"activations": "Activation", "temporary": "Temp"}
    rows = [["a training step of GPT-2", "time", "of --lines", "peak", *roles]]
    if not (torch := on_gpu("torch")):
        return rows
    from torch.distributed._tools.mem_tracker import MemTracker

    model, loss = language_model(torch, quick)
    optimizer, found = torch.optim.AdamW(model.parameters()), {}

    def step():
        loss(16).backward()
        optimizer.step()
        optimizer.zero_grad()

    def by_line():
        with nbgpu.track_memory(lines=True) as tracked:
            step()
        assert str(tracked)
        return [tracked.peak, *map(tracked.roles.get, roles)]

    def theirs():
        (tracker := MemTracker()).track_external(model, optimizer)
        with tracker:
            step()
        sizes = tracker.get_tracker_snapshot("peak")[model.device]
        return [sizes[name] for name in ("Total", *roles.values())]

    def snapshot():
        level = peak = torch.cuda.memory_allocated()
        with pytorchs_recording(torch, "all"):
            step()
            entries = torch.cuda.memory._snapshot()["device_traces"][0]
        for entry in entries:
            level += {"alloc": 1, "free_requested": -1}.get(entry["action"], 0) * entry["size"]
            peak = max(peak, level)
        return [peak]

    def plain():
        torch.cuda.reset_peak_memory_stats()
        step()
        return [torch.cuda.max_memory_allocated()]

    def case(label, function):
        return lambda: found.update({label: function()})

    step()
    cases = {"not measured, with PyTorch's counter": plain, "%%gpumem --lines": by_line}
    cases |= {"PyTorch's MemTracker": theirs, "PyTorch's snapshot, with stacks": snapshot}
    times = least({label: case(label, each) for label, each in cases.items()}, 2 if quick else 5)
    for label, spent in times.items():
        sizes = [f"{size / MIB:,.0f} MiB" for size in found[label]]
        ratio = f"{spent / times['%%gpumem --lines']:.2f}x"
        rows.append([label, format_duration(spent), ratio, *sizes])
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def fit(quick):
    """The Tuner's runs are as short as ours, one step each."""
    rows = [["the largest batch of GPT-2", "answer", "runs", "ran out", "time", "of --fit"]]
    if not (torch := on_gpu("torch")):
        return rows
    import lightning
    from lightning.pytorch.tuner import Tuner

    model, loss = language_model(torch, quick)
    optimizer, tried, finished = torch.optim.AdamW(model.parameters()), [], []

    def step(batch):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.batch_size = model, 2

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(10**6), self.batch_size)

        def training_step(self, batch, index):
            tried.append(len(batch))
            return loss(len(batch))

        def on_train_batch_end(self, *_):
            finished.append(True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    began = time.process_time()
    found = nbgpu.fit(step)
    ours = time.process_time() - began
    ran_out = sum(not (run.peak or run.error) for run in found.runs)
    figures = [("%%gpumem --fit", found.largest, len(found.runs), ran_out, ours)]
    optimizer.state.clear()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        tuner = Tuner(lightning.Trainer(devices=1, default_root_dir=folder, **quiet))
        began = time.process_time()
        answer = tuner.scale_batch_size(Module(), mode="binsearch", steps_per_trial=1, margin=0)
        spent = time.process_time() - began
    figures.append(("Lightning's Tuner", answer, len(tried), len(tried) - len(finished), spent))
    return rows + [
        [label, *map(str, counts), format_duration(spent), f"{spent / ours:.2f}x"]
        for label, *counts, spent in figures
    ]


def with_memory(function):
    """Return a call's result, its time, and how far the resident set rose."""
    with nbgpu.track_memory() as tracked:
        began = time.thread_time()
        result = function()
        spent = time.thread_time() - began
    rise = [device.peak - device.start for device in tracked.devices if device.uuid == "cpu"]
    return result, spent, format_size(rise[0]) if rise else "unknown"


def searches(quick):
    rows = [["call", "variables", "time", "more RAM", "gc.collect()", "result"]]

    def search(label, variables):
        devices = [DeviceMemory("cpu", "cpu")]
        found, spent, rise = with_memory(lambda: find_holders(Roots(variables), devices=devices))
        whole = "complete" if found.sharing_complete else "sizes complete, sharing cut short"
        result = "stopped early" if found.unfinished else whole
        rows.append(["vars", label, format_duration(spent), rise, "", result])

    for scale in (1,) if quick else (1, 10):
        arrays = [np.empty(1) for _ in range(6000 * scale)]
        objects = {f"o{n}": SimpleNamespace(arrays=list(arrays)) for n in range(30)}
        search(f"{len(arrays):,} arrays shared by 30 objects", objects)
        del objects, arrays[2000 * scale :]
        lists = {f"list{n}": list(arrays) for n in range(300)}
        search(f"{len(arrays):,} arrays shared by 300 lists", lists)
        del lists, arrays

        gc.disable()  # or making the rows takes longer than all the rest
        variables = globals()
        variables["table"] = [[number] for number in range(10**6 * scale)]
        gc.enable()
        label = f"{10**6 * scale:,} rows"
        search(label, {"table": variables["table"]})
        gc.collect()
        sys.last_value = ValueError("as after any error")
        collecting = seconds(gc.collect)
        _, spent, rise = with_memory(nbgpu.free_memory)
        figures = format_duration(spent), rise, format_duration(collecting)
        rows.append(["free", label, *figures, f"{spent / collecting:.1f}x gc.collect()"])
        del variables["table"]
    return rows


if __name__ == "__main__":
    tables = {table.__name__: table for table in (searches, allocations, lines, parts, fit)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", nargs="?", choices=tables)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    names = ", ".join(device.name for device in nbgpu.memory_usage() if device.kind == "gpu")
    print(f"Host: {host.cpu_name()}. The driver's GPUs: {names or 'none'}.")
    for table in [tables[options.table]] if options.table else tables.values():
        if len(rows := table(options.quick)) > 1:
            print(f"\n{text_table(rows)}", flush=True)
