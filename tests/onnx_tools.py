"""Running a converted ONNX model as a GPU would, by other means than the converter's own."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
ort.set_default_logger_severity(4)


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def run(model, feed, optimise=False):
    options = ort.SessionOptions()
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def loads_at_default_options(model):
    """In another process, since some models crash the runtime."""
    code = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.stdin.buffer.read())"
    data = model.SerializeToString()
    return not subprocess.run(
        [sys.executable, "-c", code], input=data, capture_output=True
    ).returncode


def tensor_type(kind):
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return kind.tensor_type


def element_types(model):
    """Return the element type of every value, by name."""
    found = {}
    for graph in graphs(onnx.shape_inference.infer_shapes(model).graph):
        found |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            found[value.name] = tensor_type(value.type).elem_type
    return found


def in_real_half(model):
    """Return a float32 model that rounds after every node that writes a half tensor."""
    model = onnx.shape_inference.infer_shapes(model)

    def widen(tensor):
        if tensor.data_type in HALVES:
            array = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    def rewrite(graph):
        values = [*graph.input, *graph.value_info, *graph.output]
        halves = {v.name: t for v in values if (t := v.type.tensor_type.elem_type) in HALVES}
        for value in values:
            if tensor_type(value.type).elem_type in HALVES:
                tensor_type(value.type).elem_type = TensorProto.FLOAT
        for tensor in graph.initializer:
            widen(tensor)
        nodes = []
        for node in graph.node:
            for attribute in node.attribute:
                widen(attribute.t)
                if attribute.HasField("g"):
                    rewrite(attribute.g)
                if attribute.name in ("to", "dtype") and attribute.i in HALVES:
                    attribute.i = TensorProto.FLOAT
            after = []
            for index, name in enumerate(node.output):
                if name in halves:
                    node.output[index] = f"{name}/wide"
                    after += [
                        helper.make_node(
                            "Cast", [f"{name}/wide"], [f"{name}/half"], to=halves[name]
                        ),
                        helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT),
                    ]
            nodes += [onnx.NodeProto.FromString(node.SerializeToString()), *after]
        graph.ClearField("node")
        graph.node.extend(nodes)

    rewrite(model.graph)
    return model
