"""Second derivatives of attention and recurrent layers, whose fused kernels have none."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from rounding import derivatives
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

import halfwise as hw

# The float32 rule gives results that show a small error in the rerun.
POLICY = hw.Policy("bfloat16", ops={"*": "float32"})
LAYERS = {
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 3}),
    "gru": (nn.GRU, {}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}


def assert_like_float64(fn, inputs, exact_fn=None):
    def held(dtype):
        return [t.detach().to(dtype).requires_grad_() for t in inputs]

    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        exact = derivatives(exact_fn or fn, held(torch.float64), torch.bfloat16)
    actual = derivatives(fn, held(torch.float32), torch.bfloat16, hw.autocast(POLICY))
    for got, want in zip(itertools.chain(*actual), itertools.chain(*exact), strict=True):
        assert (got - want).norm() <= 2e-5 * want.norm()


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights")
@pytest.mark.parametrize("form", ["padded", "batch first", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers(device, name, form):
    kind, options = LAYERS[name]
    for depth, bias, both_ways in itertools.product([1, 2], [False, True], [False, True]):
        layer = kind(
            4, 5, depth, bias=bias, batch_first=form == "batch first", bidirectional=both_ways,
            **options,
        )  # fmt: skip
        count = depth * (1 + both_ways)
        states = [torch.randn(count, 3, layer.proj_size or 5), torch.randn(count, 3, 5)]
        x = torch.randn((3, 6, 4) if layer.batch_first else (6, 3, 4))

        def run(x, state, cell, *weights, layer=layer):
            if form == "packed":
                lengths = torch.tensor([2, 6, 4], device="cpu")
                x = pack_padded_sequence(x, lengths, enforce_sorted=False)
            named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
            first = (state, cell) if kind is nn.LSTM else state
            y, last = torch.func.functional_call(layer, named, (x, first))
            parts = y.data if form == "packed" else y, *(last if kind is nn.LSTM else (last, cell))
            return torch.cat([part.flatten() for part in parts])

        assert_like_float64(run, [x, *states, *layer.parameters()])


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float", "learned"])
@pytest.mark.parametrize(("scale", "key_heads"), [(None, 4), (0.7, 2), (0.1, 1)])
def test_attention(device, mask, scale, key_heads):
    inputs = [torch.randn(2, 4, 5, 8), *torch.randn(2, 2, key_heads, 7, 8)]
    visible, bias = torch.rand(2, 1, 5, 7) > 0.4, torch.randn(5, 7)
    visible[0, 0, 1] = False  # A query that sees no key gives zeros.

    def run(query, key, value, learned=None):
        given = {"bool": visible, "float": bias.to(query.dtype)}.get(mask, learned)
        options = {"is_causal": mask == "causal", "scale": scale, "enable_gqa": key_heads < 4}
        return F.scaled_dot_product_attention(query, key, value, attn_mask=given, **options)

    assert_like_float64(run, [*inputs, bias] if mask == "learned" else inputs)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="the stock forward pass refuses the pair")
def test_attention_with_both_a_mask_and_is_causal():
    visible = torch.rand(5, 7) > 0.4
    assert_like_float64(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, visible, is_causal=True),
        [torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 4, 7, 8)],
        lambda *inputs: F.scaled_dot_product_attention(*inputs, visible.tril()),
    )


def switches():
    cuda = torch.backends.cuda
    kernels = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, *kernels


@pytest.mark.parametrize("name", ["lstm", "gru", "attention"])
def test_two_threads_in_a_rerun_see_no_switch_change(name):
    both_inside, seen, before = threading.Barrier(2, timeout=60), set(), switches()

    def watch(tensor):
        both_inside.wait()
        seen.add(switches())
        return tensor.detach()

    def penalty(_):
        x = torch.randn(1, 2, 3, 8, requires_grad=True)
        with hw.autocast(POLICY):
            if name == "attention":
                y = F.scaled_dot_product_attention(x, x, x)
            else:
                y = LAYERS[name][0](8, 8)(x[0])[0]
        with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
            torch.autograd.grad(y.sum(), x, create_graph=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(penalty, range(2)))
    assert seen == {before}
    assert switches() == before
