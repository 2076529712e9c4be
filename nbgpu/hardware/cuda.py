"""The CUDA driver, as some other library has loaded and started it. Nothing here calls cuInit."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

from nbgpu.errors import DriverError, from_signal_handler

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_UUID_GROUPS = (0, 4, 6, 8, 10, 16)  # the bytes at which its groups begin and end


class CudaError(DriverError):
    def __init__(self, call: str, code: int, name: str) -> None:
        super().__init__(call, code, name)
        self.call, self.code, self.name = call, code, name

    def __str__(self) -> str:
        return f"{self.call} failed with {self.name} ({self.code})."


class Driver:
    """Checked calls into libcuda. Pass handles as c_void_p: a bare int is cut to 32 bits."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.uuid = cache(self._uuid)  # the ordinals are fixed once CUDA has started

    def has(self, function: str) -> bool:
        return hasattr(self.library, function)

    def error(self, function: str, code: int) -> CudaError:
        name = ctypes.c_char_p()
        self.library.cuGetErrorName(code, ctypes.byref(name))
        return CudaError(function, code, (name.value or b"an unknown error").decode())

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self.library, function)(*arguments):
            raise self.error(function, code)

    def get(self, function: str, result_type: Any, *arguments: Any) -> Any:
        """Call a function whose first parameter receives the result."""
        result = result_type()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def device_count(self) -> int:
        return int(self.get("cuDeviceGetCount", ctypes.c_int))

    def handle(self, ordinal: int) -> int:
        return int(self.get("cuDeviceGet", ctypes.c_int, ordinal))

    def attribute(self, ordinal: int, attribute: int) -> int:
        return int(self.get("cuDeviceGetAttribute", ctypes.c_int, attribute, self.handle(ordinal)))

    def _uuid(self, ordinal: int) -> str:
        """Return the UUID as NVML spells it."""

        def read(function: str) -> str:
            raw = ctypes.create_string_buffer(16)
            self.call(function, raw, self.handle(ordinal))
            return "-".join(raw.raw[start:stop].hex() for start, stop in pairwise(_UUID_GROUPS))

        # For a MIG slice the first version gives the parent's UUID and the second its own.
        whole = read("cuDeviceGetUuid")
        own = read("cuDeviceGetUuid_v2") if self.has("cuDeviceGetUuid_v2") else whole
        return f"GPU-{own}" if own == whole else f"MIG-{own}"

    def address_range(self, pointer: int) -> tuple[int, int]:
        """Return the base and size of the current context's allocation that holds an address."""
        base, size = ctypes.c_uint64(), ctypes.c_size_t()
        results = ctypes.byref(base), ctypes.byref(size)
        self.call("cuMemGetAddressRange_v2", *results, ctypes.c_uint64(pointer))
        return base.value, size.value

    def has_context(self, ordinal: int) -> bool:
        flags, active = ctypes.c_uint(), ctypes.c_int()
        state = ctypes.byref(flags), ctypes.byref(active)
        self.call("cuDevicePrimaryCtxGetState", self.handle(ordinal), *state)
        return bool(active.value)

    def active_ordinals(self) -> list[int]:
        """Return the devices on which this process has a primary context."""
        return [ordinal for ordinal in range(self.device_count()) if self.has_context(ordinal)]


@cache  # a failure is an exception, which is not cached
def _open_loaded() -> Driver:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        if not find(LIBRARY):
            raise OSError(f"{LIBRARY} is not loaded")
        return Driver(ctypes.CDLL(LIBRARY))
    return Driver(ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD))


def loaded() -> Driver | None:
    """Return the driver if it is in this process already. Loaded does not mean started."""
    try:
        return _open_loaded()
    except OSError as error:  # not a failure: this is how the loader answers "no"
        if from_signal_handler(error):  # as a TimeoutError can be
            raise
        return None


def started() -> Driver | None:
    """Return the driver if any library has initialised it, which fixes the visible devices."""
    driver = loaded()
    if driver and driver.library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
        return driver
    return None


def visible_uuids() -> tuple[str, ...] | None:
    """Return the UUID of each CUDA ordinal, or None before CUDA has started."""
    driver = started()
    return tuple(map(driver.uuid, range(driver.device_count()))) if driver else None


def active_devices() -> dict[int, str]:
    """Return {ordinal: UUID} for the devices on which this process has a context."""
    driver = started()
    return {i: driver.uuid(i) for i in driver.active_ordinals()} if driver else {}


@contextmanager
def current_context(ordinal: int) -> Iterator[None]:
    """Make a device's existing context current for the block.

    The runtime's cudaSetDevice cannot do this: switching back creates a context on device 0.
    """
    driver = _open_loaded()
    handle = driver.handle(ordinal)
    context = driver.get("cuDevicePrimaryCtxRetain", ctypes.c_void_p, handle)
    try:
        driver.call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
        try:
            yield
        finally:
            driver.get("cuCtxPopCurrent_v2", ctypes.c_void_p)
    finally:
        driver.call("cuDevicePrimaryCtxRelease_v2", handle)
