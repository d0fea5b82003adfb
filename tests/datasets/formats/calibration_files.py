"""Writers of calibration files, and of models that only declare their inputs."""

import flatbuffers
import h5py
import numpy as np
import onnx
from circle_schema import circle


def write_samples(path, samples, raw=None):
    with h5py.File(path, "w") as file:
        value = file.create_group("value")
        if raw is not None:
            value.attrs["rawData"] = raw
        for i, sample in enumerate(samples):
            group = value.create_group(str(i))
            for j, array in enumerate(sample):
                group[str(j)] = array
    return path


def as_bytes(array):
    return np.frombuffer(array.tobytes(), "uint8")


def write_model(path, *inputs):
    """Each input is a dtype's name and a shape, with -1 for a dynamic dimension."""
    path.write_bytes(_onnx(inputs) if path.suffix == ".onnx" else _flatbuffer(path, inputs))
    return path


def onnx_bytes(inputs, **more):
    graph = onnx.helper.make_graph([], "graph", inputs, [], **more)
    return onnx.helper.make_model(graph).SerializeToString()


def _onnx(inputs):
    names = {"float32": "FLOAT", "float64": "DOUBLE"}
    return onnx_bytes(
        [
            onnx.helper.make_tensor_value_info(
                f"in{j}",
                getattr(onnx.TensorProto, names.get(dtype, dtype.upper())),
                None if shape is None else ["n" if size < 0 else size for size in shape],
            )
            for j, (dtype, shape) in enumerate(inputs)
        ]
    )


def _flatbuffer(path, inputs):
    """The two formats share these tables. The tensors lie in the reverse of the inputs' order."""
    graph, model = circle.SubGraph.SubGraphT(), circle.Model.ModelT()
    graph.tensors, graph.inputs = [], list(reversed(range(len(inputs))))
    for j, (dtype, shape) in enumerate(inputs):
        tensor = circle.Tensor.TensorT()
        tensor.name, tensor.type = f"in{j}", getattr(circle.TensorType.TensorType, dtype.upper())
        tensor.shape = [abs(size) for size in shape] or None
        tensor.shapeSignature = list(shape) if -1 in shape else None
        graph.tensors.insert(0, tensor)
    model.subgraphs = [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"CIR0" if path.suffix == ".circle" else b"TFL3")
    return bytes(builder.Output())
