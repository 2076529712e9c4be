// The programming guide's standard mathematical functions. Their last bits differ from a GPU's.

// Given a double version, adds namef and the overloads for floats and for whole numbers.
#define NBGPU_OVERLOADS1(name, in_float)                           \
  [[nodiscard]] inline float name##f(float x) { return in_float; } \
  [[nodiscard]] inline float name(float x) { return name##f(x); }
#define NBGPU_MATH1(name)                                                           \
  template <class T> [[nodiscard]] double name(T x) { return __builtin_##name(x); } \
  NBGPU_OVERLOADS1(name, __builtin_##name##f(x))
#define NBGPU_MATH2(name)                                                                    \
  [[nodiscard]] inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  [[nodiscard]] inline float name(float x, float y) { return name##f(x, y); }                \
  template <class T, class U> [[nodiscard]] double name(T x, U y) { return __builtin_##name(x, y); }
#define NBGPU_TO_INTEGER(T, name)                                \
  inline T name##f(float x) { return __builtin_##name##f(x); }   \
  inline T name(double x) { return __builtin_##name(x); }
#define NBGPU_FORMULA(name, ...)                                                     \
  template <class T> double name(T given) { const double x = given; return __VA_ARGS__; } \
  NBGPU_OVERLOADS1(name, name((double)x))

NBGPU_MATH1(sqrt) NBGPU_MATH1(cbrt) NBGPU_MATH1(fabs) NBGPU_MATH1(erf) NBGPU_MATH1(erfc)
NBGPU_MATH1(exp) NBGPU_MATH1(exp2) NBGPU_MATH1(expm1) NBGPU_MATH1(lgamma) NBGPU_MATH1(tgamma)
NBGPU_MATH1(log) NBGPU_MATH1(log2) NBGPU_MATH1(log10) NBGPU_MATH1(log1p) NBGPU_MATH1(logb)
NBGPU_MATH1(sin) NBGPU_MATH1(cos) NBGPU_MATH1(tan) NBGPU_MATH1(asin) NBGPU_MATH1(acos)
NBGPU_MATH1(atan) NBGPU_MATH1(sinh) NBGPU_MATH1(cosh) NBGPU_MATH1(tanh) NBGPU_MATH1(asinh)
NBGPU_MATH1(acosh) NBGPU_MATH1(atanh) NBGPU_MATH1(floor) NBGPU_MATH1(ceil) NBGPU_MATH1(round)
NBGPU_MATH1(rint) NBGPU_MATH1(nearbyint) NBGPU_MATH1(trunc)
NBGPU_MATH2(pow) NBGPU_MATH2(fmod) NBGPU_MATH2(remainder) NBGPU_MATH2(atan2) NBGPU_MATH2(hypot)
NBGPU_MATH2(fmin) NBGPU_MATH2(fmax) NBGPU_MATH2(fdim) NBGPU_MATH2(copysign) NBGPU_MATH2(nextafter)
NBGPU_TO_INTEGER(int, ilogb) NBGPU_TO_INTEGER(long, lrint) NBGPU_TO_INTEGER(long, lround)
NBGPU_TO_INTEGER(long long, llrint) NBGPU_TO_INTEGER(long long, llround)

inline float pow(float x, int y) { return powf(x, y); }
template <class T> double rsqrt(T x) { return 1 / sqrt((double)x); }
NBGPU_OVERLOADS1(rsqrt, 1 / sqrtf(x))
inline float fdividef(float x, float y) { return x / y; }
inline float nanf(const char*) { return __builtin_nanf(""); }
inline double nan(const char*) { return __builtin_nan(""); }
template <class T> bool isnan(T x) { return __builtin_isnan((double)x); }
template <class T> bool isinf(T x) { return __builtin_isinf((double)x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite((double)x); }
template <class T> bool signbit(T x) { return __builtin_signbit((double)x); }
template <class T> [[nodiscard]] T abs(T x) { return x <= 0 ? 0 - x : x; }
// As in CUDA, a NaN loses to a number.
template <class T, class U> [[nodiscard]] auto min(T x, U y) { return y < x || x != x ? y : x; }
template <class T, class U> [[nodiscard]] auto max(T x, U y) { return y > x || x != x ? y : x; }

namespace nbgpu {
extern "C" double j0(double), j1(double), jn(int, double), y0(double), y1(double), yn(int, double);
constexpr double PI = 3.141592653589793, ROOT_2 = 1.4142135623730951;

inline double sine_of_half_turns(double x) {  // exact at whole and half numbers
  const double turn = remainder(x, 2.0);
  return sin(PI * (fabs(turn) > 0.5 ? copysign(1.0, turn) - turn : turn));
}

// The x from 0 up at which a rising function reaches y, by bisection of the doubles' bits.
template <class Function> double inverse(Function function, double y) {
  Count low = 0, high = 0x7ff0ull << 48;
  while (low < high) {
    const Count middle = (low + high) / 2;
    function(__builtin_bit_cast(double, middle)) < y ? low = middle + 1 : high = middle;
  }
  return __builtin_bit_cast(double, low);
}

inline double inverse_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 || y == 2 ? (1 - y) * __builtin_inf() : nan("");
  return copysign(inverse([](double x) { return -erfc(x); }, -min(y, 2 - y)), 1 - y);
}

inline double scaled_erfc(double x) {
  if (x < 25) return exp(x * x) * erfc(x);
  double sum = 1;  // the asymptotic series, as erfc underflows
  for (int k = 13; k > 0; k -= 2) sum = 1 - sum * k / (2 * x * x);
  return sum / (x * sqrt(PI));
}

inline double bessel_i(int order, double x) {
  double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; fabs(term) > 1e-17 * fabs(sum); k++) sum += term *= x * x / (4.0 * k * (k + order));
  return sum;
}
}  // namespace nbgpu

NBGPU_FORMULA(exp10, pow(10.0, x)) NBGPU_FORMULA(rcbrt, 1 / cbrt(x))
NBGPU_FORMULA(sinpi, nbgpu::sine_of_half_turns(x))
NBGPU_FORMULA(cospi, nbgpu::sine_of_half_turns(0.5 - fabs(remainder(x, 2.0))))
NBGPU_FORMULA(erfcinv, nbgpu::inverse_erfc(x)) NBGPU_FORMULA(erfcx, nbgpu::scaled_erfc(x))
NBGPU_FORMULA(erfinv, copysign(fabs(x) < 0.5 ? nbgpu::inverse(erf<double>, fabs(x))
                                             : erfcinv(1 - fabs(x)), x))
NBGPU_FORMULA(normcdf, erfc(-x / nbgpu::ROOT_2) / 2)
NBGPU_FORMULA(normcdfinv, -nbgpu::ROOT_2 * erfcinv(2 * x))
NBGPU_FORMULA(j0, nbgpu::j0(x)) NBGPU_FORMULA(j1, nbgpu::j1(x))
NBGPU_FORMULA(y0, nbgpu::y0(x)) NBGPU_FORMULA(y1, nbgpu::y1(x))
NBGPU_FORMULA(cyl_bessel_i0, nbgpu::bessel_i(0, x))
NBGPU_FORMULA(cyl_bessel_i1, nbgpu::bessel_i(1, x))

// Results go through a local variable, because the checker cannot watch the C library's writes.
#define NBGPU_OVERLOADED(T, f, builtin)                                                          \
  inline T fma##f(T x, T y, T z) { return __builtin_fma##builtin(x, y, z); }                     \
  inline T ldexp##f(T x, int n) { return __builtin_ldexp##builtin(x, n); }                       \
  inline T scalbn##f(T x, int n) { return ldexp##f(x, n); }                                      \
  inline T scalbln##f(T x, long n) { return __builtin_scalbln##builtin(x, n); }                  \
  inline T frexp##f(T x, int* n) { int m; x = __builtin_frexp##builtin(x, &m); return *n = m, x; } \
  inline T modf##f(T x, T* whole) { T w; x = __builtin_modf##builtin(x, &w); return *whole = w, x; } \
  inline T remquo##f(T x, T y, int* quotient) {                                                  \
    int q;                                                                                       \
    x = __builtin_remquo##builtin(x, y, &q);                                                     \
    return *quotient = q, x;                                                                     \
  }                                                                                              \
  inline void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }           \
  inline void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); }     \
  inline T jn##f(int n, T x) { return nbgpu::jn(n, x); }                                         \
  inline T yn##f(int n, T x) { return nbgpu::yn(n, x); }
NBGPU_OVERLOADED(double, , ) NBGPU_OVERLOADED(float, f, f) NBGPU_OVERLOADED(float, , f)

#define NBGPU_NORMS(T, f)                                                                \
  inline T rhypot##f(T x, T y) { return 1 / hypot(x, y); }                               \
  inline T norm3d##f(T x, T y, T z) { return hypot(hypot(x, y), z); }                    \
  inline T norm4d##f(T x, T y, T z, T w) { return hypot(hypot(x, y), hypot(z, w)); }     \
  inline T rnorm3d##f(T x, T y, T z) { return 1 / norm3d##f(x, y, z); }                  \
  inline T rnorm4d##f(T x, T y, T z, T w) { return 1 / norm4d##f(x, y, z, w); }          \
  inline T norm##f(int n, const T* x) {                                                  \
    double length = 0;                                                                   \
    for (int i = 0; i < n; i++) length = hypot(length, x[i]);                            \
    return length;                                                                       \
  }                                                                                      \
  inline T rnorm##f(int n, const T* x) { return 1 / norm##f(n, x); }
NBGPU_NORMS(double, ) NBGPU_NORMS(float, f)
