// Zeroes `size` bytes, SEGMENT to each block of one thread. For the CPU: a GPU has a memset.
extern "C" __global__ void clear(void* memory, long long size) {
  const long long start = (long long)blockIdx.x * SEGMENT;
  const long long end = min(start + SEGMENT, size);
  for (long long i = start; i < end; i++) ((char*)memory)[i] = 0;
}
