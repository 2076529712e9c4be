"""Fixtures that run real kernels and scripts on described machines, and the reasons to skip."""

import collections
import functools
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock
from xml.etree import ElementTree

import pytest

import harness
import standin
from nbgpu.errors import DriverError
from nbgpu.hardware import discovery
from standin import build, setup_cupy

if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")
else:  # a GPU machine with no network may lack it, and must still collect the GPU tests
    skip = MagicMock(return_value=pytest.mark.skip(reason="needs hypothesis"))
    absent = MagicMock(given=skip, settings=skip, example=skip)
    for name in ("", ".strategies", ".extra", ".extra.numpy"):
        sys.modules[f"hypothesis{name}"] = absent

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Fixtures that start a process or a compiler, which is where the suite's time goes.
SLOW_FIXTURES = {"environment", "machine", "module_kernel", "module_machine", "use"}


def pytest_addoption(parser):
    add = parser.addoption
    add("--forbid-skips", action="store_true", help="fail any skipped test not marked gpu")
    add("--quick", action="store_true", help="only tests that start no process, and the main job")
    add("--only-skipped", metavar="XML", help="only what an earlier run's --junitxml skipped")


def _skipped_in(junit_xml):
    cases = ElementTree.parse(junit_xml).iterfind(".//testcase[skipped]")
    return {f"{case.get('classname')}.{case.get('name')}".lstrip(".") for case in cases}


def pytest_collection_modifyitems(config, items):
    def dotted(nodeid):
        """Return the names that JUnit's file has for a test's module and for the test."""
        address, bracket, parameters = nodeid.partition("[")
        path, *names = address.split("::")
        module = path.removesuffix(".py").replace("/", ".")
        return module, ".".join([module, *names]) + bracket + parameters

    if junit_xml := config.getoption("--only-skipped"):
        skipped = _skipped_in(junit_xml)
        items[:] = [item for item in items if skipped.intersection(dotted(item.nodeid))]
        if lost := skipped.difference(*(dotted(item.nodeid) for item in items)):
            raise pytest.UsageError(f"These were skipped, and are not found now: {sorted(lost)}")
    if config.getoption("--quick"):
        items[:] = [item for item in items if item.get_closest_marker("quick") or not _cost(item)]
    # The longest files go first, or one worker would be left with them at the end.
    costs = collections.Counter()
    for item in items:
        costs[item.path] += _cost(item)
    items.sort(key=lambda item: -costs[item.path])


def _cost(item):
    """Return roughly how many seconds a test takes."""
    if item.get_closest_marker("browser"):
        return 15
    return 5 if _needs(item) else int(not SLOW_FIXTURES.isdisjoint(item.fixturenames))


def _installed(distribution):
    return any(importlib.metadata.distributions(name=distribution))


@functools.cache
def _why_not(need):
    """Return why a marker's or a module's need is not met here, or None."""
    if need == "gpu":
        try:
            return None if discovery.all_gpus() else "needs a real NVIDIA GPU"
        except DriverError as error:
            return str(error)
    if need == "cupy":
        return None if setup_cupy.is_set_up() else "needs CuPy prepared by scripts/test"
    if need == "torch":
        found = _installed("torch") and _installed("nvidia-cudnn-cu13")
        return None if found else "needs a CUDA 13 build of PyTorch, which .ci/run installs"
    if need == "cpu_torch":
        return None if _installed("torch") else "needs PyTorch, which .ci/run installs"
    if need == "browser":
        found = shutil.which("chromium") and _installed("playwright") and _installed("jupyterlab")
        return None if found else "needs chromium, Playwright and JupyterLab"
    module = need.removeprefix("module ")
    return None if importlib.util.find_spec(module) else f"needs {module}"


def _needs(item):
    markers = "gpu", "cupy", "torch", "cpu_torch", "browser"
    needs = [name for name in markers if item.get_closest_marker(name)]
    return needs + [f"module {name}" for mark in item.iter_markers("needs") for name in mark.args]


def pytest_runtest_setup(item):
    for reason in filter(None, map(_why_not, _needs(item))):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    forbidden = item.config.getoption("--forbid-skips") and not item.get_closest_marker("gpu")
    if report.skipped and forbidden:
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr}"
    return report


def _machines(cleanup):
    if reason := build.why_not():
        pytest.skip(reason)
    return lambda spec, **changes: cleanup.enter_context(standin.Machine(spec, **changes))


def _environments(node, folder):
    def make(machine=None, **changes):
        path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        env = machine.env if machine else dict(os.environ, PYTHONPATH=os.pathsep.join(path))
        if machine:
            changes = {"CUDA_VISIBLE_DEVICES": None, "CUDA_DEVICE_ORDER": None} | changes
        elif not node.get_closest_marker("gpu") and not _why_not("gpu"):
            env["CUDA_VISIBLE_DEVICES"] = ""
        env |= {"NBGPU_LEASE_DIR": folder / "leases", "IPYTHONDIR": folder / "ipython"}
        env |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"} | changes
        return {name: str(value) for name, value in env.items() if value is not None}

    return make


def _kernels(environment, folder, cleanup):
    def start(machine=None, *, load=True, **variables):
        started = harness.Kernel(environment(machine, **variables), folder)
        cleanup.callback(started.close)
        started.machine = machine
        if load:
            started.run("%load_ext nbgpu")
        return started

    return start


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def machine(cleanup):
    """machine("server8" or a dict, KEY=value) gives a stand-in machine."""
    return _machines(cleanup)


@pytest.fixture
def environment(request, tmp_path):
    """environment(machine, NAME=value or None) gives the variables for a child process.

    With no machine, real GPUs are hidden, except from tests marked gpu.
    """
    return _environments(request.node, tmp_path)


@pytest.fixture
def kernel(environment, tmp_path, cleanup):
    """kernel(machine, NAME=value) gives a real kernel, with nbgpu loaded unless load=False."""
    return _kernels(environment, tmp_path, cleanup)


@pytest.fixture(scope="module")
def module_machine():
    """Like `machine`, for fixtures that a module's tests share."""
    with ExitStack() as stack:
        yield _machines(stack)


@pytest.fixture(scope="module")
def module_kernel(request, tmp_path_factory):
    """Like `kernel`, for fixtures that a module's tests share. Each has a folder of its own."""

    def start(*arguments, **options):
        folder = tmp_path_factory.mktemp("kernel")
        return _kernels(_environments(request.node, folder), folder, stack)(*arguments, **options)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def script(environment, tmp_path):
    """script(code, machine, NAME=value) runs plain Python and returns what it printed."""

    def run(code, machine=None, **variables):
        return harness.run_script(code, environment(machine, **variables), tmp_path)

    return run


@pytest.fixture
def terminal(environment, tmp_path):
    """terminal(*cells, machine=...) runs cells in terminal IPython and returns what it printed."""

    def run(*cells, machine=None, **variables):
        code = f"""
            from IPython.terminal.interactiveshell import TerminalInteractiveShell
            shell = TerminalInteractiveShell.instance(simple_prompt=True, colors="nocolor")
            for cell in {["%load_ext nbgpu", *cells]!r}:
                shell.run_cell(cell, store_history=True).raise_error()
        """
        return harness.run_script(code, environment(machine, **variables), tmp_path)

    return run
