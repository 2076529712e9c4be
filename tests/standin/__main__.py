"""python -m standin {run MACHINE COMMAND... | setup-cupy}, with tests/ on PYTHONPATH."""

import argparse
import signal
import subprocess
import sys

from .build import why_not
from .machine import Machine
from .setup_cupy import setup_cupy


def run(machine_file, command):
    with Machine(machine_file) as machine:
        child = subprocess.Popen(command, env=machine.env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
    return status if status >= 0 else 128 - status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("setup-cupy", help="make this environment's CuPy usable on the stand-in")
    runner = actions.add_parser("run", help="run a command on a described machine")
    runner.add_argument("machine", help="a JSON file, or the name of one in machines/")
    runner.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if reason := why_not():
        return reason
    if args.action == "setup-cupy":
        setup_cupy(sys.prefix)
        return 0
    return run(args.machine, args.command) if args.command else "no command given"


sys.exit(main())
