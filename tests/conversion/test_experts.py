"""A mixture's experts are converted, its routers stay exact, and every product is counted."""

import io

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx_models import convert, model, normal, weight
from torch import nn

import halfwise as hw

X = torch.from_numpy(normal(24, 64))


class Mixture(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.gate = kind, nn.Linear(64, 4)
        if kind in ("picked", "einsum"):
            self.experts = nn.Parameter(torch.randn(4, 64, 64) / 8)
        else:
            self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        h = F.layer_norm(x, [64])
        scores = self.gate(h).softmax(-1)
        shares, chosen = scores.topk(2)
        dense = torch.zeros_like(scores).scatter(1, chosen, shares)
        if self.kind == "picked":
            return x + ((h[:, None, None] @ self.experts[chosen])[:, :, 0] * shares[..., None]).sum(
                1
            )
        if self.kind == "einsum":
            return x + (torch.einsum("ti,eio->teo", h, self.experts) * dense[..., None]).sum(1)
        if self.kind == "switch":
            dense = F.one_hot(scores.argmax(-1), 4) * scores
        for index, expert in enumerate(self.experts):
            if self.kind == "loop":
                rows = (chosen == index).any(-1).nonzero()[:, 0]
                x = x.index_add(0, rows, expert(h[rows]) * dense[rows, index, None])
            else:
                x = x + expert(h) * dense[:, index, None]
        return x


def mixtures(kind):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), Mixture(kind), Mixture(kind)).eval()


def types(result, word):
    state = result.model.state_dict()
    return {w.dtype for name, w in state.items() if word in name and w.ndim > 1}


@pytest.mark.parametrize("kind", ["picked", "einsum", "switch", "loop"])
def test_the_experts_of_every_layer_are_half(kind):
    result = hw.convert(mixtures(kind), [(X,)], dynamic_shapes={"input": None})
    assert (types(result, "experts"), types(result, "gate")) == ({torch.half}, {torch.float32})
    assert 0.9 < result.half_share < 1
    assert "may pick another expert" in " ".join(result.notes)
    assert "All that feeds" not in str(result)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["picked", "loop"])
def test_an_onnx_mixture(kind):
    torch.onnx.export(mixtures(kind), (X,), file := io.BytesIO(), dynamo=False)
    assert 0.9 < convert(onnx.load_from_string(file.getvalue()), (X,)).half_share < 1


def test_a_policy_asks_for_exact_routes():
    policy = hw.Policy("float16", ops={"topk": "float32"})
    result = hw.convert(mixtures("einsum"), [(X,)], policy=policy)
    assert (types(result, "1.experts"), types(result, "2.experts")) == ({torch.float}, {torch.half})


def test_mixtral(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 64, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=2, use_cache=False, **sizes, **heads)
    original, ids = transformers.MixtralForCausalLM(config).eval(), torch.randint(32, (2, 6))
    torch.export.save(torch.export.export(original, (ids,)), tmp_path / "m.pt2")
    result = hw.convert(tmp_path / "m.pt2")
    assert types(result, "experts") == {torch.float16}
    # For each token and layer: the router, against attention and two of the four experts.
    routers, rest = 2 * 16 * 4, 2 * (4 * 16 * 16 + 2 * 16 * 6 + 2 * 3 * 16 * 64) + 16 * 32
    assert result.half_share == pytest.approx(rest / (routers + rest), abs=2e-3)
    torch.testing.assert_close(result.model(ids).logits, original(ids).logits, rtol=0, atol=1e-3)


@torch.library.custom_op("halfwise_tests::project", mutates_args=())
def project(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return x @ matrix


project.register_fake(lambda x, matrix: x @ matrix)


def test_a_product_inside_an_unknown_op_is_counted():
    class Model(nn.Linear):
        def forward(self, x):
            return project(super().forward(x), self.wide)

    original = Model(64, 64).eval()
    original.wide = nn.Parameter(torch.randn(64, 192))
    assert hw.convert(original, [(X,)]).half_share == 0.25
    fused = model("h = MatMul(x, w)  y = com.microsoft.FusedMatMul(h, v)", w=weight(), v=weight(2))
    assert convert(fused, (normal(4, 16),)).half_share == 0.5
