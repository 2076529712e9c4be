import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from standin import spec as specs

# Binds when told to, reports, and holds on until its input closes.
_STARTER = """
import json, sys, nbgpu
nbgpu.bind
print("ready", flush=True)
options = json.loads(input())
try:
    print(json.dumps([device.label for device in nbgpu.bind(**options).devices]), flush=True)
except nbgpu.NoFreeGpuError:
    print("[]", flush=True)
sys.stdin.read()
"""
# Starts CUDA as a library that nbgpu has never heard of would.
_CUDA_OFFERS = """
import ctypes, uuid
def cuda_offers():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0):
        return []
    driver.cuDeviceGetCount(ctypes.byref(count))
    raws = [ctypes.create_string_buffer(16) for _ in range(count.value)]
    for ordinal, raw in enumerate(raws):
        driver.cuDeviceGetUuid_v2(raw, ordinal)
    return [str(uuid.UUID(bytes=raw.raw)) for raw in raws]
"""


# Leaves a kernel that has not started CUDA as good as new, but for its variables and folder.
_START_AGAIN = """
import os, sys
get_ipython().extension_manager.unload_extension("nbgpu")
get_ipython().config.pop("GpuMagic", None)
for name in [name for name in sys.modules if name.partition(".")[0] in ("nbgpu", "pynvml")]:
    del sys.modules[name]
os.environ.clear(), os.environ.update({env!r}), os.chdir({folder!r})
%load_ext nbgpu
"""


def _equip(kernel, offers):
    kernel.run(f"import os, subprocess, sys, nbgpu\n{_CUDA_OFFERS}")
    keys = {gpu["uuid"][4:]: key for key, gpu in specs.flatten(kernel.machine.spec).items()}
    kernel.offered = lambda: [keys[uuid] for uuid in kernel.value(offers)]
    kernel.mask = lambda: kernel.value("os.environ.get('CUDA_VISIBLE_DEVICES')")
    return kernel


@pytest.fixture
def fresh(machine, kernel):
    """fresh(spec) gives a new kernel there, whose `offered()` starts CUDA and names its GPUs."""
    return lambda spec, **variables: _equip(kernel(machine(spec), **variables), "cuda_offers()")


@pytest.fixture(scope="module")
def _shared(module_machine, module_kernel):
    return module_kernel(module_machine("single"))


@pytest.fixture
def on(_shared, environment, tmp_path):
    """As `fresh`, but in the module's one kernel, whose `offered()` starts CUDA in a child."""

    def start(spec, **variables):
        described = specs.load(spec)
        del described["device_defaults"]  # already applied
        assert not described.pop("missing_symbols"), "these need a fresh kernel"
        _shared.machine.update(**described)
        env = environment(_shared.machine, **variables)
        _shared.run(_START_AGAIN.format(env=env, folder=str(tmp_path)))
        child = [sys.executable, "-S", "-c", f"{_CUDA_OFFERS}print(*cuda_offers())"]
        return _equip(_shared, f"subprocess.check_output({child!r}, text=True).split()")

    yield start
    assert _shared.machine.calls(_shared.pid)["cuInit"] == 0


@pytest.fixture
def crowd(environment, cleanup):
    """crowd(machine, n, **options) binds n processes at one moment. Returns them and their GPUs."""

    def start(host, size, **options):
        command = [sys.executable, "-c", _STARTER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        people = [subprocess.Popen(command, env=environment(host), **pipes) for _ in range(size)]
        for person in people:
            cleanup.enter_context(person)
            cleanup.callback(person.kill)
        for person in people:
            assert person.stdout.readline() == "ready\n"
        for person in people:
            print(json.dumps(options), file=person.stdin, flush=True)
        return people, [json.loads(person.stdout.readline()) for person in people]

    return start


@pytest.fixture
def public_leases(cleanup):
    """public_leases(machine) opens it to all Unix users, and gives a lease folder for them."""
    if os.geteuid():
        pytest.skip("only root can become other users")

    def prepare(host):
        base = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        base.chmod(0o1777)
        state = Path(host.env["STANDIN_STATE"])
        state.parent.chmod(0o755)
        state.chmod(0o666)
        return base / "leases"

    return prepare


@pytest.fixture
def until():
    """until(condition) waits for it to be true, and returns its value."""

    def wait(condition):
        while not (value := condition()):
            time.sleep(0.02)
        return value

    return wait


@pytest.fixture
def run(environment, cleanup, tmp_path):
    """run(machine, options, *command) starts `nbgpu run`, with pipes for its three streams."""

    def start(host, options, *command, **popen):
        arguments = [sys.executable, "-m", "nbgpu", "run", *options.split(), "--", *command]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        popen = pipes | {"env": environment(host), "cwd": tmp_path, "text": True} | popen
        # A suite that a script starts with `&` ignores Ctrl-C, and its children would too.
        popen["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        process = cleanup.enter_context(subprocess.Popen(arguments, **popen))
        cleanup.callback(process.kill)
        return process

    return start
