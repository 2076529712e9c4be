"""Runs real GPU client libraries on stand-in NVIDIA libraries. See README.md."""

from .machine import Machine
from .work import FRESH, enqueue, queued

__all__ = ["FRESH", "Machine", "enqueue", "queued"]
