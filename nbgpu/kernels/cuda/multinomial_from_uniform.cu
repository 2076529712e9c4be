// One draw a row: a 1 in the first column whose cumulative chance exceeds u, and 0 elsewhere.
//
// Each of a block's THREADS first finds the column for LANES rows: one, on a GPU. Then lines of
// ROW_THREADS write the rows, as memory is fastest when neighbouring threads write neighbours.
constexpr int ROWS = THREADS * LANES;

#if LANES > 1
#include "scan_in_vectors.cuh"
#endif

extern "C" __global__ void multinomial_from_uniform(
    const CHANCE* __restrict__ p, const UNIFORM* __restrict__ u, COUNT* __restrict__ out,
    long long rows, int columns, int row_stride) {
  const long long first = (long long)blockIdx.x * ROWS;
  const int count = min(rows - first, (long long)ROWS), mine = threadIdx.x * LANES;
  p += first * row_stride, u += first, out += first * columns;

  CHANCE sums[LANES] = {};
  int passed[LANES] = {};  // columns whose cumulative chance does not exceed u
  int done = 0;
#if LANES > 1
  if (count == ROWS) done = scan_in_vectors(p, u, out, columns, row_stride, sums, passed);
#endif
  __shared__ int picks[ROWS];
  for (int r = 0; r < LANES && mine + r < count; r++) {
    const CHANCE* chances = p + (long long)(mine + r) * row_stride;
    const UNIFORM threshold = u[mine + r] < 0 ? 0 : u[mine + r];
    for (int k = done; k < columns; k++) {
      sums[r] += chances[k] > 0 ? chances[k] : 0;
      passed[r] += !(sums[r] > threshold);
    }
    // If rounding left the total at or below u, take the last column with any chance.
    int pick = min(passed[r], columns - 1);
    while (pick >= 0 && !(chances[pick] > 0)) pick--;
    picks[mine + r] = pick;
  }
#if THREADS > 1
  __syncthreads();
#endif

  for (int r = threadIdx.x / ROW_THREADS; r < count; r += THREADS / ROW_THREADS) {
    COUNT* row = out + (long long)r * columns;
    const int pick = picks[r];
    for (int k = threadIdx.x % ROW_THREADS; k < columns; k += ROW_THREADS) row[k] = k == pick;
  }
}
