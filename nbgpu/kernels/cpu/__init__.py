"""The CPU device: CUDA source compiled by clang, on a native in-order stream."""
