// A kernel's two entry points. ir.py keeps `nbgpu_start` if the kernel's threads ever wait
// for each other, and otherwise `nbgpu_run`, a plain loop that the compiler can vectorize.
namespace nbgpu {

template <class T, T... values> struct Sequence {};

template <auto kernel, class = decltype(kernel)> struct Entry;

template <auto kernel, class... Parameters> struct Entry<kernel, void (*)(Parameters...)> {
  static constexpr int sizes[sizeof...(Parameters) + 1] = {sizeof(Parameters)..., 0};

  static constexpr int words_before(int parameter) {
    return parameter ? words_before(parameter - 1) + (sizes[parameter - 1] + 7) / 8 : 0;
  }
  static_assert(words_before(sizeof...(Parameters)) * 8 <= sizeof Launch::arguments,
                "a kernel's parameters may take 4096 bytes in all");

  template <class T, int word> static T argument(const Launch& launch) {
    alignas(T) char bytes[sizeof(T)];
    __builtin_memcpy(bytes, launch.arguments + word, sizeof(T));
    return *(T*)bytes;
  }

  template <class Body> static void with_arguments(const Launch& launch, Body body) {
    gridDim = {launch.grid[0], launch.grid[1], launch.grid[2]};
    blockDim = {launch.block[0], launch.block[1], launch.block[2]};
    [&]<int... i>(Sequence<int, i...>) {
      body(argument<Parameters, words_before(i)>(launch)...);
    }(__make_integer_seq<Sequence, int, sizeof...(Parameters)>());
  }

  static void run_blocks(const Launch& launch, Count first, Count end) {
    const unsigned columns = launch.grid[0], rows = launch.grid[1];
    uint3 block = {unsigned(first % columns), unsigned(first / columns % rows),
                   unsigned(first / columns / rows)};
    with_arguments(launch, [&](Parameters... arguments) {
      for (; first < end; first++) {
        blockIdx = block;
        const unsigned width = launch.block[0], height = launch.block[1], depth = launch.block[2];
        for (unsigned z = 0; z < depth; z++) {
          for (unsigned y = 0; y < height; y++) {
            for (unsigned x = 0; x < width; x++) {
              threadIdx = {x, y, z};
              kernel(arguments...);
            }
          }
        }
        if (++block.x < columns) continue;
        block.x = 0;
        if (++block.y == rows) block.y = 0, block.z++;
      }
    });
  }

  static void run_thread(Block* block) {
    const unsigned* thread = block->running->index;
    current = block, message = block->message, block->thread_index = &threadIdx.x;
    threadIdx = {thread[0], thread[1], thread[2]};
    blockIdx = {block->index[0], block->index[1], block->index[2]};
    with_arguments(*block->launch, kernel);
    block->running->state = DONE;
    switch_context(&block->running->context, &block->scheduler);
  }
};

}  // namespace nbgpu

#pragma clang attribute pop

#define NBGPU_ENTRY(...)                                                                       \
  using nbgpu_Entry = nbgpu::Entry<&::__VA_ARGS__>;                                            \
  NBGPU_EXPORT void nbgpu_run(const nbgpu::Launch& nbgpu_launch, nbgpu::Count nbgpu_first,     \
                              nbgpu::Count nbgpu_end, char* nbgpu_message) {                   \
    nbgpu::message = nbgpu_message;                                                            \
    nbgpu_Entry::run_blocks(nbgpu_launch, nbgpu_first, nbgpu_end);                             \
  }                                                                                            \
  NBGPU_EXPORT NBGPU_THREAD_ABI void nbgpu_start(nbgpu::Block* nbgpu_block) {                  \
    nbgpu_Entry::run_thread(nbgpu_block);                                                      \
  }
