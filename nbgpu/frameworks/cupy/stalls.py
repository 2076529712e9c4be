"""Where the host waits in CuPy, which has no profiler of its own.

Every way to read an array, from `float` and `print` to `asnumpy`, goes through its `get`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter
from typing import Any

from nbgpu.frameworks.capture import COPY, KERNEL, WAIT, Capture

_ROW = "all streams"


@contextmanager
def record(cupy: Any) -> Iterator[Capture]:
    capture, thread = Capture("CuPy's copies"), get_ident()

    def timed(method: str, copy: str) -> Any:
        original = getattr(cupy.ndarray, method)

        def call(array: Any, *arguments: Any, **options: Any) -> Any:
            blocks = options.get("blocking", method == "get" or not options) and len(arguments) < 2
            if get_ident() != thread or not blocks or (method == "get" and any(arguments)):
                return original(array, *arguments, **options)
            began = perf_counter()
            (options.get("stream") or cupy.cuda.get_current_stream()).synchronize()
            drained = perf_counter()
            result = original(array, *arguments, **options)
            capture.add(KERNEL, "queued work", _ROW, began, drained, began)
            capture.add(COPY, copy, _ROW, drained, perf_counter(), drained)
            capture.add(WAIT, method, "host", began, perf_counter())
            return result

        return call

    cupy.ndarray.get, cupy.ndarray.set = (
        timed("get", "device to host"),
        timed("set", "host to device"),
    )
    try:
        yield capture
    finally:
        del cupy.ndarray.get, cupy.ndarray.set  # they are inherited
