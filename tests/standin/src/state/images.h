// A module made from this image has kernels that take their first argument in nanoseconds.
#pragma once

constexpr char TIMED_BY_ARGUMENT[] = "standin";
