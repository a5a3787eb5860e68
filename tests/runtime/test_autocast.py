import contextlib
import copy
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfwise as hw


def product_type():
    return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype


def test_nests_and_restores(device):
    with hw.autocast("fp16"):
        with hw.autocast("bf16"):
            assert product_type() == torch.bfloat16
        with hw.autocast("float32"):
            assert product_type() == torch.float32
        assert product_type() == torch.float16
    assert product_type() == torch.float32


def test_is_a_decorator_that_can_recurse():
    @hw.autocast("fp16")
    def descend(depth):
        return descend(depth - 1) if depth else product_type()

    assert descend(3) == torch.float16
    assert product_type() == torch.float32


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_turns_the_policy_off(error):
    class Failing(nn.Module):
        def forward(self):
            raise error

    for run in hw.autocast()(Failing()), hw.prepare(Failing()):
        with pytest.raises(error):
            run()
        assert product_type() == torch.float32
        assert not torch.is_autocast_enabled("cpu")


def test_is_per_thread():
    seen = []
    with hw.autocast():
        thread = threading.Thread(target=lambda: seen.append(product_type()))
        thread.start()
        thread.join()
    assert seen == [torch.float32]


def test_an_island_is_honoured(half, device):
    x = torch.randn(8, 8, requires_grad=True)
    with hw.autocast(half):
        assert torch.is_autocast_enabled(device)
        assert torch.get_autocast_dtype(device) == half
        with torch.autocast(device, enabled=False):
            y = x @ x
        (inside,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y, x @ x)
    assert torch.equal(inside, torch.autograd.grad((x @ x).sum(), x)[0])


@pytest.mark.parametrize("cast_inputs", [None, torch.float32])
def test_custom_fwd_works(cast_inputs, half, device):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device, cast_inputs=cast_inputs)
        def forward(ctx, x):
            seen.append(product_type())
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type=device)
        def backward(ctx, grad):
            seen.append(product_type())
            return grad

    with hw.autocast(half):
        y = Square.apply(torch.ones(2, 2, dtype=half, requires_grad=True))
    y.sum().backward()
    assert seen == [cast_inputs or half] * 2


def test_a_prepared_model_returns_float32_outside_a_policy():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"logits": y, "more": (y, [y.argmax()])}

    model = Model(4, 4)
    keys = list(model.state_dict())
    assert hw.prepare(model, policy=hw.Policy(weights="master", outputs="half")) is model
    assert list(model.state_dict()) == keys
    output = model(torch.randn(4))
    assert output["logits"].dtype == output["more"][0].dtype == torch.float32
    assert output["more"][1][0].dtype == torch.int64
    with hw.autocast():
        assert model(torch.randn(4))["logits"].dtype == torch.bfloat16


def test_a_float32_policy_gives_stock_bits(device):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    x, target = torch.randn(5, 3, 16), torch.randint(16, (15,))

    def gradients():
        loss = F.cross_entropy(model(x).flatten(0, 1), target)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(hw.autocast("float32")(gradients)(), gradients(), rtol=0, atol=0)


def test_bfloat16_results_reach_numpy():
    with torch.no_grad(), hw.autocast():
        assert (torch.ones(1, 2) @ torch.ones(2, 2)).numpy().tolist() == [[2, 2]]


def test_enabled_false_gives_stock_bits(half, device):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)), torch.randn(4, 8)
    model, off = hw.prepare(copy.deepcopy(plain), policy=half), hw.autocast(half, enabled=False)
    compiled = torch.compile(off(lambda x: model(x)), backend="eager", fullgraph=True)
    for outer in hw.autocast(half), hw.autocast("float32"), contextlib.nullcontext():
        with outer:
            with off:
                assert product_type() == torch.float32
                assert torch.equal(model(x), plain(x))
                assert hw.autocast(half)(product_type)() == half
            result = compiled(x)
        assert torch.equal(result, plain(x))
    with pytest.raises(TypeError, match="takes no device"):
        hw.autocast("bfloat16", torch.bfloat16)


@pytest.mark.parametrize("around", ["ours", "torch's", "nothing"])
@pytest.mark.parametrize("how", ["called", "compiled", "checkpoint", "reentrant"])
def test_an_island_holds_around_a_prepared_part(how, around, half, device):
    plain, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8, requires_grad=True)
    model = hw.prepare(copy.deepcopy(plain), policy=half)
    torch.compiler.reset()
    part = torch.compile(lambda x: model[0](x), backend="eager") if how == "compiled" else model[0]
    if how in ("checkpoint", "reentrant"):
        part = functools.partial(checkpoint, part, use_reentrant=how == "reentrant")
    plain(x).square().sum().backward()
    blocks = {"ours": hw.autocast(half), "torch's": torch.autocast(device, half)}
    for is_island in False, True, False:
        island = torch.autocast(device, enabled=False) if is_island else contextlib.nullcontext()
        with blocks.get(around, contextlib.nullcontext()), island:
            y = part(x)
        model.zero_grad()
        y.square().sum().backward()
        assert torch.equal(y.float(), plain(x)) == is_island
        assert torch.equal(model[0].weight.grad, plain[0].weight.grad) == is_island
