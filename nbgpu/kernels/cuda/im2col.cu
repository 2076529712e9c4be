// Copies each plane of x once for each shift (i, j), padded with zeros and strided:
//   out[plane][i][j][r][c] = x[plane][r * stride_y + i - pad_y][c * stride_x + j - pad_x]
// With a shift for each tap of a filter, a convolution becomes a product with this matrix.
// A spread above 1 first sets x's pixels that far apart, which undoes a stride.
//
// A block is ROW_THREADS wide, and each of its lines of threads writes a band of ROWS rows.

// Writes `count` rows, of which the first comes from x at (row, first).
__device__ __forceinline__ void copy_band(
    const float* __restrict__ x, int height, int width, float* __restrict__ out, int count,
    int out_w, long long row, int first, int stride_y, int stride_x, int spread_y, int spread_x) {
  for (int r = 0; r < count; r++, row += stride_y, out += out_w) {
    const bool in_image = row >= 0 && row <= (height - 1) * spread_y && (int)row % spread_y == 0;
    const float* source = x + (in_image ? (int)row / spread_y * width : 0);
    const unsigned end = in_image ? (width - 1) * spread_x + 1 : 0;
#if ROW_THREADS == 1
#pragma clang loop vectorize_predicate(enable) interleave_count(1)  // rows are often short
#endif
    for (int c = threadIdx.x; c < out_w; c += ROW_THREADS) {
      const int column = first + c * stride_x;  // as unsigned, a negative one is past the end too
      out[c] = (unsigned)column < end && column % spread_x == 0 ? source[column / spread_x] : 0;
    }
  }
}

extern "C" __global__ void im2col(
    const float* __restrict__ x, float* __restrict__ out, int bands, int height, int width,
    int shifts_y, int shifts_x, int out_h, int out_w, int stride_y, int stride_x,
    int pad_y, int pad_x, int spread_y, int spread_x, bool flip) {
  const unsigned band = blockIdx.x * blockDim.y + threadIdx.y;
  if (band >= bands) return;
  const unsigned bands_in_a_copy = (out_h - 1) / ROWS + 1, copy = band / bands_in_a_copy;
  const int top = band % bands_in_a_copy * ROWS, count = min(ROWS, out_h - top);
  int j = copy % shifts_x, i = copy / shifts_x % shifts_y;
  if (flip) i = shifts_y - 1 - i, j = shifts_x - 1 - j;
  x += copy / shifts_x / shifts_y * height * width;
  out += (copy * out_h + top) * out_w;

  auto write = [=](int stride_x, int spread_y, int spread_x) {
    copy_band(x, height, width, out, count, out_w, (long long)top * stride_y + i - pad_y,
              j - pad_x, stride_y, stride_x, spread_y, spread_x);
  };
  // The usual cases are spelt out, so that they compile without divisions.
  if (spread_y == 1 && spread_x == 1) {
    stride_x == 1 ? write(1, 1, 1) : write(stride_x, 1, 1);
  } else {
    spread_x == 2 ? write(stride_x, spread_y, 2) : write(stride_x, spread_y, spread_x);
  }
}
