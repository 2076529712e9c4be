// Runs a block whose threads wait for each other. Each thread runs on a stack of its own until
// it waits, and goes on when the others have arrived. Threads that have ended are not awaited.
namespace nbgpu {

inline int lowest(unsigned lanes) { return __builtin_ctz(lanes); }

// Observer derives from this class, and may hide the functions whose names start with `on_`.
template <class Observer> struct Scheduler : Block {
  Thread threads[MAX_THREADS];
  int size;
  char* stacks;

  bool on_resume(Thread&) { return true; }  // false ends the thread
  void on_meeting(Thread* warp, int lanes, unsigned group) {}
  void on_leaving_warp(Thread* warp, int lanes) {}
  void on_barrier() {}

  void run_block(Count number) {
    const unsigned *grid = launch->grid, *shape = launch->block;
    index[0] = number % grid[0], index[1] = number / grid[0] % grid[1];
    index[2] = number / grid[0] / grid[1];
    unsigned unused[3];
    thread_index = unused, size = 0;
    for (unsigned z = 0; z < shape[2]; z++) {
      for (unsigned y = 0; y < shape[1]; y++) {
        for (unsigned x = 0; x < shape[0]; x++, size++) {
          threads[size] = {{top_of_stack(size), nullptr, (void*)launch->start}, {x, y, z}, READY};
        }
      }
    }
    do {
      for (int start = 0; start < size; start += WARP) {
        run_warp(threads + start, size - start < WARP ? size - start : WARP);
      }
    } while (release_block());
  }

 private:
  Observer& observer() { return *static_cast<Observer*>(this); }

  char* top_of_stack(int thread) {
#ifdef __x86_64__
    return stacks + (thread + 1) * STACK - 8;  // as after a call
#else
    return stacks + (thread + 1) * STACK;
#endif
  }

  void run_warp(Thread* warp, int lanes) {
    bool any_in_warp_function;
    do {
      any_in_warp_function = false;
      for (int i = 0; i < lanes; i++) {
        Thread& thread = warp[i];
        if (thread.state == READY && !observer().on_resume(thread)) thread.state = DONE;
        if (thread.state == READY) {
          running = &thread;
          __builtin_memcpy(thread_index, thread.index, sizeof thread.index);
          switch_context(&scheduler, &thread.context);
        }
        any_in_warp_function |= thread.state > AT_BARRIER;
      }
    } while (any_in_warp_function && release_lanes(warp, lanes));
    observer().on_leaving_warp(warp, lanes);
  }

  // Lets one group of lanes through its warp function. Returns false if none can go yet.
  bool release_lanes(Thread* warp, int lanes) {
    unsigned live = 0, waiting = 0, paused = 0;
    for (int lane = 0; lane < lanes; lane++) {
      live |= (warp[lane].state != DONE) << lane;
      waiting |= (warp[lane].state > AT_BARRIER) << lane;
      paused |= warp[lane].state == PAUSED;
    }
    unsigned active = 0, stuck = 0;
    for (unsigned group; waiting; waiting &= ~group) {
      const Thread& one = warp[lowest(waiting)];
      group = 0;
      for (int lane = 0; lane < lanes; lane++) {
        group |= (warp[lane].state == one.state && warp[lane].mask == one.mask) << lane;
      }
      if (one.state == AT_ACTIVEMASK) {
        // Its `mask` is a line number. The earliest goes first, to catch up with the others.
        if (!active || one.mask < warp[lowest(active)].mask) active = group;
      } else if (!(one.mask & live & ~group)) {
        return release(warp, lanes, group);
      } else if (!stuck) {
        stuck = group;  // a GPU could hang here. The checker reports it
      }
    }
    return !paused && release(warp, lanes, active ? active : stuck);
  }

  bool release(Thread* warp, int lanes, unsigned group) {
    observer().on_meeting(warp, lanes, group);
    for (int lane = 0; lane < WARP; lane++) {
      const bool came = group >> lane & 1;
      values[lane] = came ? warp[lane].value : 0;
      if (came) warp[lane].state = READY, warp[lane].mask = group;
    }
    return true;
  }

  // Wakes the paused threads, or else those at the barrier. Returns false if all have ended.
  bool release_block() {
    int paused = 0, arrived = 0, ayes = 0;
    for (int i = 0; i < size; i++) {
      paused += threads[i].state == PAUSED;
      if (threads[i].state == AT_BARRIER) arrived++, ayes += threads[i].value;
    }
    if (arrived && !paused) observer().on_barrier(), votes = ayes;
    for (int i = 0; i < size; i++) {
      if (threads[i].state == (paused ? PAUSED : AT_BARRIER)) threads[i].state = READY;
    }
    return paused || arrived;
  }
};

}  // namespace nbgpu
