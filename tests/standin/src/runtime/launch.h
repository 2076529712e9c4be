// The runtime's one entry that is not NVIDIA's: how cuBLAS and cuDNN launch their kernels.
#pragma once
#include <cuda_runtime_api.h>

extern "C" cudaError_t standinLaunch(const char* name, cudaStream_t stream, double ns);
