// For the CPU only. A row's sum must go in order, so a vector holds one column of LANES rows.
typedef CHANCE Chances __attribute__((ext_vector_type(LANES), aligned(sizeof(CHANCE))));
typedef UNIFORM Uniforms __attribute__((ext_vector_type(LANES), aligned(sizeof(UNIFORM))));
typedef decltype(CHANCE() + UNIFORM()) Wide __attribute__((ext_vector_type(LANES)));
typedef int Integers __attribute__((ext_vector_type(LANES), aligned(sizeof(int))));

// Interleaving the two halves of a square, log2(LANES) times over, turns rows into columns.
__device__ __forceinline__ void transpose(Chances (&square)[LANES]) {
#pragma unroll
  for (int round = 1; round < LANES; round *= 2) {
    Chances mixed[LANES];
#pragma unroll
    for (int i = 0; i < LANES * LANES; i++) {
      const int from = i / 2 + i % 2 * (LANES * LANES / 2);
      mixed[i / LANES][i % LANES] = square[from / LANES][from % LANES];
    }
#pragma unroll
    for (int r = 0; r < LANES; r++) square[r] = mixed[r];
  }
}

// Does the kernel's loop over columns for as many as fill squares, and returns how many that is.
__device__ __forceinline__ int scan_in_vectors(
    const CHANCE* p, const UNIFORM* u, COUNT* out, int columns, long long row_stride,
    CHANCE* sums, int* passed) {
  const Uniforms given = *(const Uniforms*)u;
  const Wide threshold = __builtin_convertvector(given < 0 ? 0 : given, Wide);
  Chances sum = 0;
  Integers exceeded = 0;  // a true comparison is -1
  long long k = 0;
  for (; k + LANES <= columns; k += LANES) {
    Chances square[LANES];
#pragma unroll
    for (int r = 0; r < LANES; r++) {
      square[r] = *(const Chances*)(p + r * row_stride + k);
      // Memory sets the pace, so ask ahead for the next block's rows and for this one's output.
      __builtin_prefetch(p + LANES * row_stride + (k + r) * LANES);
      __builtin_prefetch(out + (k + r) * LANES, 1);
    }
    transpose(square);
#pragma unroll
    for (int c = 0; c < LANES; c++) {
      sum += square[c] > 0 ? square[c] : 0;
      exceeded -= __builtin_convertvector(__builtin_convertvector(sum, Wide) > threshold, Integers);
    }
  }
  *(Chances*)sums = sum;
  *(Integers*)passed = (int)k - exceeded;
  return k;
}
