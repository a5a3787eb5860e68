"""Whole models under Inductor, the default back end, and its caches on disk."""

import copy
import functools
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import halfwise as hw

# Without vectors, each piece of C++ compiles several times faster.
QUICK = {"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "compile_threads": 1}


@pytest.fixture(autouse=True)
def _quick():
    torch.compiler.reset()
    with config.patch(QUICK):
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + F.gelu(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.block, self.head = nn.Embedding(50, 16), Block(), nn.Linear(16, 50)

    def forward(self, words):
        logits = self.head(self.block(self.words(words)))
        return F.cross_entropy(logits.flatten(0, 1), words.flatten())


class Convolutions(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2)
        super().__init__(*layers)

    def forward(self, images):
        return super().forward(images).float().square().mean()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(16, 16, bias=False), nn.LayerNorm(16))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False).float().pow(3).mean()


# A model, its policy, what makes an input of some size, and ops of ours that must run.
MODELS = {
    "transformer": (
        Transformer,
        hw.Policy("bfloat16", outputs="half"),
        lambda n: torch.randint(50, (n, 2 * n + 1)),
        "cross_entropy_forward cross_entropy_backward",
    ),
    "convolutions": (
        Convolutions,
        hw.Policy("float16", outputs="half"),
        lambda n: torch.randn(n, 2, 18, 18),
        "norm_forward norm_backward max_pool_forward max_pool_backward",
    ),
    "checkpointed": (
        Checkpointed,
        hw.Policy("bfloat16", weights="master", outputs="half"),
        lambda n: torch.randn(n, 16),
        "norm_forward norm_backward",
    ),
}


def results(run, model, x):
    loss = run(x)
    return loss, torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])


@pytest.mark.parametrize(
    "name", ["transformer", pytest.param("convolutions", marks=pytest.mark.slow), "checkpointed"]
)
def test_one_graph_is_as_right_as_eager_code_at_every_size(name):
    kind, policy, make, ops = MODELS[name]
    wide = kind()
    model, eager = (hw.prepare(copy.deepcopy(wide), policy=policy) for _ in range(2))
    run, wide = torch.compile(model, fullgraph=True), wide.double()
    for size, stance in (3, "default"), (7, "fail_on_recompile"):
        x = make(size)
        torch._dynamo.mark_dynamic(x, [0, 1] if name == "transformer" else 0)
        with torch.compiler.set_stance(stance):
            loss, gradient = results(run, model, x)
        exact = results(wide, wide, x.double() if x.is_floating_point() else x)
        expected = results(eager, eager, x)
        assert abs(loss - exact[0]) < 0.01
        assert (gradient - exact[1]).norm() < 1.5 * (expected[1] - exact[1]).norm()
    torch.testing.assert_close([*model.buffers()], [*eager.buffers()], rtol=1e-3, atol=1e-4)
    with torch.profiler.profile() as profile:
        results(run, model, x)
    assert {f"halfwise::{op}" for op in ops.split()} <= {event.name for event in profile.events()}


def test_dropouts_add_no_cpp_of_their_own():
    def twice(x):
        return F.dropout(x, 0.5), F.dropout(x, 0.5)

    run = torch.compile(hw.autocast("bfloat16")(twice), fullgraph=True)
    masks, (code,) = run_and_get_code(run, torch.ones(8, 8).bfloat16())
    assert not torch.equal(*masks)
    assert code.count("async_compile.cpp") == 1


@pytest.mark.parametrize(
    "look_up",
    [functools.partial(F.embedding, padding_idx=2), F.embedding_bag],
    ids=["rows", "bags"],
)
@config.patch(fx_graph_cache=False)
def test_joined_tables_add_no_cpp_of_their_own(look_up):
    tables = [nn.Parameter(torch.randn(1 << 15, 8)) for _ in range(3)]
    ids, weight = torch.randint(5, (3, 40, 4)), torch.randn(24, 64).bfloat16()

    def joined(weight, *tables):
        rows = [look_up(*pair) for pair in zip(ids, tables, strict=True)]
        return torch.cat(rows, -1) @ weight

    run = torch.compile(hw.autocast("bfloat16")(joined), fullgraph=True)
    found, (_, code) = run_and_get_code(
        lambda: torch.autograd.grad(run(weight, *tables).sum(), tables)
    )
    wide = [table.double() for table in tables]
    exact = torch.autograd.grad(joined(weight.double(), *wide).sum(), wide)
    torch.testing.assert_close(found, exact, rtol=2**-8, atol=1e-4, check_dtype=False)
    assert "ops.halfwise" in code
    assert code.count("async_compile.cpp") < len(tables)


# `split` is a method that is written in Python, which the cache would not know by itself.
PROGRAM = f"""
import json, sys, torch, halfwise as hw
from torch._dynamo.utils import counters
from torch._inductor import config

x, found = torch.ones(2, 4, dtype=torch.bfloat16, requires_grad=True), []
for ops in {{}}, {{"layer_norm": "follow", "pad": "half"}}:
    counters.clear()
    model = hw.prepare(torch.nn.LayerNorm(4, elementwise_affine=False), policy=hw.Policy(ops=ops))
    with config.patch({QUICK}), hw.autocast():
        torch.compile(lambda x: model(x.split(2)[0]))(x).backward(x)
    found.append(counters["aot_autograd"]["autograd_cache_hit"])
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_second_process_finds_its_graphs_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for hits in [0, 0], [1, 1]:
        output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
        assert json.loads(output) == hits
