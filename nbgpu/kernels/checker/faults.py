"""Merges the checker's findings into one fault for each mistake, and puts each into words."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from nbgpu.kernels.checker.memory import Watched
from nbgpu.kernels.checker.protocol import AXES, Event, Finding, Problem, Site, Space
from nbgpu.kernels.checker.report import Fault
from nbgpu.kernels.checks import listed
from nbgpu.kernels.device import Shape
from nbgpu.units import plural

ENDINGS = (Problem.ENDLESS, Problem.STACK_OVERFLOW)  # of the check
_RACES = (Problem.RACE_IN_WARP, Problem.RACE_IN_BLOCK, Problem.RACE_IN_GRID)
_READS = (Event.READ, Event.VOLATILE_READ)
_WRITES = (Event.WRITE, Event.VOLATILE_WRITE)
_WRAPPED = range(2**32 - 2**20, 2**32 + 2**20)  # indices that were negative, as unsigned
_UNSET = "uninitialized", "Give it a value where it is declared."
_WARNINGS = {  # by clang's names: the kind of fault, and the advice
    "uninitialized": _UNSET,
    "sometimes-uninitialized": _UNSET,
    "return-type": ("uninitialized", "The caller gets an undefined value. Add a `return`."),
    "unused-result": (
        "no-effect",
        "The function does not change its arguments. Assign its result.",
    ),
    "unused-value": ("no-effect", "A call needs its brackets, and a result must be assigned."),
    "unused-comparison": ("no-effect", "To assign, use `=`."),
}


def _place(number: int, shape: Shape) -> str:
    """Return an index as (x, y, z), less the last axes if they have length 1."""
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    index = tuple(map(int, np.unravel_index(number, shape, order="F")))
    return str(index if len(index) > 1 else index[0])


@dataclass
class Describer:
    lines: Sequence[str]  # of the source
    sites: Sequence[Site]
    watched: Sequence[Watched]
    grid: Shape
    block: Shape

    def source(self, line: int) -> str:
        return self.lines[line - 1].strip() if line <= len(self.lines) else ""

    def faults(self, findings: Sequence[Finding], warnings: Iterable[Sequence[Any]]) -> list[Fault]:
        outside = [each for each in findings if each.problem <= Problem.STRAY]
        races = [each for each in findings if each.problem in _RACES]
        absences = [each for each in findings if each.problem >= Problem.BARRIER_SKIPPED]
        # A read that comes too early is a race, even if it came first and so found nothing.
        racing = {(each.region, line) for each in races for line in self._lines(each)}
        unwritten = [
            each
            for each in findings
            if each.problem == Problem.UNINITIALIZED
            and (each.region, self._line(each)) not in racing
        ]
        races = [each for each in races if not self._follows_from(each, absences)]
        undefined = [each for each in findings if each.problem == Problem.UNDEFINED_LANE]
        faults = [
            *(self._ending(each) for each in findings if each.problem in ENDINGS),
            *(self._warning(*each) for each in warnings if self._is_mistake(*each)),
            *map(self._undefined, [] if absences else undefined[:1]),
            *map(self._outside, self._by_thread(outside)),
            *map(self._race, self._linked(races)),
            *map(self._unwritten, self._linked(unwritten)),
            *(self._absence(group[0]) for group in self._by_line(absences)),
        ]
        return sorted(faults, key=lambda fault: fault.line)

    # Merging

    def _line(self, finding: Finding) -> int:
        lines = self._lines(finding)
        return lines[0] if finding.problem == Problem.BARRIERS_DIFFER else lines[-1]

    def _lines(self, finding: Finding) -> list[int]:
        has_two = finding.problem >= Problem.RACE_IN_WARP
        sites = (finding.site, finding.other_site) if has_two else (finding.site,)
        return sorted({self.sites[site].line for site in sites})

    def _by_line(self, findings: Iterable[Finding]) -> Iterator[list[Finding]]:
        return (list(group) for _, group in groupby(sorted(findings, key=self._line), self._line))

    def _by_thread(self, findings: Iterable[Finding]) -> Iterable[list[Finding]]:
        """Group by line, and join lines on which one thread is first to leave its arguments.

        A missing guard sends that thread astray on every line after it.
        """
        groups: dict[object, list[Finding]] = {}
        for group in self._by_line(findings):
            first = min(group, key=lambda each: (each.block, each.rank))
            key: object = self._line(first)
            if first.problem == Problem.OUTSIDE and self.watched[first.region].array is not None:
                index, _ = self._index(first)
                key = first.block, first.rank, index < 0 or index in _WRAPPED
            groups.setdefault(key, []).extend(group)
        return groups.values()

    def _linked(self, findings: Iterable[Finding]) -> list[list[Finding]]:
        """Group findings that share a line or a cause, directly or through others."""
        groups: list[tuple[set[object], list[Finding]]] = []
        for each in findings:
            space = self.watched[each.region].space
            keys: set[object] = {(space, line) for line in self._lines(each)}
            if each.problem == Problem.UNINITIALIZED:  # later reads of the array add nothing
                keys.add(each.region)
            elif space == Space.SHARED:  # one barrier mends all races that span the same gap
                lines = self._lines(each)
                keys |= {("after", line) for line in range(lines[0], lines[-1])}
            joined = [group for group in groups if group[0] & keys]
            groups = [group for group in groups if not group[0] & keys]
            earlier = [finding for _, members in joined for finding in members]
            groups.append((keys.union(*(group[0] for group in joined)), [*earlier, each]))
        return [members for _, members in groups]

    def _follows_from(self, race: Finding, absences: Sequence[Finding]) -> bool:
        """Return whether a barrier that was missed lies between the race's two lines."""
        lines = self._lines(race)
        return race.problem != Problem.RACE_IN_GRID and any(
            lines[0] <= self._line(each) <= lines[-1] for each in absences
        )

    def _is_mistake(self, line: int, name: str, text: str) -> bool:
        """CUDA's idiom for a broadcast passes a shuffle a variable that only one lane has set."""
        is_broadcast = name == "sometimes-uninitialized" and "shfl" in self.source(line)
        return name in _WARNINGS and not is_broadcast

    # Words

    def _fault(self, kind: str, line: int, *sentences: str) -> Fault:
        text = " ".join(filter(None, sentences))
        return Fault(kind, line, text[0].upper() + text[1:], self.source(line))

    def _thread(self, rank: int, block: int | None = None) -> str:
        whose = "" if block is None else f" of block {_place(block, self.grid)}"
        return f"thread {_place(rank, self.block)}{whose}"

    def _verb(self, site: int) -> str:
        event = self.sites[site].event
        return (
            "reads" if event in _READS else "writes" if event in _WRITES else "atomically updates"
        )

    def _index(self, finding: Finding) -> tuple[int, int]:
        """Return the element's index, and the number of elements."""
        array = self.watched[finding.region]
        itemsize = array.itemsize or finding.size
        index = (finding.offset + array.origin - array.first) // itemsize
        return index, (array.addresses.stop - array.first) // itemsize

    def _element(self, finding: Finding) -> str:
        array, (index, _) = self.watched[finding.region], self._index(finding)
        if array.shape == () and not index:
            return f"`{array.name}`"
        inner = (array.shape or ())[1:]
        stray, from_end = divmod(finding.subscript, AXES)
        axis = max(len(inner) + 1 - from_end, 0) if from_end else 0
        row, rest = divmod(index - stray * math.prod(inner[axis:]), math.prod(inner))
        indices = [row, *map(int, np.unravel_index(rest, inner) if inner else ())]
        indices[axis] += stray
        return f"`{array.name}{''.join(f'[{each}]' for each in indices)}`"

    def _deed(self, finding: Finding) -> str:
        return f"{self._thread(finding.rank, finding.block)} {self._verb(finding.site)}"

    def _others(self, group: Sequence[Finding], shown: Finding) -> str:
        """Name the arrays and lines that the example leaves out."""
        arrays = (each for each in group if each.problem != Problem.STRAY)
        names = {
            f"`{self.watched[each.region].name}`" for each in arrays if each.region != shown.region
        }
        lines = {line for each in group for line in self._lines(each)} - {*self._lines(shown)}
        parts = [f"with {listed(sorted(names), 'and')}"] if names else []
        parts += (
            [f"on line{'s' * (len(lines) > 1)} {listed(sorted(lines), 'and')}"] if lines else []
        )
        return f"The same happens {' and '.join(parts)}." if parts else ""

    def _warning(self, line: int, name: str, text: str) -> Fault:
        kind, advice = _WARNINGS[name]
        event = "this has no effect" if kind == "no-effect" else text.replace("'", "`")
        return self._fault(kind, line, f"{event}.", advice)

    def _ending(self, finding: Finding) -> Fault:
        thread, line = self._thread(finding.rank, finding.block), self._line(finding)
        if finding.problem == Problem.STACK_OVERFLOW:
            event = f"{thread} overflows its stack, as this function is called again and again."
            return self._fault("stack-overflow", line, event, "End the recursion, or use a loop.")
        return self._fault(
            "endless",
            line,
            f"The kernel does not end: {thread} keeps looping here. See that each turn changes",
            "what the condition tests, and that it can turn false without a later block's help.",
            "If the loop is only very long, check it on smaller arrays.",
        )

    def _outside(self, group: Sequence[Finding]) -> Fault:
        # A write does the more harm, so it is the example.
        first = min(group, key=lambda each: self.sites[each.site].event in _READS)
        threads = max(each.threads for each in group)
        often = f"At least {threads:,} threads go wrong here." if threads > 1 else ""
        if first.problem == Problem.STRAY:
            what = f"the address {first.offset % 2**64:#x}, which is in no array of the kernel's."
            advice = "The pointer is null, was never set, or points to another thread's variable."
        elif first.problem == Problem.MISALIGNED:
            what = f"{first.size} bytes at once at {self._element(first)}, which is misaligned."
            advice = f"A GPU stops with an error unless the address is a multiple of {first.size}."
        else:
            what, advice = self._overrun(first)
        sentences = f"{self._deed(first)} {what}", often, self._others(group, first), advice
        return self._fault("out-of-bounds", self._line(first), *sentences)

    def _overrun(self, finding: Finding) -> tuple[str, str]:
        array, (index, count) = self.watched[finding.region], self._index(finding)
        element, size = self._element(finding), plural(count, "element")
        if array.shape and len(array.shape) > 1:
            size = f"{' × '.join(map(str, array.shape))} elements"
        if finding.subscript:
            index = finding.subscript // AXES
        elif 0 <= index < count:
            element = f"{finding.size} bytes from {element} on"
        if index in _WRAPPED:
            advice = "`threadIdx` and its kin are unsigned, so an index below 0 wraps round."
        elif index < 0:
            advice = "Treat the first threads apart, as they have no earlier neighbour."
        elif array.dynamic:
            advice = f"Its size is the launch's `shared_mem`, in bytes: now {len(array.addresses)}."
        elif array.space == Space.GLOBAL:
            advice = "A GPU would use other data's memory. Guard the index, as in `if (i < n)`."
        else:
            advice = "A GPU would use other data's memory. Guard the index, or enlarge the array."
        return f"{element}, but `{array.name}` has {size}.", advice

    def _both_write(self, race: Finding) -> bool:
        return all(self.sites[site].event in _WRITES for site in (race.site, race.other_site))

    def _race(self, group: Sequence[Finding]) -> Fault:
        # The widest race needs the strongest remedy.
        race = max(group, key=lambda each: (each.problem, self._both_write(each)))
        line, other_line = (self.sites[site].line for site in (race.site, race.other_site))
        across = race.problem == Problem.RACE_IN_GRID
        one = f"{self._thread(race.other_rank, race.other_block)} {self._verb(race.other_site)}"
        two = f"{self._thread(race.rank, race.block if across else None)} {self._verb(race.site)}"
        where = ("", " too") if line == other_line and self._both_write(race) else ("", "")
        if line != other_line:
            where = f" on line {other_line}", f" on line {line}"
        event = f"{one} {self._element(race)}{where[0]}, and {two} it{where[1]}."
        advice = self._remedy(race, group)
        if any(site.event in (Event.COMPARE, Event.REPLACE) for site in self.sites):
            advice += " A lock or a flag needs `__threadfence()` before it is released."
        return self._fault("race", self._line(race), event, self._others(group, race), advice)

    def _remedy(self, race: Finding, group: Sequence[Finding]) -> str:
        one, two = self.sites[race.site], self.sites[race.other_site]
        if min(one.event, two.event) >= Event.UPDATE:
            return (
                "A function that ends in `_block` is atomic only within a block. Drop the ending."
            )
        if self._both_write(race) and one.line == two.line:
            cause = "Nothing orders them, so a GPU keeps either value"
            sites = (self.sites[each.site] for each in group if each.region == race.region)
            if any(site.event in _READS and site.line <= one.line for site in sites):
                return f"{cause}, and an update such as `+=` can be lost. Use `atomicAdd`."
            return f"{cause}. Let one thread write it, or give each an element of its own."
        if race.problem == Problem.RACE_IN_GRID:
            return (
                "Blocks run in any order, and `__syncthreads()` does not reach across them. Write "
                "to another array, or split the work into two launches."
            )
        cause, barrier = "Either can come first on a GPU.", "`__syncthreads()`"
        if race.problem == Problem.RACE_IN_WARP:
            cause = "They are in one warp, but a warp need not move in lockstep."
            barrier = f"`__syncwarp()` or {barrier}"
        first, last = sorted((one.line, two.line))
        if any(site.event == Event.WAIT and first < site.line < last for site in self.sites):
            return (
                f"{cause} What lies between these lines does not order them. If they are in a "
                f"loop, put {barrier} at its end too, before the next turn's writes."
            )
        if first != last:
            return f"{cause} Put {barrier} between the two."
        return (
            f"{cause} Put {barrier} between the loop's turns, if there is a loop. If that is not "
            "enough, read into a variable, wait at a barrier, and then write."
        )

    def _undefined(self, finding: Finding) -> Fault:
        thread = self._thread(finding.rank, finding.block)
        return self._fault(
            "uninitialized",
            self._line(finding),
            f"{thread} takes the value of lane {finding.offset},",
            "which has returned, is not in the mask or does not exist. That value is undefined on",
            "a GPU, and the result depends on it. Keep all 32 lanes in the shuffle, and let the",
            "spare ones bring a neutral value, such as 0 for a sum.",
        )

    def _unwritten(self, group: Sequence[Finding]) -> Fault:
        first = group[0]
        returns = any(site.event == Event.RETURN for site in self.sites)
        return self._fault(
            "uninitialized",
            self._line(first),
            f"{self._deed(first)} {self._element(first)}, which no thread in its block wrote.",
            self._others(group, first),
            "Shared memory starts with whatever was left there. Write each element that is read, "
            "with a 0 if there is no data for it, and then call `__syncthreads()`.",
            "A thread that has left by `return` writes nothing." if returns else "",
        )

    def _absence(self, finding: Finding) -> Fault:
        one, other = self._thread(finding.rank, finding.block), self._thread(finding.other_rank)
        line, other_line = (self.sites[site].line for site in (finding.site, finding.other_site))
        mask = f"{finding.offset:#010x}"
        advice = "Move it out of the branch or loop, to where all the block's threads reach it."
        if finding.problem == Problem.NOT_IN_MASK:
            event = f"{one} calls a warp function with the mask {mask}, which leaves out its lane."
            advice = "Keep it from the call, or set its bit."
        elif finding.problem == Problem.LANE_MISSING:
            event = f"{one} calls a warp function with the mask {mask}, but {other} never joins it."
            advice = "Call it outside the branch, or pass a mask of only the lanes that come."
        elif finding.problem == Problem.BARRIER_SKIPPED:
            event = f"{one} waits at this barrier, but {other} goes past it."
            advice += " Only a thread that has left by `return` may stay away."
        elif line == other_line:
            event = f"{one} and {other} reach a barrier here in different turns, calls or branches."
        else:
            event = (
                f"{one} waits on line {line}, and {other} at another barrier on line {other_line}."
            )
        danger = "A GPU may hang, or go on with wrong values."
        return self._fault("barrier", self._line(finding), event, danger, advice)
