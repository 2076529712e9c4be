"""`%gpu`: list the GPUs, or bind this kernel to some."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from IPython.core.magic import line_magic, magics_class

from nbgpu.errors import BindingError, UsageError
from nbgpu.magics.base import Magic
from nbgpu.magics.front_end import has_front_end
from nbgpu.magics.parser import Parser, checked, positive_integer
from nbgpu.magics.words import split
from nbgpu.units import did_you_mean, format_duration, parse_duration, parse_size

if TYPE_CHECKING:
    from nbgpu.binding.waiting import OnWait, Progress

PARSER = Parser(
    "%gpu",
    usage="%gpu [auto | NUMBER,... | UUID,... | cpu | release | info | doctor] [options]",
    description="""\
List the GPUs, or bind this kernel to one that is really free. Bind before
anything uses CUDA; importing a framework first is fine.

  (nothing)   every GPU: memory, load, who is on it, and which one is mine
  auto        bind to the best free GPU, or to the CPU if the machine has none
  2  2,3      bind to these GPUs even if busy; also cuda:2, gpu2, GPU-1a2b, MIG-...
  cpu, none   hide every GPU
  release     give the binding up
  info        CPU, RAM, driver, CUDA, cuDNN and frameworks
  doctor      test nbgpu's own assumptions on this machine""",
    examples="""\
  %gpu auto
  %gpu auto -n 2 --min-free 20GB --wait 10m
  %gpu auto --share --limit 4GB
  %gpu 2,3
  %gpu info -v machine""",
    subcommands=("auto", "cpu", "none", "release", "info", "doctor"),
)
_add = PARSER.add_argument
_add("target", nargs="*", help=argparse.SUPPRESS)
_add("-n", dest="count", metavar="N", type=positive_integer, help="take N GPUs: all or none")
_add("--min-free", metavar="SIZE", type=checked(parse_size), help="need this much free memory")
_add(
    "--wait",
    nargs="?",
    const=True,
    metavar="TIME",
    type=checked(parse_duration),
    help="queue for a free GPU, at most this long",
)
_add(
    "--share",
    action=argparse.BooleanOptionalAction,
    help="take the least crowded GPU even if none is free",
)
_add(
    "--limit",
    metavar="SIZE",
    type=checked(parse_size),
    help="cap CuPy's, PyTorch's and JAX's pools",
)
_add("--require", action="store_true", help="fail rather than bind the CPU")
_add("--switch", action="store_true", help="if CUDA has started, set the current device instead")
_add("--cluster", metavar="CLIENT", help="do the same on each worker of a Dask client")
PARSER.add_result_options()

_BINDING_OPTIONS = ("count", "min_free", "wait", "share", "limit", "require", "switch")
_COUNT_SECONDS_S = 120  # a longer wait is shown in whole minutes


class _WaitStatus:
    """How a wait is going, shown so that nothing of it is left once the wait is over."""

    def __init__(self, shell: Any) -> None:
        self._in_notebook = has_front_end(shell)
        self._handle: Any = None
        self._shown = ""

    def report(self, progress: "Progress") -> None:
        place = f"number {progress.place} in the queue, " if progress.place else ""
        waited = int(progress.waited)
        # Each update is a message that the browser must draw, so they thin out.
        so_far = format_duration(waited if waited < _COUNT_SECONDS_S else waited - waited % 60)
        text = f"Waiting for a GPU: {place}{so_far} so far. Interrupt to stop."
        if self._in_notebook and progress.shortage:
            text += f"\n{progress.shortage.cause}"
        self.show(text)

    def show(self, text: str) -> None:
        from IPython.display import display

        if text == self._shown:
            return
        bundle = {"text/plain": text} if text else {}
        if not self._in_notebook:
            print(f"\r{'':{len(self._shown)}}\r{text}", end="", flush=True)
        elif self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)
        self._shown = text


@contextmanager
def _wait_status(shell: Any, quiet: bool) -> Iterator["OnWait | None"]:
    status = _WaitStatus(shell)
    try:
        yield None if quiet else status.report
    except KeyboardInterrupt:
        raise BindingError("Stopped waiting for a GPU. The binding is as it was.") from None
    finally:
        status.show("")


def _is_reloading() -> bool:
    """IPython unloads an extension in order to reload it, and tells it nothing of the reason."""
    import traceback

    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    return bool(callers & {"reload_extension", "load_ipython_extension"})


@magics_class
class GpuMagic(Magic):
    parser = PARSER

    def attach(self) -> None:
        super().attach()
        self.on("pre_run_cell", self._renew)
        self.on("post_run_cell", self._verify)
        self.undo.callback(self._release_if_bound)

    @line_magic
    def gpu(self, line: str) -> object:
        words = split(line)
        options = self.parse(words)
        target = " ".join(options.target)
        command = target.lower()
        self._check(command, PARSER.parse(words))
        self._renew()
        if options.cluster:
            return self.deliver(self._run_on_cluster(command, options), options)
        if command == "release":
            self._release(options.quiet)
            return None
        return self.deliver(self._run(command, target, options), options)

    gpu.__doc__ = PARSER.format_help()

    @staticmethod
    def _check(command: str, typed: argparse.Namespace) -> None:
        """Refuse a misspelt subcommand, and options that the subcommand would ignore."""
        word = command.partition(" ")[0]
        if word.isalpha() and word not in (*PARSER.subcommands, "gpu", "cuda"):
            advice = did_you_mean(word, PARSER.subcommands)
            raise UsageError(f"%gpu has no subcommand {word!r}. {advice}")
        if word in PARSER.subcommands and word != command:
            extra = command.removeprefix(word).strip()
            raise UsageError(f"`%gpu {word}` does not take {extra!r}. See `%gpu?`.")
        binds = command not in ("", "release", "info", "doctor", "cpu", "none")
        if not binds and any(getattr(typed, name) for name in _BINDING_OPTIONS):
            raise UsageError("Those options go with `%gpu auto`, or with a GPU's number.")

    @staticmethod
    def _binding_options(options: argparse.Namespace) -> dict[str, Any]:
        given = {name: getattr(options, name) for name in _BINDING_OPTIONS}
        return {name: value for name, value in given.items() if value is not None}

    def _run(self, command: str, target: str, options: argparse.Namespace) -> object:
        from nbgpu import binding
        from nbgpu.binding.binder import fulfil
        from nbgpu.binding.request import make_request

        if not command:
            return binding.survey(ask_cuda=True)
        if command == "info":
            from nbgpu.binding.info import system_info

            return system_info()
        if command == "doctor":
            from nbgpu.doctor import examine

            return examine()
        request = make_request(target, **self._binding_options(options))
        with _wait_status(self.shell, options.quiet) as report:
            return fulfil(request, report)

    def _run_on_cluster(self, command: str, options: argparse.Namespace) -> object:
        from nbgpu import cluster
        from nbgpu.binding.request import make_request

        if command not in ("", "auto", "release") or options.switch:
            raise UsageError(
                "`--cluster` goes with `%gpu`, `%gpu auto` and `%gpu release`, "
                "and not with `--switch`."
            )
        client = self.variable(options.cluster)
        if command != "auto":
            return cluster.release(client) if command else cluster.survey(client)
        request = make_request(command, **self._binding_options(options))
        with _wait_status(self.shell, options.quiet) as report:
            return cluster.bind(client, request, report)

    @staticmethod
    def _release(quiet: bool) -> None:
        from nbgpu import binding
        from nbgpu.hardware import claim, cuda

        message = "This kernel is not bound." if claim.bound() is None else "Released."
        if claim.bound() and cuda.started():
            message += " CUDA keeps its devices, and its memory on them, until the kernel restarts."
        binding.release()
        if not quiet:
            print(message)

    @staticmethod
    def _release_if_bound() -> None:
        state = sys.modules.get("nbgpu.binding.state")
        if state and not _is_reloading():
            state.release()

    @staticmethod
    def _renew(_cell: object = None) -> None:
        state = sys.modules.get("nbgpu.binding.state")
        for warning in state.renew() if state else ():
            print(f"Warning: {warning}", file=sys.stderr)

    @staticmethod
    def _verify(_result: object) -> None:
        state = sys.modules.get("nbgpu.binding.state")
        if state and (problem := state.verify()):
            print(f"Warning: {problem}", file=sys.stderr)
