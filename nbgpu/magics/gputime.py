"""`%%gputime` and `%gputime`: their options, and which of them go together."""

import argparse
import re
import sys
from glob import escape, glob
from typing import Any

from IPython.core.magic import line_cell_magic, magics_class, needs_local_scope, no_var_expand

from nbgpu import log
from nbgpu.errors import UsageError
from nbgpu.magics.base import Magic
from nbgpu.magics.parser import Parser, checked, positive_integer
from nbgpu.magics.words import split
from nbgpu.units import parse_duration

_EXAMPLES = """\
  %%gputime                              the true time of this cell, run once
  %gputime y = x @ x                     the same for one statement
  %gputime -r 20 -v t x @ x              median and IQR of 20 samples, stored in t
  %%gputime --trace                      where the time went, and what to try
  %%gputime --lines                      each statement's naive and true time
  %gputime --bytes 2*x.nbytes x + 1      with the rate in GB/s
  %gputime -r 9 --name fft convolve(x)   keep it under a name, and then:
  %gputime --compare direct fft          table and plot, against the first
  %%gputime --trace --save before.json   keep it in a file, and after a change:
  %gputime --compare before.json after   what changed, and where"""


def _runs(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 0 up")
    return int(text)


def _parser() -> Parser:
    parser = Parser(
        "%gputime",
        usage="%%gputime [options]\n"
        "       %gputime [options] [--] STATEMENT\n"
        "       %gputime --compare [LABEL | PATH ...]",
        description="Time code truthfully: wait for every device, run it once, and wait again.\n"
        "Variables and the last value behave as in any cell. -r, -n and --budget repeat the\n"
        "code, after a first run that is shown apart and a warm-up.",
        examples=_EXAMPLES,
    )
    add = parser.add_argument
    add("-r", dest="samples", metavar="SAMPLES", type=positive_integer, help="samples to take")
    add(
        "-n",
        dest="loops",
        metavar="LOOPS",
        type=positive_integer,
        help="runs in each sample (default: enough for 10 ms)",
    )
    add("--budget", metavar="TIME", type=checked(parse_duration), help="sample this long, as in 2s")
    add(
        "--warmup",
        metavar="RUNS",
        type=_runs,
        help="unmeasured runs after the first (default: for 200 ms)",
    )
    add("--trace", action="store_true", help="one run: steps, phases, findings and a timeline")
    add("--steps", metavar="FIRST:END", help="with --trace: the steps to record in detail")
    add("--follow", metavar="PACKAGE", action="append", help="with --trace: follow its lines too")
    add("--lines", action="store_true", help="time each statement, with a wait after it")
    add("--cold", action="store_true", help="flush the GPU's L2 cache before each run")
    add("--events", action="store_true", help="add the current stream's CUDA-event interval")
    add("--bytes", metavar="EXPR", help="bytes that one run moves, to give GB/s")
    add("--flops", metavar="EXPR", help="operations in one run, to give FLOP/s")
    add("--name", metavar="LABEL", help="keep the result for --compare")
    add("--compare", action="store_true", help="compare names or files (default: all names)")
    add("--cluster", metavar="CLIENT", help="wait for the workers of this Dask client")
    parser.add_save_option()
    parser.add_result_options()
    return parser


_STACKED = re.compile(r"\s*%%gpumem\b(?P<line>[^\n]*)\n(?P<body>.*)", re.DOTALL)
_REPEATS = {"samples": "-r", "loops": "-n", "budget": "--budget", "warmup": "--warmup"}
_LOCAL = _REPEATS | {
    name: f"--{name}" for name in ("trace", "steps", "follow", "lines", "cold", "events")
}
_EXCLUDES = {
    "compare": _LOCAL | {name: f"--{name}" for name in ("bytes", "flops", "name", "cluster")},
    "cluster": _LOCAL,
    "trace": _REPEATS | {"lines": "--lines"},
    "lines": _REPEATS,
}


@magics_class
class GpuTimeMagic(Magic):
    parser = _parser()

    def attach(self) -> None:
        super().attach()
        self.undo.callback(_end_helper_threads)

    def _complete(self, _shell: object, event: Any) -> list[str]:
        if event.symbol.startswith("-"):
            return self.parser.options
        if "--compare" in event.line.split():
            from nbgpu.timing import recent

            return [*recent.named(), *glob(f"{escape(event.symbol)}*.json*")]
        # IPython offers no variables after an option.
        hidden = self.shell.user_ns_hidden
        return [name for name in self.shell.user_ns if name not in hidden and name[:1] != "_"]

    def _options(self, words: list[str]) -> argparse.Namespace:
        """Parse the words. Site defaults give way to a mode that cannot use them."""
        typed, options = self.parser.parse(words), self.parse(words)
        for mode, excluded in _EXCLUDES.items():
            for name, spelling in excluded.items() if getattr(options, mode) else ():
                if getattr(typed, name) != self.parser.get_default(name):
                    raise UsageError(f"--{mode} and {spelling} do not go together. Drop one.")
                setattr(options, name, self.parser.get_default(name))
        if typed.warmup is not None and not (options.samples or options.loops or options.budget):
            raise UsageError("--warmup is for repeated timings. Add -r, -n or --budget.")
        return options

    def _expand(self, word: str, local_ns: dict[str, Any] | None) -> str:
        from IPython.utils.text import DollarFormatter

        if "$" not in word and "{" not in word:
            return word
        try:
            return DollarFormatter().vformat(word, (), {**self.shell.user_ns, **(local_ns or {})})
        except Exception:
            log.debug("%r was not expanded", word)
            return word  # as in every other magic

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def gputime(
        self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None
    ) -> Any:
        __tracebackhide__ = True
        from nbgpu.magics import gputime_run
        from nbgpu.magics.cell import Cell, without_own_frames
        from nbgpu.timing import recent

        words, rest = self.parser.split_options(
            line, lambda word: self._expand(word, local_ns), statement=cell is None
        )
        if "--compare" in words:
            if cell and cell.strip():
                raise UsageError("--compare runs no code. Write `%gputime --compare`, with one %.")
            return gputime_run.compare(self, *self._labels(words, rest, local_ns))
        options = self._options(words)
        has_statement = rest and not rest.startswith("#")
        if cell is not None and has_statement:
            raise UsageError(
                f"%%gputime takes only options on its first line, and {rest!r} is none. "
                "Put code below it, and quotes around a value that has spaces."
            )
        if cell is None and not has_statement:
            raise UsageError(
                "There is nothing to time. Write `%gputime STATEMENT`, or start a cell with "
                "`%%gputime`."
            )
        try:
            if cell and (stacked := _STACKED.fullmatch(cell)):
                # Inside the timing, %%gpumem's own readings would count as the cell's time.
                below = f"%%gputime {line}\n{stacked['body']}"
                return self.shell.run_cell_magic("gpumem", stacked["line"], below)
            body = Cell(self.shell, rest if cell is None else cell, local_ns)
            return gputime_run.time(self, options, body)
        except BaseException as error:
            recent.remember_failure(options.name, error)
            raise without_own_frames(error)  # noqa: B904 (it is the same error)

    def _labels(
        self, words: list[str], rest: str, local_ns: dict[str, Any] | None
    ) -> tuple[argparse.Namespace, list[str]]:
        """Take the labels from after --compare, where more options may follow them."""
        more = [self._expand(word, local_ns) for word in split(rest)]
        end = next((i for i, word in enumerate(more) if word.startswith("-")), len(more))
        return self._options(words + more[end:]), more[:end]

    gputime.__doc__ = parser.format_help()


def _end_helper_threads() -> None:
    if interruptible := sys.modules.get("nbgpu.hardware.interruptible"):
        interruptible.end_idle_helpers()
