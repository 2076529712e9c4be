"""nbgpu.kernels against its peers, on the device that kernels would use.

    python benchmarks/shipped_kernels.py [conv] [gradients] [layers] [sampling] [host] [--quick]

Each time is a whole public call plus the wait for it, with the data already on the device.
The contenders take turns, and each one's fastest call counts. On the CPU the peers are PyTorch
and NumPy; on a GPU they are cuDNN (through PyTorch, without TF32), cuBLAS and cuRAND.
"""

import argparse
import math
import statistics
import time

import numpy as np
from peers import DEVICE, LIBRARY, Layer, describe, expect, finish, race, random_peer, xp

import nbgpu
from nbgpu import kernels
from nbgpu.kernels import selection
from nbgpu.units import format_duration

SHAPES = {  # images, filters, padding, stride
    "A": Layer((32, 3, 64, 64), (16, 3, 5, 5)),
    "B": Layer((16, 64, 32, 32), (64, 64, 3, 3)),
    "C": Layer((8, 32, 56, 56), (32, 32, 3, 3), 1),
    "D": Layer((16, 128, 14, 14), (128, 128, 3, 3), 1),
    "E": Layer((8, 3, 128, 128), (24, 3, 7, 7), 3, 2),
    "F": Layer((1, 1, 1024, 1024), (1, 1, 9, 9)),
    "G": Layer((8, 96, 56, 56), (96, 1, 3, 3), 1),
    "H": Layer((16, 128, 28, 28), (256, 128, 1, 1)),
}
LAYERS = {  # to show whether the speed holds beyond the shapes above
    "ResNet 3×3, early": Layer((8, 64, 56, 56), (64, 64, 3, 3), 1),
    "ResNet 3×3, late": Layer((16, 512, 7, 7), (512, 512, 3, 3), 1),
    "ResNet 3×3, stride 2": Layer((8, 64, 56, 56), (128, 64, 3, 3), 1, 2),
    "ResNet 1×1": Layer((16, 1024, 14, 14), (256, 1024, 1, 1)),
    "ResNeXt, 32 groups": Layer((8, 256, 28, 28), (256, 8, 3, 3), 1),
    "U-Net, one image": Layer((1, 48, 150, 150), (48, 48, 3, 3), 1),
    "MobileNet depthwise, late": Layer((16, 384, 14, 14), (384, 1, 3, 3), 1),
    "ConvNeXt depthwise": Layer((8, 192, 28, 28), (192, 1, 7, 7), 3),
    "DeepLab, dilation 2": Layer((4, 128, 33, 33), (128, 128, 3, 3), 2, dilation=2),
}
BLAS = "im2col, cuBLAS" if DEVICE.on_gpu else "im2col, BLAS"

# Independent chains of multiply-adds, and no memory traffic.
PEAK = """
#if LANES == 1
typedef float Lanes;
#else
typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4)));
#endif
extern "C" __global__ void peak(float* out, float factor, int steps) {
  Lanes sums[12], total = {};
  for (int k = 0; k < 12; k++) sums[k] = total + (float)(k + threadIdx.x);
#pragma unroll 8
  for (int step = 0; step < steps; step++) {
    for (int k = 0; k < 12; k++) sums[k] = sums[k] * factor + 1.0f;
  }
  for (int k = 0; k < 12; k++) total += sums[k];
  ((Lanes*)out)[blockIdx.x * blockDim.x + threadIdx.x] = total;
}
"""


def peak_flops(seconds):
    lanes, (blocks, threads) = selection.current().tuning.lanes, (256, 1)
    if DEVICE.on_gpu:
        blocks, threads = 8192, 256
    kernel = kernels.Kernel(f"#define LANES {lanes}\n{PEAK}", "peak")
    out, steps = kernels.empty(blocks * threads * lanes), 4096
    [best] = race(seconds, lambda: kernel(blocks, threads, (out, 0.5, steps)))
    return 2 * 12 * steps * out.size / best


def heading(last):
    print(f"\n| Task | nbgpu | Peer | Peer's time | Speed-up | {last} |\n|---|--:|---|--:|--:|--:|")


def report(seconds, task, ours, peers, floor=None):
    """Print a row for each peer, and return the speed-ups. `floor` is the time at the limit."""
    own, *others = race(seconds, ours, *peers.values())
    share = f"{floor / own:.0%}" if floor else ""
    cells = [
        f"{peer} | {format_duration(other)} | {other / own:.2f}×"
        for peer, other in zip(peers, others, strict=True)
    ]
    for each in cells or ["none | | "]:
        print(f"| {task} | {format_duration(own)} | {each} | {share} |", flush=True)
    return {peer: other / own for peer, other in zip(peers, others, strict=True)}


def im2col_and_blas(layer):
    x, w = (xp.asarray(each.get()) for each in layer.arrays[:2])
    pad, stride, y_shape = layer.padding, layer.stride, layer.arrays[2].shape

    def call():
        padded = xp.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) if pad else x
        # CuPy's sliding_window_view would wait for the device.
        shape, steps = (*x.shape[:2], *w.shape[2:], *y_shape[2:]), padded.strides
        steps += (steps[2] * stride, steps[3] * stride)
        windows = xp.lib.stride_tricks.as_strided(padded, shape, steps)
        columns = windows.reshape(len(x), layer.groups, w[0].size, -1)
        product = w.reshape(layer.groups, -1, w[0].size) @ columns
        return product.reshape(y_shape)

    return call


def compare(seconds, layers, tasks, with_blas=False):
    peak = peak_flops(seconds)
    print(f"\nPeak: {peak / 1e9:.0f} GFLOP/s. A share counts the direct method's multiplications.")
    heading("Share of peak")
    summaries = []
    for task in tasks:
        ratios = {}
        for name, layer in layers.items():
            ours = layer.ours(task)
            peers = layer.library(task) | ({BLAS: im2col_and_blas(layer)} if with_blas else {})
            peers = layer.agreeing(task, ours, peers)
            speed_ups = report(seconds, f"{task} {name}", ours, peers, layer.flops / peak)
            if LIBRARY in speed_ups:
                ratios[layer] = speed_ups[LIBRARY]
        if deep := [ratio for layer, ratio in ratios.items() if layer.is_deep_3x3]:
            summaries.append(
                f"- {task} against {LIBRARY}: geometric mean {statistics.geometric_mean(deep):.2f} "
                f"for 3×3 with 32 channels or more; lowest of any shape {min(ratios.values()):.2f}"
            )
    print("", *summaries, sep="\n")


def conv(seconds):
    compare(seconds, SHAPES, ["conv2d"], with_blas=True)


def gradients(seconds):
    compare(seconds, SHAPES, ["grad_input", "grad_weight"])


def layers(seconds):
    compare(seconds, LAYERS, ["conv2d", "grad_input", "grad_weight"])


def one_hot_by_cumsum(p, u):
    picks = (p.cumsum(axis=1) > u[:, None]).argmax(axis=1)
    out = xp.zeros_like(p)
    out[xp.arange(len(p)), picks] = 1
    return out


def sampling(seconds):
    size, ours = 10**7, kernels.Generator()
    [fill] = race(seconds, lambda: kernels.zeros(size))
    print(f"\nBandwidth: {4 * size / fill / 1e9:.0f} GB/s, filling 10⁷ floats with zeros.")
    heading("Share of bandwidth")
    for kind in ("uniform", "normal"):
        draw = getattr(ours, kind)
        report(seconds, f"10⁷ {kind}s", lambda d=draw: d(size), random_peer(kind, size), fill)
    chances = np.random.default_rng(0).dirichlet(np.ones(64), 10**5)
    p, u = kernels.to_device(chances, dtype=np.float32), ours.uniform(10**5, high=0.999)
    pp, pu = xp.asarray(p.get()), xp.asarray(u.get())
    # A parallel cumulative sum rounds differently, which moves the odd pick.
    moved = xp.asarray(kernels.multinomial_from_uniform(p, u).get()) != one_hot_by_cumsum(pp, pu)
    expect(moved.sum() <= 20, "multinomial_from_uniform and cumsum")
    report(
        seconds,
        "10⁵×64 multinomial from uniforms",
        lambda: kernels.multinomial_from_uniform(p, u),
        {f"{'CuPy' if DEVICE.on_gpu else 'NumPy'} cumsum": lambda: one_hot_by_cumsum(pp, pu)},
    )


def host(seconds):
    """Time only the call, which queues the work."""
    print("\n| Tiled call | Time on the host |\n|---|--:|")
    for padding, task in [(0, "conv2d"), (1, "conv2d"), (1, "grad_input"), (1, "grad_weight")]:
        call = Layer((2, 8, 32, 32), (8, 8, 3, 3), padding).ours(task, method="tiled")
        best, end = math.inf, time.perf_counter() + seconds / 4
        while time.perf_counter() < end:
            start = time.perf_counter()
            for _ in range(20):
                call()
            best = min(best, (time.perf_counter() - start) / 20)
            nbgpu.synchronize()
        print(f"| {task}, padding {padding} | {format_duration(best)} |")


def main():
    parts = {part.__name__: part for part in (conv, gradients, layers, sampling, host)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--seconds", type=float, default=2, help="spent on each task")
    parser.add_argument("--quick", action="store_true", help="three shapes, briefly")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.quick:
        arguments.seconds = 0.1
        arguments.parts = arguments.parts or ["conv", "gradients", "sampling", "host"]
        for name in set(SHAPES) - set("BGH"):
            del SHAPES[name]
    describe()
    for name, layer in SHAPES.items():
        print(f"- {name}: {layer}")
    for part in arguments.parts or parts:
        parts[part](arguments.seconds)
    finish()


if __name__ == "__main__":
    main()
