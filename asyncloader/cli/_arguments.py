"""The commands and their flags. All of them are public."""

import argparse
import ast
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from asyncloader.cli import _bench, _check, _inspect
from asyncloader.errors import OptionError


class FlagError(OptionError):
    """The command line cannot be parsed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlagError(f"{message}. See {self.prog} --help.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="asyncloader",
        description="Look at a dataset, check it, or measure how fast it loads.",
        epilog="Exit codes: 0 done, 1 check found a bad sample, 2 the command could not be run.",
        allow_abbrev=False,
    )
    commands = top.add_subparsers(title="commands", required=True)

    def command(name: str, run: Callable[[Any], int], summary: str) -> argparse.ArgumentParser:
        made = commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False
        )
        made.set_defaults(run=run)
        _add_shared(made)
        return made

    command("inspect", _inspect.run, "show the length, fields and blocks, and how to shuffle")
    command("check", _check.run, "read every sample, and list those that cannot be read")
    _add_bench(command("bench", _bench.run, "measure throughput, and name the bottleneck"))
    return top


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATH", help="a file, folder, glob or URL")
    command.add_argument("--json", action="store_true", help="print one JSON document")
    add = command.add_argument_group("opening the dataset").add_argument
    add("--keys", type=_keys, metavar="A,B", help="the arrays to read in HDF5 or Zarr")
    add("--columns", type=_names, metavar="A,B", help="the columns to read in tables")
    add("--split", metavar="NAME", help="the split to read in a folder from save_to_disk")
    add("--stream", action="store_const", const=True, help="read JSON Lines as a stream")
    add("--seq-len", type=_at_least(1), metavar="N", help="read tokens, in windows of N")
    add("--stored-dtype", metavar="DTYPE", help="the type of raw token ids, such as uint16")
    add("--size", type=_size, metavar="HxW", help="resize images or videos, as to 224x224")
    add("--frames", type=_at_least(1), metavar="N", help="read videos, in clips of N frames")
    add("--sample-rate", type=_at_least(1), metavar="HZ", help="read audio, resampled to this")
    add(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other argument of the dataset, such as fill_null=0; may be repeated",
    )


def _add_bench(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("loading").add_argument
    add(
        "--batch-size",
        type=_at_least(1),
        default=_inspect.BATCH_SIZE,
        metavar="N",
        help="samples in a batch (default: %(default)s)",
    )
    add(
        "--shuffle",
        nargs="?",
        type=str.lower,
        choices=list(_bench.SHUFFLES),
        const="true",
        default="false",
        help="as the loader's shuffle=; alone it means true (default: %(default)s)",
    )
    add("--num-workers", type=_at_least(0), metavar="N", help="by default the loader chooses")
    add(
        "--seconds",
        type=_seconds,
        default=5,
        metavar="S",
        help="how long to load (default: %(default)s)",
    )


def _names(text: str) -> list[str]:
    if "" in (names := text.split(",")):
        raise argparse.ArgumentTypeError(f"needs names with commas between them, not {text!r}")
    return names


def _keys(text: str) -> str | dict[str, str]:
    return {name: name for name in _names(text)} if "," in text else _names(text)[0]


def _at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"needs an integer, {minimum} or more, not {text!r}")
        return int(text)

    return number


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return seconds


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", text)):
        raise argparse.ArgumentTypeError(f"needs a height and a width, as in 224x224, not {text!r}")
    return int(match[1]), int(match[2])


def _option(text: str) -> tuple[str, Any]:
    """The value is a Python literal, or else plain text. It may be a secret, so no error has it."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError("needs NAME=VALUE, as in fill_null=0")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        if value.startswith(("{", "[", "(")):
            raise argparse.ArgumentTypeError(
                f"the value of {name} is not a Python literal; put the text inside it in quotes"
            ) from None
        return name, value
