// Runs a launch one thread at a time, and judges each event that instrument.py makes it report.
//
// The kernel's pointers are not real. Their top bits number the array that they came from, so no
// index, however wrong, can stray into another. `watch` returns the real address to use.
#include "../cpu/runtime/launch.h"
#include "../cpu/runtime/scheduler.h"
#include "ordering.h"
#include "transactions.h"

namespace nbgpu {

// protocol.py has the same enumerations and structures, with their descriptions.
enum Space { GLOBAL, SHARED, UNWATCHED };
enum Problem { OUTSIDE, MISALIGNED, STRAY, UNINITIALIZED, UNDEFINED_LANE, ENDLESS, STACK_OVERFLOW,
               RACE_IN_WARP, RACE_IN_BLOCK, RACE_IN_GRID, BARRIER_SKIPPED, BARRIERS_DIFFER,
               LANE_MISSING, NOT_IN_MASK };

struct Cell { Stamp write, reads[2], atomics[2]; };
struct Site { Count event, alignment, is_copy, in_block; };
struct Region { Count space, origin, start, end; char* data; Cell* cells; Count cell_size; };
struct Finding {
  Count problem, site, other_site, region, offset, size, block, rank, other_block, other_rank;
  Count subscript, threads;
};
struct Job {
  const Launch* launch;
  Region* regions;
  Count region_count;
  const Site* sites;
  Counts (*counts)[2];
  Finding* findings;
  Count max_findings, max_steps, max_loop_steps, undefined;
  char* stacks;
  struct Checker* checker;
  volatile Count stop;
  Count blocks, found, site, region, cell_size;
};

constexpr int REGION_SHIFT = 48;
constexpr Count MIDDLE = 1ull << (REGION_SHIFT - 1);  // where a region's offset is 0
constexpr Count TURN = 1 << 11;  // accesses, after which a thread that polls lets others run
constexpr Count THREAD_STEPS = 8, NEW_CELL_STEPS = 32;  // the latter bounds the memory used
constexpr Count SPARE_STACK = 16 << 10;  // bytes, as the checker runs on the thread's stack too
constexpr Count LAST_BLOCKS = 2;  // that a sample includes, as an overrun shows at the end

struct Checker : Scheduler<Checker> {
  struct Progress { Count accesses, path, counted; int site; bool returned; };

  Job* job;
  Count steps, step_limit, block_number, heap_used, undefined;
  bool halted, skipped, out_of_step;
  Progress progress[MAX_THREADS];
  Finding* latest[1 << 12];  // by a hash of the site and the problem
  Ordering order;
  Transactions transactions;
  alignas(64) char zeros[4096], sink[4096], heap[64 << 20];

  void run() {
    const Count total = (Count)launch->grid[0] * launch->grid[1] * launch->grid[2];
    order.block_size = launch->block[0] * launch->block[1] * launch->block[2];
    for (Count number = 0; number < total && !halted && !job->stop; number++) {
      const bool spent = steps > job->max_steps || !order.has_room(LAST_BLOCKS + 1);
      if (spent && total - number > LAST_BLOCKS) number = total - LAST_BLOCKS, skipped = true;
      check_block(number);
    }
  }

  void check_block(Count number) {
    block_number = number, out_of_step = false;
    step_limit = steps + 4 * job->max_loop_steps;  // for work that is in no one loop
    order.start_block(number);
    steps += THREAD_STEPS * order.block_size;
    __builtin_memset(progress, 0, order.block_size * sizeof(Progress));
    for (Region* region = job->regions; region < job->regions + job->region_count; region++) {
      if (region->space != SHARED) continue;
      const Count cells = (region->end + region->cell_size - 1) / region->cell_size;
      __builtin_memset(region->cells, 0, cells * sizeof(Cell));
      steps += cells / 8;
    }
    run_block(number);
    job->blocks += !halted;
  }

  void halt() { halted = true, leave(DONE); }

  void leave(State state) {
    running->state = state;
    switch_context(&running->context, &scheduler);
  }

  void report(Finding fresh) {
    Finding*& recent = latest[(fresh.site * 64 + fresh.other_site * 7 + fresh.problem) % (1 << 12)];
    auto is_same = [&](const Finding* known) {
      return known->problem == fresh.problem && known->site == fresh.site &&
             known->other_site == fresh.other_site && known->region == fresh.region;
    };
    if (!recent || !is_same(recent)) {
      Finding *known = job->findings, *end = known + job->found;
      while (known < end && !is_same(known)) known++;
      if (known == job->findings + job->max_findings) return;
      if (known == end) fresh.block = block_number, job->findings[job->found++] = fresh;
      recent = known;
    }
    // Findings share a bit beyond the first 64, so the count of threads is a lower bound.
    const Count bit = 1ull << (recent - job->findings) % 64;
    recent->threads += !(progress[fresh.rank].counted & bit);
    progress[fresh.rank].counted |= bit;
  }

  // Events in the running thread

  void* on_event(Count address, Count size, int site, Count path, Count subscript) {
    const int rank = running - threads;
    const Count event = job->sites[site].event;
    Progress& mine = progress[rank];
    job->site = site;
    if (job->stop) halt();
    if (++steps > step_limit || (event == LOOP && is_endless(*(Count*)address))) {
      // After a gap, a block may wait in vain for one that was left out.
      if (!skipped) report({ENDLESS, (Count)site, 0, 0, 0, 0, 0, (Count)rank});
      halt();
    }
    if (event <= REPLACE) return access(address, size, site, path, subscript, rank);
    if (event == CALL && address < (Count)stacks + rank * STACK + SPARE_STACK) {
      report({STACK_OVERFLOW, (Count)site, 0, 0, 0, 0, 0, (Count)rank}), halt();
    }
    if (event == WAIT) mine.site = site, mine.path = path, mine.returned = false;
    if (event == FENCE) order.fence(rank);
    if (event == RETURN) mine.returned = true;
    if (event != NO_LANE) return nullptr;
    report({UNDEFINED_LANE, (Count)site, 0, 0, address, 0, 0, (Count)rank});
    return &(undefined = job->undefined);
  }

  // Each entry into a loop has its own count, which spares the loops within an endless one.
  bool is_endless(Count& first_turn) {
    if (!first_turn) first_turn = steps;
    return steps - first_turn > job->max_loop_steps;
  }

  void* access(Count address, Count size, int site, Count path, Count subscript, int rank) {
    Count number = (address >> REGION_SHIFT) - 1, offset = address % (2 * MIDDLE) - MIDDLE;
    const Site& where = job->sites[site];
    if (!size) return sink;
    if (number >= job->region_count) {
      if (address - (Count)(stacks + rank * STACK) < STACK) return (void*)address;
      if (address - (Count)this < sizeof *this) return (void*)address;
      for (number = 0; number < job->region_count; number++) {
        const Region& region = job->regions[number];
        offset = address - region.origin;
        if (region.origin && offset >= region.start && offset < region.end) break;
      }
      if (number == job->region_count) return refuse(STRAY, site, 0, address, size, rank);
    }
    const Region& region = job->regions[number];
    if (subscript || offset < region.start || offset >= region.end || size > region.end - offset) {
      return refuse(OUTSIDE, site, number, offset, size, rank, subscript);
    }
    if (region.space == UNWATCHED) return region.data + offset;
    const Count fit = where.alignment | size | 16, width = fit & -fit;  // of one instruction
    if (offset & (width - 1)) return refuse(MISALIGNED, site, number, offset, width, rank);

    if (++progress[rank].accesses > TURN) leave(PAUSED);
    progress[rank].returned = false;
    const Count key = (path + site) * 0xd1342543de82ef95 + region.space;
    for (Count done = 0; done < size; done += width, steps += done < size) {
      transactions.add(key + 2 * done, (number << REGION_SHIFT) + offset + done, width,
                       region.space == SHARED, &job->counts[site][region.space]);
    }
    track(number, offset, size, site, rank);
    return region.data + offset;
  }

  // The access does not happen: a read gives zeros.
  void* refuse(Problem problem, Count site, Count region, Count offset, Count size, Count rank,
               Count subscript = 0) {
    report({problem, site, 0, region, offset, size, 0, rank, 0, 0, subscript});
    progress[rank].returned = size > sizeof sink;
    if (size > sizeof sink) leave(DONE);
    const Count event = job->sites[site].event;
    return event == READ || event == VOLATILE_READ ? zeros : sink;
  }

  // Compares an access with the earlier ones to the same bytes, and records it.
  void track(Count number, Count offset, Count size, Count site, Count rank) {
    const Region& region = job->regions[number];
    Count event = job->sites[site].event;
    const bool reads = event == READ || event == VOLATILE_READ;
    if (event == VOLATILE_WRITE && region.space == GLOBAL && order.threads[rank].fenced) {
      event = REPLACE;  // a flag
    }
    const bool atomic = event >= UPDATE;
    if (atomic) order.release(rank);
    if (atomic || event == VOLATILE_READ) order.acquire(rank);
    if (!region.cells && reads) return;
    if (!region.cells || (offset | size) & (region.cell_size - 1)) {
      job->region = number, job->cell_size = (offset | size) & -(offset | size);
      halt();
    }

    const Stamp mine = {order.now, (unsigned)rank, (unsigned)site};
    const int shift = __builtin_ctz(region.cell_size);
    Count unwritten = 0;
    bool raced = false;
    for (Count place = offset; place < offset + size; place += region.cell_size) {
      Cell& cell = region.cells[place >> shift];
      auto compare = [&](Stamp other, bool is_read) {
        if (order.is_before(other, rank, is_read) || raced) return;
        const Problem scope = other.time < order.block_start     ? RACE_IN_GRID
                              : other.rank / WARP != rank / WARP ? RACE_IN_BLOCK
                                                                 : RACE_IN_WARP;
        raced = true;
        report({scope, site, other.site, number, place, size, 0, rank,
                order.block_of(other)->number, other.rank});
      };
      if (!cell.write.time && !cell.atomics[0].time) {
        unwritten += region.cell_size;
        if (region.space == GLOBAL && !cell.reads[0].time) steps += NEW_CELL_STEPS;
      }
      compare(cell.write, false);
      const bool resets_counter = !reads && !atomic && order.took_last_ticket(cell.atomics, rank);
      // A plain read may feed atomicCAS, and a volatile one may poll what atomics change.
      for (Stamp other : cell.atomics) {
        if (!other.time || event == VOLATILE_READ || resets_counter) break;
        const Site &one = job->sites[site], &two = job->sites[other.site];
        const bool out_of_scope = (one.in_block || two.in_block) && other.time < order.block_start;
        if (atomic ? out_of_scope : !(reads && two.event == COMPARE)) compare(other, false);
      }
      if (!reads && event != COMPARE) {
        for (Stamp other : cell.reads) {
          if (!(atomic && job->sites[other.site].event == VOLATILE_READ)) compare(other, true);
        }
      }
      if (reads || atomic) order.keep(reads ? cell.reads : cell.atomics, mine, reads);
      else cell = {mine};
    }
    // A copied struct may have padding that nothing wrote.
    const bool is_unwritten = job->sites[site].is_copy ? unwritten == size : unwritten;
    if (region.space == SHARED && is_unwritten && (reads || event == UPDATE || event == COMPARE)) {
      report({UNINITIALIZED, site, 0, number, offset, size, 0, rank});
    }
  }

  // Events in the scheduler

  bool on_resume(Thread&) { return !halted; }

  void on_leaving_warp(Thread* warp, int lanes) {
    transactions.close();
    for (int lane = 0; lane < lanes; lane++) progress[warp - threads + lane].accesses = 0;
  }

  bool has_returned(int rank) { return threads[rank].state == DONE && progress[rank].returned; }

  // Once threads are out of step, later mismatches in their block follow from the first.
  void report_absence(Problem problem, Count rank, Count absent, Count mask = 0) {
    if (halted || out_of_step) return;
    out_of_step = true;
    const Count site = progress[rank].site;
    const Count other_site = problem == BARRIERS_DIFFER ? progress[absent].site : site;
    report({problem, site, other_site, 0, mask, 0, 0, rank, block_number, absent});
  }

  void on_meeting(Thread* warp, int lanes, unsigned group) {
    const Thread& one = warp[lowest(group)];
    const int first = warp - threads;
    if (one.state == AT_ACTIVEMASK) return;
    if (const unsigned unnamed = group & ~one.mask) {
      report_absence(NOT_IN_MASK, first + lowest(unnamed), 0, one.mask);
    }
    for (int lane = 0; lane < lanes; lane++) {
      if ((one.mask & ~group) >> lane & 1 && !has_returned(first + lane)) {
        report_absence(LANE_MISSING, first + lowest(group), first + lane, one.mask);
      }
    }
    order.meet(first, group, one.state == AT_SYNCWARP);
  }

  void on_barrier() {
    int first = 0;
    while (threads[first].state != AT_BARRIER) first++;
    for (int rank = 0; rank < size; rank++) {
      if (threads[rank].state != AT_BARRIER) {
        if (!has_returned(rank)) report_absence(BARRIER_SKIPPED, first, rank);
      } else if (progress[rank].site != progress[first].site ||
                 progress[rank].path != progress[first].path) {
        report_absence(BARRIERS_DIFFER, first, rank);
      }
    }
    order.pass_barrier();
  }
};

}  // namespace nbgpu

using nbgpu::Block, nbgpu::Checker, nbgpu::Count;

NBGPU_EXPORT Count checker_size() { return sizeof(Checker); }

// The stream runs this as a kernel of one block, whose argument is the job.
NBGPU_EXPORT void checker_run(const nbgpu::Launch& launch, Count, Count, char* message) {
  nbgpu::Job* job = (nbgpu::Job*)launch.arguments[0];
  Checker& checker = *job->checker;
  checker.job = job, checker.launch = job->launch, checker.stacks = job->stacks;
  checker.message = message;
  checker.watch = [](Block* block, void* address, Count size, int site, Count path, Count index) {
    return static_cast<Checker*>(block)->on_event((Count)address, size, site, path, index);
  };
  checker.allocate = [](Block* block, Count size) -> void* {
    Checker& self = *static_cast<Checker*>(block);
    if (size > sizeof self.heap - self.heap_used) return nullptr;
    self.heap_used += size = __builtin_align_up(size, 16);
    return self.heap + self.heap_used - size;
  };
  checker.run();
}
