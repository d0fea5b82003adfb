import json
from typing import NamedTuple

import pytest

from asyncloader.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return run
