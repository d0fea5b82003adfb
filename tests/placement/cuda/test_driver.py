"""`Driver` against the installed CuPy and NVRTC, neither of which needs a GPU for this."""

import ast
import contextlib
import gc
import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest

import asyncloader as al
from asyncloader._util.layout import Field
from asyncloader.memory._driver import Driver, cuda
from tests.placement.cuda import host_kernels
from tests.placement.cuda.simulator import Simulator
from tests.placement.cuda.timed import TimedGpu
from tests.placement.cuda.variants import variants

METHODS = [name for name in vars(Driver) if not name.startswith("_")]
KERNEL = 'extern "C" __global__ void convert() {}'


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def driver(cupy):
    return Driver()


@pytest.mark.parametrize("name", METHODS)
def test_the_simulator_has_the_drivers_signatures(name):
    def shape(cls):
        parameters = inspect.signature(getattr(cls, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    assert shape(Simulator) == shape(Driver)


def check_call(function, arguments, keywords):
    """Bind a call to its signature, which Cython gives only in the first line of the docstring."""
    declared = re.match(r"[\w.]+\((.*?)\)( -> .*)?$", (function.__doc__ or "").partition("\n")[0])
    if declared is None:
        inspect.signature(function).bind(*arguments, **keywords)
        return
    parameters, types = [], {}
    for part in filter(None, declared[1].split(", ")):
        head, optional, _ = part.partition("=")
        *words, name = head.split()
        types[name] = words[-1] if words else None
        default = {"default": None} if optional else {}
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, **default)
        )
    for name, value in inspect.Signature(parameters).bind(*arguments, **keywords).arguments.items():
        wanted = {"int": int, "size_t": int, "intptr_t": int, "bytes": bytes}.get(
            types[name], object
        )
        if not isinstance(value, wanted):
            raise TypeError(f"{name} of {declared[0]} is {value!r}")


class Checked:
    """Part of CuPy, whose names are looked up and whose calls are bound, but not made."""

    def __init__(self, real, called, instance=False):
        self._real, self._called, self._instance = real, called, instance

    def __getattr__(self, name):
        if self._instance and name in ("ptr", "done", "compute_capability"):
            if name != "ptr":  # which is set by the constructor
                getattr(self._real, name)
            return {"compute_capability": "90", "done": False}.get(name, 1)
        real = getattr(self._real, name)
        if name == "nvrtc" or not (callable(real) or inspect.ismodule(real)):
            return real
        if isinstance(real, type) and issubclass(real, Exception):
            return real
        return Checked(real, self._called, self._instance)

    def __call__(self, *arguments, **keywords):
        check_call(self._real, (None,) * self._instance + arguments, keywords)
        self._called.add(self._real.__name__)
        return Checked(self._real, self._called, True) if isinstance(self._real, type) else 1


def test_every_call_fits_cupys_signature(cupy, driver):
    called = set()
    driver._cupy = Checked(cupy, called)
    driver._runtime = driver._cupy.cuda.runtime
    stream, event = driver.stream(), driver.record(0)
    arguments = {
        "device_count": [()],
        "current_device": [()],
        "on": [(0,)],
        "select": [(0,)],
        "allocate": [(kind, 8) for kind in ("pinned", "device", "managed")],
        "free": [(kind, 256) for kind in ("pinned", "device", "managed")],
        "register": [(4096, 8)],
        "unregister": [(4096,)],
        "current_stream": [(0,)],
        "copy": [(256, 512, 8, stream)],
        "load": [(KERNEL, 0)],
        "is_done": [(event,)],
        "wait": [(event,)],
        "synchronize": [()],
        "has_bfloat16": [()],
    }
    for name, calls in arguments.items():
        for call in calls:
            result = getattr(driver, name)(*call)
            with result if name == "on" else contextlib.nullcontext():
                pass
    # The tests below make the other three for real.
    assert {*arguments, "stream", "record", "compile", "launch", "view"} == set(METHODS)
    in_source = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(Driver)))
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value).endswith(("runtime", "cuda.driver"))
        and node.attr not in ("CUDARuntimeError", "hostAllocPortable", "memcpyDefault")
    }
    assert {"memcpyAsync", "ctxSetCurrent"} <= in_source <= called


@pytest.mark.parametrize(
    "call",
    [
        lambda cuda: cuda.runtime.memcpyAsync(1, 2, 3, 4),
        lambda cuda: cuda.runtime.memcpyAsync(1, 2, 3, 4, cuda.Stream()),
        lambda cuda: cuda.Event(blocking=True),
        lambda cuda: cuda.Module().load("text"),
        lambda cuda: cuda.runtime.hostRegisterPortable,
    ],
)
def test_a_wrong_call_would_be_noticed(cupy, call):
    with pytest.raises((TypeError, AttributeError)):
        call(Checked(cupy, set()).cuda)


def test_cupy_accepts_a_launch_up_to_the_missing_kernel(cupy, driver):
    nothing = cupy.cuda.Function.__new__(cupy.cuda.Function)
    with pytest.raises(RuntimeError, match=r"(?i)cuda"):
        driver.launch(nothing, (2**63, 512, 0, 9, 1, 1), 9, cupy.cuda.Stream.null)


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [(2, al.OutOfMemory, "out of memory"), (801, al.LoaderError, r"not supported.*not pinned")],
)
def test_a_refusal_to_pin_in_place_is_explained(cupy, driver, monkeypatch, status, kind, message):
    def refuse(ptr, nbytes, flags):
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(cupy.cuda.runtime, "hostRegister", refuse)
    with pytest.raises(kind, match=message):
        driver.register(4096, 8)


def test_a_launch_has_enough_blocks_but_not_too_many(driver):
    grids = []
    for count in (1, 256, 257, 2**40):
        driver.launch(lambda grid, *_, stream: grids.append(grid), (), count, SimpleNamespace())
    assert grids == [(1,), (1,), (2,), (8192,)]


def test_a_view_of_a_cupy_array_keeps_the_owner_alive(driver):
    dropped = []

    class Owner:
        def __del__(self):
            dropped.append(True)

    array = driver.view(0x1000, Field((4, 3), np.int16), Owner(), 0)
    assert (array.data.ptr, array.shape, array.dtype) == (0x1000, (4, 3), np.int16)
    rows = array[1:]
    del array
    assert not dropped
    del rows
    assert dropped


def test_nvrtc_compiles_every_kernel(driver):
    codes = list({code: None for _, code in variants()})
    machine_code = driver.compile(host_kernels.joined(codes), "90")
    names = set(re.findall(rb"\.text\.convert(\d+)\0", machine_code))
    assert len(names) == len(codes) > 100


@pytest.mark.parametrize("capability", ["75", "120"])
def test_nvrtc_compiles_for_old_and_new_cards(driver, capability):
    machine_code = driver.compile(variants()[-1][1], capability)
    assert machine_code.startswith(b"\x7fELF") and b".text.convert\0" in machine_code


def test_a_kernel_that_does_not_compile_shows_the_log(driver):
    with pytest.raises(al.LoaderError, match=r"sm_90.*nonsense"):
        driver.compile("nonsense x;", "90")


@pytest.fixture
def timed(monkeypatch):
    (gpu := TimedGpu()).install(monkeypatch)
    return gpu


def test_an_event_is_used_again_only_when_dropped_and_on_its_own_gpu(timed):
    driver = cuda()
    held, dropped = driver.record(0), driver.record(0)
    event = dropped.event
    assert event is not held.event
    del dropped
    timed.cupy.cuda.runtime.getDevice = lambda: 1
    assert driver.record(0).event is not event
    timed.cupy.cuda.runtime.getDevice = lambda: 0
    assert driver.record(0).event is event


def test_an_event_in_a_dead_cycle_stays_usable_and_is_still_waited_for(timed):
    driver = cuda()

    class Waiter:
        def __init__(self, event):
            self.event, self.cycle = event, self

        def __del__(self):
            driver.wait(self.event)

    gc.collect()
    Waiter(driver.record(0))  # the event is the older, so it is finalized first
    gc.collect()
    assert timed.calls["deviceSynchronize"] == 1
    assert driver.record(0).event is not None
    assert (timed.calls["eventCreate"], timed.calls["eventDestroy"]) == (1, 0)


def test_a_batch_takes_at_most_four_calls_that_release_the_gil(timed):
    rows = np.arange(400, dtype=np.int32).reshape(100, 4)
    with al.DataLoader(rows, device="cuda", num_workers=2, prefetch=2) as loader:
        assert [batch[0, 0] for batch in loader] == list(range(0, 400, 4))
    each_batch = {name: count for name, count in timed.calls.items() if count > 40}
    assert each_batch.keys() <= {"memcpyAsync", "eventRecord", "eventSynchronize"}
    assert sum(each_batch.values()) <= 400
