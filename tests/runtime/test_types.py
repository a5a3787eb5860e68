"""What runs in float32 runs under a policy. Each case here fails under `torch.autocast`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from planted import Product
from rounding import roundings
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import halfwise as hw


def assign(target, index, values):
    target[index] = values
    return target


WRITES = {
    "setitem": assign,
    "index_add_": lambda t, i, v: t.index_add_(0, i, v),
    "index_copy": lambda t, i, v: t.index_copy(0, i, v),
    "scatter_add": lambda t, i, v: t.scatter_add(0, i[:, None].expand(-1, 4), v),
    "masked_scatter_": lambda t, i, v: t.masked_scatter_(torch.arange(3)[:, None] < 2, v),
    "lerp": lambda t, i, v: t[:2].lerp(v, 0.5),
    "lerp_": lambda t, i, v: t[:2].lerp_(v, v.sigmoid()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_half_values_go_into_a_float32_tensor(write, half, device):
    layer, x, index = nn.Linear(4, 4), torch.randn(2, 4), torch.tensor([2, 0])
    with hw.autocast(half):
        result = write(torch.zeros(3, 4), index, layer(x))
    result.sum().backward()
    assert result.dtype == layer.weight.grad.dtype == torch.float32
    exact = write(torch.zeros(3, 4).double(), index, layer.double()(x.double()))
    assert roundings(result, exact, half) < 4


@pytest.mark.parametrize("inside", [False, True])
def test_a_custom_function_needs_no_decorator(inside, half, device):
    x, weight = torch.randn(8, 8).to(half).requires_grad_(), torch.randn(8, 8, requires_grad=True)
    with hw.autocast(half):
        loss = Product.apply(x, weight).sum()
        if inside:
            loss.backward()
    if not inside:
        loss.backward()
    assert (x.grad.dtype, weight.grad.dtype) == (half, torch.float32)
    assert roundings(weight.grad, x.double().sum(0)[:, None].expand(8, 8), half) < 2
    assert not torch.is_autocast_enabled(device)


def test_a_custom_function_that_raises_in_backward_leaves_no_policy_behind():
    class Broken(Product):
        @staticmethod
        def backward(ctx, grad):
            raise KeyError

    x = torch.randn(4, 4, requires_grad=True)
    with hw.autocast():
        loss = Broken.apply(x, x).sum()
    with pytest.raises(KeyError):
        loss.backward()
    assert (x @ x).dtype == torch.float32
    assert torch.is_autocast_cache_enabled()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_give_half(kind, packed, half, device):
    layer, x, state = kind(8, 8, 2, bidirectional=True), torch.randn(6, 3, 8), torch.randn(4, 3, 8)

    def run(x, state):
        x = pack_padded_sequence(x, [6, 4, 2]) if packed else x
        output, _ = layer(x, (state, state) if kind is nn.LSTM else state)
        return output.data if packed else output

    with hw.autocast(half):
        output = run(x, state)
    output.float().sum().backward()
    assert output.dtype == half
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    layer.double()
    assert roundings(output, run(x.double(), state.double())) < 6


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells_give_half(kind, half, device):
    cell, x = kind(8, 8), torch.randn(3, 8)
    with hw.autocast(half):
        state = cell(x, cell(x))
    assert {t.dtype for t in (state if kind is nn.LSTMCell else [state])} == {half}


@pytest.mark.parametrize("grad", [False, True])
def test_transformer_encoder_in_eval_with_a_padding_mask(grad, half, device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16).to(half)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(grad), hw.autocast(half):
        output = encoder(x, src_key_padding_mask=padding)
    exact = encoder.double()(x.double(), src_key_padding_mask=padding)
    assert roundings(output[~padding], exact[~padding], half) < 6


@pytest.mark.parametrize("weights", ["float32", "master"])
def test_a_prepared_model_carries_its_policy_to_another_thread(weights, half, device):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    policy = hw.Policy(half, weights=weights, outputs="half")
    model, x = hw.prepare(model, policy=policy), torch.randn(2, 8)
    with ThreadPoolExecutor(2) as pool:
        for output in pool.map(model, [x] * 8):
            assert torch.equal(output, model(x))
            assert torch.equal(output, output.to(half).float())


WITHOUT_HALF_KERNELS = {
    "ctc_loss": lambda x: F.ctc_loss(x[0], torch.ones(4, 2).long(), [4] * 4, [2] * 4),
    "rfft": lambda x: torch.fft.rfft(x[..., :3]).abs(),
    "cdist": lambda x: torch.cdist(x[0, 0], x[0, 1]),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "inv": lambda x: torch.linalg.inv(x[0, 0]),
    "svdvals": torch.linalg.svdvals,
}


@pytest.mark.parametrize("op", WITHOUT_HALF_KERNELS.values(), ids=WITHOUT_HALF_KERNELS)
def test_ops_without_half_kernels_run_in_float32(op, half, device):
    x = torch.randn(2, 4, 4, 4).to(half).requires_grad_()
    with hw.autocast(half):
        result = op(x)
    result.sum().backward()
    assert roundings(result, op(x.double()), half) < 2
    assert x.grad.isfinite().all()


MASKINGS = {
    "masked_fill": lambda x, mask, value: x.masked_fill(mask, value),
    "masked_fill_": lambda x, mask, value: x.masked_fill_(mask, value=value),
    "tensor": lambda x, mask, value: x.masked_fill(mask, torch.tensor(value)),
    "where": lambda x, mask, value: torch.where(mask, value, x),
    "full_like": lambda x, mask, value: torch.where(mask, torch.full_like(x, value), x),
    "setitem": assign,
}


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min, np.finfo(np.float32).min])
@pytest.mark.parametrize("hide", MASKINGS.values(), ids=MASKINGS)
def test_a_large_constant_saturates(hide, value, half, device):
    mask = torch.tensor([[False, True], [True, True]])
    with hw.autocast(half):
        scores = hide(torch.randn(2, 2).to(half), mask, value)
        # A number on a GPU is not read, so it has to be taken for a large one.
        is_unread = hide is MASKINGS["tensor"] and (device, half) == ("cuda", torch.float16)
        assert scores.dtype == (torch.float32 if is_unread else half)
        assert scores.softmax(1).tolist() == [[1, 0], [0.5, 0.5]]


def test_a_large_constant_on_a_diagonal_or_as_padding(device):
    x, rnn = torch.ones(2, 2).half(), nn.utils.rnn
    with hw.autocast("float16"):
        assert x.clone().fill_diagonal_(-1e9).softmax(1).tolist() == [[0, 1], [1, 0]]
        assert rnn.pad_sequence([x, x[:1]], padding_value=-1e9).min() == -65504
        packed = rnn.pack_padded_sequence(x[:, None], torch.tensor([2], device="cpu"))
        padded, _ = rnn.pad_packed_sequence(packed, False, -1e9, 70_000)
    assert (len(padded), padded.min()) == (70_000, -65504)


GUARDED = {
    "add": lambda p: (p + 1e-8).log(),
    "radd": lambda p: (1e-12 + (1 - p)).log(),
    "clamp": lambda p: p.clamp(min=1e-9).log(),
    "clip": lambda p: (1 - torch.clip(p, 1e-4, 1 - 1e-4)).log(),
    "mask": lambda p: (p + torch.ones_like(p) * -1e9).softmax(0),
    "shift": lambda p: (p - 1e9).softmax(0),
}


@pytest.mark.parametrize("guarded", GUARDED.values(), ids=GUARDED)
def test_a_constant_that_half_cannot_hold_still_does_its_job(guarded, half, device):
    p = torch.tensor([0.0, 0.5, 1.0])
    with hw.autocast(half):
        result = guarded(p.to(half))
    torch.testing.assert_close(result.float(), guarded(p), rtol=1e-2, atol=1e-2)


def test_ordinary_constants_keep_the_half_type(half):
    x = torch.ones(3, dtype=half)
    with hw.autocast(half):
        results = x + 1e-6, x * 1e-9, x - torch.inf, x.clamp(0.01, 0.99), x.clamp(0, 1e9), x + 0
        assert {result.dtype for result in (*results, x.add_(1e-9))} == {half}
    with hw.autocast(hw.Policy(half, ops={"add": "follow"})):
        assert (x + 1e-9).dtype == half


def test_infinity_is_not_saturated():
    with hw.autocast("fp16"):
        assert torch.ones(1).half().masked_fill(torch.tensor(True), -torch.inf) == -torch.inf


def test_a_float32_attention_mask_stays_finite(half, device):
    q, mask = torch.randn(1, 2, 8, 8), torch.zeros(8, 8)
    mask[0] = mask[:, 4:] = torch.finfo(torch.float32).min
    with hw.autocast(half):
        output = F.scaled_dot_product_attention(q, q, q, attn_mask=mask)
    assert output.isfinite().all()
    exact = F.scaled_dot_product_attention(*[q.double()] * 3, attn_mask=mask.double())
    assert roundings(output[:, :, 1:], exact[:, :, 1:]) < 6


def test_distributions_take_half_parameters(half, device):
    shape = torch.ones(3, dtype=half, requires_grad=True)
    with hw.autocast(half):
        kinds = torch.distributions
        draws = kinds.Gamma(shape, shape).rsample() + kinds.Dirichlet(shape).rsample()
    draws.sum().backward()
    assert shape.grad.isfinite().all()


def test_half_times_a_complex_number_is_complex64(half, device):
    with hw.autocast(half):
        for unit in 1j, torch.tensor(1j):
            assert (torch.ones(2, dtype=half) * unit).dtype == torch.complex64
