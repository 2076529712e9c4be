"""A kernel between the compiler's two steps, as the text of LLVM's intermediate representation.

C++ cannot say which variables a source has, or whether its threads ever wait. This text can.
"""

import ctypes
import json
import re
from typing import Any, NamedTuple

from nbgpu.kernels.device import MAX_SHARED
from nbgpu.kernels.program.signature import split_list

NAME = r'@(?:"[^"]+"|[\w.$]+)'
_MARGIN = 65536  # bytes on each side of the shared variables, where a stray index does no harm
_VARIABLE = re.compile(rf"^({NAME}) = ([\w() ]*?)\b(global|constant) (.*)\n", re.MULTILINE)
FUNCTION = re.compile(rf"^(define [^\n]*?({NAME})\([^\n]*)\n(.*?)\n\}}$", re.MULTILINE | re.DOTALL)
_NOT_THE_USERS = re.compile(r'nbgpu|^@"?(\.|llvm\.|__PRETTY|__func|__FUNC|_ZT|_ZGV)')


class Variable(NamedTuple):
    symbol: str
    type: str
    space: str  # "global", "constant", "shared", "dynamic" (extern __shared__), or "private" to us
    size: int = 0  # known once it is built, as is the address of one that is not shared
    address: int = 0

    @property
    def name(self) -> str:
        """The name in the source. A mangled one ends with it, after its length."""
        symbol, name = self.symbol.strip('@"'), None
        if not symbol.startswith("_Z"):
            return symbol.rpartition(".")[2]
        # One in a function follows the function's own name, whose numbers need not be lengths.
        for prefix in re.finditer(r"E([1-9]\d*)", symbol if symbol.startswith("_ZZ") else ""):
            rest = symbol[prefix.end() :]
            if local := re.fullmatch(rf"(.{{{prefix[1]}}})(?:_\d|__\d+_)?", rest):
                return local[1]
        while length := re.search(r"(?<![_\d])[1-9]\d*", symbol):
            end = length.end() + int(length[0])
            name, symbol = symbol[length.end() : end] or name, symbol[end:]
        return name or self.symbol


def used_by_kernel(text: str) -> set[str]:
    """Return the functions and variables that the kernel can reach, of all in its source."""
    uses = {name: body for _, name, body in FUNCTION.findall(text)}
    uses |= {symbol: rest for symbol, _, _, rest in _VARIABLE.findall(text)}
    used, pending = set(), ["@nbgpu_start"]
    while pending:
        used.add(name := pending.pop())
        pending += set(re.findall(NAME, uses.pop(name, "")))
    return used


def size_of(type_: str) -> str:
    return f"ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)"


def variables(text: str) -> list[Variable]:
    """Return the variables that are not local to a thread."""
    found = []
    for symbol, linkage, space, rest in _VARIABLE.findall(text):
        per_worker, external = "thread_local" in linkage, "external" in linkage
        if _NOT_THE_USERS.search(symbol):
            space = "" if per_worker or external or symbol.startswith("@llvm.") else "private"
        elif per_worker:
            space = "dynamic" if external else "shared"
        elif external:
            continue
        if space:
            found.append(Variable(symbol, split_list(split_list(rest)[0], " ")[0], space))
    return found


def describe(listed: list[Variable], **facts: Any) -> str:
    """Return definitions that let `description` read these back from the built library."""
    data = json.dumps({"variables": listed, **facts}).encode() + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    places = [
        f"i64 {size_of(each.type)}, i64 "
        + ("0" if each.space in ("shared", "dynamic") else f"ptrtoint (ptr {each.symbol} to i64)")
        for each in listed
    ]
    return (
        f'@nbgpu_description = constant [{len(data)} x i8] c"{escaped}"\n'
        f"@nbgpu_places = constant [{2 * len(places) + 1} x i64] "
        f"[{', '.join([*places, 'i64 0'])}]\n"
    )


def description(library: ctypes.CDLL) -> dict[str, Any]:
    start = ctypes.addressof(ctypes.c_char.in_dll(library, "nbgpu_description"))
    facts: dict[str, Any] = json.loads(ctypes.string_at(start))
    places = (ctypes.c_uint64 * 2 * len(facts["variables"])).in_dll(library, "nbgpu_places")
    facts["variables"] = [
        Variable(*each[:3], *place) for each, place in zip(facts["variables"], places, strict=True)
    ]
    return facts


def drop_entry(text: str, name: str) -> str:
    """Make an entry point private, so that the compiler discards it."""
    return re.sub(rf"^define (?:dso_local )?(.*@{name}\()", r"define internal \1", text, flags=re.M)


def for_launch(text: str, warnings: str) -> str:
    """Keep the entry point that the kernel needs, and lay out its shared memory."""
    used = used_by_kernel(text)
    text = drop_entry(text, "nbgpu_run" if "@nbgpu_wait" in used else "nbgpu_start")
    found = [each for each in variables(text) if each.space != "private"]
    spaces = {each.symbol: each.space for each in found}
    # Variables lie in the order of their definitions, so the shared ones move between margins.
    shared = [line[0] for line in _VARIABLE.finditer(text) if spaces.get(line[1]) == "shared"]
    text = _VARIABLE.sub(
        lambda line: "" if spaces.get(line[1]) in ("shared", "dynamic") else line[0], text
    )
    if "dynamic" in spaces.values():  # all such arrays start at one address
        text = re.sub(
            NAME,
            lambda name: "@nbgpu.dynamic" if spaces.get(name[0]) == "dynamic" else name[0],
            text,
        )
        shared.append(_zeros("dynamic", MAX_SHARED))
    if shared:
        text += "".join([_zeros("before", _MARGIN), *shared, _zeros("after", _MARGIN)])
    # Taking the address of a private variable would keep the compiler from folding it.
    listed = [
        each
        for each in found
        if (each.symbol in used if each.space == "shared" else each.symbol == f"@{each.name}")
    ]
    return text + describe(listed)


def _zeros(name: str, size: int) -> str:
    return (
        f"@nbgpu.{name} = protected thread_local global [{size} x i8] zeroinitializer, align 128\n"
    )
