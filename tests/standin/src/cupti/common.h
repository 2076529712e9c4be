// CUPTI's activity records. This library is preloaded in front of NVIDIA's, which still answers
// what needs no device (versions, names).
#pragma once
#include <cupti.h>

#include <cstdint>

// buffers.cpp
int64_t now();  // nanoseconds on the monotonic clock
void append(const void* record);
// switches.cpp
bool is_enabled(CUpti_ActivityKind kind, CUpti_CallbackId id = 0);
bool external_id(CUpti_ExternalCorrelationKind kind, uint64_t& id);
