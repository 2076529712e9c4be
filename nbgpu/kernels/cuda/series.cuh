// Each device's own log and cos differ in the last bits. These use only the four operations,
// which every device rounds alike, so that a seed gives the very same numbers everywhere.

// Writes a positive x as fraction * 2^exponent, with the fraction between 0.707 and 1.414.
__device__ __forceinline__ float split(float x, int& exponent) {
  exponent = (__float_as_int(x) - __float_as_int(0.70710678f)) >> 23;
  return __int_as_float(__float_as_int(x) - exponent * (1 << 23));
}

__device__ __forceinline__ double split(double x, int& exponent) {
  exponent = (__double_as_longlong(x) - __double_as_longlong(0.70710678)) >> 52;
  return __longlong_as_double(__double_as_longlong(x) - exponent * (1ll << 52));
}

// log f = 2 (s + s^3/3 + s^5/5 + ...), where s = (f - 1) / (f + 1).
template <class Real> __device__ __forceinline__ Real logarithm(Real x) {
  int exponent;
  const Real fraction = split(x, exponent), s = (fraction - 1) / (fraction + 1);
  Real sum = 0;
#pragma unroll
  for (int k = sizeof(Real) == 4 ? 9 : 21; k > 0; k -= 2) sum = sum * (s * s) + (Real)(2.0 / k);
  return s * sum + exponent * (Real)0.6931471805599453;
}

// cos(2 pi u) for u from 0 to 1, by Taylor's series for the sine of an angle within pi/2 of 0.
template <class Real> __device__ __forceinline__ Real cosine_of_turn(Real u) {
  const Real angle = (fabs(u - (Real)0.5) - (Real)0.25) * (Real)6.283185307179586;
  Real sum = 1;
#pragma unroll
  for (int k = sizeof(Real) == 4 ? 13 : 21; k > 1; k -= 2) {
    sum = 1 - sum * (angle * angle * (Real)(1.0 / (k * (k - 1))));
  }
  return angle * sum;
}
