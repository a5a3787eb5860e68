"""Transformers' mixtures of experts, in each of its implementations."""

import copy

import pytest
import torch
import transformers
from rounding import roundings
from torch.utils._python_dispatch import TorchDispatchMode

import halfwise as hw


class Products(TorchDispatchMode):
    """Notes the type of each product's last operand, with its shape."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__:
            self.found.add((args[1].dtype, args[1].shape[-1]))
        return func(*args, **(kwargs or {}))


def mixture(implementation):
    config = transformers.DeepseekV3Config(
        hidden_size=32,
        moe_intermediate_size=12,  # Its rows are multiples of 16 bytes only in float32.
        n_routed_experts=6,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        experts_implementation=implementation,
    )
    block = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE(config)
    for weight in block.parameters():
        weight.data = torch.randn_like(weight).mul(0.2).bfloat16().float()
    return block


@pytest.mark.parametrize("weights", ["float32", "master", "stochastic"])
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_experts_are_half_and_the_router_is_not(implementation, weights, monkeypatch):
    monkeypatch.setenv("HALFWISE_CPU_PRODUCTS", "stock")
    block, x = mixture(implementation), torch.randn(1, 40, 32)
    exact = copy.deepcopy(block).double()
    exact.experts.config._experts_implementation = "eager"
    policy = hw.Policy(weights=weights, outputs="half")
    block, optimizer = hw.prepare(block, torch.optim.SGD(block.parameters()), policy=policy)
    with Products() as products:
        result = block(x)
    assert {size for dtype, size in products.found if dtype == torch.float32} == {6}
    assert (block.experts.down_proj.dtype == torch.bfloat16) == (weights == "stochastic")

    wanted = exact(x.double())
    optimizer.backward(result.square().sum())
    wanted.square().sum().backward()
    assert roundings(result, wanted, torch.bfloat16) < 5
    for ours, theirs in zip(block.parameters(), exact.parameters(), strict=True):
        assert roundings(ours.grad, theirs.grad, torch.bfloat16) < 8


def test_a_compiled_mixture_agrees():
    torch.compiler.reset()
    block, x = hw.prepare(mixture("grouped_mm")), torch.randn(1, 40, 32)
    results = block(x), torch.compile(block, backend="aot_eager", fullgraph=True)(x)
    grads = [torch.autograd.grad(y.square().sum(), block.experts.down_proj) for y in results]
    assert roundings(*results, torch.bfloat16) < 1
    assert roundings(grads[0][0], grads[1][0], torch.bfloat16) < 2
