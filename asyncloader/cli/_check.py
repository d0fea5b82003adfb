"""`asyncloader check`."""

import contextlib
from argparse import Namespace

from asyncloader.cli import _faults, _opening, _output
from asyncloader.cli._faults import Fault
from asyncloader.cli._output import counted


def run(arguments: Namespace) -> int:
    dataset = _opening.dataset(arguments)
    name, length = type(dataset).__name__, len(dataset)
    faults: list[Fault] = []
    with (
        _opening.open_readers(dataset) as readers,
        _output.progress(length) as advance,
        contextlib.closing(_faults.scan(readers, length)) as runs,
    ):
        for count, found in runs:
            faults += found
            advance(count)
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
