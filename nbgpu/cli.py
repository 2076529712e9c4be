"""The `nbgpu` command. Each subcommand imports only what it needs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from nbgpu import log
from nbgpu.errors import NbgpuError, NoFreeGpuError
from nbgpu.version import __version__

# Of `nbgpu run`: sysexits.h's "try again later", then those of `env` and `timeout`.
NO_FREE_GPU, CANNOT_BIND, CANNOT_EXECUTE, NO_SUCH_COMMAND = 75, 125, 126, 127


def _list(options: argparse.Namespace) -> int:
    from nbgpu.report.listing import show

    show(as_json=options.json, watch=options.watch)
    return 0


def _bind_for_command(options: argparse.Namespace) -> None:
    import signal

    from nbgpu.binding.announce import place_reporter, say
    from nbgpu.binding.binder import fulfil
    from nbgpu.binding.request import make_request

    names = ("count", "min_free", "wait", "share", "limit", "require")
    given = {name: getattr(options, name) for name in names}
    request = make_request(options.gpu, **given, caller="command")
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # leave the queue tidily
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    say(fulfil(request, place_reporter()))


def _no_such_command(name: str) -> str:
    advice = ""
    if os.path.isfile(name):
        advice = f" Write `python {name}`." if name.endswith(".py") else f" Write `./{name}`."
    elif "=" in name.partition(" ")[0]:
        advice = " Set variables before `nbgpu run`."
    elif " " in name:
        advice = " Leave out the quotes around the command, or put `sh -c` before them."
    return f"There is no command {name!r}.{advice}"


def _run(options: argparse.Namespace) -> int:
    import shutil
    import signal

    from nbgpu.binding import command
    from nbgpu.binding.announce import say

    if not options.command:
        say("Name a command, as in `nbgpu run -- python train.py`.")
        return 2
    name = options.command[0]
    if not shutil.which(name):  # found out now, and not after an hour in the queue
        exists = os.sep in name and os.path.exists(name)
        say(f"Cannot run {name!r}: it is not executable." if exists else _no_such_command(name))
        return CANNOT_EXECUTE if exists else NO_SUCH_COMMAND
    try:
        _bind_for_command(options)
    except NbgpuError as error:
        say(error)
        return NO_FREE_GPU if isinstance(error, NoFreeGpuError) else CANNOT_BIND
    except KeyboardInterrupt:
        if os.name == "posix":
            command.take_default_action(signal.SIGINT)  # only this stops a shell's loop of jobs
        raise
    try:
        return command.run(options.command, lambda warning: say(f"Warning: {warning}"))
    except FileNotFoundError:
        say(f"Cannot run {name!r}: it has gone, or the interpreter in its first line is missing.")
        return NO_SUCH_COMMAND
    except OSError as error:
        say(f"Cannot run {name!r}: {error.strerror}.")
        return CANNOT_EXECUTE


def _demo(_options: argparse.Namespace) -> int:
    from nbgpu import demo

    return demo.run()


def _doctor(options: argparse.Namespace) -> int:
    from nbgpu.doctor import examine

    if sys.stderr.isatty():
        print("Testing, for up to a minute.", file=sys.stderr)
    report = examine()
    print(report.to_json() if options.json else report)
    return 0 if report.ok else 1


def _workshop(options: argparse.Namespace) -> int:
    from nbgpu import workshop

    return workshop.run(options.folder, launch=not options.no_launch)


def _add_run_options(run: argparse.ArgumentParser) -> None:
    run.usage = "%(prog)s [options] -- COMMAND..."
    run.epilog = (
        f"The exit status is the command's, or {NO_FREE_GPU} if no GPU is free, {CANNOT_BIND} if "
        f"binding fails otherwise, {CANNOT_EXECUTE} if the command cannot be run, and "
        f"{NO_SUCH_COMMAND} if there is no such command."
    )
    add = run.add_argument
    add("-n", dest="count", metavar="N", type=int, help="take N GPUs: all or none")
    add("--gpu", default="auto", metavar="2,3", help="take these GPUs, by number or UUID")
    add("--min-free", metavar="SIZE", help="need this much free memory")
    add("--wait", nargs="?", const=True, metavar="TIME", help="queue, at most this long")
    add("--share", action="store_true", help="take the least crowded GPU even if none is free")
    add("--limit", metavar="SIZE", help="cap CuPy's, PyTorch's and JAX's pools")
    add("--require", action="store_true", help="fail rather than run on the CPU")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(run=_run)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nbgpu",
        description="With no command, list the GPUs and who is on them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"nbgpu {__version__}")
    parser.add_argument("--json", action="store_true", help="list them as JSON")
    parser.add_argument("--watch", action="store_true", help="list them every second, until Ctrl-C")
    parser.set_defaults(run=_list)
    commands = parser.add_subparsers(title="commands")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    _add_run_options(command("run", "run a command on a free GPU, and hold the GPU until it ends"))
    command("demo", "run the three magics in this terminal").set_defaults(run=_demo)
    doctor = command("doctor", "test nbgpu's assumptions on this machine")
    doctor.add_argument(
        "--json",
        action="store_true",
        default=argparse.SUPPRESS,
        help="print JSON, for a bug report",
    )
    doctor.set_defaults(run=_doctor)
    workshop = command("workshop", "copy the notebooks to a folder and open JupyterLab there")
    workshop.add_argument(
        "folder", nargs="?", type=Path, default=Path("nbgpu-workshop"), help="default: %(default)s"
    )
    workshop.add_argument("--no-launch", action="store_true", help="only copy the notebooks")
    workshop.set_defaults(run=_workshop)
    return parser


def _split_run(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the options of `nbgpu run`, and its command, which need not follow a `--`.

    argparse would take the command for the time of `--wait`, and its versions differ in which
    `--` they drop.
    """
    from nbgpu.units import is_unit

    options, rest = [], words[:]
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        options.append(word)
        if not rest or rest[0].startswith("-"):
            continue
        is_time = rest[0].lstrip(".")[:1].isdigit() or rest[1:2] == ["--"]
        if word in ("-n", "--gpu"):
            options.append(rest.pop(0))
        elif word in ("--min-free", "--limit") or (word == "--wait" and is_time):
            options.append(rest.pop(0))
            if rest and options[-1][-1:].isdigit() and is_unit(rest[0]):
                options[-1] += rest.pop(0)  # as in `--limit 4 GB`
    return options, rest


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = make_parser()
    if arguments[:1] == ["run"]:
        words, command = _split_run(arguments[1:])
        options = parser.parse_args(["run", *words])
        options.command += command
        return options
    options = parser.parse_args(arguments)
    if options.run is not _list and (
        options.watch or (options.json and options.run is not _doctor)
    ):
        parser.error("--json and --watch list the GPUs, and take no command")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can draw the bars
    try:
        status = int(options.run(options))
        if sys.stdout:
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `nbgpu --watch | head`
        log.debug("the reader of the output has gone")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return 141
    except NbgpuError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
