// NVIDIA's code must never be given this library's handles. So every function that takes one, and
// that the other files do not define, answers "not supported".
static constexpr int cublas_NOT_SUPPORTED = 15, cudnn_NOT_SUPPORTED = 3000;

#define FUNCTION(library, name)                \
  extern "C" __attribute__((weak)) int name(); \
  int name() { return library##_NOT_SUPPORTED; }
#include "math_functions.inc"
