import asyncio

import pytest


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    """`asyncio.run` on each kind of loop. Nothing may reach the loop's exception handler."""
    module = pytest.importorskip("uvloop") if request.param == "uvloop" else asyncio
    reports = []

    def run(coroutine):
        with asyncio.Runner(loop_factory=module.new_event_loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, report: reports.append(report))
            return runner.run(coroutine)

    yield run
    assert not reports
