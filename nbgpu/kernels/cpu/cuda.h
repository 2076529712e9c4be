// The part of CUDA C++ that the CPU device runs, in plain C++. It needs no other header.
#define __global__ inline
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A worker runs one block at a time, so what is the worker's is the block's.
#define __shared__ static thread_local

#define NULL nullptr
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

#define NBGPU_VECTORS(T, name)                                        \
  struct name##2 { T x, y; };                                         \
  struct name##3 { T x, y, z; };                                      \
  struct name##4 { T x, y, z, w; };                                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }          \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }  \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
NBGPU_VECTORS(int, int) NBGPU_VECTORS(unsigned, uint)
NBGPU_VECTORS(float, float) NBGPU_VECTORS(double, double)

typedef uint3 dim3;
static thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

// compiler.py rewrites the calls that it can honour, so this meets only the others.
void __syncthreads() __attribute__((unavailable(
    "the CPU device runs it only where it is written in the body of a __global__ function")));
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() {}

// Mathematics

#define NBGPU_MATH1(name)                                           \
  inline float name##f(float x) { return __builtin_##name##f(x); }  \
  inline float name(float x) { return __builtin_##name##f(x); }     \
  template <class T> double name(T x) { return __builtin_##name(x); }
#define NBGPU_MATH2(name)                                                       \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); }  \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }     \
  template <class T, class U> double name(T x, U y) { return __builtin_##name(x, y); }
NBGPU_MATH1(sqrt) NBGPU_MATH1(cbrt) NBGPU_MATH1(fabs) NBGPU_MATH1(erf) NBGPU_MATH1(erfc)
NBGPU_MATH1(exp) NBGPU_MATH1(exp2) NBGPU_MATH1(expm1) NBGPU_MATH1(lgamma) NBGPU_MATH1(tgamma)
NBGPU_MATH1(log) NBGPU_MATH1(log2) NBGPU_MATH1(log10) NBGPU_MATH1(log1p)
NBGPU_MATH1(sin) NBGPU_MATH1(cos) NBGPU_MATH1(tan) NBGPU_MATH1(sinh) NBGPU_MATH1(cosh)
NBGPU_MATH1(tanh) NBGPU_MATH1(asin) NBGPU_MATH1(acos) NBGPU_MATH1(atan)
NBGPU_MATH1(floor) NBGPU_MATH1(ceil) NBGPU_MATH1(round) NBGPU_MATH1(rint) NBGPU_MATH1(trunc)
NBGPU_MATH2(pow) NBGPU_MATH2(fmod) NBGPU_MATH2(atan2) NBGPU_MATH2(hypot)
NBGPU_MATH2(fmin) NBGPU_MATH2(fmax) NBGPU_MATH2(copysign)

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> auto rsqrt(T x) { return 1 / sqrt(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float x, float y) { return x / y; }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
// As in CUDA, a NaN loses to a number.
template <class T, class U> auto min(T x, U y) { return y < x || x != x ? y : x; }
template <class T, class U> auto max(T x, U y) { return y > x || x != x ? y : x; }

// Bits and memory

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
template <class T> T __ldg(const T* address) { return *address; }

#define NBGPU_ATOMIC(name, builtin) \
  template <class T, class U> T name(T* to, U x) { return builtin(to, (T)x, __ATOMIC_RELAXED); }
NBGPU_ATOMIC(atomicAdd, __atomic_fetch_add) NBGPU_ATOMIC(atomicSub, __atomic_fetch_sub)
NBGPU_ATOMIC(atomicMin, __atomic_fetch_min) NBGPU_ATOMIC(atomicMax, __atomic_fetch_max)
NBGPU_ATOMIC(atomicAnd, __atomic_fetch_and) NBGPU_ATOMIC(atomicOr, __atomic_fetch_or)
NBGPU_ATOMIC(atomicXor, __atomic_fetch_xor)

template <class T, class U> T atomicExch(T* to, U value) {
  T fresh = value, old;
  __atomic_exchange(to, &fresh, &old, __ATOMIC_RELAXED);
  return old;
}

template <class T, class U, class V> T atomicCAS(T* to, U expected, V value) {
  T old = expected;
  __atomic_compare_exchange_n(to, &old, (T)value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return old;
}

// Time and output, from the C library that Python has loaded

namespace nbgpu {
struct Time { long long seconds, nanoseconds; };
extern "C" int clock_gettime(int, Time*), nanosleep(const Time*, Time*), fflush(void*);
#ifdef __APPLE__
constexpr int MONOTONIC = 8;
#else
constexpr int MONOTONIC = 1;
#endif
}  // namespace nbgpu

inline long long clock64() {  // it counts nanoseconds here
  nbgpu::Time now = {};
  nbgpu::clock_gettime(nbgpu::MONOTONIC, &now);
  return now.seconds * 1'000'000'000 + now.nanoseconds;
}

inline void __nanosleep(unsigned nanoseconds) {
  nbgpu::Time span = {0, min(nanoseconds, 1'000'000u)};  // CUDA's limit too
  nbgpu::nanosleep(&span, nullptr);
}

template <class... Values> int printf(const char* format, Values... values) {
  int count = __builtin_printf(format, values...);
  nbgpu::fflush(nullptr);
  return count;
}
