// The gradient of conv_direct for x: each thread gathers from the outputs that read its pixel.
extern "C" __global__ void conv_direct_grad_input(
    const float* dy, const float* w, float* dx, int batch, int channels, int filters,
    int height, int width, int filter_h, int filter_w, int out_h, int out_w,
    int stride_y, int stride_x, int pad_y, int pad_x, bool flip) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= batch * channels * height * width) return;
  int column = index % width + pad_x;
  int row = index / width % height + pad_y;
  int channel = index / (width * height) % channels;
  int image = index / (width * height * channels);

  // The last output whose window starts at or before this pixel. Earlier ones reach it with
  // later taps.
  int last_y = min(row / stride_y, out_h - 1), last_x = min(column / stride_x, out_w - 1);
  float total = 0;
  for (int f = 0; f < filters; f++) {
    const float* plane = dy + (image * filters + f) * out_h * out_w;
    const float* weights = w + (f * channels + channel) * filter_h * filter_w;
    for (int out_y = last_y; out_y >= 0 && row - out_y * stride_y < filter_h; out_y--) {
      float sum = 0;
      for (int out_x = last_x; out_x >= 0 && column - out_x * stride_x < filter_w; out_x--) {
        int tap = (row - out_y * stride_y) * filter_w + (column - out_x * stride_x);
        sum += plane[out_y * out_w + out_x] * weights[flip ? filter_h * filter_w - 1 - tap : tap];
      }
      total += sum;
    }
  }
  dx[index] = total;
}
