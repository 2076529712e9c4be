"""TensorFlow. Its public queries start its runtime, so each one checks first."""

import sys
from collections.abc import Mapping, Sequence
from typing import ClassVar

from nbgpu.errors import UnavailableError
from nbgpu.frameworks.base import Exhausted, is_from
from nbgpu.frameworks.binding import Bindable, Cap
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import Pooled, PoolStats
from nbgpu.frameworks.timing import Timed, Waiter


class Adapter(Timed, Pooled, Bindable):
    name = "TensorFlow"
    module = "tensorflow"
    returns_memory = False
    # Or it takes all of a GPU at first use.
    no_preallocation: ClassVar[Mapping[str, str]] = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}

    def private_names(self) -> Sequence[str]:
        return ("tensorflow.python.eager.context:context_safe",)

    def use_gpu(self) -> object:
        tf = self.library
        if not tf.config.list_physical_devices("GPU"):
            built = tf.test.is_built_with_cuda()
            raise UnavailableError("it finds no GPU" if built else "this build has no CUDA support")
        with tf.device("GPU:0"):
            return tf.identity(0.0)

    def _started(self) -> bool:
        eager = sys.modules.get("tensorflow.python.eager.context")
        return getattr(eager and eager.context_safe(), "_context_handle", None) is not None

    def waiter(self) -> Waiter | None:
        if not self._started() or not self.library.executing_eagerly():
            return None
        return Waiter(self.library.test.experimental.sync_devices, blocks_interrupt=True)

    def pools(self) -> list[PoolStats]:
        if not self._started():
            return []
        config, found = self.library.config, []
        # TensorFlow numbers its logical devices, and one card may be split into several.
        ordinals = [
            int(card.name.rpartition(":")[2])
            for card in config.get_visible_devices("GPU")
            for _ in config.get_logical_device_configuration(card) or [card]
        ]
        for logical, ordinal in enumerate(ordinals):
            info = config.experimental.get_memory_info(f"GPU:{logical}")
            found.append(
                PoolStats(self.name, uuid_of(ordinal), info["current"], None, info["peak"])
            )
        return found

    def ran_out(self, error: BaseException) -> Exhausted | None:
        return "device" if is_from(error, self.module, named="ResourceExhaustedError") else None

    def cap(self, cap: Cap) -> str | None:
        return "it has only its own set_logical_device_configuration"
