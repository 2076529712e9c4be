// One thread watches the clock: device work of a known length.
__device__ long long now() {  // in nanoseconds
#ifdef __CUDA_ARCH__
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  return clock64();
#endif
}

extern "C" __global__ void spin(long long nanoseconds) {
  const long long end = now() + nanoseconds;
  for (long long left = nanoseconds; left > 0; left = end - now()) {
#ifndef __CUDA_ARCH__
    // A GPU would leave the host's cores free. A sleep may run over, so the end is watched.
    if (left > 1000000) __nanosleep(500000);
#endif
  }
}
