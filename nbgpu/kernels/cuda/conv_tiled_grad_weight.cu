// The gradient of conv_tiled for w: dw[f][t] is the sum of dy[f][p] * x[p + offsets[t]] over all
// images and positions p. dy has x's pitch, and zeros where a position is no output.
//
// A block takes FILTERS x TAPS weights and a RUN of vectors of positions, and writes its part
// of their sums for sum_parts to add up. Set for each device: those three, THREADS and LANES.
#include "lanes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 4) conv_tiled_grad_weight(
    const float* __restrict__ dy, const float* __restrict__ x, const int* __restrict__ offsets,
    float* __restrict__ parts, int batch, int image_size, int plane_size, int filters, int taps,
    int vectors) {
  const unsigned tap_tiles = (taps - 1) / TAPS + 1, filter_tiles = (filters - 1) / FILTERS + 1;
  const int first_tap = blockIdx.x % tap_tiles * TAPS;
  const int first_filter = blockIdx.x / tap_tiles % filter_tiles * FILTERS;
  const int part = blockIdx.x / tap_tiles / filter_tiles;

  // A tile that sticks out repeats the last filter or tap.
  int dy_offsets[FILTERS], x_offsets[TAPS];
#pragma unroll
  for (int f = 0; f < FILTERS; f++) {
    dy_offsets[f] = (first_filter + min(f, filters - 1 - first_filter)) * plane_size;
  }
#pragma unroll
  for (int t = 0; t < TAPS; t++) x_offsets[t] = offsets[first_tap + min(t, taps - 1 - first_tap)];

  Lanes sums[FILTERS][TAPS] = {};
  int image = part * RUN / vectors, start = part * RUN % vectors;
  for (int left = RUN; left > 0 && image < batch; image++, start = 0) {
    const int count = min(left, vectors - start);
    const float* gradients = dy + image * filters * plane_size + start * LANES;
    const float* pixels = x + image * image_size + start * LANES;
    for (int p = threadIdx.x * LANES; p < count * LANES; p += THREADS * LANES) {
      Lanes gradient[FILTERS];
#pragma unroll
      for (int f = 0; f < FILTERS; f++) {
        gradient[f] = *(const Lanes*)(gradients + dy_offsets[f] + p);
      }
#pragma unroll
      for (int t = 0; t < TAPS; t++) {
        Lanes value = *(const Lanes*)(pixels + x_offsets[t] + p);
#pragma unroll
        for (int f = 0; f < FILTERS; f++) sums[f][t] += gradient[f] * value;
      }
    }
    left -= count;
  }

  // Add up across threads and lanes. The spare column puts the rows in different memory banks.
  __shared__ float shares[FILTERS * TAPS][THREADS * LANES + 1];
#pragma unroll
  for (int i = 0; i < FILTERS * TAPS; i++) {
    *(Lanes*)&shares[i][threadIdx.x * LANES] = sums[i / TAPS][i % TAPS];
  }
#if THREADS > 1
  __syncthreads();
#endif
  for (int i = threadIdx.x; i < FILTERS * TAPS; i += THREADS) {
    if (i / TAPS >= filters - first_filter || i % TAPS >= taps - first_tap) continue;
    float total = 0;
    for (int share = 0; share < THREADS * LANES; share++) total += shares[i][share];
    parts[(part * filters + first_filter + i / TAPS) * taps + first_tap + i % TAPS] = total;
  }
}
