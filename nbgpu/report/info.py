"""What `%gpu info` shows."""

from nbgpu.binding.device import Device
from nbgpu.binding.info import SystemInfo
from nbgpu.frameworks.census import Library
from nbgpu.report.blocks import Blocks, Strong, Table
from nbgpu.result import layout
from nbgpu.units import UNKNOWN, format_size, plural


def _gpu(device: Device) -> tuple[str, str]:
    capability = ".".join(map(str, device.compute_capability or [UNKNOWN]))
    memory = format_size(device.memory_total) + " shared with the host" * device.memory_shared
    about = f"{device.name or UNKNOWN}, compute capability {capability}, memory {memory}"
    return f"GPU {device.label}", f"not answering ({device.error})" if device.error else about


def _library(library: Library) -> tuple[str, str]:
    if library.version is None:
        return library.name, library.why_not or UNKNOWN
    verdict = "can use the GPU" if library.usable else f"cannot use a GPU: {library.why_not}"
    return library.name, f"{library.version}, {verdict}"


@layout.register
def _(info: SystemInfo) -> Blocks:
    clock = f"{info.cpu_clock_mhz / 1000:.2f} GHz" if info.cpu_clock_mhz else f"clock {UNKNOWN}"
    rows = [
        ("nbgpu", f"{info.nbgpu}, Python {info.python}, {info.platform}"),
        ("CPU", f"{info.cpu_name}, {plural(info.cpu_cores, 'usable core')}, {clock}"),
        ("RAM", format_size(info.memory_total)),
        ("Driver", info.driver or (UNKNOWN if info.devices else "none")),
        ("CUDA", f"up to {info.cuda}" if info.cuda else UNKNOWN if info.devices else "none"),
        *([("No GPU", info.why_no_gpu)] if info.why_no_gpu else []),
        *map(_gpu, info.devices),
        *map(_library, (info.cudnn, *info.frameworks)),
    ]
    yield Table((), [(Strong(name), about) for name, about in rows])
