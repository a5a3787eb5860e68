"""A decoder's cache is half from one call to the next, and nothing else is taken for one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_models import F16, F32, convert, model, nodes, normal, weight
from onnx_tools import in_real_half, run
from torch import nn

import halfwise as hw

PROJECT = "q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)"
ATTEND = """t = Transpose<perm=[0,1,3,2]>({0})  u = Mul(t, scale)  s = MatMul(q, u)  p = Softmax(s)
    {2} = MatMul(p, {1})"""
LATER = "{0} = Concat<axis=2>(a, k)  {1} = Concat<axis=2>(b, v) " + ATTEND
BODIES = {
    "plain": LATER.format("c", "d", "y"),
    "fused": 'y, c, d = Attention(q, k, v, "", a, b)',
    "merged": f"""size = Size(a)  later = Cast<to=9>(size)  y, c, d = If(later) <
        then_branch = later () => (y1, c1, d1) {{ {LATER.format("c1", "d1", "y1")} }},
        else_branch = first () => (y2, c2, d2) {{ c2 = Identity(k)  d2 = Identity(v)
            {ATTEND.format("k", "v", "y2")} }}>""",
}
WEIGHTS = {"wq": weight(1), "wk": weight(2), "wv": weight(3), "scale": 0.25}


def declared(*names):
    return ", ".join(f'float[1,2,"{name}_length",16] "{name}"' for name in names)


def decoder(kind, **weights):
    body, opset = f"{PROJECT} {BODIES[kind]}", 23 if kind == "fused" else 18
    return model(body, declared(*"xab"), declared(*"ycd"), opset, **WEIGHTS | weights)


def step(new, past):
    return tuple(normal(1, 2, size, 16, seed=seed) for seed, size in enumerate([new, past, past]))


def ends(result):
    graph = result.model.graph
    return [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]


@pytest.mark.parametrize("kind", BODIES)
def test_an_onnx_decoder(kind):
    original = decoder(kind)
    result = convert(original, step(3, 0), step(1, 4))
    assert ends(result) == [F32, F16, F16] * 2
    casts = nodes(result, "Cast")
    assert not {name for cast in casts for name in (*cast.input, *cast.output)} & set("abcd")
    assert "2 tensors, in float16" in str(result)
    tokens, half = normal(1, 2, 6, 16), [np.zeros((1, 2, 0, 16), np.float16)] * 2
    wide = [cache.astype(np.float32) for cache in half]
    for x in np.split(tokens, [3, 4, 5], 2):
        got, *half = run(result.model, dict(zip("xab", [x, *half], strict=True)))
        wanted, *wide = run(original, dict(zip("xab", [x, *wide], strict=True)))
        np.testing.assert_allclose(got, wanted, atol=5e-3)


def test_the_first_step_and_an_encoders_keys_agree_with_the_later_steps():
    keys, values = '"present.0.key"', '"present.0.value"'
    body = f"{PROJECT} {keys} = Identity(k) {values} = Identity(v) {ATTEND.format('k', 'v', 'y')}"
    first = model(body, declared("x"), declared("y", "present.0.key", "present.0.value"), **WEIGHTS)
    assert ends(convert(first, step(3, 0)[:1])) == [F32, F32, F16, F16]
    body = "q = MatMul(x, wq)" + ATTEND.format("past_key", "past_key_2", "y")
    later = model(body, declared("x", "past_key", "past_key_2"), declared("y"), **WEIGHTS)
    assert ends(convert(later, step(1, 4))) == [F32, F16, F16, F32]


@pytest.mark.parametrize(
    ("weights", "options"),
    [({"wv": weight(3) * 2e4}, {}), ({}, {"half_cache": False}), ({}, {"tolerance": 3.5e-4})],
    ids=["too large", "asked", "too coarse"],
)
def test_a_cache_that_cannot_be_half_is_all_float32(weights, options):
    original, feed = decoder("plain", **weights), dict(zip("xab", step(2, 4), strict=True))
    result = convert(original, feed, **options)
    assert ends(result) == [F32] * 6
    assert "2 tensors, in float32" in str(result)
    assert np.isfinite(run(in_real_half(result.model), feed)[0]).all()


def test_the_search_promotes_other_nodes_before_the_cache():
    body = f"{PROJECT} {BODIES['plain']} high = Add(y, shift) o = MatMul(high, wq) z = Sub(o, back)"
    weights = WEIGHTS | {"shift": np.full(16, 60.0), "back": np.full(16, 60.0) @ weight(1)}
    result = convert(model(body, declared(*"xab"), declared(*"zcd"), **weights), step(2, 4))
    assert "promoted" in result.float32_nodes["o"]
    assert ends(result) == [F32, F16, F16] * 2


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(past_values, wq)  y = Concat<axis=2>(past_values, h)",
        "h = MatMul(x, wq)  y = Concat<axis=2>(past_values, h)  z = MatMul(y, wk)",
        "q = MatMul(x, wq)" + ATTEND.format("past_values", "past_values", "y"),
    ],
    ids=["forecast", "dense block", "memory"],
)
def test_other_inputs_keep_their_type(body):
    original = model(body, declared("x", "past_values"), declared("y"), **WEIGHTS)
    assert ends(convert(original, step(2, 4)[:2])) == [F32] * 3


class Attention(nn.Linear):
    """It keeps its keys in a buffer, in an object of its own, or in what it is given."""

    def __init__(self, way):
        super().__init__(16, 16)
        self.way, keys = way, torch.zeros(1, 2, 8, 16)
        if way == "buffer":
            self.register_buffer("keys", keys)
        self.held = type("Held", (), {})()
        self.held.keys = keys

    def forward(self, x, places, keys=None):
        if self.way == "grown":
            keys = torch.cat([keys, super().forward(x)], 2)
            return F.scaled_dot_product_attention(x, keys, keys), keys
        keys = self.held.keys if keys is None else keys
        keys[:, :, places] = super().forward(x)
        return F.scaled_dot_product_attention(x, keys, keys, torch.arange(8) <= places[:, None])


@pytest.mark.parametrize("way", ["buffer", "object", "input"])
def test_a_cache_that_is_written_in_place(way):
    original, x = Attention(way).eval(), torch.randn(1, 2, 6, 16)
    given = [torch.zeros(1, 2, 8, 16)] * (way == "input")
    result = hw.convert(original, [(x[:, :, :3], torch.arange(3), *given)])
    assert not original.held.keys.any()
    assert not original.held.keys.requires_grad
    half = [cache.half() for cache in given]
    got = [result.model(x[:, :, [at]], torch.tensor([at]), *half) for at in range(6)]
    assert [cache.dtype for cache in (*result.model.buffers(), *half)] == [torch.float16]
    wanted = original(x, torch.arange(6), *given)
    torch.testing.assert_close(torch.cat(got, 2), wanted, atol=3e-3, rtol=0)
    assert result.casts == 2  # One for `x`, and one for the result.
    if given:
        with pytest.raises(ValueError, match="in place, so give keys as float16"):
            result.model(x, torch.arange(6), *given)


def test_a_module_still_takes_a_float32_cache():
    original, x = Attention("grown").eval(), torch.randn(1, 2, 3, 16)
    result = hw.convert(original, [(x, None, x)])
    (got, keys), (wanted, _) = result.model(x, None, x), original(x, None, x)
    assert (keys.dtype, result.casts) == (torch.float16, 2)
    torch.testing.assert_close(got, wanted, atol=3e-3, rtol=0)


class Positions(nn.Linear):
    """As OPT does, it cuts the new tokens' positions from those of the whole mask."""

    def forward(self, x, mask, cache):
        past, x = cache.shape[2], x[:, None].expand(-1, 2, -1, -1)
        places = mask.cumsum(1)[:, past:].long() + 2
        keys = torch.cat([cache, super().forward(x + places[:, None, :, None] / 8)], 2)
        y = F.scaled_dot_product_attention(x, keys, keys)
        return -y if self.has_first_path and past == 0 else y, keys


@pytest.mark.parametrize("has_first_path", [False, True])
def test_a_decoder_that_slices_by_the_length_of_its_cache(has_first_path, tmp_path):
    def call(new, past):
        return torch.randn(2, new, 16), torch.ones(2, past + new), torch.randn(2, 2, past, 16)

    original = Positions(16, 16).eval()
    original.has_first_path = has_first_path
    hw.convert(original, [call(3, 4)]).save(tmp_path / "m.pt2")
    loaded = torch.export.load(tmp_path / "m.pt2").module()
    for new, past in (2, 5), (1, 5), (2, 0), (1, 0):
        x, mask, cache = call(new, past)
        if has_first_path and not past:
            with pytest.raises(AssertionError, match="Guard failed"):
                loaded(x, mask, cache.half())
        else:
            got, wanted = loaded(x, mask, cache.half()), original(x, mask, cache)
            torch.testing.assert_close(got[0], wanted[0], atol=5e-3, rtol=0)


def test_the_report_says_if_a_cache_must_stay_empty():
    original, x = Positions(16, 16).eval(), torch.randn(2, 3, 16)
    original.has_first_path = True
    result = hw.convert(original, [(x, torch.ones(2, 3), torch.ones(2, 2, 0, 16))])
    assert any(note.startswith("An empty input must stay empty") for note in result.notes)
