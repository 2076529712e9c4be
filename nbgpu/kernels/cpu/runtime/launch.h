// What the stream shares with each kernel's library: a launch, and the threads of a block.
namespace nbgpu {

using Count = unsigned long long;

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_MESSAGE = 512;

// Bytes for a thread. The odd part keeps the stacks' tops from competing for a place in the cache.
constexpr Count STACK = (128 << 10) + 320;

// A paused thread. All its other registers are saved by the compiler, on its own stack.
struct Context { void *stack, *frame, *next_instruction; };

enum State { READY, PAUSED, DONE, AT_BARRIER, AT_SYNCWARP, AT_EXCHANGE, AT_ACTIVEMASK };

// What a checked kernel reports. checker/protocol.py describes them.
enum Event { READ, WRITE, VOLATILE_READ, VOLATILE_WRITE, UPDATE, COMPARE, REPLACE, WAIT, FENCE,
             RETURN, LOOP, CALL, NO_LANE };

struct Thread {
  Context context;
  unsigned index[3];
  State state;
  unsigned mask;  // the lanes that it waits for, and afterwards those that came
  Count value;    // what it brings to them
};

struct Launch;

// A block whose threads wait for each other, so that each needs a stack.
struct Block {
  Context scheduler;  // first, so that a thread that starts gets the block as its argument
  const Launch* launch;
  unsigned index[3];
  Thread* running;
  unsigned* thread_index;  // the kernel's threadIdx
  Count values[WARP];      // of the lanes that have just met
  int votes;               // at the last barrier
  char* message;           // where a failed assertion describes itself
  // The checker's.
  void* (*watch)(Block*, void* address, Count size, int site, Count path, Count subscript);
  void* (*allocate)(Block*, Count size);
};

#ifdef __x86_64__
#define NBGPU_THREAD_ABI __attribute__((sysv_abi))  // on Windows too
#else
#define NBGPU_THREAD_ABI
#endif

// stream.py packs it. It has either `run`, or `start` if the kernel's threads ever wait.
struct Launch {
  void (*run)(const Launch&, Count first_block, Count end_block, char* message);
  void(NBGPU_THREAD_ABI* start)(Block*);
  double* times;  // where to note the start and the end, or null
  unsigned grid[3], block[3];
  Count arguments[512];  // each takes whole words. CUDA allows 4 KiB too
};

// Pauses this thread in `from`, and continues the one in `to`.
inline __attribute__((always_inline)) void switch_context(Context* from, Context* to) {
#define NBGPU_TEN(name) name "0", name "1", name "2", name "3", name "4", name "5", name "6", \
                        name "7", name "8", name "9"
#if defined(__x86_64__)
  asm volatile(
      "leaq 1f(%%rip), %%rax\n movq %%rsp, (%0)\n movq %%rbp, 8(%0)\n movq %%rax, 16(%0)\n"
      "movq (%1), %%rsp\n movq 8(%1), %%rbp\n jmpq *16(%1)\n 1:"
      : "+D"(from), "+S"(to)
      :
      : "memory", "cc", "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
        "r15", NBGPU_TEN("xmm"), NBGPU_TEN("xmm1"), NBGPU_TEN("xmm2"), "xmm30", "xmm31", "k0",
        "k1", "k2", "k3", "k4", "k5", "k6", "k7");
#elif defined(__aarch64__)
  register Context *x0 asm("x0") = from, *x1 asm("x1") = to;
  asm volatile(
      "adr x2, 1f\n mov x3, sp\n stp x3, x29, [x0]\n str x2, [x0, 16]\n"
      "ldp x3, x29, [x1]\n ldr x2, [x1, 16]\n mov sp, x3\n br x2\n 1:"
      : "+r"(x0), "+r"(x1)
      :
      : "memory", "cc", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
        "x14", "x15", "x16", "x17", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27",
        "x28", "lr",
#ifdef __linux__  // other systems reserve it
        "x18",
#endif
#ifdef __ARM_FEATURE_SVE
        NBGPU_TEN("p"), "p10", "p11", "p12", "p13", "p14", "p15",
#endif
        NBGPU_TEN("v"), NBGPU_TEN("v1"), NBGPU_TEN("v2"), "v30", "v31");
#else
  __builtin_trap();
#endif
}

}  // namespace nbgpu

#define NBGPU_EXPORT extern "C" __attribute__((visibility("default")))
