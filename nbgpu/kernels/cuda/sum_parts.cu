// Adds up `count` arrays of `size`, always in the same order, so that results repeat exactly.
extern "C" __global__ void sum_parts(const float* parts, float* total, int count, int size) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= size) return;
  double sum = 0;
  for (int part = 0; part < count; part++) sum += parts[part * size + index];
  total[index] = sum;
}
