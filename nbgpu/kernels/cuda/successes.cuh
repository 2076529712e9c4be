#include "mrg31k3p.cuh"

#include "series.cuh"

// log k!, by Stirling's series. That is poor for small k, so those are first moved up.
__device__ __forceinline__ double log_factorial(double k) {
  double product = 1;
  while (k < 10) product *= ++k;
  const double r = 1 / k, tail = r * (1.0 / 12 - r * r * (1.0 / 360 - r * r * (1.0 / 1260)));
  const double large = (k + 0.5) * logarithm(k) - k + 0.9189385332046727 + tail;
  return product == 1 ? large : large - logarithm(product);
}

// For a mean under 10: walks up the distribution until it has used up a uniform.
__device__ __forceinline__ int by_inversion(Substream& substream, int n, double p) {
  double mass = 1, power = 1 - p;
  for (int bits = n; bits; bits >>= 1, power *= power) {
    if (bits & 1) mass *= power;  // to make (1 - p)^n
  }
  const double odds = p / (1 - p);
  double u = substream.uniform<double>();
  int k = 0;
  for (; u > mass && k < min(n, 64); k++) {  // 64 is beyond what a 31-bit uniform can reach
    u -= mass;
    mass *= odds * (n - k) / (k + 1);
  }
  return k;
}

// For larger means: transformed rejection with a squeeze (BTRS; Hoermann, 1993).
__device__ __forceinline__ int by_rejection(Substream& substream, int n, double p) {
  const double spread = sqrt(n * p * (1 - p)), b = 1.15 + 2.53 * spread;
  const double a = -0.0873 + 0.0248 * b + 0.01 * p, squeeze = 0.92 - 4.2 / b;
  while (true) {
    const double u = substream.uniform<double>() - 0.5, v = substream.uniform<double>();
    const double edge = 0.5 - fabs(u), k = floor((2 * a / edge + b) * u + n * p + 0.5);
    if (k < 0 || k > n) continue;
    if (edge >= 0.07 && v <= squeeze) return k;
    const double mode = floor((n + 1.0) * p);
    const double height = v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b);
    const double log_ratio = log_factorial(mode) - log_factorial(k) + log_factorial(n - mode) -
                             log_factorial(n - k) + (k - mode) * logarithm(p / (1 - p));
    if (logarithm(height) <= log_ratio) return k;
  }
}

// A binomial draw, in a time that does not grow with n. A p that is NaN counts as 0.
__device__ __forceinline__ int successes(Substream& substream, int n, double p) {
  if (n == 0 || !(p > 0)) return 0;
  if (p >= 1) return n;
  const double rarer = p > 0.5 ? 1 - p : p;
  int k = n * rarer < 10 ? by_inversion(substream, n, rarer) : by_rejection(substream, n, rarer);
  return p > 0.5 ? n - k : k;
}
