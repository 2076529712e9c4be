// Streams, as timelines against the monotonic clock.
#include <map>

#include "common.h"

static auto& streams = *new std::set<CUstream>;

CUresult resolve(CUstream& stream) {
  static thread_local std::map<CUcontext, CUstream_st> per_thread;
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    REQUIRE(streams.count(stream), INVALID_HANDLE);
    return check_context(stream->context);
  }
  CUcontext context = current_context();
  TRY(check_context(context));
  if (stream != CU_STREAM_PER_THREAD) return give(&stream, &context->legacy);
  return give(&stream, &per_thread.emplace(context, CUstream_st{context}).first->second);
}

// The legacy stream waits for every blocking stream, and they wait for it.
int64_t ready_time(CUstream stream) {
  CUcontext context = stream->context;
  if (stream == &context->legacy) return context->blocking_tail;
  return stream->tail;
}

int64_t enqueue(CUstream stream, int64_t duration) {
  if (stream->capture) return now();  // the work goes into the graph
  CUcontext context = stream->context;
  bool blocking = !(stream->flags & CU_STREAM_NON_BLOCKING);
  int64_t after_legacy = blocking ? context->legacy.tail : 0;
  stream->tail = std::max({now(), ready_time(stream), after_legacy, context->barrier}) + duration;
  record_work(context->device, std::max(context->tail, stream->tail - duration), stream->tail);
  context->tail = std::max(context->tail, stream->tail);
  if (blocking) context->blocking_tail = std::max(context->blocking_tail, stream->tail);
  self().usage[context->device].busy_until = context->tail;
  return stream->tail;
}

int64_t submit(CUstream stream, int64_t duration, Work work) {
  CUcontext context = stream->context;
  int64_t covered = context->tail;  // by other streams
  work.end = enqueue(stream, duration);
  if (stream->capture) return work.end;
  work.start = work.end - duration;
  work.ordinal = context->ordinal;
  work.stream = stream == &context->legacy ? nullptr : stream;
  Usage& usage = self().usage[context->device];
  ++(work.kind == work.KERNEL ? usage.kernels : work.kind == work.COPY ? usage.copies : usage.fills);
  usage.busy_ns += std::max<int64_t>(0, work.end - std::max(covered, work.start));
  if (standinWorkQueued) standinWorkQueued(work);
  return work.end;
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* out, unsigned flags, int priority) {
  ENTER_CONTEXT(out && flags <= CU_STREAM_NON_BLOCKING);
  streams.insert(*out = new CUstream_st{context, flags, std::clamp(priority, -5, 0)});
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  return cuStreamCreateWithPriority(out, flags, 0);
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER(true);
  REQUIRE(streams.erase(stream), INVALID_HANDLE);
  forget_capture(stream);
  delete stream;
  return CUDA_SUCCESS;
}
ALSO_EXPORT(cuStreamDestroy, cuStreamDestroy_v2);

CUresult cuStreamQuery(CUstream stream) {
  ENTER_STREAM(stream, true);
  return ready_time(stream) <= now() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_STREAM(stream, true);
  return synchronize(guard, stream->context, ready_time(stream));
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  ENTER_STREAM(stream, flags);
  return give(flags, stream->flags);
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  ENTER_STREAM(stream, priority);
  return give(priority, stream->priority);
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  ENTER_STREAM(stream, device);
  return give(device, stream->context->ordinal);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER_STREAM(stream, context);
  return give(context, stream->context);
}

// Not NVIDIA's; see work.py.
CUresult standinEnqueueWork(CUstream, double, int);
CUresult standinEnqueueWork(CUstream stream, double ms, int error) {
  Traced as_launch(DRIVER_API, "cuLaunchKernel");
  bool fresh = stream == CUstream(-1);
  if (fresh) stream = nullptr;
  ENTER_STREAM(stream, ms >= 0);
  CUstream_st unnamed{stream->context, CU_STREAM_NON_BLOCKING};
  int64_t end = submit(fresh ? &unnamed : stream, ms * 1e6, {Work::KERNEL, "standin_work"});
  if (error && !self().sticky_error) self().sticky_at = end, self().sticky_error = error;
  return CUDA_SUCCESS;
}

}  // extern "C"
