// Convolution, fast. conv_direct loads two numbers for each multiplication. Here a thread keeps
// a tile of FILTERS x PIXELS sums in registers, so that each number it loads is used many times.
//
// Output (r, c) has the position r * pitch + c, and tap t reads x at position + offsets[t].
// Positions with c >= out_w are computed like the others, and dropped at the end.
//
// Set for each device: THREADS in a block, LANES, FILTERS, PIXELS, and STAGED, the number of
// taps whose weights a block brings into shared memory at a time (0 where a cache does that).
// The launch bounds let a GPU's compiler use all the registers that 3 resident blocks can have.
#include "lanes.cuh"

__device__ __forceinline__ void accumulate(
    Lanes (&sums)[FILTERS][PIXELS], const float* (&pixels)[PIXELS],
    const float* weights, const int* offsets, int taps) {
#pragma unroll 2
  for (int t = 0; t < taps; t++) {
    Lanes values[PIXELS];
#pragma unroll
    for (int p = 0; p < PIXELS; p++) values[p] = *(const Lanes*)(pixels[p] + offsets[t]);
#pragma unroll
    for (int f = 0; f < FILTERS; f++) {
#pragma unroll
      for (int p = 0; p < PIXELS; p++) sums[f][p] += weights[t * FILTERS + f] * values[p];
    }
  }
}

// Writes those lanes that fall within a row of `width`, the first of them at `column`.
__device__ __forceinline__ void store(float* __restrict__ row, int column, int width, Lanes sum) {
  const float* lanes = (const float*)&sum;
#if LANES > 1
#pragma clang loop vectorize_width(LANES) interleave_count(1) unroll(disable)
#endif
  for (int lane = 0; lane < LANES; lane++) {
    if ((unsigned)(column + lane) < width) (row + column)[lane] = lanes[lane];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) conv_tiled(
    const float* __restrict__ x, const float* __restrict__ w, const int* __restrict__ offsets,
    float* __restrict__ y, int batch, int image_size, int filters, int taps, int pitch, int span,
    int out_h, int out_w) {
  const unsigned groups = (filters - 1) / FILTERS + 1, group = blockIdx.x % groups;
  w += group * taps * FILTERS;

  // An image's positions are cut into vectors, and tiles run on from one image into the next.
  // The last vector is moved back to end with the image, and threads with no work repeat it.
  const unsigned vectors = (span - 1) / LANES + 1;
  const unsigned first = blockIdx.x / groups * (PIXELS * THREADS) + threadIdx.x;
  unsigned images[PIXELS], positions[PIXELS];
  const float* pixels[PIXELS];
#pragma unroll
  for (int p = 0; p < PIXELS; p++) {
    const unsigned vector = min(first + p * THREADS, batch * vectors - 1);
    images[p] = vector / vectors;
    positions[p] = min(vector % vectors * LANES, (unsigned)span - LANES);
    pixels[p] = x + images[p] * image_size + positions[p];
  }

  Lanes sums[FILTERS][PIXELS] = {};
#if STAGED
  __shared__ __align__(16) float staged_weights[STAGED * FILTERS];
  __shared__ int staged_offsets[STAGED];
  for (int done = 0, count; done < taps; done += count) {
    count = min(STAGED, taps - done);
    for (int i = threadIdx.x; i < count * FILTERS; i += THREADS) {
      staged_weights[i] = w[done * FILTERS + i];
    }
    for (int i = threadIdx.x; i < count; i += THREADS) staged_offsets[i] = offsets[done + i];
    __syncthreads();  // all is written before any thread reads
    accumulate(sums, pixels, staged_weights, staged_offsets, count);
    __syncthreads();  // all is read before any thread writes again
  }
#else
  accumulate(sums, pixels, w, offsets, taps);
#endif

#pragma unroll
  for (int p = 0; p < PIXELS; p++) {
    if (first + p * THREADS >= batch * vectors) continue;
    float* planes = y + (images[p] * filters + group * FILTERS) * out_h * out_w;
    // A vector may reach into the following rows.
    int row = positions[p] / pitch, column = positions[p] % pitch;
    for (; column > -LANES && row < out_h; row++, column -= pitch) {
#pragma unroll
      for (int f = 0; f < FILTERS; f++) {
        if (group * FILTERS + f >= filters) continue;
        store(planes + (f * out_h + row) * out_w, column, out_w, sums[f][p]);
      }
    }
  }
}
