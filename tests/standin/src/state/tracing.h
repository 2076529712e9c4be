// What the driver and the runtime tell CUPTI's stand-in, in a process that has it.
#pragma once
#include <cstddef>
#include <cstdint>

enum Api { DRIVER_API, RUNTIME_API };

// A kernel, copy or fill. Times are nanoseconds on the monotonic clock.
struct Work {
  enum Kind { KERNEL, COPY, FILL } kind;
  const char* name = nullptr;  // of a kernel
  unsigned grid[3] = {1, 1, 1}, block[3] = {1, 1, 1};
  size_t bytes = 0;  // of a copy or fill, or a kernel's shared memory
  enum Memory { DEVICE, PINNED, PAGEABLE } from = DEVICE, to = DEVICE;
  int ordinal = 0;
  const void* stream = nullptr;  // null for the legacy stream
  int64_t start = 0, end = 0;
};

extern "C" {
[[gnu::weak]] void standinCallBegan(Api api, const char* function);
[[gnu::weak]] void standinCallEnded();
[[gnu::weak]] void standinWorkQueued(const Work& work);
}

// Lives as long as an API call. Calls that it makes in turn are part of it.
struct Traced {
  Traced(Api api, const char* function) { if (standinCallBegan) standinCallBegan(api, function); }
  ~Traced() { if (standinCallEnded) standinCallEnded(); }
};
