"""Who holds the memory, what freeing gave back, and the hint after running out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from nbgpu.frameworks.arrays import ACTIVATIONS, OTHER, ROLES
from nbgpu.frameworks.base import CPU
from nbgpu.holders import FreedMemory, Holder, MemoryHolders
from nbgpu.holders.leftovers import EARLIER, LAST
from nbgpu.holders.results import Kind
from nbgpu.holders.roots import REGISTRIES
from nbgpu.holders.shortage import Shortage
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.blocks import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    Badge,
    Bar,
    Blocks,
    Cell,
    Code,
    Paragraph,
    Strong,
    Table,
)
from nbgpu.report.memory import title
from nbgpu.result import layout
from nbgpu.units import GIB, MIB, format_size, plain, plural, quoted

_ROWS = 20
_NOTICEABLE = 64 * MIB
_NAME_WIDTH, _SOURCE_WIDTH = 48, 64
_COLOURS = dict(zip(ROLES, (BLUE, GREEN, PINK, ORANGE, GREY), strict=True))  # as in `changes`
_TEMPORARY = "temporaries"
_WHAT = {
    Kind.LEFTOVER: "no variable holds it",
    Kind.GARBAGE: "garbage",
    Kind.STRAY: "no variable reaches them",
}
# Locals in which a library piles results up, by function and name, and how to stop it.
_PILES = {
    ("evaluation_loop", "all_preds"): "The Trainer keeps every batch's predictions on the GPU: "
    "set `eval_accumulation_steps`, or shrink them with `preprocess_logits_for_metrics`."
}


def _some(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(plain(name, _SOURCE_WIDTH) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _size(holder: Holder) -> str:
    return f"{'at least ' * bool(holder.unsized)}{format_size(holder.size)}"


def _by_role(holders: Iterable[Holder]) -> Counter[str]:
    return sum((Counter(dict(holder.roles)) for holder in holders), Counter[str]())


def _split(sizes: Counter[str]) -> list[tuple[str, str]]:
    """Return each role that matters with its words, or nothing if no role is known."""
    large = {role: size for role, size in sizes.most_common() if size > sizes.total() // 1000}
    known = large.keys() - {OTHER, _TEMPORARY}
    return [(role, f"{role} {format_size(size)}") for role, size in large.items() if known]


def _what(holder: Holder) -> str:
    parts = [_WHAT.get(holder.kind) or plain(holder.type, _NAME_WIDTH)]
    if holder.kind is Kind.MODULE and holder.type != "module":
        parts[0] += " in a module"
    if holder.allocations > 1:
        parts.append(plural(holder.allocations, "array"))
    what = ", ".join(parts)
    if roles := _split(_by_role([holder])):
        what += f": {', '.join(words if roles[1:] else role for role, words in roles)}"
    if holder.shared and holder.kind is Kind.VARIABLE:
        shares = "shares another" if holder.size else "shares"
        what += f"; {shares} {format_size(holder.shared)} with {_some(holder.shared_with)}"
    return what


def _where(holders: Iterable[Holder]) -> str:
    return ", ".join(map(title, sorted({label for each in holders for label in each.devices})))


def _name(holder: Holder) -> str:
    if holder.function:
        return f"{quoted(holder.name, _NAME_WIDTH)} in {plain(holder.function, _NAME_WIDTH)}()"
    return (plain if holder.kind in _WHAT else quoted)(holder.name, _NAME_WIDTH)


def _largest(holders: Sequence[Holder]) -> str:
    """Name the first few, unless they are nothing beside the first."""

    def sized(holder: Holder) -> str:
        mostly_graph = bool(holder.function) and _by_role([holder])[ACTIVATIONS] > holder.size / 2
        return f"{_name(holder)} {_size(holder)}{' with its graph' * mostly_graph}"

    return ", ".join(sized(each) for each in holders[:3] if each.size > holders[0].size // 1000)


def _pile(found: MemoryHolders) -> str:
    return next((_PILES.get((h.function.rpartition(".")[2], h.name), "") for h in found.locals), "")


def _causes(found: MemoryHolders) -> Iterator[str]:
    """Explain the holders that no `del` reaches."""
    if found.locals:
        yield f"The traceback's largest locals: {_largest(found.locals)}. {_pile(found)}".strip()
    if dead := [holder for holder in found if holder.kind is Kind.GARBAGE]:
        size, kind = sum(holder.size for holder in dead), quoted(dead[0].type, _NAME_WIDTH)
        yield (
            f"Garbage held {format_size(size)}: dead {kind} objects in reference cycles, which "
            "Python collects only now and then. They are collected now. Break the cycle or call "
            "`gc.collect()` in the loop, or they will pile up again."
        )
    if stray := next((holder for holder in found if holder.kind is Kind.STRAY), None):
        kind = plain(stray.type, _NAME_WIDTH)
        listing = f"[o for o in gc.get_objects() if type(o).__name__ == {kind!r}]"
        yield (
            f"Something other than a variable keeps those {quoted(kind)} objects: a library, a "
            "running function, or a hook on an autograd graph that refers back to them. Remove "
            f"such a hook by its handle, or give it a weak reference. {quoted(listing)} lists them."
        )
    for module, advice in REGISTRIES.items():
        if any(each.kind is Kind.MODULE and each.name.startswith(module) for each in found):
            yield advice


def _promise(found: MemoryHolders) -> Iterator[str]:
    """Say what freeing would give back, and what keeps the rest."""
    if found.freeable >= MIB:
        amount = f"{'about' if found.certain else 'at most'} {format_size(found.freeable)}"
        source = "" if found.leftovers else ", all of it from the pools' caches"
        yield f"`%gpumem free` would return {amount}{source}."
    reusable = min(found.stuck, found.leftovers - found.freeable)
    if reusable >= max(MIB, found.freeable // 100):
        yield f"`%gpumem free` would leave {format_size(reusable)} in a pool, for new arrays."
    for pin in found.pins[:2]:
        # Every pool has some slack, so only a large part of the whole is worth a line.
        if pin.stuck >= max(_NOTICEABLE, found.total // 10):
            who = quoted(pin.name, _NAME_WIDTH) if pin.name else "Untraced memory"
            yield (
                f"{who} pins {format_size(pin.stuck)} of a pool's free space: its "
                f"{format_size(pin.size)} is cut from blocks of {format_size(pin.size + pin.stuck)}"
                " in all, which can only go back whole."
            )


def _remarks(found: MemoryHolders) -> Iterator[str]:
    name = found.name and plain(found.name, _NAME_WIDTH)
    if not found.holders and not found.unfinished and not found.failures:
        subject = f"{quoted(name)} was not" if name else "No variable was"
        yield f"{subject} seen to hold device memory."
    if name and (aliases := [part.name for part in found if not part.size]):
        yield f"The same memory is also reached through {_some(aliases, 4)}."
    if found.weights_reached:
        yield (
            f"Not counted: {format_size(found.weights_reached)} of a model's weights and "
            "gradients, which its autograd graph also keeps alive."
        )
    if any(holder.unsized for holder in found):
        yield (
            "Not counted: tensors that a graph saved through hooks, as a checkpoint's does, or "
            "that have changed in place. PyTorch shows their size from version 2.10."
        )
    longer = quoted(f"%gpumem vars {f'{name} ' if name else ''}--budget 1m") + " looks for longer."
    if found.unfinished:
        yield f"Stopped early in {_some(found.unfinished)}, so there may be more. {longer}"
    elif not found.sharing_complete:
        yield f"Others may share this memory, and keep it alive after a `del`. {longer}"
    for library, why in found.failures:
        yield f"The arrays of {library} could not be searched: {plain(why, 200)}"
    yield from _causes(found)
    if found.elsewhere >= MIB:
        yield (
            f"{format_size(found.elsewhere)} more is in use where no Python object was seen to "
            "reach it, as in a library's workspace."
        )
    yield from _promise(found)


def _headline(found: MemoryHolders) -> Paragraph:
    size = f"{'at least ' * any(each.unsized for each in found)}{format_size(found.total)}"
    if found.name:
        start = f"{quoted(found.name, _NAME_WIDTH)} holds {size} on {_where(found)}."
    else:
        share = "all" if found[0].size == found.total else f"{100 * found[0].size // found.total}%"
        start = f"Found {size} on {_where(found)}, {share} of it held by {_name(found[0])}."
    roles = _split(_by_role(found))
    badges = (Badge(w + ("." if r == roles[-1][0] else ","), _COLOURS[r]) for r, w in roles)
    return Paragraph(Strong(start), "By role:" * bool(roles), *badges)


def _table(found: MemoryHolders) -> Table:
    holders = [each for each in found if each.size or not found.name]
    rows: list[list[Cell]] = []
    for holder in holders:
        name = holder.name if holder.kind in _WHAT else Code(holder.name)
        bar = Bar([(size / found[0].size, _COLOURS[role]) for role, size in holder.roles])
        where = "" if _where([holder]) == _where(found) else f", on {_where([holder])}"
        rows.append([name, _size(holder), bar, _what(holder) + where])
    rest = holders[_ROWS:]
    more = f"{len(rest):,} smaller: {format_size(sum(each.size for each in rest))}"
    header = "Part" if found.name else "Held by", "Size", "", "What"
    return Table(header, rows, right=[1], shown=_ROWS, more=more)


@layout.register
def _(found: MemoryHolders) -> Blocks:
    if found.holders:
        yield from (_headline(found), _table(found))
    yield from map(Paragraph, _remarks(found))


def _freed_lines(freed: FreedMemory) -> Iterator[str]:
    if not freed.measured:
        room = [f"{title(d.label)} has {format_size(d.free)} free." for d in freed.usage if d.free]
        yield " ".join(["Memory was too short to measure what came back.", *room])
    elif freed.returned:
        mine = [device for device in freed.usage if device.own != 0] or freed.usage
        room = [f"{title(d.label)} has {format_size(d.free)} free." for d in mine if d.free]
        yield " ".join([f"Returned {format_size(freed.returned)}.", *room])
    elif freed.reusable:
        yield f"Freed {format_size(freed.reusable)}, which its library keeps for new arrays."
    elif freed.holders:
        yield f"Nothing came back. Largest holders: {_largest(freed.holders.holders)}."
        yield from _causes(freed.holders)
    else:
        yield "Nothing came back. `%gpumem vars` shows the variables that you could `del`."
    if freed.cached >= MIB:
        yield f"A pool keeps {format_size(freed.cached)} that it cannot return, but will reuse."
    if freed.cached >= GIB and freed.returned:
        yield "`%gpumem vars` names any variable that pins it."
    if freed.outputs_dropped:
        yield f"Dropped {plural(freed.outputs_dropped, 'cached output')} (`Out`, `_`)."
    if freed.traceback_dropped:
        yield "Dropped the last traceback, so `%debug` is gone for that error."


@layout.register
def _(freed: FreedMemory) -> Blocks:
    return map(Paragraph, _freed_lines(freed))


def _request(shortage: Shortage) -> str:
    """Say what failed and where: in a library's line if there is one, under the user's."""
    lines = filter(None, (shortage.place.library, *shortage.place.lines[-1:]))
    size = f" for {format_size(shortage.requested)}" if shortage.requested else ""
    where = ", under ".join(line.described for line in lines)
    return f"A request{size} failed{f' at {where}' if where else ''}." if size or where else ""


def _obstacles(shortage: Shortage) -> Iterator[str]:
    """Explain a failure with memory to spare."""
    if shortage.limit:
        yield (
            f"The binding's `--limit` caps each library's pool at {format_size(shortage.limit)}, "
            "whatever the GPU has free. Run your `%gpu` line again with a higher one, or none."
        )
    elif cap := shortage.pool.cap:
        yield f"The library caps its pool at {format_size(cap)}, whatever the GPU has free."
    if shortage.requested and (cached := shortage.pool.cached or 0) > shortage.requested:
        yield f"The pool is fragmented: its free {format_size(cached)} had no piece large enough."


def _in_use(shortage: Shortage) -> str:
    """Split what was in use at the failure, if more is known of it than its sum."""
    found, now = shortage.holders, sum(device.in_use or 0 for device in shortage.devices)
    sizes = _by_role(found)
    in_locals = _by_role(each for each in found if each.name == LAST)[OTHER]
    sizes[OTHER] += found.elsewhere - in_locals
    # What no local held, such as an operator's scratch space, went with the error.
    sizes[_TEMPORARY] = in_locals + max(0, (shortage.pool.in_use or 0) - now)
    roles = ", ".join(words for _, words in _split(sizes))
    return roles and f"In use: {roles}."


def _occupancy(device: DeviceMemory) -> str:
    if device.used is None:
        return f"{title(device.label)} gives no reading."
    start = f"{title(device.label)} has {format_size(device.free)} free"
    start += f" of {format_size(device.total)}"
    if device.own is None:
        return f"{start}; the driver does not say how much of the rest is this kernel's."
    others = "other processes" if device.uuid == CPU else "other users and processes"
    return (
        f"{start}: this kernel holds {format_size(device.own)}, "
        f"{others} {format_size(device.others)}."
    )


def _remedies(shortage: Shortage) -> Iterator[str]:
    found = shortage.holders
    if found.freeable < MIB and found.leftovers < MIB:
        if any(device.uuid == CPU for device in shortage.devices):
            yield "Only arrays are counted. `%gpumem free` drops all that the traceback holds."
        elif found.elsewhere >= MIB or found.unfinished or found.failures:
            yield "Not all that is in use could be traced. `%gpumem free` may return some of it."
        else:
            yield "`%gpumem free` would return nothing."
    yield from _promise(found)
    # No smaller size helps against what has piled up.
    piled = (h.name == EARLIER or h.kind in (Kind.GARBAGE, Kind.STRAY) for h in found.holders[:1])
    if not any(piled) and not _pile(found):
        yield "`%%gpumem --fit NAME` finds the largest batch size, or other variable, that fits."


@layout.register
def _(shortage: Shortage) -> Blocks:
    found = shortage.holders
    largest = f"Largest holders: {_largest(found.holders)}." if found.total else ""
    held = [[_in_use(shortage), largest], *([line] for line in _causes(found))]
    room = [[*map(_occupancy, shortage.devices)], [_request(shortage)]]
    crowded = any((device.others or 0) > (device.own or 0) for device in shortage.devices)
    lines = [[line] for line in _obstacles(shortage)] + (room + held if crowded else held + room)
    (answer, *rest), *others = filter(None, ([*filter(None, line)] for line in lines))
    yield Paragraph(Strong(answer), *rest, stripe=ORANGE)
    yield from (Paragraph(*line, stripe=ORANGE) for line in (*others, _remedies(shortage)))
