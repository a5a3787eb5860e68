"""Graphs that load after a naive conversion, but give wrong numbers."""

import numpy as np
import pytest
from onnx_models import (
    F16,
    F32,
    convert,
    error,
    half_nodes,
    model,
    naively_converted,
    normal,
    stored,
    weight,
)
from onnx_tools import in_real_half, run

import halfwise as hw

pytestmark = pytest.mark.filterwarnings("ignore:the float32 number")

X, W = normal(4, 16), weight()
ALL_HALF = hw.Policy("float16", ops={"*": "half"})
each_policy = pytest.mark.parametrize("policy", ["float16", ALL_HALF], ids=["default", "all half"])


def goes_wrong_naively(original, **feed):
    return not error(naively_converted(original), original, **feed) < 0.05


@each_policy
@pytest.mark.parametrize(
    "body",
    [
        "y = Div(h, big)",
        "y = Mul(h, small)",
        "s = Shape(h)  e = Expand(big, s)  y = Div(h, e)",
        "d = Constant<value=double {1e6}>()  c = Cast<to=1>(d)  y = Div(h, c)",
        "s = Shape(h)  e = ConstantOfShape<value=float[1] {1e-9}>(s)  y = Mul(h, e)",
        "y = Div(h, mixed)",
    ],
)
def test_a_constant_that_half_cannot_hold(body, policy):
    original = model(
        f"h = MatMul(x, w) {body}", w=W, big=1e6, small=1e-9, mixed=[1e-9] + [1.0] * 15
    )
    result = convert(original, (X,), policy=policy)
    assert half_nodes(result) <= {"h", "s"}
    assert error(result, original, x=X) < 2e-3


def test_the_naive_converter_clamps_a_constant():
    assert goes_wrong_naively(model("h = MatMul(x, w)  y = Div(h, big)", w=W, big=1e6), x=X)


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_a_weight_is_never_clamped_or_flushed(scale):
    original = model("h = MatMul(x, w)  y = MatMul(h, v)", w=W, v=weight(2) * scale)
    result = convert(original, (X,))
    assert stored(result) == {"w": F16, "v": F32}
    assert error(result, original, x=X) < 2e-3
    assert "stay in float32: v" in str(result)


@pytest.mark.parametrize(
    ("policy", "examples"), [("float16", [(X,)]), (ALL_HALF, [(X,)]), (ALL_HALF, [])]
)
@pytest.mark.parametrize("square", ["Mul(h, h)", "Pow(h, two)"])
def test_a_hand_written_rms_norm_of_large_values(policy, examples, square):
    body = f"""
        h = MatMul(x, w)  q = {square}  m = ReduceMean<axes=[-1]>(q)  a = Add(m, eps)  r = Sqrt(a)
        n = Div(h, r)  y = MatMul(n, w)
    """
    original = model(body, opset=13, w=W, two=2.0, eps=1e-3)
    assert goes_wrong_naively(original, x=1000 * X)
    result = convert(original, *examples, policy=policy)
    assert half_nodes(result) == {"h", "y"}
    assert error(result, original, x=1000 * X) < 2e-3


@each_policy
@pytest.mark.parametrize(
    "body",
    [
        "y = Ceil(d)",
        "i = Cast<to=7>(d)  y = Cast<to=1>(i)",
        "r = Round(d)  y = Relu(r)",
        "y = Mod<fmod=1>(d, k)",
    ],
)
def test_a_value_that_feeds_rounding_is_unchanged(body, policy):
    outputs = "float[n,16] y, float[n,16] z"
    text = f"h = MatMul(x, w)  e = Exp(h)  d = Mul(e, k) {body} z = MatMul(h, v)"
    original, x = model(text, outputs=outputs, w=W, v=weight(2), k=7.0), normal(500, 16)
    wanted = run(original, {"x": x})[0]
    assert not np.array_equal(run(in_real_half(naively_converted(original)), {"x": x})[0], wanted)
    result = convert(original, (X,), policy=policy)
    assert np.array_equal(run(in_real_half(result.model), {"x": x})[0], wanted)
    assert "z" in half_nodes(result)


def test_reading_only_a_shape_does_not_hold_a_value_back():
    body = """
        h = MatMul(x, w)  s = Shape(h)  f = Cast<to=1>(s)  c = Ceil(f)  i = Cast<to=7>(c)
        y = Reshape(h, i)
    """
    assert "h" in half_nodes(convert(model(body, w=W), (X,)))


@each_policy
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mask_that_the_examples_never_use(policy, dtype):
    body = """
        h = MatMul(x, w)  f = Cast<to=1>(keep)  n = Sub(one, f)  m = Mul(n, lowest)
        a = Add(h, m)  p = Softmax(a)  y = MatMul(p, w)
    """
    lowest, keep = np.finfo(np.float32).min, np.ones((4, 16), np.int64)
    original = model(body, "float[n,16] x, int64[n,16] keep", w=W, one=1.0, lowest=lowest)
    policy = hw.Policy(dtype) if policy == "float16" else policy.replace(dtype=dtype)
    result = convert(original, (X, keep.copy()), policy=policy)
    keep[0], keep[1, 3:] = 0, 0
    assert error(result, original, x=X, keep=keep) < 1e-2


def test_a_mask_that_the_caller_supplies():
    body = "h = MatMul(x, w)  a = Add(h, mask)  p = Softmax(a)  y = MatMul(p, w)"
    original = model(body, "float[n,16] x, float[n,1] mask", w=W)
    mask = np.array([[0], [0], [0], [-1e30]], np.float32)
    assert error(convert(original, (X, 0 * mask)), original, x=X, mask=mask) < 2e-3


def test_attention_saturates_its_mask():
    inputs = "float[1,2,4,8] x, float[4,4] mask"
    original = model("y = Attention(x, x, x, mask)", inputs, "float[1,2,4,8] y", opset=23)
    mask = np.triu(np.full((4, 4), -1e30, np.float32), 1)
    mask[2, 0] = -np.inf
    result = convert(original, (normal(1, 2, 4, 8), np.zeros_like(mask)))
    assert "y" in half_nodes(result)
    assert error(result, original, x=normal(1, 2, 4, 8), mask=mask) < 2e-3
    assert "clamped" in str(result)


def test_rotary_angles_keep_their_digits():
    body = """
        f = Cast<to=1>(positions)  a = MatMul(f, rates)  c = Cos(a)  h = MatMul(x, w)  y = Mul(h, c)
    """
    rates = 100.0 ** -np.linspace(0, 1, 16)[None]
    original = model(body, "float[n,16] x, int64[n,1] positions", w=W, rates=rates)
    feed = {"x": X, "positions": np.array([[1], [2049], [4099], [30001]])}
    assert goes_wrong_naively(original, **feed)
    assert error(convert(original, (X, feed["positions"] % 5)), original, **feed) < 2e-3


@pytest.mark.parametrize(
    "product", ["MatMul(x, w)", "Gemm<alpha=2.0>(x, w, b)", 'Einsum<equation="ni,ij->nj">(x, w)']
)
@pytest.mark.parametrize(("scale", "gain"), [(1e6, 1), (1e3, 500), (2e3, 4)])
def test_a_product_that_only_overflows_is_rescaled(product, scale, gain):
    original = model(f"h = {product}  y = Relu(h)", w=gain * W, b=normal(16, scale=3000))
    result = convert(original, (scale * X,))
    assert result.half_share == 1
    assert result.rescaled["h"] > 0
    assert stored(result)["w"] == F16
    unseen = normal(9, 16, scale=5 * scale, seed=7)
    assert goes_wrong_naively(original, x=unseen)
    assert error(result, original, x=unseen) < 1e-3


def test_headroom():
    original = model("h = MatMul(x, w)  a = Add(h, h)  y = MatMul(a, w)", w=W)
    assert convert(original, (2000 * X,)).rescaled
    assert not convert(original, (2000 * X,), headroom=1).rescaled


def test_values_that_underflow():
    original = model("h = MatMul(x, w)  t = Mul(h, k)  y = MatMul(t, w)", w=W, k=1000.0)
    result = convert(original, (1e-6 * X,))
    assert "underflow" in result.float32_nodes["h"]
    assert "y" in half_nodes(result)


def with_a_cancellation(layers=12, at=7):
    lines = []
    for i in range(layers):
        lines.append(f"p{i} = MatMul({f'h{i - 1}' if i else 'x'}, w{i})")
        detour = f"up = Add(p{i}, k)  down = Sub(up, k)  h{i} = Identity(down)"
        lines.append(detour if i == at else f"h{i} = Identity(p{i})")
    bases = {f"w{i}": np.linalg.qr(weight(i))[0] for i in range(layers)}
    return model(f"{' '.join(lines)} y = Identity(h{layers - 1})", k=1000.0, **bases)


def test_only_what_matters_is_promoted():
    original = with_a_cancellation()
    assert error(convert(original, (X,), tolerance=1), original, x=X) > 0.05
    result = convert(original, (X,))
    promoted = {name for name, why in result.float32_nodes.items() if "tolerance" in why}
    assert promoted <= {"up", "down"}
    assert not half_nodes(result) & {"up", "down"}
    assert result.half_share == 1
    assert error(result, original, x=normal(8, 16, seed=3)) < 3e-3


def test_a_tighter_tolerance_promotes_more():
    original, x = with_a_cancellation(at=None), normal(64, 16)
    first = convert(original, (x,))
    result = convert(original, (x,), tolerance=0.75 * first.error)
    assert 0.2 < result.half_share < 1
    assert error(result, original, x=normal(64, 16, seed=3)) <= 0.75 * first.error


def test_a_tolerance_that_cannot_be_met():
    original = model("h = MatMul(x, w)  y = Relu(h)", w=W)
    with pytest.raises(hw.PrecisionError, match=r"1e-07 cannot.* is \d\.\d\de-04.*h \(MatMul\)"):
        convert(original, (X,), tolerance=1e-7)
    forced = hw.Policy("float16", modules={"up": "half"})
    with pytest.raises(hw.PrecisionError, match=r"up \(Add\).*policy"):
        convert(with_a_cancellation(), (X,), policy=forced)


def test_random_models_are_compared_on_the_same_draws():
    original = model("h = MatMul(x, w)  r = RandomNormalLike(h)  y = Add(h, r)", w=W)
    result = convert(original, (X,), (X,))
    assert result.error < 1e-3
    assert not any(a.name == "seed" for node in result.model.graph.node for a in node.attribute)
