"""A pair of CUDA events, for the interval between two points on one stream."""

from ctypes import c_float, c_void_p

from nbgpu.hardware.cuda import Driver


def current_context(driver: Driver) -> int | None:
    return driver.get("cuCtxGetCurrent", c_void_p)  # type: ignore[no-any-return]


class EventPair:
    """Belongs to the context that is current when it is made, which must own the stream."""

    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver, self._stream = driver, c_void_p(stream)
        self._events = [c_void_p(driver.get("cuEventCreate", c_void_p, 0)) for _ in range(2)]

    def start(self) -> None:
        self._driver.call("cuEventRecord", self._events[0], self._stream)

    def stop(self) -> None:
        self._driver.call("cuEventRecord", self._events[1], self._stream)

    def seconds(self) -> float:
        """Return the interval. Ask only after a wait."""
        return float(self._driver.get("cuEventElapsedTime", c_float, *self._events)) / 1000

    def close(self) -> None:
        for event in self._events:
            self._driver.library.cuEventDestroy_v2(event)
