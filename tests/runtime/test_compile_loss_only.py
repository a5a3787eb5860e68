"""Under `outputs="loss"`, compiled code holds no logits either."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import halfwise as hw

WORDS = 37
POLICY = hw.Policy(outputs="loss")


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.table, self.head, self.tail = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS), tail

    def forward(self, ids):
        hidden = self.table(ids)
        logits = self.head(hidden)
        return logits, self.tail(logits, ids, hidden)


def flat(z, y, *_):
    return F.cross_entropy(z.reshape(-1, z.size(-1)), y.flatten())


def overwritten(z, y, hidden):
    bias = torch.linspace(0, 1, WORDS)
    z = z + bias
    hidden.zero_(), bias.zero_()
    return flat(z, y)


def without_gradient(z, y, _):
    with torch.no_grad():
        fixed = z * 0.5
    return flat(z, y) + flat(fixed, y)


def broken(z, y, _):
    torch._dynamo.graph_break()
    return flat(z, y)


FUSED = {
    "capped": lambda z, y, _: flat(3 * torch.tanh(z[:, :-1] / 3), y[:, 1:]),
    "twice": lambda z, y, _: flat(z, y) + F.cross_entropy(z.transpose(1, 2), y),
    "inputs overwritten": overwritten,
}
ORDINARY = {
    "z-loss": lambda z, y, _: flat(z, y) + z.logsumexp(-1).square().mean(),
    "in place": lambda z, y, _: (z.mul_(3), flat(z, y))[1],
    "no_grad": without_gradient,
    "graph break": broken,
}


def noting(graphs):
    def compile(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=compile)


def has_logits(graphs):
    values = (node.meta.get("val") for graph in graphs for node in graph.nodes)
    shapes = (
        value.shape for value in values if isinstance(value, torch.Tensor) and not value.is_meta
    )
    return any(len(shape) > 1 and shape[-1] == WORDS for shape in shapes)


def assert_same_step(loss, model, expected, twin):
    torch.testing.assert_close(loss, expected, rtol=2e-3, atol=0)
    found, wanted = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x, [*m.parameters()])])
        for x, m in [(loss, model), (expected, twin)]
    )
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("name", FUSED | ORDINARY)
def test_every_head_has_float64s_loss_and_gradient(name):
    model, graphs = Model((FUSED | ORDINARY)[name]), []
    twin, ids = copy.deepcopy(model), torch.randint(WORDS, (3, 7))
    twin.head.register_forward_pre_hook(lambda _, args: args[0].clone())
    run = torch.compile(hw.prepare(model, policy=POLICY), backend=noting(graphs))
    logits, loss = run(ids)
    assert (logits is None) == (name in FUSED)
    assert name in ORDINARY or not has_logits(graphs)
    assert_same_step(loss.double(), model, twin.double()(ids)[1], twin)


def test_like_models_share_a_graph_at_every_size():
    backend, models = noting([]), [hw.prepare(Model(flat), policy=POLICY) for _ in range(2)]
    for model, size, stance in zip(models, (3, 5), ("default", "fail_on_recompile"), strict=True):
        ids = torch.randint(WORDS, (size, size + 1))
        run = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        with torch.compiler.set_stance(stance):
            logits, loss = run(ids)
        assert logits is None
        assert_same_step(loss, model, model(ids)[1], model)


def test_logits_that_the_model_keeps_are_real():
    kept, ids = [], torch.randint(WORDS, (3, 7))
    model = hw.prepare(Model(lambda z, y, _: (kept.append(z), flat(z, y))[1]), policy=POLICY)
    for run in torch.compile(model, backend="aot_eager", fullgraph=True), model:
        assert run(ids)[0] is None
    torch.testing.assert_close(kept[0], kept[1] + 0)


@pytest.mark.parametrize("way", ["the model", "its caller"])
def test_transformers_result_has_no_logits(way):
    config = transformers.GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=0, n_head=1)
    model, graphs = hw.prepare(transformers.GPT2LMHeadModel(config).eval(), policy=POLICY), []
    ids = torch.randint(WORDS, (2, 5))
    run = model if way == "the model" else lambda *args, **kwargs: model(*args, **kwargs)
    run = torch.compile(run, backend=noting(graphs), fullgraph=True)
    output = run(ids, labels=ids, use_cache=False)
    assert output.logits is None
    assert [*output] == ["loss"]
    assert not has_logits(graphs)
    assert_same_step(output.loss, model, model(ids, labels=ids).loss, model)
