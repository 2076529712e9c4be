"""One parser for each magic gives its options, its help, its completions and its reference."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from nbgpu.errors import UsageError
from nbgpu.magics.words import take_word
from nbgpu.units import did_you_mean, is_unit

T = TypeVar("T")

# An option's metavar says what its value is.
_WITH_UNIT = ("SIZE", "TIME")
_PYTHON = "EXPR"
_OPTION = re.compile(r"--?[A-Za-z]")
_NUMBER = re.compile(r"\d+\.?\d*|\.\d+")


def checked(convert: Callable[[str], T]) -> Callable[[str], T]:
    """Let a converter's UsageError reach the user, where argparse would replace its message."""

    def run(text: str) -> T:
        try:
            return convert(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return run


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    if int(text) > sys.maxsize:
        raise argparse.ArgumentTypeError(f"{text} is too large")
    return int(text)


def variable_name(text: str) -> str:
    import keyword

    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a variable's name")
    return text


def _starts_statement(text: str) -> bool:
    """Tell the variable in `--bytes 4 b + 1` from the unit in `--bytes 4 GB x + 1`."""
    import ast

    try:
        ast.parse(text)
    except SyntaxError:  # an answer, and no failure
        return False
    return not re.match(r"[kKMGT]i?B +[(\[]", text)


class Parser(argparse.ArgumentParser):
    def __init__(
        self,
        prog: str,
        *,
        usage: str,
        description: str,
        examples: str,
        subcommands: Sequence[str] = (),
    ) -> None:
        super().__init__(
            prog,
            usage=usage.replace("%", "%%"),
            description=description,
            epilog=f"examples:\n{examples}",
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=88),
            add_help=False,
            allow_abbrev=False,  # an abbreviation would break when a later option shares it
        )
        self.color = False  # from Python 3.14 the help would carry terminal escapes
        self.subcommands = tuple(subcommands)

    @property
    def options(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]

    def add_result_options(self) -> None:
        """Add -o, -v and -q, which `Magic.deliver` obeys."""
        self.add_argument("-o", dest="output", action="store_true", help="return the result")
        self.add_argument(
            "-v", dest="variable", metavar="NAME", type=variable_name, help="store it in NAME"
        )
        self.add_argument("-q", dest="quiet", action="store_true", help="show nothing")

    def add_save_option(self) -> None:
        words = "keep the result in a file, for nbgpu.load; .html gives a page"
        self.add_argument("--save", metavar="PATH", help=words)

    def _value_of(self, option: str) -> str | None:
        """Return the metavar of an option that takes a value. Short ones combine, as in `-qv`."""
        *flags, last = (
            [option] if option.startswith("--") else [f"-{c}" for c in option[1:]] or [""]
        )
        if not option.startswith("-") or any(map(self._value_of, flags)):
            return None
        action = self._option_string_actions.get(last)
        return str(action.metavar) if action and action.nargs != 0 else None

    def _with_units_joined(self, words: Sequence[str]) -> list[str]:
        """Make one word of the `20 GiB` in `--limit 20 GiB`."""
        joined: list[str] = []
        for word in words:
            option, _, number = "=".join(joined[-2:]).rpartition("=")
            takes_unit = self._value_of(option.rpartition("=")[2]) in _WITH_UNIT
            if takes_unit and _NUMBER.fullmatch(number) and is_unit(word):
                joined[-1] += word
            else:
                joined.append(word)
        return joined

    def split_options(
        self, line: str, expand: Callable[[str], str], *, statement: bool
    ) -> tuple[list[str], str]:
        """Return the leading options as words, and the rest of the line untouched.

        `expand` fills in `$name` and `{expression}`. `statement` says whether code may follow.
        """
        words, rest = [], line.strip()
        while _OPTION.match(rest):
            word, rest = take_word(rest)
            option, equals, value = word.partition("=")
            kind = self._value_of(option)
            if not kind or not (equals or (rest[:1] not in "#" and not _OPTION.match(rest))):
                words.append(expand(word))  # if a value is missing, `parse` says so
                continue
            if not equals:
                value, rest = take_word(rest)
            if kind != _PYTHON or "$" in value or value.startswith("{"):
                value = expand(value)
            if _NUMBER.fullmatch(value) and rest and is_unit(rest.split()[0]):
                may_have_unit = kind == _PYTHON and not (statement and _starts_statement(rest))
                if may_have_unit or kind in _WITH_UNIT:
                    unit, rest = take_word(rest)
                    value += unit
            words += [f"{option}={value}"] if option.startswith("--") else [option, value]
        return words, re.sub(r"^--(\s+|$)", "", rest)

    def parse(self, words: Sequence[str], defaults: Any = None) -> argparse.Namespace:
        """Parse the words on top of the options in `defaults`."""
        for action in self._actions if defaults else ():
            if not action.option_strings:
                vars(defaults).pop(action.dest, None)  # argparse warns of a positional there
        options, unknown = self.parse_known_intermixed_args(
            self._with_units_joined(words), defaults
        )
        for word in sorted(unknown, key=lambda word: not word.startswith("-")):
            name = word.partition("=")[0]
            if name in ("-h", "--help"):
                raise UsageError(f"Type `{self.prog}?` for help.")
            if name.startswith("-"):
                advice = did_you_mean(name, self.options)
                raise UsageError(f"{self.prog} has no option {name!r}. {advice}")
            self.error(f"{word!r} is not expected here")
        return options  # type: ignore[no-any-return]

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ").rstrip(".")
        raise UsageError(f"{self.prog}: {message}. See `{self.prog}?`.")
