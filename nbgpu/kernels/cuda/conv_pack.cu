// For conv_tiled: reorders w from (filters, taps) to (groups, taps, FILTERS), the order in
// which it is read, and fills up the last group with zeros.
extern "C" __global__ void conv_pack(
    const float* __restrict__ w, float* __restrict__ packed, int filters, int taps) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned first = index / taps * FILTERS, tap = index % taps;
  if (first >= filters) return;
  for (int f = 0; f < FILTERS; f++) {
    packed[index * FILTERS + f] = first + f < filters ? w[(first + f) * taps + tap] : 0;
  }
}
