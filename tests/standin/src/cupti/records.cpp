// Turns a call, and the work that it queued, into activity records.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "common.h"
#include "state/tracing.h"

static thread_local struct {
  int depth;
  Api api;
  const char* function;
  int64_t start;
  std::optional<Work> work;
} call;
static std::mutex mutex;

static CUpti_CallbackId id_of(const char* function) {
  static constexpr std::pair<std::string_view, CUpti_CallbackId> all[] = {
#include "callback_ids.inc"
  };
  static auto& ids = *new std::unordered_map(std::begin(all), std::end(all));
  auto found = ids.find(function);
  return found == ids.end() ? 0 : found->second;
}

static uint32_t stream_id(const void* stream) {
  static constexpr uint32_t LEGACY = 7;  // as in traces from real GPUs
  static auto& ids = *new std::map<const void*, uint32_t>{{nullptr, LEGACY}};
  std::lock_guard lock(mutex);
  return ids.emplace(stream, LEGACY + ids.size()).first->second;
}

// A record outlives the module that its kernel came from.
static const char* lasting(const char* name) {
  static auto& names = *new std::set<std::string>;
  std::lock_guard lock(mutex);
  return names.emplace(name).first->c_str();
}

template <class Record>
static Record record_of(CUpti_ActivityKind kind, const Work& work, uint32_t correlation) {
  Record r{};
  r.kind = kind, r.start = work.start, r.end = work.end, r.correlationId = correlation;
  r.deviceId = work.ordinal, r.contextId = work.ordinal + 1, r.streamId = stream_id(work.stream);
  return r;
}

static void report_work(const Work& w, uint32_t correlation) {
  static constexpr CUpti_ActivityKind KINDS[] = {
      CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET};
  static constexpr CUpti_ActivityMemoryKind MEMORIES[] = {CUPTI_ACTIVITY_MEMORY_KIND_DEVICE,
      CUPTI_ACTIVITY_MEMORY_KIND_PINNED, CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE};
  CUpti_ActivityKind kind = KINDS[w.kind];
  if (!is_enabled(kind)) return;
  if (w.kind == w.KERNEL) {
    auto r = record_of<CUpti_ActivityKernel10>(kind, w, correlation);
    r.name = lasting(w.name), r.registersPerThread = 32, r.dynamicSharedMemory = w.bytes;
    r.gridX = w.grid[0], r.gridY = w.grid[1], r.gridZ = w.grid[2];
    r.blockX = w.block[0], r.blockY = w.block[1], r.blockZ = w.block[2];
    append(&r);
  } else if (w.kind == w.COPY) {
    auto r = record_of<CUpti_ActivityMemcpy6>(kind, w, correlation);
    bool from = w.from == w.DEVICE, to = w.to == w.DEVICE;
    r.copyKind = from ? (to ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : CUPTI_ACTIVITY_MEMCPY_KIND_DTOH)
                      : (to ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH);
    r.srcKind = MEMORIES[w.from], r.dstKind = MEMORIES[w.to], r.bytes = w.bytes;
    append(&r);
  } else {
    auto r = record_of<CUpti_ActivityMemset4>(kind, w, correlation);
    r.memoryKind = MEMORIES[w.to], r.bytes = w.bytes;
    append(&r);
  }
}

static void report_call(uint32_t correlation) {
  auto api = call.api == RUNTIME_API ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER;
  CUpti_CallbackId id = id_of(call.function);
  if (!id || !is_enabled(api, id)) return;
  CUpti_ActivityAPI record{api, id, uint64_t(call.start), uint64_t(now()), uint32_t(getpid()),
                           uint32_t(pthread_self()), correlation};
  for (int i = 0; i < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE; i++) {
    auto kind = CUpti_ExternalCorrelationKind(i);
    uint64_t external;
    if (!is_enabled(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION) || !external_id(kind, external)) continue;
    CUpti_ActivityExternalCorrelation link{CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind, external, correlation};
    append(&link);
  }
  append(&record);
}

void standinCallBegan(Api api, const char* function) {
  if (!call.depth++) call = {1, api, function, now()};
}

void standinWorkQueued(const Work& work) { call.work = work; }

void standinCallEnded() {
  static std::atomic<uint32_t> last_correlation;
  if (--call.depth) return;
  uint32_t correlation = ++last_correlation;
  report_call(correlation);
  if (call.work) report_work(*call.work, correlation);
}
