"""Every shape of ONNX graph converts to a valid one that matches."""

import io
import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx_models import F16, F32, convert, error, half_nodes, model, nodes, normal, stored, weight
from onnx_tools import graphs, in_real_half, loads_at_default_options, run
from torch import nn

import halfwise as hw
from halfwise.policy import When

X, W = normal(4, 16), weight()
ALL_HALF = hw.Policy("float16", ops={"*": "half"})
BRANCHES = """
    s = ReduceSum<keepdims=0>(x)  zero = Constant<value_float=0.0>()  c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[n,16] t) { t = MatMul(h, w) },
               else_branch = b () => (float[n,16] e) { e = Exp(h) }>
"""
LOOP = """
    m = Constant<value_int=3>()
    last, all = Loop(m, , h) <body = b (int64 i, bool go, float[n,16] v) =>
        (bool on, float[n,16] next, float[n,16] each) {
            on = Identity(go)  p = MatMul(v, w)  next = Tanh(p)  each = Exp(next) }>
    mean = ReduceMax<keepdims=0>(all)  y = Add(last, mean)
"""
BODIES = {
    "cast": "d = Cast<to=11>(h)  f = Cast<to=1>(d)  g = Cast<to=1>(f)  y = MatMul(g, w)",
    "cast to half": "d = Cast<to=10>(h)  f = Cast<to=1>(d)  y = MatMul(f, w)",
    "cast like": "k = Constant<value_int=3>()  f = CastLike(k, h)  y = Mul(h, f)",
    "cast as output": "y = Cast<to=1>(h)",
    "constant of shape": "s = Shape(h)  z = ConstantOfShape(s)  a = Add(h, z)  y = MatMul(a, w)",
    "constants": "k = Constant<value_float=0.5>()  a = Mul(h, k)  y = MatMul(a, w)",
    "random": "r = RandomNormalLike<seed=3.0>(h)  a = Add(h, r)  y = MatMul(a, w)",
    "eye": "e = EyeLike(w)  y = MatMul(h, e)",
    "concat": "c = Concat<axis=0>(h, x)  p = MatMul(c, w)  y, z = Split<num_outputs=2>(p)",
    "sequence": """
        e = SequenceEmpty()  s = SequenceInsert(e, h)  t = SequenceInsert(s, x)
        i = Constant<value_int=0>()  a = SequenceAt(t, i)  y = MatMul(a, w)""",
    "optional": "o = Optional(h)  a = OptionalGetElement(o)  y = MatMul(a, w)",
    "if": BRANCHES,
    "loop": LOOP,
    "scan": """
        v = Constant<value=float[16] {0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0}>()
        last, y = Scan(v, h) <num_scan_inputs=1, scan_output_axes=[0], body = b
            (float[16] s, float[16] row) => (float[16] next, float[16] out) {
                p = MatMul(s, w)  a = Add(p, row)  next = Tanh(a)  out = Identity(next) }>""",
    "layer norm": "y, m = LayerNormalization(h, b)",
    "unsorted": "y = Relu(a)  a = MatMul(h, w)",
}


def chain(body, **options):
    return model(f"h = MatMul(x, w) {body}", w=W, b=normal(16), **options)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("policy", ["float16", ALL_HALF], ids=["default", "all half"])
def test_it_loads_and_matches(name, policy):
    original = chain(BODIES[name])
    result = convert(original, (X,), (-X,), policy=policy)
    assert {node.name for node in nodes(result, "MatMul")} <= half_nodes(result)
    assert stored(result)["w"] == F16
    for x in X, -X:
        assert 0 < error(result, original, x=x) < 3e-3
        got, wanted = run(result.model, {"x": x}, optimise=True), run(original, {"x": x})
        np.testing.assert_allclose(got[0], wanted[0], atol=0.03, rtol=0.01)


@pytest.mark.parametrize("name", ["if", "loop", "scan", "sequence", "random"])
def test_the_reported_error_is_the_real_one(name):
    original = chain(BODIES[name])
    result = convert(
        original, {"x": X}, policy=ALL_HALF, metric=lambda a, b: (a - b).norm() / b.norm()
    )
    assert result.error == pytest.approx(error(result, original, x=X), rel=0.01)


@pytest.mark.parametrize("name", ["if", "loop", "constants", "constant of shape", "sequence"])
def test_bfloat16(name):
    original = chain(BODIES[name], opset=22)
    result = convert(original, (X,), (-X,), policy="bfloat16", tolerance=0.02)
    assert stored(result)["w"] == onnx.TensorProto.BFLOAT16
    assert result.half_share == 1
    assert 5e-4 < error(result, original, x=X) < 2e-2


def test_bfloat16_raises_the_opset_for_a_convolution():
    shapes = "float[n,4,8,8] x", "float[n,32,6,6] y"
    original = model("y = Conv(x, w)", *shapes, opset=11, w=normal(32, 4, 3, 3))
    result = convert(original, (normal(2, 4, 8, 8),), policy="bf16")
    assert half_nodes(result) == {"y"}
    assert 1e-3 < result.error < 1e-2
    assert "from 11 to 22" in str(result)


def test_an_overflow_in_a_body_is_seen():
    body = LOOP.replace("next = Tanh(p)", "q = Mul(p, p)  r = MatMul(q, w)  next = Softsign(r)")
    original, x = chain(body), normal(4, 16, scale=400)
    assert not error(convert(original, (X,)), original, x=x) < 1
    assert error(convert(original, (x,), tolerance=0.05), original, x=x) < 0.05


def test_a_loop_casts_what_it_captures_outside_itself():
    result = convert(chain(LOOP.replace("MatMul(v, w)", "MatMul(x, w)")), (X,))
    (loop,) = nodes(result, "Loop")
    assert "x" not in {name for node in loop.attribute[0].g.node for name in node.input}
    assert sum(node.input == ["x"] for node in nodes(result, "Cast")) == 1


def test_sibling_bodies_may_share_names_and_hold_weights():
    original = chain(
        BRANCHES.replace("MatMul(h, w)", "MatMul(h, v)").replace("Exp(h)", "MatMul(h, v)")
    )
    for seed, body in enumerate([*graphs(original.graph)][1:]):
        body.initializer.append(onnx.numpy_helper.from_array(normal(16, 64, seed=seed), "v"))
        body.output[0].type.tensor_type.shape.dim[1].dim_value = 64
    original.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 64
    result = convert(original, (X,), (-X,))
    assert max(error(result, original, x=x) for x in (X, -X)) < 2e-3
    assert result.half_share == 1


def test_unnamed_nodes_and_outputs_that_are_also_read():
    outputs = "float[n,16] h, float[n,16] y, float[n,16] x, float[16,16] w"
    original = chain("y = MatMul(h, w)", outputs=outputs)
    for node in original.graph.node:
        node.name = ""
    result = convert(original, (X,))
    assert 0 < error(result, original, x=X) < 2e-3
    assert all(v.type.tensor_type.elem_type == F32 for v in result.model.graph.output)


def test_functions():
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = f"""
        {header} Inner <k> (a, m) => (b) {{ p = MatMul(a, m)  b = LeakyRelu<alpha: float = @k>(p) }}
        {header} Outer (a, m) => (b) {{
            p = local.Inner<k=0.1>(a, m)  b = local.Inner<k=0.5>(p, m) }}
    """
    original = chain("y = local.Outer(h, w)", functions=functions)
    result = convert(original, (X,))
    assert len(half_nodes(result)) == 5
    assert error(result, original, x=X) < 2e-3


def test_an_unknown_op_stays_and_types_resume_after_it():
    original = chain("u = com.microsoft.Gelu(h)  r = Relu(u)  p = MatMul(r, w)  y = Tanh(p)")
    result = convert(original, (X,))
    assert result.float32_nodes["u"] == "the op is unknown"
    assert "u (com.microsoft::Gelu)" in str(result)
    assert result.half_share == 1
    np.testing.assert_allclose(run(result.model, {"x": X}), run(original, {"x": X}), atol=0.01)


def test_a_value_is_cast_once_and_float32_neighbours_need_no_cast():
    body = "a = MatMul(x, w)  b = MatMul(x, w)  e = Exp(a)  f = Log(e)  g = Exp(a)  s = Add(f, g)"
    result = convert(model(f"{body} t = Add(s, x)  y = MatMul(t, w)", w=W), (X,))
    assert sorted(node.input[0] for node in nodes(result, "Cast")) == ["a", "t", "x", "y_uncast"]
    assert result.casts == 4


def test_a_follower_goes_where_the_cast_is_smallest():
    shapes = "float[n,1,16] x", "float[n,64,16] y"
    body = "h = MatMul(x, w)  big = Expand(h, size)  y = Relu(big)"
    original = model(body, *shapes, w=W, size=[1, 64, 16])
    assert half_nodes(convert(original, (X[:, None],))) == {"h"}


def test_a_shared_weight_is_stored_once():
    original = model("h = MatMul(x, w)  e = Exp(w)  y = MatMul(h, e)", w=W)
    assert stored(convert(original)) == {"w": F16}
    exact = convert(original, policy=hw.Policy("fp16", modules={"e": "float32"}))
    assert stored(exact) == {"w": F32}
    assert not nodes(exact, "Constant")


def test_options_for_weights_and_for_inputs_and_outputs():
    original = chain("y = Add(h, b)")
    assert set(stored(convert(original, (X,), half_weights=False)).values()) == {F32}
    result = convert(original, (X,), half_io=True)
    assert not nodes(result, "Cast")
    (got,) = run(result.model, {"x": X.astype(np.float16)})
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, run(original, {"x": X})[0], atol=0.01)


def test_converting_twice_changes_nothing():
    once = convert(chain(LOOP), (X,))
    twice = convert(once.model)
    assert twice.model.SerializeToString() == once.model.SerializeToString()
    assert "already converted" in str(twice)
    with pytest.raises(hw.PrecisionError, match="already converted, to float16"):
        hw.convert(once.model, policy="bfloat16")
    del once.model.metadata_props[:]  # As if another tool had converted it.
    assert [n.op_type for n in nodes(convert(once.model))] == [n.op_type for n in nodes(once)]


def test_float32_changes_nothing():
    original = chain("y = Relu(h)")
    assert convert(original, (X,), policy="float32").model == original


def test_weights_that_are_listed_as_inputs():
    body, arrays = "h = MatMul(x, w)  y = Add(h, b)", {"w": W, "b": normal(16)}
    habit = convert(model(body, "float[n,16] x, float[16,16] w, float[16] b", **arrays), (X,))
    assert [value.name for value in habit.model.graph.input] == ["x"]
    default = model(body, "float[n,16] x, float[16] b", **arrays)
    assert error(convert(default, (X,)), default, x=X, b=normal(16, seed=5)) < 2e-3


@pytest.mark.parametrize(
    "fields",
    [
        {"ops": {"Gemm": "float32"}},
        {"ops": {"onnx::gemm": "float32"}},
        {"ops": {"addmm": "float32"}},
        {"ops": {"Gemm": When("transB", [1], "float32")}},
        {"modules": {"/head/*": "float32"}},
        {"modules": {"head.0": "float32"}},
    ],
    ids=str,
)
def test_the_policy_reaches_a_node(fields):
    original = model("h = MatMul(x, w)  y = Gemm<transB=1>(h, v)", w=W, v=weight(2))
    original.graph.node[1].name = "/head/head.0/Gemm"
    result = convert(original, (X,), policy=hw.Policy("float16", **fields))
    assert half_nodes(result) == {"h"}
    assert stored(result) == {"w": F16, "v": F32}
    assert "policy" in result.float32_nodes["/head/head.0/Gemm"]


def test_a_pattern_that_matches_no_node_warns():
    with pytest.warns(hw.PrecisionWarning, match="'nothing' matches no"):
        convert(chain("y = Relu(h)"), policy=hw.Policy("fp16", modules={"nothing": "float32"}))


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.rnn, self.head = (
            layer(8, 16, 2, bidirectional=True, batch_first=True),
            nn.Linear(32, 4),
        )

    def forward(self, x, *states):
        return self.head(self.rnn(x, states[0] if len(states) == 1 else states or None)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "states"), [(nn.LSTM, 0), (nn.LSTM, 2), (nn.GRU, 0), (nn.GRU, 1)]
)
def test_recurrent_layers(layer, states):
    def feed(batch, length):
        return {"x": normal(batch, length, 8)} | {
            f"s{i}": normal(4, batch, 16) for i in range(states)
        }

    file, example = io.BytesIO(), feed(2, 5)
    axes = {name: {1: "batch"} for name in example} | {"x": {0: "batch", 1: "length"}}
    args = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(
        Tagger(layer), args, file, input_names=[*example], dynamic_axes=axes, dynamo=False
    )
    original = onnx.load_from_string(file.getvalue())
    result = convert(original, example)
    assert result.half_share == 1
    assert loads_at_default_options(result.model)
    for sizes in (1, 1), (3, 40):
        assert 0 < error(result, original, **feed(*sizes)) < 3e-3


@pytest.mark.parametrize(
    ("shape", "modules"),
    [*itertools.product(["a,b,16", "16,16,16"], [{}, {"y": "float32"}])],
    ids=str,
)
def test_a_transposed_batch_before_a_product_does_not_crash_the_runtime(shape, modules):
    body = "h = MatMul(x, w)  r = Relu(h)  t = Transpose<perm=[1,0,2]>(r)  y = MatMul(t, v)"
    original = model(body, f"float[{shape}] x", "float[?,?,16] y", w=W, v=weight(2))
    result = convert(original, (normal(16, 16, 16),), policy=hw.Policy("fp16", modules=modules))
    assert loads_at_default_options(result.model)
    assert error(result, original, x=normal(16, 16, 16)) < 2e-3


@pytest.mark.parametrize("policy", ["float16", "bfloat16"])
def test_maps_as_inputs_and_outputs(policy):
    labels = list(range(16))
    body = f"""
        v = ai.onnx.ml.DictVectorizer<int64_vocabulary={labels}>(x)  h = MatMul(v, w)
        p = Softmax(h)  y = ai.onnx.ml.ZipMap<classlabels_int64s={labels}>(p)
    """
    original = model(body, "map(int64,float) x", "seq(map(int64,float)) y", 11, w=9 * weight())
    original.opset_import.add(domain="ai.onnx.ml", version=1)
    feed = {"x": dict(enumerate(normal(16).tolist()))}
    result = convert(original, feed, policy=policy, tolerance=0.05)
    assert "h" in half_nodes(result)
    assert result.model.graph.output[0].type.HasField("sequence_type")
    got, wanted = (run(m, feed)[0][0] for m in (in_real_half(result.model), original))
    assert got == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize(
    ("order", "step", "ops"),
    [
        ("1,2,0,3", "Dropout(t)", {"matmul": "float32"}),
        ("1,2,0,3", "Add(t, zero)", {"matmul": "float32"}),
        ("1,2,0,3", "Div(t, two)", {"*": "half"}),
        ("1,0,2,3", "Transpose<perm=[0,2,1,3]>(t)", {"matmul": "float32"}),
    ],
)
def test_a_transposed_batch_behind_steps_that_the_runtime_removes(order, step, ops):
    first = "Identity(x)" if "*" in ops else "Conv(x, c)"
    body = f"h = {first}  t = Transpose<perm=[{order}]>(h)  u = {step}  y = MatMul(u, w)"
    arrays = {"w": weight(1, 4), "c": normal(4, 4, 1, 1), "zero": 0.0, "two": 2.0}
    original = model(body, "float[4,4,4,4] x", "float[4,4,4,4] y", **arrays)
    result = convert(original, (normal(4, 4, 4, 4),), policy=hw.Policy("fp16", ops=ops))
    assert loads_at_default_options(result.model)
    assert error(result, original, x=normal(4, 4, 4, 4)) < 2e-3
