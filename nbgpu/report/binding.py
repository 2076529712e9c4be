"""What `%gpu auto` and `nbgpu run` answer."""

from nbgpu.binding.binder import Binding
from nbgpu.binding.device import Device, count_occupants
from nbgpu.report.blocks import ORANGE, Blocks, Paragraph
from nbgpu.result import layout
from nbgpu.units import format_size, plural

_WHERE = {"magic": "in this kernel", "python": "in this process", "command": "for this command"}


def _device_line(device: Device, ordinal: int, where: str) -> str:
    facts = [device.name]
    if device.memory_free is not None:
        facts.append(f"{format_size(device.memory_free)} free")
    if device.memory_shared:
        facts.append("memory shared with the host")
    if device.siblings:
        facts.append(f"memory shared with {', '.join(gpu.label for gpu in device.siblings)}")
    if others := count_occupants(device):
        facts.append(f"shared with {plural(others, 'other')}")
    about = ", ".join(filter(None, facts))
    line = f"GPU {device.label} is cuda:{ordinal} {where}"
    return f"{line} ({about})." if about else f"{line}."


@layout.register
def _(binding: Binding) -> Blocks:
    for device, ordinal in zip(binding.devices, binding.ordinals, strict=True):
        yield Paragraph(_device_line(device, ordinal, _WHERE[binding._caller]))
    if binding.why_cpu:
        yield Paragraph(f"Running on the CPU: {binding.why_cpu}.")
    if binding.capped:
        names = ", ".join(binding.capped)
        yield Paragraph(f"Memory pools capped at {format_size(binding.limit)} each: {names}.")
    elif binding.limit and binding._caller == "command":
        # The command's frameworks may be installed apart from nbgpu, as under pipx.
        yield Paragraph(
            f"The limit of {format_size(binding.limit)} is passed on to CuPy and JAX. It reaches "
            "PyTorch only if version 2.10 or later is installed in the same Python as nbgpu."
        )
    elif binding.limit and not binding._inherited:
        yield Paragraph("No memory pool is capped: a limit works with CuPy, PyTorch and JAX.")
    for warning in binding.warnings:
        yield Paragraph(f"Warning: {warning}", stripe=ORANGE)
