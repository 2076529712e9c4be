"""Who holds the memory, what freeing gave back, and the hint after running out."""

import html
from collections.abc import Iterable, Sequence

from nbgpu.frameworks.arrays import OTHER, ROLES
from nbgpu.frameworks.base import CPU
from nbgpu.holders import FreedMemory, Holder, MemoryHolders
from nbgpu.holders.roots import REGISTRIES
from nbgpu.holders.shortage import Shortage
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report import markup
from nbgpu.report.markup import Html, plain, plural
from nbgpu.report.memory import title
from nbgpu.result import as_html, as_text
from nbgpu.units import GIB, MIB, format_size

_ROWS = 20
_NOTICEABLE = 64 * MIB
_NAME_WIDTH = 48
_HEADER = ("Held by", "Size", "Where", "What")
_PAINTS = dict(
    zip(ROLES, (markup.BLUE, markup.SKY, markup.GREEN, markup.ORANGE, markup.GREY), strict=True)
)


def _some(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(plain(name, _NAME_WIDTH) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _what(holder: Holder) -> str:
    parts = [plain(holder.type or "no variable holds it", _NAME_WIDTH)]
    if holder.in_module and holder.type != "module":
        parts[0] += " in a module"
    if holder.allocations > 1:
        parts.append(plural(holder.allocations, "array"))
    if holder.in_graph and not holder.roles:
        parts.append(f"{format_size(holder.in_graph)} in an autograd graph")
    if holder.shared and not holder.leftover and not holder.in_module:
        shares = "shares another" if holder.size else "shares"
        parts.append(f"{shares} {format_size(holder.shared)} with {_some(holder.shared_with)}")
    return ", ".join(parts)


def _row(holder: Holder) -> tuple[str, str, str, str]:
    where = ", ".join(map(title, holder.devices))
    return plain(holder.name, _NAME_WIDTH), format_size(holder.size), where, _what(holder)


def _promise(found: MemoryHolders) -> Iterable[str]:
    """Say what freeing would give back, and what keeps the rest."""
    if found.freeable >= MIB:
        amount = f"{'about' if found.certain else 'at most'} {format_size(found.freeable)}"
        source = "" if found.leftovers else ", all of it from the pools' caches"
        yield f"`%gpumem free` would return {amount}{source}."
    if (reusable := min(found.stuck, found.leftovers - found.freeable)) >= MIB:
        yield f"`%gpumem free` would leave {format_size(reusable)} in a pool, for new arrays."
    for pin in found.pins[:2]:
        # Every pool has some slack, so only a large part of the whole is worth a line.
        if pin.stuck >= max(_NOTICEABLE, found.total // 10):
            who = f"`{plain(pin.name, _NAME_WIDTH)}`" if pin.name else "Untraced memory"
            yield (
                f"{who} pins {format_size(pin.stuck)} of a pool: it uses {format_size(pin.size)} "
                "of a larger block, which can only go back whole."
            )


def _remarks(found: MemoryHolders) -> Iterable[str]:
    name = found.name and plain(found.name, _NAME_WIDTH)
    if not found.holders and not found.unfinished and not found.failures:
        yield (
            f"`{name}` was not seen to hold device memory."
            if name
            else "No variable was seen to hold device memory."
        )
    if rest := found.holders[_ROWS:]:
        size = format_size(sum(holder.size for holder in rest))
        noun = "smaller part" if name else "smaller holder"
        yield f"{plural(len(rest), noun)} not shown: {size}."
    if found.weights_reached:
        yield (
            f"Not counted: {format_size(found.weights_reached)} of a model's weights and "
            "gradients, which its autograd graph also keeps alive."
        )
    longer = f"`%gpumem vars {name + ' ' if name else ''}--budget 1m` looks for longer."
    if found.unfinished:
        yield f"Stopped early in {_some(found.unfinished)}, so there may be more. {longer}"
    elif not found.sharing_complete:
        yield f"Others may share this memory, and keep it alive after a `del`. {longer}"
    for library, why in found.failures:
        yield f"The arrays of {library} could not be searched: {plain(why, 200)}"
    for module, advice in REGISTRIES.items():
        if any(holder.in_module and holder.name.startswith(module) for holder in found):
            yield advice
    if found.elsewhere >= MIB:
        yield (
            f"{format_size(found.elsewhere)} more is in use where nothing was seen to reach it: "
            "in a library's workspace or uncollected garbage, say."
        )
    yield from _promise(found)


def _part_rows(found: MemoryHolders) -> list[list[str]]:
    """Return a header and a row for each part, with a column for each role, and their sum."""
    totals = {role: sum(dict(part.roles).get(role, 0) for part in found) for role in ROLES}
    least = {OTHER: found.total // 1000}  # a few scalars are not worth a column
    roles = [role for role in ROLES if totals[role] > least.get(role, 0)]
    roles = [] if roles == [OTHER] else roles
    several = len({device for part in found for device in part.devices}) > 1

    def row(name: str, size: int, by_role: dict[str, int], what: str) -> list[str]:
        cells = [format_size(by_role[role]) if role in by_role else "" for role in roles]
        return [plain(name, _NAME_WIDTH), format_size(size), *cells, what]

    def where(parts: Iterable[Holder]) -> str:
        return ", ".join(map(title, sorted({device for part in parts for device in part.devices})))

    rows = [["Part", "Size", *(role.capitalize() for role in roles), "What"]]
    for part in found.holders[:_ROWS]:
        what = _what(part) + (f", on {where([part])}" if several else "")
        rows.append(row(part.name, part.size, dict(part.roles), what))
    return [*rows, row("total", found.total, totals, f"on {where(found)}")]


@as_text.register
def _holders_text(found: MemoryHolders) -> str:
    rows = _part_rows(found) if found.name else [_HEADER, *map(_row, found.holders[:_ROWS])]
    right = range(1, len(rows[0]) - 1) if found.name else [1]
    table = [markup.text_table(rows, right=right)] if found.holders else []
    return "\n".join([*table, *_remarks(found)])


def _parts_table(found: MemoryHolders, largest: int) -> Html:
    """With a column for each role, there is room for the rest only in a tooltip."""
    header, *rows, total = _part_rows(found)
    badges = (markup.badge(role, _PAINTS[role.lower()]) for role in header[2:-1])
    legend = [Html(f'<span style="white-space:normal">{badge}</span>') for badge in badges]
    cells: list[list[object]] = [[*header[:2], "", *legend, header[-1]]]
    for part, (name, size, *roles, what) in zip(found, rows, strict=False):
        bar = markup.bar(((each / largest, _PAINTS[role]) for role, each in part.roles), "60px")
        code = Html(f"<code>{markup.escape(name)}</code>")
        if legend:
            kind = markup.escape(plain(part.type, _NAME_WIDTH))
            what = Html(f'<span title="{html.escape(what)}">{kind}</span>')
        cells.append([code, size, bar, *roles, markup.muted(what)])
    bold = [Html(f"<b>{markup.escape(cell)}</b>") for cell in total[:-1]]
    cells.append([*bold[:2], "", *bold[2:], markup.muted(total[-1])])
    return markup.html_table(cells, right=[1, *range(3, len(header))])


def _holders_table(found: MemoryHolders, largest: int) -> Html:
    rows: list[list[object]] = [[*_HEADER[:2], "", *_HEADER[2:]]]
    for holder in found.holders[:_ROWS]:
        name, size, where, what = _row(holder)
        tag, paint = ("i", markup.ORANGE) if holder.leftover else ("code", markup.BLUE)
        bar = markup.bar([(holder.size / largest, paint)])
        label = Html(f"<{tag}>{markup.escape(name)}</{tag}>")
        rows.append([label, size, bar, where, markup.muted(what)])
    return markup.html_table(rows, right=[1])


@as_html.register
def holders_html(found: MemoryHolders) -> str:
    largest = max((holder.size for holder in found), default=0) or 1
    draw = _parts_table if found.name else _holders_table
    table = draw(found, largest) if found.holders else ""
    return markup.block(table, *map(markup.prose, _remarks(found)))


def _freed_lines(freed: FreedMemory) -> Iterable[str]:
    if not freed.measured:
        room = [f"{title(d.label)} has {format_size(d.free)} free." for d in freed.usage if d.free]
        yield " ".join(["Memory was too short to measure what came back.", *room])
    elif freed.returned:
        mine = [device for device in freed.usage if device.own != 0] or freed.usage
        room = [f"{title(d.label)} has {format_size(d.free)} free." for d in mine if d.free]
        yield " ".join([f"Returned {format_size(freed.returned)}.", *room])
    elif freed.reusable:
        yield f"Freed {format_size(freed.reusable)}, which its library keeps for new arrays."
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


def _shortage_lines(shortage: Shortage) -> Iterable[str]:
    if shortage.limit:
        yield (
            f"The binding's `--limit` caps each library's pool at {format_size(shortage.limit)}, "
            "whatever the GPU has free. Run your `%gpu` line again with a higher one, or none."
        )
    yield from map(_occupancy, shortage.devices)
    found = shortage.holders
    if top := [holder for holder in found if holder.size][:3]:
        names = [h.name if h.leftover else f"`{plain(h.name, _NAME_WIDTH)}`" for h in top]
        sizes = [f"{name} {format_size(h.size)}" for name, h in zip(names, top, strict=True)]
        yield f"Largest holders: {', '.join(sizes)}. `%gpumem vars` lists them all."
    if found.freeable < MIB and found.leftovers < MIB:
        if any(device.uuid == CPU for device in shortage.devices):
            yield "Only arrays are counted. `%gpumem free` drops all that the traceback holds."
        elif found.elsewhere >= MIB or found.unfinished or found.failures:
            yield "Not all that is in use could be traced. `%gpumem free` may return some of it."
        else:
            yield "`%gpumem free` would return nothing."
    yield from _promise(found)


@as_text.register
def _freed_text(freed: FreedMemory) -> str:
    return "\n".join(_freed_lines(freed))


@as_html.register
def _freed_html(freed: FreedMemory) -> str:
    return markup.block(*map(markup.prose, _freed_lines(freed)))


@as_text.register
def _shortage_text(shortage: Shortage) -> str:
    return "\n".join(_shortage_lines(shortage))


@as_html.register
def _shortage_html(shortage: Shortage) -> str:
    lines = markup.block(*map(markup.prose, _shortage_lines(shortage)))
    return f'<div style="border-left:3px solid {markup.ORANGE};padding:2px 10px">{lines}</div>'
