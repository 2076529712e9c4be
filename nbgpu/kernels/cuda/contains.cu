// Reduces an array to two flags: 1 if it holds an infinity, and 2 if it holds a NaN.
// It reads floats as unsigned BITS. Without their sign, NaNs are the patterns above INFINITE.
#include "strided.cuh"

extern "C" __global__ void contains(
    const void* x, unsigned* found, long long n0, long long n1, long long n2, long long n3,
    long long s0, long long s1, long long s2, long long s3) {
  const BITS no_sign = (BITS)-1 >> 1;
  unsigned flags = 0;
  walk<BITS>(x, n0, n1, n2, n3, s0, s1, s2, s3, [&](BITS bits, long long) {
    flags |= ((bits & no_sign) == INFINITE ? 1 : 0) | ((bits & no_sign) > INFINITE ? 2 : 0);
  });
  if (flags) atomicOr(found, flags);
}
