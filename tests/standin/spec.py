"""The machine description: its keys, their defaults, and its binary form."""

import copy
import json
import uuid
from pathlib import Path

from . import headers, layout

MACHINES = Path(__file__).resolve().parent / "machines"
MIB = 1 << 20

MACHINE = {
    "description": "",
    "driver_version": "580.65.06",
    "cuda_version": 13000,
    "pid_offset": 0,
    "list_clients": True,
    "process_memory": True,
    "cupti": True,
    "missing_symbols": [],
    "faults": [],
    "device_defaults": {},
    "devices": [],
}
DEVICE = {
    "name": "NVIDIA A100-SXM4-80GB",
    "uuid": None,
    "pci_bus_id": None,
    "speed_rank": 0,
    "total_mib": 81920,
    "reserved_mib": 768,
    "other_used_mib": 0,
    "context_mib": 416,
    "compute_capability": [8, 0],
    "sm_count": 108,
    "integrated": False,
    "numa_node": None,
    "utilization": 0,
    "memory_utilization": 0,
    "sm_clock_mhz": 1410,
    "max_sm_clock_mhz": 1410,
    "memory_clock_mhz": 1593,
    "throttle_reasons": [],
    "temperature_c": 33,
    "power_w": 62,
    "power_limit_w": 400,
    "fan_percent": None,
    "compute_mode": "default",
    "display": False,
    "kernel_ms": 0.01,
    "context_ms": 0,
    "sample_ms": 200,
    "processes": [],
    "mig": None,
    "gpu_instance": None,
}
PROCESS = {"pid": 0, "mib": None, "kind": "compute", "name": "python"}
FAULT = {"call": "", "device": None, "error": 0, "delay_ms": 0}

COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}
PROCESS_KINDS = {"compute": 1, "graphics": 2, "both": 3, "mps": 4}
THROTTLE_REASONS = [
    "gpu_idle",
    "applications_clocks_setting",
    "sw_power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal_slowdown",
    "hw_thermal_slowdown",
    "hw_power_brake_slowdown",
    "display_clock_setting",
]


def _filled(defaults, given):
    if unknown := set(given) - set(defaults):
        raise ValueError(f"unknown keys {sorted(unknown)}; known: {sorted(defaults)}")
    return copy.deepcopy({**defaults, **given})


def _uuid(prefix, seed):
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, str(seed))}"


def load(source):
    """Return a complete spec from a dict, a JSON file or the name of a file in machines/."""
    if not isinstance(source, dict):
        path = Path(source) if Path(source).is_file() else MACHINES / f"{Path(source).stem}.json"
        source = json.loads(path.read_text())
    spec = _filled(MACHINE, source)
    defaults = _filled(DEVICE, spec["device_defaults"])
    spec["devices"] = [_filled(defaults, gpu) for gpu in spec["devices"]]
    for index, gpu in enumerate(spec["devices"]):
        gpu["uuid"] = gpu["uuid"] or _uuid("GPU", index)
        gpu["pci_bus_id"] = gpu["pci_bus_id"] or f"0000:{index + 1:02X}:00.0"
        for slot, instance in enumerate(gpu["mig"] or []):
            own = {"uuid": _uuid("MIG", (index, slot)), "processes": [], "mig": None}
            own |= {"reserved_mib": 0, "other_used_mib": 0, "gpu_instance": slot + 1}
            gpu["mig"][slot] = _filled({**gpu, **own}, instance)
    return spec


def flatten(spec):
    """Return {key: device} in state-file order. Keys: 0 for a GPU, "0/1" for a MIG instance."""
    devices = dict(enumerate(spec["devices"]))
    for index, gpu in enumerate(spec["devices"]):
        devices |= {f"{index}/{slot}": mig for slot, mig in enumerate(gpu["mig"] or [])}
    return devices


def _device(key, devices):
    d = devices[key]
    parent, slot = map(int, key.split("/")) if isinstance(key, str) else (-1, -1)
    earlier = [devices[f"{parent}/{other}"]["gpu_instance"] for other in range(slot)]
    return layout.Device(
        name=d["name"].encode(),
        uuid=d["uuid"].encode(),
        pci=d["pci_bus_id"].encode(),
        parent=parent,
        slot=slot,
        gpu_instance=d["gpu_instance"] or 0,
        compute_instance=earlier.count(d["gpu_instance"]),
        numa_node=-1 if d["numa_node"] is None else d["numa_node"],
        mig_mode=d["mig"] is not None,
        speed_rank=d["speed_rank"],
        total=int(d["total_mib"] * MIB),
        reserved=int(d["reserved_mib"] * MIB),
        other_used=int(d["other_used_mib"] * MIB),
        context_bytes=int(d["context_mib"] * MIB),
        cc_major=d["compute_capability"][0],
        cc_minor=d["compute_capability"][1],
        sm_count=d["sm_count"],
        integrated=d["integrated"],
        utilization=d["utilization"],
        memory_utilization=d["memory_utilization"],
        sm_clock=d["sm_clock_mhz"],
        max_sm_clock=d["max_sm_clock_mhz"],
        memory_clock=d["memory_clock_mhz"],
        throttle_reasons=sum(1 << THROTTLE_REASONS.index(r) for r in d["throttle_reasons"]),
        temperature=d["temperature_c"],
        power_mw=int(d["power_w"] * 1000),
        power_limit_mw=int(d["power_limit_w"] * 1000),
        fan=-1 if d["fan_percent"] is None else d["fan_percent"],
        compute_mode=COMPUTE_MODES[d["compute_mode"]],
        display=d["display"],
        kernel_ns=int(d["kernel_ms"] * 1e6),
        context_ns=int(d["context_ms"] * 1e6),
        sample_ns=int(d["sample_ms"] * 1e6),
    )


def _foreign(index, process):
    p = _filled(PROCESS, process)
    size = -1 if p["mib"] is None else int(p["mib"] * MIB)
    return layout.Foreign(index, p["pid"], PROCESS_KINDS[p["kind"]], size, p["name"].encode())


def _fault(keys, fault):
    f = _filled(FAULT, fault)
    device = -1 if f["device"] is None else keys.index(f["device"])
    error = headers.error_code("nvml" if f["call"].startswith("nvml") else "cuda", f["error"])
    return layout.Fault(device, error, int(f["delay_ms"] * 1e6), f["call"].encode())


def encode(spec):
    """Return a complete spec as a layout.Config."""
    devices = flatten(spec)
    foreign = [_foreign(i, p) for i, d in enumerate(devices.values()) for p in d["processes"]]
    return layout.Config(
        driver_version=spec["driver_version"].encode(),
        cuda_version=spec["cuda_version"],
        pid_offset=spec["pid_offset"],
        list_clients=spec["list_clients"],
        process_memory=spec["process_memory"],
        gpu_count=len(spec["devices"]),
        device_count=len(devices),
        devices=tuple(_device(key, devices) for key in devices),
        foreign_count=len(foreign),
        foreign=tuple(foreign),
        fault_count=len(spec["faults"]),
        faults=tuple(_fault(list(devices), fault) for fault in spec["faults"]),
    )
