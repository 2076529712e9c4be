"""Records a run, and explains its memory: the lines, the parts of the peak, and what leaks."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from traceback import walk_tb
from typing import Any

import numpy as np

from nbgpu.analysis import leaks, parts
from nbgpu.analysis.curves import named_levels
from nbgpu.analysis.ledger import PROCESS, Key, Ledger
from nbgpu.analysis.replay import LineMemory, Replay
from nbgpu.analysis.wording import left_out
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.landmarks import FORWARD
from nbgpu.frameworks.out_of_memory import ran_out, requested
from nbgpu.frameworks.pools import PeakWatch, Pooled, PoolStats
from nbgpu.holders.paths import path_to
from nbgpu.memory.change import FailedRequest, MemoryChange
from nbgpu.memory.detail import Detail
from nbgpu.memory.process import room_on
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.record.recorder import recording
from nbgpu.record.recording import Recording
from nbgpu.record.source import Line
from nbgpu.record.stacks import users_frame
from nbgpu.units import MIB

_MOST_STEPS = 8  # that are searched for a leak
_SEARCH_S = 1.0  # for what holds a leak
_SAME_PEAK = 0.99
_NOTICEABLE = 16 * MIB  # in the resident set
_RESIDENT = PROCESS, CPU
_NO_POOL = "No library with a memory pool used the GPU."


def _detailed_steps(run: Recording) -> list[int]:
    """Return the steps that lay wholly in windows, counted from 0."""
    ends = run.step_ends
    starts = np.append(0, ends[:-1])[: len(ends)]
    return np.flatnonzero(run.windows.within(starts, ends) > 0.99 * (ends - starts)).tolist()


class ByLine:
    """Follows a `with` block or, given the `namespace` that it runs in, a magic's cell."""

    def __init__(
        self,
        follow: Collection[str] = (),
        namespace: Mapping[str, Any] | None = None,
        steps: range | None = None,
    ) -> None:
        self._follow, self._namespace, self._steps = follow, namespace, steps
        self._detail: Detail | None = None

    def again(self) -> "ByLine":
        """Return one for another run, which holds nothing of this one."""
        return ByLine(self._follow, self._namespace, self._steps)

    def start(
        self,
        stack: ExitStack,
        pools: Iterable[PoolStats],
        watches: Callable[[], Mapping[Pooled, PeakWatch | None]],
        *,
        on_host: bool,
    ) -> None:
        self._run = stack.enter_context(
            recording(memory=True, follow=self._follow, steps=self._steps)
        )
        self._detail = Detail(self._run, pools, watches, on_host=on_host)
        self._run.subscribe(self._detail)
        stack.callback(self._detail.finish)
        self._watches = watches
        self._variables = self._namespace or users_frame().f_globals
        if self._namespace is None:
            self._run.start(users_frame())

    def sample(self, pools: Iterable[PoolStats]) -> None:
        if detail := self._detail:
            detail.sample(pools)

    def stop(self) -> None:
        self._run.stop_following()

    def _on_host(self) -> list[Key]:
        """Return the host's pools if the run used any, and else the whole process."""
        assert self._detail
        start = self._detail.start
        pools = {key: size for key, size in start.items() if key[1] == CPU and key[0] != PROCESS}
        used = Replay(pools, self._facts).used
        return [key for key in pools if key in used or start[key]] if used else [_RESIDENT]

    def replay(self, ledger: Ledger, keys: Collection[Key]) -> list[Key]:
        """Tell the ledger what the allocations show. Return the pools that the result counts."""
        assert self._detail
        detail, start = self._detail, self._detail.start
        self._facts, self._process = detail.facts(), None
        if _RESIDENT in start:
            self._process = Replay({_RESIDENT: start[_RESIDENT]}, self._facts)
            keys = [*(key for key in keys if key[1] != CPU), *self._on_host()]
        self._keys = [key for key in keys if key[0] != PROCESS or key == _RESIDENT]
        self._replay = replay = Replay({key: start.get(key, 0) for key in self._keys}, self._facts)
        for key in self._keys:
            if key not in ledger:  # PyTorch has no counters on the host
                ledger.open(PoolStats(*key, start[key], None))
                ledger.read([PoolStats(*key, replay.pools[key], None)])
        if all(watch.exact for watch in self._watches().values() if watch and watch.lists):
            ledger.reach(replay.highest)
            listed = {key for key in self._keys if key[0] in detail.listed}
            ledger.replayed(listed - replay.estimated if detail.whole else ())
        return list(keys)

    def explain(
        self, change: MemoryChange, devices: Sequence[DeviceMemory], error: BaseException | None
    ) -> MemoryChange:
        """Add to a result all that needs the lines."""
        assert self._detail
        run, replay, peak = self._run.recording, self._replay, change.peak
        change = replace(change, notes=(*change.notes, *left_out(run)), failed=self._failed(error))
        if not self._keys or peak is None:
            return replace(change, notes=(*change.notes, _NO_POOL))
        if len(run.step_ends) > (run.step_kind == FORWARD):
            change = self._with_growth(replace(change, steps=len(run.step_ends)), devices)
        index = replay.peak_index(in_detail=True)
        leaked = change.kept * 2 >= peak - replay.levels[index]
        rest = change.leak.role if change.leak and leaked else parts.OTHER
        live = parts.live_at(replay, index, peak, run.tensors, rest)
        change = replace(
            change,
            lines=self._lines(),
            at_peak=tuple(live),
            roles=parts.by_role(live),
            layers=parts.by_layer(replay, index, run.layers),
            detailed=None if self._detail.whole else tuple(s + 1 for s in _detailed_steps(run)),
            curve=replay.curve(),
            trains=replay.trains,
        )
        # A later step can be higher by some rounding. The detail still tells of the peak.
        if change.growth or replay.levels[index] < _SAME_PEAK * peak:
            index = replay.peak_index(in_detail=False)
        if replay.levels[index] < _SAME_PEAK * peak:
            return change
        at = replay.contexts[index]
        step = at.step + 1 if at.step < (change.steps or 0) else None
        return replace(change, line=at.line, phase=at.place.phase if at.detail else None, step=step)

    @property
    def looks_up(self) -> bool:
        """Whether the run has called an embedding."""
        return "Embedding" in self._run.recording.layers.values()

    def levels(self, device: str) -> dict[Hashable, int]:
        """Return a device's level after each allocation, by a name that other runs give it too."""
        assert self._detail
        start = {key: self._detail.start.get(key, 0) for key in self._keys if key[1] == device}
        alone = len(start) == len(self._keys)
        return named_levels(self._replay if alone else Replay(start, self._facts))

    def _failed(self, error: BaseException | None) -> FailedRequest | None:
        """Return the request behind an out-of-memory error, at the user's innermost line."""
        if error is None or not ran_out(error):
            return None
        for frame, number in reversed(list(walk_tb(error.__traceback__))):
            code = self._run.recorder.reader.code(frame.f_code, frame.f_globals.get("__name__"))
            if code.own is not None:
                return FailedRequest(requested(error), **code.own[number]._asdict())
        return None

    def _lines(self) -> tuple[LineMemory, ...]:
        """Return the block's own lines in order, then those of other cells and files."""
        run, replay, process = self._run.recording, self._replay, self._process
        hits: Counter[Line] = Counter()
        for place, count in zip(run.places, run.hits, strict=True):
            hits.update(dict.fromkeys(place.lines[-1:], count))
        files = list(dict.fromkeys(line.file for line in replay.peaks))
        return tuple(
            LineMemory(
                **line._asdict(),
                hits=max(1, hits[line]),
                delta=replay.deltas[line],
                peak=replay.peaks[line],
                process_delta=process.deltas[line] if process else None,
            )
            for line in sorted(replay.peaks, key=lambda line: (files.index(line.file), line.number))
        )

    def _went_on(self, growth: int, detailed: int, steps: int) -> bool:
        """On the host, only the end and the resident set show what came after the detail."""
        assert self._detail
        replay, expected = self._replay, growth * (steps - detailed)
        then = max(i for i, each in enumerate(replay.contexts) if each.detail)
        if expected < 4 * _NOTICEABLE or replay.levels[-1] - replay.levels[then] > expected / 4:
            return True
        sizes = [floor.size for floor in self._detail.floors([_RESIDENT])]
        return sizes[-1] - min(sizes) > expected / 4

    def _with_growth(self, change: MemoryChange, devices: Sequence[DeviceMemory]) -> MemoryChange:
        assert self._detail and change.steps
        detail, replay, library = self._detail, self._replay, self._keys[0][0]
        detailed = _detailed_steps(self._run.recording)
        steps = [step for step in detailed if step >= leaks.WARM_UP]
        # In a window's first step, it is unknown which line made what the step frees.
        later = [step for step in steps if step - 1 in detailed]
        steps = later if len(later) > 1 else steps
        found, floors = leaks.cause(replay, steps[-_MOST_STEPS:]), detail.floors(self._keys)
        growth, whole_run = leaks.growth(found, floors, listed=library in detail.listed)
        is_noise = library == PROCESS and growth * change.steps < _NOTICEABLE
        unread = growth and not floors and _RESIDENT in detail.start
        if is_noise or (unread and not self._went_on(growth, steps[-1] + 1, change.steps)):
            growth = 0
        change = replace(change, growth=growth, floors=tuple(floor[:2] for floor in floors))
        if not growth:
            return change
        device = max(change.devices, key=lambda each: each.delta)
        reading = next(each for each in devices if each.uuid == device.uuid)
        room = room_on(reading, device.start + device.delta, device.libraries)
        first = (
            level for level, at in zip(replay.levels, replay.contexts, strict=True) if not at.step
        )
        steps_left = max(0, room.size - device.peak) // growth if room else None
        leak = leaks.Leak(steps_left=steps_left, first_peak=max(first), whole_run=whole_run)
        if found and (made := found.block.made):
            leak = replace(
                leak,
                line=made.line,
                layer=made.layer,
                role=parts.role_of(found.block, replay),
                holder=path_to(found.addresses, device.uuid, self._variables, _SEARCH_S),
                concatenates=found.concatenates,
            )
        return replace(change, leak=leak)
