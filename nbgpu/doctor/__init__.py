"""Tests, on this machine, each assumption that nbgpu relies on."""

from nbgpu.doctor.examination import examine

__all__ = ["examine"]
