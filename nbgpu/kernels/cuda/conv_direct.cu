// Convolution, plainly: each thread makes one output, and reads all that it needs from memory.
// x is (batch, channels, height, width), w is (filters, channels, filter_h, filter_w),
// and y is (batch, filters, out_h, out_w).
extern "C" __global__ void conv_direct(
    const float* x, const float* w, float* y, int batch, int channels, int filters,
    int height, int width, int filter_h, int filter_w, int out_h, int out_w,
    int stride_y, int stride_x, int pad_y, int pad_x, bool flip) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= batch * filters * out_h * out_w) return;
  int out_x = index % out_w;
  int out_y = index / out_w % out_h;
  int filter = index / (out_w * out_h) % filters;
  int image = index / (out_w * out_h * filters);

  float total = 0;
  for (int c = 0; c < channels; c++) {
    const float* plane = x + (image * channels + c) * height * width;
    const float* weights = w + (filter * channels + c) * filter_h * filter_w;
    for (int i = 0; i < filter_h; i++) {
      int row = out_y * stride_y + (flip ? filter_h - 1 - i : i) - pad_y;
      if (row < 0 || row >= height) continue;  // in the padding, which is zero
      float sum = 0;                           // short sums round less than one long one
      for (int j = 0; j < filter_w; j++) {
        int column = out_x * stride_x + (flip ? filter_w - 1 - j : j) - pad_x;
        if (column < 0 || column >= width) continue;
        sum += plane[row * width + column] * weights[i * filter_w + j];
      }
      total += sum;
    }
  }
  y[index] = total;
}
