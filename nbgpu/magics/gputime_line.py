"""Parting the options of `%gputime` from its statement, which must reach Python untouched."""

import re
from collections.abc import Callable

from nbgpu.errors import UsageError
from nbgpu.units import is_unit

_WITH_VALUE = re.compile(r"-[oq]*[rnv]|--(budget|bytes|flops|name|cluster)")
_OPTION = re.compile(r"--?[A-Za-z]")
_QUOTED = r""""[^"]*"|'[^']*'"""
_PIECE = re.compile(rf"{_QUOTED}|.", re.DOTALL)
_EXPRESSIONS = ("--bytes", "--flops")


def _take_word(text: str) -> tuple[str, str]:
    """Return the first word and the rest. Spaces in quotes or brackets do not end a word."""
    depth = 0
    for piece in _PIECE.finditer(text):
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        if piece[0].isspace() and depth <= 0:
            return text[: piece.start()], text[piece.end() :].lstrip()
    if depth > 0:
        raise UsageError(f"A bracket is not closed in {text!r}.")
    return text, ""


def split_options(line: str, expand: Callable[[str], str]) -> tuple[list[str], str]:
    """Return the leading options as words for the parser, and the rest of the line.

    `expand` fills in `$name` and `{expression}`, in values that are not Python already.
    """
    words, rest = [], line.strip()
    while _OPTION.match(rest):
        word, rest = _take_word(rest)
        option, equals, value = word.partition("=")
        if not _WITH_VALUE.fullmatch(option):
            words.append(expand(word))
            continue
        if not equals:
            if not rest or _OPTION.match(rest):
                words.append(option)  # the parser says what is missing
                continue
            value, rest = _take_word(rest)
        if option == "--budget" and value[-1:].isdigit() and rest and is_unit(rest.split()[0]):
            unit, rest = _take_word(rest)
            value += unit
        value = value[1:-1] if re.fullmatch(_QUOTED, value) else value
        value = value if option in _EXPRESSIONS else expand(value)
        words += [f"{option}={value}"] if option.startswith("--") else [option, value]
    return words, re.sub(r"^--(\s+|$)", "", rest)
