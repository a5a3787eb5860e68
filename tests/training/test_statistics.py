"""A skipped step undoes what its own passes did to buffers, and nothing else."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint
from toys import assert_same, batch, network, prepared, step

import halfwise as hw


class Statistic(nn.Module):
    def __init__(self, way, size=2, persistent=False):
        super().__init__()
        self.way, self.count = way, 0
        self.register_buffer("mean", torch.zeros(size), persistent=persistent)
        self.register_buffer("setting", torch.zeros(()))

    def forward(self, x):
        mean = x.detach().float().mean()
        if self.way == "in place":
            self.mean.add_(mean)
        elif self.way == "data":
            self.mean.data.add_(mean)
        else:
            self.count += 1
            self.mean = (
                torch.cat([self.mean, mean[None]]) if self.way == "grown" else self.mean + mean
            )
        return x


def buffers(model):
    return copy.deepcopy(dict(model.named_buffers()))


@pytest.mark.parametrize("size", [2, 1 << 16])
@pytest.mark.parametrize("way", ["in place", "data", "replaced", "grown"])
@pytest.mark.parametrize("mode", ["train", "eval", "compiled"])
def test_every_way_of_keeping_a_statistic_is_undone(mode, way, size, device):
    model, optimizer = prepared(nn.Sequential(network(), Statistic(way, size)), "bfloat16")
    model.train(mode != "eval")
    if mode == "compiled":
        torch.compiler.reset()
    run = torch.compile(lambda x: model(x), backend="eager") if mode == "compiled" else model
    step(run, optimizer)
    before = buffers(model), model[1].count
    optimizer.zero_grad()
    for gain in 1, torch.nan, 1:
        optimizer.backward(run(batch(1)[0]).mean() * gain)
    optimizer.step()
    assert_same((buffers(model), model[1].count), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_an_observer_forgets_a_bad_first_batch():
    observer = quantization.PerChannelMinMaxObserver(ch_axis=1)
    model, optimizer = prepared(nn.Sequential(network(), observer), "float16")
    before = buffers(model)
    step(model, optimizer, gain=torch.nan)
    assert_same(buffers(model), before)


@pytest.mark.parametrize("backward", ["prepared", "plain"])
@pytest.mark.parametrize("is_around", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpoint_repeats_is_undone(reentrant, is_around, backward, device):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=reentrant)

    model = Checkpointed(network())
    _, optimizer = prepared(model[0] if is_around else model, "bfloat16")
    before, loss = buffers(model), model(batch()[0].requires_grad_()).mean() * torch.nan
    (optimizer.backward if backward == "prepared" else torch.Tensor.backward)(loss)
    optimizer.step()
    assert_same(buffers(model), before)


@pytest.mark.parametrize("place", ["tensor", "weight"])
def test_a_statistic_that_a_hook_keeps_is_undone(place, half, device):
    class Watched(nn.Linear):
        def note(self, grad):
            self.total.add_(grad.abs().sum())

        def forward(self, x):
            h = super().forward(x)
            (h if place == "tensor" else self.weight).register_hook(self.note)
            return h.tanh()

    model = Watched(8, 2)
    model.register_buffer("total", torch.zeros(()))
    model, optimizer = prepared(model, half)
    step(model, optimizer, gain=torch.inf)
    assert model.total == 0


EDITS = {
    "in place": lambda module: module.setting.fill_(3),
    "data": lambda module: module.setting.data.fill_(3),
    "replaced": lambda module: setattr(module, "setting", torch.tensor(3.0)),
}


@pytest.mark.parametrize("when", ["before backward", "after backward"])
@pytest.mark.parametrize("way", ["in place", "replaced"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_in_the_middle_of_a_batch_stays(edit, way, when, device):
    model, optimizer = prepared(nn.Sequential(network(), Statistic(way)), "bfloat16")
    loss = model(batch()[0]).mean() * torch.nan
    actions = [lambda: edit(model[1]), lambda: optimizer.backward(loss)]
    for action in actions[:: 1 if when == "before backward" else -1]:
        action()
    optimizer.step()
    assert (model[1].setting, model[1].mean.any()) == (3, False)


def test_statistics_that_are_loaded_in_the_middle_of_a_batch_stay(device):
    trained = network()
    trained(batch(1)[0] + 5)
    model, optimizer = prepared(network(), "float16")
    optimizer.backward(model(batch()[0]).mean() * torch.nan)
    model.load_state_dict(trained.state_dict())
    optimizer.step()
    assert_same(buffers(model), buffers(trained))


def test_a_pass_that_the_loss_does_not_use_stays(device):
    model, optimizer = prepared(network(), "float16")
    kept = model(batch(1)[0])
    before = buffers(model)
    step(model, optimizer, gain=torch.nan)
    assert_same(buffers(model), before)
    assert kept.requires_grad


def test_a_shared_backbone_keeps_the_other_heads_steps(device):
    backbone = network()
    first, second = (prepared(nn.Sequential(backbone, nn.Linear(2, 2)), "bfloat16") for _ in "ab")
    step(*second)
    for good, bad in (first, second), (second, first):
        step(*good, 1)
        before = buffers(backbone)
        step(*bad, gain=torch.inf)
        assert_same(buffers(backbone), before)
    assert backbone[1].num_batches_tracked == 3


def test_parts_that_are_called_alone_or_frozen_are_undone(device):
    model = nn.ModuleDict({"frozen": nn.BatchNorm1d(8).requires_grad_(False), "net": network()})
    model, optimizer = prepared(model, "bfloat16")
    teacher = hw.prepare(nn.BatchNorm1d(2).requires_grad_(False))
    before, x = (buffers(model), buffers(teacher)), batch()[0]
    loss = teacher(model.net(model.frozen(x))).mean() + model.net[1](model.net[0](x)).mean()
    optimizer.backward(loss * torch.nan)
    optimizer.step()
    assert_same((buffers(model), buffers(teacher)), before)


class Sideways(nn.Sequential):
    def forward(self, x):
        self.feature = self[0](x)
        return self.feature.float().sum(1, keepdim=True).squeeze(1)


LOSSES = {
    "an edited view": lambda model, x: model(x).div_(2),
    "a side tensor": lambda model, x: (model(x), model.feature)[1],
    "a detached target": lambda model, x: model(x) - model(x + 1).detach(),
    "a target without gradients": lambda model, x: model(x) - torch.no_grad()(model)(x + 1),
}


@pytest.mark.parametrize("way", LOSSES)
def test_a_pass_is_undone_however_the_loss_uses_it(way, policy, device):
    model, optimizer = prepared(Sideways(network()), policy)
    before = buffers(model)
    optimizer.backward(LOSSES[way](model, batch()[0]).sum() * torch.nan)
    optimizer.step()
    assert_same(buffers(model), before)


@pytest.mark.parametrize("way", LOSSES)
def test_a_plain_float16_backward_is_refused_however_the_loss_uses_the_pass(way, device):
    model, optimizer = prepared(Sideways(nn.Linear(8, 2)), "float16")
    LOSSES[way](model, batch()[0]).sum().backward()
    with pytest.raises(hw.PrecisionError, match="no loss scale"):
        optimizer.step()


def test_a_statistic_in_a_frozen_parameter_is_undone(device):
    layer = Statistic("in place")
    del layer.mean
    layer.mean = nn.Parameter(torch.zeros(2), requires_grad=False)
    step(*prepared(nn.Sequential(network(), layer), "bfloat16"), gain=torch.nan)
    assert not layer.mean.any()


def test_a_pass_without_gradients_does_not_ruin_a_statistic(device):
    model = hw.prepare(nn.Sequential(nn.Linear(8, 1), Statistic("in place")), policy="float16")
    with torch.no_grad():
        assert model(batch()[0] * 1e9).isfinite().logical_not().any()
    assert not model[1].mean.any()
