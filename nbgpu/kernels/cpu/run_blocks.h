// Runs a kernel for each thread of a range of blocks, one thread after another.
// A kernel with barriers is a coroutine: each thread runs to its next barrier and is parked there.
namespace nbgpu {

static thread_local void* parked;  // the frame of the thread that has just met a barrier
static thread_local char *frames, *next_frame;

struct Continue {
  bool await_ready() noexcept { return true; }
  template <class Handle> void await_suspend(Handle) noexcept {}
  void await_resume() noexcept {}
};

struct Barrier : Continue {
  bool await_ready() noexcept { return false; }
  template <class Handle> void await_suspend(Handle handle) noexcept { parked = handle.frame; }
};

struct Thread {
  void get_return_object() {}
  Continue initial_suspend() { return {}; }
  Continue final_suspend() noexcept { return {}; }
  void return_void() {}
  void unhandled_exception() {}

  // A block's frames lie in one allocation, which the next block uses again.
  static void* operator new(size_t size) {
    const size_t line = 64, spacing = (size + line - 1) / line * line;
    if (!frames) {
      frames = (char*)__builtin_malloc(spacing * blockDim.x * blockDim.y * blockDim.z + line);
    }
    if (!next_frame) next_frame = __builtin_align_up(frames, line);
    return (next_frame += spacing) - spacing;
  }
  static void operator delete(void*) {}
};

template <class Step> __forceinline__ void for_each_thread(const unsigned (&size)[3], Step step) {
  const unsigned width = size[0], height = size[1], depth = size[2];
  for (unsigned z = 0; z < depth; z++) {
    for (unsigned y = 0; y < height; y++) {
      for (unsigned x = 0; x < width; x++) {
        threadIdx = NBGPU_REVERSE ? uint3{width - 1 - x, height - 1 - y, depth - 1 - z}
                                  : uint3{x, y, z};
        step();
      }
    }
  }
}

template <class Call> __forceinline__ void run_block(const Launch& launch, Call call) {
  if (!NBGPU_BARRIERS) return for_each_thread(launch.block, call);
  void *threads[1024], **thread = threads;
  bool any_parked = false;
  auto advance = [&](auto step) {
    parked = nullptr;
    step();
    any_parked |= (*thread++ = parked) != nullptr;
  };
  next_frame = nullptr;
  for_each_thread(launch.block, [&] { advance(call); });
  while (any_parked) {
    any_parked = false, thread = threads;
    for_each_thread(launch.block, [&] {
      advance([&] { if (*thread) __builtin_coro_resume(*thread); });
    });
  }
}

template <class T> T argument(const Launch& launch, int index) {
  static_assert(sizeof(T) <= sizeof launch.arguments[0], "a parameter is a pointer or a number");
  return *(const T*)&launch.arguments[index];
}

template <class T, T... values> struct Sequence {};

template <auto kernel, class... Parameters, int... index>
__forceinline__ void run_blocks(const Launch& launch, Count first, Count end,
                                void (*)(Parameters...), Sequence<int, index...>) {
  const unsigned width = launch.grid[0], height = launch.grid[1];
  uint3 block = {unsigned(first % width), unsigned(first / width % height),
                 unsigned(first / width / height)};
  frames = nullptr;
  gridDim = {width, height, launch.grid[2]};
  blockDim = {launch.block[0], launch.block[1], launch.block[2]};
  [&](Parameters... arguments) {
    for (; first < end; first++) {
      blockIdx = block;
      run_block(launch, [=] { kernel(arguments...); });
      if (++block.x < width) continue;
      block.x = 0;
      if (++block.y == height) block.y = 0, block.z++;
    }
  }(argument<Parameters>(launch, index)...);
  __builtin_free(frames);
}

template <class... Parameters> auto indices(void (*)(Parameters...)) {
  return __make_integer_seq<Sequence, int, sizeof...(Parameters)>();
}

}  // namespace nbgpu

// What clang looks for in <coroutine>.
namespace std {
template <class...> struct coroutine_traits { using promise_type = nbgpu::Thread; };
// Only a kernel may be one: a barrier in a lambda would park the lambda and not its caller.
template <class Result, class Lambda, class... Parameters>
struct coroutine_traits<Result, Lambda&, Parameters...> {};
template <class = void> struct coroutine_handle {
  void* frame;
  static coroutine_handle from_address(void* frame) noexcept { return {frame}; }
};
}  // namespace std

#define NBGPU_ENTRY(...)                                                                           \
  NBGPU_EXPORT void nbgpu_run(const nbgpu::Launch& launch, nbgpu::Count first, nbgpu::Count end) { \
    constexpr auto kernel = &::__VA_ARGS__;                                                        \
    nbgpu::run_blocks<kernel>(launch, first, end, kernel, nbgpu::indices(kernel));                 \
  }
