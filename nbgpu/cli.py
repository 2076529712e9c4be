"""The `nbgpu` command. Each subcommand imports only what it needs."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from nbgpu.errors import NbgpuError
from nbgpu.version import __version__


def _list(_options: argparse.Namespace) -> int:
    from nbgpu.binding import survey
    from nbgpu.views.devices import table_text

    print(table_text(survey()))
    return 0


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


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nbgpu",
        description="With no command, list the GPUs and who is on them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"nbgpu {__version__}")
    parser.set_defaults(run=_list)
    commands = parser.add_subparsers(title="commands")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, allow_abbrev=False)

    command("demo", "run the three magics in this terminal").set_defaults(run=_demo)
    doctor = command("doctor", "test nbgpu's assumptions on this machine")
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    doctor.set_defaults(run=_doctor)
    workshop = command("workshop", "copy the notebooks to a folder and open JupyterLab there")
    workshop.add_argument(
        "folder", nargs="?", type=Path, default=Path("nbgpu-workshop"), help="default: %(default)s"
    )
    workshop.add_argument("--no-launch", action="store_true", help="only copy the notebooks")
    workshop.set_defaults(run=_workshop)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can draw the bars
    try:
        return int(options.run(options))
    except NbgpuError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
