"""What `%gpu auto` and `nbgpu run` answer."""

from nbgpu.binding.binder import Binding
from nbgpu.binding.device import Device, count_occupants
from nbgpu.report import markup
from nbgpu.result import as_html, as_text
from nbgpu.units import format_size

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
        facts.append(f"shared with {others} other{'s' * (others > 1)}")
    about = ", ".join(filter(None, facts))
    line = f"GPU {device.label} is cuda:{ordinal} {where}"
    return f"{line} ({about})." if about else f"{line}."


def _lines(binding: Binding) -> list[str]:
    where = _WHERE[binding._caller]
    lines = [
        _device_line(d, n, where) for d, n in zip(binding.devices, binding.ordinals, strict=True)
    ]
    if binding.why_cpu:
        lines.append(f"Running on the CPU: {binding.why_cpu}.")
    if binding.capped:
        names = ", ".join(binding.capped)
        lines.append(f"Memory pools capped at {format_size(binding.limit)} each: {names}.")
    elif binding.limit and binding._caller == "command":
        # The command's frameworks may be installed apart from nbgpu, as under pipx.
        lines.append(
            f"The limit of {format_size(binding.limit)} is passed on to CuPy and JAX. It reaches "
            "PyTorch only if version 2.10 or later is installed in the same Python as nbgpu."
        )
    elif binding.limit and not binding._inherited:
        lines.append("No memory pool is capped: a limit works with CuPy, PyTorch and JAX.")
    return lines


def _warnings(binding: Binding) -> list[str]:
    return [f"Warning: {warning}" for warning in binding.warnings]


@as_text.register
def _text(binding: Binding) -> str:
    return "\n".join(map(markup.plain, _lines(binding) + _warnings(binding)))


@as_html.register
def _html(binding: Binding) -> str:
    warnings = [markup.badge(markup.prose(line), markup.ORANGE) for line in _warnings(binding)]
    return markup.block(*map(markup.prose, _lines(binding)), *warnings)
