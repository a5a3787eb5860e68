"""Small ONNX models from text, and what a converted one must satisfy."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx_tools import element_types, graphs, in_real_half, run

import halfwise as hw

F32, F16 = TensorProto.FLOAT, TensorProto.FLOAT16


def model(body, inputs="float[n,16] x", outputs="float[n,16] y", opset=18, functions="", **arrays):
    """Each node is named after its first output."""
    imports = f'["": {opset}, "local": 1, "com.microsoft": 1]'
    text = f"<ir_version: 10, opset_import: {imports}> g ({inputs}) => ({outputs}) {{ {body} }}"
    result = onnx.parser.parse_model(f"{text} {functions}")
    for name, array in arrays.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        result.graph.initializer.append(numpy_helper.from_array(array, name))
    for graph in graphs(result.graph):
        for node in graph.node:
            node.name = node.output[0]
    return result


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def weight(seed=1, size=16):
    return normal(size, size, scale=size**-0.5, seed=seed)


def convert(original, *examples, **options):
    """Convert, and check what always holds."""
    before = original.SerializeToString()
    result = hw.convert(original, list(examples), **options)
    assert original.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)
    assert [v.name for v in result.model.graph.output] == [v.name for v in original.graph.output]
    return result


def error(result, original, **feed):
    """Return the worst relative error with real half rounding."""
    converted = getattr(result, "model", result)
    pairs = zip(run(in_real_half(converted), feed), run(original, feed), strict=True)
    wide = [(np.asarray(a, np.float64), np.asarray(b, np.float64)) for a, b in pairs]
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in wide])


def nodes(result, op_type=None):
    found = [node for graph in graphs(result.model.graph) for node in graph.node]
    return [node for node in found if op_type in (None, node.op_type)]


def half_nodes(result):
    """Return the names of the nodes that read or write half, casts and constants aside."""
    types = element_types(result.model)
    return {
        node.name
        for node in nodes(result)
        if node.op_type not in ("Cast", "Constant")
        and any(
            types.get(name) in (F16, TensorProto.BFLOAT16) for name in (*node.input, *node.output)
        )
    }


def stored(result):
    return {tensor.name: tensor.data_type for tensor in result.model.graph.initializer}


def naively_converted(original):
    """ONNX Runtime's own converter, to show that a test's model is one that goes wrong."""
    import onnx_ir as ir
    from onnxruntime.transformers.float16 import convert_float_to_float16

    copy = onnx.ModelProto.FromString(original.SerializeToString())
    result = ir.from_proto(convert_float_to_float16(copy, keep_io_types=True))
    result.graph.sort()
    return ir.to_proto(result)
