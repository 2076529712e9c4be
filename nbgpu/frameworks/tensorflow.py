"""TensorFlow. Its public queries start its runtime, so each one checks first."""

import sys
from collections.abc import Callable
from types import ModuleType

from nbgpu.frameworks.base import Framework


class Adapter(Framework):
    name = "TensorFlow"

    def __init__(self, tensorflow: ModuleType) -> None:
        self._tf = tensorflow

    def _started(self) -> bool:
        eager = sys.modules.get("tensorflow.python.eager.context")
        return getattr(eager and eager.context_safe(), "_context_handle", None) is not None

    def waiter(self) -> Callable[[], None] | None:
        if not self._started() or not self._tf.executing_eagerly():
            return None
        return getattr(self._tf.test.experimental, "sync_devices", None)
