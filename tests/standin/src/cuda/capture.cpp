// Stream capture, as far as a timer can spoil it. No graph is built: captured work is dropped.
#include "common.h"

static auto& capturing = *new std::set<CUstream>;

void forget_capture(CUstream stream) { capturing.erase(stream); }

CUresult spoil_captures(CUcontext context) {
  CUresult result = CUDA_SUCCESS;
  for (CUstream stream : capturing) {
    if (stream->context != context) continue;
    stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

extern "C" {

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  ENTER_STREAM(stream, true);
  REQUIRE(stream != &stream->context->legacy, STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(capturing.insert(stream).second, ILLEGAL_STATE);
  return give(&stream->capture, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER_STREAM(stream, graph);
  REQUIRE(capturing.erase(stream), ILLEGAL_STATE);
  bool intact = stream->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
  *graph = nullptr;
  return intact ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER_STREAM(stream, status);
  if (stream == &stream->context->legacy)
    for (CUstream other : capturing)
      REQUIRE(other->context != stream->context || other->flags & CU_STREAM_NON_BLOCKING,
              STREAM_CAPTURE_IMPLICIT);
  return give(status, stream->capture);
}

}  // extern "C"
