"""Running a command, and turning whatever ends it into one line and an exit code."""

import os
import sys
from collections.abc import Sequence

from asyncloader._util.exceptions import require
from asyncloader.cli import _arguments, _opening, _output

_FAILED, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141  # the last two as a shell reports the signals


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, by default this process's, and return its exit code."""
    try:
        with _output.plain_warnings():
            arguments = _arguments.parser().parse_args(argv)
            require("rich", purpose="The command line", install="rich")
            code: int = arguments.run(arguments)
            return code
    except KeyboardInterrupt:
        _output.print_error("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _output.print_error("the output was closed before its end")
        return _CLOSED_PIPE
    except Exception as error:  # a traceback's exit code would be taken for a bad sample
        _output.print_error(f"error: {_explained(error)}")
        return _FAILED
    finally:
        _drop_unwritable_output()


def _explained(error: Exception) -> str:
    cause = _output.cause(error)
    notes = [f"({note.removeprefix('asyncloader: ')})" for note in getattr(error, "__notes__", ())]
    flags = "" if isinstance(error, _arguments.FlagError) else _opening.flags_for(cause)
    return " ".join([cause, *notes, flags]).rstrip()


def _drop_unwritable_output() -> None:
    """Python flushes these as it exits, and a failure then would change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
