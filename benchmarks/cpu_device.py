"""A tiled matrix product on the CPU device, in Numba's CUDA simulator, and under Kernel.check.

    python benchmarks/cpu_device.py [--quick]

The simulator would take many minutes for 256×256. It runs a smaller product with the same tiles,
and its time is scaled by the number of multiplications. This says nothing about any GPU.
"""

import argparse
import os
import time
from importlib.util import find_spec

import numpy as np
from printing import text_table

import nbgpu
from nbgpu import kernels
from nbgpu.hardware import host
from nbgpu.units import format_duration

SIDE, TILE = 256, 16
SOURCE = f"""
const int TILE = {TILE};
extern "C" __global__ void matmul(const float* a, const float* b, float* c, int n) {{
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int done = 0; done < n; done += TILE) {{
    left[y][x] = a[row * n + done + x];
    right[y][x] = b[(done + y) * n + column];
    __syncthreads();
    for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }}
  c[row * n + column] = sum;
}}"""


def timed(call):
    start = time.perf_counter()
    call()
    nbgpu.synchronize()
    return time.perf_counter() - start


def problem(side):
    a, b = np.random.default_rng(0).integers(9, size=(2, side, side)).astype(np.float32)
    return a, b, np.zeros_like(a), (side // TILE,) * 2


def in_simulator(side):
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    global cuda  # the simulator swaps this global for one that knows the thread
    from numba import cuda, float32

    @cuda.jit
    def matmul(a, b, c, n):
        left = cuda.shared.array((TILE, TILE), float32)
        right = cuda.shared.array((TILE, TILE), float32)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        row, column = cuda.blockIdx.y * TILE + y, cuda.blockIdx.x * TILE + x
        total = float32(0)
        for done in range(0, n, TILE):
            left[y, x] = a[row, done + x]
            right[y, x] = b[done + y, column]
            cuda.syncthreads()
            for k in range(TILE):
                total += left[y, k] * right[k, x]
            cuda.syncthreads()
        c[row, column] = total

    a, b, c, grid = problem(side)
    seconds = timed(lambda: matmul[grid, (TILE, TILE)](a, b, c, side))
    assert (c == a @ b).all()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="simulate 32×32, and not 96×96")
    small = 32 if parser.parse_args().quick else 96
    if not find_spec("ziglang"):
        return print("The CPU device needs ziglang, which is missing.")
    nbgpu.bind("cpu")
    print(f"{kernels.current_device()}, {host.usable_cores()} cores; {SIDE}×{SIDE}\n")
    *matrices, grid = problem(SIDE)
    a, b, c = map(kernels.to_device, matrices)
    launch = grid, (TILE, TILE), (a, b, c, SIDE)
    matmul = kernels.Kernel(f"{SOURCE} // {time.time_ns()}", "matmul")  # not from the cache
    first = timed(lambda: matmul(*launch))
    best = min(timed(lambda: matmul(*launch)) for _ in range(10))
    assert (c.get() == matrices[0] @ matrices[1]).all()

    def check():
        report = matmul.check(*launch)
        assert report.ok and report.checked_blocks == report.blocks

    times = {"launch": best, "first launch, which compiles": first}
    times |= {"first check, which compiles": timed(check), "check": timed(check)}
    if find_spec("numba"):
        name = f"Numba's simulator, scaled from {small}×{small}"
        times[name] = in_simulator(small) * (SIDE / small) ** 3
    rows = [(name, format_duration(each), f"{each / best:,.0f}×") for name, each in times.items()]
    print(text_table([("", "Time", "Against a launch"), *rows], right=[1, 2]))
    if not find_spec("numba"):
        print("Numba is missing, so its simulator was not measured.")


if __name__ == "__main__":
    main()
