"""Where the host waits in CuPy, which has no profiler: in the methods that read or set an array."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from time import perf_counter
from typing import Any

from nbgpu.frameworks.capture import COPY, KERNEL, WAIT, Capture

_ROW = "all streams"
_READS = "get item tolist __bool__ __int__ __float__ __complex__ __repr__ __str__ __format__"


def _blocks(method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if method == "get":
        return not arguments and bool(options.get("blocking", True))
    return method != "set" or (len(arguments) == 1 and not options)  # with a stream, it does not


@contextmanager
def record(cupy: Any) -> Iterator[Capture]:
    capture, thread = Capture("CuPy's copies"), get_ident()

    def timed(method: str, copy: str) -> Any:
        original = getattr(cupy.ndarray, method)

        def call(array: Any, *arguments: Any, **options: Any) -> Any:
            if get_ident() != thread or not _blocks(method, arguments, options):
                return original(array, *arguments, **options)
            began = perf_counter()
            (options.get("stream") or cupy.cuda.get_current_stream()).synchronize()
            drained, before = perf_counter(), len(capture)
            result = original(array, *arguments, **options)
            capture.add(KERNEL, "queued work", _ROW, began, drained, began)
            if len(capture) == before + 1:  # and not one method that has called another
                capture.add(COPY, copy, _ROW, drained, perf_counter(), drained)
                capture.add(WAIT, method, "host", began, perf_counter())
            return result

        return call

    copies = dict.fromkeys(_READS.split(), "device to host") | {"set": "host to device"}
    with ExitStack() as stack:
        for method, copy in copies.items():
            setattr(cupy.ndarray, method, timed(method, copy))
            stack.callback(delattr, cupy.ndarray, method)  # it is inherited
        yield capture
