"""nbgpu.kernels against its peers, on the device that kernels would use.

    python benchmarks/kernels.py [conv] [gradients] [sampling] [--seconds 2]

Each time is a whole public call plus the wait for it, with the data already on the device.
The contenders take turns, and each one's fastest call counts. On the CPU the peers are PyTorch
and NumPy; on a GPU they are cuDNN (through PyTorch, without TF32), cuBLAS and cuRAND.
"""

import argparse
import ctypes
import platform
import time

import numpy as np
import torch

import nbgpu
from nbgpu import kernels
from nbgpu.hardware import host
from nbgpu.units import format_duration

DEVICE = kernels.current_device()
if DEVICE.on_gpu:
    import cupy as xp
else:
    xp = np

SHAPES = {  # images, filters, mode, stride
    "A": ((32, 3, 64, 64), (16, 3, 5, 5), "valid", 1),
    "B": ((16, 64, 32, 32), (64, 64, 3, 3), "valid", 1),
    "C": ((8, 32, 56, 56), (32, 32, 3, 3), "same", 1),
    "D": ((16, 128, 14, 14), (128, 128, 3, 3), "same", 1),
    "E": ((8, 3, 128, 128), (24, 3, 7, 7), "same", 2),
    "F": ((1, 1, 1024, 1024), (1, 1, 9, 9), "valid", 1),
}
LIBRARY = "cuDNN" if DEVICE.on_gpu else "PyTorch"
BLAS = "im2col, cuBLAS" if DEVICE.on_gpu else "im2col, BLAS"
SETTLE_S = 0.15  # the peers' idle threads keep the cores busy for a while after a call


def keep_freed_memory():
    """Let the peers reuse memory, as nbgpu's pool does, or they pay page faults at every call."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def race(seconds, *contenders):
    """Return each contender's shortest time."""
    best = [np.inf] * len(contenders)
    turns = 4
    for _ in range(turns):
        for index, call in enumerate(contenders):
            time.sleep(SETTLE_S)
            end, calls = time.perf_counter() + seconds / turns / len(contenders), 0
            while calls < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                nbgpu.synchronize()
                best[index] = min(best[index], time.perf_counter() - start)
                calls += 1
    return best


def report(seconds, task, ours, **peers):
    own, *others = race(seconds, ours, *peers.values())
    for peer, other in zip(peers, others, strict=True):
        times = format_duration(own), format_duration(other)
        print(f"| {task} | {times[0]} | {peer} | {times[1]} | {other / own:.2f}× |", flush=True)


def im2col_and_blas(x, w, pad, stride):
    if pad:
        x = xp.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = xp.lib.stride_tricks.sliding_window_view(x, w.shape[2:], axis=(2, 3))
    windows = windows[:, :, ::stride, ::stride].transpose(0, 1, 4, 5, 2, 3)
    columns = windows.reshape(len(x), w[0].size, -1)
    return (w.reshape(len(w), -1) @ columns).reshape(len(x), len(w), *windows.shape[4:])


def agree(ours, theirs):
    theirs = theirs.cpu().numpy() if torch.is_tensor(theirs) else theirs
    theirs = theirs.get() if hasattr(theirs, "get") else theirs
    assert abs(ours.get() - theirs).max() <= 1e-4 * abs(theirs).max()


def one_shape(seconds, name, gradients):
    x_shape, w_shape, mode, stride = SHAPES[name]
    pad, options = w_shape[2] // 2 if mode == "same" else 0, {"mode": mode, "stride": stride}
    rng = np.random.default_rng(0)
    x, w = (kernels.to_device(rng.standard_normal(s, np.float32)) for s in (x_shape, w_shape))
    dy = kernels.conv2d(x, w, **options)
    tx, tw, tdy = (
        torch.tensor(a.get(), device="cuda" if DEVICE.on_gpu else "cpu") for a in (x, w, dy)
    )
    px, pw = xp.asarray(x.get()), xp.asarray(w.get())
    tasks = {
        "conv2d": (
            lambda: kernels.conv2d(x, w, **options),
            {
                LIBRARY: lambda: torch.conv2d(tx, tw, None, stride, pad),
                BLAS: lambda: im2col_and_blas(px, pw, pad, stride),
            },
        )
    }
    if gradients:
        tasks = {
            "grad_input": (
                lambda: kernels.conv2d_grad_input(dy, w, x_shape, **options),
                {LIBRARY: lambda: torch.nn.grad.conv2d_input(x_shape, tw, tdy, stride, pad)},
            ),
            "grad_weight": (
                lambda: kernels.conv2d_grad_weight(dy, x, w_shape, **options),
                {LIBRARY: lambda: torch.nn.grad.conv2d_weight(tx, w_shape, tdy, stride, pad)},
            ),
        }
    for task, (ours, peers) in tasks.items():
        for peer in peers.values():
            agree(ours(), peer())
        report(seconds, f"{task} {name}", ours, **peers)


def conv(seconds):
    for name in SHAPES:
        one_shape(seconds, name, gradients=False)


def gradients(seconds):
    for name in SHAPES:
        one_shape(seconds, name, gradients=True)


def one_hot_by_cumsum(p, u):
    picks = (p.cumsum(axis=1) > u[:, None]).argmax(axis=1)
    out = xp.zeros_like(p)
    out[xp.arange(len(p)), picks] = 1
    return out


def sampling(seconds):
    size, ours = 10**7, kernels.Generator()
    if DEVICE.on_gpu:
        peer, rng = "cuRAND", xp.random.RandomState(0)
        uniform = rng.random_sample
    else:
        peer, rng = "NumPy", np.random.default_rng(0)
        uniform = rng.random
    report(
        seconds,
        "10⁷ uniforms",
        lambda: ours.uniform(size),
        **{peer: lambda: uniform(size, dtype=np.float32)},
    )
    report(
        seconds,
        "10⁷ normals",
        lambda: ours.normal(size),
        **{peer: lambda: rng.standard_normal(size, dtype=np.float32)},
    )
    chances = np.random.default_rng(0).dirichlet(np.ones(64), 10**5)
    p, u = kernels.to_device(chances, dtype=np.float32), ours.uniform(10**5, high=0.999)
    pp, pu = xp.asarray(p.get()), xp.asarray(u.get())
    # A parallel cumulative sum rounds differently, which moves the odd pick.
    moved = xp.asarray(kernels.multinomial_from_uniform(p, u).get()) != one_hot_by_cumsum(pp, pu)
    assert moved.sum() <= 20
    report(
        seconds,
        "10⁵×64 multinomial from uniforms",
        lambda: kernels.multinomial_from_uniform(p, u),
        **{f"{'CuPy' if DEVICE.on_gpu else 'NumPy'} cumsum": lambda: one_hot_by_cumsum(pp, pu)},
    )


def main():
    parts = {part.__name__: part for part in (conv, gradients, sampling)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--seconds", type=float, default=2, help="spent on each task")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    keep_freed_memory()
    torch.set_num_threads(host.usable_cores())
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True

    cores = "" if DEVICE.on_gpu else f", {host.usable_cores()} cores"
    print(f"{DEVICE}{cores}; NumPy {np.__version__}, PyTorch {torch.__version__}\n")
    for name, (x_shape, w_shape, mode, stride) in SHAPES.items():
        images, filters = ("×".join(map(str, shape)) for shape in (x_shape, w_shape))
        print(f"- {name}: images {images}, filters {filters}, {mode}, stride {stride}")
    print("\n| Task | nbgpu | Peer | Peer's time | Speed-up |\n|---|--:|---|--:|--:|")
    for part in arguments.parts or parts:
        parts[part](arguments.seconds)


if __name__ == "__main__":
    main()
