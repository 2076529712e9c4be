// cuBLAS and cuDNN. This library is preloaded in front of NVIDIA's, which still keep the descriptors.
#pragma once
#include <dlfcn.h>

#include "runtime/launch.h"

// The simulated rates. They are round numbers, and say nothing about any GPU.
constexpr double FLOPS_PER_NS = 10000, HALF_SPEEDUP = 4;  // 10 TFLOP/s, or 40 in 16 bits
constexpr double BYTES_PER_NS = 1000;

inline cudaError_t launch_flops(const char* name, cudaStream_t stream, double flops, bool half) {
  return standinLaunch(name, stream, flops / FLOPS_PER_NS / (half ? HALF_SPEEDUP : 1));
}

// NVIDIA's function. Its library is not linked, as every child process loads this one too.
#define FROM(library, function)                                        \
  ({                                                                   \
    static void* found = dlsym(dlopen(library, RTLD_LAZY), #function); \
    reinterpret_cast<decltype(&function)>(found);                      \
  })
