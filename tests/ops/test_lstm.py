"""LSTM on the CPU."""

import pytest
import torch
from ops.stand_ins import assert_like_stock
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import halfwise as hw

pytestmark = pytest.mark.usefixtures("fast_paths")

LAYERS = {
    "plain": {},
    "no bias": {"bias": False},
    "deep, both ways": {"num_layers": 2, "bidirectional": True},
    "dropout": {"num_layers": 3, "dropout": 0.3},
    "dropout, batch first": {"num_layers": 2, "dropout": 0.3, "batch_first": True},
    "projected": {"proj_size": 3},
}


def check(layer, tensors, call, node="_Direction"):
    """`call` takes the layer and the tensors. The weights' gradients are checked too."""
    weights = dict(layer.named_parameters())

    def fn(*given):
        named = dict(zip(weights, given[len(tensors) :], strict=True))
        return call(lambda *a: torch.func.functional_call(layer, named, a), *given[: len(tensors)])

    assert_like_stock(fn, [*tensors, *weights.values()], node, roundings=3)


def padded(layer, x, *states):
    output, last = layer(x, states or None)
    return output, *last


def packed(layer, x, *states):
    rows = pack_padded_sequence(x, [2, 5, 1, 5, 3], enforce_sorted=False)
    output, *last = padded(layer, rows, *states)
    return output.data, *last


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("form", ["padded", "given state", "packed", "unbatched"])
@pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)
def test_layers(options, form):
    layer = nn.LSTM(6, 19, **options)
    count, batch = layer.num_layers * (1 + layer.bidirectional), [5] * (form != "unbatched")
    states = [torch.randn(count, *batch, width) for width in (layer.proj_size or 19, 19)]
    tensors = [torch.randn(5, *batch, 6), *states * (form != "padded")]
    node = None if layer.proj_size else "_Direction"
    check(layer, tensors, packed if form == "packed" else padded, node)


@pytest.mark.parametrize("place", [0, 1], ids=["state", "cell"])
def test_only_a_last_value_is_used(place):
    layer = nn.LSTM(6, 19, 2, bidirectional=True)
    check(layer, [torch.randn(7, 3, 6)], lambda lstm, x: lstm(x)[1][place])


def test_a_cell_keeps_counting_past_the_half_types_last_integer():
    layer = nn.LSTM(1, 1)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    nn.init.constant_(layer.bias_ih_l0, 30)
    with hw.autocast():
        _, (_, cell) = layer(torch.zeros(600, 1, 1))
    assert cell.item() == 600


def test_a_state_of_the_wrong_size_raises():
    state = torch.zeros(1, 2, 8)
    with hw.autocast(), pytest.raises(RuntimeError, match="hidden"):
        nn.LSTM(6, 8)(torch.randn(5, 3, 6), (state, state))
