"""Each framework on two loopback ranks, against the same run in float32."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from frameworks import (
    assert_follows,
    batches,
    language_model,
    network,
    quiet_lightning,
    trainer_for,
    weights,
)
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from ranks import Pool, assert_same_bits
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import halfwise as hw
from halfwise.integrations import prepare_accelerator

MASTERS = hw.Policy("float16", weights="master")
POLICIES = [hw.Policy("float16"), MASTERS, hw.Policy("bfloat16", weights="stochastic")]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    pool = Pool(2, folder := tmp_path_factory.mktemp("ranks"))
    pool.run(look_launched, folder)
    yield pool
    pool.close()


def look_launched(folder):
    """Set what `torchrun` would. The pool has already started the process group."""
    os.chdir(folder)
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank())))
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")


def own_batches():
    return batches(8)[dist.get_rank() :: 2]


def spoiled(loss, step):
    """Make one rank's second loss infinite. The gradients stay finite, so only it can tell."""
    return loss + (torch.inf if (dist.get_rank(), step) == (1, 1) else 0)


class Direct(lightning.LightningModule):
    """It calls no `forward`, its own or a layer's."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 4, generator=torch.Generator().manual_seed(0)))

    def training_step(self, batch, step):
        return spoiled(F.cross_entropy(batch[0] @ self.weight, batch[1]), step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Layered(Direct):
    def __init__(self):
        lightning.LightningModule.__init__(self)
        self.network = network()

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])


class Alternating(Layered):
    """As in a GAN, each backward pass leaves one optimizer's weights unused."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch))
                optimizer.step()

    def configure_optimizers(self):
        parts = self.network[:2], self.network[2:]
        return [torch.optim.SGD(part.parameters(), 0.5) for part in parts]


def fit(model, policy, unused=False, **options):
    strategy = DDPStrategy(
        cluster_environment=LightningEnvironment(), find_unused_parameters=unused
    )
    options |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
    trainer = quiet_lightning(policy, **options)
    trainer.fit(model, DataLoader(own_batches(), batch_size=None))
    assert_same_bits(weights(model))
    return model


def check_lightning():
    clipped = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
    for kind, options in (Layered, clipped), (Alternating, {"unused": True}):
        exact = fit(kind(), None, **options)
        for policy in POLICIES:
            assert_follows(fit(kind(), policy, **options), exact, kind(), policy)
    exact = fit(Direct(), "float32")
    for policy in POLICIES:
        model = fit(Direct(), policy)
        assert_follows(model, exact, Direct(), policy)
        assert model.trainer.lr_scheduler_configs[0].scheduler.last_epoch == 3


def test_lightning(two):
    two.run(check_lightning)


class Sharded(Layered):
    def configure_model(self):
        fully_shard(self.network, mesh=self.device_mesh["data_parallel"])


def check_lightning_with_fsdp2():
    def run(policy):
        model, strategy = Sharded(), ModelParallelStrategy(2, 1)
        options = {"devices": 2, "use_distributed_sampler": False, "gradient_clip_val": 0.3}
        trainer = quiet_lightning(policy, strategy=strategy, **options)
        trainer.fit(model, DataLoader(own_batches(), batch_size=None))
        whole = Layered()
        whole.load_state_dict({n: w.full_tensor() for n, w in model.named_parameters()}, False)
        return whole

    assert_follows(run("float16"), run(None), Layered(), hw.Policy("float16"))


def test_lightning_with_fsdp2(two):
    two.run(check_lightning_with_fsdp2)


def check_trainer():
    options = {"optim": "sgd", "learning_rate": 0.5}
    exact = trainer_for(None, **options)
    exact.train()
    assert exact.args.world_size == 2
    before = trainer_for(None).evaluate()["eval_loss"]
    for policy in POLICIES:
        ours = trainer_for(policy, **options)
        # After this, the Trainer alone would train without DDP.
        assert ours.evaluate()["eval_loss"] == pytest.approx(before, rel=1e-3)
        ours.train()
        assert_same_bits(weights(ours.model))
        assert_follows(ours.model, exact.model, language_model(), policy)

    options = {"save_strategy": "steps", "save_steps": 2}
    whole = trainer_for(MASTERS, language_model(dropout=0.1), **options)
    whole.train()
    resumed = trainer_for(MASTERS, language_model(dropout=0.1), **options)
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_the_trainer(two):
    two.run(check_trainer)


def accelerate(policy):
    accelerator = prepare_accelerator(Accelerator(cpu=True, gradient_accumulation_steps=2), policy)
    assert accelerator.num_processes == 2
    bare = network()
    optimizer = torch.optim.SGD(bare.parameters(), 0.5)
    model, optimizer = accelerator.prepare(bare, optimizer)
    skips = []
    for step, (x, y) in enumerate(own_batches() * 2):
        with accelerator.accumulate(model):
            accelerator.backward(spoiled(F.cross_entropy(model(x), y), step))
            if accelerator.sync_gradients:
                accelerator.clip_grad_value_(model.parameters(), 0.02)
            optimizer.step()
            optimizer.zero_grad()
        skips.append(accelerator.optimizer_step_was_skipped)
    assert skips[1::2] == [True, False, False, False]
    assert_same_bits(weights(bare))
    return bare


def check_accelerate():
    exact = accelerate("float32")
    for policy in POLICIES:
        assert_follows(accelerate(policy), exact, network(), policy)


def test_accelerate(two):
    two.run(check_accelerate)
