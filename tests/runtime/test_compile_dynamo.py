"""Where a policy meets Dynamo's own ways: hidden ops, the reuse of graphs, and their splitting."""

import functools
import gc
import math
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.testing import CompileCounterWithBackend

import halfwise as hw

ROWS = torch.arange(2)


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def assign(wide, half):
    wide[ROWS] = half
    return wide


def mask(wide, half):
    half[0] = -1e9
    return half


UNSEEN = {
    "assignment": assign,
    "assignment of a mask": mask,
    "index_put_": lambda wide, half: torch.index_put_(wide, (ROWS,), half),
    "addmv_": lambda wide, half: torch.addmv_(wide[0], half.T, wide[1, :2]),
    "fill": lambda wide, half: torch.fill(half, -1e9),
    "pad": lambda wide, half: F.pad(half, (1, 1), "reflect"),
    "pad with a mask": lambda wide, half: F.pad(half, (1, 1), value=-1e9),
}


def assert_equals_eager(run, function, policy="float16"):
    inputs = torch.randn(2, 4), torch.randn(2, 4).half()
    expected = hw.autocast(policy)(function)(*(x.clone() for x in inputs))
    torch.testing.assert_close(run(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", UNSEEN)
def test_the_first_op_keeps_the_policy(name):
    function = UNSEEN[name]
    assert_equals_eager(hw.autocast("float16")(compiled(function)), function)
    assert_equals_eager(compiled(hw.autocast("float16")(function)), function)


def test_a_prepared_models_first_op_keeps_the_policy():
    policy = hw.Policy("float16", ops={"pad": "half"})
    model = hw.prepare(nn.ZeroPad1d(1), policy=policy)
    x = torch.randn(2, 4)
    assert torch.equal(compiled(model)(x), F.pad(x.half(), (1, 1)).float())


def test_the_first_op_keeps_the_policy_after_a_reset_inside_the_block():
    def function(wide, half):
        return F.pad(half, (1, 1), "reflect").relu()

    def run(*inputs):
        torch.compiler.reset()
        return compiled(function)(*inputs)

    assert_equals_eager(hw.autocast("float16")(run), function)


def test_a_frame_that_could_not_be_watched_is_announced():
    def run():
        torch.compiler.reset()
        compiled(lambda x: F.pad(x, (1, 1)))(torch.randn(2))

    with pytest.warns(hw.PrecisionWarning, match="first used, or was reset"):
        hw.autocast()(run)()


def test_dynamo_is_left_as_it_was():
    stock = OutputGraph.create_proxy
    x = torch.randn(2, 4).half()
    with hw.autocast(hw.Policy("float16", strict=True)):
        compiled(lambda: x + x)()
        with pytest.raises(Exception, match="strict"):
            compiled(lambda: x + x.float())()
    assert OutputGraph.create_proxy is stock
    seen = []
    compiled(lambda: -x, backend=lambda graph, _: seen.append(OutputGraph.create_proxy) or graph)()
    assert seen == [stock]


class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


@pytest.mark.parametrize("strict", [False, True])
def test_like_blocks_share_a_graph(strict):
    blocks = nn.ModuleList(Block(nn.Linear(4, 4), nn.ReLU()) for _ in range(12))
    blocks.forward = lambda x: [block(x) for block in blocks]
    hw.prepare(blocks, policy=hw.Policy("float16", modules={"5.0": "float32"}, strict=strict))
    x, counter = torch.randn(2, 4), CompileCounterWithBackend("aot_eager")
    with hw.autocast("float16"):
        expected = blocks(x)
        for block in blocks:
            block.compile(fullgraph=True, backend=counter)
        torch.testing.assert_close(blocks(x), expected, rtol=0, atol=0)
    assert counter.frame_count == 2


def test_a_float_that_varies_survives_a_graph_break():
    def function(x, temperature):
        scale, rows = 1 / temperature, x.view(2, 2)
        torch._dynamo.graph_break()
        return rows * scale

    run = hw.autocast()(compiled(function, fullgraph=False))
    assert [run(torch.ones(4), t)[0, 0].item() for t in (1.0, 2.0, 4.0)] == [1, 0.5, 0.25]


def test_unflatten_stays_in_the_graph():
    run = compiled(hw.prepare(nn.Unflatten(0, (2, 2))))
    assert run(torch.arange(4.0)).tolist() == [[0, 1], [2, 3]]


def test_unlike_models_do_not_use_up_each_others_graphs():
    models = [hw.prepare(nn.Sequential(nn.Linear(4, width))) for width in (2, 3)]
    with torch._dynamo.config.patch(recompile_limit=1):
        for model in models:
            compiled(model)(torch.randn(2, 4))


def call(model, x):
    return model(x)


WAYS = {
    "the model": lambda model, **options: compiled(model, **options),
    "its caller": lambda model, **options: functools.partial(compiled(call, **options), model),
    "its caller, in a block": lambda model, **options: hw.autocast("float16")(
        functools.partial(compiled(call, **options), model)
    ),
}


def trainee(kind, policy="float16"):
    model = kind(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return hw.prepare(model, optimizer, policy=policy, loss_scale=8)


@pytest.mark.parametrize("kind", [Block, nn.Sequential])
@pytest.mark.parametrize("way", WAYS)
def test_like_models_share_a_graph_and_nothing_else(way, kind):
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(8, 4)
    pairs = [trainee(kind) for _ in range(2)]
    for (model, optimizer), scale in zip(pairs, (1, math.inf), strict=True):
        optimizer.backward(WAYS[way](model, backend=counter)(x * scale).float().square().mean())
    for _, optimizer in pairs:
        optimizer.step()
    assert counter.frame_count == 1
    # Only the second model's step was skipped, and its statistics put back.
    assert [int(model[1].num_batches_tracked) for model, _ in pairs] == [1, 0]
    other, _ = trainee(kind, hw.Policy("float16", modules={"0": "float32"}))
    WAYS[way](other, backend=counter)(x)
    assert counter.frame_count == 2


@pytest.mark.parametrize("kind", [Block, nn.Sequential])
@pytest.mark.parametrize("way", WAYS)
def test_a_dropped_model_is_freed(way, kind):
    graphs = []

    def backend(graph, _):
        def run(*inputs):
            return graph(*inputs)

        graphs.append(weakref.ref(run))
        return run

    model, optimizer = trainee(kind)
    optimizer.backward(WAYS[way](model, backend=backend)(torch.randn(8, 4)).float().sum())
    optimizer.step()
    parts = model, model[0], model[0].weight, model[1].running_mean, model.forward.rules
    references = [*map(weakref.ref, parts)]
    # Any other graph belongs to the user's function, and serves the next model.
    references += graphs if (way, kind) == ("the model", nn.Sequential) else []
    del model, optimizer, parts
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_the_compilers_parts_load_on_first_use():
    program = """
import sys, torch, halfwise as hw
hw.prepare(torch.nn.Linear(2, 2))(torch.ones(2))
assert not {"torch._dynamo", "halfwise._compat.torch_dynamo"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_layers_around_a_graph_break_get_no_graphs_of_their_own():
    class Break(nn.Module):
        forward = torch.compiler.disable(lambda self, x: x)

    model = hw.prepare(nn.Sequential(Break(), *(nn.Linear(n, n + 1) for n in range(2, 12))))
    x, counter = torch.randn(2, 2), CompileCounterWithBackend("aot_eager")
    assert torch.equal(compiled(model, fullgraph=False, backend=counter)(x), model(x))
    assert counter.frame_count == 0


@pytest.mark.parametrize("is_prepared_first", [True, False])
@pytest.mark.parametrize("way", ["wrapper", "method", "layer", "layer's method"])
def test_compiling_leaves_module_paths_as_they_were(way, is_prepared_first):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4)))
    x, counter = torch.randn(2, 4), CompileCounterWithBackend("aot_eager")
    expected = model(x)
    policy = hw.Policy("float16", modules={"0.0": "float32"})
    if is_prepared_first:
        hw.prepare(model, policy=policy)
    if way == "wrapper":
        model = compiled(model, backend=counter)
    elif way == "layer":
        model[0] = compiled(model[0], backend=counter)
    else:
        (model if way == "method" else model[0]).compile(fullgraph=True, backend=counter)
    if not is_prepared_first:
        hw.prepare(model, policy=policy)
    torch.testing.assert_close(model(x), expected)
    assert counter.frame_count == 1


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_island):
        ctx.save_for_backward(x)
        with torch.autocast("cpu", torch.float16, enabled=not is_island):
            return x @ x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad @ x.T + x.T @ grad + 0 * x, None  # Mixes types, unless in an island.


@pytest.mark.parametrize("is_island", [True, False])
def test_a_functions_backward_runs_as_its_forward_did(is_island):
    x = torch.randn(4, 4, requires_grad=True)
    run = hw.autocast(hw.Policy("float16", strict=True))(lambda: Product.apply(x, is_island))
    expected, actual = (torch.autograd.grad(f().float().sum(), x) for f in (run, compiled(run)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_inside", [False, True])
def test_ddp_splits_the_graph_so_that_reduction_overlaps_with_backward(is_inside):
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))
    hw.prepare(model, policy=hw.Policy(modules={"1": "float32"}))
    if is_inside:  # The policy then begins and ends in different parts.
        model = Block(model, nn.Identity())
    x, counter = torch.randn(2, 600), CompileCounterWithBackend("aot_eager")
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        compiled(ddp, fullgraph=False, backend=counter)(x).sum().backward()
        # If DDP outlived the group, it would join gloo's threads with the GIL, which they may need.
        del ddp
    finally:
        dist.destroy_process_group()
    assert counter.frame_count == 3
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


def test_an_op_that_no_rule_covers_follows_torchs_autocast():
    product = torch.compiler.allow_in_graph(lambda x: x @ x)

    def run(x):
        with hw.autocast("float16"):
            inside = product(x)
        return inside, product(x)

    assert [y.dtype for y in compiled(run)(torch.randn(2, 2))] == [torch.float16, torch.float32]
