"""What `%gputime` does once its line is understood."""

import argparse
import base64
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from time import perf_counter
from typing import Any

from IPython.display import display

from nbgpu.errors import UsageError
from nbgpu.magics import keeping
from nbgpu.magics.base import Magic
from nbgpu.magics.cell import Cell
from nbgpu.magics.front_end import has_front_end
from nbgpu.magics.progress import ProgressLine
from nbgpu.magics.repeated_output import shown_once
from nbgpu.timing import Timing, once, recent, repeat
from nbgpu.timing.notes import annotate
from nbgpu.timing.options import Options, amount
from nbgpu.timing.stopwatch import Measured, stopwatch
from nbgpu.units import parse_size, plain

_SOURCE_LENGTH = 200


def _decimal_size(text: str) -> int:
    """In a rate GB is 10⁹ bytes, as on a data sheet, and so it is in the size that gives one."""
    size, unit = parse_size(text), text.lstrip("0123456789. ").lower()
    power = "bkmgt".index(unit[0]) * ("i" not in unit)
    return round(size * (1000 / 1024) ** power)


def _count(option: str, expression: str | None, cell: Cell) -> Callable[[], float | None]:
    """Evaluate --bytes or --flops now, or after the run if the cell assigns a name in it."""
    if expression is None:
        return lambda: None
    what = f"`{option} {plain(expression)}`"
    try:
        code = compile(expression.strip(), option, "eval")
    except SyntaxError as error:
        if option != "--bytes" or not expression[:1].isdigit() or not expression[-1].isalpha():
            raise UsageError(
                f"{what} is no Python expression ({error.msg}). Quote one with spaces."
            ) from None
        code = compile(str(_decimal_size(expression)), option, "eval")

    def evaluate() -> float:
        try:
            value = cell.evaluate(code)
        except Exception as error:
            raise UsageError(f"{what} failed with {type(error).__name__}: {error}") from None
        return amount(value, what)

    if cell.assigned.intersection(code.co_names):
        return evaluate
    value = evaluate()
    return lambda: value


def _reading(magic: Magic, options: argparse.Namespace) -> AbstractContextManager[None]:
    return (
        nullcontext() if options.quiet else ProgressLine(magic.shell).if_slow("Reading the trace…")
    )


def _measure(magic: Magic, options: argparse.Namespace, wanted: Options, cell: Cell) -> Measured:
    if options.lines:
        return once.time_statements(cell.statements, wanted)
    if options.trace:
        with ExitStack() as stack:
            run = once.OneRun(stack, wanted)
            value, returned = cell.run(), perf_counter()
            return run.finish(returned, value, _reading(magic, options))
    if (options.samples, options.loops, options.budget) == (None, None, None):
        with stopwatch(wanted) as watch:
            return watch.conclude(watch.run(cell.run))
    schedule = repeat.schedule(
        options.samples, options.loops, options.budget, options.cold, options.warmup
    )
    progress = ProgressLine(magic.shell)  # first, so that it writes to the real stderr
    with shown_once() as start_repeats, closing(progress):
        shown = None if options.quiet else progress
        return repeat.time_repeatedly(cell.run, schedule, wanted, shown, start_repeats)


def time(magic: Magic, options: argparse.Namespace, cell: Cell) -> Any:
    names = ("cold", "events", "name", "trace", "steps", "follow")
    wanted = Options(**{name: getattr(options, name) for name in names})
    counts = _count("--bytes", options.bytes, cell), _count("--flops", options.flops, cell)
    path, stacked = keeping.target(options), keeping.take_offer()
    timing: Timing
    if options.cluster:
        client = magic.variable(options.cluster)
        from nbgpu.magics import clustered

        (timing, value), evidence = clustered.time_cell(client, cell), None
    else:
        timing, evidence, value = _measure(magic, options, wanted, cell)

    lines = filter(None, map(str.strip, cell.source.splitlines()))
    timing = replace(timing, name=options.name, source=plain(" ↵ ".join(lines), _SOURCE_LENGTH))
    timing = keeping.with_cell(timing, cell.source)
    try:
        timing = replace(timing, bytes=counts[0](), flops=counts[1]())
    finally:  # a count that fails after the run must not cost the timing
        timing = annotate(timing, evidence) if evidence else timing
        recent.remember(timing)
        returned = magic.deliver(timing, options)
        if stacked:
            stacked.timing, stacked.path, stacked.variable = timing, path, options.variable
        elif path:
            timing.save(path)
    return returned if options.output else value


def compare(magic: Magic, options: argparse.Namespace, labels: list[str]) -> Any:
    from nbgpu.runs.comparison import compare

    path, comparison = keeping.target(options), compare(*dict.fromkeys(labels))
    returned = magic.deliver(comparison, options)
    if comparison.times and has_front_end(magic.shell) and not options.quiet:
        from nbgpu.report import comparison_plot

        image = base64.b64encode(comparison_plot.png(comparison)).decode()
        bundle = {"image/png": image, "text/plain": "<plot of the timings>"}
        display(bundle, raw=True, metadata={"image/png": {"width": comparison_plot.WIDTH_PX}})
    if path:
        comparison.save(path)
    return returned
