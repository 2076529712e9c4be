"""What the kernels' benchmarks share: a layer's calls in nbgpu and its peers, and a fair race."""

import ctypes
import math
import platform
import time
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

import nbgpu
from nbgpu import kernels
from nbgpu.hardware import host

DEVICE = kernels.current_device()
if DEVICE.on_gpu:
    import cupy as xp
else:
    xp = np
try:
    import torch
except (ImportError, OSError):
    torch = None

LIBRARY = "cuDNN" if DEVICE.on_gpu else "PyTorch"
SETTLE_S = 0.15  # the peers' idle threads keep the cores busy for a while after a call


def describe():
    """Set the peers up, and print the machine and the versions."""
    if platform.libc_ver()[0] == "glibc":
        # Let the peers reuse memory, as nbgpu's pool does, or they pay page faults at every call.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
    if torch:
        torch.set_num_threads(host.usable_cores())
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    cores = "" if DEVICE.on_gpu else f", {host.usable_cores()} cores"
    version = torch.__version__ if torch else "is missing"
    print(f"{DEVICE}{cores}; NumPy {np.__version__}, PyTorch {version}\n")


def race(seconds, *contenders):
    """Return each contender's shortest time."""
    best, turns = [math.inf] * len(contenders), 4 if seconds >= 1 else 1
    for _ in range(turns):
        for index, call in enumerate(contenders):
            time.sleep(0 if DEVICE.on_gpu else SETTLE_S)
            end, calls = time.perf_counter() + seconds / turns / len(contenders), 0
            while calls < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                nbgpu.synchronize()
                best[index] = min(best[index], time.perf_counter() - start)
                calls += 1
    return best


_said, _wrong = set(), []


def _try(peer, call):
    """Return the call's result, or None if this machine lacks the peer, which is said once."""
    try:
        return call()
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        if peer not in _said:
            _said.add(peer)
            print(f"({peer} is left out: {str(error).strip().splitlines()[0]})")
        return None


def _on_host(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def expect(agrees, what):
    """Note a wrong result, and go on: time on a GPU is too scarce to stop at the first."""
    if not agrees:
        _wrong.append(what)


def expect_close(ours, theirs, what):
    ours, theirs = _on_host(ours), _on_host(theirs)
    expect(abs(ours - theirs).max() <= 1e-4 * abs(theirs).max(), what)


def finish():
    if _wrong:
        raise SystemExit("\n- ".join(["\nResults differ, so their times mean nothing:", *_wrong]))


def random_peer(kind, size):
    """Return {name: call} for float32 numbers of the kind "uniform" or "normal"."""
    peer, make = ("cuRAND", "RandomState") if DEVICE.on_gpu else ("NumPy", "default_rng")
    names = {"uniform": "random_sample" if DEVICE.on_gpu else "random", "normal": "standard_normal"}
    rng = _try(peer, lambda: getattr(xp.random, make)(0))
    return {peer: partial(getattr(rng, names[kind]), size, dtype=np.float32)} if rng else {}


@dataclass(frozen=True)
class Layer:
    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    padding: int = 0
    stride: int = 1
    dilation: int = 1

    def __str__(self):
        images, filters = ("×".join(map(str, shape)) for shape in (self.x_shape, self.w_shape))
        options = (f", {name} {value}" for name, value in self.options.items())
        return f"images {images}, filters {filters}{''.join(options)}"

    @property
    def groups(self):
        return self.x_shape[1] // self.w_shape[1]

    @property
    def options(self):
        usual = {"padding": 0, "stride": 1, "dilation": 1, "groups": 1}
        return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

    @property
    def is_deep_3x3(self):
        return self.w_shape[2:] == (3, 3) and self.w_shape[1] >= 32

    @property
    def flops(self):
        return 2 * self.arrays[2].size * math.prod(self.w_shape[1:])

    @cached_property
    def arrays(self):
        """x, w and dy, on the device."""
        draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        x, w = (kernels.to_device(draw(shape)) for shape in (self.x_shape, self.w_shape))
        return x, w, kernels.to_device(draw(kernels.conv2d(x, w, **self.options).shape))

    def ours(self, task, method="auto"):
        x, w, dy = self.arrays
        call = {
            "conv2d": partial(kernels.conv2d, x, w),
            "grad_input": partial(kernels.conv2d_grad_input, dy, w, x.shape),
            "grad_weight": partial(kernels.conv2d_grad_weight, dy, x, w.shape),
        }[task]
        return partial(call, method=method, **self.options)

    def library(self, task):
        """Return {name: call} for the same task in PyTorch, or nothing if that is missing."""
        if not torch:
            return {}
        place = "cuda" if DEVICE.on_gpu else "cpu"
        tensors = _try(LIBRARY, lambda: [torch.tensor(a.get(), device=place) for a in self.arrays])
        if not tensors:
            return {}
        x, w, dy = tensors
        call = {
            "conv2d": partial(torch.conv2d, x, w),
            "grad_input": partial(torch.nn.grad.conv2d_input, x.shape, w, dy),
            "grad_weight": partial(torch.nn.grad.conv2d_weight, x, w.shape, dy),
        }[task]
        return {LIBRARY: partial(call, **self.options)}

    def agreeing(self, task, ours, peers):
        """Return the peers that run here, after comparing their results with ours."""
        working = {}
        for peer, call in peers.items():
            if (theirs := _try(peer, call)) is not None:
                working[peer] = call
                expect_close(ours(), theirs, f"{task} and {peer}, {self}")
        return working
