"""The libraries' functions that tell, by being on a stack, what a run is doing.

They are known by name, so nothing is hooked, and one that a release renames only goes untold.
"""

from types import CodeType, FrameType
from typing import NamedTuple

PHASES = DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = (
    "data",
    "forward",
    "backward",
    "optimizer",
    "other",
)
# Activities, which go on inside a phase.
CHECKPOINT, EVALUATION, EMPTY_CACHE, WORKERS = "checkpoint", "evaluation", "empty_cache", "workers"
COMPILING, COMPILED, IMPORTING = "compiling", "compiled", "importing"
# A module's call, a loader's batch and a profiler's range or start, whose `self` tells more.
MODULE, BATCH, PROFILER = "module", "batch", "profiler"

_ANY = "*"
_LOADERS, _FETCHING = "torch.utils.data.dataloader", ("__next__", "__iter__", "_shutdown_workers")
_BY_MARK = {
    MODULE: {"torch.nn.modules.module": "_call_impl"},
    BATCH: {_LOADERS: " ".join(_FETCHING)},
    DATA: {"accelerate.data_loader": "__iter__", "lightning.loops.fetchers": "__next__ __iter__"},
    FORWARD: {"lightning.strategies.strategy": "training_step"},
    BACKWARD: {"torch.autograd": "backward grad"},
    OPTIMIZER: {
        "torch.optim.optimizer": "wrapper zero_grad",
        "torch.amp.grad_scaler": "step unscale_ update",
        "torch.nn.utils.clip_grad": "clip_grad_norm_ _get_total_norm _clip_grads_with_norm_",
    },
    OTHER: {_ANY: "closure"},  # an optimizer calls it, and it runs the rest of the step
    CHECKPOINT: {
        "torch.serialization": "save",
        "safetensors.torch": "save_file save_model",
        "transformers.trainer": "_save_checkpoint save_model",
        "transformers.modeling_utils": "save_pretrained",
        "accelerate.accelerator": "save_state",
        "lightning.trainer.trainer": "save_checkpoint",
    },
    EVALUATION: {"transformers.trainer": "evaluate", "lightning.loops.evaluation_loop": "run"},
    EMPTY_CACHE: {"torch.cuda.memory": "empty_cache", "torch.accelerator.memory": "empty_cache"},
    COMPILING: {
        "torch._dynamo.convert_frame": "_compile",
        "torch._inductor.compile_fx": "compile_fx_inner",
        "triton.compiler.compiler": "compile",
        "jax._src.pjit": "_create_pjit_jaxpr _trace_for_jit",
        "jax._src.interpreters.pxla": "compile lower_sharding_computation",
        "cupy.cuda.compiler": "_compile_module_with_cache",
        "numba.core.dispatcher": "compile",
    },
    COMPILED: {"torch._dynamo.eval_frame": "compile_wrapper _fn"},
    IMPORTING: {"importlib._bootstrap": "_find_and_load"},
    PROFILER: {
        "torch.autograd.profiler": "__enter__ __exit__ _prepare_trace",
        "jax._src.profiler": "start_trace",
    },
}
_MARKS = {
    (module, function): mark
    for mark, modules in _BY_MARK.items()
    for module, functions in modules.items()
    for function in functions.split()
}


def mark_of(module: str, code: CodeType) -> str | None:
    for package in ("lightning.pytorch", "pytorch_lightning"):  # one library, under two names
        module = module.replace(package, "lightning")
    if code.co_name == "_fn" and "cleanups" not in code.co_varnames:
        return None  # its twin in PyTorch 2.6, which turns compiling off
    return _MARKS.get((module, code.co_name)) or _MARKS.get((_ANY, code.co_name))


class Loader(NamedTuple):
    """How a DataLoader is set up."""

    workers: int
    persistent: bool


Batch = tuple[Loader, bool]  # and whether it waits for its workers to start or to end


def batch_of(frame: FrameType) -> Batch | None:
    """Read a frame if it is a DataLoader's."""
    if frame.f_code.co_name not in _FETCHING or frame.f_globals.get("__name__") != _LOADERS:
        return None
    found = getattr(frame.f_locals.get("self"), "__dict__", {})
    workers, persistent = (
        found.get(name, found.get(f"_{name}", 0)) for name in ("num_workers", "persistent_workers")
    )
    between_epochs = frame.f_code.co_name != "__next__" or not found.get("_num_yielded")
    return Loader(workers, bool(persistent)), bool(workers) and between_epochs
