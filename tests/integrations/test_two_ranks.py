"""Each framework on two loopback ranks, against the same run in float32."""

import os
from unittest import mock

import datasets
import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from frameworks import (
    assert_follows,
    batches,
    examples,
    language_model,
    network,
    quiet_lightning,
    sharp_llama,
    trainer_for,
    trl_data,
    trl_trainer,
    weights,
)
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from ranks import Pool, assert_same_bits
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import halfwise as hw
from halfwise.integrations import prepare_accelerator
from halfwise.training import LossScale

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
    os.environ["CI"] = "1"  # Otherwise each of TRL's trainers reports itself to the Hub.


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


def as_on_gpus(check, *args):
    """On CPUs, Accelerate ignores its FSDP plugin and uses DDP. Have it choose as on GPUs."""
    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.object(AcceleratorState, "__init__", init), mock.patch.dict(os.environ):
        globals()[check](*args)
    AcceleratorState._reset_state(reset_partial_state=True)


def gathered(model, empty):
    """Load a sharded model's weights into one that is not sharded."""
    empty.load_state_dict(get_model_state_dict(model, options=StateDictOptions(True)))
    return empty


def check_trainer_with_fsdp2(policy, kind):
    def start(policy, **changes):
        options = {"learning_rate": 0.5, "adam_epsilon": 1.0, "max_steps": 2, "save_steps": 1}
        options |= {"fsdp": True, "fsdp_config": {"state_dict_type": kind}}
        scale = LossScale(initial=4.0, growth_interval=2)
        return trainer_for(policy, sharp_llama(vocab_size=97), scale, **options | changes)

    def train(trainer, checkpoint=None):
        trainer.train(resume_from_checkpoint=checkpoint)
        return gathered(trainer.model, sharp_llama(vocab_size=97))

    whole, seen = start(policy, bf16=True, save_strategy="steps"), set()
    whole.evaluate(examples()[:2])  # This shards the model before it has an optimizer.
    layer = whole.model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda layer, args, _: seen.add(layer.weight.dtype))
    model = train(whole)
    assert seen == {policy.dtype if policy.weights == "master" else torch.float32}
    resumed = start(policy)
    assert torch.equal(weights(train(resumed, "run/checkpoint-1")), weights(model))
    assert resumed.optimizer.last_step == whole.optimizer.last_step
    if kind == "FULL_STATE_DICT":
        assert torch.equal(weights(model.from_pretrained("run/checkpoint-2")), weights(model))
        assert_follows(model, train(start(None)), sharp_llama(vocab_size=97), policy)


@pytest.mark.parametrize(
    ("policy", "kind"), [(MASTERS, "FULL_STATE_DICT"), (hw.Policy(), "SHARDED_STATE_DICT")]
)
def test_the_trainer_with_fsdp2(two, policy, kind):
    two.run(as_on_gpus, check_trainer_with_fsdp2.__name__, policy, kind)


def check_accelerate_with_fsdp2():
    def start(policy):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, gradient_accumulation_steps=2)
        prepare_accelerator(
            accelerator, policy, loss_scale=LossScale(initial=4.0, growth_interval=2)
        )
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        return accelerator, *accelerator.prepare(model, optimizer, ExponentialLR(optimizer, 0.9))

    def train(accelerator, model, optimizer, scheduler):
        for step, (x, y) in enumerate(own_batches()):
            with accelerator.accumulate(model):
                accelerator.backward(spoiled(F.cross_entropy(model(x), y), step))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            assert step % 2 == 0 or accelerator.optimizer_step_was_skipped == (step == 1)
        return gathered(model, network())

    exact = train(*start("float32"))
    whole, resumed = start(MASTERS), start(MASTERS)
    assert_follows(train(*whole), exact, network(), MASTERS)
    whole[0].save_state("state")
    resumed[0].load_state("state")
    assert torch.equal(weights(train(*resumed)), weights(train(*whole)))
    assert resumed[2].last_step == whole[2].last_step


def test_accelerate_with_fsdp2(two):
    two.run(as_on_gpus, check_accelerate_with_fsdp2.__name__)


def check_dpo_with_fsdp2():
    if dist.get_rank() == 0:
        trl_data("DPO").save_to_disk("pairs")  # TRL's ranks share their results beside it.
    sharp_llama().save_pretrained("start")
    dist.barrier()
    given = {"train_dataset": datasets.load_from_disk("pairs"), "eval_dataset": None}
    for precompute in False, True:
        options = {"fsdp": True, "max_steps": 1, "precompute_ref_log_probs": precompute}
        trainer = trl_trainer("DPO", MASTERS, "start", given, **options)
        trainer.train()
        assert trainer.state.log_history[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)
        assert trainer.state.log_history[0]["grad_norm"] > 0


def test_dpo_with_fsdp2(two):
    two.run(as_on_gpus, check_dpo_with_fsdp2.__name__)
