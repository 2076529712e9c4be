"""One stand-in machine: its state file, its environment and its counters."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import json
import mmap
import operator
import os
import shutil
import tempfile
from pathlib import Path

from . import build, headers, layout
from . import spec as specs
from .tools import lock

ROOT = Path(__file__).resolve().parent.parent


@dataclasses.dataclass(frozen=True)
class Queued:
    """What has been given to the devices. Subtract two readings for the work between them."""

    kernels: int
    copies: int
    fills: int
    busy: float  # seconds in which a device had any of it to do

    def __sub__(self, earlier):
        return Queued(*map(operator.sub, dataclasses.astuple(self), dataclasses.astuple(earlier)))


class Machine:
    """A described machine. Processes started with ``env=machine.env`` run on it."""

    def __init__(self, spec, **changes):
        spec = specs.load(specs.load(spec) | changes)
        config = specs.encode(spec)
        libraries = build.build(spec["missing_symbols"])
        self._owner = True
        self._folder = Path(tempfile.mkdtemp(prefix="standin-"))
        (self._folder / "lib").symlink_to(libraries)
        with open(self._folder / "state", "wb") as file:
            file.truncate(ctypes.sizeof(layout.State))
        self._map()
        self._store(spec, config)

    @classmethod
    def attach(cls):
        """Return the machine that this process is running on."""
        self = cls.__new__(cls)
        self._owner = False
        self._folder = Path(os.environ["STANDIN_STATE"]).parent
        self._map()
        return self

    def _map(self):
        self.lib_dir = (self._folder / "lib").resolve()
        with open(self._folder / "state", "r+b") as file:
            self._state = layout.State.from_buffer(mmap.mmap(file.fileno(), 0))

    def _store(self, spec, config):
        self._state.config = config
        (self._folder / "next.json").write_text(json.dumps(spec))
        (self._folder / "next.json").replace(self._folder / "spec.json")

    @contextlib.contextmanager
    def _locked(self):
        with open(self._folder / "state", "rb") as file:
            lock(file)
            yield

    def close(self):
        if self._owner:
            shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def spec(self):
        """A copy of the current description, with every default filled in."""
        return json.loads((self._folder / "spec.json").read_text())

    @property
    def env(self):
        """os.environ plus what puts a process on this machine."""
        env = dict(os.environ, STANDIN_STATE=str(self._folder / "state"))
        env["STANDIN_INCLUDE"] = str(headers.include_dir())
        env["CUPY_ACCELERATORS"] = ""  # CuPy's CUB module has NVIDIA's runtime linked in
        env["TORCH_CUDNN_V8_API_DISABLED"] = "1"  # cuDNN's graph interface is not modelled
        paths = {"LD_LIBRARY_PATH": self.lib_dir, "PYTHONPATH": ROOT}
        left_out = [] if self.spec["cupti"] else ["cupti"]
        preloaded = [p for p in build.parts() if p in build.PRELOADED and p not in left_out]
        paths["LD_PRELOAD"] = ":".join(str(self.lib_dir / build.LIBRARIES[p][0]) for p in preloaded)
        for name, first in paths.items():
            env[name] = os.pathsep.join(filter(None, [str(first), env.get(name)]))
        return env

    def update(self, device=None, **changes):
        """Replace keys of the machine, or of one device (0, or "0/1" for a MIG instance)."""
        if fixed := {"missing_symbols", "device_defaults"} & set(changes):
            raise ValueError(f"{fixed} cannot change once the machine is made")
        with self._locked():
            spec = self.spec
            target = spec if device is None else specs.flatten(spec)[device]
            target.update(copy.deepcopy(changes))
            spec = specs.load(spec)
            self._store(spec, specs.encode(spec))

    def _clients(self, pid):
        clients = self._state.clients[: self._state.client_count]
        return [client for client in clients if pid in (None, client.pid)]

    def poison(self, pid=None, error="IllegalAddress"):
        """Give one client, or all that there are now, a sticky CUDA error."""
        for client in self._clients(pid):
            client.sticky_at, client.sticky_error = 0, headers.error_code("cuda", error)

    def pids(self):
        """Return every process that has called either library, dead ones included."""
        return [client.pid for client in self._clients(None)]

    def calls(self, pid=None):
        """Return a Counter of calls by function name, without any _v2 suffix."""
        names = [name.value.decode() for name in self._state.call_names[: self._state.call_count]]
        total = collections.Counter()
        for client in self._clients(pid):
            total.update(dict(zip(names, client.calls, strict=False)))
        return +total

    def counters(self, pid=None):
        """Return {"contexts_created" | "syncs" | "launches": Counter by NVML device}."""
        keys, clients = list(specs.flatten(self.spec)), self._clients(pid)
        return {
            name: +collections.Counter(
                {k: sum(getattr(c.usage[i], name) for c in clients) for i, k in enumerate(keys)}
            )
            for name in ("contexts_created", "syncs", "launches")
        }

    def queued(self, pid=None):
        """Return the true totals of the work that one client, or all, have queued."""
        usages = [usage for client in self._clients(pid) for usage in client.usage]
        *counts, busy_ns = (
            sum(getattr(usage, name) for usage in usages)
            for name in ("kernels", "copies", "fills", "busy_ns")
        )
        return Queued(*counts, busy_ns / 1e9)
