// One draw a row: a 1 in the first column whose cumulative chance exceeds u, and 0 elsewhere.
//
// A block of THREADS takes ROWS rows. Each thread first finds the column for its own rows. Then
// lines of ROW_THREADS write the rows, as memory is fastest when neighbours write neighbours.
constexpr int MINE = ROWS / THREADS;

extern "C" __global__ void multinomial_from_uniform(
    const CHANCE* __restrict__ p, const UNIFORM* __restrict__ u, COUNT* __restrict__ out,
    long long rows, int columns, int row_stride) {
  const long long first = (long long)blockIdx.x * ROWS;
  const int count = min(rows - first, (long long)ROWS);
  __shared__ int picks[ROWS];

  // Rows past the end repeat the last one, which keeps the loop over columns free of branches.
  const CHANCE* chances[MINE];
  UNIFORM threshold[MINE];
  CHANCE sum[MINE] = {};
  int passed[MINE] = {};
  for (int r = 0; r < MINE; r++) {
    const long long row = first + min((int)threadIdx.x * MINE + r, count - 1);
    chances[r] = p + row * row_stride;
    threshold[r] = u[row] < 0 ? 0 : u[row];
  }
  for (int k = 0; k < columns; k++) {
    for (int r = 0; r < MINE; r++) {
      sum[r] += chances[r][k] > 0 ? chances[r][k] : 0;
      passed[r] += !(sum[r] > threshold[r]);
    }
  }
  for (int r = 0; r < MINE; r++) {
    // If rounding left the total at or below u, take the last column with any chance.
    int pick = min(passed[r], columns - 1);
    while (pick >= 0 && !(chances[r][pick] > 0)) pick--;
    picks[threadIdx.x * MINE + r] = pick;
  }
#if THREADS > 1
  __syncthreads();
#endif

  for (int r = threadIdx.x / ROW_THREADS; r < count; r += THREADS / ROW_THREADS) {
    COUNT* row = out + (first + r) * columns;
    const int pick = picks[r];
    for (int k = threadIdx.x % ROW_THREADS; k < columns; k += ROW_THREADS) row[k] = k == pick;
  }
}
