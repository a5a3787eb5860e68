"""What a module takes and returns: small sizes, padding, and named results."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils.rnn import pack_padded_sequence

import halfwise as hw


class Call(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(16, 16)
        self.eval()

    def forward(self, *args):
        return self.function(self.layer, *args)


def cached(layer, x, past):
    keys = torch.cat([past, layer(x)], 1)
    return F.scaled_dot_product_attention(x, keys, keys)


def masked_state(layer, x, mask, state):
    return layer(x * mask[..., None], state)[0]


@pytest.mark.parametrize(
    ("function", "layer", "seen", "unseen"),
    [
        (cached, None, [(1, 4, 16), (1, 0, 16)], [(2, 1, 16), (2, 5, 16)]),
        (cached, None, [(1, 1, 16), (1, 4, 16)], [(2, 3, 16), (2, 0, 16)]),
        (lambda f, x: f(x)[0], nn.LSTM(16, 16), [(1, 1, 16)], [(7, 3, 16)]),
        (
            masked_state,
            nn.GRU(16, 16, batch_first=True),
            [(1, 5, 16), (1, 5), (1, 1, 16)],
            [(3, 7, 16), (3, 7), (1, 3, 16)],
        ),
        (lambda f, x: f(x) * (2 if x.shape[1] == 1 else 3), None, [(1, 1, 16)], [(4, 1, 16)]),
    ],
)
def test_sizes_of_0_and_1_stay_dynamic(function, layer, seen, unseen):
    model, args = Call(function, layer), [*map(randn, unseen)]
    result = hw.convert(model, [tuple(map(randn, seen))])
    torch.testing.assert_close(result.model(*args), model(*args), atol=0.02, rtol=0)


def test_named_results_are_saved_as_tuples(tmp_path):
    x = randn(4, 16)
    result = hw.convert(Call(lambda f, x: {"best": f(x).topk(1)}), [(x,)], tolerance=1)
    result.save(tmp_path / "m.pt2")
    values, _ = torch.export.load(tmp_path / "m.pt2").module()(x)["best"]
    assert torch.equal(values, result.model(x)["best"].values)


def test_a_failed_export_names_the_line_and_the_fix():
    model = Call(lambda f, x, n: f(pack_padded_sequence(x, n))[1], nn.GRU(16, 16))
    with pytest.raises(ValueError, match=r"test_calls.py:\d+: It takes no packed sequences"):
        hw.convert(model, [(randn(5, 2, 16), torch.tensor([5, 3]))])


def test_a_container_that_export_does_not_know():
    box, x = dataclasses.make_dataclass("Box", ["value"]), randn(4, 16)
    for function, given in (lambda f, x: box(f(x)), x), (lambda f, b: f(b.value), box(x)):
        with pytest.raises(ValueError, match=r"takes or returns a \S*Box.*register_dataclass"):
            hw.convert(Call(function), [(given,)])
