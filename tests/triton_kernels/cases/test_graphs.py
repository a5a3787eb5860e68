"""A whole step's Triton launches, replayed with the tables and the rate that they were given."""

import pytest
import torch
import torch.nn.functional as F
from graphs import CudaGraph, record_launches, side_stream, simulate_gpu
from torch import nn, optim
from toys import assert_same, snapshot

import halfwise as hw


@pytest.mark.parametrize(
    ("policy", "kind"),
    [(hw.Policy("float16"), optim.AdamW), (hw.Policy("bfloat16", weights="stochastic"), optim.SGD)],
)
def test_a_replayed_step_runs_on_the_kernels(launches, monkeypatch, policy, kind):
    new_graph = CudaGraph
    if torch.get_default_device().type == "cpu":
        new_graph = simulate_gpu(monkeypatch)
        record_launches(monkeypatch)

    def train(is_captured):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9, bias=False))
        ids, gain, rate = torch.arange(8), torch.ones(()), torch.tensor(0.1)
        model, optimizer = hw.prepare(
            model, kind(model.parameters(), rate), policy=policy, max_grad_norm=0.1
        )

        def step():
            optimizer.zero_grad()
            with hw.autocast(policy):
                loss = F.cross_entropy(model(ids).to(policy.dtype), ids) * gain
            optimizer.backward(loss)
            optimizer.step()

        with side_stream():
            step()
        if is_captured:
            launches.clear()
            with (graph := new_graph()).capture():
                step()
            assert {"_forward", "_backward", "_sum_chunks", "_update"} <= {*launches}
        for factor in torch.inf, 1:
            gain.fill_(factor)
            rate.mul_(0.7)
            ids.random_(9)
            graph.replay() if is_captured else step()
        assert optimizer.last_step.applied
        return snapshot(model, optimizer)

    assert_same(train(True), train(False))
