// The gradient of conv_direct for w: each thread sums over every output that used its weight.
extern "C" __global__ void conv_direct_grad_weight(
    const float* dy, const float* x, float* dw, int batch, int channels, int filters,
    int height, int width, int filter_h, int filter_w, int out_h, int out_w,
    int stride_y, int stride_x, int pad_y, int pad_x, bool flip) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= filters * channels * filter_h * filter_w) return;
  int j = index % filter_w;
  int i = index / filter_w % filter_h;
  int channel = index / (filter_w * filter_h) % channels;
  int filter = index / (filter_w * filter_h * channels);
  if (flip) i = filter_h - 1 - i, j = filter_w - 1 - j;

  double total = 0;  // there may be millions of terms, too many for a float
  for (int image = 0; image < batch; image++) {
    const float* plane = x + (image * channels + channel) * height * width;
    const float* gradient = dy + (image * filters + filter) * out_h * out_w;
    for (int out_y = 0; out_y < out_h; out_y++) {
      int row = out_y * stride_y + i - pad_y;
      if (row < 0 || row >= height) continue;
      for (int out_x = 0; out_x < out_w; out_x++) {
        int column = out_x * stride_x + j - pad_x;
        if (column < 0 || column >= width) continue;
        total += gradient[out_y * out_w + out_x] * plane[row * width + column];
      }
    }
  }
  dw[index] = total;
}
