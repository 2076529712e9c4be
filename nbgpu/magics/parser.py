"""One parser for each magic gives its options, its help, its completions and its reference."""

import argparse
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from nbgpu.errors import UsageError
from nbgpu.units import is_unit

T = TypeVar("T")


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """Return a sentence with the nearest valid spelling, or with all of them if none is near."""
    import difflib

    valid = list(valid)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.5)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from {', '.join(valid)}."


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
    return int(text)


def variable_name(text: str) -> str:
    import keyword

    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be a variable's name")
    return text


def split(line: str) -> list[str]:
    """Split like a shell, drop a trailing comment, and keep `20 GiB` as one word."""
    try:
        raw = shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"{error} in {line!r}.") from None
    words: list[str] = []
    for word in raw:
        number = words[-1].rpartition("=")[2].replace(".", "", 1) if words else ""
        if is_unit(word) and number.isdecimal():
            words[-1] += word
        else:
            words.append(word)
    return words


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

    def parse(self, words: Sequence[str], defaults: Any = None) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(words, defaults)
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
