"""Right kernels of the kinds that CUDA courses teach, each with a launch and its result.

They are run on the CPU and on a GPU, compiled by NVRTC, and checked for false alarms.
"""

from typing import NamedTuple

import numpy as np

from nbgpu import kernels

SOURCE = r"""
#include <stdio.h>
#include <math.h>
#include <stdint.h>
#include <float.h>
#include <assert.h>
#include <cuda_runtime.h>
#define LEAVE_IF(condition) if (condition) return
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int done = 0; done < n; done += 16) {
    left[y][x] = row < n && done + x < n ? a[row * n + done + x] : 0;
    right[y][x] = column < n && done + y < n ? b[(done + y) * n + column] : 0;
    __syncthreads();
    for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  if (row < n && column < n) c[row * n + column] = sum;
}

extern __shared__ float dynamic[];
template <class T> __device__ T block_sum(T* part, T mine) {
  part[threadIdx.x] = mine;
  for (int step = blockDim.x / 2; step; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) part[threadIdx.x] += part[threadIdx.x + step];
  }
  __syncthreads();
  return part[0];
}

__device__ unsigned finished = 0;
__global__ void last_block_sums(const float* x, float* parts, float* total) {
  __shared__ bool last;
  float sum = block_sum(dynamic, x[INDEX]);
  if (threadIdx.x == 0) {
    parts[blockIdx.x] = sum;
    __threadfence();
    last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (!last) return;
  sum = block_sum(dynamic, threadIdx.x < gridDim.x ? ((volatile float*)parts)[threadIdx.x] : 0);
  if (threadIdx.x == 0) *total = sum;
}

__global__ void scan(int* x) {
  extern __shared__ int twice[];
  int t = threadIdx.x, n = blockDim.x, from = 0;
  twice[t] = x[t];
  for (int step = 1; step < n; step *= 2, from = n - from) {
    __syncthreads();
    twice[n - from + t] = twice[from + t] + (t >= step ? twice[from + t - step] : 0);
  }
  x[t] = twice[from + t];
}

__global__ void histogram(const uint8_t* text, unsigned* counts, int n) {
  __shared__ unsigned own[8];
  if (threadIdx.x < 8) own[threadIdx.x] = 0;
  __syncthreads();
  for (int i = INDEX; i < n; i += gridDim.x * blockDim.x) atomicAdd(&own[text[i] % 8], 1);
  __syncthreads();
  if (threadIdx.x < 8) atomicAdd(counts + threadIdx.x, own[threadIdx.x]);
}

__device__ void reverse_some(char* text, int n) {
  __shared__ char copy[64];
  if (threadIdx.x >= n) return;
  copy[threadIdx.x] = text[threadIdx.x];
  __syncthreads();
  text[threadIdx.x] = copy[n - 1 - threadIdx.x];
}
__global__ void early_return(signed char* text, int n) {
  LEAVE_IF(threadIdx.x >= 60);
  reverse_some((char*)text, n);
}

__global__ void warp_sums(const float* x, float* sums) {
  __shared__ float part[64];
  int t = threadIdx.x, lane = t % warpSize;
  float shuffled = part[t] = x[t];
  for (int step = 16; step; step /= 2) {
    shuffled += __shfl_down_sync(0xffffffff, shuffled, step);
    __syncwarp();
    if (lane < step) part[t] += part[t + step];
  }
  if (lane == 0) sums[t / 16] = shuffled, sums[t / 16 + 1] = part[t];
}

__global__ void lanes(unsigned* out) {
  unsigned t = threadIdx.x, all = ~0u, *mine = out + t;
  mine[0 * 40] = __shfl_sync(t < 32 ? all : 0xff, t, 3, 8);
  mine[1 * 40] = __shfl_up_sync(t < 32 ? all : 0xff, t, 1);
  mine[2 * 40] = __shfl_xor_sync(t < 32 ? all : 0xff, (double)t, 5);
  unsigned odd = __ballot_sync(t < 32 ? all : 0xff, t % 2);
  mine[3 * 40] = t % 2 ? __all_sync(odd, t < 35) + 2 * __any_sync(odd, t == 33) : odd;
  mine[4 * 40] = __match_any_sync(t < 32 ? all : 0xff, t / 4);
  mine[5 * 40] = __syncthreads_count(t % 3 == 0) * 4 + __syncthreads_and(t) * 2
                 + __syncthreads_or(t == 39);
}

struct Point {
  float x, y;
  __device__ Point() {}
  __device__ Point(float both) : x(both), y(both) {}
};
__global__ void shared_structs(float* out) {
  __shared__ Point points[4];
  points[threadIdx.x] = Point(threadIdx.x);
  __syncthreads();
  out[threadIdx.x] = points[3 - threadIdx.x].y;
}

struct Spring { char tag; double rest; float3 pull; };
__global__ void by_value(float4* out, Spring spring, float2 shift, dim3 shape) {
  dim3 d(2, 2);
  out[threadIdx.x] = make_float4(spring.tag + spring.rest, spring.pull.z, shift.y, shape.z + d.z);
}

__device__ double add(double* place, double x) {
  unsigned long long *bits = (unsigned long long*)place, old = *bits, assumed;
  do {
    assumed = old;
    old = atomicCAS(bits, assumed, __double_as_longlong(x + __longlong_as_double(assumed)));
  } while (assumed != old);
  return __longlong_as_double(old);
}
__global__ void locks(int* lock, double* sums) {
  add(sums, 1);
  if (threadIdx.x % 32) return;
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  ((volatile double*)sums)[1] += 1;
  __threadfence();
  atomicExch(lock, 0);
}

__global__ void waits_for_a_later_warp(int* out) {
  __shared__ int ready, news;
  if (threadIdx.x == 0) ready = 0;
  __syncthreads();
  if (threadIdx.x == 32) news = 7, __threadfence_block(), atomicExch(&ready, 1);
  if (threadIdx.x == 0) {
    while (!atomicAdd(&ready, 0)) {}
    __threadfence_block();
    *out = news;
  }
}

__device__ const int& larger(const int& a, const int& b) { return a > b ? a : b; }
__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__constant__ int primes[3] = {2, 3, 5};
__global__ void plain_cpp(int* out) {
  int local[3] = {1, 2, 3}, t = threadIdx.x, *heap = (int*)malloc(12), *one = new int(1);
  const char* word = "abc";
  memcpy(heap, local, sizeof local);
  auto pick = [&](const int* from) { return from[t]; };
  dim3 place = threadIdx;
  assert(place.x < 3);
  out[t] = pick(heap) * pick(primes) + word[t] + larger(warpSize, 0) + fibonacci(t + 4 + *one);
  free(heap);
  delete one;
}
"""
# These are apart, because their headers are slow to compile.
GROUPS = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;

__global__ void groups(int* out) {
  cg::thread_block block = cg::this_thread_block();
  auto tile = cg::tiled_partition<8>(block);
  __shared__ int turned[32];
  int t = block.thread_rank();
  turned[t] = t;
  tile.sync();
  int other = turned[tile.meta_group_rank() * 8 + 7 - tile.thread_rank()];
  cg::sync(block);
  out[t] = other + 100 * cg::reduce(tile, t, cg::plus<int>());
  out[32 + t] = cg::inclusive_scan(tile, 1) + 100 * tile.shfl_xor(turned[31 - t], 1);
}

__global__ void one_atomic_for_a_warp(int* count, int* taken) {
  if (threadIdx.x % 3) return;
  cg::coalesced_group active = cg::coalesced_threads();
  int first;
  if (active.thread_rank() == 0) first = atomicAdd(count, active.size());
  taken[active.shfl(first, 0) + active.thread_rank()] += 1;
}
"""
HALVES = """
#include <cuda_fp16.h>

__global__ void halves(const half* x, half2* pairs, half scale) {
  int t = threadIdx.x;
  half2 both = __halves2half2(x[t] * scale, __float2half(__half2float(x[t]) + 0.5f));
  pairs[t] = __hfma2(both, __float2half2_rn(2), pairs[t]);
}
"""


class Lesson(NamedTuple):
    grid: object
    block: object
    args: tuple
    expected: dict  # by the argument's position
    shared_mem: int = 0

    def on_device(self):
        return [kernels.to_device(a) if isinstance(a, np.ndarray) else a for a in self.args]


def _lessons():
    rng, t, f4, i4 = np.random.default_rng(0), np.arange(40), np.float32, np.int32
    a, b = rng.integers(9, size=(2, 40, 40)).astype(f4)
    x, text = rng.integers(9, size=320).astype(f4), rng.integers(100, size=1000, dtype=np.uint8)
    yield "matmul", Lesson((3, 3), (16, 16), (a, b, 0 * a, 40), {2: a @ b})
    yield "last_block_sums", Lesson(5, 64, (x, 0 * x[:5], 0 * x[:1]), {2: [x.sum()]}, 256)
    yield "scan", Lesson(1, 100, (x[:100].astype(i4),), {0: x[:100].cumsum()}, 800)
    counts = np.bincount(text % 8)
    yield "histogram", Lesson(3, 64, (text, np.zeros(8, np.uint32), 1000), {1: counts})
    yield "early_return", Lesson(1, 64, (t.astype(np.int8), 40), {0: t[::-1]})
    sums = x[:64].reshape(2, 32).sum(axis=1).repeat(2)
    yield "warp_sums", Lesson(1, 64, (x, 0 * x[:4]), {1: sums})
    votes = np.where(t % 2, np.where(t < 32, 1, 2), np.where(t < 32, 0xAAAAAAAA, 0xAA))
    rows = [t // 8 * 8 + 3, t - (t % 32 > 0), t ^ 5, votes, 15 << t % 32 // 4 * 4, 0 * t + 57]
    yield "lanes", Lesson(1, 40, (np.zeros((6, 40), np.uint32),), {0: rows})
    t = t[:32]
    rows = [(t ^ 7) + 100 * (t // 8 * 64 + 28), t % 8 + 1 + 100 * (31 - (t ^ 1))]
    yield "groups", Lesson(1, (8, 4), (np.zeros((2, 32), i4),), {0: rows})
    zeros = np.zeros(1, i4), np.zeros(44, i4)
    yield "one_atomic_for_a_warp", Lesson(2, 64, zeros, {0: [44], 1: np.ones(44)})
    yield "shared_structs", Lesson(1, 4, (np.zeros(4, f4),), {0: [3, 2, 1, 0]})
    pairs = np.stack([6 * t + 1, 2 * t + 2], axis=1)
    yield "halves", Lesson(1, 32, (t.astype("f2"), np.ones((32, 2), "f2"), 3), {1: pairs})
    fields = np.dtype([("tag", "i1"), ("rest", "f8"), ("pull", "f4", 3)], align=True)
    values = np.array((1, 0.5, (2, 3, 4)), fields)[()], (5, 6), (7, 8, 9)
    yield "by_value", Lesson(1, 1, (np.zeros(4, f4), *values), {0: [1.5, 4, 6, 10]})
    yield "locks", Lesson(9, 64, (np.zeros(1, i4), np.zeros(2)), {1: [576, 18]})
    yield "waits_for_a_later_warp", Lesson(1, 64, (np.zeros(1, i4),), {0: [7]})
    yield "plain_cpp", Lesson(1, 3, (np.zeros(3, i4),), {0: [136, 144, 159]})


LESSONS = dict(_lessons())


def source_of(name):
    return next(source for source in (SOURCE, GROUPS, HALVES) if f"void {name}(" in source)
