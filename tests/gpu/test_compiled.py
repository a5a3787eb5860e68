"""Training under Inductor on a GPU, with and without its CUDA graphs."""

import copy

import pytest
import torch
from frameworks import assert_follows, every_policy
from torch._dynamo.utils import counters
from toys import Tagger, assert_same, prepared, snapshot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@every_policy
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_it_follows_float64_and_skips_a_bad_step(policy, mode):
    torch.compiler.reset()
    counters.clear()
    start = Tagger().cuda()
    model, exact = copy.deepcopy(start), copy.deepcopy(start).double()
    stock = torch.optim.SGD(exact.parameters(), 0.5)
    _, optimizer = prepared(model, policy, torch.optim.SGD, 0.5, loss_scale=64)
    run = torch.compile(model, mode=mode, fullgraph=True)

    def step(words, gain=1.0):
        optimizer.zero_grad()
        optimizer.backward(run(words) * gain)
        optimizer.step()

    for words in torch.randint(5000, (4, 4, 32), device="cuda"):
        step(words)
        stock.zero_grad()
        exact(words).backward()
        stock.step()
    assert_follows(model, exact, start, policy)
    before = snapshot(model, optimizer)
    step(words, torch.nan)
    assert_same(snapshot(model, optimizer), before)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]
