"""PyTorch's transformer layers under a policy, against their own paths for inference."""

import concurrent.futures
import copy

import pytest
import torch
from torch import nn

import halfwise as hw

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
PADDING = torch.arange(6) >= torch.tensor([[6], [4], [1], [0]])


def layer():
    return nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)


def encoder(**options):
    return nn.TransformerEncoder(layer(), 2, **options).eval()


def shared():
    model = encoder()
    model.layers[1] = model.layers[0]
    return model


def padded(padding=PADDING, **options):
    return lambda model, x: model(x, src_key_padding_mask=padding, **options)


CASES = {
    "encoder": (encoder, padded()),
    "final norm": (lambda: encoder(norm=nn.LayerNorm(16)), padded()),
    "shared layers": (shared, padded()),
    "never nested": (lambda: encoder(enable_nested_tensor=False), padded(PADDING[[0, 1, 2, 2]])),
    "padded on the left": (encoder, padded(PADDING[[0, 1, 2, 2]].flip(1))),
    "unchecked": (lambda: encoder(mask_check=False), padded(PADDING.flip(1))),
    "float padding": (encoder, padded(PADDING.float())),
    "two masks": (encoder, padded(PADDING[[0, 1, 2, 2]], mask=torch.zeros(6, 6).bool())),
    "NaN as padding": (
        encoder,
        lambda m, x: padded()(m, x.masked_fill(PADDING[..., None], torch.nan)),
    ),
    "layer": (lambda: layer().eval(), padded(PADDING[[0, 1, 2, 2]])),
    "attention": (
        lambda: nn.MultiheadAttention(16, 2, batch_first=True).eval(),
        lambda model, x: model(x, x, x, key_padding_mask=PADDING[[0, 1, 2, 2]])[0],
    ),
    "transformer": (
        lambda: nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval(),
        lambda model, x: model(x, x, src_key_padding_mask=PADDING),
    ),
}


def assert_near(got, want, dtype):
    assert (got - want).norm() <= 8 * torch.finfo(dtype).eps * want.norm()


def has_hooks(model):
    return any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_inference_gives_what_stock_gives(name, dtype):
    make, call = CASES[name]
    model, x = make(), torch.randn(4, 6, 16)
    with torch.inference_mode():
        want = call(copy.deepcopy(model).double(), x.double())
        with hw.autocast(dtype):
            assert_near(call(model, x), want, dtype)
        assert_near(call(hw.prepare(model, policy=dtype), x), want, dtype)
    assert not has_hooks(model)


@pytest.mark.parametrize("state", ["training", "with gradients", "frozen"])
def test_padding_is_skipped_only_where_stock_skips_it(state):
    model, x = encoder().train(state == "training"), torch.randn(3, 6, 16)
    call = padded(PADDING[:3])
    want = call(model.requires_grad_(state == "with gradients"), x)
    assert want[2, 1:].any() == (state != "frozen")
    assert_near(call(hw.prepare(model, policy="bfloat16"), x), want, torch.bfloat16)


@torch.no_grad()
def test_a_call_that_raises_leaves_nothing_behind():
    model, x = encoder(), torch.randn(3, 6, 16)
    with hw.autocast("bfloat16"):
        with pytest.raises((AssertionError, RuntimeError)):
            padded(PADDING[:3])(model, x[..., :8])
        assert padded(PADDING[:3])(model.train(), x)[2, 1:].any()
    assert not has_hooks(model)


def test_threads_may_share_an_encoder():
    model, x = hw.prepare(encoder(), policy="bfloat16"), torch.randn(3, 6, 16)

    def skips(number):
        with torch.set_grad_enabled(number % 2 == 0):
            return not padded(PADDING[:3])(model, x)[2, 1:].any()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [*pool.map(skips, range(40))] == [False, True] * 20
    assert not has_hooks(model)
