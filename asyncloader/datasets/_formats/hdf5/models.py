"""The inputs that a circle, TFLite or ONNX model declares, read with each format's own package."""

import mmap
import os
import struct
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from asyncloader._util import dtypes
from asyncloader._util.dtypes import DType
from asyncloader._util.exceptions import require
from asyncloader.datasets._formats import headers
from asyncloader.datasets._io.file import File
from asyncloader.errors import DataError, LoaderError, OptionError

_IDENTIFIERS = {".circle": b"CIR0", ".tflite": b"TFL3"}
_MAX_AXES = 64  # This is NumPy's limit.
_MAX_ONNX_BYTES = 2**31 - 1  # This is protobuf's limit.
# The flatbuffers runtime has no verifier: a bad offset fails in whichever call meets it.
_FLATBUFFER_ERRORS = (struct.error, ValueError, TypeError, IndexError, OverflowError)


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None  # None is a dynamic dimension or an unknown rank.

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"


@dataclass(frozen=True)
class Model:
    path: str
    inputs: tuple[ModelInput, ...]


def read_model(file: File) -> Model:
    """The inputs in order. The suffix names the format, and the content must agree."""
    suffix = os.path.splitext(file.path)[1].lower()
    if suffix not in (*_IDENTIFIERS, ".onnx"):
        raise OptionError(f"model must be a .circle, .tflite or .onnx file, not {file.path!r}.")
    with file.open() as stream:
        start = stream.read(64)
    for other, identifier in _IDENTIFIERS.items():
        if start[4:8] == identifier and other != suffix:
            raise DataError(f"{file.path!r} holds a {other} model. Give it that suffix.")
    if suffix == ".onnx":
        inputs = _onnx_inputs(file, start)
    elif start[4:8] == _IDENTIFIERS[suffix]:
        inputs = _flatbuffer_inputs(file, suffix)
    else:
        raise headers.wrong_format(repr(file.path), f"a {suffix} model", start)
    if not inputs:
        raise DataError(f"{file.path!r} is a model with no inputs.")
    return Model(file.path, tuple(inputs))


def _content(file: File) -> Any:
    """All its bytes. A local file is mapped, so that its weights are never read."""
    with file.open() as stream:
        if file.remote:
            return stream.read()
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _package(module: str, suffix: str) -> Any:
    return require(module, purpose=f"Reading a {suffix} model", install="onnx tflite circle-schema")


def _flatbuffer_inputs(file: File, suffix: str) -> list[ModelInput]:
    if suffix == ".circle":
        schema = _package("circle_schema", suffix).circle
        root, codes = schema.Model.Model, schema.TensorType.TensorType
    else:
        schema = _package("tflite", suffix)
        root, codes = schema.Model, schema.TensorType
    types = {code: name for name, code in vars(codes).items() if name.isupper()}
    try:
        model = root.GetRootAs(_content(file))
        if not model.SubgraphsLength():
            raise ValueError("it has no subgraph")
        for number in range(model.BuffersLength()):
            model.Buffers(number).DataAsNumpy()  # This view fails if the weights are cut short.
        graph = model.Subgraphs(0)
        indices = graph.InputsAsNumpy().tolist() if graph.InputsLength() else []
        return [_tensor(file, graph, index, types) for index in indices]
    except LoaderError:
        raise
    except _FLATBUFFER_ERRORS as error:
        raise DataError(
            f"{file.path!r} is a truncated or damaged {suffix} model: {str(error)[:200]!r}."
        ) from None
    finally:
        file.release()


def _tensor(file: File, graph: Any, index: int, types: dict[int, str]) -> ModelInput:
    if not 0 <= index < graph.TensorsLength():
        raise ValueError(f"an input is tensor {index} of {graph.TensorsLength()}")
    tensor = graph.Tensors(index)
    rank = tensor.ShapeLength()
    if rank > _MAX_AXES or tensor.ShapeSignatureLength() not in (0, rank):
        raise ValueError(f"tensor {index} has an impossible shape")
    # A dynamic dimension is 1 in the shape and -1 in the signature, which is optional.
    size = tensor.ShapeSignature if tensor.ShapeSignatureLength() else tensor.Shape
    shape = tuple(None if size(axis) < 0 else size(axis) for axis in range(rank))
    name = (tensor.Name() or b"").decode(errors="replace")
    kind = types.get(tensor.Type(), f"number {tensor.Type()}")
    return ModelInput(name, _dtype(file, name, kind, kind.lower()), shape)


def _onnx_inputs(file: File, start: bytes) -> list[ModelInput]:
    onnx = _package("onnx", ".onnx")
    decode_error = _package("google.protobuf.message", ".onnx").DecodeError
    if file.size > _MAX_ONNX_BYTES:
        raise DataError(f"{file.path!r} is over 2 GiB, which an .onnx file cannot be.")
    try:
        with file.open() as stream:
            model = onnx.load_model_from_string(stream.read())  # This never opens external data.
        is_whole = model.ir_version > 0 and model.HasField("graph")
    except decode_error:
        is_whole = False
    if not is_whole:
        raise headers.wrong_format(repr(file.path), "a whole, undamaged .onnx model", start)
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    return [_value(file, onnx, value) for value in model.graph.input if value.name not in weights]


def _value(file: File, onnx: Any, value: Any) -> ModelInput:
    if not value.type.HasField("tensor_type"):
        raise _unsupported(file, value.name, str(value.type.WhichOneof("value")))
    tensor = value.type.tensor_type
    code = tensor.elem_type
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise _unsupported(file, value.name, f"number {code}")
    kind = onnx.TensorProto.DataType.Name(code)
    dtype = _dtype(file, value.name, kind, onnx.helper.tensor_dtype_to_np_dtype(code))
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in tensor.shape.dim
    )
    return ModelInput(value.name, dtype, shape if tensor.HasField("shape") else None)


def _dtype(file: File, name: str, kind: str, spelled: Any) -> DType:
    try:
        dtype: DType = np.dtype(spelled)
    except (TypeError, ValueError):
        raise _unsupported(file, name, kind) from None
    category = dtypes.category(dtype)
    if category == "other":
        raise _unsupported(file, name, kind)
    # Models pack several such values into a byte, where ml_dtypes gives each its own.
    info: Any = {"integer": ml_dtypes.iinfo, "floating": ml_dtypes.finfo}.get(category)
    if info is not None and info(dtype).bits < 8:
        raise _unsupported(file, name, kind)
    return dtype


def _unsupported(file: File, name: str, kind: str) -> DataError:
    return DataError(
        f"Input {name!r} of {file.path!r} has type {kind}, but only tensors of whole-byte numbers "
        "can be checked. Leave out model= to read the data as it is stored."
    )
