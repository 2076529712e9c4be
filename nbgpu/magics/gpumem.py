"""`%gpumem` and `%%gpumem`: their options, and the hint after running out of memory."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.magic import line_cell_magic, magics_class
from traitlets import Bool, Float

from nbgpu import log
from nbgpu.errors import UsageError
from nbgpu.frameworks.heap import collector_paused
from nbgpu.magics.base import Magic
from nbgpu.magics.front_end import has_front_end
from nbgpu.magics.hint import install_hint
from nbgpu.magics.parser import Parser, checked
from nbgpu.magics.words import split
from nbgpu.units import did_you_mean, parse_duration, parse_size, parse_steps

if TYPE_CHECKING:
    from nbgpu.magics.gpumem_track import CellTracking
    from nbgpu.magics.gpumem_watch import Watch
    from nbgpu.memory.change import MemoryChange

_COMMANDS = ("vars", "free", "plot", "stop", "track")
_SWITCH = ("on", "off")
_DESCRIPTION = """\
Show device memory: the GPUs that this kernel is bound to, or else all that it can see,
or else the host's. With no command it opens a live panel (in a terminal, a table).
As a cell magic it gives the change and the peak over that cell.

commands:
  vars            which variables hold device memory, largest first
  vars NAME       the parts of one variable; NAME may be model.encoder or cache["k"]
  free            return what only the last traceback, the output cache and the
                  libraries' pools hold; never touches a variable
  plot            the timeline so far, as a matplotlib figure
  stop            stop the panel, and leave a picture in its place
  track on|off    show the change and the peak after every cell"""
_EXAMPLES = """\
  %gpumem                      the live panel
  %gpumem --once after load    one line a device, under a label
  %gpumem vars                 what is holding my memory?
  %gpumem vars trainer         its weights, gradients, optimizer state and activations
  %gpumem free                 get it back after an out-of-memory error
  %gpumem plot -q -v fig       keep the figure, for fig.savefig("memory.png")
  %%gpumem -v m                measure this cell; then m.delta and m.peak, in bytes
  %%gpumem --lines             what is the peak made of, and does anything leak?
  %%gpumem --fit batch         the largest `batch` at which this cell fits"""


def _parser() -> Parser:
    parser = Parser(
        "%gpumem",
        usage="%gpumem [--once [LABEL]] [--cluster CLIENT]\n"
        "       %gpumem vars [NAME] | free | plot | stop | track on | track off\n"
        "       %%gpumem [--lines [--follow PACKAGE] [--steps FIRST:END]]\n"
        "                [--save PATH] [-o] [-v NAME] [-q]\n"
        "       %%gpumem --fit NAME [--within SIZE] [--save PATH] [-o] [-v NAME] [-q]",
        description=_DESCRIPTION,
        examples=_EXAMPLES,
        subcommands=_COMMANDS,
    )
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("--once", action="store_true", help="one reading; any other words are its label")
    add(
        "--budget",
        metavar="TIME",
        type=checked(parse_duration),
        help="let `vars` search this long, as in 1m",
    )
    add("--lines", action="store_true", help="for a cell: what the peak is made of, and what leaks")
    add("--follow", metavar="PACKAGE", action="append", help="with --lines: follow its lines too")
    add("--steps", metavar="FIRST:END", help="with --lines: the steps to take apart")
    add("--fit", metavar="NAME", help="for a cell: the largest value of this variable that fits")
    add(
        "--within",
        metavar="SIZE",
        type=checked(parse_size),
        help="with --fit: on a card of this size",
    )
    add("--cluster", metavar="CLIENT", help="show the workers of this Dask client")
    parser.add_save_option()
    parser.add_result_options()
    return parser


def _command(typed: argparse.Namespace) -> str | None:
    """Return the line's command, having checked that the rest of the line suits it."""
    command, *rest = [None] if typed.once or not typed.words else typed.words
    if command is not None and command not in _COMMANDS:
        advice = did_you_mean(command, (*_COMMANDS, "--once"))
        raise UsageError(f"%gpumem has no command {command!r}. {advice}")
    if command == "track" and (len(rest) != 1 or rest[0] not in _SWITCH):
        raise UsageError("Write `%gpumem track on` or `%gpumem track off`.")
    if command == "vars" and rest[1:]:
        raise UsageError("`%gpumem vars` opens one variable at a time. See `%gpumem?`.")
    if command not in ("track", "vars") and rest:
        raise UsageError(f"`%gpumem {command}` takes no {rest[0]!r}. See `%gpumem?`.")
    for option in ("lines", "follow", "steps", "fit", "within", "save"):
        if getattr(typed, option):
            raise UsageError(f"--{option} is for a cell. Put `%%gpumem` on its first line.")
    if command and typed.cluster:
        raise UsageError(f"--cluster goes with the live view and --once, not with `{command}`.")
    if command != "vars" and typed.budget is not None:
        raise UsageError("--budget goes with `%gpumem vars` only.")
    if not typed.once and command in (None, "stop", "track") and (typed.output or typed.variable):
        raise UsageError("This gives no result for -o or -v. Try `%gpumem --once -o`.")
    return command


def _check_cell(typed: argparse.Namespace, options: argparse.Namespace) -> None:
    if typed.words or typed.once or typed.cluster or typed.budget is not None:
        raise UsageError(
            "%%gpumem takes only -o, -v, -q, --lines, --fit and --save. Put the code below it."
        )
    if typed.fit is not None and typed.lines:
        raise UsageError("--fit and --lines do not go together. Use one at a time.")
    if (typed.follow or typed.steps) and not options.lines:
        raise UsageError(f"{'--follow' if typed.follow else '--steps'} goes with --lines.")
    if typed.within is not None and typed.fit is None:
        raise UsageError("--within goes with --fit NAME.")


@magics_class
class GpuMemMagic(Magic):
    parser = _parser()

    hint = Bool(True, help="After an out-of-memory error, say what holds the memory.").tag(
        config=True
    )

    rest_after = Float(
        600,
        min=0,
        help="Seconds without a cell or a click after which the panel stops refreshing, "
        "so that the server can cull an idle kernel.",
    ).tag(config=True)

    def attach(self) -> None:
        super().attach()
        self._watching: Watch | None = None
        self._tracking: CellTracking | None = None
        install_hint(self, lambda: self.hint)
        self.undo.callback(self._close)

    def _watch(self) -> "Watch":
        from nbgpu.magics.gpumem_watch import Watch

        self._watching = self._watching or Watch(self.shell)
        return self._watching

    def _close(self) -> None:
        _stop_cluster_view()
        self._track(False)
        if self._watching:
            self._watching.close()

    def _complete(self, _shell: object, event: Any) -> list[str]:
        before = event.text_until_cursor.removesuffix(event.symbol).split()
        if before[-1:] == ["track"] and not event.symbol.startswith("-"):
            return list(_SWITCH)
        if before[-1:] == ["vars"] and not event.symbol.startswith("-"):
            return [name for name in self.shell.user_ns if name not in self.shell.user_ns_hidden]
        return super()._complete(_shell, event)

    @line_cell_magic
    def gpumem(self, line: str, cell: str | None = None) -> Any:
        __tracebackhide__ = True
        words = split(line)
        typed, options = self.parser.parse(words), self.parse(words)
        if cell is not None and typed.fit is not None:
            return self._fit(cell, typed, options)
        if cell is not None:
            return self._measure(cell, typed, options)
        command = _command(typed)
        if command is None:
            return self._show(" ".join(typed.words) or None, options)
        if command in ("stop", "track"):
            said = self._stop() if command == "stop" else self._track(typed.words[1] == "on")
            return None if options.quiet else print(said)
        return self.deliver(self._answer(*typed.words, options=options), options)

    gpumem.__doc__ = parser.format_help()

    def _show(self, label: str | None, options: argparse.Namespace) -> object:
        if options.cluster:
            client = self.variable(options.cluster)
            from nbgpu.magics import clustered

            if options.once:
                return self.deliver(clustered.memory_once(client, label), options)
            if not options.quiet:
                clustered.memory_live(client)
        elif options.once or options.quiet or not has_front_end(self.shell):
            from nbgpu.monitor.usage import memory_usage

            return self.deliver(memory_usage(label=label), options)
        else:
            self._watch().show_panel()
        return None

    @collector_paused()  # or the imports would collect the garbage that `vars` is to find
    def _answer(
        self, command: str, name: str | None = None, *, options: argparse.Namespace
    ) -> object:
        from nbgpu import shell
        from nbgpu.monitor import history
        from nbgpu.monitor.usage import memory_usage

        if command == "vars":
            return shell.holders_in(self.shell, self.shell.user_ns, name, options.budget)
        if command == "free":
            return shell.free_in(self.shell)
        from nbgpu.report.memory_plot import figure

        return figure(history.HISTORY, [device.uuid for device in memory_usage()])

    def _stop(self) -> str:
        clustered = _stop_cluster_view()
        if not (self._watching and self._watching.live):
            return "Stopped." if clustered else "The panel is not running."
        self._watching.stop_panel()
        return "Stopped. The panel's last picture stays in its place."

    def _track(self, on: bool) -> str:
        if on and not self._tracking:
            from nbgpu.magics.gpumem_track import CellTracking

            self._tracking = CellTracking(self.shell)
        elif self._tracking and not on:
            self._tracking.close()
            self._tracking = None
        return "Each cell now ends with its change and peak." if on else "Tracking is off."

    def _fit(self, source: str, typed: argparse.Namespace, options: argparse.Namespace) -> Any:
        __tracebackhide__ = True
        _check_cell(typed, options)
        from nbgpu.magics import keeping
        from nbgpu.magics.cell import without_own_frames
        from nbgpu.magics.gpumem_fit import fit_cell

        path = keeping.target(options)
        try:
            fit = fit_cell(self.shell, source, typed.fit, options.within, quiet=options.quiet)
        except BaseException as error:
            raise without_own_frames(error)  # noqa: B904 (it is the same error)
        result = self.deliver(fit := keeping.with_cell(fit, source), options)
        if path:
            fit.save(path)
        return result

    def _measure(self, source: str, typed: argparse.Namespace, options: argparse.Namespace) -> Any:
        __tracebackhide__ = True
        _check_cell(typed, options)
        from nbgpu.magics import keeping
        from nbgpu.magics.cell import Cell, without_own_frames
        from nbgpu.magics.progress import ProgressLine
        from nbgpu.memory.tracker import MemoryTracker

        path = keeping.target(options)
        if options.lines:
            from nbgpu.memory.by_line import ByLine
            from nbgpu.record.source import packages

            lines = ByLine(packages(options.follow), self.shell.user_ns, parse_steps(options.steps))
            reading = ProgressLine(self.shell).if_slow("Adding up the allocations")
            tracker = MemoryTracker(lines, reading=reading)
        else:
            tracker = MemoryTracker()
        try:
            body = Cell(self.shell, source)
            with keeping.offering(source) as stacked, tracker:
                value = body.run()
        except BaseException as error:
            # The peak matters most when memory ran out.
            with log.suppressed("showing the figures", UsageError):
                options.output = False
                self.deliver(tracker.result, options)
            raise without_own_frames(error)  # noqa: B904 (it is the same error)
        change = tracker.result if options.lines else _with_advice(tracker.result)
        change = keeping.with_cell(change, source)
        result = self.deliver(change, options)
        stacked.finish(change, path, self.shell.user_ns)
        return result if options.output else value


def _with_advice(change: "MemoryChange") -> "MemoryChange":
    """On the host only the profiler sees PyTorch's tensors, and that costs too much unasked."""
    from dataclasses import replace

    from nbgpu.frameworks.base import CPU

    resident = any(device.uuid == CPU and not device.libraries for device in change.devices)
    if not resident or "torch" not in sys.modules:
        return change
    advice = "`%%gpumem --lines` gives the exact peak of PyTorch's tensors on the CPU."
    return replace(change, notes=(*change.notes, advice))


def _stop_cluster_view() -> bool:
    clustered = sys.modules.get("nbgpu.magics.clustered")
    return bool(clustered and clustered.stop())
