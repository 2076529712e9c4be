// For the tiled kernels: how far each tap's pixel lies from an output's position.
// An image is (channels, phases_y, phases_x, plane_h, pitch), as im2col deals it out.
extern "C" __global__ void conv_offsets(
    int* offsets, int taps, int filter_h, int filter_w, int stride_y, int stride_x,
    int phases_y, int phases_x, int plane_h, int pitch, bool flip) {
  unsigned tap = blockIdx.x * blockDim.x + threadIdx.x;
  if (tap >= taps) return;
  int j = tap % filter_w, i = tap / filter_w % filter_h, channel = tap / filter_w / filter_h;
  if (flip) i = filter_h - 1 - i, j = filter_w - 1 - j;
  int plane = (channel * phases_y + i % stride_y) * phases_x + j % stride_x;
  offsets[tap] = (plane * plane_h + i / stride_y) * pitch + j / stride_x;
}
