"""Runs real GPU client libraries on stand-in NVIDIA libraries. See README.md."""

from .machine import Machine
from .work import FRESH, answer, enqueue, queued

__all__ = ["FRESH", "Machine", "answer", "enqueue", "queued"]
