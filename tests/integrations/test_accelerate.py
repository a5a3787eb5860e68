"""A policy in an Accelerate loop."""

import gc
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator, AutocastKwargs, DistributedType
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin
from frameworks import assert_follows, batches, every_policy, network, weights
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import halfwise as hw
from halfwise.integrations import prepare_accelerator
from halfwise.training import LossScale


class Run:
    def __init__(self, policy, optimizer=None, accumulation=2, **options):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
        if policy:
            prepare_accelerator(self.accelerator, policy, **options)
        model = network()
        make = optimizer or (lambda parameters: torch.optim.SGD(parameters, 0.5, momentum=0.9))
        optimizer = make(model.parameters())
        self.optimizer, self.model, self.scheduler = self.accelerator.prepare(
            optimizer, model, ExponentialLR(optimizer, 0.9)
        )

    def train(self, data, factor=1.0):
        accelerator = self.accelerator
        for x, y in data:
            with accelerator.accumulate(self.model):
                accelerator.backward(factor * F.cross_entropy(self.model(x), y))
                if accelerator.sync_gradients:
                    self.norm = accelerator.clip_grad_norm_(self.model.parameters(), 0.3)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self


@every_policy
def test_it_follows_float32_with_clipping_and_accumulation(policy):
    ours, exact = Run(policy).train(batches()), Run(None).train(batches())
    assert_follows(ours.model, exact.model, network(), policy)
    assert exact.norm > 0.3
    assert float(ours.norm) == pytest.approx(float(exact.norm), rel=0.03)
    x = batches()[0][0]
    torch.testing.assert_close(ours.model.eval()(x), exact.model.eval()(x), atol=0.05, rtol=0)


def test_a_float32_policy_gives_accelerates_bits():
    ours, exact = Run("float32").train(batches()), Run(None).train(batches())
    assert torch.equal(weights(ours.model), weights(exact.model))


def test_the_loss_is_scaled():
    policy = hw.Policy("float16", outputs="half")
    scaled, unscaled = (Run(policy, loss_scale=scale) for scale in ("auto", None))
    exact = Run(None).train(batches(2), 1e-7).norm
    assert float(scaled.train(batches(2), 1e-7).norm) == pytest.approx(float(exact), rel=0.01)
    assert unscaled.train(batches(2), 1e-7).norm == 0


@every_policy
def test_a_bad_batch_changes_nothing(policy):
    data = batches(6, bad=[2])
    ours = Run(policy).train(data[:4])
    assert ours.accelerator.optimizer_step_was_skipped
    assert "loss is not finite" in ours.optimizer.last_step.reason
    assert not ours.train(data[4:]).accelerator.optimizer_step_was_skipped
    without = Run(policy).train(data[:2] + data[4:])
    torch.testing.assert_close(ours.model.state_dict(), without.model.state_dict(), rtol=0, atol=0)
    assert ours.scheduler.state_dict()["last_epoch"] == 2


@every_policy
def test_resuming_is_exact(policy):
    def start():
        return Run(policy, torch.optim.AdamW, loss_scale=LossScale(initial=4.0, growth_interval=3))

    whole = start().train(batches() * 2)
    start().train(batches()).accelerator.save_state("run")
    resumed = start()
    resumed.accelerator.load_state("run")
    assert torch.equal(weights(resumed.train(batches()).model), weights(whole.model))
    assert resumed.optimizer.last_step == whole.optimizer.last_step


def test_one_optimizers_skip_does_not_stop_another_or_its_scheduler():
    accelerator = prepare_accelerator(Accelerator(cpu=True), "float16")
    runs = []
    for model in network(), network():
        optimizer = torch.optim.Adagrad(model.parameters())
        runs.append(accelerator.prepare(model, optimizer, ExponentialLR(optimizer, 0.9)))
    for (model, optimizer, scheduler), (x, y) in zip(runs, batches(2, bad=[0]), strict=True):
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        scheduler.step()
    assert [scheduler.state_dict()["last_epoch"] for _, _, scheduler in runs] == [0, 1]


def test_a_scheduler_that_accelerate_never_saw_stands_still():
    accelerator, model = prepare_accelerator(Accelerator(cpu=True), "float16"), network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adagrad(model.parameters()))
    scheduler = ExponentialLR(optimizer, 0.9)
    for x, y in batches(3, bad=[1]):
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        scheduler.step()
    assert scheduler.last_epoch == 2


def test_autocast_is_the_policy():
    accelerator, x = prepare_accelerator(Accelerator(cpu=True), "float16"), torch.ones(2, 2)
    with accelerator.autocast():
        assert (x @ x).dtype == torch.float16
        with accelerator.autocast(AutocastKwargs(enabled=False)):
            assert (x @ x).dtype == torch.float32


def test_regional_compilation_runs_the_compiled_copies():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8)) for _ in range(2))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return F.dropout(x, 0.5, self.training)

    plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=True)
    accelerator = prepare_accelerator(Accelerator(cpu=True, dynamo_plugin=plugin), "float16")
    bare, x = Stack(), batches()[0][0]
    result = accelerator.prepare(bare).eval()(x)
    assert torch.equal(result, bare.eval()(x))


def test_no_other_accelerator_changes():
    Run(hw.Policy(weights="master"))
    assert "forward" not in vars(Accelerator(cpu=True).prepare(network()))


def test_it_pickles_and_frees_its_models():
    accelerator = prepare_accelerator(Accelerator(cpu=True))
    model = weakref.ref(accelerator.prepare(network()))
    accelerator.free_memory()
    gc.collect()
    assert model() is None
    assert "forward" in vars(pickle.loads(pickle.dumps(accelerator)).prepare(network()))


def test_accelerates_own_precision_is_taken_over():
    exact = Run(None).train(batches(2))
    AcceleratorState._reset_state()
    Accelerator(cpu=True, mixed_precision="bf16")  # Every later one inherits the setting.
    assert torch.equal(weights(Run("float32").train(batches(2)).model), weights(exact.model))
    assert not torch.equal(weights(Run(None).train(batches(2)).model), weights(exact.model))


@pytest.mark.parametrize(
    ("kind", "version", "message"),
    [("DEEPSPEED", 2, "DeepSpeed.*use FSDP2"), ("FSDP", 1, "not FSDP1"), ("FSDP", 2, "stochastic")],
)
def test_back_ends_that_cannot_work_are_refused(kind, version, message):
    accelerator = Accelerator(cpu=True)
    accelerator.state.distributed_type = DistributedType(kind)
    accelerator.state.fsdp_plugin = types.SimpleNamespace(fsdp_version=version)
    with pytest.raises(ValueError, match=message):
        prepare_accelerator(accelerator, hw.Policy(weights="stochastic"))


def test_calls_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
        prepare_accelerator(Run(None).accelerator)
    accelerator = prepare_accelerator(Accelerator(cpu=True))
    with pytest.raises(ValueError, match="before its model"):
        accelerator.prepare(torch.optim.SGD(network().parameters()))
    with pytest.raises(TypeError, match="not Sequential"):
        prepare_accelerator(network())
