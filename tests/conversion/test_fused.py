"""Overflow inside one ONNX node, as ONNX's reference implementation shows it in real float16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import convert, half_nodes, model, normal, weight
from onnx_tools import run

import halfwise as hw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ALL_HALF = hw.Policy("float16", ops={"*": "half"})
PAST = "y, pk, pv = Attention(x, small, v, , x, v)"
# The body, the input's shape, and a scale at which the inside overflows but the result does not.
NODES = {
    "attention": ("y = Attention(x, x, v)", (1, 2, 8, 16), 300),
    "heads side by side": (
        "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, v)",
        (1, 8, 32),
        300,
    ),
    "a large scale": ("y = Attention<scale=100.0>(x, x, v)", (1, 2, 8, 16), 10),
    "past keys": (PAST, (1, 2, 8, 16), 300),
    "gemm": ("y = Gemm<alpha=0.001, transB=1>(x, x)", (8, 16), 300),
    "einsum": ('y = Einsum<equation="ij,kj,kl->il">(x, x, small)', (8, 16), 100),
    "l2 norm": ("y = LpNormalization(x)", (8, 16), 300),
    "length": ("y = ReduceL2(x)", (8, 16), 300),
    "local response": ("y = LRN<size=3>(x)", (4, 4, 2, 2), 300),
    "instance norm": ("y = InstanceNormalization(x, ones, ones)", (2, 4, 8), 300),
    "standardised": ("y = MeanVarianceNormalization<axes=[1]>(x)", (8, 16), 300),
}


def fused(body, shape):
    ranked = f"float[{','.join('?' * len(shape))}] y"
    arrays = {"v": normal(*shape, seed=1), "small": normal(*shape, scale=1e-3, seed=2)}
    return model(body, f"float{list(shape)} x", ranked, opset=23, ones=np.ones(4), **arrays)


def error(result, original, x):
    got, wanted = (ReferenceEvaluator(m).run(None, {"x": x})[0] for m in (result.model, original))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("policy", ["float16", ALL_HALF], ids=["default", "all half"])
@pytest.mark.parametrize("name", NODES)
def test_overflow_inside_a_node_is_seen(name, policy):
    body, shape, scale = NODES[name]
    original, x = fused(body, shape), normal(*shape, scale=scale)
    result = convert(original, (x,), policy=policy)
    assert "y" not in half_nodes(result)
    assert error(result, original, x) < 1e-2


@pytest.mark.parametrize("name", sorted(NODES.keys() - {"einsum", "standardised"}))
def test_the_same_node_is_half_on_small_values(name):
    body, shape, _ = NODES[name]
    x = normal(*shape, scale=0.2)
    assert "y" in half_nodes(convert(fused(body, shape), (x,), policy=ALL_HALF))


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_the_gates_of_a_recurrent_layer(op, gates):
    arrays = {"w": normal(1, gates * 16, 16, scale=30), "r": normal(1, gates * 16, 16, scale=0.1)}
    shapes = "float[5,2,16] x", "float[5,1,2,16] y"
    original, x = model(f"y = {op}<hidden_size=16>(x, w, r)", *shapes, **arrays), normal(5, 2, 16)
    assert "inside it" in convert(original, (1e3 * x,)).float32_nodes["y"]
    assert half_nodes(convert(original, (x / 100,))) == {"y"}


def test_the_runtimes_own_attention_stays_in_float32():
    body = """
        q = MatMul(x, w)  a = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, x)
        y = MatMul(a, w)"""
    original = model(body, "float[1,8,16] x", "float[1,8,16] y", w=weight())
    x = normal(1, 8, 16, scale=300)
    result = convert(original, (x,), policy=ALL_HALF)
    (node,) = [node for node in result.model.graph.node if node.domain]
    casts = {n.output[0]: n.attribute[0].i for n in result.model.graph.node if n.op_type == "Cast"}
    assert {casts.get(name, onnx.TensorProto.FLOAT) for name in node.input} == {1}
    np.testing.assert_allclose(run(result.model, {"x": x}), run(original, {"x": x}), atol=2)
