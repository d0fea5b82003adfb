"""`asyncloader check`."""

import contextlib
from argparse import Namespace

from asyncloader.cli import _faults, _opening, _output, _streams
from asyncloader.cli._faults import Fault
from asyncloader.cli._output import counted
from asyncloader.datasets import JSONLStream


def run(arguments: Namespace) -> int:
    dataset = _opening.dataset(arguments)
    name, length, is_stream = type(dataset).__name__, 0, isinstance(dataset, JSONLStream)
    faults: list[Fault] = []
    with contextlib.ExitStack() as stack:
        if is_stream:  # Its bar counts files.
            total, runs = len(_streams.files_of(dataset)), _streams.scan(dataset)
        else:
            readers = stack.enter_context(_opening.open_readers(dataset))
            total, runs = len(dataset), _faults.scan(readers, len(dataset))
        advance = stack.enter_context(_output.progress(total))
        for count, found in stack.enter_context(contextlib.closing(runs)):
            faults += found
            length += count
            advance(1 if is_stream else count)
            if found and not arguments.json:
                _output.print_lines(*map(_line, found))
    bad = sum(fault.count for fault in faults)
    if arguments.json:
        _output.print_json({"dataset": name, "length": length, "bad_samples": bad, "bad": faults})
    else:
        verdict = f"{bad:,} bad" if bad else "none bad"
        _output.print_lines(f"{name}: {counted(length, 'sample')}, {verdict}")
    return 1 if bad else 0


def _line(fault: Fault) -> str:
    last = fault.index + fault.count - 1
    which = f"sample {last}" if fault.count == 1 else f"samples {fault.index} to {last}"
    if fault.file is None or repr(fault.file) in fault.error:
        return f"{which}: {fault.error}"
    return f"{which} ({fault.file}): {fault.error}"
