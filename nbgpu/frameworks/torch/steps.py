"""Sees PyTorch's steps, through its public hooks: an optimizer's step, and a model's call."""

import sys
import warnings
from collections.abc import Callable
from threading import get_ident
from typing import Any

from nbgpu.frameworks.landmarks import FORWARD, OPTIMIZER
from nbgpu.frameworks.timing import StepWatch

_GLOBAL_HOOK_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


class TorchSteps(StepWatch):
    """No hook is on a model's parts, or on any model between its calls.

    So none slows a layer, turns off a fast path or is saved with the model.
    """

    def __init__(self, torch: Any, thread: int, ended: Callable[[str, object], None]) -> None:
        self._torch, self._thread, self._ended = torch, thread, ended
        self._register = torch.nn.modules.module.register_module_forward_pre_hook
        self._calls: Any = self._register(self._entering)  # a handle, or None when calls are left
        warnings.filterwarnings("ignore", _GLOBAL_HOOK_WARNING)
        self._filter = warnings.filters[0]
        compiles = "torch._dynamo" in sys.modules  # which takes seconds to import
        stepped = torch.compiler.disable(self._stepped) if compiles else self._stepped
        optimizers = sys.modules["torch.optim.optimizer"]
        self._steps = optimizers.register_optimizer_step_post_hook(stepped)

    def _entering(self, module: Any, _arguments: object) -> None:
        if self._torch.compiler.is_compiling() or get_ident() != self._thread:
            return
        # One without weights is a loss or a transform, and a hook would slow this kind down.
        fused = isinstance(module, self._torch.nn.TransformerEncoderLayer) and not module.training
        if self._calls and not fused and next(module.parameters(), None) is not None:
            self._calls.remove()
            self._calls = module.register_forward_hook(self._leaving, always_call=True)

    def _leaving(self, module: Any, *_: object) -> None:
        if self._calls and get_ident() == self._thread:
            self._calls.remove()
            self._calls = self._register(self._entering)
            self._ended(FORWARD, module)

    def _stepped(self, optimizer: Any, *_: object) -> None:
        if self._torch.compiler.is_compiling() or get_ident() != self._thread:
            return
        frame: Any = sys._getframe()
        steps = 0
        while frame := frame.f_back:
            steps += frame.f_code.co_name == "wrapper" and "post_hook" in frame.f_code.co_varnames
        if steps == 1:  # and not the step of an optimizer inside another
            self.leave_calls()
            self._ended(OPTIMIZER, optimizer)

    def leave_calls(self) -> None:
        if self._calls:
            self._calls = self._calls.remove()

    def close(self) -> None:
        self.leave_calls()
        self._steps.remove()
        if self._filter in warnings.filters:
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
