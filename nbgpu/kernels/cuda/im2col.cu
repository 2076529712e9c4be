// Copies each plane of x once for each shift (i, j), padded with zeros and strided:
//   out[plane][i][j][r][c] = x[plane][r * stride_y + i - pad_y][c * stride_x + j - pad_x]
// With a shift for each tap of a filter, a convolution becomes a product with this matrix.
// A spread above 1 first sets x's pixels that far apart, which undoes a stride.
//
// A block is ROW_THREADS wide, and each of its lines of threads writes one row.
extern "C" __global__ void im2col(
    const float* __restrict__ x, float* __restrict__ out, int rows, int height, int width,
    int shifts_y, int shifts_x, int out_h, int out_w, int stride_y, int stride_x,
    int pad_y, int pad_x, int spread_y, int spread_x, bool flip) {
  unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= rows) return;
  int j = index / out_h % shifts_x;
  int i = index / out_h / shifts_x % shifts_y;
  int plane = index / out_h / shifts_x / shifts_y;
  if (flip) i = shifts_y - 1 - i, j = shifts_x - 1 - j;
  out += index * out_w;

  long long row = (long long)(index % out_h) * stride_y + i - pad_y;
  bool in_image = row >= 0 && row <= (height - 1) * spread_y && (int)row % spread_y == 0;
  if (!in_image) {
    for (int c = threadIdx.x; c < out_w; c += ROW_THREADS) out[c] = 0;
    return;
  }
  x += (plane * height + (int)row / spread_y) * width;
  const int first = j - pad_x, last = (width - 1) * spread_x;
  if (spread_x == 1) {  // the usual case, kept clear of division
    for (int c = threadIdx.x; c < out_w; c += ROW_THREADS) {
      int column = c * stride_x + first;
      out[c] = column >= 0 && column <= last ? x[column] : 0;
    }
  } else {
    for (int c = threadIdx.x; c < out_w; c += ROW_THREADS) {
      int column = c * stride_x + first;
      out[c] = column >= 0 && column <= last && column % spread_x == 0 ? x[column / spread_x] : 0;
    }
  }
}
