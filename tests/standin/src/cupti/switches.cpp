// What CUPTI's client has switched on, and its external correlation ids.
#include <atomic>
#include <vector>

#include "common.h"

enum Choice : char { AS_ITS_KIND, ON, OFF };

static std::atomic<bool> kinds[CUPTI_ACTIVITY_KIND_COUNT];
static std::atomic<Choice> runtime_calls[CUPTI_RUNTIME_TRACE_CBID_SIZE];
static std::atomic<Choice> driver_calls[CUPTI_DRIVER_TRACE_CBID_SIZE];
static thread_local std::vector<uint64_t> external[CUPTI_EXTERNAL_CORRELATION_KIND_SIZE];

bool is_enabled(CUpti_ActivityKind kind, CUpti_CallbackId id) {
  Choice choice = AS_ITS_KIND;
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) choice = runtime_calls[id];
  if (kind == CUPTI_ACTIVITY_KIND_DRIVER) choice = driver_calls[id];
  return choice == AS_ITS_KIND ? kinds[kind].load() : choice == ON;
}

bool external_id(CUpti_ExternalCorrelationKind kind, uint64_t& id) {
  return !external[kind].empty() && (id = external[kind].back(), true);
}

static CUptiResult set_kind(CUpti_ActivityKind kind, bool on) {
  if (kind >= CUPTI_ACTIVITY_KIND_COUNT) return CUPTI_ERROR_INVALID_KIND;
  kinds[kind] = on;
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) for (auto& each : runtime_calls) each = AS_ITS_KIND;
  if (kind == CUPTI_ACTIVITY_KIND_DRIVER) for (auto& each : driver_calls) each = AS_ITS_KIND;
  return CUPTI_SUCCESS;
}

template <size_t size>
static CUptiResult set_call(std::atomic<Choice> (&calls)[size], CUpti_CallbackId id, bool on) {
  if (id >= size) return CUPTI_ERROR_INVALID_PARAMETER;
  calls[id] = on ? ON : OFF;
  return CUPTI_SUCCESS;
}

extern "C" {

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return set_kind(kind, true); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return set_kind(kind, false); }
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) { return set_call(runtime_calls, id, on); }
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) { return set_call(driver_calls, id, on); }

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  external[kind].push_back(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t* id) {
  if (external[kind].empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  if (id) *id = external[kind].back();
  external[kind].pop_back();
  return CUPTI_SUCCESS;
}

// These are accepted and change nothing. No callback is ever made.
CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* out, CUpti_CallbackFunc, void*) {
  *out = CUpti_SubscriberHandle(kinds);
  return CUPTI_SUCCESS;
}
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) { return CUPTI_SUCCESS; }
CUptiResult cuptiEnableCallback(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain, CUpti_CallbackId) { return CUPTI_SUCCESS; }
CUptiResult cuptiEnableDomain(uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute, size_t*, void*) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityEnableCudaEventDeviceTimestamps(uint8_t) { return CUPTI_SUCCESS; }
CUptiResult cuptiFinalize() { return CUPTI_SUCCESS; }

}  // extern "C"
