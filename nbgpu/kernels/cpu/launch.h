// One queued launch. stream.py packs it, stream.cpp queues it, and run_blocks.h runs it.
namespace nbgpu {

using Count = unsigned long long;

struct Launch {
  void (*run)(const Launch&, Count first_block, Count end_block);
  unsigned grid[3], block[3];
  unsigned long long arguments[64];  // each at the start of its own 8 bytes
};

}  // namespace nbgpu

#define NBGPU_EXPORT extern "C" __attribute__((visibility("default")))
