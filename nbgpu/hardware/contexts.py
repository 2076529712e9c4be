"""Waiting for every stream of every CUDA context that exists, without making one.

This runs inside timed spans, so its calls go to the library with few layers between.
"""

from collections.abc import Callable, Iterable
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache, partial
from typing import TypeVar

from nbgpu.hardware.cuda import Driver
from nbgpu.hardware.patience import on_helper_thread, poll

T = TypeVar("T")

_NOT_READY = 600
_CAPTURE_ERRORS = (900, 901)
_CAPTURE_IMPLICIT = 906  # the legacy stream's answer while a blocking stream is captured
_EVENT_DISABLE_TIMING = 2


class CaptureOpenError(Exception):
    """A stream is being captured into a graph, which any wait would destroy."""


@cache  # the devices are fixed once CUDA has started
def _handles(driver: Driver) -> list[int]:
    return [driver.handle(ordinal) for ordinal in range(driver.device_count())]


def _active(driver: Driver) -> list[int]:
    get_state, active = driver.library.cuDevicePrimaryCtxGetState, c_int()
    flags_out, active_out = byref(c_uint()), byref(active)
    return [
        ordinal
        for ordinal, handle in enumerate(_handles(driver))
        if not get_state(handle, flags_out, active_out) and active.value
    ]


def _within(driver: Driver, context: c_void_p, action: Callable[[], T]) -> T:
    driver.call("cuCtxPushCurrent_v2", context)
    try:
        return action()
    finally:
        driver.library.cuCtxPopCurrent_v2(byref(c_void_p()))


def _is_capturing(driver: Driver, stream: int | None = None) -> bool:
    status = c_int()
    code = driver.library.cuStreamIsCapturing(c_void_p(stream), byref(status))
    return code == _CAPTURE_IMPLICIT or (not code and bool(status.value))


def _poll_context(driver: Driver, context: c_void_p) -> bool:
    """Poll until the context's work has ended or failed. Return False if the driver cannot."""
    library, event = driver.library, c_void_p()
    if not driver.has("cuCtxRecordEvent"):  # before CUDA 12.5
        return False
    if library.cuEventCreate(byref(event), _EVENT_DISABLE_TIMING):
        return False
    try:
        code = library.cuCtxRecordEvent(context, event)
        if code in _CAPTURE_ERRORS:
            raise driver.error("cuCtxRecordEvent", code)
        if not code and library.cuEventQuery(event) == _NOT_READY:
            poll(lambda: library.cuEventQuery(event) != _NOT_READY)
        return not code
    finally:
        library.cuEventDestroy_v2(event)


def _drain(driver: Driver, context: c_void_p) -> None:
    # Polling only keeps Ctrl-C alive. The result always rests on cuCtxSynchronize.
    if _poll_context(driver, context):
        driver.call("cuCtxSynchronize")
    else:
        synchronize = partial(driver.call, "cuCtxSynchronize")
        on_helper_thread(partial(_within, driver, context, synchronize))


def wait_for_all(driver: Driver, current_streams: Callable[[], Iterable[int]]) -> list[int]:
    """Wait for each primary context and for this thread's own. Return their devices' ordinals.

    `current_streams` names the streams to check for an open capture, as the driver itself
    reveals one only on a blocking stream.
    """
    library, handles = driver.library, _handles(driver)
    current, ordinals = c_void_p(), _active(driver)
    library.cuCtxGetCurrent(byref(current))
    retained, others, current_is_live = [], [], False
    try:
        for ordinal in ordinals:
            context = c_void_p()
            driver.call("cuDevicePrimaryCtxRetain", byref(context), handles[ordinal])
            retained.append(handles[ordinal])
            if context.value == current.value:
                current_is_live = True
            else:
                others.append(context)
        if current and not current_is_live and not library.cuCtxGetFlags(byref(c_uint())):
            current_is_live = True  # one of the user's own making, as with PyCUDA
            ordinals = sorted({*ordinals, handles.index(driver.get("cuCtxGetDevice", c_int))})

        # In the default capture mode, waiting for any context spoils a capture in another.
        for stream in {0, *current_streams()} if current_is_live else ():
            if _is_capturing(driver, stream):
                raise CaptureOpenError
        for context in others:
            if _within(driver, context, partial(_is_capturing, driver)):
                raise CaptureOpenError

        if current_is_live:
            _drain(driver, current)
        for context in others:
            _within(driver, context, partial(_drain, driver, context))
    finally:
        for handle in retained:
            library.cuDevicePrimaryCtxRelease_v2(handle)
    return ordinals
