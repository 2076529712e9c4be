// CUDA C++ for the CPU device, in plain C++ that needs no system header.
// This file has the qualifiers, the types, memory, time and output.
#include "../runtime/launch.h"

#define __CUDACC__
#define __global__ inline
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A worker runs one block at a time, so what is the worker's is the block's.
#define __shared__ thread_local

#define NULL 0L
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef long clock_t;

#define NBGPU_VECTORS(T, name)                                                 \
  struct name##1 { T x; };                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct name##3 { T x, y, z; };                                               \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; }                           \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
NBGPU_VECTORS(signed char, char) NBGPU_VECTORS(unsigned char, uchar)
NBGPU_VECTORS(short, short) NBGPU_VECTORS(unsigned short, ushort)
NBGPU_VECTORS(int, int) NBGPU_VECTORS(unsigned, uint)
NBGPU_VECTORS(long, long) NBGPU_VECTORS(unsigned long, ulong)
NBGPU_VECTORS(long long, longlong) NBGPU_VECTORS(unsigned long long, ulonglong)
NBGPU_VECTORS(float, float) NBGPU_VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

#ifdef NBGPU_CHECKED  // there is one worker, and the checker needs these at fixed addresses
#define NBGPU_PER_WORKER static
#else
#define NBGPU_PER_WORKER static thread_local
#endif

namespace nbgpu::variables {
NBGPU_PER_WORKER uint3 threadIdx, blockIdx;
NBGPU_PER_WORKER dim3 blockDim, gridDim;
static int warpSize = WARP;  // in CUDA it is no constant expression either
}  // namespace nbgpu::variables
using namespace nbgpu::variables;

namespace nbgpu {
NBGPU_PER_WORKER Block* current;  // if the threads have stacks
NBGPU_PER_WORKER char* message;
}  // namespace nbgpu

#ifdef NBGPU_CHECKED  // checker/instrument.py adds calls of the first, and replaces the second
extern "C" __attribute__((used)) void* nbgpu_watch(void* address, size_t size, int site,
                                                   size_t path, size_t subscript) {
  return nbgpu::current->watch(nbgpu::current, address, size, site, path, subscript);
}
extern "C" inline void* nbgpu_event(void* address, size_t, int, int) { return address; }
#endif

// Hands over to the scheduler. A kernel that never calls this needs no stack for each thread.
extern "C" inline void nbgpu_wait(nbgpu::State state, unsigned mask, nbgpu::Count value) {
  nbgpu::Block* block = nbgpu::current;
  nbgpu::Thread* thread = block->running;
  thread->state = state, thread->mask = mask, thread->value = value;
  nbgpu::switch_context(&thread->context, &block->scheduler);
}

// Inlining all built-ins lets the checker charge what they do to the line that calls them.
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)

#include "math.h"
#include "intrinsics.h"
#include "synchronization.h"

// Memory

#define NBGPU_LOAD(name) template <class T> T name(const T* from) { return *from; }
NBGPU_LOAD(__ldg) NBGPU_LOAD(__ldca) NBGPU_LOAD(__ldcg) NBGPU_LOAD(__ldcs) NBGPU_LOAD(__ldlu)
NBGPU_LOAD(__ldcv)
#define NBGPU_STORE(name) template <class T, class U> void name(T* to, U value) { *to = value; }
NBGPU_STORE(__stwb) NBGPU_STORE(__stcg) NBGPU_STORE(__stcs) NBGPU_STORE(__stwt)

inline void* memcpy(void* to, const void* from, size_t n) { return __builtin_memcpy(to, from, n); }
inline void* memset(void* to, int byte, size_t n) { return __builtin_memset(to, byte, n); }
#ifdef NBGPU_CHECKED
inline void* malloc(size_t n) { return nbgpu::current->allocate(nbgpu::current, n); }
inline void free(void*) {}
#else
inline void* malloc(size_t n) { return __builtin_malloc(n); }
inline void free(void* memory) { __builtin_free(memory); }
#endif
inline void* operator new(size_t n) { return malloc(n); }
inline void* operator new[](size_t n) { return malloc(n); }
inline void* operator new(size_t, void* place) { return place; }
inline void operator delete(void* memory) noexcept { free(memory); }
inline void operator delete[](void* memory) noexcept { free(memory); }
inline void operator delete(void* memory, size_t) noexcept { free(memory); }
inline void operator delete[](void* memory, size_t) noexcept { free(memory); }

// Time, output and failure, from the C library that Python has loaded

namespace nbgpu {
struct Time { long long seconds, nanoseconds; };
extern "C" int clock_gettime(int, Time*), nanosleep(const Time*, Time*), fflush(void*);
#ifdef __APPLE__
constexpr int MONOTONIC = 8;
#else
constexpr int MONOTONIC = 1;
#endif

[[noreturn]] inline void fail(const char* condition, int line) {
  __builtin_snprintf(message, MAX_MESSAGE,
                     "failed `assert(%.300s)` on line %d, in thread (%u, %u, %u) of block "
                     "(%u, %u, %u)", condition, line, threadIdx.x, threadIdx.y, threadIdx.z,
                     blockIdx.x, blockIdx.y, blockIdx.z);
  __builtin_trap();
}
}  // namespace nbgpu

#define assert(...) ((__VA_ARGS__) ? (void)0 : nbgpu::fail(#__VA_ARGS__, __LINE__))
[[noreturn]] inline void __trap() { __builtin_trap(); }

inline long long clock64() {  // it counts nanoseconds here
  nbgpu::Time now = {};
  nbgpu::clock_gettime(nbgpu::MONOTONIC, &now);
  return now.seconds * 1'000'000'000 + now.nanoseconds;
}
inline clock_t clock() { return clock64(); }

inline void __nanosleep(unsigned nanoseconds) {
  nbgpu::Time span = {0, min(nanoseconds, 1'000'000u)};  // CUDA's limit too
  nbgpu::nanosleep(&span, nullptr);
}

template <class... Values> int printf(const char* format, Values... values) {
#ifndef NBGPU_CHECKED
  __builtin_printf(format, values...);
  nbgpu::fflush(nullptr);
#endif
  return sizeof...(values);  // as in CUDA
}
