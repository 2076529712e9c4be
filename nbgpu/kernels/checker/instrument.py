"""Builds a kernel that reports each access to memory, barrier and turn of a loop to the checker.

The reports go into unoptimized IR, which still has every access that the source has. Each comes
with a path: a hash of the calls that led there, and of the turns of the loops around them.
"""

import ctypes
import re
from collections.abc import Iterator
from itertools import product

from nbgpu.kernels.checker.protocol import AXES, Event, Site, pointer
from nbgpu.kernels.cpu import compiler, dialect, ir
from nbgpu.kernels.program import Program
from nbgpu.kernels.program.signature import split_list

_FLAGS = (
    *("-O0", "-gline-tables-only", "-Xclang", "-disable-O0-optnone"),
    *("-DNBGPU_CHECKED", "-Wuninitialized", "-Wreturn-type", "-Wunused-value"),
)
_DEBUG = re.compile(r"!dbg (!\d+)")
_METADATA = re.compile(r"^(!\d+) = (?:distinct )?!DI\w+\((.*)\)$", re.MULTILINE)
_LOAD_OR_STORE = re.compile(r"(  (?:%\S+ = )?(load|store) (volatile )?)(?!atomic )(.*)")
_COPY = re.compile(r"(  call void @llvm\.mem(cpy|move|set)[\w.]*\()(.*)(\)[^()]*)")
_EVENT = re.compile(  # as include/cuda.h declares it
    r"  (%\S+) = call .*@nbgpu_event\(ptr.* (\S+), i64.* (\d+), i32.* (\d+), i32.* (\d)\)"
)
_POINTER = re.compile(  # to a variable of the thread's own, or into what another pointer points to
    r"  (%\S+) = (?:alloca |call .*@llvm\.threadlocal\.address|getelementptr .*?, ptr (%[\w.]+))"
)
_SUBSCRIPT = re.compile(
    r"  (%\S+) = getelementptr [\w ]*\[([1-9]\d*) x .*?\], ptr (.*), i64 0, i64 ([^,]+)"
)
_SHARED_VARIABLE = re.compile(r"  (%\S+) = getelementptr i8, ptr inttoptr ")
_OWN_VARIABLE = re.compile(r"@_ZGV|@.*nbgpu")  # the former says whether a constructor has run
_CALL = re.compile(r"  (?:%\S+ = )?call (?!.*@llvm\.)")
_MIXER = 0x5851F42D4C957F2D


class _Locations:
    def __init__(self, text: str) -> None:
        self._nodes: dict[str, dict[str, str]] = {
            name: dict(re.findall(r'(\w+): ("[^"]*"|[^,]+)', fields))
            for name, fields in _METADATA.findall(text)
        }

    def _in_source(self, scope: str) -> bool:
        return self._nodes[self._nodes[scope]["file"]]["filename"] == '"kernel.cu"'

    def first_line(self, definition: str) -> int:
        """Return the line on which a function starts, or 0 if it is not the user's."""
        debug = _DEBUG.search(definition)
        return (
            int(self._nodes[debug[1]].get("line", 1)) if debug and self._in_source(debug[1]) else 0
        )

    def of(self, instruction: str) -> tuple[int, int]:
        """Return the line and column in the source, or zeros. A built-in has those of its call."""
        debug = _DEBUG.search(instruction)
        node = self._nodes[debug[1]] if debug else {}
        while node and not self._in_source(node["scope"]):
            node = self._nodes.get(node.get("inlinedAt", ""), {})
        return int(node.get("line", 0)), int(node.get("column", 0))


def _loops(body: list[str]) -> dict[str, range]:
    """Return the instructions of each loop, by its first label. Clang keeps the source's order."""
    labels: dict[str, int] = {}
    loops = {}
    for index, instruction in enumerate(body):
        if label := re.match(r"([\w.]+):", instruction):
            labels[label[1]] = index
        for target in re.findall(r"label %([\w.]+)", instruction):
            if target in labels and instruction.startswith("  br "):
                loops[target] = range(labels[target], index + 1)
    return loops


class _Instrumenter:
    def __init__(self, program: Program, text: str) -> None:
        self.sites: list[Site] = []
        self.lines: set[int] = set()  # of the functions that the kernel uses
        self.used = ir.used_by_kernel(text)
        self._locations = _Locations(text)
        self._source = program.source.encode(errors="replace").split(b"\n")
        macros = re.findall(r"#\s*define\s+(\w+)(?:.*\\\n)*.*\breturn\b", program.code)
        self._return = re.compile("|".join(rf"{word}\b" for word in ("return", *macros)).encode())
        self._added: list[str] = []  # before the instruction in hand
        self._names = 0
        self._line = 1
        self._path = ""  # the variable that holds it, for the innermost loop
        self._locals: set[str] = set()
        # For a pointer into a variable: each subscript so far, with its axis's length.
        self._subscripts: dict[str, list[tuple[str, str]]] = {}

    def _add(self, operation: str) -> str:
        self._names += 1
        self._added.append(f"  %nbgpu.{self._names} = {operation}")
        return f"%nbgpu.{self._names}"

    def _extend_path(self, source: str, target: str, step: int) -> None:
        path = self._add(f"load i64, ptr {source}")
        path = self._add(f"xor i64 {path}, {step + 1}")
        path = self._add(f"mul i64 {path}, {_MIXER}")
        path = self._add(f"call i64 @llvm.bswap.i64(i64 {path})")
        self._added.append(f"  store i64 {path}, ptr {target}")

    def _stray_subscript(self, address: str) -> str:
        """Return one that leaves its axis, as a Finding has it. The address need not show that."""
        stray = "0"
        for axis, (index, length) in enumerate(self._subscripts.get(address, [])[:-AXES:-1], 1):
            outside = self._add(f"icmp uge i64 {index}, {length}")
            code = self._add(f"add i64 {self._add(f'mul i64 {index}, {AXES}')}, {axis}")
            stray = self._add(f"select i1 {outside}, i64 {code}, i64 {stray}")
        return stray

    def _report(self, site: Site, address: str = "null", size: str = "0") -> str:
        """Add a report, and return the pointer that it gives back."""
        if address in self._locals or _OWN_VARIABLE.match(address):
            return address
        path, stray = self._add(f"load i64, ptr {self._path}"), self._stray_subscript(address)
        arguments = f"ptr {address}, i64 {size}, i32 {len(self.sites)}, i64 {path}, i64 {stray}"
        self.sites.append(site._replace(line=self._line))
        return self._add(f"call ptr @nbgpu_watch({arguments})")

    def _load_or_store(self, match: re.Match[str]) -> str:
        value, place, align, *rest = split_list(match[4])
        event = ("VOLATILE_" if match[3] else "") + ("READ" if match[2] == "load" else "WRITE")
        site, size = (
            Site(Event[event], int(align.split()[1])),
            ir.size_of(split_list(value, " ")[0]),
        )
        real = self._report(site, place.removeprefix("ptr "), size)
        return match[1] + ", ".join([value, f"ptr {real}", align, *rest])

    def _copy(self, match: re.Match[str]) -> str:
        arguments = split_list(match[3])
        size = arguments[2].partition(" ")[2]
        for index in (0,) if match[2] == "set" else (1, 0):
            place = re.fullmatch(r"ptr (?:align (\d+) )?(.*)", arguments[index])
            assert place
            site = Site(Event.READ if index else Event.WRITE, int(place[1] or 1), is_copy=True)
            arguments[index] = f"ptr {self._report(site, place[2], size)}"
        return match[1] + ", ".join(arguments) + match[4]

    def _rewrite(self, instruction: str, index: int) -> str:
        if match := _LOAD_OR_STORE.fullmatch(instruction):
            return self._load_or_store(match)
        if match := _COPY.fullmatch(instruction):
            return self._copy(match)
        if match := _EVENT.match(instruction):
            result, address, size, event, in_block = match.groups()
            real = self._report(
                Site(int(event), int(size), in_block=in_block == "1"), address, size
            )
            return f"  {result} = getelementptr i8, ptr {real}, i64 0"
        if (match := _POINTER.match(instruction)) and (not match[2] or match[2] in self._locals):
            self._locals.add(match[1])
        elif match := _SHARED_VARIABLE.match(instruction):
            self._subscripts[match[1]] = []
        elif match := _SUBSCRIPT.match(instruction):
            element, length, array, subscript = match.groups()
            if array in self._subscripts or "inttoptr" in array:
                self._subscripts[element] = [*self._subscripts.get(array, ()), (subscript, length)]
        elif "@nbgpu_wait(" in instruction:
            self._report(Site(Event.WAIT))
        elif instruction.startswith("  fence "):
            self._report(Site(Event.FENCE))
        elif _CALL.match(instruction):
            self._extend_path(self._path, "@nbgpu.path", index)
        return instruction

    def _is_at_return(self, line: int, column: int) -> bool:
        text = self._source[line - 1] if 0 < line <= len(self._source) else b""
        return bool(self._return.match(text, column - 1))

    def _instrument(self, body: list[str], is_void: bool) -> Iterator[str]:
        loops = _loops(body)
        self._locals, self._subscripts, self._path = set(), {}, "%nbgpu.path.call"
        # The checker notes a loop's first turn in `start`. The call's shows the stack's depth.
        for word, name in product(("path", "start"), ("call", *loops)):
            yield f"  %nbgpu.{word}.{name} = alloca i64"
            yield f"  store i64 0, ptr %nbgpu.{word}.{name}"
        yield "  %nbgpu.caller = load i64, ptr @nbgpu.path"
        yield "  store i64 %nbgpu.caller, ptr %nbgpu.path.call"
        self._report(Site(Event.CALL), "%nbgpu.start.call")
        for index, instruction in enumerate(body):
            around = sorted(
                (name for name in loops if index in loops[name]), key=lambda name: loops[name].start
            )
            paths = [f"%nbgpu.path.{name}" for name in ("call", *around)]
            line, column = self._locations.of(instruction)
            self._line, self._path = line or self._line, paths[-1]
            # A `return` that ends the function's text is no early one, and has no branch.
            leaves = instruction.startswith(("  br label", "  ret ") if around else "  br label")
            if is_void and leaves and self._is_at_return(line, column):
                self._report(Site(Event.RETURN))
            for target in re.findall(r"label %([\w.]+)", instruction):
                if target in loops and instruction.startswith("  br "):
                    path = f"%nbgpu.path.{target}"
                    self._extend_path(
                        path if target in around else self._path, path, loops[target][0]
                    )
                    if target in around:
                        self._report(Site(Event.LOOP), f"%nbgpu.start.{target}")
                    else:
                        self._added.append(f"  store i64 0, ptr %nbgpu.start.{target}")
            rewritten = self._rewrite(instruction, index)
            yield from (*self._added, rewritten)
            self._added.clear()

    def function(self, match: re.Match[str]) -> str:
        definition, name, body = match.groups()
        if name == "@nbgpu_start":  # a thread's first function has no caller to set the path
            body = f"  store i64 0, ptr @nbgpu.path\n{body}"
        elif name in self.used and (first := self._locations.first_line(definition)):
            self._line = first
            is_void = " void @" in definition and "sret(" not in definition
            body = "\n".join(self._instrument(body.split("\n"), is_void))
            self.lines.update(range(first, self._line + 1))
        return f"{definition}\n{body}\n}}"


def _with_checked_addresses(text: str, variables: list[ir.Variable]) -> str:
    """Make each function see the user's variables at the addresses of their regions."""
    addresses = {
        each.symbol: f"inttoptr (i64 {pointer(number)} to ptr)"
        for number, each in enumerate(variables)
        if each.space != "private"
    }
    text = ir.FUNCTION.sub(
        lambda function: re.sub(ir.NAME, lambda name: addresses.get(name[0], name[0]), function[0]),
        text,
    )
    return re.sub(
        r"call [\w ]*@llvm\.threadlocal\.address\.p0\(ptr [\w ]*(inttoptr \(.*?\))\)",
        r"getelementptr i8, ptr \1, i64 0",
        text,
    )


def build(program: Program) -> ctypes.CDLL:
    """Build it. Its description has sites, warnings and variables, which are the first regions."""

    def rewrite(text: str, output: str) -> str:
        instrumenter = _Instrumenter(program, text)
        variables = [each for each in ir.variables(text) if each.symbol in instrumenter.used]
        text = _with_checked_addresses(ir.drop_entry(text, "nbgpu_run"), variables)
        text = ir.FUNCTION.sub(instrumenter.function, text).replace(" noinline ", " ")
        # LLVM drops debug information of an unknown version, and the added calls have none.
        text = text.replace('Info Version", i32 3', 'Info Version", i32 0')
        text += "@nbgpu.path = internal global i64 0\n"
        if "declare i64 @llvm.bswap.i64(" not in text:
            text += "declare i64 @llvm.bswap.i64(i64)\n"
        warnings = [each for each in dialect.warnings(output) if each[0] in instrumenter.lines]
        return text + ir.describe(variables, sites=instrumenter.sites, warnings=warnings)

    return compiler.build_kernel(program, _FLAGS, rewrite)
