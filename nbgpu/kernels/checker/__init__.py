"""Runs a launch on the CPU with every access watched, and reports its faults and its traffic.

instrument.py builds the kernel so that it reports its events, memory.py copies its arrays,
checker.cpp runs it and judges each event, and faults.py puts the findings into words.
"""

import ctypes
import math
import os
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from nbgpu import log
from nbgpu.errors import DeviceError
from nbgpu.kernels.checker import instrument, memory
from nbgpu.kernels.checker.faults import ENDINGS, Describer
from nbgpu.kernels.checker.protocol import Finding, Job, Problem, Site, Space, pointer
from nbgpu.kernels.checker.report import Access, CheckReport, Fault
from nbgpu.kernels.cpu import compiler, ir, runtime, stream
from nbgpu.kernels.cpu.device import as_words
from nbgpu.kernels.device import NULL, Backend, Shape
from nbgpu.kernels.errors import out_of_memory
from nbgpu.kernels.program import Program
from nbgpu.kernels.program.signature import Parameter

# A step is about one access or one turn of a loop. A core takes about 30 million in a second.
MAX_STEPS = 100_000_000  # after which only the last blocks are checked
MAX_LOOP_STEPS = 100_000_000  # of all a block's threads, after which a loop counts as endless
_MAX_FINDINGS = 4096
_POISON = 0x4F4F4F4F4F4F4F4F  # a large number in every type


@cache
def _library() -> ctypes.CDLL:
    built = compiler.build_runtime("the checker", Path(__file__).with_name("checker.cpp"))
    built.checker_size.restype = ctypes.c_uint64
    return built


@cache
def _worker(process: int) -> tuple[stream.Stream, int]:
    """Return a stream that runs one check at a time, and its stacks. A fork needs its own."""
    if not (stacks := runtime.library().memory_map_stacks()):
        raise MemoryError
    return stream.Stream(workers=1), stacks


class _Run:
    """One pass over a launch, on fresh copies."""

    def __init__(self, sites: Sequence[Site], copies: memory.Copies, undefined: int) -> None:
        self._stream, stacks = _worker(os.getpid())
        self.counts = np.zeros((len(sites), 2, 3), np.int64)  # by site and space, as in Access
        self._findings = np.zeros((_MAX_FINDINGS, len(Finding._fields)), np.int64)
        tables: dict[str, np.ndarray[Any, Any]] = {
            "regions": np.array(copies.regions, np.uint64),
            "sites": np.array([site[:-1] for site in sites], np.uint64),
            "counts": self.counts,
            "findings": self._findings,
            "checker": runtime.map_memory(_library().checker_size()),
        }
        self.copies, self._tables = copies, tables
        self.job = Job(
            **{name: table.ctypes.data for name, table in tables.items()},
            region_count=len(copies.regions),
            max_findings=_MAX_FINDINGS,
            max_steps=MAX_STEPS,
            max_loop_steps=MAX_LOOP_STEPS,
            undefined=undefined,
            stacks=stacks,
        )
        self.failure: DeviceError | None = None

    def run(self, name: str, launch: bytes) -> None:
        self._launch = ctypes.create_string_buffer(launch)
        self.job.launch = ctypes.addressof(self._launch)
        entry = stream.Entry(name, run=stream.address_of(_library().checker_run))
        try:
            self._stream.submit(entry, (1,), (1,), as_words(np.uint64(ctypes.addressof(self.job))))
            self._stream.wait()
        except DeviceError as error:
            log.debug("the checked kernel failed")
            self.failure = error
        except BaseException:
            self.job.stop = True
            _unfinished.add(self)  # in case a second Ctrl-C ends this wait too
            self._stream.drain()
            _unfinished.discard(self)
            raise

    @property
    def findings(self) -> list[Finding]:
        return [Finding(*row) for row in self._findings[: self.job.found].tolist()]


_unfinished: set[_Run] = set()  # whose memory the worker may still use


class CheckedKernel:
    """A program, built for checking."""

    def __init__(self, program: Program) -> None:
        library = instrument.build(program)
        facts = ir.description(library)
        self._program, self._variables = program, facts["variables"]
        self._sites = [Site(*site) for site in facts["sites"]]
        self._entry = stream.Entry(program.name, start=stream.address_of(library.nbgpu_start))
        self._warnings = facts["warnings"]

    def check(
        self,
        device: Backend,
        grid: Shape,
        block: Shape,
        parameters: Sequence[Parameter],
        arguments: Sequence[Any],
        shared_mem: int = 0,
        constants: Mapping[str, bytes] | None = None,
    ) -> CheckReport:
        """Check a launch. Its arguments are as a Launcher takes them, and stay as they are."""
        watched = memory.of_variables(self._program, self._variables, shared_mem, constants or {})
        regions = {}  # of the arguments that are arrays
        for position, parameter in enumerate(parameters):
            if parameter.pointer and arguments[position] is not NULL:
                regions[position] = len(watched)
                watched.append(memory.of_array(arguments[position], parameter))

        def run(undefined: int = 0) -> _Run:
            try:
                fresh = _Run(self._sites, memory.Copies(watched), undefined)
            except MemoryError:
                size = sum(len(each.addresses) for each in watched)
                raise out_of_memory(size, "the CPU, which checks copies of the arrays") from None
            values = list(arguments)
            for position, region in regions.items():
                offset = watched[region].first - watched[region].origin
                values[position] = np.uint64(pointer(region, offset))
            words = b"".join(map(as_words, values))
            fresh.run(self._program.name, stream.pack(self._entry, grid, block, words))
            return fresh

        while self._learn_from(done := run(), device, watched):
            del done  # before the next run takes as much memory
        findings = done.findings
        # Right kernels also shuffle from absent lanes, and discard the value. Try another value.
        certain = [each for each in findings if each.problem != Problem.UNDEFINED_LANE]
        if certain != findings and run(_POISON).copies.checksums() == done.copies.checksums():
            findings = certain
        describer = Describer(self._program.source.split("\n"), self._sites, watched, grid, block)
        return self._report(done, describer.faults(findings, self._warnings), describer)

    @staticmethod
    def _learn_from(run: _Run, device: Backend, watched: list[memory.Watched]) -> bool:
        """Add to `watched` what the run found lacking. Return whether to run again."""
        if run.job.cell_size:
            array = watched[run.job.region]
            array.cell_size = min(run.job.cell_size, array.cell_size or run.job.cell_size)
            return True
        for stray in (each for each in run.findings if each.problem == Problem.STRAY):
            if (array := device.array_at(stray.offset)) is not None:  # by a pointer in a struct
                watched.append(memory.of_array(array))
                return True
        return False

    def _report(self, run: _Run, faults: list[Fault], describer: Describer) -> CheckReport:
        name, blocks, checked = self._program.name, math.prod(describer.grid), run.job.blocks
        remark = ""
        if run.failure:
            cause, line = str(run.failure).splitlines()[0], self._sites[run.job.site].line
            remark = f"{cause} The last line that the check saw was {line}."
            if not faults:
                raise DeviceError(remark)
        elif any(each.problem in ENDINGS for each in run.findings):
            remark = "The kernel does not end, so the check stopped it."
        elif checked < blocks:
            remark = (
                f"The launch is too large to check whole, so this is a sample of {checked:,} of "
                f"its {blocks:,} blocks, from its start and its end."
            )
        return CheckReport(name, faults, self._accesses(run, describer), blocks, checked, remark)

    def _accesses(self, run: _Run, describer: Describer) -> list[Access]:
        lines = np.array([site.line for site in self._sites])
        return [
            Access(line, space.name.lower(), requests, transactions, fewest, describer.source(line))
            for line in np.unique(lines).tolist()
            for space in (Space.GLOBAL, Space.SHARED)
            for requests, transactions, fewest in [run.counts[lines == line, space].sum(0).tolist()]
            if requests
        ]


compiled = lru_cache(maxsize=256)(CheckedKernel)
