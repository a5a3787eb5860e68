"""A converted model agrees with the untouched one, on other strides and sizes too."""

import copy

import ml_dtypes
import numpy as np
import onnx
import onnx_models
import pytest
import torch
from onnx_models import convert, half_nodes, model, normal, weight
from torch import nn, randn

import halfwise as hw


class Call(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(16, 16)
        self.eval()

    def forward(self, *args):
        return self.function(self.layer, *args)


def error(result, module, *args):
    """Return the error against the untouched module in inference, in float64."""
    wide = [arg.double() if arg.is_floating_point() else arg for arg in args]
    with torch.no_grad():
        got, exact = result.model(*args), copy.deepcopy(module).double()(*wide)
    assert got.shape == exact.shape
    return ((got - exact).norm() / exact.norm()).item()


def lengths(*counts):
    return torch.arange(6) >= torch.tensor(counts)[:, None]


class OwnLoop(nn.TransformerEncoder):
    def forward(self, x, src_key_padding_mask):
        return self.layers[-1](x, src_key_padding_mask=src_key_padding_mask)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.TransformerEncoder, {}),
        (nn.TransformerEncoder, {"norm": nn.LayerNorm(16)}),
        (nn.TransformerEncoder, {"enable_nested_tensor": False}),
        (nn.TransformerEncoder, {"mask_check": False}),
        (OwnLoop, {}),
    ],
)
def test_an_encoder_that_is_pooled_over_its_padding(kind, options):
    encoder = kind(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, **options)
    module = Call(lambda f, x, padding: f(x, src_key_padding_mask=padding).sum(1), encoder)
    result = hw.convert(module, [(randn(2, 6, 16), lengths(6, 6))])
    for padding in lengths(6, 4, 1), lengths(6, 4, 1).flip(1):
        assert error(result, module, randn(3, 6, 16), padding) < 3e-3
    assert result.half_share == 1
    assert not encoder.layers[-1]._forward_hooks


def test_padding_on_the_left_leaves_every_size_dynamic():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    module = Call(lambda f, x, padding: f(x, src_key_padding_mask=padding), layer)
    result = hw.convert(module, [(randn(2, 6, 16), lengths(6, 4).flip(1))])
    assert error(result, module, randn(2, 1, 16), lengths(1, 1)[:, :1]) < 3e-3


class Shrinking(nn.Linear):
    """Like Swin, it narrows its window for good when an input is smaller."""

    window = 4

    def forward(self, x):
        self.window = min(self.window, x.shape[0])
        return super().forward(x) * self.window


def test_other_sizes_leave_no_trace_on_the_model():
    module = Shrinking(16, 16).eval()
    result = hw.convert(module, [(randn(6, 16),)])
    assert (module.window, type(module.window)) == (4, int)
    assert error(result, module, randn(7, 16)) < 3e-3


def test_the_report_gives_the_bounds_of_a_size():
    module = Call(lambda f, x: f(x) if 4 <= x.shape[0] < 32 else -f(x))
    assert "float32 [from 4 up to 31, 16]" in str(hw.convert(module, [(randn(8, 16),)]))


def test_a_sparse_example_is_named():
    with pytest.raises(ValueError, match="sparse or nested"):
        hw.convert(nn.Linear(4, 4), [(torch.eye(4).to_sparse(),)])


def test_a_model_that_inference_changes_is_refused():
    module = Call(lambda f, x: f(x) * (2 if torch.is_grad_enabled() else 1))
    with pytest.raises(ValueError, match="differs from the model on example 1"):
        hw.convert(module, [(randn(4, 16),)])


def patches(layer, x):
    h = layer(x).contiguous()
    return h.as_strided((h.shape[0], 4, 2), (64, 16, 1))


IMAGES = {
    "in place": lambda f, x: f(x).relu_().flatten(1),
    "contiguous": lambda f, x: f(x).contiguous().view(x.shape[0], -1),
    "the input": lambda f, x: f(x.reshape(x.shape[0], -1).relu().add_(1).view_as(x)),
    "raw memory": patches,
}


@pytest.mark.parametrize("name", IMAGES)
def test_it_takes_a_permuted_image(name, tmp_path):
    module, image = Call(IMAGES[name], nn.Conv2d(3, 4, 3)), randn(2, 6, 6, 3).permute(0, 3, 1, 2)
    result = hw.convert(module, [(randn(2, 3, 6, 6),)])
    assert error(result, module, image) < 3e-3
    assert "with other strides" in str(result)
    result.save(tmp_path / "m.pt2")
    assert torch.equal(torch.export.load(tmp_path / "m.pt2").module()(image), result.model(image))


def test_a_second_size_is_validated():
    # With 4 rows the large terms are multiplied by zero, and with 5 they cancel.
    def cancels(layer, x):
        large = x[:, :1] * (x.shape[0] - 4) * 3000
        return layer(layer(x) + large - large)

    module = Call(cancels)
    result = hw.convert(module, [(randn(4, 16),)])
    assert "example 1 with args_0 [5, 16]" in str(result)
    assert error(result, module, randn(5, 16)) < 1e-2


def test_a_second_size_of_an_onnx_model():
    body = """
        h = MatMul(x, w)  far = Slice(x, four, end)  s = ReduceSum(far)  large = Mul(s, k)
        up = Add(h, large)  down = Sub(up, large)  y = MatMul(down, w)"""
    original = model(body, w=weight(), four=[4], end=[99], k=300.0)
    result = convert(original, (abs(normal(4, 16)),))
    assert onnx_models.error(result, original, x=abs(normal(5, 16))) < 1e-2
    assert not {"up", "down"} & half_nodes(result)


def test_sizes_that_must_agree_or_be_even():
    def joined(layer, x, past, mask):
        return (layer(torch.cat([past, x], 1)) * mask[..., None]).unflatten(1, (-1, 2))

    args = randn(2, 3, 16), randn(2, 5, 16), torch.ones(2, 8)
    assert "args_2 [4, 16]" in str(hw.convert(Call(joined), [args]))


def test_a_dimension_without_a_second_size_is_named():
    original = model("r = Reshape(x, shape)  y = MatMul(r, w)", w=weight(), shape=[4, 16])
    assert "dimension 0 of x" in convert(original, (normal(4, 16),)).notes[0]


def test_a_size_of_one_that_takes_another_path_is_refused(tmp_path):
    module = Call(lambda f, x: f(x) if x.shape[0] == 1 else f(x) - f(x).mean(0))
    result = hw.convert(module, [(randn(4, 16),)])
    assert error(result, module, randn(9, 16)) < 3e-3
    assert "refuses a size of 1" in " ".join(result.notes)
    result.save(tmp_path / "m.pt2")
    for converted in result.model, torch.export.load(tmp_path / "m.pt2").module():
        with pytest.raises(AssertionError, match="!= 1"):
            converted(randn(1, 16))


class Options(nn.Linear):
    def forward(self, x, gain=1, mode="plain", mask=None):
        return super().forward(x) * gain


def test_the_report_lists_the_fixed_arguments():
    module, x = Options(16, 16), randn(4, 16)
    result = hw.convert(module, [{"x": x, "gain": 3}])
    assert "Fixed        gain=3, mode='plain', mask=None" in str(result)
    with pytest.raises(AssertionError, match="gain"):
        result.model(x, gain=4)
    with pytest.raises(ValueError, match=r"fails on example 1.*gain"):
        hw.convert(torch.export.export(module, (x, 3)), [(x, 4)])


def test_an_opset_upgrade_that_changes_the_results_is_refused(monkeypatch):
    def upgrade(proto, target):
        proto.opset_import[0].version, proto.graph.node[-1].op_type = target, "Neg"
        return proto

    monkeypatch.setattr(onnx.version_converter, "convert_version", upgrade)
    with pytest.raises(ValueError, match="changes its results"):
        hw.convert(model("h = MatMul(x, w)  y = Abs(h)", opset=8, w=weight()), [(normal(4, 16),)])


def test_a_bfloat16_input_and_output():
    shapes = "bfloat16[n,16] x", "bfloat16[n,16] y"
    original = model("f = Cast<to=1>(x)  h = MatMul(f, w)  y = Cast<to=16>(h)", *shapes, w=weight())
    x = normal(4, 16)
    for given in torch.from_numpy(x).bfloat16(), x.astype(ml_dtypes.bfloat16), x:
        result = convert(original, (given,))
        assert 0 < result.error < 1e-2
        assert result.half_share == 1
        assert result.model.graph.input == original.graph.input
    with pytest.raises(ValueError, match=r"wrong type.*takes x: bfloat16"):
        convert(original, (x.astype(np.float64),))
    with pytest.raises(ValueError, match="bfloat16, the type of the input 'x'"):
        convert(model("y = MatMul(x, w)", *shapes, w=weight().astype(ml_dtypes.bfloat16)), (x,))
