"""Calibration data in Samsung ONE's HDF5 layout: `/value/<sample>/<input>`."""

import math
import os
from collections.abc import Mapping
from threading import Thread
from typing import Any

import numpy as np

from asyncloader._util import checks, dtypes, filenames
from asyncloader._util.dtypes import Array
from asyncloader._util.layout import Field
from asyncloader.datasets._formats.hdf5 import file as _h5
from asyncloader.datasets._formats.hdf5.models import Model, ModelInput, read_model
from asyncloader.datasets._formats.spool import Spool
from asyncloader.datasets._io.file import File
from asyncloader.datasets._io.opening import open_one
from asyncloader.datasets._protocol import RowDataset
from asyncloader.errors import DataError, OptionError, OptionTypeError, SampleIndexError

_LAYOUT = "Calibration data is stored as /value/<sample>/<input>, each numbered 0, 1, 2 and so on."


class CalibrationDataset(RowDataset):
    """The samples of a ONE calibration file, each a tuple with an array for each model input.

    `model` is a .circle, .tflite or .onnx file, and needs the `models` extra. Each read then checks
    the number of inputs and their dtypes and shapes. Nothing is ever cast. Shapes may vary between
    samples, so `get_batch` and `read_into` do not work. The other options are for URLs, as in
    `open_files`.
    """

    _al_one_by_one = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: str | os.PathLike[str] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: filenames.PathLike | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        storage = {"storage_options": storage_options, "cache": cache, "cache_bytes": cache_bytes}
        file = _h5.H5File(open_one("CalibrationDataset", path, **storage), Spool())
        inputs = None if model is None else read_model(open_one("model=", model, **storage))
        self._al_reader = _Samples(file, inputs)
        super().__init__(self._al_reader.length, Field((), object), files=[file.data])

    def num_inputs(self, i: int) -> int:
        """How many inputs sample `i` holds, whatever the model takes."""
        return self._al_reader.count(self._al_index(i))

    def read_input(self, i: int, j: int, out: Any = None) -> Array:
        """Input `j` of sample `i`. With `out`, the result is a view of that memory.

        `out` is a writable, C-contiguous array or CPU tensor of the input's dtype and shape, or a
        flat buffer of exactly its bytes, such as a `bytearray`. A failed check leaves it untouched.
        """
        sample = self._al_index(i)
        return self._al_reader.one(sample, checks.integer("j", j, minimum=-(2**63)), out)

    def read_rows(self, indices: Array, out: Any) -> None:
        for row, index in enumerate(indices.tolist()):
            out[row] = self._al_reader.all(index)

    def release(self) -> None:
        self._al_reader.file.release()

    def _al_release(self) -> list[Thread]:
        self.release()
        return self._al_reader.file.closing()

    def _al_batch_reader(self) -> None:
        """Samples may differ in their number of inputs, so only a collate step batches them."""

    def _al_details(self) -> list[str]:
        samples = self._al_reader
        inputs = [f"({', '.join(map(str, samples.model.inputs))})"] if samples.model else []
        return [*inputs, repr(samples.file.path), "raw" if samples.is_raw else "typed"]


def has_layout(stored: File) -> bool:
    """Whether an HDF5 file has a group for sample 0, as a calibration file does."""
    file = _h5.H5File(stored, Spool())
    try:
        with file.reading() as root:
            return _h5.is_group(file.trace(root, "value/0"))
    finally:
        file.close()


class _Samples:
    """Reads the inputs of a sample, and checks them against the layout and the model."""

    def __init__(self, file: _h5.H5File, model: Model | None) -> None:
        self.file, self.model = file, model
        try:
            with file.reading() as root:
                value = file.find(root, "value")
                if not _h5.is_group(value):
                    raise DataError(f"{file.path!r} has no group 'value'. {_LAYOUT}")
                self.is_raw = "rawData" in value.attrs  # ONE never looks at its value.
                self.length = self._numbered(value)
                if self.length == 0:
                    raise DataError(f"{file.path!r} holds no samples. {_LAYOUT}")
                self._group(root, 0)
        finally:
            file.close()

    def count(self, sample: int) -> int:
        with self.file.reading() as root:
            return self._numbered(self._group(root, sample))

    def all(self, sample: int) -> tuple[Array, ...]:
        with self.file.reading() as root:
            group, count = self._checked_group(root, sample)
            return tuple(self._read(group, number, None) for number in range(count))

    def one(self, sample: int, number: int, out: Any) -> Array:
        with self.file.reading() as root:
            group, count = self._checked_group(root, sample)
            if not -count <= number < count:
                raise SampleIndexError(
                    f"Input {number} is out of range for sample {sample} of {self.file.path!r}, "
                    f"which has {_inputs(count)}."
                )
            return self._read(group, number % count, out)

    def _numbered(self, group: Any) -> int:
        """The number of members, whose names must count from 0."""
        names = list(group)
        wanted = {str(number) for number in range(len(names))}
        if strays := [name for name in names if name not in wanted]:
            missing = min(wanted.difference(names), key=int)
            raise DataError(
                f"{self.file.place(group)} has {strays[0]!r} but no {missing!r}. {_LAYOUT}"
            )
        return len(names)

    def _group(self, root: Any, sample: int) -> Any:
        group = self.file.find(root, f"value/{sample}")
        if not _h5.is_group(group):
            raise DataError(f"'/value/{sample}' in {self.file.path!r} is not a group. {_LAYOUT}")
        return group

    def _checked_group(self, root: Any, sample: int) -> tuple[Any, int]:
        group = self._group(root, sample)
        count = self._numbered(group)
        if self.model is not None and count != len(self.model.inputs):
            raise DataError(
                f"Sample {sample} of {self.file.path!r} has {_inputs(count)}, "
                f"but {self.model.path!r} takes {len(self.model.inputs)}."
            )
        if count == 0:
            raise DataError(f"Sample {sample} of {self.file.path!r} has no inputs. {_LAYOUT}")
        return group, count

    def _read(self, group: Any, number: int, out: Any) -> Array:
        dataset = self.file.find(group, str(number))
        if not _h5.is_dataset(dataset):
            raise DataError(f"'{number}' of {self.file.place(group)} is not a dataset. {_LAYOUT}")
        stored = self.file.numeric_field(dataset)
        if stored.nbytes and not dataset.id.get_storage_size():
            raise DataError(f"{self.file.place(dataset)} was created but never written.")
        field = self._field(self.file.place(dataset), stored, number)
        array = np.empty(field.shape, field.dtype) if out is None else _view(out, field)
        _h5.read_whole(dataset, array.reshape(-1).view(stored.dtype).reshape(stored.shape))
        return array

    def _field(self, place: str, stored: Field, number: int) -> Field:
        """What the caller gets for an input that is stored so."""
        if self.is_raw and stored.dtype != np.uint8:
            raise DataError(
                f"{place} is {stored!r}, but the 'rawData' attribute of '/value' promises uint8 "
                "bytes. Delete the attribute if the inputs are typed."
            )
        if self.model is None:
            return stored
        wanted = self.model.inputs[number]
        fault = _raw_fault(stored.nbytes, wanted) if self.is_raw else _typed_fault(stored, wanted)
        if fault:
            raise DataError(
                f"{place} is {stored!r}, and input {number} ({wanted.name!r}) of "
                f"{self.model.path!r} is {wanted}: {fault}."
            )
        if not self.is_raw:
            return stored
        assert wanted.shape is not None
        free = stored.nbytes // max(_fixed_bytes(wanted), 1)
        return Field((free if size is None else size for size in wanted.shape), wanted.dtype)


def _inputs(count: int) -> str:
    return "1 input" if count == 1 else f"{count} inputs"


def _typed_fault(stored: Field, wanted: ModelInput) -> str | None:
    if stored.dtype != wanted.dtype:
        return "the dtypes differ"
    if wanted.shape is None:
        return None
    if len(stored.shape) != len(wanted.shape):
        return "the ranks differ"
    for axis, (size, needed) in enumerate(zip(stored.shape, wanted.shape, strict=True)):
        if needed not in (None, size):
            return f"dimension {axis} differs"
    return None


def _fixed_bytes(wanted: ModelInput) -> int:
    """The size of the input with 1 for each dynamic dimension."""
    return wanted.dtype.itemsize * math.prod(n for n in wanted.shape or () if n is not None)


def _raw_fault(nbytes: int, wanted: ModelInput) -> str | None:
    if wanted.shape is None or wanted.shape.count(None) > 1:
        return "raw bytes can settle only one dynamic dimension, so store typed arrays"
    unit = _fixed_bytes(wanted)
    if None in wanted.shape and unit:
        return f"that takes a multiple of {unit} bytes" if nbytes % unit else None
    return f"that takes {unit} bytes" if nbytes != unit else None


def _view(out: Any, field: Field) -> Array:
    """The caller's memory as an array of `field`."""
    try:
        if dtypes.is_tensor(out) and dtypes.is_host_tensor(out):
            out = dtypes.from_tensor(out)
        array = np.asarray(out if isinstance(out, np.ndarray) else memoryview(out))
    except (TypeError, ValueError):
        raise OptionTypeError(
            f"out must be an array, a CPU tensor or a buffer, not {type(out).__name__}."
        ) from None
    if not (array.flags.writeable and array.flags.c_contiguous):
        raise OptionError("out must be writable and C-contiguous.")
    given = Field(array.shape, array.dtype)
    if given == field:
        return array
    if array.shape == (field.nbytes,) and array.dtype in ("uint8", "S1"):
        return array.view(field.dtype).reshape(field.shape)
    raise OptionError(f"out is {given!r}, but must be {field!r} or {field.nbytes} flat bytes.")
